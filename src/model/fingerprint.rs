//! A number that tells one model from another, at a small part of the cost of reading it.

use std::hash::Hasher;

use twox_hash::XxHash64;

use super::Model;
use crate::Result;
use crate::nn::derived::Member;
use crate::nn::{LowRank, Module, layers};

/// Of a large tensor, so many evenly spaced pieces count.
const PIECES: usize = 64;
const PIECE_BYTES: usize = 2048;

impl Model {
    /// A hash of the weights, the adapters and the checkpoint's settings. Saved sessions hold it,
    /// so it must stay what it is from one release to the next.
    pub(super) fn fingerprint(&self) -> Result<u64> {
        let mut hasher = XxHash64::with_seed(self.origin.settings_hash());
        for (key, tensor) in self.module().state_dict().iter() {
            hasher.write(format!("{key} {} {:?}", tensor.dtype(), tensor.sizes()).as_bytes());
            let (dense, len) = (tensor.detach().contiguous(), tensor.dtype().bytes(tensor.numel()));
            let spacing = len.div_ceil(PIECES).max(PIECE_BYTES);
            let pieces = (0..len).step_by(spacing).map(|at| at..len.min(at + PIECE_BYTES));
            dense.bytes_at(pieces)?.iter().for_each(|piece| hasher.write(piece));
        }
        for (_, adapter) in layers::<LowRank>(Member::Module(self.module() as &dyn Module)) {
            hasher.write(&adapter.alpha.to_le_bytes());
        }
        Ok(hasher.finish())
    }
}
