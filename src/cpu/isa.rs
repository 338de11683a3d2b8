//! The instruction set that the kernels run with.

/// An instruction set that this processor is known to have.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Isa(Level);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Level {
    /// Whatever the compiler may assume for the target.
    Portable,
    /// AVX2 with FMA and F16C.
    Avx2,
    /// AVX-512 F, BW, DQ, VL and VNNI.
    Avx512,
}

impl Isa {
    pub const PORTABLE: Self = Self(Level::Portable);

    pub fn best() -> Self {
        #[cfg(target_arch = "x86_64")]
        {
            use std::arch::is_x86_feature_detected as has;
            if has!("avx2") && has!("fma") && has!("f16c") {
                let wide =
                    has!("avx512f") && has!("avx512bw") && has!("avx512dq") && has!("avx512vl");
                return Self(if wide && has!("avx512vnni") { Level::Avx512 } else { Level::Avx2 });
            }
        }
        Self::PORTABLE
    }

    /// `level`, if the processor has it.
    pub fn new(level: Level) -> Option<Self> {
        (level <= Self::best().0).then_some(Self(level))
    }

    pub fn level(self) -> Level {
        self.0
    }

    /// Runs `body` compiled for this instruction set, so that its plain loops are vectorized.
    ///
    /// Only inlined code gains: mark the closure and what it calls `#[inline(always)]`.
    #[inline(always)]
    pub fn vectorize<R>(self, body: impl FnOnce() -> R) -> R {
        #[cfg(target_arch = "x86_64")]
        {
            #[target_feature(enable = "avx2,fma,f16c")]
            fn avx2<R>(body: impl FnOnce() -> R) -> R {
                body()
            }
            #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
            fn avx512<R>(body: impl FnOnce() -> R) -> R {
                body()
            }
            match self.0 {
                // SAFETY: an `Isa` exists only for features that were detected.
                Level::Avx2 => return unsafe { avx2(body) },
                // SAFETY: as above.
                Level::Avx512 => return unsafe { avx512(body) },
                Level::Portable => {}
            }
        }
        body()
    }
}
