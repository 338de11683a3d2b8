//! Making tensors.

use bytemuck::{bytes_of, cast_slice};

use super::args::{Number, checked_sizes};
use super::{Context, Element, Scalar, Shape, Steps, Tensor, must, numel_within_limit};
use crate::backend::{Bytes, Storage};
use crate::graph::{Node, Op};
use crate::{DType, Error, Result};

impl Context {
    /// A tensor of `data`, in row-major order. It is an error if `shape` holds another number.
    #[track_caller]
    pub fn tensor<T: Element>(&self, data: &[T], shape: impl Shape) -> Result<Tensor> {
        let sizes = checked_sizes("tensor", &shape.ints())?;
        if sizes.iter().product::<usize>() != data.len() {
            return Err(Error::Shape(format!(
                "{} values were given for shape {sizes:?}",
                data.len()
            )));
        }
        self.written_by::<T>(&sizes, |slots| {
            slots.iter_mut().zip(data).for_each(|(slot, value)| *slot = value.store());
        })
    }

    /// A tensor whose values `fill` writes over zeros, with no vector on the way.
    #[track_caller]
    pub(super) fn written_by<T: Element>(
        &self,
        sizes: &[usize],
        fill: impl FnOnce(&mut [T::Stored]),
    ) -> Result<Tensor> {
        let len = T::DTYPE.bytes(numel_within_limit(sizes)?);
        let storage = Storage::filled(len, |bytes| fill(bytemuck::cast_slice_mut(bytes)))?;
        Ok(self.remember(self.stored(T::DTYPE, sizes, storage)))
    }

    /// A tensor over dense row-major `bytes`, which are copied only if they are misaligned.
    #[track_caller]
    pub(crate) fn tensor_from_bytes(
        &self,
        dtype: DType,
        sizes: &[usize],
        bytes: Bytes,
    ) -> Result<Tensor> {
        let numel = numel_within_limit(sizes)?;
        check_blocks(dtype, sizes)?;
        if dtype.row_size(numel) != Some(bytes.len()) {
            return Err(Error::Shape(format!(
                "{} bytes were given for {dtype} {sizes:?}",
                bytes.len()
            )));
        }
        Ok(self.remember(self.stored(dtype, sizes, Storage::sharing(bytes, dtype)?)))
    }

    /// Zeros of any dtype. They take no memory until they are used.
    #[track_caller]
    pub fn new_tensor(&self, dtype: DType, shape: impl Shape) -> Tensor {
        self.remember(self.zeros_of(dtype, &must(checked_sizes("new_tensor", &shape.ints()))))
    }

    /// An F32 tensor of rank 0.
    #[track_caller]
    pub fn new_f32(&self, value: f32) -> Tensor {
        self.scalar(Number::Float(value.into()), DType::F32)
    }

    /// An I32 tensor of rank 0.
    #[track_caller]
    pub fn new_i32(&self, value: i32) -> Tensor {
        self.scalar(Number::Int(value.into()), DType::I32)
    }

    /// F32 zeros.
    #[track_caller]
    pub fn zeros(&self, shape: impl Shape) -> Tensor {
        self.new_tensor(DType::F32, shape)
    }

    /// F32 ones.
    #[track_caller]
    pub fn ones(&self, shape: impl Shape) -> Tensor {
        self.full(shape, 1.0)
    }

    /// One value repeated: F32 for a float, I64 for an integer, or Bool.
    #[track_caller]
    pub fn full(&self, shape: impl Shape, value: impl Scalar) -> Tensor {
        let value = value.number();
        self.scalar(value, value.dtype()).broadcast(&must(checked_sizes("full", &shape.ints())))
    }

    /// The F32 identity matrix.
    #[track_caller]
    pub fn eye(&self, size: usize) -> Tensor {
        self.ones(size).diag(0)
    }

    /// Evenly spaced values up to but without the end: I64 for integers, and otherwise F32.
    ///
    /// ```
    /// # let ctx = ggml_torch::Context::cpu()?;
    /// assert_eq!(ctx.arange(3).to_vec::<i64>()?, [0, 1, 2]);
    /// assert_eq!(ctx.arange(4..6).to_vec::<i64>()?, [4, 5]);
    /// assert_eq!(ctx.arange((1, 0, -0.5)).to_vec::<f32>()?, [1.0, 0.5]);
    /// # Ok::<(), ggml_torch::Error>(())
    /// ```
    #[track_caller]
    pub fn arange(&self, steps: impl Steps) -> Tensor {
        self.range(steps.steps())
    }

    #[track_caller]
    fn range(&self, numbers: [Number; 3]) -> Tensor {
        /// Up to here the values are written at once, so that positions are data and not an op.
        const EAGER: usize = 1 << 12;
        let [start, end, step] = numbers.map(Number::to_f64);
        let reaches = (end - start) / step >= 0.0 && (end - start).is_finite() && step != 0.0;
        assert!(reaches, "arange: steps of {step} do not lead from {start} to {end}");
        let (dtype, len, data) = if numbers.iter().any(|number| number.dtype() == DType::F32) {
            (
                DType::F32,
                ((end - start) / step).ceil() as usize,
                [start, step].map(|x| x.to_bits() as i64),
            )
        } else {
            let [start, end, step] = numbers.map(Number::to_i64);
            (DType::I64, end.abs_diff(start).div_ceil(step.unsigned_abs()) as usize, [start, step])
        };
        if len > EAGER {
            return Tensor::apply(Op::Arange, dtype, &[len], &[&must(self.tensor(&data, 2))]);
        }
        let values =
            Storage::filled(dtype.bytes(len), |out| crate::graph::arange(dtype, data, out));
        self.stored(dtype, &[len], must(values))
    }

    /// F32 values drawn uniformly from `[0, 1)`. See [`manual_seed`](Self::manual_seed).
    #[track_caller]
    pub fn rand(&self, shape: impl Shape) -> Tensor {
        self.random(false, &must(checked_sizes("rand", &shape.ints())))
    }

    /// F32 values drawn from the standard normal distribution.
    #[track_caller]
    pub fn randn(&self, shape: impl Shape) -> Tensor {
        self.random(true, &must(checked_sizes("randn", &shape.ints())))
    }

    #[track_caller]
    fn random(&self, normal: bool, sizes: &[usize]) -> Tensor {
        let seed = must(self.tensor(&[self.next_seed() as i64], ()));
        self.remember(Tensor::apply(Op::Random { normal }, DType::F32, sizes, &[&seed]))
    }

    #[track_caller]
    pub(super) fn zeros_of(&self, dtype: DType, sizes: &[usize]) -> Tensor {
        must(check_blocks(dtype, sizes).and(numel_within_limit(sizes)));
        Tensor {
            view: Node::pending(Op::Zeros, dtype, sizes, Default::default()),
            context: self.clone(),
        }
    }

    /// A tensor of rank 0.
    #[track_caller]
    pub(super) fn scalar(&self, value: Number, dtype: DType) -> Tensor {
        let storage = match dtype {
            DType::F32 => Storage::copy_of(bytes_of(&(value.to_f64() as f32))),
            DType::I64 => Storage::copy_of(bytes_of(&value.to_i64())),
            DType::I32 => Storage::copy_of(bytes_of(&(value.to_i64() as i32))),
            DType::Bool => Storage::copy_of(cast_slice(&[value.to_f64() != 0.0])),
            _ => return self.scalar(value, DType::F32).to(dtype),
        };
        self.stored(dtype, &[], must(storage))
    }

    #[track_caller]
    pub(super) fn stored(&self, dtype: DType, sizes: &[usize], storage: Storage) -> Tensor {
        Tensor { view: Node::stored(dtype, sizes, storage), context: self.clone() }
    }
}

impl Tensor {
    /// Zeros with this tensor's shape and dtype, or F32 if that is quantized.
    #[track_caller]
    pub fn zeros_like(&self) -> Self {
        self.full_like(0)
    }

    /// Ones with this tensor's shape and dtype, or F32 if that is quantized.
    #[track_caller]
    pub fn ones_like(&self) -> Self {
        self.full_like(1)
    }

    /// `value` repeated with this tensor's shape and dtype, or F32 if that is quantized.
    #[track_caller]
    pub fn full_like(&self, value: impl Scalar) -> Self {
        let dtype = if self.dtype().is_quantized() { DType::F32 } else { self.dtype() };
        self.context.scalar(value.number(), dtype).broadcast(self.sizes())
    }
}

pub(super) fn check_blocks(dtype: DType, sizes: &[usize]) -> Result<()> {
    let block = dtype.block_size();
    if sizes.last().unwrap_or(&1).is_multiple_of(block) {
        return Ok(());
    }
    Err(Error::Shape(format!(
        "{dtype} needs a last size that is a multiple of {block}, but the shape is {sizes:?}"
    )))
}
