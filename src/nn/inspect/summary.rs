//! A module's tensors as a table.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use super::table::table;
use crate::nn::derived::MemberRef;
use crate::nn::module::slots;

pub(in crate::nn) fn summary(module: MemberRef<'_>) -> String {
    let mut rows = vec![["key", "shape", "dtype", "parameters", "bytes", ""].map(String::from)];
    let (mut first_keys, mut total_parameters, mut total_bytes) = (HashMap::new(), 0, 0);
    for slot in slots(module) {
        let (key, tensor) = (slot.key.escape_debug().to_string(), slot.tensor);
        let (parameters, bytes, note) = match first_keys.entry(tensor.identity()) {
            Entry::Occupied(first) => (None, None, format!("tied to {}", first.get())),
            Entry::Vacant(entry) => {
                entry.insert(key.clone());
                let bytes = Some(tensor.dtype().bytes(tensor.numel()));
                match slot.is_buffer {
                    true => (None, bytes, "buffer".into()),
                    false => (Some(tensor.numel()), bytes, String::new()),
                }
            }
        };
        total_parameters += parameters.unwrap_or(0);
        total_bytes += bytes.unwrap_or(0);
        let [parameters, bytes] = [parameters, bytes].map(|n| n.map(grouped).unwrap_or_default());
        let (shape, dtype) = (format!("{:?}", tensor.sizes()), tensor.dtype().to_string());
        rows.push([key, shape, dtype, parameters, bytes, note]);
    }
    let (parameters, bytes) = (grouped(total_parameters), grouped(total_bytes));
    rows.push(["total", "", "", &parameters, &bytes, ""].map(String::from));
    table(3, &rows)
}

/// With a comma before every three digits.
fn grouped(number: usize) -> String {
    match number / 1000 {
        0 => number.to_string(),
        thousands => format!("{},{:03}", grouped(thousands), number % 1000),
    }
}
