//! The steps, from first to last.

use super::blocks::Blocks;
use super::{Cell, Recurrent};
use crate::Result;
use crate::kernels::math::{flushed, sigmoid, tanh};
use crate::kernels::simd::tiles::{Rows, transpose};
use crate::kernels::simd::{Disjoint, Simd, with_simd};
use crate::kernels::{Cpu, View};

/// Writes [`Recurrent::planes`]. All of `x` are contiguous F32:
/// - the inputs' shares of the gates, `[steps, batch, gates * hidden]`;
/// - the weight `[gates * hidden, hidden]`;
/// - the first `h`;
/// - an LSTM's first `c`, or the bias of a GRU's product.
pub(crate) fn rnn(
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
    let [inputs, weight, first_h, fourth] = [0, 1, 2, 3].map(|at| x[at].dense::<f32>());
    let (steps, batch, hidden) = (x[0].layout.sizes[0], x[2].layout.sizes[0], x[2].layout.sizes[1]);
    let (cell, gates, plane) = (recurrent.cell, recurrent.cell.gates(), batch * hidden);
    let (states, saved) = out.split_at_mut(cell.state_planes(steps) * plane);
    let (all_h, last_c) = states.split_at_mut(steps * plane);
    let (last_c, saved) = (Disjoint::new(last_c), Disjoint::new(saved));

    let blocks = Blocks::new::<S>(cpu, [batch, hidden], hidden, gates)?;
    blocks.each(|block| {
        let (rows, units) = (block.rows.clone(), block.units.clone());
        let (len, mut parts) = (units.len(), block.parts::<S>());
        let width = parts.width;
        for (first, columns, panel) in parts.each_panel() {
            let row = |column: usize| {
                let (gate, unit) = ((first + column) / len, (first + column) % len);
                &weight[(gate * hidden + units.start + unit) * hidden..]
            };
            transpose(simd, row, [columns, hidden], panel, width);
        }
        if cell == Cell::Lstm {
            for (row, c) in rows.zip(parts.carried.chunks_mut(len)) {
                c.copy_from_slice(&fourth[row * hidden..][units.clone()]);
            }
        }
    })?;

    let (mut planes, mut before) = (all_h.chunks_mut(plane), first_h);
    for done in 0..steps {
        let step = recurrent.step(done, steps);
        let own = if recurrent.reverse { planes.next_back() } else { planes.next() };
        let own = own.expect("there is a plane for each step");
        let after = Disjoint::new(own);
        blocks.each(|block| {
            let (rows, units) = (block.rows.clone(), block.units.clone());
            let (len, mut parts) = (units.len(), block.parts::<S>());
            parts.multiply(simd, Rows::new(before, hidden).skip(rows.start));
            let memory = parts.sums.chunks_mut(parts.step).zip(parts.carried.chunks_mut(len));
            for (row, (sums, carried)) in rows.zip(memory) {
                let (sums, number) = (&mut sums[..gates * len], step * batch + row);
                let place = |row: usize| row * hidden + units.start;
                let input = |gate: usize| &inputs[place(number * gates + gate)..][..len];
                // SAFETY: these units of this row belong to this block alone.
                let h = unsafe { after.slice(place(row), len) };
                simd.run(
                    #[inline(always)]
                    || match cell {
                        Cell::Lstm => lstm([0, 1, 2, 3].map(input), sums, carried, h),
                        Cell::Gru => {
                            let bias = [0, 1, 2].map(|gate| &fourth[place(gate)..][..len]);
                            let old = &before[place(row)..][..len];
                            gru([0, 1, 2].map(input), bias, old, sums, carried, h);
                        }
                    },
                );
                if recurrent.saves {
                    let first = number * cell.saved_rows();
                    for (row, values) in (first..).zip(sums.chunks(len).chain([&*carried])) {
                        // SAFETY: likewise.
                        unsafe { saved.slice(place(row), len) }.copy_from_slice(values);
                    }
                }
                if cell == Cell::Lstm && done + 1 == steps {
                    // SAFETY: likewise.
                    unsafe { last_c.slice(place(row), len) }.copy_from_slice(carried);
                }
            }
        })?;
        before = own;
    }
    Ok(())
}

/// Turns the products in `gates` into the gates, and moves `c` on.
#[inline(always)]
fn lstm(inputs: [&[f32]; 4], gates: &mut [f32], c: &mut [f32], h: &mut [f32]) {
    let len = h.len();
    for (number, (gate, input)) in gates.chunks_mut(len).zip(inputs).enumerate() {
        if number == 2 {
            for (gate, input) in gate.iter_mut().zip(input) {
                *gate = tanh(*gate + input);
            }
        } else {
            for (gate, input) in gate.iter_mut().zip(input) {
                *gate = sigmoid(*gate + input);
            }
        }
    }
    let gate = |number: usize| &gates[number * len..][..len];
    let (input, forget, new, output, c) = (gate(0), gate(1), gate(2), gate(3), &mut c[..len]);
    for at in 0..len {
        c[at] = flushed(forget[at] * c[at] + input[at] * new[at]);
        h[at] = flushed(output[at] * tanh(c[at]));
    }
}

/// Turns the products in `gates` into the gates, and leaves that of the new gate in `product`.
#[inline(always)]
fn gru(
    inputs: [&[f32]; 3],
    biases: [&[f32]; 3],
    old: &[f32],
    gates: &mut [f32],
    product: &mut [f32],
    h: &mut [f32],
) {
    let len = h.len();
    let (first, new) = gates.split_at_mut(2 * len);
    for (gate, (input, bias)) in first.chunks_exact_mut(len).zip(inputs.into_iter().zip(biases)) {
        let (input, bias) = (&input[..len], &bias[..len]);
        for at in 0..len {
            gate[at] = sigmoid(gate[at] + bias[at] + input[at]);
        }
    }
    let (reset, update) = (&first[..len], &first[len..][..len]);
    let (input, bias, old) = (&inputs[2][..len], &biases[2][..len], &old[..len]);
    let (new, product) = (&mut new[..len], &mut product[..len]);
    for at in 0..len {
        product[at] = new[at] + bias[at];
        new[at] = tanh(input[at] + reset[at] * product[at]);
        h[at] = flushed((old[at] - new[at]) * update[at] + new[at]);
    }
}
