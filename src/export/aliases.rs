//! In-place ops. Our tensors are immutable, so a write through a view makes a new base, and the
//! other views of that base are taken again when they are read.

use super::aten::{self, Op};
use super::expr::{Expr, Head};
use super::graph::Meta;

/// A tensor of PyTorch's graph, whose value may change.
struct Cell {
    value: Expr,
    meta: Meta,
    view: Option<View>,
    /// The tensor that owns the memory.
    root: usize,
    /// How many writes to that memory `value` includes.
    version: usize,
}

#[derive(Clone)]
pub struct View {
    pub base: usize,
    /// The call that takes the view of its first argument, or `None` for all of the base.
    pub call: Option<Expr>,
}

/// Makes a statement of an expression, and gives its variable.
pub type Emit<'a> = dyn FnMut(Expr, &Meta) -> Expr + 'a;

#[derive(Default)]
pub struct Cells(Vec<Cell>);

impl Cells {
    pub fn add(&mut self, value: Expr, meta: Meta, view: Option<View>) -> usize {
        let base = view.as_ref().map(|view| &self.0[view.base]);
        let (root, version) = base.map_or((self.0.len(), 0), |base| (base.root, base.version));
        self.0.push(Cell { value, meta, view, root, version });
        self.0.len() - 1
    }

    pub fn meta(&self, cell: usize) -> &Meta {
        &self.0[cell].meta
    }

    /// The tensor's value now.
    pub fn read(&mut self, cell: usize, emit: &mut Emit) -> Expr {
        let version = self.0[self.0[cell].root].version;
        let bases = std::iter::successors(Some(cell), |&at| Some(self.0[at].view.as_ref()?.base));
        let stale = Vec::from_iter(bases.take_while(|&at| self.0[at].version != version));
        for at in stale.into_iter().rev() {
            let View { base, call } = self.0[at].view.clone().expect("a root is never stale");
            let mut value = self.0[base].value.clone();
            if let Some(mut call) = call.filter(|call| !call.args.is_empty()) {
                call.args[0] = value;
                value = emit(call, &self.0[at].meta);
            }
            (self.0[at].value, self.0[at].version) = (value, version);
        }
        self.0[cell].value.clone()
    }

    /// Gives a tensor that was just read a new value, and its bases with it.
    pub fn write(&mut self, mut cell: usize, mut value: Expr, emit: &mut Emit) {
        let root = &self.0[self.0[cell].root];
        let version = root.version + 1;
        if matches!(root.value.head, Head::Weight(_)) {
            let why = "an op that changes a weight or a buffer in place".into();
            value = emit(Head::Unsupported(why).into(), &self.0[cell].meta);
        }
        loop {
            (self.0[cell].value, self.0[cell].version) = (value.clone(), version);
            let Some(View { base, call }) = &self.0[cell].view else { return };
            if let Some(call) = call {
                let written =
                    aten::write_through(&Op::default(), call, &self.0[*base].value, value);
                let written = written.unwrap_or_else(|why| Head::Unsupported(why).into());
                value = emit(written, &self.0[*base].meta);
            }
            cell = *base;
        }
    }
}
