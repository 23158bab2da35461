//! Convolution and pooling.

use super::{Call, Gap, Outputs, Shape};
use crate::ElementType::Int64;
use crate::Node;

/// The largest kernel size, stride, dilation or padding.
const MAX_SETTING: i64 = 1 << 31;

/// How a window slides along one spatial axis, with `auto_pad` resolved.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WindowAxis {
    /// Taps of the kernel.
    pub kernel: usize,
    /// The distance between windows.
    pub stride: usize,
    /// The distance between taps.
    pub dilation: usize,
    /// Padding before the input.
    pub pad_before: usize,
    /// Padding after the input. With `ceil_mode`, the last window may reach past it.
    pub pad_after: usize,
    /// The number of windows.
    pub output: usize,
}

/// The attributes that every sliding operator has, with their defaults.
struct Settings<'a> {
    strides: Shape,
    dilations: Shape,
    pads: Shape,
    auto_pad: &'a str,
}

fn setting(node: &Node, name: &str, count: usize, least: i64) -> Result<Shape, String> {
    let Some(list) = node.ints(name)?.filter(|list| !list.is_empty()) else {
        return Ok(vec![least.into(); count]);
    };
    if list.len() != count || list.iter().any(|size| !(least..=MAX_SETTING).contains(size)) {
        return Err(format!("{name} {list:?} must be {count} numbers from {least} to 2^31"));
    }
    Ok(list.iter().map(|&size| size.into()).collect())
}

impl<'a> Settings<'a> {
    fn read(node: &'a Node, rank: usize) -> Result<Self, String> {
        let auto_pad = node.text("auto_pad")?.unwrap_or("NOTSET");
        if !["", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"].contains(&auto_pad) {
            return Err(format!("auto_pad {auto_pad:?} is not known"));
        }
        let pads = setting(node, "pads", 2 * rank, 0)?;
        Ok(Self {
            strides: setting(node, "strides", rank, 1)?,
            dilations: setting(node, "dilations", rank, 1)?,
            pads: if auto_pad == "VALID" { vec![0; 2 * rank] } else { pads },
            auto_pad,
        })
    }
}

impl Node {
    /// The windows of a convolution or pool, given the spatial sizes of its input and kernel.
    pub fn windows(&self, input: &[usize], kernel: &[usize]) -> Result<Vec<WindowAxis>, String> {
        let rank = input.len();
        if kernel.len() != rank || kernel.contains(&0) {
            return Err(format!("kernel {kernel:?} does not suit an image of {input:?}"));
        }
        let settings = Settings::read(self, rank)?;
        let rounds_up = self.int("ceil_mode")?.is_some_and(|mode| mode != 0);
        let along = |axis: usize| {
            let (size, stride) = (input[axis] as i128, settings.strides[axis]);
            let reach = (kernel[axis] as i128 - 1) * settings.dilations[axis] + 1;
            let same = (((size + stride - 1) / stride - 1) * stride + reach - size).max(0);
            let (before, after) = match settings.auto_pad {
                "SAME_UPPER" => (same / 2, same - same / 2),
                "SAME_LOWER" => (same - same / 2, same / 2),
                _ => (settings.pads[axis], settings.pads[rank + axis]),
            };
            let room = size + before + after - reach;
            // Towards zero, as runtimes do, so a pool that is a little too large has one window.
            let mut output =
                if rounds_up { (room + stride - 1).div_euclid(stride) } else { room / stride } + 1;
            // A window may not start in the trailing padding.
            if rounds_up && (output - 1) * stride >= size + before {
                output -= 1;
            }
            let misfit = || format!("kernel {kernel:?} does not fit an image of {input:?}");
            if size > 0 && room < 0 && !self.op_type.ends_with("Pool") {
                return Err(misfit());
            }
            let narrow = |size: i128| usize::try_from(size).map_err(|_| misfit());
            Ok(WindowAxis {
                kernel: kernel[axis],
                stride: narrow(stride)?,
                dilation: narrow(settings.dilations[axis])?,
                pad_before: narrow(before)?,
                pad_after: narrow(after)?,
                output: narrow(output)?,
            })
        };
        (0..rank).map(along).collect()
    }
}

fn slide(call: &Call, channels: i128, kernel: &[i128]) -> Result<Shape, Gap> {
    let input = &call.input(0)?.ty.shape;
    let kernel: Vec<_> = kernel.iter().map(|&size| size as usize).collect();
    let windows = call.node.windows(&input[2..], &kernel)?;
    let spatial = windows.iter().map(|axis| axis.output as i128);
    Ok([input[0] as i128, channels].into_iter().chain(spatial).collect())
}

pub(super) fn convolution(call: &Call, weight_position: usize) -> Result<Shape, Gap> {
    let (input, weight) = (call.shape_from_rank(0, 3)?, call.shape_from_rank(weight_position, 3)?);
    let groups = call.int("group", 1)?;
    let fits = groups > 0 && input[1] == weight[1] * groups && weight[0] % groups == 0;
    ensure!(fits, "weights {weight:?} in {groups} groups do not suit input {input:?}");
    slide(call, weight[0], &weight[2..])
}

pub(super) fn pool(call: &Call) -> Outputs {
    let input = call.shape_from_rank(0, 3)?;
    ensure!(call.list("kernel_shape")?.is_some(), "attribute \"kernel_shape\" is missing");
    let shape = slide(call, input[1], &setting(call.node, "kernel_shape", input.len() - 2, 1)?)?;
    Ok(vec![(call.element(0)?, shape.clone()), (Int64, shape)])
}

pub(super) fn global_pool(call: &Call) -> Outputs {
    let mut shape = call.shape_from_rank(0, 2)?;
    shape[2..].fill(1);
    Ok(vec![(call.element(0)?, shape)])
}

pub(super) fn transposed_convolution(call: &Call) -> Result<Shape, Gap> {
    let (input, weight) = (call.shape_from_rank(0, 3)?, call.shape(1)?);
    let fits = weight.len() == input.len() && weight[0] == input[1];
    ensure!(fits, "weights {weight:?} do not suit input {input:?}");
    let leading = [input[0], weight[1] * call.int("group", 1)?];
    let rank = input.len() - 2;
    let spatial = match call.list("output_shape")?.filter(|sizes| sizes.len() >= rank) {
        Some(sizes) => sizes[sizes.len() - rank..].to_vec(),
        None => spread(call.node, &input[2..], &weight[2..])?,
    };
    Ok([&leading[..], &spatial].concat())
}

pub(super) fn max_unpool(call: &Call) -> Result<Shape, Gap> {
    if call.has(2) {
        return call.ints(2);
    }
    let input = call.shape_from_rank(0, 3)?;
    let kernel = setting(call.node, "kernel_shape", input.len() - 2, 1)?;
    Ok([&input[..2], &spread(call.node, &input[2..], &kernel)?].concat())
}

/// The image that sliding `kernel` would shrink to `input`.
fn spread(node: &Node, input: &[i128], kernel: &[i128]) -> Result<Shape, Gap> {
    let rank = input.len();
    let Settings { strides, dilations, pads, auto_pad } = Settings::read(node, rank)?;
    let extra = setting(node, "output_padding", rank, 0)?;
    let size = |axis: usize| {
        let reach = (kernel[axis] - 1) * dilations[axis] + 1;
        let full = strides[axis] * (input[axis] - 1) + extra[axis] + reach;
        if auto_pad.starts_with("SAME") {
            // Padding only ever takes away.
            full.min(input[axis] * strides[axis])
        } else {
            full - pads[axis] - pads[rank + axis]
        }
    };
    Ok((0..rank).map(size).collect())
}
