//! The geometry of a convolution or a pool.

use super::Call;
use crate::model::Tensor;

/// Kernels keep these numbers in 16 bits. The limit also keeps products of four within 64.
const MAX_SIZE: u64 = i16::MAX as u64;

/// A window that slides along one axis.
#[derive(Clone, Copy)]
pub(crate) struct Window {
    /// Of the input.
    pub size: u64,
    pub taps: u64,
    pub dilation: u64,
    pub stride: u64,
    is_padded: bool,
}

impl Window {
    pub fn reach(self) -> u64 {
        (self.taps - 1) * self.dilation + 1
    }

    /// The number of outputs.
    pub fn count(self) -> u64 {
        let lost = if self.is_padded { 0 } else { self.reach() - 1 };
        self.size.saturating_sub(lost).div_ceil(self.stride)
    }

    /// How far the windows cover more than the input, or less.
    pub fn excess(self) -> i64 {
        (self.count() as i64 - 1) * self.stride as i64 + self.reach() as i64 - self.size as i64
    }

    /// The padding before the input.
    pub fn before(self) -> u64 {
        self.excess().max(0) as u64 / 2
    }
}

/// A convolution or a pool whose shapes agree with its options.
#[derive(Clone, Copy)]
pub(crate) struct Slide {
    pub batches: u64,
    pub down: Window,
    pub across: Window,
    /// The input's channels.
    pub depth: u64,
    /// The output's.
    pub channels: u64,
}

impl Slide {
    pub fn taps(&self) -> u64 {
        self.down.taps * self.across.taps
    }

    pub fn pixels(&self) -> u64 {
        self.down.size * self.across.size
    }

    pub fn is_strided(&self) -> bool {
        self.down.stride * self.across.stride > 1
    }

    pub fn is_dilated(&self) -> bool {
        self.down.dilation * self.across.dilation > 1
    }

    pub fn pads_before(&self) -> bool {
        self.down.before() + self.across.before() > 0
    }
}

impl Call<'_> {
    pub fn slide(self) -> Option<Slide> {
        let sizes = |tensor: &Tensor| <[u64; 4]>::try_from(&tensor.shape[..]).ok();
        let [down, across] = self.windows()?;
        let ([batches, _, _, depth], output) = (sizes(self.input(0)?)?, sizes(self.output()?)?);
        let channels = output[3];
        let is_sound = output == [batches, down.count(), across.count(), channels]
            && [depth, channels].iter().all(|size| (1..=MAX_SIZE).contains(size))
            && !output.contains(&0);
        is_sound.then_some(Slide { batches, down, across, depth, channels })
    }

    /// Down the rows, and across the columns. Options hold the horizontal figure first.
    pub(super) fn windows(self) -> Option<[Window; 2]> {
        let option = |slot, default| {
            let value = u64::try_from(self.operator.option(slot, default)?).ok()?;
            (1..=MAX_SIZE).contains(&value).then_some(value)
        };
        let window = |axis: usize| {
            let filter_taps = || self.size(1, axis).filter(|taps| (1..=MAX_SIZE).contains(taps));
            let (taps, dilation) = match self.operator.builtin() {
                "CONV_2D" => (filter_taps()?, option(6 - axis, 1)?),
                "DEPTHWISE_CONV_2D" => (filter_taps()?, option(7 - axis, 1)?),
                _ if self.operator.slides() => (option(5 - axis, 0)?, 1),
                _ => return None,
            };
            let (size, stride) = (self.size(0, axis)?, option(3 - axis, 0)?);
            Some(Window { size, taps, dilation, stride, is_padded: self.operator.is_padded })
        };
        Some([window(1)?, window(2)?])
    }
}
