//! Which input pixels a convolution or a pool reads for each output pixel.

use std::ops::Range;

/// How a window slides along one axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Axis {
    /// The input's size.
    pub input: usize,
    /// The number of windows.
    pub output: usize,
    /// Taps of the kernel.
    pub kernel: usize,
    /// The distance between windows.
    pub stride: usize,
    /// The distance between taps.
    pub dilation: usize,
    /// Padding before the input.
    pub pad_before: usize,
    /// Padding after the input. The last window may reach past it.
    pub pad_after: usize,
}

impl Axis {
    /// An axis along which each output reads the input at its own position.
    pub const fn pointwise(size: usize) -> Self {
        let (input, output) = (size, size);
        Self { input, output, kernel: 1, stride: 1, dilation: 1, pad_before: 0, pad_after: 0 }
    }

    /// Where a tap of window `at` lies. In the padding, that is not below the input's size.
    #[inline(always)]
    pub(crate) fn source(&self, at: usize, tap: usize) -> usize {
        (at * self.stride + tap * self.dilation).wrapping_sub(self.pad_before)
    }

    /// How many taps of window `at` come before `end`, which counts from the padding's start.
    #[inline(always)]
    pub(crate) fn taps_before(&self, at: usize, end: usize) -> usize {
        let room = end.saturating_sub(at * self.stride);
        self.kernel.min(if self.dilation == 1 { room } else { room.div_ceil(self.dilation) })
    }

    /// The taps of window `at` that are not in the padding.
    #[inline(always)]
    pub(crate) fn taps_inside(&self, at: usize) -> Range<usize> {
        self.taps_before(at, self.pad_before)..self.taps_before(at, self.pad_before + self.input)
    }
}

/// A window over a batch of images.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Window {
    /// The number of images.
    pub images: usize,
    /// Depth, height and width.
    pub axes: [Axis; 3],
}

impl Window {
    /// The window under which a convolution is a product with a matrix of this many rows.
    pub fn pointwise(rows: usize) -> Self {
        Self { images: 1, axes: [1, 1, rows].map(Axis::pointwise) }
    }

    /// Taps of the kernel.
    pub fn taps(&self) -> usize {
        self.axes.iter().map(|axis| axis.kernel).product()
    }

    /// Whether each output pixel reads only the input pixel of the same number.
    pub(crate) fn is_pointwise(&self) -> bool {
        self.axes.iter().all(|it| it.kernel == 1 && it.stride == 1 && it.input == it.output)
    }

    pub(crate) fn input_pixels(&self) -> usize {
        self.images * self.axes.iter().map(|axis| axis.input).product::<usize>()
    }

    pub(crate) fn output_pixels(&self) -> usize {
        self.images * self.axes.iter().map(|axis| axis.output).product::<usize>()
    }

    /// The image, depth, row and column of an output pixel.
    #[inline(always)]
    pub(crate) fn locate(&self, pixel: usize) -> [usize; 4] {
        let [depth, height, width] = self.axes.map(|axis| axis.output);
        let (row, plane) = (pixel / width, pixel / width / height);
        [plane / depth, plane % depth, row % height, pixel % width]
    }

    /// The same for consecutive pixels, without dividing for each.
    pub(crate) fn pixels(&self, pixels: Range<usize>) -> impl Iterator<Item = [usize; 4]> {
        let mut at = self.locate(pixels.start);
        pixels.map(move |pixel| {
            if at[3] == self.axes[2].output {
                at = self.locate(pixel);
            }
            let next = [at[0], at[1], at[2], at[3] + 1];
            std::mem::replace(&mut at, next)
        })
    }

    /// The input pixel under a tap of the output pixel `at`, unless that is padding.
    #[inline(always)]
    pub(crate) fn source(&self, at: [usize; 4], tap: [usize; 3]) -> Option<usize> {
        let [depth, height, width] = &self.axes;
        let (z, y) = (depth.source(at[1], tap[0]), height.source(at[2], tap[1]));
        let x = width.source(at[3], tap[2]);
        (z < depth.input && y < height.input && x < width.input)
            .then(|| ((at[0] * depth.input + z) * height.input + y) * width.input + x)
    }
}
