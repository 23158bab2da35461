//! Walks the file's graph in order, giving each value a type and each name a value.

mod control;
mod declared;
mod growth;
mod names;
mod order;
mod scope;
mod sequence;
mod staging;

use std::collections::{HashMap, HashSet};

use crate::fold::{self, Known, MAX_FOLDED_BYTES, MAX_FOLDED_ELEMENTS};
use crate::infer::{self, Call, Gap};
use crate::proto::{FunctionProto, GraphProto, ModelProto, NodeProto, Setting};
use crate::{
    Attribute, AttributeValue, Data, Dims, Model, Node, OnnxError, Runner, TensorType, Trace,
    Value, ValueId,
};
pub(crate) use declared::{axis_name, size_or_name};
use growth::{ENTRY_BYTES, Growth};
use names::Names;
use scope::{Binding, Label, Scope};
use staging::Staging;

/// The deepest nesting of function calls and subgraphs.
const MAX_DEPTH: usize = 48;

/// The newest standard operator set that we know. A later one may give an operator a new meaning.
const LAST_OPSET: i64 = 29;

pub(crate) fn model(proto: &ModelProto, dims: &Dims) -> Result<Model, OnnxError> {
    declared::refuse_unused_dims(proto, dims)?;
    let initialized: HashSet<_> = proto.graph.initializers.iter().map(|(name, _)| name).collect();
    let inputs = proto.graph.inputs.iter().filter(|input| !initialized.contains(&input.name));
    let inputs: Vec<_> = inputs.collect();
    let types = declared::input_types(&inputs, dims)?;
    let inputs: Vec<_> = inputs.iter().map(|input| input.name).zip(&types).collect();
    Ok(Resolver::read(proto, dims, &inputs, None)?.model)
}

pub(crate) fn trace<'p>(
    proto: &'p ModelProto,
    dims: &'p Dims,
    inputs: &[(&'p str, &TensorType)],
    runner: &'p mut dyn Runner,
) -> Result<Trace, OnnxError> {
    declared::refuse_unused_dims(proto, dims)?;
    let resolver = Resolver::read(proto, dims, inputs, Some(Staging::new(runner)))?;
    Ok(resolver.staging.expect("it was just given").finish(resolver.model))
}

struct Resolver<'p> {
    /// By domain, name and overload.
    functions: HashMap<(&'p str, &'p str, &'p str), &'p FunctionProto<'p>>,
    dims: &'p Dims,
    /// Without it nothing is computed, and declared shapes serve where inference fails.
    staging: Option<Staging<'p>>,
    /// The dimensions that the caller sets. A size for any other is only the most that can occur.
    input_dims: HashSet<String>,
    /// Values whose shape or elements may depend on such a size, and so differ between runs.
    bounded: HashSet<ValueId>,
    model: Model,
    known: Known,
    value_names: Names,
    node_names: Names,
    growth: Growth,
    folded_bytes: usize,
}

impl<'p> Resolver<'p> {
    fn read(
        proto: &'p ModelProto,
        dims: &'p Dims,
        inputs: &[(&'p str, &TensorType)],
        staging: Option<Staging<'p>>,
    ) -> Result<Self, OnnxError> {
        let (graph, functions) = (&proto.graph, proto.functions.iter());
        let mut resolver = Self {
            input_dims: graph.inputs.iter().flat_map(declared::open_names).collect(),
            bounded: HashSet::new(),
            functions: functions.map(|f| ((f.domain, f.name, f.overload), f)).collect(),
            dims,
            staging,
            model: Model { opsets: proto.opsets.clone(), ..Model::default() },
            known: Known::default(),
            value_names: Names::default(),
            node_names: Names::default(),
            growth: Growth::default(),
            folded_bytes: 0,
        };
        let arguments = HashMap::new();
        let mut scope = Scope::new(graph, None, &proto.opsets, &arguments, String::new(), 0);
        for &(name, ty) in inputs {
            let id = resolver.define(&mut scope, name, ty.clone(), None)?;
            resolver.model.inputs.push(id);
        }
        for (output, binding) in graph.outputs.iter().zip(resolver.walk(graph, &mut scope)?) {
            let id = binding.tensor(format_args!("output {:?}", output.name))?;
            resolver.model.outputs.push((output.name.into(), id));
        }
        if graph.outputs.is_empty() {
            return Err(OnnxError::invalid("the graph", "has no outputs"));
        }
        Ok(resolver)
    }

    fn add_value(&mut self, name: String, ty: TensorType, constant: Option<Data>) -> ValueId {
        self.model.values.push(Value { name: self.value_names.claim(name), ty, constant })
    }

    fn define(
        &mut self,
        scope: &mut Scope<'_, 'p>,
        name: &'p str,
        ty: TensorType,
        constant: Option<Data>,
    ) -> Result<ValueId, OnnxError> {
        let id = self.add_value(format!("{}{name}", scope.prefix), ty, constant);
        scope.bind(name, Binding::Tensor(id))?;
        Ok(id)
    }

    /// Adds the nodes of `graph`, whose inputs `scope` binds, and returns its outputs.
    fn walk(
        &mut self,
        graph: &'p GraphProto<'p>,
        scope: &mut Scope<'_, 'p>,
    ) -> Result<Vec<Binding>, OnnxError> {
        if scope.depth > MAX_DEPTH {
            let place = scope.prefix.split('/').find(|part| !part.is_empty()).unwrap_or_default();
            let cause =
                format!("functions and subgraphs nest deeper than the limit of {MAX_DEPTH}");
            return Err(OnnxError::unsupported(format!("node {place:?}"), cause));
        }
        let listed = graph.inputs.len() + graph.outputs.len() + graph.value_info.len();
        self.growth.add_bytes(ENTRY_BYTES * listed)?;
        let supplied = self.model.inputs.iter().filter(|_| scope.depth == 0);
        let supplied: HashSet<_> = supplied.map(|&id| self.model.values[id].name.clone()).collect();
        for (name, tensor) in graph.initializers.iter().filter(|it| !supplied.contains(it.0)) {
            self.growth.add_bytes(ENTRY_BYTES + scope.prefix.len() + name.len())?;
            self.define(scope, name, tensor.ty.clone(), Some(tensor.data.clone()))?;
        }
        let counts = self.staging.as_ref().map(|_| staging::read_counts(graph)).unwrap_or_default();
        let results = graph.outputs.iter().map(|output| output.name);
        let model_outputs: HashSet<_> = results.clone().filter(|_| scope.depth == 0).collect();
        let expect = |staging: &mut Staging, name, scope: &Scope| {
            if let Some((binding, &reads)) = scope.own(name).zip(counts.get(name)) {
                staging.expect(binding, reads, model_outputs.contains(name));
            }
        };
        if let Some(staging) = &mut self.staging {
            counts.keys().for_each(|name| expect(staging, name, scope));
        }
        for index in order::sorted(&graph.nodes)? {
            let proto = &graph.nodes[index];
            let results = self.visit(proto, index, scope)?;
            for (name, binding) in proto.outputs.iter().zip(results) {
                scope.bind(name, binding)?;
            }
            if let Some(staging) = &mut self.staging {
                proto.outputs.iter().for_each(|name| expect(staging, name, scope));
                staging.count_off(staging::names_read(proto), scope);
            }
        }
        if let Some(staging) = &mut self.staging {
            staging.count_off(results, scope);
        }
        graph.outputs.iter().map(|output| scope.find(output.name, "the graph's output")).collect()
    }

    /// Returns what the node's outputs stand for.
    fn visit(
        &mut self,
        proto: &'p NodeProto<'p>,
        index: usize,
        scope: &Scope<'_, 'p>,
    ) -> Result<Vec<Binding>, OnnxError> {
        let settings = scope.settings(&proto.attributes);
        let mut node = self.start_node(proto, index, scope, &settings)?;
        let inputs = proto.inputs.iter().map(|name| scope.find(name, &node));
        let inputs = inputs.collect::<Result<Vec<_>, _>>()?;
        // The graph spells out each operand's name.
        let read = inputs.iter().map(|input| match input {
            Binding::Tensor(id) => ENTRY_BYTES + self.model.values[*id].name.len(),
            Binding::Sequence(items) => ENTRY_BYTES + items.len(),
            Binding::Omitted => ENTRY_BYTES,
        });
        self.growth.add_bytes(read.sum())?;
        if let Some(function) = self.functions.get(&(proto.domain, proto.op_type, proto.overload)) {
            return self.inline(function, &node, inputs, &settings, scope.depth);
        }
        let labels: Vec<_> = proto.outputs.iter().map(|&name| Label::new(name, scope)).collect();
        if let Some(result) = self.apply_to_sequence(&node, &inputs, &labels)? {
            return Ok(vec![result]);
        }
        for input in inputs {
            let is_given = !matches!(input, Binding::Omitted);
            node.inputs.push(is_given.then(|| input.tensor(&node)).transpose()?);
        }
        if let Some(branch) = self.decided_branch(&mut node, &settings)? {
            return self.walk(branch, &mut scope.inner(branch, &node));
        }
        self.add_bodies(&mut node, &settings, scope)?;
        self.add_node(node, &labels)
    }

    fn start_node(
        &mut self,
        proto: &NodeProto,
        index: usize,
        scope: &Scope,
        settings: &[(&str, &Setting)],
    ) -> Result<Node, OnnxError> {
        let name = match proto.name {
            "" => format!("{}{}_{index}", scope.prefix, proto.op_type),
            name => format!("{}{name}", scope.prefix),
        };
        let mut node = Node {
            name: self.node_names.claim(name),
            op_type: proto.op_type.into(),
            domain: proto.domain.into(),
            ..Node::default()
        };
        let opset = scope.opsets.get(proto.domain).or(self.model.opsets.get(proto.domain));
        node.opset = *opset.ok_or_else(|| {
            OnnxError::invalid(&node, "the model does not import its operator set")
        })?;
        if node.domain.is_empty() && node.opset > LAST_OPSET {
            let cause = format!(
                "operator set {} is newer than {LAST_OPSET}, the last that is known; \
                 export the model with an older one",
                node.opset
            );
            return Err(OnnxError::unsupported(&node, cause));
        }
        for &(name, setting) in settings {
            let value = match setting {
                Setting::Value(value) => value.clone(),
                Setting::Graph(_, encoded) => AttributeValue::Encoded(encoded.clone()),
                Setting::Reference(_) => continue,
            };
            node.attributes.push(Attribute { name: name.into(), value });
        }
        self.growth.add_node(&node)?;
        let made = proto.outputs.iter().map(|name| ENTRY_BYTES + scope.prefix.len() + name.len());
        self.growth.add_bytes(made.sum::<usize>() + ENTRY_BYTES * proto.attributes.len())?;
        Ok(node)
    }

    fn inline(
        &mut self,
        function: &'p FunctionProto<'p>,
        caller: &Node,
        inputs: Vec<Binding>,
        settings: &[(&'p str, &'p Setting<'p>)],
        depth: usize,
    ) -> Result<Vec<Binding>, OnnxError> {
        let defaults = function.defaults.iter().map(|default| (default.name, &default.setting));
        let arguments = defaults.chain(settings.iter().copied()).collect();
        let (body, prefix) = (&function.body, format!("{}/", caller.name));
        let mut scope = Scope::new(body, None, &function.opsets, &arguments, prefix, depth + 1);
        let inputs = inputs.into_iter().chain(std::iter::repeat(Binding::Omitted));
        for (formal, binding) in body.inputs.iter().zip(inputs) {
            scope.bind(formal.name, binding)?;
        }
        self.walk(body, &mut scope)
    }

    /// Types the outputs of `node`, and either folds it or appends it to the model.
    fn add_node(&mut self, mut node: Node, labels: &[Label]) -> Result<Vec<Binding>, OnnxError> {
        let is_staged = self.staging.is_some();
        if is_staged && (node.has_subgraph() || !self.settle(&mut node, labels.len())?) {
            return self.add_unsized(node, labels);
        }
        let call = Call::new(&node, labels.len(), &self.model.values, &self.known);
        let results = node.bodies.iter().flat_map(|body| body.outputs.iter().copied());
        let mut is_bounded = node.reads().chain(results).any(|id| self.bounded.contains(&id));
        // A loop may stop early, and then stacks fewer results than its trip count.
        is_bounded |= node.standard_type() == "Loop" && labels.len() + 2 > node.inputs.len();
        let types = match infer::output_types(&call) {
            Ok(types) => types.into_iter().map(Some).collect(),
            Err(Gap::Invalid(cause)) => return Err(OnnxError::invalid(&node, cause)),
            Err(Gap::Unknown(why)) => {
                let mut names =
                    labels.iter().flat_map(|l| l.declared).flat_map(declared::open_names);
                is_bounded |= names.any(|name| !self.input_dims.contains(&name));
                declared::output_types(&node, labels, self.dims, &why)?
            }
        };
        // A stage keeps no tensor for its shape alone.
        let is_measuring = is_staged && matches!(node.standard_type(), "Shape" | "Size");
        let may_fold = self.folded_bytes < MAX_FOLDED_BYTES || is_measuring;
        let folded = may_fold.then(|| fold::outputs(&call, &types)).flatten();
        let is_constant =
            folded.is_some() && (is_staged || !is_bounded && !call.needed_weight_file());
        let read_failure = call.read_failure.into_inner().filter(|_| !is_staged);
        let sizes = folded.iter().flatten().map(Data::byte_count);
        // Anything larger is a weight under another name.
        self.folded_bytes += sizes.filter(|&bytes| bytes <= 8 * MAX_FOLDED_ELEMENTS).sum::<usize>();
        let mut folded = folded.unwrap_or_default().into_iter();
        for (label, ty) in labels.iter().zip(types) {
            let result = folded.next().map(Ok).or(read_failure.clone().map(Err));
            let id = label.name.clone().zip(ty).map(|(name, ty)| self.add_value(name, ty, None));
            match id.zip(result) {
                Some((id, Ok(data))) if is_constant => self.model.values[id].constant = Some(data),
                Some((id, result)) => self.known.remember(id, result),
                None => {}
            }
            self.bounded.extend(id.filter(|_| is_bounded));
            node.outputs.push(id);
        }
        let results = node.outputs.iter().map(|id| id.map_or(Binding::Omitted, Binding::Tensor));
        let results = results.collect();
        match &mut self.staging {
            Some(staging) => staging.add(&mut self.model, node, is_constant),
            None if is_constant => {}
            None => self.model.nodes.push(node),
        }
        Ok(results)
    }
}
