//! Turns the types that the file declares into concrete ones.

use std::collections::BTreeSet;

use super::Label;
use crate::proto::{Declared, Dimension, GraphProto, ModelProto, Setting};
use crate::{Dims, ElementType, Node, OnnxError, TensorType};

/// Names every unbound dimension at once, so that one more try is enough.
pub(super) fn input_types(inputs: &[&Declared], dims: &Dims) -> Result<Vec<TensorType>, OnnxError> {
    let place = |input: &Declared| format!("input {:?}", input.name);
    let is_unbound = |name: &String| !dims.contains_key(name);
    if let Some(first) = inputs.iter().find(|input| open_names(input).any(|n| is_unbound(&n))) {
        let names: BTreeSet<_> = inputs.iter().flat_map(|input| open_names(input)).collect();
        let names = names.into_iter().filter(is_unbound).collect();
        return Err(OnnxError::UnboundDimensions { place: place(first), names });
    }
    inputs.iter().map(|input| concrete(input, dims, place(input))).collect()
}

/// The types of outputs that inference could not find, for the reason `why`.
pub(super) fn output_types(
    node: &Node,
    labels: &[Label],
    dims: &Dims,
    why: &str,
) -> Result<Vec<Option<TensorType>>, OnnxError> {
    let one = |label: &Label| match (&label.name, label.declared) {
        (None, _) => Ok(None),
        (Some(name), Some(declared)) => {
            concrete(declared, dims, format!("{node}: {why}; its output {name:?}")).map(Some)
        }
        (Some(name), None) => {
            let cause = format!("{why}, and the model declares no shape for its output {name:?}");
            Err(OnnxError::unsupported(node, cause))
        }
    };
    labels.iter().map(one).collect()
}

pub(super) fn concrete(
    declared: &Declared,
    dims: &Dims,
    place: String,
) -> Result<TensorType, OnnxError> {
    if declared.is_container {
        return Err(OnnxError::unsupported(place, "is not a plain tensor, so has no fixed size"));
    }
    let element = ElementType::from_code(declared.element_code)
        .map_err(|cause| OnnxError::unsupported(&place, cause))?;
    let Some(shape) = &declared.shape else {
        return Err(OnnxError::unsupported(place, "the model declares no shape for it"));
    };
    let (mut sizes, mut names) = (Vec::new(), Vec::new());
    for (axis, dimension) in shape.iter().enumerate() {
        match size_or_name(declared, axis, dimension) {
            Ok(size) => sizes.push(size.into()),
            Err(name) => {
                match own_name(declared, axis).and_then(|own| dims.get(&own)).or(dims.get(&name)) {
                    Some(&size) => sizes.push(size.into()),
                    None => names.push(name),
                }
            }
        }
    }
    if !names.is_empty() {
        return Err(OnnxError::UnboundDimensions { place, names });
    }
    TensorType::checked(element, &sizes).map_err(|cause| OnnxError::invalid(place, cause))
}

pub(crate) fn size_or_name(
    declared: &Declared,
    axis: usize,
    dimension: &Dimension,
) -> Result<i64, String> {
    match dimension {
        Dimension::Fixed(size) => Ok(*size),
        Dimension::Named(name) => Err(name.to_string()),
        Dimension::Unnamed => Err(axis_name(declared.name, axis)),
    }
}

pub(crate) fn axis_name(tensor: &str, axis: usize) -> String {
    format!("{tensor}[{axis}]")
}

/// The name by which a dimension may have a size apart from its namesakes.
fn own_name(declared: &Declared, axis: usize) -> Option<String> {
    let dimension = declared.shape.as_ref()?.get(axis)?;
    matches!(dimension, Dimension::Named(_)).then(|| axis_name(declared.name, axis))
}

pub(super) fn open_names(declared: &Declared) -> impl Iterator<Item = String> {
    let dimensions = declared.shape.iter().flatten().enumerate();
    dimensions.filter_map(|(axis, dimension)| size_or_name(declared, axis, dimension).err())
}

/// A size for a dimension that the model lacks is a mistake, and would silently do nothing.
pub(super) fn refuse_unused_dims(proto: &ModelProto, dims: &Dims) -> Result<(), OnnxError> {
    let mut unused: BTreeSet<_> = dims.keys().cloned().collect();
    let bodies = proto.functions.iter().map(|function| &function.body);
    bodies.chain([&proto.graph]).for_each(|graph| strike_used(graph, &mut unused));
    let Some(name) = unused.first() else { return Ok(()) };
    let open: BTreeSet<_> = proto.graph.inputs.iter().flat_map(open_names).collect();
    let cause = match Vec::from_iter(open).join(", ").as_str() {
        "" => "is not in the model, whose inputs have fixed shapes".into(),
        names => format!("is not in the model, whose inputs have {names}"),
    };
    Err(OnnxError::invalid(format!("dimension {name:?}"), cause))
}

fn strike_used(graph: &GraphProto, unused: &mut BTreeSet<String>) {
    let declared = graph.inputs.iter().chain(&graph.outputs).chain(&graph.value_info);
    for declared in declared {
        let axes = 0..declared.shape.as_ref().map_or(0, Vec::len);
        for name in open_names(declared).chain(axes.filter_map(|axis| own_name(declared, axis))) {
            unused.remove(&name);
        }
    }
    for attribute in graph.nodes.iter().flat_map(|node| &node.attributes) {
        if let Setting::Graph(inner, _) = &attribute.setting {
            strike_used(inner, unused);
        }
    }
}
