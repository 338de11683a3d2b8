//! Tells a running comparison what each module took and gave.

use std::any::Any;
use std::collections::HashMap;

use crate::Tensor;
use crate::nn::Module;
use crate::nn::derived::Member;
use crate::nn::module::join;
use crate::tensor::trace::{Event, Source, is_on, note};

/// The last step of a built-in layer's `forward`.
#[inline]
pub(crate) fn layer(module: &(impl Module + ?Sized), input: &Tensor, output: Tensor) -> Tensor {
    called(module, Some(input), output)
}

#[inline]
pub(in crate::nn) fn called(
    module: &(impl Any + ?Sized),
    input: Option<&Tensor>,
    output: Tensor,
) -> Tensor {
    if is_on() {
        note_call(source(module), input, &output);
    }
    output
}

#[cold]
fn note_call(source: Source, input: Option<&Tensor>, output: &Tensor) {
    note(|| Event { source, input: input.cloned(), output: output.clone() });
}

fn source<M: Any + ?Sized>(module: &M) -> Source {
    Source::Module { address: std::ptr::from_ref(module).addr(), kind: M::type_id(module) }
}

/// The path of `root` and of each module below it. Modules of no size can share an address, and
/// those that do are left out.
pub(in crate::nn) fn paths(root: &dyn Module) -> HashMap<Source, Option<String>> {
    let (mut paths, mut stack) = (HashMap::new(), vec![(String::new(), root.member(false))]);
    while let Some((path, member)) = stack.pop() {
        let members = match member {
            Member::Module(module) => {
                let entry = paths.entry(source::<dyn Any>(module));
                entry.and_modify(|path| *path = None).or_insert(Some(path.clone()));
                module.members()
            }
            Member::List(members) => members,
            _ => continue,
        };
        stack.extend(members.into_iter().map(|(name, member)| (join(&path, &name), member)));
    }
    paths
}
