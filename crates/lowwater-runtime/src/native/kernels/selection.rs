//! Operators that compare or count along axes, on floats and integers alike.

use std::cmp::Ordering;

use bytemuck::Pod;
use lowwater_kernels::{Walk, broadcast_strides};
use lowwater_onnx::ElementType::{Float32, Int32, Int64};

use crate::backend::Kernel;
use crate::native::call::{Call, require};

trait Number: Pod + PartialOrd + Send + Sync {
    /// What the greatest, the least and the product of nothing are.
    const BLANKS: [Self; 3];

    fn plus(self, other: Self) -> Self;

    fn times(self, other: Self) -> Self;

    /// A NaN is above all else.
    fn order(self, other: Self) -> Ordering {
        self.partial_cmp(&other).unwrap_or_else(|| self.is_nan().cmp(&other.is_nan()))
    }

    fn is_nan(self) -> bool {
        self.partial_cmp(&self).is_none()
    }
}

impl Number for f32 {
    const BLANKS: [Self; 3] = [Self::NEG_INFINITY, Self::INFINITY, 1.0];

    fn plus(self, other: Self) -> Self {
        self + other
    }

    fn times(self, other: Self) -> Self {
        self * other
    }
}

macro_rules! integers {
    ($($type:ty),*) => {$(
        impl Number for $type {
            const BLANKS: [Self; 3] = [Self::MIN, Self::MAX, 1];

            fn plus(self, other: Self) -> Self {
                self.wrapping_add(other)
            }

            fn times(self, other: Self) -> Self {
                self.wrapping_mul(other)
            }
        }
    )*};
}

integers!(i32, i64);

/// Gives each public name the kernel for the type of input 0.
macro_rules! by_type {
    ($($name:ident => $generic:ident,)*) => {$(
        pub(super) fn $name(call: Call) -> Result<Kernel, String> {
            match call.input(0)?.element {
                Float32 => $generic::<f32>(call),
                Int32 => $generic::<i32>(call),
                Int64 => $generic::<i64>(call),
                other => Err(format!("{other} is not supported")),
            }
        }
    )*};
}

by_type! {
    reduction => reduction_of,
    extreme => extreme_of,
    top => top_of,
    running_sum => running_sum_of,
    range => range_of,
}

fn reduction_of<T: Number>(call: Call) -> Result<Kernel, String> {
    let [lowest, highest, one] = T::BLANKS;
    match call.node.op_type.as_str() {
        "ReduceMax" => fold(call, lowest, |a, b| if b > a || b.is_nan() { b } else { a }),
        "ReduceMin" => fold(call, highest, |a, b| if b < a || b.is_nan() { b } else { a }),
        "ReduceProd" => fold(call, one, T::times),
        _ => fold(call, T::zeroed(), T::plus),
    }
}

fn fold<T: Number>(
    call: Call,
    blank: T,
    combine: impl Fn(T, T) -> T + Send + Sync + 'static,
) -> Result<Kernel, String> {
    let (shape, mut kept) = (call.shape(0)?, call.shape(0)?.to_vec());
    call.reduced_axes()?.into_iter().for_each(|axis| kept[axis] = 1);
    let walk = Walk::new(shape, [broadcast_strides(&kept, shape.len())]);
    Ok(Kernel::new(move |operands, _| {
        let (input, output) = (operands.input::<T>(0), operands.output::<T>(0));
        output.fill(blank);
        for (row, terms) in input.chunks_exact(walk.length.max(1)).enumerate() {
            let totals = &mut output[walk.start(row)[0] as usize..];
            if walk.steps == [0] {
                totals[0] = terms.iter().fold(totals[0], |total, &term| combine(total, term));
            } else {
                totals
                    .iter_mut()
                    .zip(terms)
                    .for_each(|(total, &term)| *total = combine(*total, term));
            }
        }
    }))
}

fn extreme_of<T: Number>(call: Call) -> Result<Kernel, String> {
    let [_, length, inner] = call.around(call.axis(0)?)?;
    require(length > 0, "an empty axis has no extreme")?;
    let (is_most, is_last) =
        (call.node.op_type == "ArgMax", call.int("select_last_index", 0)? != 0);
    Ok(Kernel::new(move |operands, _| {
        let input = operands.input::<T>(0);
        for (lane, found) in operands.output::<i64>(0).iter_mut().enumerate() {
            let first = lane / inner * length * inner + lane % inner;
            let mut best = (0, input[first]);
            for (at, &value) in input[first..].iter().step_by(inner).take(length).enumerate() {
                if if is_most { value > best.1 } else { value < best.1 }
                    || is_last && value == best.1
                {
                    best = (at, value);
                }
            }
            *found = best.0 as i64;
        }
    }))
}

fn top_of<T: Number>(call: Call) -> Result<Kernel, String> {
    let (axis, is_largest) = (call.axis(-1)?, call.int("largest", 1)? != 0);
    let ([outer, length, inner], count) = (call.around(axis)?, call.output().shape[axis]);
    require(!call.has(1) || call.is_constant(1), "input 1 must be a constant")?;
    require(call.node.output(1).is_some(), "it must have both its outputs")?;
    let kernel = Kernel::new(move |operands, _| {
        let input = operands.input::<T>(0);
        for (block, lane) in (0..outer * inner).map(|at| (at / inner, at % inner)) {
            let value = |at: usize| input[(block * length + at) * inner + lane];
            let place = |rank: usize| (block * count + rank) * inner + lane;
            let order = |&a: &usize, &b: &usize| {
                let order = value(a).order(value(b));
                if is_largest { order.reverse() } else { order }.then(a.cmp(&b))
            };
            let (values, ranked) = operands.output_and_workspace::<T, usize>(0);
            ranked.iter_mut().enumerate().for_each(|(at, index)| *index = at);
            ranked.select_nth_unstable_by(count - 1, order);
            ranked[..count].sort_unstable_by(order);
            (0..count).for_each(|rank| values[place(rank)] = value(ranked[rank]));
            let (indices, ranked) = operands.output_and_workspace::<i64, usize>(1);
            (0..count).for_each(|rank| indices[place(rank)] = ranked[rank] as i64);
        }
    });
    Ok(Kernel { workspace_bytes: length * size_of::<usize>(), ..kernel })
}

fn running_sum_of<T: Number>(call: Call) -> Result<Kernel, String> {
    let Some(&[axis]) = call.list("axis", 1)?.as_deref() else {
        return Err("it needs one axis".into());
    };
    let [outer, length, inner] = call.around(call.index(axis)?)?;
    let (is_exclusive, is_reversed) =
        (call.int("exclusive", 0)? != 0, call.int("reverse", 0)? != 0);
    let kernel = Kernel::new(move |operands, _| {
        let output = operands.output_from::<T>(0);
        for first in (0..outer * inner).map(|at| at / inner * length * inner + at % inner) {
            let mut before = T::zeroed();
            for at in (0..length).map(|at| if is_reversed { length - 1 - at } else { at }) {
                let element = &mut output[first + at * inner];
                let after = before.plus(*element);
                (*element, before) = (if is_exclusive { before } else { after }, after);
            }
        }
    });
    Ok(kernel.in_place(&[0]))
}

fn range_of<T: Number>(call: Call) -> Result<Kernel, String> {
    require((0..3).all(|position| call.is_constant(position)), "its inputs must be constants")?;
    call.require_list(2, call.output().element, &[1])?;
    Ok(Kernel::new(|operands, _| {
        let (mut next, step) = (operands.input::<T>(0)[0], operands.input::<T>(2)[0]);
        for element in operands.output(0) {
            (*element, next) = (next, next.plus(step));
        }
    }))
}
