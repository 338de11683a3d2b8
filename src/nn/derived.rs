//! What the code of `#[derive(Module)]` calls. Not part of the public API.

use std::borrow::Cow;
use std::fmt::Debug;

use crate::nn::Module;
use crate::{
    AttentionOptions, Context, ConvOptions, DType, GridSampleOptions, InterpolateOptions, Pairing,
    PoolOptions, RnnOptions, RopeConfig, Tensor,
};

/// What a field holds. An empty name means that the member is flattened into its owner.
#[derive(Clone)]
pub enum Member<'a, T, M> {
    Nothing,
    Setting(&'a dyn Debug),
    Tensor { tensor: T, is_buffer: bool },
    Module(M),
    List(Named<Self>),
}

pub type Named<T> = Vec<(Cow<'static, str>, T)>;
pub type MemberRef<'a> = Member<'a, &'a Tensor, &'a dyn Module>;
pub type MemberMut<'a> = Member<'a, &'a mut Tensor, &'a mut dyn Module>;

#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be a field of a module",
    note = "derive `Module` for it, or mark the field `#[module(skip)]` if it holds no weights"
)]
pub trait Field {
    fn member(&self, is_buffer: bool) -> MemberRef<'_>;
    fn member_mut(&mut self, is_buffer: bool) -> MemberMut<'_>;
}

#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be a buffer",
    note = "`#[module(buffer)]` is for a tensor, or an `Option`, `Vec` or array of tensors"
)]
pub trait Buffer {}

impl Buffer for Tensor {}
impl<T: Buffer> Buffer for Option<T> {}
impl<T: Buffer> Buffer for Vec<T> {}
impl<T: Buffer, const N: usize> Buffer for [T; N] {}

/// Compiles only for what can be a buffer. A submodule would stay trainable without a word.
pub fn buffer<T: Buffer>(_: &T) {}

impl Field for Tensor {
    fn member(&self, is_buffer: bool) -> MemberRef<'_> {
        Member::Tensor { tensor: self, is_buffer }
    }

    fn member_mut(&mut self, is_buffer: bool) -> MemberMut<'_> {
        Member::Tensor { tensor: self, is_buffer }
    }
}

impl<T: Field> Field for Option<T> {
    fn member(&self, is_buffer: bool) -> MemberRef<'_> {
        self.as_ref().map_or(Member::Nothing, |field| field.member(is_buffer))
    }

    fn member_mut(&mut self, is_buffer: bool) -> MemberMut<'_> {
        self.as_mut().map_or(Member::Nothing, |field| field.member_mut(is_buffer))
    }
}

fn numbered<T>(members: impl Iterator<Item = T>) -> Named<T> {
    members.enumerate().map(|(position, member)| (position.to_string().into(), member)).collect()
}

impl<T: Field> Field for [T] {
    fn member(&self, is_buffer: bool) -> MemberRef<'_> {
        Member::List(numbered(self.iter().map(|field| field.member(is_buffer))))
    }

    fn member_mut(&mut self, is_buffer: bool) -> MemberMut<'_> {
        Member::List(numbered(self.iter_mut().map(|field| field.member_mut(is_buffer))))
    }
}

macro_rules! wrappers {
    ($([$($parameters:tt)*] $wrapper:ty => $inner:ty,)*) => {$(
        impl<$($parameters)*> Field for $wrapper {
            fn member(&self, is_buffer: bool) -> MemberRef<'_> {
                <$inner>::member(self, is_buffer)
            }

            fn member_mut(&mut self, is_buffer: bool) -> MemberMut<'_> {
                <$inner>::member_mut(self, is_buffer)
            }
        }
    )*};
}

wrappers! {
    [T: Field + ?Sized] Box<T> => T,
    [T: Field] Vec<T> => [T],
    [T: Field, const N: usize] [T; N] => [T],
}

macro_rules! without_weights {
    (|$value:pat_param| $member:expr; $($type:ty),*) => {$(
        impl Field for $type {
            fn member(&self, _: bool) -> MemberRef<'_> {
                let $value = self;
                $member
            }

            fn member_mut(&mut self, _: bool) -> MemberMut<'_> {
                Member::Nothing
            }
        }
    )*};
}

without_weights!(|value| Member::Setting(value); bool, u8, u16, u32, u64, usize, i8, i16, i32, i64, isize);
without_weights!(|value| Member::Setting(value); f32, f64, String, &'static str, DType, Pairing);
without_weights!(|value| Member::Setting(value); ConvOptions, PoolOptions);
without_weights!(|value| Member::Setting(value); GridSampleOptions, InterpolateOptions, RnnOptions);
without_weights!(|_| Member::Nothing; AttentionOptions, Context, RopeConfig);
