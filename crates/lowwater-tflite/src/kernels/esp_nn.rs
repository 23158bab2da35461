//! ESP-NN's scratch buffers and loops. It has kernels only for int8.

use super::overlap::Loop;
use super::window::{Slide, Window};
use super::{Call, product};
use crate::device::Chip;
use crate::model::Element;

/// The share of its cache that the ESP32-P4 fills with padded input.
const P4_CACHE_BYTES: u64 = 32 << 10;

impl Call<'_> {
    /// `None` where it is the reference kernel's.
    pub(super) fn esp_scratch(self, chip: Chip) -> Option<Vec<u64>> {
        let input = self.input(0).filter(|input| input.element == Element::INT8)?;
        let bytes = match (self.operator.builtin(), chip) {
            ("CONV_2D", Chip::S3) => s3_convolution(&self.slide()?),
            ("CONV_2D", Chip::P4) => p4_convolution(&self.slide()?),
            ("DEPTHWISE_CONV_2D", Chip::S3) => s3_depthwise(&self.slide()?),
            ("SOFTMAX", _) if self.output()?.element == Element::INT8 => 4 * input.shape.get(1)?,
            _ => return None,
        };
        Some([self.builtin_scratch()?, vec![bytes]].concat())
    }

    /// The vector kernels of the S3 and the P4 choose among many orders, and some go over their
    /// input once for each channel. Only addition is one plain loop on every chip.
    pub(super) fn esp_loop(self) -> Option<Loop> {
        let is_replaced = self.operator.slides()
            || matches!(self.operator.builtin(), "FULLY_CONNECTED" | "MUL" | "SOFTMAX");
        let is_int8 = self.input(0)?.element == Element::INT8;
        Some(if is_replaced && is_int8 { Loop::Unordered } else { Loop::Alike })
    }
}

/// The copies of a 1 × 1 convolution without a stride.
fn pointwise(slide: &Slide) -> Option<u64> {
    let depth = slide.depth.next_multiple_of(8);
    let input = if depth == slide.depth { 0 } else { slide.pixels() };
    let transposed = if slide.pixels() < 8 { 0 } else { 16 };
    (slide.taps() == 1 && !slide.is_strided())
        .then(|| depth * (input + slide.channels + transposed))
}

/// The filter with its depth rounded up to a vector.
fn aligned_filter(slide: &Slide) -> u64 {
    slide.taps() * slide.depth.next_multiple_of(16) * slide.channels
}

fn padded(window: Window) -> u64 {
    window.size + 2 * window.before()
}

/// How far the library takes the last window to reach.
fn reached(window: Window) -> u64 {
    window.count() * window.stride + window.taps - 1
}

fn s3_convolution(slide: &Slide) -> u64 {
    let Slide { down, across, depth, channels, .. } = *slide;
    let (row, column) = (across.taps * depth, slide.taps() * depth);
    64 + pointwise(slide).unwrap_or_else(|| {
        if row < 16 && column >= 16 {
            return 4 * channels + 32 + (channels + 1) * column.next_multiple_of(16);
        }
        let input =
            if slide.pads_before() { product(&[padded(down), padded(across), depth]) } else { 0 };
        let [rows, columns] = [down, across].map(|window| reached(window).max(window.size));
        let boundary = if rows * columns > slide.pixels() { rows * columns * depth } else { 0 };
        let rows_aligned = row.next_multiple_of(16) * down.taps * channels;
        input.min(u32::MAX.into()) + aligned_filter(slide) + rows_aligned + boundary + 4 * channels
    })
}

fn p4_convolution(slide: &Slide) -> u64 {
    let Slide { down, across, depth, channels, .. } = *slide;
    if let Some(bytes) = pointwise(slide) {
        return 32 + if depth < 16 { 20 * channels + 32 } else { bytes };
    }
    let (sums, column) = (4 * channels, slide.taps() * depth);
    let widened_filter = slide.taps() * 16 * channels;
    let input = product(&[padded(down), padded(across), depth]).min(u32::MAX.into());
    let copies = if !slide.pads_before() && across.taps * depth >= 16 {
        aligned_filter(slide)
    } else if column >= 16 {
        column
    } else if !slide.pads_before() {
        widened_filter + slide.pixels() * 16
    } else if input + sums > P4_CACHE_BYTES {
        let row = padded(across) * 16;
        let room = P4_CACHE_BYTES.saturating_sub(sums + widened_filter + down.taps * row);
        let more_rows = (room / (down.stride * row)).min(down.count() - 1);
        widened_filter + (more_rows * down.stride + down.taps + 2 * down.before()) * row
    } else {
        input + aligned_filter(slide)
    };
    32 + sums + copies
}

fn s3_depthwise(slide: &Slide) -> u64 {
    let Slide { down, across, depth, channels, .. } = *slide;
    let (filter, input) = (slide.taps() * channels, slide.pixels() * depth);
    let outputs = down.count() * across.count();
    let widened = 2 * (filter + input) + 32;
    let is_three_by_three = down.taps == 3 && across.taps == 3;
    if depth != channels || depth <= 3 {
        return if (channels / depth).is_multiple_of(4) { widened } else { 32 };
    }
    match (depth % 16, is_three_by_three) {
        (0, true) => {
            let [rows, columns] =
                [down, across].map(if slide.pads_before() { padded } else { reached });
            let copy = match product(&[rows, columns, depth]) {
                _ if [rows, columns] == [down.size, across.size] => 0,
                whole if whole <= 40 << 10 => whole,
                _ => 3 * columns * depth,
            };
            filter + copy + 16
        }
        (8, true) if depth > 8 => {
            let [rows, columns] =
                [down, across].map(|it| reached(it).max(it.size) + 2 * it.before());
            product(&[9 + rows * columns + outputs, depth + 8]).min(u32::MAX.into()) + 64
        }
        (8, true) => widened,
        (0 | 8, false) if widened - 32 <= 48 << 10 => widened,
        (0 | 8, false) => 2 * (filter + across.size * down.taps * depth) + 32,
        _ => {
            let depth = depth.next_multiple_of(8);
            2 * (slide.taps() + slide.pixels()) * depth
                + (outputs * depth).next_multiple_of(16)
                + 12 * depth
                + 16
        }
    }
}
