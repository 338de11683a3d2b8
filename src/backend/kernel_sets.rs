//! The choice of kernels for the CPU.

use std::fmt;

use crate::cpu::{Feature, Isa};
use crate::{Error, Result};

/// Whose kernels run on the CPU, and with which instruction set.
///
/// ```
/// use ggml_torch::{Backend, CpuOptions, Kernels};
///
/// println!("{}", Backend::cpu(CpuOptions::new())?.kernels());
/// let plain = Backend::cpu(CpuOptions::new().kernels(Kernels::Ggml))?;
/// assert_eq!(plain.kernels().to_string(), "ggml");
/// # Ok::<(), ggml_torch::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Kernels {
    /// Ours, for the fastest instruction set that the processor has, and otherwise ggml's. On Arm
    /// it is also ggml's where that was built with dot products, as on a Mac.
    #[default]
    Auto,
    /// Ours with AVX2 alone, or ggml's on a processor that lacks it.
    Avx2,
    /// ggml's, wherever they give PyTorch's answers.
    Ggml,
    /// Ours with AVX2 and AVX-VNNI. A processor that lacks them gives an error, as for all that follow.
    AvxVnni,
    /// Ours with AVX-512, but not its VNNI.
    Avx512,
    /// Ours with AVX-512 and its VNNI.
    Avx512Vnni,
    /// Ours with Arm's NEON alone.
    Neon,
    /// Ours with NEON and its dot products.
    NeonDotprod,
    /// Ours with NEON, its dot products and its matrix products.
    NeonI8mm,
}

impl Kernels {
    const VARIABLE: &str = "GGML_TORCH_KERNELS";
    const ALL: [Self; 9] = [
        Self::Auto,
        Self::Avx2,
        Self::AvxVnni,
        Self::Avx512,
        Self::Avx512Vnni,
        Self::Neon,
        Self::NeonDotprod,
        Self::NeonI8mm,
        Self::Ggml,
    ];

    pub(super) fn from_environment() -> Result<Self> {
        let name = std::env::var_os(Self::VARIABLE).unwrap_or_default().to_ascii_lowercase();
        let found = Self::ALL.into_iter().find(|each| name.is_empty() || name == each.name());
        found.ok_or_else(|| {
            let (variable, names) = (Self::VARIABLE, Self::ALL.map(Self::name).join(", "));
            Error::InvalidArgument(format!("{variable} is {name:?}, but must be one of {names}"))
        })
    }

    /// The kernels that this choice gives on this processor.
    pub(super) fn resolve(self) -> Result<Self> {
        let has_them = |kernels: &Self| kernels.features().and_then(Isa::new).is_some();
        let is_best = |kernels: &Self| has_them(kernels) && kernels.isa() == Isa::best();
        match self {
            Self::Auto if ggml_has_arm_dot_products() => Ok(Self::Ggml),
            Self::Auto => Ok(Self::ALL.into_iter().find(is_best).unwrap_or(Self::Ggml)),
            _ if has_them(&self) => Ok(self),
            Self::Avx2 | Self::Ggml => Ok(Self::Ggml),
            _ => Err(Error::InvalidArgument(format!(
                "the {self} kernels were asked for, but this processor lacks their instructions"
            ))),
        }
    }

    /// What our kernels run with. Beside ggml's, that is those for the ops that it lacks.
    pub(crate) fn isa(self) -> Isa {
        self.features().and_then(Isa::new).unwrap_or_else(Isa::best)
    }

    fn features(self) -> Option<&'static [Feature]> {
        match self {
            Self::Auto | Self::Ggml => None,
            Self::Avx2 => Some(Isa::AVX2),
            Self::AvxVnni => Some(Isa::AVX_VNNI),
            Self::Avx512 => Some(Isa::AVX512),
            Self::Avx512Vnni => Some(Isa::AVX512_VNNI),
            Self::Neon => Some(Isa::NEON),
            Self::NeonDotprod => Some(Isa::NEON_DOTPROD),
            Self::NeonI8mm => Some(Isa::NEON_I8MM),
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Auto => "auto",
            Self::Avx2 => "avx2",
            Self::Ggml => "ggml",
            Self::AvxVnni => "avx-vnni",
            Self::Avx512 => "avx512",
            Self::Avx512Vnni => "avx512-vnni",
            Self::Neon => "neon",
            Self::NeonDotprod => "neon-dotprod",
            Self::NeonI8mm => "neon-i8mm",
        }
    }
}

/// With them it repacks weights, and so takes fewer instructions for a token than we do.
fn ggml_has_arm_dot_products() -> bool {
    // As a plugin, it is the best variant for the processor.
    #[cfg(feature = "dynamic-backends")]
    return Isa::best().has(Feature::Dotprod);
    #[cfg(not(feature = "dynamic-backends"))]
    // SAFETY: the function returns a constant.
    return unsafe { ggml_torch_sys::ggml_cpu_has_dotprod() } != 0;
}

impl fmt::Display for Kernels {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
