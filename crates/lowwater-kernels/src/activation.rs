//! Functions of one float, which other kernels can apply to their output while it is in cache.

use rten_simd::ops::{BitOps, NumOps};
use rten_simd::{Isa, SimdUnaryOp};
use rten_vecmath as vecmath;

/// A function of one float.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    /// At least the first bound, and then at most the second.
    Clamp(f32, f32),
    /// `x` if it is positive, and else this multiple of it.
    LeakyRelu(f32),
    /// A line with this slope and intercept, clamped to `0..=1`.
    HardSigmoid(f32, f32),
    /// `x * clamp(x / 6 + 1 / 2, 0, 1)`.
    HardSwish,
    /// `1 / (1 + exp(-x))`.
    Sigmoid,
    /// `x * sigmoid(x)`.
    Silu,
    /// `x * (1 + erf(x / sqrt(2))) / 2`.
    Gelu,
    /// The usual approximation of that by `tanh`.
    TanhGelu,
    /// The error function.
    Erf,
    /// The exponential.
    Exp,
    /// The hyperbolic tangent.
    Tanh,
    /// `x` if it is positive, and else this multiple of `exp(x) - 1`.
    Elu(f32),
    /// `ln(1 + exp(x))`.
    Softplus,
    /// The natural logarithm.
    Log,
    /// The sine.
    Sin,
    /// The cosine.
    Cos,
}

impl Activation {
    /// Changes nothing.
    pub const NONE: Self = Self::Clamp(f32::NEG_INFINITY, f32::INFINITY);

    /// Replaces each of `values`.
    pub fn apply(self, values: &mut [f32]) {
        match self {
            _ if self == Self::NONE => {}
            Self::Clamp(least, most) => Clamp(least, most).map_mut(values),
            Self::LeakyRelu(slope) => Leaky(slope).map_mut(values),
            Self::HardSigmoid(slope, intercept) => {
                HardGate::<false>(slope, intercept).map_mut(values)
            }
            Self::HardSwish => HardGate::<true>(1.0 / 6.0, 0.5).map_mut(values),
            Self::Sigmoid => vecmath::Sigmoid {}.map_mut(values),
            Self::Silu => vecmath::Silu {}.map_mut(values),
            Self::Gelu => vecmath::Gelu {}.map_mut(values),
            Self::TanhGelu => vecmath::ApproxGelu {}.map_mut(values),
            Self::Erf => vecmath::Erf {}.map_mut(values),
            Self::Exp => vecmath::Exp {}.map_mut(values),
            Self::Tanh => vecmath::Tanh {}.map_mut(values),
            Self::Elu(alpha) => vecmath::Elu { alpha }.map_mut(values),
            Self::Softplus => vecmath::Softplus {}.map_mut(values),
            Self::Log => vecmath::Ln {}.map_mut(values),
            Self::Sin => vecmath::Sin::new().map_mut(values),
            Self::Cos => vecmath::Cos::new().map_mut(values),
        }
    }

    /// The part that is cheap enough to do in registers, and the part that follows it.
    pub(crate) fn split(self) -> (Clamp, Self) {
        match self {
            Self::Clamp(least, most) => (Clamp(least, most), Self::NONE),
            other => (Clamp::NONE, other),
        }
    }
}

/// The one in `rten_vecmath` may be left with a call for each operation.
struct Leaky(f32);

impl SimdUnaryOp<f32> for Leaky {
    #[inline(always)]
    fn eval<I: Isa>(&self, isa: I, x: I::F32) -> I::F32 {
        let ops = isa.f32();
        ops.select(ops.mul(x, ops.splat(self.0)), x, ops.lt(x, ops.zero()))
    }
}

/// A line with this slope and intercept, clamped to `0..=1`. It may then multiply its input.
struct HardGate<const MULTIPLIES: bool>(f32, f32);

impl<const MULTIPLIES: bool> SimdUnaryOp<f32> for HardGate<MULTIPLIES> {
    #[inline(always)]
    fn eval<I: Isa>(&self, isa: I, x: I::F32) -> I::F32 {
        let ops = isa.f32();
        let line = ops.add(ops.mul(x, ops.splat(self.0)), ops.splat(self.1));
        let gate = Clamp(0.0, 1.0).eval(isa, line);
        if MULTIPLIES { ops.mul(x, gate) } else { gate }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Clamp(f32, f32);

impl Clamp {
    pub const NONE: Self = Self(f32::NEG_INFINITY, f32::INFINITY);
}

impl SimdUnaryOp<f32> for Clamp {
    /// Selects, since processors differ on whether `min` and `max` keep a NaN.
    #[inline(always)]
    fn eval<I: Isa>(&self, isa: I, x: I::F32) -> I::F32 {
        let ops = isa.f32();
        let (least, most) = (ops.splat(self.0), ops.splat(self.1));
        let x = ops.select(least, x, ops.gt(least, x));
        ops.select(most, x, ops.gt(x, most))
    }
}
