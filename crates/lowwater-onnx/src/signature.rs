//! A model's inputs and outputs as the file declares them, before any dimension has a size.

use std::collections::{BTreeSet, HashSet};

use crate::proto::{Declared, ModelProto};
use crate::resolve::{axis_name, size_or_name};
use crate::types::STRING;
use crate::{Dims, ElementType, OnnxError, TensorType};

/// What a model takes and gives.
#[derive(Clone, Debug)]
pub struct Signature {
    /// Without those that have an initializer.
    pub inputs: Vec<Port>,
    /// The inputs whose initializer is only a default.
    pub overridable: Vec<Port>,
    /// In the file's order.
    pub outputs: Vec<Port>,
    /// The names of all the main graph's initializers.
    pub initializers: Vec<String>,
}

/// An input or an output.
#[derive(Clone, Debug)]
pub struct Port {
    /// Its name.
    pub name: String,
    /// Its element type, if that is declared and is one of ours.
    pub element: Option<ElementType>,
    /// Whether it holds strings, or is a sequence, a map or an optional.
    pub is_shapeless: bool,
    /// Its dimensions, if they are declared.
    pub shape: Option<Vec<Extent>>,
}

/// A declared dimension.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Extent {
    /// A size.
    Fixed(i64),
    /// A key of [`Dims`].
    Open(String),
}

impl Port {
    /// Its type, if `dims` gives each of its open dimensions a size, or why no tensor has that.
    pub fn sized(&self, dims: &Dims) -> Option<Result<TensorType, String>> {
        let size = |extent: &Extent| match extent {
            Extent::Fixed(size) => Some(i128::from(*size)),
            Extent::Open(name) => dims.get(name).map(|&size| size.into()),
        };
        let shape: Vec<_> = self.shape.as_ref()?.iter().map(size).collect::<Option<_>>()?;
        let checked = TensorType::checked(self.element?, &shape);
        Some(checked.map_err(|cause| format!("input {:?}: {cause}", self.name)))
    }
}

impl Signature {
    pub(crate) fn of(ModelProto { ir_version, graph, .. }: &ModelProto) -> Self {
        let initialized: HashSet<_> = graph.initializers.iter().map(|(name, _)| name).collect();
        let (defaults, inputs): (Vec<_>, Vec<_>) =
            graph.inputs.iter().partition(|input| initialized.contains(&input.name));
        Self {
            inputs: inputs.into_iter().map(port).collect(),
            // Before version 4, every constant had to be listed as an input.
            overridable: defaults.into_iter().filter(|_| *ir_version >= 4).map(port).collect(),
            outputs: graph.outputs.iter().map(port).collect(),
            initializers: graph.initializers.iter().map(|&(name, _)| name.into()).collect(),
        }
    }

    /// The signature once the overridable inputs in `names` must be supplied too.
    pub fn overriding(&self, names: &BTreeSet<String>) -> Self {
        let (given, overridable): (Vec<_>, Vec<_>) =
            self.overridable.iter().cloned().partition(|port| names.contains(&port.name));
        let inputs = self.inputs.iter().cloned().chain(given).collect();
        Self { inputs, overridable, ..self.clone() }
    }

    /// Adds to `dims` the sizes that the given inputs' shapes imply. Each input must be given once.
    pub fn bind(&self, shapes: &[(&str, &[usize])], mut dims: Dims) -> Result<Dims, OnnxError> {
        let refuse = |name: &str, cause| Err(OnnxError::invalid(format!("input {name:?}"), cause));
        let names: Vec<_> = self.inputs.iter().map(|input| input.name.as_str()).collect();
        if let Some((name, _)) = shapes.iter().find(|(name, _)| !names.contains(name)) {
            return refuse(name, format!("is not in the model, whose inputs are {names:?}"));
        }
        let chosen = dims.clone();
        for Port { name, shape: declared, .. } in &self.inputs {
            let given: Vec<_> = shapes.iter().filter(|given| given.0 == name).collect();
            let [&(_, shape)] = given[..] else {
                return refuse(
                    name,
                    if given.is_empty() { "is missing" } else { "is given twice" }.into(),
                );
            };
            let Some(declared) = declared else { continue };
            let mut fits = declared.len() == shape.len();
            let mut wanted = Vec::new();
            for (axis, extent) in declared.iter().enumerate() {
                let size = shape.get(axis).map(|&size| size as u64);
                wanted.push(match extent {
                    Extent::Fixed(fixed) => {
                        fits &= size == Some(*fixed as u64);
                        fixed.to_string()
                    }
                    // Exporters give one name to sizes that have nothing to do with each other.
                    Extent::Open(open) if !chosen.contains_key(open) => {
                        if let Some(size) = size
                            && *dims.entry(open.clone()).or_insert(size) != size
                        {
                            dims.insert(axis_name(name, axis), size);
                        }
                        open.clone()
                    }
                    Extent::Open(open) => {
                        fits &= size == Some(dims[open]);
                        format!("{open}={}", dims[open])
                    }
                });
            }
            if !fits {
                let wanted = wanted.join(", ");
                return refuse(
                    name,
                    format!("has shape {shape:?}, but the model takes [{wanted}]"),
                );
            }
        }
        Ok(dims)
    }
}

fn port(declared: &Declared) -> Port {
    let extent = |(axis, dimension)| {
        size_or_name(declared, axis, dimension).map_or_else(Extent::Open, Extent::Fixed)
    };
    Port {
        name: declared.name.into(),
        element: ElementType::from_code(declared.element_code).ok(),
        is_shapeless: declared.is_container || declared.element_code == STRING,
        shape: declared.shape.as_ref().map(|shape| shape.iter().enumerate().map(extent).collect()),
    }
}
