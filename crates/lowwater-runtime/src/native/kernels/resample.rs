//! `Resize`, and the modes of `Pad` that repeat the tensor.

use lowwater_kernels::resample::{Resampling, Source};
use lowwater_onnx::ElementType::Float32;

use crate::backend::Kernel;
use crate::native::call::{Call, require};
use crate::native::lower::CHANNELS_LAST;

/// A table is made for each axis, before any budget is looked at.
const MAX_AXIS: usize = 1 << 19;

fn kernel(call: Call, source: impl Fn(usize, usize) -> Source) -> Result<Kernel, String> {
    let (input, output, width) = (call.input(0)?, &call.output().shape, call.width()?);
    require(
        !output.is_empty() && input.elements() > 0,
        "scalars and empty tensors are not supported",
    )?;
    require(output.iter().all(|&size| size <= MAX_AXIS), "an axis is too long")?;
    let table = |axis: usize| (0..output[axis]).map(|at| source(axis, at)).collect();
    let resampling = Resampling::new(&input.shape, (0..output.len()).map(table).collect());
    Ok(Kernel::new(move |operands, workers| {
        resampling.run(width, operands.input(0), operands.output(0), workers);
    }))
}

pub(super) fn border(call: Call) -> Result<Kernel, String> {
    let (shape, pads) = (call.shape(0)?, call.list("pads", 1)?.unwrap_or_default());
    require(pads.iter().all(|&pad| pad >= 0), "negative pads are not supported")?;
    let axes = call.list("axes", 3)?.unwrap_or_else(|| (0..shape.len() as i64).collect());
    let mut before = vec![0; shape.len()];
    for (axis, pad) in axes.into_iter().zip(pads) {
        before[call.index(axis)?] = pad;
    }
    let fold: fn(i64, i64) -> i64 = match call.node.text("mode")?.unwrap_or_default() {
        "edge" => |at, size| at.clamp(0, size - 1),
        "wrap" => i64::rem_euclid,
        "reflect" => {
            |at, size| size - 1 - (at.rem_euclid((2 * size - 2).max(1)) - (size - 1)).abs()
        }
        other => return Err(format!("the mode {other:?} is not known")),
    };
    kernel(call, |axis, at| Source {
        at: fold(at as i64 - before[axis], shape[axis] as i64) as usize,
        next: 0.0,
    })
}

pub(super) fn resize(call: Call) -> Result<Kernel, String> {
    let text = |name, default| Ok::<_, String>(call.node.text(name)?.unwrap_or(default));
    let is_plain =
        call.int("antialias", 0)? == 0 && text("keep_aspect_ratio_policy", "stretch")? == "stretch";
    require(call.node.opset >= 11 && is_plain, "only plain stretching is supported, from set 11")?;
    let (input, output) = (call.shape(0)?, &call.output().shape);
    let mut scales: Vec<_> =
        output.iter().zip(input).map(|(&to, &of)| to as f32 / of as f32).collect();
    if call.input(3).is_ok_and(|sizes| sizes.elements() > 0) {
        call.constant(3)?;
    } else if let Some(given) = Some(call.floats(2)?).filter(|_| input != output) {
        scales = given;
        if call.int(CHANNELS_LAST, 0)? != 0 {
            scales[1..].rotate_left(1);
        }
    }
    // Of a position, the scale, and the sizes after and before.
    let place: fn(f32, f32, f32, f32) -> f32 =
        match text("coordinate_transformation_mode", "half_pixel")? {
            "half_pixel" => |at, scale, _, _| (at + 0.5) / scale - 0.5,
            "pytorch_half_pixel" => {
                |at, scale, to, _| if to > 1.0 { (at + 0.5) / scale - 0.5 } else { 0.0 }
            }
            "asymmetric" => |at, scale, _, _| at / scale,
            "align_corners" => {
                |at, _, to, of| if to > 1.0 { at * (of - 1.0) / (to - 1.0) } else { 0.0 }
            }
            other => return Err(format!("the transformation {other:?} is not supported")),
        };
    let round: fn(f32) -> f32 =
        match (text("mode", "nearest")?, text("nearest_mode", "round_prefer_floor")?) {
            ("linear", _) if call.output().element == Float32 => |x| x,
            ("nearest", "round_prefer_floor") => {
                |x| if x.fract() == 0.5 { x.floor() } else { x.round() }
            }
            ("nearest", "round_prefer_ceil") => f32::round,
            ("nearest", "floor") => f32::floor,
            ("nearest", "ceil") => f32::ceil,
            other => return Err(format!("the modes {other:?} are not supported")),
        };
    kernel(call, |axis, at| {
        let (size, scale) = (input[axis], scales[axis]);
        let found = if scale == 1.0 {
            at as f32
        } else {
            place(at as f32, scale, output[axis] as f32, size as f32)
        };
        let found = round(found).max(0.0);
        let at = (found as usize).min(size - 1);
        Source { at, next: if at + 1 < size { found.fract() } else { 0.0 } }
    })
}
