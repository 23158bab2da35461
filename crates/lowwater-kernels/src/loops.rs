//! The arithmetic of elementwise operators, by their ONNX names.

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use half::f16;
use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};
use rten_simd::ops::{BitOps, Extend};
use rten_simd::{Isa, SimdOp};

use crate::elementwise::OPERANDS;

/// Computes each element of the output from those at the same place in the operands.
pub type Loop = fn([&[u8]; OPERANDS], &mut [u8]);

/// The element types that have arithmetic.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Number {
    /// `f32`.
    Float,
    /// The bits of a float16, which is only converted and selected.
    Half,
    /// `i32`.
    Int,
    /// `i64`.
    Long,
    /// A byte that is 0 or 1.
    Bool,
}

macro_rules! each {
    (|$a:ident: $left:ty| $result:expr) => {
        Some(|[a, ..], output| {
            let pairs = cast_slice_mut(output).iter_mut().zip(cast_slice::<u8, $left>(a));
            pairs.for_each(|(target, &$a)| assign(target, $result));
        })
    };
    (|$a:ident: $left:ty, $b:ident: $right:ty| $result:expr) => {
        Some(|[a, b, _], output| {
            let operands = cast_slice::<u8, $left>(a).iter().zip(cast_slice::<u8, $right>(b));
            let pairs = cast_slice_mut(output).iter_mut().zip(operands);
            pairs.for_each(|(target, (&$a, &$b))| assign(target, $result));
        })
    };
}

/// Lets the result's type decide the output's.
fn assign<T: Pod>(target: &mut T, value: T) {
    *target = value;
}

macro_rules! comparisons {
    ($name:expr, $type:ty) => {
        match $name {
            "Equal" => each!(|a: $type, b: $type| u8::from(a == b)),
            "Less" => each!(|a: $type, b: $type| u8::from(a < b)),
            "LessOrEqual" => each!(|a: $type, b: $type| u8::from(a <= b)),
            "Greater" => each!(|a: $type, b: $type| u8::from(a > b)),
            "GreaterOrEqual" => each!(|a: $type, b: $type| u8::from(a >= b)),
            _ => None,
        }
    };
}

macro_rules! integers {
    ($name:expr, $type:ty) => {
        match $name {
            "Add" => each!(|a: $type, b: $type| a.wrapping_add(b)),
            "Sub" => each!(|a: $type, b: $type| a.wrapping_sub(b)),
            "Mul" => each!(|a: $type, b: $type| a.wrapping_mul(b)),
            // The caller refuses a divisor of zero.
            "Div" => each!(|a: $type, b: $type| a.wrapping_div(b)),
            "Min" => each!(|a: $type, b: $type| a.min(b)),
            "Max" => each!(|a: $type, b: $type| a.max(b)),
            "Neg" => each!(|a: $type| a.wrapping_neg()),
            "Abs" => each!(|a: $type| a.wrapping_abs()),
            "Sign" => each!(|a: $type| a.signum()),
            name => comparisons!(name, $type),
        }
    };
}

/// The loop of the operator `name`, all of whose operands are of one type.
pub fn arithmetic(name: &str, number: Number) -> Option<Loop> {
    match number {
        Number::Float => floats(name),
        Number::Half => None,
        Number::Int => integers!(name, i32),
        Number::Long => integers!(name, i64),
        Number::Bool => match name {
            "Not" => each!(|a: u8| u8::from(a == 0)),
            "And" => each!(|a: u8, b: u8| u8::from(a != 0 && b != 0)),
            "Or" => each!(|a: u8, b: u8| u8::from(a != 0 || b != 0)),
            "Xor" => each!(|a: u8, b: u8| u8::from((a != 0) != (b != 0))),
            "Equal" => each!(|a: u8, b: u8| u8::from((a != 0) == (b != 0))),
            _ => None,
        },
    }
}

fn floats(name: &str) -> Option<Loop> {
    match name {
        "Add" => each!(|a: f32, b: f32| a + b),
        "Sub" => each!(|a: f32, b: f32| a - b),
        "Mul" => each!(|a: f32, b: f32| a * b),
        "Div" => each!(|a: f32, b: f32| a / b),
        "Min" => each!(|a: f32, b: f32| if a < b || a.is_nan() { a } else { b }),
        "Max" => each!(|a: f32, b: f32| if a > b || a.is_nan() { a } else { b }),
        "Pow" => Some(power),
        "PRelu" => each!(|a: f32, b: f32| a * if a < 0.0 { b } else { 1.0 }),
        "Sign" => each!(|a: f32| if a.abs() > 0.0 { 1.0_f32.copysign(a) } else { a + 0.0 }),
        "Neg" => each!(|a: f32| -a),
        "Abs" => each!(|a: f32| a.abs()),
        "Sqrt" => each!(|a: f32| a.sqrt()),
        "Reciprocal" => each!(|a: f32| a.recip()),
        "Atan" => each!(|a: f32| a.atan()),
        "Round" => each!(|a: f32| a.round_ties_even()),
        "Floor" => each!(|a: f32| a.floor()),
        "Ceil" => each!(|a: f32| a.ceil()),
        "IsNaN" => each!(|a: f32| u8::from(a.is_nan())),
        name => comparisons!(name, f32),
    }
}

fn power([bases, exponents, _]: [&[u8]; OPERANDS], output: &mut [u8]) {
    let exponents = cast_slice::<u8, f32>(exponents);
    let are_all = |value| exponents.iter().fold(true, |all, &b| all & (b == value));
    let pairs = cast_slice_mut::<u8, f32>(output).iter_mut().zip(cast_slice::<u8, f32>(bases));
    if are_all(2.0) {
        return pairs.for_each(|(target, a)| *target = a * a);
    }
    pairs.zip(exponents).for_each(|((target, a), &b)| {
        *target = match b {
            2.0 => a * a,
            3.0 => a * a * a,
            _ => a.powf(b),
        }
    });
}

/// The loop that converts between two different types.
pub fn cast(from: Number, to: Number) -> Option<Loop> {
    use Number::{Bool, Float, Half, Int, Long};
    match (from, to) {
        (Half, Float) => Some(|[a, ..], output| widen(cast_slice(a), cast_slice_mut(output))),
        (Float, Half) => Some(|[a, ..], output| {
            let halves: &mut [f16] = cast_slice_mut::<u8, u16>(output).reinterpret_cast_mut();
            halves.convert_from_f32_slice(cast_slice(a));
        }),
        (Int, Half) => each!(|a: i32| f16::from_f32(a as f32).to_bits()),
        (Long, Half) => each!(|a: i64| f16::from_f32(a as f32).to_bits()),
        (Bool, Half) => each!(|a: u8| f16::from(u8::from(a != 0)).to_bits()),
        (Float, Int) => each!(|a: f32| a as i32),
        (Float, Long) => each!(|a: f32| a as i64),
        (Float, Bool) => each!(|a: f32| u8::from(a != 0.0)),
        (Int, Float) => each!(|a: i32| a as f32),
        (Int, Long) => each!(|a: i32| i64::from(a)),
        (Int, Bool) => each!(|a: i32| u8::from(a != 0)),
        (Long, Float) => each!(|a: i64| a as f32),
        (Long, Int) => each!(|a: i64| a as i32),
        (Long, Bool) => each!(|a: i64| u8::from(a != 0)),
        (Bool, Float) => each!(|a: u8| f32::from(a != 0)),
        (Bool, Int) => each!(|a: u8| i32::from(a != 0)),
        (Bool, Long) => each!(|a: u8| i64::from(a != 0)),
        _ => None,
    }
}

/// Converts the bits of float16 numbers.
pub fn widen(halves: &[u16], floats: &mut [f32]) {
    struct Widen<'a>(&'a [u16], &'a mut [f32]);

    impl SimdOp for Widen<'_> {
        type Output = ();

        #[inline(always)]
        fn eval<I: Isa>(self, isa: I) {
            let (ops, lanes) = (isa.f16(), isa.f32().len());
            let mut targets = self.1.chunks_exact_mut(2 * lanes);
            let mut sources = self.0.chunks_exact(2 * lanes);
            for (target, source) in targets.by_ref().zip(sources.by_ref()) {
                // SAFETY: it has a vector of float16 numbers.
                let both = unsafe { ops.load_ptr(source.as_ptr().cast()) };
                isa.f32().store(ops.extend_low(both), target);
                isa.f32().store(ops.extend_high(both), &mut target[lanes..]);
            }
            for (float, &bits) in targets.into_remainder().iter_mut().zip(sources.remainder()) {
                *float = f16::from_bits(bits).to_f32();
            }
        }
    }

    Widen(halves, floats).dispatch();
}

/// The loop of `Where`.
pub fn select(number: Number) -> Loop {
    fn choose<T: Pod>([condition, yes, no]: [&[u8]; OPERANDS], output: &mut [u8]) {
        let choices = condition.iter().zip(cast_slice::<u8, T>(yes).iter().zip(cast_slice(no)));
        for (target, (&condition, (&yes, &no))) in cast_slice_mut(output).iter_mut().zip(choices) {
            *target = if condition != 0 { yes } else { no };
        }
    }
    match number {
        Number::Bool => choose::<u8>,
        Number::Half => choose::<u16>,
        Number::Float | Number::Int => choose::<u32>,
        Number::Long => choose::<u64>,
    }
}

/// Whether the loop of `name` reads one operand, and not two.
pub fn is_unary(name: &str) -> bool {
    let names = "Abs Atan Ceil Floor IsNaN Neg Not Reciprocal Round Sign Sqrt";
    names.split(' ').any(|one| one == name)
}
