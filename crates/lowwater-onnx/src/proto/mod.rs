//! The messages of `onnx.proto` that planning needs. The numbers are that file's field numbers.

mod attribute;
mod declared;
mod metadata;
mod tensor;
mod wire;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use crate::{AttributeValue, OnnxError, Tensor};
pub(crate) use attribute::{AttributeProto, Setting};
pub(crate) use declared::{Declared, Dimension};
pub use metadata::Metadata;
pub(crate) use metadata::metadata;
pub(crate) use wire::Source;
use wire::Span;

pub(crate) type Opsets = BTreeMap<String, i64>;

pub(crate) struct ModelProto<'a> {
    pub ir_version: i64,
    pub graph: GraphProto<'a>,
    pub opsets: Opsets,
    pub functions: Vec<FunctionProto<'a>>,
}

impl ModelProto<'_> {
    pub fn weight_files(&self) -> BTreeSet<PathBuf> {
        let mut graphs: Vec<_> =
            self.functions.iter().map(|it| &it.body).chain([&self.graph]).collect();
        let mut tensors = Vec::new();
        while let Some(graph) = graphs.pop() {
            tensors.extend(graph.initializers.iter().map(|(_, tensor)| tensor));
            for attribute in graph.nodes.iter().flat_map(|node| &node.attributes) {
                match &attribute.setting {
                    Setting::Graph(inner, _) => graphs.push(inner),
                    Setting::Value(AttributeValue::Tensor(tensor)) => tensors.push(tensor),
                    _ => {}
                }
            }
        }
        tensors.iter().filter_map(|tensor| tensor.data.weight_file()).collect()
    }
}

#[derive(Default)]
pub(crate) struct GraphProto<'a> {
    pub nodes: Vec<NodeProto<'a>>,
    pub initializers: Vec<(&'a str, Tensor)>,
    pub inputs: Vec<Declared<'a>>,
    pub outputs: Vec<Declared<'a>>,
    pub value_info: Vec<Declared<'a>>,
}

#[derive(Default)]
pub(crate) struct NodeProto<'a> {
    pub name: &'a str,
    pub op_type: &'a str,
    pub domain: &'a str,
    pub overload: &'a str,
    pub inputs: Vec<&'a str>,
    pub outputs: Vec<&'a str>,
    pub attributes: Vec<AttributeProto<'a>>,
}

#[derive(Default)]
pub(crate) struct FunctionProto<'a> {
    pub name: &'a str,
    pub domain: &'a str,
    pub overload: &'a str,
    pub body: GraphProto<'a>,
    pub defaults: Vec<AttributeProto<'a>>,
    pub opsets: Opsets,
}

pub(crate) fn model<'a>(source: &'a Source<'a>) -> Result<ModelProto<'a>, OnnxError> {
    let mut span = Span::whole(source);
    let (mut main, mut opsets, mut functions) = (None, Opsets::new(), Vec::new());
    let mut ir_version = 0;
    while let Some(field) = span.next_field()? {
        match field.number {
            1 => ir_version = field.int()?,
            7 => main = Some(graph(field.span()?)?),
            8 => opsets.extend([opset(field.span()?)?]),
            25 => functions.push(function(field.span()?)?),
            _ => {}
        }
    }
    let graph = main.ok_or_else(|| span.corrupt("the file ends without a graph"))?;
    if opsets.is_empty() {
        return Err(span.corrupt("the file ends without an operator set (truncated?)"));
    }
    Ok(ModelProto { ir_version, graph, opsets, functions })
}

fn opset(mut span: Span) -> Result<(String, i64), OnnxError> {
    let (mut name, mut version) = ("", 0);
    while let Some(field) = span.next_field()? {
        match field.number {
            1 => name = domain(field.text()?),
            2 => version = field.int()?,
            _ => {}
        }
    }
    Ok((name.into(), version))
}

/// The standard domain has two spellings.
fn domain(name: &str) -> &str {
    if name == "ai.onnx" { "" } else { name }
}

fn graph(mut span: Span<'_>) -> Result<GraphProto<'_>, OnnxError> {
    let mut graph = GraphProto::default();
    while let Some(field) = span.next_field()? {
        match field.number {
            1 => graph.nodes.push(node(field.span()?)?),
            5 => graph.initializers.push(tensor::dense(field.span()?)?),
            11 => graph.inputs.push(Declared::read(field.span()?)?),
            12 => graph.outputs.push(Declared::read(field.span()?)?),
            13 => graph.value_info.push(Declared::read(field.span()?)?),
            15 => graph.initializers.push(tensor::sparse(field.span()?)?),
            _ => {}
        }
    }
    Ok(graph)
}

fn node(mut span: Span<'_>) -> Result<NodeProto<'_>, OnnxError> {
    let mut node = NodeProto::default();
    while let Some(field) = span.next_field()? {
        match field.number {
            1 => node.inputs.push(field.text()?),
            2 => node.outputs.push(field.text()?),
            3 => node.name = field.text()?,
            4 => node.op_type = field.text()?,
            5 => node.attributes.push(AttributeProto::read(field.span()?)?),
            7 => node.domain = domain(field.text()?),
            8 => node.overload = field.text()?,
            _ => {}
        }
    }
    Ok(node)
}

fn function(mut span: Span<'_>) -> Result<FunctionProto<'_>, OnnxError> {
    let mut function = FunctionProto::default();
    while let Some(field) = span.next_field()? {
        match field.number {
            1 => function.name = field.text()?,
            4 => function.body.inputs.push(Declared::untyped(field.text()?)),
            5 => function.body.outputs.push(Declared::untyped(field.text()?)),
            7 => function.body.nodes.push(node(field.span()?)?),
            9 => function.opsets.extend([opset(field.span()?)?]),
            10 => function.domain = domain(field.text()?),
            11 => function.defaults.push(AttributeProto::read(field.span()?)?),
            12 => function.body.value_info.push(Declared::read(field.span()?)?),
            13 => function.overload = field.text()?,
            _ => {}
        }
    }
    Ok(function)
}
