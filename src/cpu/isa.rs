//! The instruction set that the kernels run with.

/// Features that this processor is known to have. The kernels use these and no others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Isa(u8);

/// What an instruction set may have. None implies another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Feature {
    /// With FMA and F16C.
    Avx2,
    /// Dot products of bytes in 256 bits.
    AvxVnni,
    /// F, BW, DQ and VL.
    Avx512,
    /// Dot products of bytes in 512 bits.
    Avx512Vnni,
    /// Arm's vectors of 128 bits.
    Neon,
    /// Their dot products of bytes.
    Dotprod,
    /// Their products of small matrices of bytes.
    I8mm,
}

impl Feature {
    fn is_detected(self) -> bool {
        #[cfg(target_arch = "x86_64")]
        {
            use std::arch::is_x86_feature_detected as has;
            match self {
                Self::Avx2 => has!("avx2") && has!("fma") && has!("f16c"),
                Self::AvxVnni => has!("avxvnni"),
                Self::Avx512 => {
                    has!("avx512f") && has!("avx512bw") && has!("avx512dq") && has!("avx512vl")
                }
                Self::Avx512Vnni => has!("avx512vnni"),
                Self::Neon | Self::Dotprod | Self::I8mm => false,
            }
        }
        #[cfg(target_arch = "aarch64")]
        {
            use std::arch::is_aarch64_feature_detected as has;
            match self {
                Self::Neon => has!("neon"),
                Self::Dotprod => has!("dotprod"),
                Self::I8mm => has!("i8mm"),
                Self::Avx2 | Self::AvxVnni | Self::Avx512 | Self::Avx512Vnni => false,
            }
        }
        #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
        false
    }
}

impl Isa {
    /// Whatever the compiler may assume for the target.
    pub const PORTABLE: Self = Self(0);

    pub const AVX2: &[Feature] = &[Feature::Avx2];
    pub const AVX_VNNI: &[Feature] = &[Feature::Avx2, Feature::AvxVnni];
    pub const AVX512: &[Feature] = &[Feature::Avx2, Feature::Avx512];
    pub const AVX512_VNNI: &[Feature] = &[Feature::Avx2, Feature::Avx512, Feature::Avx512Vnni];
    pub const NEON: &[Feature] = &[Feature::Neon];
    pub const NEON_DOTPROD: &[Feature] = &[Feature::Neon, Feature::Dotprod];
    pub const NEON_I8MM: &[Feature] = &[Feature::Neon, Feature::Dotprod, Feature::I8mm];
    /// The sets that have kernels, the fastest first.
    #[cfg(target_arch = "aarch64")]
    pub const SETS: [&[Feature]; 3] = [Self::NEON_I8MM, Self::NEON_DOTPROD, Self::NEON];
    #[cfg(not(target_arch = "aarch64"))]
    pub const SETS: [&[Feature]; 4] = [Self::AVX512_VNNI, Self::AVX512, Self::AVX_VNNI, Self::AVX2];

    /// The set of `features`, if the processor has them all.
    pub fn new(features: &[Feature]) -> Option<Self> {
        let bits = features.iter().fold(0, |bits, &feature| bits | 1 << feature as u8);
        features.iter().all(|feature| feature.is_detected()).then_some(Self(bits))
    }

    pub fn best() -> Self {
        Self::SETS.into_iter().find_map(Self::new).unwrap_or(Self::PORTABLE)
    }

    #[inline(always)]
    pub fn has(self, feature: Feature) -> bool {
        self.0 & 1 << feature as u8 != 0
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
            #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
            fn avx512<R>(body: impl FnOnce() -> R) -> R {
                body()
            }
            if self.has(Feature::Avx512) {
                // SAFETY: an `Isa` has only features that were detected.
                return unsafe { avx512(body) };
            } else if self.has(Feature::Avx2) {
                // SAFETY: as above.
                return unsafe { avx2(body) };
            }
        }
        body()
    }
}
