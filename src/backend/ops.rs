//! ggml's own ops. Each checks what ggml would abort on or misread, and panics instead.
//!
//! Extents are in ggml's order here: `[0]` is the innermost.

use std::ffi::c_int;
use std::ptr::null_mut;

use ggml_torch_sys as sys;

use super::graph::{checked_extents, ggml_type};
use super::{Graph, Handle};
use crate::DType::{self, BF16, F16, F32, I32, Q8_0};

type Raw = *mut sys::ggml_tensor;

/// Ops on two F32 tensors, of which the second may broadcast.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Arithmetic {
    Add,
    Sub,
    Mul,
    Div,
}

/// Ops on one dense F32 tensor. The last five work along rows.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Function {
    Abs,
    Neg,
    Sqrt,
    Exp,
    Log,
    Sin,
    Cos,
    Tanh,
    Sigmoid,
    Silu,
    Relu,
    GeluErf,
    GeluTanh,
    Softplus,
    Clamp { min: f32, max: f32 },
    Scale(f32),
    Softmax,
    LayerNorm { eps: f32 },
    RmsNorm { eps: f32 },
    Sum,
    Argsort { descending: bool },
}

impl Graph {
    /// A dense copy. Floats convert among themselves, and quantized types to F32. Those are copied
    /// as they are only if they are dense.
    pub fn copy(&mut self, x: Handle, dtype: DType) -> Handle {
        let from = self.dtype(x);
        assert!(Self::can_copy(from, dtype) || from == dtype && self.is_dense(x));
        if from == dtype && self.device != self.cpu() && self.looks_transposed(x) {
            return self.copy_in_four_dimensions(x);
        }
        // SAFETY: ggml has a kernel for the pair, and views of quantized data are whole rows.
        self.add(dtype, |graph, context| unsafe {
            match from == dtype {
                true => sys::ggml_cont(context, graph.raw(x)),
                false => sys::ggml_cast(context, graph.raw(x), ggml_type(dtype)),
            }
        })
    }

    /// Whether CUDA would take `x` for a stack of transposed dense matrices, which it is not.
    fn looks_transposed(&self, x: Handle) -> bool {
        let (&sys::ggml_tensor { ne, nb, .. }, size) = (self.header(x), self.dtype(x).type_size());
        let [columns, rows, _, outer] = ne.map(|extent| extent as usize);
        let passes_for_one = nb[1] == size && nb[2] == columns * rows * size && outer == 1;
        passes_for_one && columns > 1 && nb[0] != rows * size
    }

    /// Copies the three dimensions of `x` with the last as a fourth, which CUDA reads by its strides.
    fn copy_in_four_dimensions(&mut self, x: Handle) -> Handle {
        let &sys::ggml_tensor { ne: [a, b, c, _], nb, .. } = self.header(x);
        let (dtype, context) = (self.dtype(x), self.context());
        // SAFETY: the view has the elements of `x`, and so does the copy.
        unsafe {
            let view = sys::ggml_view_4d(context, self.raw(x), a, b, 1, c, nb[1], nb[2], nb[2], 0);
            (*view).nb[0] = nb[0];
            self.record(view, dtype, Some(x), self.device_of(x));
            self.add(dtype, |_, context| sys::ggml_cont_4d(context, view, a, b, c, 1))
        }
    }

    pub fn can_copy(from: DType, to: DType) -> bool {
        let is_float = |dtype| matches!(dtype, F32 | F16 | BF16);
        is_float(from) && is_float(to)
            || from.is_quantized() && to == F32
            || (from, to) == (I32, I32)
    }

    /// Tiles the dense `x` up to `sizes`.
    pub fn repeat(&mut self, x: Handle, sizes: &[usize]) -> Handle {
        let dtype = self.dtype(x);
        let extents @ [a, b, c, d] = checked_extents(dtype, sizes);
        assert!(matches!(dtype, F32 | F16 | BF16 | I32) && self.is_dense(x));
        assert!(divides(self.extents(x), extents));
        // SAFETY: checked above.
        self.add(dtype, |graph, context| unsafe {
            sys::ggml_repeat_4d(context, graph.raw(x), a, b, c, d)
        })
    }

    pub fn arithmetic(&mut self, op: Arithmetic, a: Handle, b: Handle) -> Handle {
        assert!(self.has_f32_rows(a) && self.has_f32_rows(b));
        assert!(divides(self.extents(b), self.extents(a)));
        // Vulkan fuses `f(x) * f(x)` into a kernel that reads the `f(x)` that it has left out.
        if op == Arithmetic::Mul && a == b && self.is_dense(a) {
            // SAFETY: it takes any dense F32 tensor.
            return self.add(F32, |graph, context| unsafe { sys::ggml_sqr(context, graph.raw(a)) });
        }
        let build = match op {
            Arithmetic::Add => sys::ggml_add,
            Arithmetic::Sub => sys::ggml_sub,
            Arithmetic::Mul => sys::ggml_mul,
            Arithmetic::Div => sys::ggml_div,
        };
        // SAFETY: checked above.
        self.add(F32, |graph, context| unsafe { build(context, graph.raw(a), graph.raw(b)) })
    }

    /// `silu(gate) * up`, which GPUs go on to fuse with the two products before it.
    pub fn swiglu(&mut self, gate: Handle, up: Handle) -> Handle {
        assert!([gate, up].iter().all(|&x| self.dtype(x) == F32 && self.is_dense(x)));
        assert!(self.extents(gate) == self.extents(up));
        // SAFETY: checked above.
        self.add(F32, |graph, context| unsafe {
            sys::ggml_swiglu_split(context, graph.raw(gate), graph.raw(up))
        })
    }

    pub fn function(&mut self, function: Function, x: Handle) -> Handle {
        assert!(self.dtype(x) == F32 && self.is_dense(x));
        if let Function::LayerNorm { eps } | Function::RmsNorm { eps } = function {
            assert!(eps >= 0.0);
        }
        let dtype = if matches!(function, Function::Argsort { .. }) { I32 } else { F32 };
        let x = self.raw(x);
        // SAFETY: all of these take any dense F32 tensor.
        self.add(dtype, |_, context| unsafe {
            match function {
                Function::Abs => sys::ggml_abs(context, x),
                Function::Neg => sys::ggml_neg(context, x),
                Function::Sqrt => sys::ggml_sqrt(context, x),
                Function::Exp => sys::ggml_exp(context, x),
                Function::Log => sys::ggml_log(context, x),
                Function::Sin => sys::ggml_sin(context, x),
                Function::Cos => sys::ggml_cos(context, x),
                Function::Tanh => sys::ggml_tanh(context, x),
                Function::Sigmoid => sys::ggml_sigmoid(context, x),
                Function::Silu => sys::ggml_silu(context, x),
                Function::Relu => sys::ggml_relu(context, x),
                Function::GeluErf => sys::ggml_gelu_erf(context, x),
                Function::GeluTanh => sys::ggml_gelu(context, x),
                Function::Softplus => sys::ggml_softplus(context, x),
                Function::Clamp { min, max } => sys::ggml_clamp(context, x, min, max),
                Function::Scale(factor) => sys::ggml_scale(context, x, factor),
                Function::Softmax => sys::ggml_soft_max(context, x),
                Function::LayerNorm { eps } => sys::ggml_norm(context, x, eps),
                Function::RmsNorm { eps } => sys::ggml_rms_norm(context, x, eps),
                Function::Sum => sys::ggml_sum_rows(context, x),
                Function::Argsort { descending: true } => {
                    sys::ggml_argsort(context, x, sys::GGML_SORT_ORDER_DESC)
                }
                Function::Argsort { .. } => sys::ggml_argsort(context, x, sys::GGML_SORT_ORDER_ASC),
            }
        })
    }

    /// Joins along ggml's dimension `dim`.
    pub fn concat(&mut self, a: Handle, b: Handle, dim: usize) -> Handle {
        assert!(dim < 4 && self.has_f32_rows(a) && self.has_f32_rows(b));
        assert!(
            (0..4).all(|other| other == dim || self.extents(a)[other] == self.extents(b)[other])
        );
        // SAFETY: checked above.
        self.add(F32, |graph, context| unsafe {
            sys::ggml_concat(context, graph.raw(a), graph.raw(b), dim as c_int)
        })
    }

    /// `x` times the transposed `weight`, each of whose matrices serves neighbouring ones of `x`.
    pub fn matmul(&mut self, weight: Handle, x: Handle) -> Handle {
        let ([k, _, wa, wb], [x_k, _, xa, xb]) = (self.extents(weight), self.extents(x));
        assert!(self.is_weight(weight) && self.has_f32_rows(x));
        assert!(k == x_k && xa % wa == 0 && xb % wb == 0);
        // SAFETY: checked above.
        let product = self.add(F32, |graph, context| unsafe {
            let product = sys::ggml_mul_mat(context, graph.raw(weight), graph.raw(x));
            if graph.dtype(weight) == F32 {
                sys::ggml_mul_mat_set_prec(product, sys::GGML_PREC_F32);
            }
            product
        });
        self.count_products(product, k)
    }

    /// Like `matmul`, with the matrix for each row chosen by `ids`, which must all be in range.
    pub fn expert_matmul(&mut self, experts: Handle, x: Handle, ids: Handle) -> Handle {
        let ([k, _, _, 1], [x_k, rows, tokens, 1], [used, id_tokens, 1, 1]) =
            (self.extents(experts), self.extents(x), self.extents(ids))
        else {
            panic!("an operand of the expert product has too many dimensions");
        };
        assert!(self.is_weight(experts) && self.has_f32_rows(x) && self.is_index(ids));
        assert!(k == x_k && tokens == id_tokens && (rows == 1 || rows == used));
        // SAFETY: checked above, and the caller vouches for the ids.
        let product = self.add(F32, |graph, context| unsafe {
            sys::ggml_mul_mat_id(context, graph.raw(experts), graph.raw(x), graph.raw(ids))
        });
        self.count_products(product, k)
    }

    /// Rows of each matrix of `table`, as F32. `indices` must all be in range.
    pub fn get_rows(&mut self, table: Handle, indices: Handle) -> Handle {
        assert!(self.is_weight(table) && self.is_index(indices));
        assert!(self.extents(indices)[1..] == [self.extents(table)[2], self.extents(table)[3], 1]);
        // SAFETY: checked above, and the caller vouches for the indices.
        self.add(F32, |graph, context| unsafe {
            sys::ggml_get_rows(context, graph.raw(table), graph.raw(indices))
        })
    }

    /// Overwrites rows of `target`, which nothing else may read, if its device can.
    ///
    /// `indices` must all be in range.
    pub fn set_rows(&mut self, target: Handle, rows: Handle, indices: Handle) -> Option<Handle> {
        let ([width, _, a, b], [count, ia, ib, one]) =
            (self.extents(target), self.extents(indices));
        assert!(matches!(self.dtype(target), F32 | F16 | BF16 | Q8_0) && self.is_dense(target));
        assert!(self.has_f32_rows(rows) && self.is_index(indices));
        assert!(
            self.extents(rows) == [width, count, a, b] && a % ia == 0 && b % ib == 0 && one == 1
        );
        let context = self.context();
        // SAFETY: checked above, and the caller vouches for the indices.
        let raw = unsafe {
            sys::ggml_set_rows(context, self.raw(target), self.raw(rows), self.raw(indices))
        };
        let device = self.device_of(target);
        self.supports(device, raw)
            .then(|| self.record(raw, self.dtype(target), Some(target), device))
    }

    /// Turns pair `i` of `x`, which is `[width, heads, tokens]`, by `position / divisors[i]`.
    ///
    /// The turned pairs are also multiplied by `magnitude`.
    pub fn rope(
        &mut self,
        x: Handle,
        positions: Handle,
        divisors: Handle,
        halves: bool,
        magnitude: f32,
    ) -> Handle {
        let ([width, _, tokens, _], pairs) = (self.extents(x), self.extents(divisors)[0]);
        assert!(self.has_f32_rows(x) && self.is_index(positions) && self.has_f32_rows(divisors));
        assert!(
            self.extents(positions) == [tokens, 1, 1, 1] && width % 2 == 0 && 2 * pairs <= width
        );
        let (rotated, mode) = (2 * pairs as c_int, if halves { 2 } else { 0 });
        // SAFETY: checked above. A base of 1 leaves the frequencies to the divisors alone.
        self.add(F32, |graph, context| unsafe {
            let (x, at, by) = (graph.raw(x), graph.raw(positions), graph.raw(divisors));
            sys::ggml_rope_ext(
                context, x, at, by, rotated, mode, 1, 1.0, 1.0, 0.0, magnitude, 32.0, 1.0,
            )
        })
    }

    /// The softmax of `scores * scale + mask`, with one more term in each head's denominator.
    pub fn masked_softmax(
        &mut self,
        scores: Handle,
        mask: Option<Handle>,
        scale: f32,
        sinks: Handle,
    ) -> Handle {
        assert!(self.dtype(scores) == F32 && self.is_dense(scores) && self.has_f32_rows(sinks));
        assert!(self.extents(sinks) == [self.extents(scores)[2], 1, 1, 1]);
        let mask = self.checked_mask(mask, F32, self.extents(scores));
        // SAFETY: checked above.
        self.add(F32, |graph, context| unsafe {
            let weights = sys::ggml_soft_max_ext(context, graph.raw(scores), mask, scale, 0.0);
            sys::ggml_soft_max_add_sinks(weights, graph.raw(sinks));
            weights
        })
    }

    /// Fused attention, giving `[width, heads, queries, batch]`, if the device has it.
    pub fn flash_attention(
        &mut self,
        [q, k, v]: [Handle; 3],
        mask: Option<Handle>,
        sinks: Option<Handle>,
        scale: f32,
        soft_cap: Option<f32>,
    ) -> Option<Handle> {
        let ([width, queries, heads, batch], [_, keys, kv_heads, _]) =
            (self.extents(q), self.extents(k));
        assert!(self.has_f32_rows(q) && self.has_rows(k) && self.has_rows(v));
        assert!(matches!((self.dtype(k), self.dtype(v)), (F16, F16 | F32) | (Q8_0, Q8_0)));
        assert!(heads % kv_heads == 0);
        assert!(self.extents(k) == [width, keys, kv_heads, batch]);
        assert!(self.extents(v)[1..] == self.extents(k)[1..]);
        assert!(sinks.is_none_or(|sinks| self.is_dense_f32(sinks, [heads, 1, 1, 1])));
        let mask = self.checked_mask(mask, F16, [keys, queries, heads, batch]);
        let (context, cap) = (self.context(), soft_cap.unwrap_or(0.0));
        // SAFETY: checked above.
        let raw = unsafe {
            let (q, k, v) = (self.raw(q), self.raw(k), self.raw(v));
            let raw = sys::ggml_flash_attn_ext(context, q, k, v, mask, scale, 0.0, cap);
            sys::ggml_flash_attn_ext_add_sinks(raw, sinks.map_or(null_mut(), |x| self.raw(x)));
            sys::ggml_flash_attn_ext_set_prec(raw, sys::GGML_PREC_F32);
            raw
        };
        let mixed =
            self.supports(self.device, raw).then(|| self.record(raw, F32, None, self.device))?;
        Some(self.count_products(mixed, keys))
    }

    /// Convolves each row of `[kernel - 1 + tokens, channels, batch]` with its row of `weight`, giving
    /// `[channels, tokens, batch]`.
    pub fn ssm_conv(&mut self, x: Handle, weight: Handle) -> Handle {
        let ([len, channels, batch, _], kernel) = (self.extents(x), self.extents(weight)[0]);
        assert!(self.is_dense_f32(x, [len, channels, batch, 1]) && kernel <= len);
        assert!(self.is_dense_f32(weight, [kernel, channels, 1, 1]));
        // SAFETY: checked above.
        self.add(F32, |graph, context| unsafe {
            sys::ggml_ssm_conv(context, graph.raw(x), graph.raw(weight))
        })
    }

    /// The result and then the new state, if the device has the op. Head `h` takes key head
    /// `h % key_heads`.
    pub fn gated_delta_net(
        &mut self,
        [q, k, v]: [Handle; 3],
        [decay, beta]: [Handle; 2],
        state: Handle,
    ) -> Option<Handle> {
        let ([width, heads, tokens, batch], key_heads) = (self.extents(v), self.extents(k)[1]);
        assert!([q, k].iter().all(|&x| self.is_dense_f32(x, [width, key_heads, tokens, batch])));
        assert!([decay, beta].iter().all(|&x| self.is_dense_f32(x, [1, heads, tokens, batch])));
        assert!(self.has_f32_rows(v) && heads % key_heads == 0);
        assert!(self.is_dense_f32(state, [width, width, heads, batch]));
        let [q, k, v, decay, beta, before] = [q, k, v, decay, beta, state].map(|x| self.raw(x));
        // SAFETY: checked above.
        let raw =
            unsafe { sys::ggml_gated_delta_net(self.context(), q, k, v, decay, beta, before, 1) };
        self.add_scan(raw, state, tokens)
    }

    /// Mamba-2's result and then the new state, if the device has the op. `sequences` must count
    /// from 0.
    pub fn ssm_scan(
        &mut self,
        state: Handle,
        x: Handle,
        [dt, a]: [Handle; 2],
        [b, c]: [Handle; 2],
        sequences: Handle,
    ) -> Option<Handle> {
        let ([rows, heads, tokens, batch], [width, groups, ..]) =
            (self.extents(x), self.extents(b));
        assert!(self.is_dense_f32(state, [width, rows, heads, batch]) && heads % groups == 0);
        assert!(self.is_dense_f32(x, self.extents(x)) && self.is_dense_f32(a, [1, heads, 1, 1]));
        assert!(self.is_dense_f32(dt, [heads, tokens, batch, 1]));
        assert!([b, c].iter().all(|&x| self.is_dense_f32(x, [width, groups, tokens, batch])));
        assert!(self.is_index(sequences) && self.extents(sequences) == [batch, 1, 1, 1]);
        let [before, x, dt, a, b, c, ids] = [state, x, dt, a, b, c, sequences].map(|x| self.raw(x));
        // SAFETY: checked above, and the caller vouches for the sequences.
        let raw = unsafe { sys::ggml_ssm_scan(self.context(), before, x, dt, a, b, c, ids, 1) };
        self.add_scan(raw, state, tokens)
    }

    fn add_scan(&mut self, raw: Raw, state: Handle, tokens: i64) -> Option<Handle> {
        if self.device == self.cpu() {
            let work = self.numel(state).saturating_mul(tokens as usize);
            self.ggml_cpu_work = self.ggml_cpu_work.saturating_add(work);
        }
        self.supports(self.device, raw).then(|| self.record(raw, F32, None, self.device))
    }

    fn checked_mask(&self, mask: Option<Handle>, dtype: DType, scores: [i64; 4]) -> Raw {
        mask.map_or(null_mut(), |mask| {
            let extents = self.extents(mask);
            assert!(
                self.dtype(mask) == dtype && self.is_dense(mask) && extents[..2] == scores[..2]
            );
            assert!((2..4).all(|dim| extents[dim] == 1 || extents[dim] == scores[dim]));
            self.raw(mask)
        })
    }

    /// Places a new node on the current device, or on the CPU if that device lacks the op.
    fn add(
        &mut self,
        dtype: DType,
        build: impl FnOnce(&Self, *mut sys::ggml_context) -> Raw,
    ) -> Handle {
        let context = self.context();
        let raw = build(self, context);
        let device = if self.supports(self.device, raw) { self.device } else { self.cpu() };
        let node = self.record(raw, dtype, None, device);
        if device == self.cpu() {
            self.ggml_cpu_work = self.ggml_cpu_work.saturating_add(self.numel(node));
        }
        node
    }

    /// Counts `terms` products for each element of `node`.
    fn count_products(&mut self, node: Handle, terms: i64) -> Handle {
        if self.device_of(node) == self.cpu() {
            let products = self.numel(node).saturating_mul(terms as usize);
            self.ggml_cpu_work = self.ggml_cpu_work.saturating_add(products / 4);
        }
        node
    }

    fn supports(&self, device: usize, node: Raw) -> bool {
        // SAFETY: the backend is alive, and the node is complete.
        device == self.cpu()
            || unsafe { sys::ggml_backend_supports_op(self.backends[device].raw(), node) }
    }

    fn numel(&self, x: Handle) -> usize {
        self.extents(x).iter().product::<i64>() as usize
    }

    fn has_rows(&self, x: Handle) -> bool {
        let strides = self.header(x).nb;
        strides[0] == self.dtype(x).type_size() && strides[0] <= strides[1]
    }

    fn has_f32_rows(&self, x: Handle) -> bool {
        self.dtype(x) == F32 && self.has_rows(x)
    }

    fn is_dense_f32(&self, x: Handle, extents: [i64; 4]) -> bool {
        self.dtype(x) == F32 && self.is_dense(x) && self.extents(x) == extents
    }

    fn is_weight(&self, x: Handle) -> bool {
        self.dtype(x).is_floating_point() && self.has_rows(x)
    }

    fn is_index(&self, x: Handle) -> bool {
        self.dtype(x) == I32 && self.is_dense(x)
    }
}

fn divides(small: [i64; 4], large: [i64; 4]) -> bool {
    small.iter().zip(large).all(|(&small, large)| small == 1 || small == large)
}
