//! Which part of its inputs each lowered operator needs for a part of its output.

use lowwater_onnx::TensorType;
use lowwater_tiling::{Axes, IN_STEP, RANK, Rule, Shape, Window};

use crate::native::call::Call;
use crate::native::kernels::{is_elementwise, kernel_shape, window};
use crate::native::lower::RESIDUAL;

const WHOLE: Axes = [None; RANK];

/// `None` for a tensor that cannot have parts.
pub(super) fn shape(ty: &TensorType) -> Option<Shape> {
    let missing = RANK.checked_sub(ty.shape.len())?;
    let size = |axis: usize| axis.checked_sub(missing).map_or(1, |axis| ty.shape[axis] as i64);
    (ty.elements() > 0 && ty.element.bits() >= 8).then(|| std::array::from_fn(size))
}

/// The rule for the inputs that are not constants. A constant is never cut.
pub(super) fn rule(call: Call) -> Option<Rule> {
    let mut rule = of_all_inputs(call).filter(|_| call.node.outputs.len() == 1)?;
    rule.axes.resize(call.node.inputs.len(), WHOLE);
    let mut of_variables = Vec::new();
    for (at, axes) in rule.axes.into_iter().enumerate().filter(|&(at, _)| call.has(at)) {
        if call.is_constant(at) {
            axes.into_iter().flatten().for_each(|along| rule.can_cut[along] = false);
        } else {
            of_variables.push(shape(call.input(at).ok()?).and(Some(axes))?);
        }
    }
    // Windows belong to the first read.
    let has_windows = rule.windows != [Window::POINT; RANK] || rule.factors != [1; RANK];
    let is_sound = !(of_variables.is_empty() || has_windows && call.is_constant(0));
    is_sound.then_some(Rule { axes: of_variables, ..rule })
}

/// Inputs that it does not list are read whole.
fn of_all_inputs(call: Call) -> Option<Rule> {
    let (from, to) = (shape(call.input(0).ok()?)?, shape(call.output())?);
    // Where the output's first axis is among all.
    let first = RANK - call.output().shape.len();
    let only = |follows: &dyn Fn(usize) -> bool| {
        Rule::following(IN_STEP.map(|axis| axis.filter(|&axis| follows(axis))), from, to)
    };
    let shapes =
        |count| (0..count).map(|at| shape(call.input(at).ok()?)).collect::<Option<Vec<_>>>();
    let (name, count) = (call.node.standard_type(), call.node.inputs.len());
    let mut rule = match name {
        _ if is_elementwise(name) => Rule::broadcasting(&shapes(count)?, to, None)?,
        "QLinearAdd" | "QLinearMul" => Rule::broadcasting(&shapes(2)?, to, None)?,
        "Concat" => Rule::broadcasting(&shapes(count)?, to, Some(first + call.axis(0).ok()?))?,
        "QuantizeLinear" | "DequantizeLinear" if call.input(1).ok()?.elements() == 1 => {
            only(&|_| true)?
        }
        "Reshape" | "Flatten" | "Squeeze" | "Unsqueeze" | "Dropout" => Rule::reshaping(from, to)?,
        "Transpose" => {
            let mut axes = WHOLE;
            for (along, &source) in (first..).zip(call.node.ints("perm").ok()??) {
                axes[first + call.index(source).ok()?] = Some(along);
            }
            Rule::following(axes, from, to)?
        }
        "LayerNormalization" | "RMSNormalization" => {
            let summed = first + call.axis(-1).ok()?;
            only(&|axis| axis < summed)?
        }
        "Softmax" | "LogSoftmax" if call.node.opset >= 13 => {
            let summed = first + call.axis(-1).ok()?;
            only(&|axis| axis != summed)?
        }
        "MatMulInteger" | "MatMulNBits" => only(&|axis| axis < RANK - 1)?,
        "MatMul" if call.shape(1).ok()?.len() == 2 => only(&|axis| axis < RANK - 1)?,
        "Attention" => {
            // Queries and the mask have a row for each of the output's.
            let axes = |(at, from): (usize, Shape)| {
                let end = if at == 0 || at == 3 { RANK - 1 } else { RANK - 2 };
                IN_STEP.map(|axis| axis.filter(|&axis| axis < end && from[axis] > 1))
            };
            let inputs = shapes(if call.has(3) { 4 } else { 3 })?.into_iter().enumerate();
            return Some(Rule::new(inputs.map(axes).collect(), [true, true, true, false]));
        }
        "Conv" | "ConvInteger" | "MaxPool" | "AveragePool" => sliding(call)?,
        "Pad" => padding(call, first)?,
        "Resize" | "ConvTranspose" | "DepthToSpace" => enlarging(call, from, to)?,
        _ => return None,
    };
    if matches!(name, "Conv" | "MatMul" | "MatMulNBits") && call.has(RESIDUAL) {
        rule.axes.extend([WHOLE, WHOLE, IN_STEP]);
    }
    Some(rule)
}

/// That of an operator which reads all of one axis, and follows the others.
fn across(channels: usize) -> Rule {
    let axes = IN_STEP.map(|axis| axis.filter(|&axis| axis != channels));
    Rule::new(vec![axes], axes.map(|axis| axis.is_some()))
}

fn sliding(call: Call) -> Option<Rule> {
    let mut rule = across(RANK - 1);
    // Variable weights have another order.
    let has_plain_weights = !call.has(1) || call.is_constant(1);
    let found = window(call, &kernel_shape(call).ok().filter(|_| has_plain_weights)?).ok()?;
    for (window, axis) in rule.windows[1..].iter_mut().zip(&found.axes[1..]) {
        let reach = ((axis.kernel - 1) * axis.dilation + 1) as i64;
        *window = Window { reach, stride: axis.stride as i64, before: axis.pad_before as i64 };
    }
    Some(rule)
}

fn padding(call: Call, first: usize) -> Option<Rule> {
    let mut rule = Rule::new(vec![IN_STEP], [true; RANK]);
    let pads = call.list("pads", 1).ok()??;
    for (window, before) in rule.windows[first..].iter_mut().zip(pads) {
        window.before = before;
    }
    (!call.has(3) && call.node.text("mode") != Ok(Some("wrap"))).then_some(rule)
}

fn enlarging(call: Call, from: Shape, to: Shape) -> Option<Rule> {
    let node = call.node;
    let text = |name| node.text(name).ok().flatten().unwrap_or_default();
    let (mut rule, halo) = match node.standard_type() {
        "DepthToSpace" => (across(1), 0),
        "ConvTranspose" => {
            let is_all = |name, value| {
                node.ints(name).is_ok_and(|it| it.into_iter().flatten().all(|&x| x == value))
            };
            let kernel = kernel_shape(call).ok()?.into_iter().map(|size| size as i64);
            let abuts = kernel.eq(node.ints("strides").ok()??.iter().copied());
            let is_plain =
                is_all("pads", 0) && is_all("output_padding", 0) && is_all("dilations", 1);
            (abuts && is_plain).then(|| (across(RANK - 1), 0))?
        }
        _ => {
            let way = text("coordinate_transformation_mode");
            let repeats =
                way == "asymmetric" && text("mode") != "linear" && text("nearest_mode") == "floor";
            let has_sizes = call.input(3).is_ok_and(|sizes| sizes.elements() > 0);
            let is_even =
                has_sizes || call.floats(2).ok()?.iter().all(|scale| scale.fract() == 0.0);
            let rule = Rule::new(vec![IN_STEP], [true; RANK]);
            (is_even && way != "align_corners").then_some((rule, i64::from(!repeats)))?
        }
    };
    for axis in rule.axes[0].into_iter().flatten().filter(|&axis| to[axis] != from[axis]) {
        rule.factors[axis] = (to[axis] % from[axis] == 0).then(|| to[axis] / from[axis])?;
        rule.windows[axis] = Window { reach: 1 + 2 * halo, stride: 1, before: halo };
    }
    Some(rule)
}
