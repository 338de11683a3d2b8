//! Several elementwise ops in one pass over memory. What lies between them stays in the cache.

use bytemuck::{cast_slice, cast_slice_mut};

use super::elementwise::{binary_run, compare_run, select_run, unary_run};
use super::runs::{Runs, gather_run};
use super::{Binary, Comparison, Cpu, Isa, Unary, View};
use crate::DType;
use crate::layout::Layout;

/// An op on F32 values. Bool values are held as 0 and 1.
#[derive(Clone, Copy)]
pub(crate) enum Operation {
    Unary(Unary),
    Binary(Binary),
    Compare(Comparison),
    Where,
    Copy,
}

/// Where an operand is.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Place {
    View(usize),
    Register(usize),
}

pub(crate) struct Instruction {
    pub operation: Operation,
    /// An op with fewer operands ignores the rest.
    pub operands: [Place; 3],
    /// Not one of the operands.
    pub register: usize,
}

/// The last instruction gives the result.
pub(crate) struct Chain {
    /// The number of an F32 or Bool source, and a layout with the result's sizes.
    pub views: Vec<(usize, Layout)>,
    pub instructions: Vec<Instruction>,
}

/// What a thread keeps between its runs.
#[derive(Default)]
struct Scratch {
    /// The run of each view that cannot be read in place, and where it started.
    copies: Vec<(Buffer, usize)>,
    registers: Vec<Buffer>,
}

/// Floats that start on a cache line, since a vector that straddles two costs twice.
#[derive(Default)]
struct Buffer {
    memory: Vec<f32>,
    start: usize,
    len: usize,
}

impl Buffer {
    /// Makes room for `len` floats, of unspecified value.
    fn resized(&mut self, len: usize) -> &mut [f32] {
        const LINE: usize = 16;
        if self.memory.len() < len + LINE {
            self.memory = vec![0.0; len + LINE];
            self.start = self.memory.as_ptr().addr().wrapping_neg() / 4 % LINE;
        }
        self.len = len;
        &mut self.memory[self.start..][..len]
    }

    #[inline]
    fn first(&self, len: usize) -> &[f32] {
        &self.memory[self.start..][..len]
    }
}

impl Chain {
    /// Each run costs a little for every view, so a longer chain is cut.
    pub const MOST_VIEWS: usize = 12;

    /// `dtype` is F32 or Bool.
    pub fn run(&self, cpu: Cpu<'_>, sources: &[View<'_>], dtype: DType, out: &mut [u8]) {
        match self.views.len() {
            ..=6 => self.walk::<6>(cpu, sources, dtype, out),
            _ => self.walk::<{ Self::MOST_VIEWS }>(cpu, sources, dtype, out),
        }
    }

    fn walk<const N: usize>(
        &self,
        cpu: Cpu<'_>,
        sources: &[View<'_>],
        dtype: DType,
        out: &mut [u8],
    ) {
        let runs = Runs::<N>::new(std::array::from_fn(|at| &self.views[at % self.views.len()].1));
        if dtype == DType::F32 {
            return runs.fill(cpu, cast_slice_mut(out), |scratch, starts, out| {
                self.compute(cpu.isa, sources, [&starts, &runs.strides], scratch, out);
            });
        }
        runs.fill(cpu, out, |(scratch, flags): &mut (_, Vec<f32>), starts, out| {
            flags.resize(out.len(), 0.0);
            self.compute(cpu.isa, sources, [&starts, &runs.strides], scratch, flags);
            cpu.isa.vectorize(
                #[inline(always)]
                || out.iter_mut().zip(flags).for_each(|(out, flag)| *out = (*flag != 0.0).into()),
            );
        });
    }

    fn compute(
        &self,
        isa: Isa,
        sources: &[View<'_>],
        [starts, strides]: [&[usize]; 2],
        Scratch { copies, registers }: &mut Scratch,
        out: &mut [f32],
    ) {
        let len = out.len();
        copies.resize_with(self.views.len(), Default::default);
        registers.resize_with(self.instructions.len(), Buffer::default);
        let mut views = [&[][..]; Self::MOST_VIEWS];
        for (at, (copy, copied_from)) in copies.iter_mut().enumerate() {
            let (source, start, stride) = (sources[self.views[at].0], starts[at], strides[at]);
            if source.dtype == DType::F32 && stride == 1 {
                views[at] = &source.elements()[start..][..len];
                continue;
            }
            // A scalar, or a row that repeats, is copied only once.
            if *copied_from != start || copy.len < len {
                load(isa, source, start, stride, copy.resized(len));
                *copied_from = start;
            }
            views[at] = copy.first(len);
        }
        for (at, instruction) in self.instructions.iter().enumerate() {
            let mut register = std::mem::take(&mut registers[instruction.register]);
            let is_last = at + 1 == self.instructions.len();
            let target = if is_last { &mut *out } else { register.resized(len) };
            let operand = |at: usize| match instruction.operands[at] {
                Place::View(view) => views[view],
                Place::Register(register) => registers[register].first(len),
            };
            let (a, b, c) = (operand(0), operand(1), operand(2));
            match instruction.operation {
                Operation::Unary(op) => unary_run(isa, op, a, target),
                Operation::Binary(op) => binary_run(isa, op, a, b, target),
                Operation::Compare(op) => compare_run(isa, op, a, b, target),
                Operation::Where => select_run::<f32, u32>(
                    isa,
                    a,
                    cast_slice(b),
                    cast_slice(c),
                    cast_slice_mut(target),
                ),
                Operation::Copy => target.copy_from_slice(a),
            }
            registers[instruction.register] = register;
        }
    }
}

fn load(isa: Isa, source: View<'_>, start: usize, stride: usize, out: &mut [f32]) {
    isa.vectorize(
        #[inline(always)]
        || match (source.dtype, stride) {
            (DType::F32, _) => gather_run(&source.elements()[start..], stride, out),
            (_, 1) => out.iter_mut().zip(&source.data[start..]).for_each(|(to, &x)| *to = x.into()),
            _ => (0..out.len()).for_each(|at| out[at] = source.data[start + at * stride].into()),
        },
    );
}
