//! What will run the model.

use std::str::FromStr;

/// The interpreter's build, and what its caller needs of it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Device {
    /// Its kernels.
    pub kernels: Kernels,
    /// Its processor. Without one, the arena has room for the kernels' needs on any.
    pub core: Option<Core>,
    /// The size of its pointers, on which its records depend.
    pub word_size: WordSize,
    /// Whether the inputs must still hold their values after a run.
    pub keeps_inputs: bool,
}

impl From<Kernels> for Device {
    fn from(kernels: Kernels) -> Self {
        Self { kernels, ..Self::default() }
    }
}

/// The kernels that will run the model.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Kernels {
    /// Any at all: no output shares a byte with an input.
    #[default]
    Any,
    /// The portable reference kernels.
    Reference,
    /// Arm's CMSIS-NN, on any Cortex-M.
    CmsisNn,
    /// Espressif's ESP-NN, on any ESP32.
    EspNn,
}

/// A kind of processor, for which a library has kernels of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Core {
    /// A Cortex-M without vector instructions: M0, M3 or M23.
    CortexM0,
    /// One with the DSP extension: M4, M7 or M33.
    CortexM4,
    /// One with Helium: M52, M55 or M85.
    CortexM55,
    /// Any ESP32 but the next two.
    Esp32,
    /// The ESP32-S3.
    Esp32S3,
    /// The ESP32-P4.
    Esp32P4,
}

impl FromStr for Core {
    type Err = &'static str;

    /// Reads a processor's name, such as `cortex-m0+` or `ESP32-C3`.
    fn from_str(name: &str) -> Result<Self, Self::Err> {
        let name = name.to_lowercase().replace(['-', '_', ' '], "");
        match (name.strip_prefix("cortexm"), name.strip_prefix("esp32")) {
            (Some("0" | "0+" | "0plus" | "1" | "3" | "23"), _) => Ok(Self::CortexM0),
            (Some("4" | "4f" | "7" | "7f" | "33" | "33f" | "35p"), _) => Ok(Self::CortexM4),
            (Some("52" | "55" | "85"), _) => Ok(Self::CortexM55),
            (_, Some("" | "s2" | "c2" | "c3" | "c5" | "c6" | "c61" | "h2")) => Ok(Self::Esp32),
            (_, Some("s3")) => Ok(Self::Esp32S3),
            (_, Some("p4")) => Ok(Self::Esp32P4),
            _ => Err("name a Cortex-M or an ESP32, as in cortex-m0+, cortex-m4, esp32 or esp32-s3"),
        }
    }
}

/// The size of a pointer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum WordSize {
    /// A microcontroller.
    #[default]
    Bits32,
    /// A host, with the interpreter of the `tflite-micro` Python package.
    Bits64,
}

impl WordSize {
    /// Picks from a pair of sizes, of which the first is for 32 bits.
    pub(crate) fn pick<T>(self, [narrow, wide]: [T; 2]) -> T {
        if self == Self::Bits32 { narrow } else { wide }
    }

    pub(crate) fn bytes(self) -> u64 {
        self.pick([4, 8])
    }
}

/// A library of kernels as compiled for one kind of core. Each asks for other buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Build {
    Reference,
    Cmsis(Arm),
    Esp(Chip),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Arm {
    Plain,
    Dsp,
    /// Arm's own compiler gets another 1 × 1 convolution.
    DspArmclang,
    /// With `KERNELS_OPTIMIZED_FOR_SPEED`, sums of weights are kept in the tail.
    HeliumForSpeed,
    HeliumForSize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Chip {
    Generic,
    S3,
    P4,
}

impl Build {
    /// Each core's builds stand together.
    const ALL: [Self; 9] = [
        Self::Reference,
        Self::Cmsis(Arm::Plain),
        Self::Cmsis(Arm::Dsp),
        Self::Cmsis(Arm::DspArmclang),
        Self::Cmsis(Arm::HeliumForSpeed),
        Self::Cmsis(Arm::HeliumForSize),
        Self::Esp(Chip::Generic),
        Self::Esp(Chip::S3),
        Self::Esp(Chip::P4),
    ];

    /// The reference kernels are for any.
    fn core(self) -> Option<Core> {
        Some(match self {
            Self::Reference => return None,
            Self::Cmsis(Arm::Plain) => Core::CortexM0,
            Self::Cmsis(Arm::Dsp | Arm::DspArmclang) => Core::CortexM4,
            Self::Cmsis(Arm::HeliumForSpeed | Arm::HeliumForSize) => Core::CortexM55,
            Self::Esp(Chip::Generic) => Core::Esp32,
            Self::Esp(Chip::S3) => Core::Esp32S3,
            Self::Esp(Chip::P4) => Core::Esp32P4,
        })
    }

    /// The name under which its figure is shown, with those of the builds for the same core.
    pub fn name(self) -> &'static str {
        match self.core() {
            None => "reference",
            Some(Core::CortexM0) => "cortex-m0",
            Some(Core::CortexM4) => "cortex-m4",
            Some(Core::CortexM55) => "cortex-m55",
            Some(Core::Esp32) => "esp32",
            Some(Core::Esp32S3) => "esp32-s3",
            Some(Core::Esp32P4) => "esp32-p4",
        }
    }
}

impl Device {
    /// The builds that may run the model. There is none if the kernels are not for the core.
    pub(crate) fn possible(self) -> Vec<Build> {
        let is_of_library = |build: &Build| match (self.kernels, build) {
            (Kernels::CmsisNn, Build::Cmsis(core)) => {
                self.word_size == WordSize::Bits32 || *core == Arm::Plain
            }
            (Kernels::Any, _)
            | (Kernels::Reference, Build::Reference)
            | (Kernels::EspNn, Build::Esp(_)) => true,
            _ => false,
        };
        let is_for_core =
            |build: &Build| self.core.zip(build.core()).is_none_or(|(own, its)| own == its);
        Build::ALL.into_iter().filter(is_of_library).filter(is_for_core).collect()
    }

    /// Those on which the arena must be enough. An ESP32-S3 holds a layer's weights in scratch,
    /// which would set every other board's budget, so it counts only where it is asked for.
    pub(crate) fn budgeted(self) -> Vec<Build> {
        let mut builds = self.possible();
        if self.kernels == Kernels::Any && self.core.is_none() {
            builds.retain(|build| match build {
                Build::Reference => true,
                Build::Cmsis(_) => self.word_size == WordSize::Bits32,
                Build::Esp(_) => false,
            });
        }
        builds
    }
}
