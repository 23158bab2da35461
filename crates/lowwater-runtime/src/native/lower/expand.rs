//! Writes operators in terms of simpler ones, so that fewer kernels are needed.

use lowwater_onnx::{AttributeValue, CONTRIB, ElementType, Node, ValueId};

use super::{TRANSPOSED, fused, quantised};
use crate::editor::{Editor, set, set_axes};
use crate::native::call::{Call, require};

/// Adds to `nodes` what stands for `node`.
pub(super) fn expand(
    editor: &mut Editor,
    mut node: Node,
    nodes: &mut Vec<Node>,
) -> Result<(), String> {
    let name = node.standard_type();
    if matches!(name, "BatchNormalization" | "Clip") || name.starts_with("Reduce") {
        let constants =
            node.reads().skip(1).filter(|&id| editor.model.values[id].constant.is_some());
        editor.used_up.extend(constants);
    }
    let call = Call { model: &editor.model, node: &node };
    match node.standard_type() {
        _ if fused::covers(&node) => {
            let parts = fused::take_apart(editor, &node)?;
            return parts.into_iter().try_for_each(|part| expand(editor, part, nodes));
        }
        "SimplifiedLayerNormalization" => node.op_type = "RMSNormalization".into(),
        "" if node.domain == CONTRIB => return quantised::expand(editor, node, nodes),
        "ConvInteger" | "MatMulInteger" | "QLinearConv" | "QLinearMatMul" => {
            return quantised::expand(editor, node, nodes);
        }
        "ReduceL1" | "ReduceL2" | "ReduceLogSum" | "ReduceSumSquare" => {
            return norm(editor, node, nodes);
        }
        "Gemm" => return gemm(editor, &node, nodes),
        "BatchNormalization" => return batch_normalization(editor, &node, nodes),
        "Sum" | "Max" | "Min" => {
            let op_type = if node.op_type == "Sum" { "Add" } else { &node.op_type };
            let rest = node.inputs.iter().skip(1).flatten().map(|&id| (op_type, id)).collect();
            let first = call.id(0)?;
            chain(editor, &node, first, rest, nodes);
            return Ok(());
        }
        "Clip" => {
            let bounds = [("min", 1, "Max"), ("max", 2, "Min")];
            let given: Vec<_> = bounds.into_iter().filter(|bound| call.has(bound.1)).collect();
            let is_fixed = given.iter().all(|bound| call.is_constant(bound.1));
            let is_scalar = |position| call.input(position).is_ok_and(|ty| ty.elements() == 1);
            require(given.iter().all(|bound| is_scalar(bound.1)), "its bounds must be scalars")?;
            if call.output().element != ElementType::Float32 || !is_fixed {
                require(node.attributes.is_empty(), "bounds as attributes need float32")?;
                let rest = given.iter().filter_map(|bound| Some((bound.2, node.input(bound.1)?)));
                let (first, rest) = (call.id(0)?, rest.collect());
                chain(editor, &node, first, rest, nodes);
                return Ok(());
            }
            let values = given.iter().map(|bound| Ok((bound.0, call.floats(bound.1)?[0])));
            for (name, value) in values.collect::<Result<Vec<_>, String>>()? {
                set(&mut node, name, AttributeValue::Float(value));
            }
            node.inputs.truncate(1);
        }
        name @ ("GlobalAveragePool" | "GlobalMaxPool") => {
            let axes: Vec<_> = (2..call.shape(0)?.len()).collect();
            node.op_type = if name == "GlobalMaxPool" { "ReduceMax" } else { "ReduceMean" }.into();
            set_reduced_axes(&mut node, &axes);
        }
        "ReduceMax" | "ReduceMean" | "ReduceMin" | "ReduceProd" | "ReduceSum" => {
            let axes = call.reduced_axes()?;
            set_reduced_axes(&mut node, &axes);
        }
        "Reshape" | "Squeeze" | "Unsqueeze" | "Expand" | "Tile" | "Split" if call.has(1) => {
            // Otherwise the output's shape is only what the file declares, and may be wrong.
            require(call.is_constant(1), "input 1 must be a constant")?;
            node.inputs.truncate(1);
        }
        _ => {}
    }
    nodes.push(node);
    Ok(())
}

fn set_reduced_axes(node: &mut Node, axes: &[usize]) {
    set_axes(node, "axes", axes);
    set(node, "noop_with_empty_axes", AttributeValue::Int(1));
    node.inputs.truncate(1);
}

/// A sum with a function before or after it.
fn norm(editor: &mut Editor, mut node: Node, nodes: &mut Vec<Node>) -> Result<(), String> {
    let call = Call { model: &editor.model, node: &node };
    let (input, result, axes) = (call.id(0)?, call.output_id(), call.reduced_axes()?);
    let (before, after) = match node.op_type.as_str() {
        "ReduceL1" => (Some(("Abs", 1)), None),
        "ReduceL2" => (Some(("Mul", 2)), Some("Sqrt")),
        "ReduceLogSum" => (None, Some("Log")),
        _ => (Some(("Mul", 2)), None),
    };
    if let Some((op_type, count)) = before {
        let terms = editor.alike(input, "terms");
        nodes.push(editor.node(op_type, &[input; 2][..count], terms));
        node.inputs[0] = Some(terms);
    }
    node.op_type = "ReduceSum".into();
    set_reduced_axes(&mut node, &axes);
    let sum = if after.is_some() { editor.alike(result, "sum") } else { result };
    nodes.push(Node { outputs: vec![Some(sum)], ..node });
    nodes.extend(after.map(|op_type| editor.node(op_type, &[sum], result)));
    Ok(())
}

/// Computes `node`'s output from `first`, by one binary operator after another.
fn chain(
    editor: &mut Editor,
    node: &Node,
    first: ValueId,
    links: Vec<(&str, ValueId)>,
    nodes: &mut Vec<Node>,
) {
    let result = Call { model: &editor.model, node }.output_id();
    if links.is_empty() {
        nodes.push(editor.node("Identity", &[first], result));
    }
    let mut so_far = first;
    for (index, &(op_type, operand)) in links.iter().enumerate() {
        let is_last = index + 1 == links.len();
        let output = if is_last { result } else { editor.alike(result, "partial") };
        let mut link = editor.node(op_type, &[so_far, operand], output);
        if is_last {
            link.name.clone_from(&node.name);
        }
        nodes.push(link);
        so_far = output;
    }
}

fn gemm(editor: &mut Editor, node: &Node, nodes: &mut Vec<Node>) -> Result<(), String> {
    let call = Call { model: &editor.model, node };
    call.require_floats_or_halves()?;
    let (alpha, beta) = (call.float("alpha", 1.0)?, call.float("beta", 1.0)?);
    let (flips_left, flips_right) = (call.int("transA", 0)? != 0, call.int("transB", 0)? != 0);
    let (mut left, mut right, result) = (call.id(0)?, call.id(1)?, call.output_id());
    let is_weight = call.is_constant(1);
    if let Some(rows) = editor.shape(left).len().checked_sub(2).filter(|_| flips_left) {
        left = editor.transpose(nodes, left, &Vec::from_iter((0..rows).chain([rows + 1, rows])));
    }
    if flips_right && !is_weight {
        right = editor.transpose(nodes, right, &[1, 0]);
    }
    let mut links = Vec::new();
    if alpha != 1.0 {
        links.push(("Mul", editor.floats(result, Vec::new(), &[alpha])));
    }
    if let Some(mut addend) = node.input(2).filter(|_| beta != 0.0) {
        if beta != 1.0 {
            let factors = [addend, editor.floats(result, Vec::new(), &[beta])];
            addend = editor.alike(addend, "scaled");
            nodes.push(editor.node("Mul", &factors, addend));
        }
        links.push(("Add", addend));
    }
    let product = editor.alike(result, "product");
    let mut multiply = editor.node("MatMul", &[left, right], product);
    if flips_right && is_weight {
        set(&mut multiply, TRANSPOSED, AttributeValue::Int(1));
    }
    nodes.push(multiply);
    chain(editor, node, product, links, nodes);
    Ok(())
}

fn batch_normalization(
    editor: &mut Editor,
    node: &Node,
    nodes: &mut Vec<Node>,
) -> Result<(), String> {
    let call = Call { model: &editor.model, node };
    call.require_floats()?;
    require(call.int("training_mode", 0)? == 0, "training is not supported")?;
    require(call.int("spatial", 1)? == 1, "statistics for each pixel are not supported")?;
    let (input, epsilon) = (call.id(0)?, call.float("epsilon", 1e-5)?);
    let (scale, shift) = (call.floats(1)?, call.floats(2)?);
    let (mean, variance) = (call.floats(3)?, call.floats(4)?);
    let mut shape = call.shape(0)?.get(1..).unwrap_or_default().to_vec();
    shape.iter_mut().skip(1).for_each(|size| *size = 1);
    let fits = [&scale, &shift, &mean, &variance].iter().all(|v| Some(&v.len()) == shape.first());
    require(fits, "it needs one of each statistic for each channel")?;
    let slope = |c: usize| scale[c] / (variance[c] + epsilon).sqrt();
    let (slopes, intercepts): (Vec<_>, Vec<_>) =
        (0..scale.len()).map(|c| (slope(c), shift[c] - mean[c] * slope(c))).unzip();
    let result = call.output_id();
    let slopes = editor.floats(result, shape.clone(), &slopes);
    let intercepts = editor.floats(result, shape, &intercepts);
    chain(editor, node, input, vec![("Mul", slopes), ("Add", intercepts)], nodes);
    Ok(())
}
