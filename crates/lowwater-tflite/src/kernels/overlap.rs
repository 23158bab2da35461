//! How far a kernel's output may run into its input.
//!
//! The reference kernels write their output in order. While element `o` is computed, the `o` before
//! it are already written, and must all lie below the lowest byte that `o` reads. The lead is the
//! most by which they would pass that byte if the two tensors started together.

use super::window::Window;
use super::{Call, MOST_JOINED, product};
use crate::Kernels;
use crate::model::{ALIGNMENT, Element, Tensor};

/// Leave for an operator's only output to lie over an input that dies there.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Overlap {
    /// At the same address only.
    InPlace,
    /// At least this many bytes before it.
    Lead(u64),
    /// Exactly this many bytes before it, so that a copy finds it where it belongs.
    Around(u64),
}

/// How a library's loop differs from the reference kernel's.
pub(super) enum Loop {
    /// It writes no sooner.
    Alike,
    /// It may have written this many bytes more.
    Ahead(u64),
    /// It goes over its input again, or is not known not to.
    Unordered,
}

/// Their kernels read each element before they write it. Softmax has by then read its whole row.
pub(crate) const ELEMENTWISE: &[&str] = &[
    "ABS",
    "ADD",
    "CAST",
    "CEIL",
    "COS",
    "DEQUANTIZE",
    "DIV",
    "ELU",
    "EXP",
    "FLOOR",
    "HARD_SWISH",
    "LEAKY_RELU",
    "LOG",
    "LOGISTIC",
    "MAXIMUM",
    "MINIMUM",
    "MUL",
    "NEG",
    "PRELU",
    "QUANTIZE",
    "RELU",
    "RELU6",
    "ROUND",
    "RSQRT",
    "SIN",
    "SOFTMAX",
    "SQRT",
    "SQUARE",
    "SQUARED_DIFFERENCE",
    "SUB",
    "TANH",
];

impl Call<'_> {
    /// The inputs that the output may lie over, by tensor index. What any library allows, the
    /// reference kernels allow too.
    pub fn overlaps(self, kernels: Kernels) -> Vec<(usize, Overlap)> {
        let order = match kernels {
            Kernels::Any => None,
            Kernels::Reference => Some(Loop::Alike),
            Kernels::CmsisNn => self.cmsis_loop(),
            Kernels::EspNn => self.esp_loop(),
        };
        let ahead = match order.filter(|_| self.operator.outputs.len() == 1) {
            Some(Loop::Alike) => 0,
            Some(Loop::Ahead(bytes)) => bytes,
            Some(Loop::Unordered) | None => return Vec::new(),
        };
        let (operands, name) = (&self.operator.inputs, self.operator.builtin());
        if name == "CONCATENATION" {
            return self.parts().unwrap_or_default();
        }
        let candidates = if ELEMENTWISE.contains(&name) { 2 } else { 1 };
        let mut overlaps = Vec::new();
        for &index in operands.iter().take(candidates).flatten() {
            // A tensor that is also the filter is read to the end.
            if !operands.iter().skip(candidates).any(|&other| other == Some(index)) {
                overlaps.extend(self.overlap(&self.tensors[index], ahead).map(|how| (index, how)));
            }
        }
        overlaps.dedup();
        overlaps
    }

    /// The inputs of a concatenation that holds them end to end.
    fn parts(self) -> Option<Vec<(usize, Overlap)>> {
        let (output, operands) = (self.output()?, &self.operator.inputs);
        let axis = self.operator.option(0, 0)?.checked_rem_euclid(output.shape.len() as i32)?;
        let operands = operands.get(..MOST_JOINED).unwrap_or(operands);
        let (mut parts, mut offset) = (Vec::new(), 0);
        for &index in operands.iter().flatten() {
            let bytes = self.tensors[index].bytes();
            let is_once = operands.iter().filter(|&&other| other == Some(index)).count() == 1;
            let is_aligned = bytes.is_multiple_of(ALIGNMENT) || offset + bytes == output.bytes();
            if is_once && is_aligned && bytes > 0 && offset % ALIGNMENT == 0 {
                parts.push((index, Overlap::Around(offset)));
            }
            offset += bytes;
        }
        (product(&output.shape[..axis as usize]) == 1 && offset == output.bytes()).then_some(parts)
    }

    fn overlap(self, input: &Tensor, ahead: u64) -> Option<Overlap> {
        let output = self.output()?;
        // A compiler may reorder accesses of different types, unless one of them is a byte.
        let may_alias =
            input.element == output.element || is_byte(input.element) || is_byte(output.element);
        if !may_alias || input.elements() == 0 || output.elements() == 0 {
            return None;
        }
        let is_alike = input.elements() == output.elements();
        let lead = match self.operator.builtin() {
            "RESHAPE" | "SQUEEZE" | "EXPAND_DIMS"
                if is_alike && input.element == output.element =>
            {
                None
            }
            name if ELEMENTWISE.contains(&name) && is_alike => {
                output.bytes().checked_sub(input.bytes()).filter(|&growth| growth > 0)
            }
            "PAD" | "PADV2" => Some(output.bytes().checked_sub(input.bytes())?),
            "FULLY_CONNECTED" => Some(self.dense_lead(input, output)?),
            "CONV_2D" => Some(self.image_lead(None)?),
            "DEPTHWISE_CONV_2D" => Some(self.image_lead(Some(self.operator.option(3, 0)?.into()))?),
            "AVERAGE_POOL_2D" | "MAX_POOL_2D" => Some(self.image_lead(Some(1))?),
            _ => return None,
        };
        Some(lead.map_or(Overlap::InPlace, |lead| Overlap::Lead(lead + ahead)))
    }

    fn dense_lead(self, input: &Tensor, output: &Tensor) -> Option<u64> {
        let &[units, depth] = self.input(1)?.shape.as_slice() else { return None };
        let (row_written, row_read) =
            (units * output.element.bytes(), depth * input.element.bytes());
        let rows = output.elements().checked_div(units)?;
        let fits = output.shape.last() == Some(&units) && rows * depth == input.elements();
        fits.then(|| {
            (rows - 1) * row_written.saturating_sub(row_read) + row_written - output.element.bytes()
        })
    }

    /// With a `multiplier`, each input channel makes that many output channels. Without, all feed each.
    fn image_lead(self, multiplier: Option<i128>) -> Option<u64> {
        let slide = self.slide()?;
        let [batches, depth, channels] =
            [slide.batches, slide.depth, slide.channels].map(i128::from);
        if multiplier.is_some_and(|multiplier| multiplier * depth != channels) {
            return None;
        }
        let [read, written] =
            [self.input(0)?, self.output()?].map(|it| i128::from(it.element.bytes()));
        let [in_rows, in_columns, rows, columns] =
            [slide.down.size, slide.across.size, slide.down.count(), slide.across.count()]
                .map(i128::from);
        let (pixel_read, pixel_written) = (depth * read, channels * written);
        let (row_read, row_written) = (in_columns * pixel_read, columns * pixel_written);
        let last_channel = (channels - 1) * written;
        let within_pixel = match multiplier {
            Some(multiplier) => ((multiplier - 1) * written).max(last_channel - (depth - 1) * read),
            None => last_channel,
        };
        let lead = (batches - 1) * (rows * row_written - in_rows * row_read).max(0)
            + axis_lead(slide.down, row_written, row_read)
            + axis_lead(slide.across, pixel_written, pixel_read)
            + within_pixel;
        u64::try_from(lead).ok()
    }
}

/// The most that a window's steps of `written` bytes get ahead of steps of `read` bytes.
fn axis_lead(window: Window, written: i128, read: i128) -> i128 {
    let [outputs, stride, padding] =
        [window.count(), window.stride, window.before()].map(i128::from);
    let ahead = |output: i128| output * written - (output * stride - padding).max(0) * read;
    // This is concave, with one bend: where the window leaves the padding.
    let bend = padding / stride;
    [bend, bend + 1, outputs - 1]
        .map(|at| ahead(at.min(outputs - 1)))
        .into_iter()
        .fold(0, i128::max)
}

fn is_byte(element: Element) -> bool {
    element.bytes() == 1
}
