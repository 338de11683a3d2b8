//! The keys and values of an encoder's output, which a decoder's layer reads for every token.

use crate::{AttentionOptions, Tensor};

/// Keys and values, each `[batch, heads, tokens, head_dim]`.
#[derive(Clone)]
pub(super) struct Cross(pub [Tensor; 2]);

impl Cross {
    #[track_caller]
    pub fn attend(&self, query: &Tensor, options: &AttentionOptions) -> Tensor {
        let [keys, values] = &self.0;
        query.flash_attention(keys, values, options)
    }

    /// For queries of one token each, `[rows, heads, 1, _]`, which all read one input. As the
    /// tokens of one row they read it once.
    #[track_caller]
    pub fn attend_rows(&self, query: &Tensor, options: &AttentionOptions) -> Tensor {
        self.attend(&query.transpose(0, 2), options).transpose(0, 2)
    }

    pub fn is(&self, other: &Self) -> bool {
        self.0.iter().zip(&other.0).all(|(a, b)| a.identity() == b.identity())
    }
}

#[track_caller]
pub(super) fn required(cross: Option<&Cross>) -> &Cross {
    cross.expect(
        "attend_cross: this layer has no encoder's keys and values. Call `Session::encode` \
         before generating, or `set_cross` on a cache of your own",
    )
}
