//! Norm layers whose weight and bias can be left out.

/// Implements `Module` for a layer with a field `affine`, without which its parameters have no keys.
macro_rules! affine_module {
    ($name:ident, [$($parameter:ident),*], [$($setting:ident),*]) => {
        const _: () = {
            use $crate::nn::derived::{Field, Member, MemberMut, MemberRef, Named};

            impl $crate::nn::Module for $name {
                fn title(&self) -> &'static str {
                    stringify!($name)
                }

                fn members(&self) -> Named<MemberRef<'_>> {
                    let parameters =
                        [$((stringify!($parameter).into(), self.$parameter.member(false))),*];
                    let settings = [$((stringify!($setting).into(), self.$setting.member(false))),*];
                    parameters.into_iter().filter(|_| self.affine).chain(settings).collect()
                }

                fn members_mut(&mut self) -> Named<MemberMut<'_>> {
                    let parameters =
                        [$((stringify!($parameter).into(), self.$parameter.member_mut(false))),*];
                    parameters.into_iter().filter(|_| self.affine).collect()
                }
            }

            impl Field for $name {
                fn member(&self, _: bool) -> MemberRef<'_> {
                    Member::Module(self)
                }

                fn member_mut(&mut self, _: bool) -> MemberMut<'_> {
                    Member::Module(self)
                }
            }
        };
    };
}

pub(super) use affine_module;
