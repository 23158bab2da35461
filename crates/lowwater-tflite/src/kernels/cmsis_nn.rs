//! CMSIS-NN's scratch buffers and loops. Other operators and types run the reference kernels.

use super::overlap::Loop;
use super::window::Slide;
use super::{Call, product};
use crate::device::Arm;
use crate::model::Element;

/// Helium's depthwise convolution goes over the image once for each block of so many channels.
const HELIUM_CHANNELS: u64 = 124;

/// The most pixels that a convolution or a pool computes at once.
const PIXELS_AT_ONCE: u64 = 4;

impl Arm {
    fn has_helium(self) -> bool {
        matches!(self, Self::HeliumForSpeed | Self::HeliumForSize)
    }

    /// For `depth` inputs to a 1 × 1 convolution without a stride.
    fn pointwise_bytes(self, depth: u64) -> u64 {
        if self == Self::DspArmclang { 4 * depth } else { 0 }
    }

    /// For the columns of a general int8 convolution.
    fn columns_bytes(self, column: u64) -> u64 {
        4 * column.next_multiple_of(if self.has_helium() { 16 } else { 4 })
    }

    fn convolution_bytes(self, slide: &Slide, is_grouped: bool) -> u64 {
        let Slide { across, depth, .. } = *slide;
        if is_pointwise(slide) && !is_grouped {
            return if slide.is_strided() { 0 } else { self.pointwise_bytes(depth) };
        }
        if self.has_helium() && is_one_row(slide) && !is_grouped {
            let (before, is_uneven) = (across.before(), across.excess() % 2 == 1);
            let after = (before + u64::from(is_uneven)).div_ceil(across.stride);
            if before.div_ceil(across.stride) + after <= across.count() {
                let after = if is_uneven { after } else { before };
                return depth * (across.taps + before).max(across.taps - 1 + after);
            }
        }
        self.columns_bytes(slide.taps() * depth)
    }

    fn depthwise_bytes(self, slide: &Slide, filter: Element) -> u64 {
        let is_int8 = filter == Element::INT8;
        if self.has_helium() && is_int8 && slide.depth == 1 && slide.channels > 1 {
            return self.convolution_bytes(slide, false) + slide.taps() * slide.channels;
        }
        let is_three_by_three = slide.down.taps == 3 && slide.across.taps == 3;
        match self {
            _ if slide.depth != slide.channels || slide.batches > 1 || slide.is_dilated() => 0,
            _ if self.has_helium() => 4 * HELIUM_CHANNELS * slide.taps(),
            _ if is_int8 && (is_three_by_three || self == Self::Plain) => 0,
            _ => 2 * slide.depth * slide.taps(),
        }
    }
}

fn is_pointwise(slide: &Slide) -> bool {
    slide.taps() == 1 && !slide.is_dilated()
}

fn is_one_row(Slide { down, across, depth, .. }: &Slide) -> bool {
    down.size == 1
        && down.taps == 1
        && across.dilation == 1
        && (across.stride * depth).is_multiple_of(4)
}

impl Call<'_> {
    /// `None` where it is the reference kernel's.
    pub(super) fn cmsis_scratch(self, core: Arm) -> Option<Vec<u64>> {
        let is_int8 = |position| Some(self.input(position)?.element == Element::INT8);
        let is_int16 = self.input(0)?.element == Element::INT16;
        let sums = self.cmsis_weight_sums().filter(|_| core == Arm::HeliumForSize);
        let mut sizes = match self.operator.builtin() {
            "CONV_2D" if is_int8(0)? => {
                vec![core.convolution_bytes(&self.slide()?, self.is_grouped()?)]
            }
            "CONV_2D" if is_int16 => {
                let column = self.slide()?.taps() * self.slide()?.depth;
                vec![if core.has_helium() { 8 * column.next_multiple_of(8) } else { 4 * column }]
            }
            "DEPTHWISE_CONV_2D" if is_int8(0)? => {
                vec![core.depthwise_bytes(&self.slide()?, self.input(1)?.element)]
            }
            "AVERAGE_POOL_2D" if is_int8(0)? || is_int16 => {
                let has_sums = matches!(core, Arm::Dsp | Arm::DspArmclang);
                vec![if has_sums { 4 * self.channels()? } else { 0 }]
            }
            "FULLY_CONNECTED" if self.is_dense_by_convolution()? => {
                let scales =
                    if self.input(1)?.scale_count() > 1 { 0 } else { 8 * self.channels()? };
                vec![scales, core.pointwise_bytes(self.size(1, 1)?)]
            }
            "FULLY_CONNECTED" => Vec::new(),
            "SVDF" => self.builtin_scratch()?,
            "BATCH_MATMUL" if is_int8(0)? && core.has_helium() => vec![4 * self.channels()?],
            "UNIDIRECTIONAL_SEQUENCE_LSTM" if is_int8(0)? || is_int16 => {
                vec![self.input(19)?.bytes(); 3]
            }
            // These two are asked for even when they are empty.
            "TRANSPOSE_CONV" if is_int8(2)? => return self.cmsis_transposed_scratch(core),
            _ => return None,
        };
        sizes.extend(sums);
        sizes.retain(|&bytes| bytes > 0);
        Some(sizes)
    }

    fn cmsis_transposed_scratch(self, core: Arm) -> Option<Vec<u64>> {
        let stride = |slot| u64::try_from(self.operator.option(slot, 0)?).ok();
        let (across, down, filter) = (stride(1)?, stride(2)?, self.input(1)?);
        let &[channels, rows, columns, depth] = &filter.shape[..] else { return None };
        if across <= 2 && down <= 2 && depth > 16 {
            return Some(vec![core.columns_bytes(rows * columns * depth), filter.elements()]);
        }
        let width = self.size(2, 2)?.saturating_sub(1) * across + columns.max(down);
        Some(vec![product(&[4, width, channels, rows.max(down)]), 0])
    }

    /// The bytes in which Helium sums each row of weights.
    pub(super) fn cmsis_weight_sums(self) -> Option<u64> {
        let has_sums = match self.operator.builtin() {
            "FULLY_CONNECTED" => {
                self.input(1)?.element == Element::INT8 && !self.is_dense_by_convolution()?
            }
            kind => kind == "SVDF",
        };
        (has_sums && self.input(0)?.element == Element::INT8).then_some(4 * self.size(1, 0)?)
    }

    fn is_dense_by_convolution(self) -> Option<bool> {
        let is_int8 = [self.input(0)?, self.input(1)?].iter().all(|it| it.element == Element::INT8);
        Some(is_int8 && self.output()?.shape.len() > 2 && self.size(1, 1)? % 4 == 0)
    }

    fn is_grouped(self) -> Option<bool> {
        Some(self.size(0, 3)? != self.size(1, 3)?)
    }

    /// Helium's convolution of one row fails if its windows leave the end of the row unread.
    pub fn fails_on_helium(self) -> bool {
        let is_failing = |slide: Slide| {
            let is_convolution = self.operator.builtin() == "CONV_2D" || slide.depth == 1;
            is_convolution
                && is_one_row(&slide)
                && !is_pointwise(&slide)
                && slide.across.excess() < 0
        };
        self.input(1).is_some_and(|filter| filter.element == Element::INT8)
            && self.slide().is_some_and(is_failing)
    }

    /// What holds on every core.
    pub(super) fn cmsis_loop(self) -> Option<Loop> {
        let (input, kind) = (self.input(0)?, self.operator.builtin());
        let pixel = self.channels().unwrap_or(1) * input.element.bytes();
        let is_int8 = input.element == Element::INT8;
        Some(match kind {
            _ if input.element == Element::FLOAT32 => Loop::Alike,
            // It copies rows with `memcpy`, whose two ranges must not meet.
            "PAD" | "PADV2" if is_int8 => Loop::Ahead(input.shape.iter().rev().take(2).product()),
            "FULLY_CONNECTED" => Loop::Unordered,
            "CONV_2D" | "DEPTHWISE_CONV_2D" if self.input(1)?.element != Element::INT8 => {
                Loop::Unordered
            }
            "CONV_2D" if self.is_grouped()? => Loop::Unordered,
            // The matrix product takes two channels at a time through all the pixels that it is
            // given: the whole image, or with a stride one row.
            "CONV_2D" if is_int8 && is_pointwise(&self.slide()?) => match self.slide()? {
                slide if slide.is_strided() => Loop::Ahead(slide.across.count() * pixel),
                _ => Loop::Unordered,
            },
            "DEPTHWISE_CONV_2D" if is_int8 && self.slide()?.depth > HELIUM_CHANNELS => {
                Loop::Unordered
            }
            _ if self.operator.slides() => Loop::Ahead(PIXELS_AT_ONCE * pixel),
            _ => Loop::Alike,
        })
    }
}
