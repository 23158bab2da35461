//! Describes a lowered model as layers over images.

use std::collections::HashMap;

use lowwater_onnx::{Node, ValueId};
use lowwater_tiling::Window;
use lowwater_tiling::looped::{Chain, Image, Layer, Reach};

use crate::layout::Ports;
use crate::lowered::Lowered;
use crate::native::call::Call;
use crate::native::kernels::{is_elementwise, window};
use crate::native::lower::{CHANNELS_LAST, RESIDUAL};

const POINTWISE: [Reach; 2] = [Reach::Sliding(Window::POINT); 2];

/// The axis of each image's height. Its width is the next.
pub(super) type Heights = HashMap<ValueId, usize>;

/// The images are the model's values, and the layers are its nodes in `order`.
pub(super) fn describe(lowered: &Lowered, order: &[usize], ports: Ports) -> (Chain, Heights) {
    let (model, heights) = (&lowered.model, heights(lowered));
    let results: Vec<_> = model.outputs.iter().map(|&(_, id)| id).collect();
    let ends: Vec<_> = results.iter().chain(&model.inputs).map(|&id| lowered.owner(id)).collect();
    let image = |(id, value): (ValueId, &lowwater_onnx::Value)| {
        let shape = &value.ty.shape;
        let size = heights.get(&id).map_or([1; 2], |&at| [shape[at] as i64, shape[at + 1] as i64]);
        let is_lent = ports == Ports::Lent && ends.contains(&lowered.owner(id));
        Image {
            size,
            pixel_bytes: value.ty.bytes() as u64 / (size[0] * size[1]) as u64,
            is_resident: is_lent || value.constant.is_some(),
            is_output: results.contains(&id),
        }
    };
    let layer = |&index: &usize| {
        let (node, is_native) = (&model.nodes[index], !lowered.operators[index].is_guest);
        let found = is_native.then(|| tiled_layer(Call { model, node }, &heights)).flatten();
        found.unwrap_or_else(|| Layer {
            reads: variables(Call { model, node }).map(|(_, id)| (id.index(), None)).collect(),
            writes: node.outputs.iter().flatten().map(|id| id.index()).collect(),
            work: None,
        })
    };
    let images = model.values.iter_enumerated().map(image).collect();
    (Chain { images, layers: order.iter().map(layer).collect() }, heights)
}

/// The inputs that are not constants, with their positions.
pub(super) fn variables(call: Call<'_>) -> impl Iterator<Item = (usize, ValueId)> {
    let positions = (0..call.node.inputs.len()).filter(move |&at| !call.is_constant(at));
    positions.filter_map(move |at| Some((at, call.node.input(at)?)))
}

fn works_by_pixel(node: &Node) -> bool {
    let others = ["QuantizeLinear", "DequantizeLinear", "QLinearAdd", "QLinearMul", "Concat"];
    is_elementwise(node.standard_type()) || others.contains(&node.standard_type())
}

/// Those of input 0 and of the output, for a node that fixes them.
fn own_heights(call: Call) -> Option<[usize; 2]> {
    let (&[n, a, b, c], output) = (call.shape(0).ok()?, &call.output().shape) else { return None };
    let order = call.node.ints("perm").ok()?.unwrap_or_default();
    match call.node.standard_type() {
        "Conv" | "ConvInteger" | "ConvTranspose" | "MaxPool" | "AveragePool" => Some([1, 1]),
        "Resize" => Some([if call.int(CHANNELS_LAST, 0) == Ok(0) { 2 } else { 1 }; 2]),
        "Transpose" if order == [0, 2, 3, 1] => Some([2, 1]),
        "Transpose" if order == [0, 3, 1, 2] => Some([1, 2]),
        "Reshape" if a == 1 && output[..] == [n, b, c, 1] => Some([2, 1]),
        "Reshape" if c == 1 && output[..] == [n, 1, a, b] => Some([1, 2]),
        _ => None,
    }
}

fn heights(Lowered { model, .. }: &Lowered) -> Heights {
    let mut heights = Heights::new();
    let native = || model.nodes.iter().filter(|node| node.domain.is_empty());
    for node in native() {
        let found = own_heights(Call { model, node }).into_iter().flatten();
        for (id, height) in [node.input(0), node.output(0)].into_iter().flatten().zip(found) {
            heights.entry(id).or_insert(height);
        }
    }
    for node in native().chain(native().rev()).filter(|node| works_by_pixel(node)) {
        let ids = || {
            node.reads().chain(node.output(0)).filter(|&id| model.values[id].ty.shape.len() == 4)
        };
        if let Some(height) = ids().find_map(|id| heights.get(&id).copied()) {
            for id in ids() {
                heights.entry(id).or_insert(height);
            }
        }
    }
    heights.retain(|&id, _| model.values[id].ty.elements() > 0);
    heights
}

fn tiled_layer(call: Call, heights: &Heights) -> Option<Layer> {
    let (node, output) = (call.node, call.output_id());
    let height = *heights.get(&output).filter(|_| node.outputs.len() == 1)?;
    let size = &call.output().shape[height..][..2];
    let mut reaches = vec![None; node.inputs.len()];
    if let Some(own) = own_heights(call) {
        let is_fixed = |at| {
            at == 0
                || at == RESIDUAL && node.op_type == "Conv"
                || !call.has(at)
                || call.is_constant(at)
        };
        let is_plain = heights.get(&node.input(0)?) == Some(&own[0])
            && height == own[1]
            && !call.is_constant(0);
        if !is_plain || !(0..node.inputs.len()).all(is_fixed) {
            return None;
        }
        reaches[0] = Some(reach(call, &call.shape(0).ok()?[own[0]..][..2], size)?);
        if node.op_type == "Conv" && call.has(RESIDUAL) {
            heights
                .get(&node.input(RESIDUAL)?)
                .filter(|&&at| at == height && !call.is_constant(RESIDUAL))?;
            reaches[RESIDUAL] = Some(POINTWISE);
        }
    } else {
        let is_across =
            node.op_type == "Concat" && (height..height + 2).contains(&call.axis(0).ok()?);
        let has_scales =
            node.op_type.ends_with("uantizeLinear") && call.input(1).ok()?.elements() > 1;
        if !works_by_pixel(node) || is_across || has_scales {
            return None;
        }
        for (at, id) in node.inputs.iter().enumerate().filter_map(|(at, id)| Some((at, (*id)?))) {
            let shape = &call.model.values[id].ty.shape;
            let extent =
                |axis: usize| (axis + shape.len()).checked_sub(4).map_or(1, |own| shape[own]);
            match [extent(height), extent(height + 1)] {
                own if own == size
                    && heights.get(&id) == Some(&height)
                    && !call.is_constant(at) =>
                {
                    reaches[at] = Some(POINTWISE);
                }
                [1, 1] => {}
                _ => return None,
            }
        }
    }
    let weights = call.input(1).ok().filter(|_| node.op_type.starts_with("Conv"));
    let moved = 4 * call.output().elements() / (size[0] * size[1]);
    let work = moved + weights.map_or(0, |weights| weights.elements() * call.output().shape[0]);
    let reads = variables(call).map(|(at, id)| (id.index(), reaches[at])).collect();
    let is_cut = reaches.iter().any(Option::is_some);
    is_cut.then(|| Layer { reads, writes: vec![output.index()], work: Some(work as u64) })
}

/// How an output of `size` follows input 0, whose size is `input`.
fn reach(call: Call, input: &[usize], size: &[usize]) -> Option<[Reach; 2]> {
    let node = call.node;
    let enlarging = |halo| {
        let along =
            |axis: usize| Reach::Enlarging { factor: (size[axis] / input[axis]) as i64, halo };
        (0..2).all(|axis| size[axis].is_multiple_of(input[axis])).then(|| [along(0), along(1)])
    };
    match node.standard_type() {
        "Transpose" | "Reshape" => Some(POINTWISE),
        "Resize" => {
            let text = |name| node.text(name).ok().flatten().unwrap_or_default();
            let (way, area) =
                (text("coordinate_transformation_mode"), |it: &[usize]| it[0] * it[1]);
            let repeats =
                way == "asymmetric" && text("mode") != "linear" && text("nearest_mode") == "floor";
            let scales =
                [1.0, 1.0, size[0] as f32 / input[0] as f32, size[1] as f32 / input[1] as f32];
            let has_sizes = call.input(3).is_ok_and(|sizes| sizes.elements() > 0);
            let keeps_rest = call.input(0).ok()?.elements() / area(input)
                == call.output().elements() / area(size);
            let is_even = keeps_rest && (has_sizes || call.floats(2).ok()? == scales);
            let is_local = way != "align_corners" && size.iter().all(|&size| size > 1);
            enlarging((!repeats).into()).filter(|_| is_even && is_local)
        }
        "ConvTranspose" => {
            let kernel = &call.shape(1).ok()?[2..];
            let strides = node.ints("strides").ok()?.unwrap_or(&[1, 1]);
            let is_default = |name, value| {
                node.ints(name).is_ok_and(|it| it.into_iter().flatten().all(|&x| x == value))
            };
            let abuts = strides.iter().map(|&stride| stride as usize).eq(kernel.iter().copied());
            let is_plain = is_default("pads", 0)
                && is_default("output_padding", 0)
                && is_default("dilations", 1);
            enlarging(0).filter(|_| abuts && is_plain)
        }
        name => {
            let stated = node
                .ints("kernel_shape")
                .ok()?
                .unwrap_or_default()
                .iter()
                .map(|&size| size as usize);
            let kernel = if name.ends_with("Pool") {
                stated.collect()
            } else {
                call.shape(1).ok()?[2..].to_vec()
            };
            let [_, down, across] = window(call, &kernel).ok()?.axes.map(|axis| {
                let reach = ((axis.kernel - 1) * axis.dilation + 1) as i64;
                Reach::Sliding(Window {
                    reach,
                    stride: axis.stride as i64,
                    before: axis.pad_before as i64,
                })
            });
            Some([down, across])
        }
    }
}
