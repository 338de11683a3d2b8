//! Dividing the state among the threads, and each thread's product with its packed weights.

use std::ops::Range;
use std::sync::Mutex;

use crate::Result;
use crate::backend::lock;
use crate::kernels::Cpu;
use crate::kernels::simd::tiles::{PANEL_VECTORS, Product, Rows};
use crate::kernels::simd::{Scratch, Simd, share_out};

/// A cache line of floats, which threads do not share.
const LINE: usize = 16;
/// The depth that is summed at once, so that a panel stays in the first cache.
const CHUNK: usize = 128;
/// A thread's least share of a step, in multiply-adds.
const SMALL_JOB: usize = 1 << 15;

/// Some rows of the batch and some hidden units, with a product for them.
pub(super) struct Block {
    pub rows: Range<usize>,
    pub units: Range<usize>,
    depth: usize,
    columns: usize,
    memory: Scratch,
}

/// A block's memory.
pub(super) struct Parts<'a> {
    /// `[columns / width, depth, width]`.
    pub panels: &'a mut [f32],
    pub width: usize,
    /// `[rows, step]`, where the product is written.
    pub sums: &'a mut [f32],
    pub step: usize,
    /// `[rows, units]`, which lasts from one step to the next.
    pub carried: &'a mut [f32],
    depth: usize,
    columns: usize,
}

impl Block {
    fn lens<S: Simd>(rows: usize, units: usize, depth: usize, columns: usize) -> [usize; 3] {
        let step = columns.next_multiple_of(PANEL_VECTORS * S::LANES);
        [depth * step, rows * step, rows * units]
    }

    pub fn parts<S: Simd>(&mut self) -> Parts<'_> {
        let (depth, columns, width) = (self.depth, self.columns, PANEL_VECTORS * S::LANES);
        let lens = Self::lens::<S>(self.rows.len(), self.units.len(), depth, columns);
        let [panels, sums, carried] = self.memory.parts(lens);
        let step = columns.next_multiple_of(width);
        Parts { panels, width, sums, step, carried, depth, columns }
    }
}

impl Parts<'_> {
    /// The first column, the number of columns and the memory of each panel.
    pub fn each_panel(&mut self) -> impl Iterator<Item = (usize, usize, &mut [f32])> {
        let (width, columns) = (self.width, self.columns);
        let panels = (0..).step_by(width).zip(self.panels.chunks_mut(self.depth * width));
        panels.map(move |(first, panel)| (first, width.min(columns - first), panel))
    }

    /// Writes `x` times the panels to the sums.
    pub fn multiply<S: Simd>(&mut self, simd: S, x: Rows<'_, f32>) {
        let (rows, width) = (self.sums.len() / self.step, self.width);
        for done in (0..self.depth).step_by(CHUNK) {
            let (a, depth) = (Rows::new(&x.data[done..], x.step).matrix(), self.depth - done);
            for (first, panel) in (0..).step_by(width).zip(self.panels.chunks(self.depth * width)) {
                let b = Rows::new(panel, width).skip(done);
                let vectors = width.min(self.columns - first).div_ceil(S::LANES);
                let (depth, accumulate) = (depth.min(CHUNK), done > 0);
                Product { a, b, rows, depth, vectors, accumulate, ahead: 0 }.write(
                    simd,
                    &mut self.sums[first..],
                    self.step,
                );
            }
        }
    }
}

/// The blocks of a `[batch, hidden]` state. They do not overlap.
pub(super) struct Blocks<'a> {
    cpu: Cpu<'a>,
    blocks: Vec<Mutex<Block>>,
}

impl<'a> Blocks<'a> {
    /// Each unit has `columns` of a product that sums over `depth`.
    pub fn new<S: Simd>(
        cpu: Cpu<'a>,
        [batch, hidden]: [usize; 2],
        depth: usize,
        columns: usize,
    ) -> Result<Self> {
        let work = (batch * hidden).saturating_mul(depth * columns);
        let threads = (work / SMALL_JOB).clamp(1, cpu.workers.threads());
        // Units are divided first, since then each thread reads only a part of the weights.
        let units = hidden.div_ceil(threads).next_multiple_of(LINE);
        let rows = batch.div_ceil(threads / hidden.div_ceil(units));
        let pieces =
            |len: usize, each| (0..len).step_by(each).map(move |at| at..len.min(at + each));
        let mut blocks = Vec::new();
        for rows in pieces(batch, rows) {
            for units in pieces(hidden, units) {
                let (rows, columns) = (rows.clone(), units.len() * columns);
                let lens = Block::lens::<S>(rows.len(), units.len(), depth, columns);
                let memory = Scratch::with_parts(&lens)?;
                blocks.push(Mutex::new(Block { rows, units, depth, columns, memory }));
            }
        }
        Ok(Self { cpu, blocks })
    }

    /// Runs `body` on every block, each usually on the thread that had it before.
    pub fn each(&self, body: impl Fn(&mut Block) + Sync) -> Result<()> {
        share_out(self.cpu.workers, self.blocks.len(), self.blocks.len(), &|numbers| {
            numbers.for_each(|number| body(&mut lock(&self.blocks[number])));
            Ok(())
        })
    }
}
