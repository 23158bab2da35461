//! What a kernel keeps in the tail of the arena, and what it borrows as it prepares. Pairs of sizes
//! are for 32 bits and for 64.

use super::{Call, product};
use crate::WordSize;
use crate::device::{Arm, Build};
use crate::flatbuffer::flexible_int;
use crate::model::{Element, Tensor};

/// Each of the two tables of an int16 softmax.
const LOOKUP_BYTES: u64 = 2 * 513;

impl<'a> Call<'a> {
    /// The sizes of the persistent buffers that it takes before any kernel prepares. Each is aligned
    /// to 16. Its options are apart.
    pub fn initial_records(self, build: Build, word: WordSize) -> impl Iterator<Item = u64> {
        let state = self.state_bytes(build).map(|sizes| word.pick(sizes));
        let buffers = self.signal_buffers(word).into_iter().flatten();
        state.into_iter().chain(buffers).map(|bytes| bytes.min(u32::MAX.into()))
    }

    /// Those that it takes as it prepares.
    pub fn prepared_records(self, build: Build, word: WordSize) -> impl Iterator<Item = u64> {
        let sums = self.cmsis_weight_sums().filter(|_| build == Build::Cmsis(Arm::HeliumForSpeed));
        let records = self.sized_by_tensors(build, word).into_iter().flatten().chain(sums);
        records.map(|bytes| bytes.min(u32::MAX.into()))
    }

    /// The tensors that it fetches as it prepares. Each fetch holds a copy until it has done so.
    pub fn fetched(self, build: Build) -> impl Iterator<Item = &'a Tensor<'a>> {
        let (inputs, output) = (|position| self.input(position), self.output());
        let again = match (self.operator.builtin(), build) {
            ("TRANSPOSE_CONV", _) => [inputs(1), inputs(2), output],
            ("CONV_2D" | "DEPTHWISE_CONV_2D", _)
            | ("MEAN" | "SUM" | "REDUCE_ALL" | "REDUCE_MAX" | "REDUCE_MIN", _)
            | ("AVERAGE_POOL_2D", Build::Cmsis(_)) => [inputs(0), inputs(1), output],
            ("CONCATENATION" | "TANH", _) => [inputs(0), None, None],
            _ => [None; 3],
        };
        let operands = self.operator.inputs.iter().flatten().chain(&self.operator.outputs);
        operands.map(|&index| &self.tensors[index]).chain(again.into_iter().flatten())
    }

    fn state_bytes(self, build: Build) -> Option<[u64; 2]> {
        let kernel = self.operator.kernel()?;
        Some(match (self.operator.builtin(), build) {
            ("AVERAGE_POOL_2D" | "MAX_POOL_2D", Build::Cmsis(_)) => [36, 36],
            ("BATCH_MATMUL", Build::Cmsis(_)) => [36, 56],
            ("CONV_2D" | "DEPTHWISE_CONV_2D", Build::Cmsis(_) | Build::Esp(_)) => [60, 88],
            ("FULLY_CONNECTED", Build::Cmsis(_)) => [72, 96],
            ("SOFTMAX", Build::Cmsis(_) | Build::Esp(_)) => [64, 88],
            ("SVDF", Build::Cmsis(_)) => [44, 56],
            ("TRANSPOSE_CONV", Build::Cmsis(_)) => [76, 96],
            ("UNIDIRECTIONAL_SEQUENCE_LSTM", Build::Cmsis(_)) => [928, 1024],
            _ => kernel.state_bytes,
        })
    }

    fn sized_by_tensors(self, build: Build, word: WordSize) -> Option<Vec<u64>> {
        let is_cmsis = matches!(build, Build::Cmsis(_));
        let element = self.input(0)?.element;
        let is_float = element == Element::FLOAT32;
        let dimensions = |tensor: &Tensor| 4 + 4 * tensor.shape.len() as u64;
        Some(match self.operator.builtin() {
            "CONV_2D" | "DEPTHWISE_CONV_2D" if is_cmsis && is_float => Vec::new(),
            // A multiplier and a shift for each channel.
            "CONV_2D" | "TRANSPOSE_CONV" => vec![4 * self.size(1, 0)?; 2],
            "DEPTHWISE_CONV_2D" => vec![4 * self.size(1, 3)?; 2],
            "FULLY_CONNECTED" if self.input(1)?.scale_count() > 1 => {
                vec![4 * self.input(1)?.scale_count(); 2]
            }
            "SOFTMAX" if element == Element::INT16 => vec![LOOKUP_BYTES; 2],
            "UNIDIRECTIONAL_SEQUENCE_LSTM" if is_cmsis && !is_float => {
                vec![4 * element.bytes() * self.channels()?; 8]
            }
            "BATCH_MATMUL" => {
                let flag = |slot| Some(self.operator.options?.byte(slot).ok()? != 0);
                let copies = [(flag(0)?, self.input(0)?), (!flag(1)?, self.input(1)?)];
                let copies = copies.into_iter().filter(|&(is_transposed, _)| is_transposed);
                let copies =
                    copies.flat_map(|(_, it)| [3 * word.bytes(), dimensions(it), it.bytes()]);
                copies.chain([dimensions(self.output()?), if is_float { 0 } else { 28 }]).collect()
            }
            "DEPTH_TO_SPACE" | "GATHER" | "GATHER_ND" | "L2_POOL_2D" | "SPACE_TO_DEPTH" => {
                vec![dimensions(self.output()?)]
            }
            "EMBEDDING_LOOKUP" => vec![word.pick([8, 16]), dimensions(self.output()?)],
            "ADD_N" if element == Element::INT8 => vec![40],
            "CUMSUM" if element == Element::INT8 => vec![word.pick([36, 32])],
            "LOG_SOFTMAX" if element == Element::INT8 => vec![word.pick([28, 40])],
            _ => Vec::new(),
        })
    }

    fn signal_buffers(self, word: WordSize) -> Option<Vec<u64>> {
        let option =
            |name| flexible_int(self.operator.custom_options, name).map(|it| it.min(1 << 30));
        let input = self.input(0)?;
        let ring = |capacity: u64| 6 * word.bytes() + product(&[4, capacity]);
        // A buffer for each row, and lists of pointers to them.
        let by_row = |rows: u64, lists, bytes: u64| {
            let buffers = product(&[rows, bytes.min(u32::MAX.into()).next_multiple_of(16)]);
            [vec![rows * word.bytes(); lists], vec![buffers]].concat()
        };
        let rows =
            |inner: usize| Some(product(&input.shape[..input.shape.len().checked_sub(inner)?]));
        let frame = input.shape.last().copied();
        Some(match self.operator.kind.as_str() {
            "SignalDelay" => by_row(rows(1)?, 2, ring(frame? + option("delay_length")?)),
            "SignalFramer" => {
                let capacity =
                    option("frame_size")?.checked_next_multiple_of(option("frame_step")?)?;
                by_row(rows(1)?, 2, ring(capacity))
            }
            "SignalOverlapAdd" => by_row(rows(2)?, 1, frame? * input.element.bytes()),
            "SignalStacker" => {
                let frames = option("stacker_left_context")? + option("stacker_right_context")? + 1;
                vec![ring((option("num_channels")? * frames).min(u32::MAX.into()))]
            }
            "SignalFilterBank" => vec![8 * (option("num_channels")? + 1)],
            "SignalFilterBankSpectralSubtraction" => vec![4 * option("num_channels")?],
            // KISS FFT's two headers, and two and a half complex numbers for each pair of samples.
            "SignalRfft" | "SignalIrfft" => {
                let pairs = option("fft_length")? / 2;
                vec![3 * word.bytes() + 264 + 2 * input.element.bytes() * (pairs + pairs * 3 / 2)]
            }
            _ => Vec::new(),
        })
    }
}
