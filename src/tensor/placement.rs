//! Putting tensors on devices and in buffers.

use std::sync::{Arc, Weak};

use super::{Context, Tensor, must};
use crate::backend::{Backend, BackendBuffer, BufferUsage, Storage, lock};
use crate::graph::Operand;
use crate::{Error, Result};

impl Tensor {
    /// The same values on `backend`, which must be one of the context's. Ops on them follow.
    #[track_caller]
    pub fn to_device(&self, backend: &Backend) -> Self {
        let scheduler = self.context.scheduler();
        let position = must(scheduler.position(backend));
        if self.numel() == 0 || scheduler.tensor_backend(self).as_ref() == Some(backend) {
            return self.clone();
        }
        let copy = self.deep_clone();
        copy.view.node.pin(position);
        copy
    }

    /// Like [`to_device`](Self::to_device), but at once and with no copy on the way.
    pub(crate) fn sent_to(&self, backend: &Backend) -> Result<Self> {
        let scheduler = self.context.scheduler();
        scheduler.position(backend)?;
        let is_there = scheduler.tensor_backend(self).map_or(backend.is_cpu(), |at| at == *backend);
        if is_there {
            return Ok(self.clone());
        }
        let whole = self.whole_blocks();
        let (dtype, bytes) = (whole.dtype(), whole.bytes()?);
        let storage = Storage::copy_on(backend, dtype, self.sizes(), &bytes)?;
        bytes.release();
        Ok(self.context.stored(dtype, self.sizes(), storage))
    }

    /// Computes the value and moves it into `buffer`, for all clones and views of this tensor.
    ///
    /// It is an error if this is a view, if it is in a buffer already, or if `buffer` is too full.
    pub fn assign_buffer(&self, buffer: &BackendBuffer) -> Result<()> {
        self.check_assignable(buffer.backend())?;
        if self.numel() == 0 {
            return Ok(());
        }
        let bytes = self.bytes()?;
        let _no_evaluation = self.context.scheduler().executor();
        self.check_assignable(buffer.backend())?;
        self.view.node.relocate(buffer.store(self.dtype(), &self.view.node.sizes, &bytes)?);
        bytes.release();
        Ok(())
    }

    fn check_assignable(&self, backend: &Backend) -> Result<()> {
        self.context.scheduler().position(backend)?;
        let fault = if !self.layout().is_contiguous() || self.numel() != self.view.node.numel() {
            "is a view of another: assign that one, or a deep_clone"
        } else if self.is_assigned() {
            "is in a buffer already"
        } else {
            return Ok(());
        };
        let sizes = self.sizes();
        Err(Error::InvalidArgument(format!("assign_buffer: a tensor of shape {sizes:?} {fault}")))
    }

    fn is_assigned(&self) -> bool {
        self.view.node.value().is_some_and(|value| value.is_assigned())
    }
}

impl BackendBuffer {
    /// A buffer of just the size for `tensors`, which are [assigned](Tensor::assign_buffer) to it.
    pub fn for_tensors<'a>(
        backend: &Backend,
        tensors: impl IntoIterator<Item = &'a Tensor>,
        usage: BufferUsage,
    ) -> Result<Self> {
        let mut tensors = Vec::from_iter(tensors);
        tensors.iter().try_for_each(|tensor| tensor.check_assignable(backend))?;
        tensors.sort_by_key(|tensor| tensor.view.node.serial);
        tensors.dedup_by_key(|tensor| tensor.view.node.serial);
        let room = |x: &&Tensor| Self::room_for(backend, x.dtype(), &x.view.node.sizes);
        let buffer = Self::new(backend, tensors.iter().map(room).sum::<Result<_>>()?, usage)?;
        tensors.iter().try_for_each(|tensor| tensor.assign_buffer(&buffer))?;
        Ok(buffer)
    }

    /// A buffer for the live tensors that `context` made or loaded and that are in no buffer yet.
    ///
    /// Scalars, ranges, repeated values and the results of ops are not among them.
    pub fn for_context(backend: &Backend, context: &Context, usage: BufferUsage) -> Result<Self> {
        // A running graph may be overwriting a value that it found no other handle to.
        let no_evaluation = context.scheduler().executor();
        let nodes: Vec<_> = lock(context.leaves()).iter().filter_map(Weak::upgrade).collect();
        drop(no_evaluation);
        let tensor = |node| Tensor { view: Operand::whole(node), context: context.clone() };
        let tensors: Vec<_> = nodes.into_iter().map(tensor).filter(|x| !x.is_assigned()).collect();
        Self::for_tensors(backend, &tensors, usage)
    }
}

impl Context {
    /// Notes a tensor that was made from nothing, for [`BackendBuffer::for_context`].
    pub(super) fn remember(&self, tensor: Tensor) -> Tensor {
        if tensor.dim() > 0 {
            let mut leaves = lock(self.leaves());
            if leaves.len() == leaves.capacity() {
                leaves.retain(|leaf| leaf.strong_count() > 0);
                let live = leaves.len();
                leaves.reserve(live);
            }
            leaves.push(Arc::downgrade(&tensor.view.node));
        }
        tensor
    }
}
