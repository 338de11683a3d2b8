//! A submodule whose key differs from one architecture to the next.

use std::ops::Deref;

use crate::nn::derived::{Field, Member, MemberMut, MemberRef};

/// For a field that is marked `flatten`.
pub(super) struct Keyed<M> {
    pub key: String,
    pub module: M,
}

impl<M> Keyed<M> {
    pub fn new(key: impl Into<String>, module: M) -> Self {
        Self { key: key.into(), module }
    }
}

impl<M> Deref for Keyed<M> {
    type Target = M;

    fn deref(&self) -> &M {
        &self.module
    }
}

impl<M: Field> Field for Keyed<M> {
    fn member(&self, is_buffer: bool) -> MemberRef<'_> {
        Member::List(vec![(self.key.clone().into(), self.module.member(is_buffer))])
    }

    fn member_mut(&mut self, is_buffer: bool) -> MemberMut<'_> {
        Member::List(vec![(self.key.clone().into(), self.module.member_mut(is_buffer))])
    }
}
