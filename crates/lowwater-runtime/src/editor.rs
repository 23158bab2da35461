//! Adds values and nodes to a model, under names that are new.

use std::collections::{HashMap, HashSet};

use lowwater_onnx::{
    Attribute, AttributeValue, Data, ElementType, Model, Node, TensorType, Value, ValueId,
};

/// The operator set whose meaning added nodes have.
const OPSET: i64 = 18;

pub(crate) struct Editor {
    pub model: Model,
    /// Each name in use, and how often it has been asked for.
    names: HashMap<String, usize>,
    pub derived: Vec<Derived>,
    /// Constants on whose elements the edits rest.
    pub used_up: HashSet<ValueId>,
}

/// An added value whose shape follows another's, at any sizes.
pub(crate) struct Derived {
    pub id: ValueId,
    pub from: ValueId,
    /// The axis of that value for each of its own. `None` has size 1.
    pub axes: Vec<Option<usize>>,
}

impl Derived {
    pub fn shape(&self, model: &Model) -> Vec<usize> {
        let sizes = &model.values[self.from].ty.shape;
        self.axes.iter().map(|axis| axis.map_or(1, |axis| sizes[axis])).collect()
    }
}

impl Editor {
    pub fn new(model: Model) -> Self {
        let values = model.values.iter().map(|value| &value.name);
        let names = values.chain(model.nodes.iter().map(|node| &node.name));
        let names = names.map(|name| (name.clone(), 1)).collect();
        Self { model, names, derived: Vec::new(), used_up: HashSet::new() }
    }

    pub fn shape(&self, id: ValueId) -> &[usize] {
        &self.model.values[id].ty.shape
    }

    fn claim(&mut self, mut name: String) -> String {
        while let Some(uses) = self.names.get_mut(&name) {
            *uses += 1;
            name = format!("{name}#{uses}");
        }
        self.names.insert(name.clone(), 1);
        name
    }

    /// A value of the same type as `from`.
    pub fn alike(&mut self, from: ValueId, role: &str) -> ValueId {
        self.derive(from, role, (0..self.shape(from).len()).map(Some).collect())
    }

    /// A value with some `axes` of `from`.
    pub fn derive(&mut self, from: ValueId, role: &str, axes: Vec<Option<usize>>) -> ValueId {
        let derived = Derived { id: self.value(from, role, Vec::new()), from, axes };
        let id = derived.id;
        self.model.values[id].ty.shape = derived.shape(&self.model);
        self.derived.push(derived);
        id
    }

    /// A value with the element type of `like` and named after it, whose shape never changes.
    pub fn value(&mut self, like: ValueId, role: &str, shape: Vec<usize>) -> ValueId {
        let name = self.claim(format!("{}:{role}", self.model.values[like].name));
        let ty = TensorType { element: self.model.values[like].ty.element, shape };
        self.model.values.push(Value { name, ty, constant: None })
    }

    /// A value with the shape of `from`, and another element type.
    pub fn retyped(&mut self, from: ValueId, element: ElementType) -> ValueId {
        let id = self.alike(from, &element.to_string());
        self.model.values[id].ty.element = element;
        id
    }

    pub fn floats(&mut self, like: ValueId, shape: Vec<usize>, floats: &[f32]) -> ValueId {
        let id = self.value(like, "constant", shape);
        self.model.values[id].ty.element = ElementType::Float32;
        self.model.values[id].constant = Some(Data::Memory(bytemuck::cast_slice(floats).into()));
        id
    }

    /// A node named after its output.
    pub fn node(&mut self, op_type: &str, inputs: &[ValueId], output: ValueId) -> Node {
        Node {
            name: self.claim(format!("{}:{op_type}", self.model.values[output].name)),
            op_type: op_type.into(),
            opset: OPSET,
            inputs: inputs.iter().copied().map(Some).collect(),
            outputs: vec![Some(output)],
            ..Node::default()
        }
    }

    /// Adds to `nodes` one that gives `input` the axes `order`. Returns its output.
    pub fn transpose(&mut self, nodes: &mut Vec<Node>, input: ValueId, order: &[usize]) -> ValueId {
        let output = self.derive(input, "permuted", order.iter().copied().map(Some).collect());
        nodes.push(self.transpose_into(input, order, output));
        output
    }

    /// Where no element moves, the node is a reshape, which costs nothing.
    pub fn transpose_into(&mut self, input: ValueId, order: &[usize], output: ValueId) -> Node {
        if order.iter().filter(|&&axis| self.shape(input)[axis] != 1).is_sorted() {
            return self.node("Reshape", &[input], output);
        }
        let mut node = self.node("Transpose", &[input], output);
        set_axes(&mut node, "perm", order);
        node
    }
}

pub(crate) fn set(node: &mut Node, name: &str, value: AttributeValue) {
    node.attributes.retain(|attribute| attribute.name != name);
    node.attributes.push(Attribute { name: name.into(), value });
}

pub(crate) fn set_axes(node: &mut Node, name: &str, axes: &[usize]) {
    set(node, name, AttributeValue::Ints(axes.iter().map(|&axis| axis as i64).collect()));
}
