//! The scratch buffers that kernels ask of the arena.

use super::{Call, product};
use crate::device::Build;
use crate::flatbuffer::flexible_int;
use crate::model::{ALIGNMENT, Element};

/// On a 32-bit target, `ADD_N`'s list of pointers is half this.
const POINTER_BYTES: u64 = 8;

impl Call<'_> {
    /// The padded size of each request, in order. `None` if we do not know the kernel.
    pub fn scratch(self, build: Build) -> Option<Vec<u64>> {
        let optimised = || match build {
            Build::Reference => None,
            Build::Cmsis(core) => self.cmsis_scratch(core),
            Build::Esp(chip) => self.esp_scratch(chip),
        };
        let sizes = match self.operator.kind.as_str() {
            _ if !self.operator.is_custom => optimised().or_else(|| self.builtin_scratch())?,
            "SignalRfft" => {
                let length = flexible_int(self.operator.custom_options, "fft_length")?;
                vec![length.saturating_mul(self.input(0)?.element.bytes())]
            }
            "TFLite_Detection_PostProcess" => self.detection_scratch()?,
            _ if self.operator.kernel().is_some() => Vec::new(),
            _ => return None,
        };
        let pad =
            |bytes: u64| (bytes <= i32::MAX as u64).then(|| bytes.next_multiple_of(ALIGNMENT));
        sizes.into_iter().map(pad).collect()
    }

    /// The most that any of `builds` asks for.
    pub fn scratch_bytes(self, builds: &[Build]) -> u64 {
        builds.iter().map(|&build| self.scratch(build).iter().flatten().sum()).max().unwrap_or(0)
    }

    /// Those of the reference kernel.
    pub(super) fn builtin_scratch(self) -> Option<Vec<u64>> {
        let index_lists =
            || Some([4 * self.input(0)?.shape.len() as u64, 4 * self.input(1)?.elements()]);
        let is_quantized =
            || Some([Element::INT8, Element::INT16].contains(&self.input(0)?.element));
        Some(match self.operator.builtin() {
            "CONV_2D" | "DEPTHWISE_CONV_2D" | "FULLY_CONNECTED"
                if self.input(1)?.element == Element::INT4 =>
            {
                vec![self.input(1)?.elements()]
            }
            "ADD_N" => vec![POINTER_BYTES * self.operator.inputs.len() as u64],
            "MIRROR_PAD" => vec![index_lists()?[0]; 2],
            "MEAN" | "SUM" if is_quantized()? => {
                [&[4 * self.output()?.elements()], &index_lists()?[..]].concat()
            }
            "MEAN" | "SUM" | "REDUCE_MAX" | "REDUCE_MIN" | "REDUCE_ALL" => index_lists()?.into(),
            "SVDF" => {
                let filters = product(&[4, self.size(0, 0)?, self.size(1, 0)?]);
                match self.input(0)?.element {
                    Element::FLOAT32 => vec![filters],
                    _ => vec![filters, 4 * self.output()?.elements()],
                }
            }
            // Input 19 is the cell state.
            "UNIDIRECTIONAL_SEQUENCE_LSTM" => vec![self.input(19)?.bytes(); 4],
            "TRANSPOSE_CONV" => self.transposed_scratch()?,
            _ => Vec::new(),
        })
    }

    fn transposed_scratch(self) -> Option<Vec<u64>> {
        let sums = self.output()?.elements();
        let narrow_bias = self.input(3).filter(|bias| bias.element == Element::INT16);
        Some(match self.input(2)?.element {
            Element::INT8 => vec![4 * sums],
            Element::INT16 => {
                [8 * sums].into_iter().chain(narrow_bias.map(|b| 8 * b.elements())).collect()
            }
            _ => Vec::new(),
        })
    }

    fn detection_scratch(self) -> Option<Vec<u64>> {
        let option = |name| flexible_int(self.operator.custom_options, name);
        let (boxes, kept, classes) =
            (self.size(0, 1)?, option("max_detections")?, option("num_classes")?);
        let scores = product(&[4, self.size(1, 1)?, self.size(1, 2)?]);
        let per_box = |words: u64| product(&[4, words, boxes]);
        let lists = [1, 1, kept, kept, 1, kept, classes.max(kept), boxes.min(kept)].map(per_box);
        Some([&[boxes, per_box(4), scores], &lists[..]].concat())
    }
}
