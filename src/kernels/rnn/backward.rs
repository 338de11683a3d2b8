//! The gradients of the steps, from last to first.

use super::blocks::{Block, Blocks};
use super::{Cell, Recurrent};
use crate::Result;
use crate::kernels::math::{flushed, tanh};
use crate::kernels::simd::tiles::{Rows, widen};
use crate::kernels::simd::{Disjoint, Simd, with_simd};
use crate::kernels::{Cpu, View};

/// Writes [`Cell::gradient_planes`]. `x` is the contiguous gradient of the states, the last three
/// inputs of [`rnn`](super::rnn), and all that it wrote.
pub(crate) fn rnn_gradients(
    cpu: Cpu<'_>,
    recurrent: Recurrent,
    x: &[View<'_>],
    out: &mut [f32],
) -> Result<()> {
    with_simd!(cpu.isa, |simd| run(simd, cpu, recurrent, x, out))
}

fn run<S: Simd>(
    simd: S,
    cpu: Cpu<'_>,
    recurrent: Recurrent,
    x: &[View<'_>],
    out: &mut [f32],
) -> Result<()> {
    let [given, weight, first_h, first_c, all] = [0, 1, 2, 3, 4].map(|at| x[at].dense::<f32>());
    let (cell, batch, hidden) = (recurrent.cell, x[2].layout.sizes[0], x[2].layout.sizes[1]);
    let (steps, gates) = (x[0].layout.sizes[0] - cell.state_planes(0), cell.gates());
    let (plane, depth) = (batch * hidden, gates * hidden);
    let (all_h, saved) = all.split_at(given.len());
    let (of_h, rest) = out.split_at_mut(plane);
    let (of_inputs, rest) = rest.split_at_mut(steps * gates * plane);
    // An LSTM's products are added to its inputs as they are, so the two have one gradient.
    let (of_products, other) =
        if cell == Cell::Lstm { (of_inputs, rest) } else { (rest, of_inputs) };
    let (of_h, other) = (Disjoint::new(of_h), Disjoint::new(other));

    // An LSTM carries the gradient of `c`, and a GRU the part of that of `h` that skips the gates.
    let blocks = Blocks::new::<S>(cpu, [batch, hidden], depth, 1)?;
    blocks.each(|block| {
        let (rows, units) = (block.rows.clone(), block.units.clone());
        let mut parts = block.parts::<S>();
        let width = parts.width;
        for (first, columns, panel) in parts.each_panel() {
            let weights = Rows::new(&weight[units.start + first..], hidden);
            widen(simd, weights, [depth, columns], panel, width);
        }
        parts.sums.fill(0.0);
        for (row, carried) in rows.zip(parts.carried.chunks_mut(units.len())) {
            match cell {
                Cell::Lstm => {
                    carried.copy_from_slice(&given[steps * plane + row * hidden..][units.clone()]);
                }
                Cell::Gru => carried.fill(0.0),
            }
        }
    })?;

    let (mut planes, mut later) = (of_products.chunks_mut(gates * plane), None);
    for done in (0..steps).rev() {
        let step = recurrent.step(done, steps);
        let earlier = done.checked_sub(1).map(|done| recurrent.step(done, steps));
        let own = if recurrent.reverse { planes.next() } else { planes.next_back() };
        let own = own.expect("there are planes for each step");
        let products = Disjoint::new(own);
        blocks.each(|block| {
            let (first, len) = (block.units.start, block.units.len());
            let place = |row: usize| row * hidden + first;
            each_row(simd, block, later, |row, of_h, carried| {
                let number = |step: usize| step * batch + row;
                let saved =
                    |step, at| &saved[place(number(step) * cell.saved_rows() + at)..][..len];
                let (own, given) = (|at| saved(step, at), &given[place(number(step))..][..len]);
                // SAFETY: these units of this row belong to this block alone.
                let out = |gate: usize| unsafe { products.slice(place(row * gates + gate), len) };
                simd.run(
                    #[inline(always)]
                    || {
                        of_h.iter_mut().zip(given).for_each(|(sum, term)| *sum += term);
                        if cell == Cell::Lstm {
                            let old = earlier.map_or(&first_c[place(row)..], |step| saved(step, 4));
                            let own = [own(0), own(1), own(2), own(3), own(4)];
                            return lstm(own, old, of_h, carried, [out(0), out(1), out(2), out(3)]);
                        }
                        let old = earlier.map_or(first_h, |step| &all_h[step * plane..]);
                        let (own, old) = ([own(0), own(1), own(2), own(3)], &old[place(row)..]);
                        let at = |gate: usize| place(number(step) * gates + gate);
                        // SAFETY: likewise.
                        let input = |gate| unsafe { other.slice(at(gate), len) };
                        let inputs = [input(0), input(1), input(2)];
                        gru(own, old, of_h, carried, inputs, [out(0), out(1), out(2)]);
                    },
                );
            });
        })?;
        later = Some(Rows::new(&*own, depth));
    }

    blocks.each(|block| {
        let (first, len) = (block.units.start, block.units.len());
        each_row(simd, block, later, |row, sums, carried| {
            // SAFETY: these units of this row belong to this block alone.
            let part = |of: Disjoint<'_>, values: &[f32]| unsafe {
                of.slice(row * hidden + first, len).copy_from_slice(values)
            };
            match cell {
                Cell::Lstm => part(other, carried),
                Cell::Gru => sums.iter_mut().zip(carried).for_each(|(sum, term)| *sum += *term),
            }
            part(of_h, sums);
        });
    })
}

/// Takes the gradient of the `later` step's products back through the weight. Then calls `body`
/// with each row's number, its part of that, and what it carries.
fn each_row<S: Simd>(
    simd: S,
    block: &mut Block,
    later: Option<Rows<'_, f32>>,
    body: impl Fn(usize, &mut [f32], &mut [f32]),
) {
    let (rows, len) = (block.rows.clone(), block.units.len());
    let mut parts = block.parts::<S>();
    if let Some(later) = later {
        parts.multiply(simd, later.skip(rows.start));
    }
    let memory = parts.sums.chunks_mut(parts.step).zip(parts.carried.chunks_mut(len));
    rows.zip(memory).for_each(|(row, (sums, carried))| body(row, &mut sums[..len], carried));
}

/// Writes the gradients of the gates' sums, and moves that of `c` back to the `old` one.
#[inline(always)]
fn lstm(saved: [&[f32]; 5], old: &[f32], of_h: &[f32], of_c: &mut [f32], out: [&mut [f32]; 4]) {
    let ([input, forget, new, output, c], [of_input, of_forget, of_new, of_output]) = (saved, out);
    let len = of_h.len();
    let (input, forget, new, old) = (&input[..len], &forget[..len], &new[..len], &old[..len]);
    let (output, c, of_c) = (&output[..len], &c[..len], &mut of_c[..len]);
    // A loop for each result, since one that wrote them all would not be vectorized.
    for (at, out) in of_output[..len].iter_mut().enumerate() {
        let squashed = tanh(c[at]);
        of_c[at] += of_h[at] * output[at] * (1.0 - squashed * squashed);
        *out = through_sigmoid(of_h[at] * squashed, output[at]);
    }
    for (at, out) in of_input[..len].iter_mut().enumerate() {
        *out = through_sigmoid(of_c[at] * new[at], input[at]);
    }
    for (at, out) in of_new[..len].iter_mut().enumerate() {
        *out = through_tanh(of_c[at] * input[at], new[at]);
    }
    for (at, out) in of_forget[..len].iter_mut().enumerate() {
        *out = through_sigmoid(of_c[at] * old[at], forget[at]);
        of_c[at] = flushed(of_c[at] * forget[at]);
    }
}

/// Writes the gradients of the inputs and of the products. `skipping` is what reaches `h` past the
/// later step's gates, and becomes the same for the `old` one.
#[inline(always)]
fn gru(
    [reset, update, new, product]: [&[f32]; 4],
    old: &[f32],
    of_h: &[f32],
    skipping: &mut [f32],
    [of_reset, of_update, of_new]: [&mut [f32]; 3],
    of_products: [&mut [f32]; 3],
) {
    let len = of_h.len();
    let (reset, update, new) = (&reset[..len], &update[..len], &new[..len]);
    let (product, old) = (&product[..len], &old[..len]);
    let (skipping, of_new) = (&mut skipping[..len], &mut of_new[..len]);
    for (at, out) in of_update[..len].iter_mut().enumerate() {
        let of_h = of_h[at] + skipping[at];
        *out = through_sigmoid(of_h * (old[at] - new[at]), update[at]);
        of_new[at] = through_tanh(of_h * (1.0 - update[at]), new[at]);
        skipping[at] = flushed(of_h * update[at]);
    }
    for (at, out) in of_reset[..len].iter_mut().enumerate() {
        *out = through_sigmoid(of_new[at] * product[at], reset[at]);
    }
    for (at, out) in of_products[2][..len].iter_mut().enumerate() {
        *out = flushed(of_new[at] * reset[at]);
    }
    of_products[0].copy_from_slice(of_reset);
    of_products[1].copy_from_slice(of_update);
}

/// Gradients fade along a sequence, and subnormal ones would slow every product that reads them.
#[inline(always)]
fn through_sigmoid(gradient: f32, result: f32) -> f32 {
    flushed(gradient * result * (1.0 - result))
}

#[inline(always)]
fn through_tanh(gradient: f32, result: f32) -> f32 {
    flushed(gradient * (1.0 - result * result))
}
