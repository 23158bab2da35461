//! Writes a segment as an ONNX file. The numbers are those of the fields in `onnx.proto`.

use std::collections::{BTreeMap, HashSet};

use lowwater_onnx::{
    Attribute, AttributeValue, Body, Data, Model, Node, TensorType, Value, ValueId,
};

const IR_VERSION: i64 = 10;

#[derive(Default)]
struct Message(Vec<u8>);

impl Message {
    fn varint(mut self, mut value: u64) -> Self {
        while value >= 0x80 {
            self.0.push(value as u8 | 0x80);
            value >>= 7;
        }
        self.0.push(value as u8);
        self
    }

    fn int(self, field: u64, value: i64) -> Self {
        self.varint(field << 3).varint(value as u64)
    }

    fn float(self, field: u64, value: f32) -> Self {
        self.varint(field << 3 | 5).raw(&value.to_le_bytes())
    }

    fn bytes(self, field: u64, value: impl AsRef<[u8]>) -> Self {
        self.varint(field << 3 | 2).varint(value.as_ref().len() as u64).raw(value.as_ref())
    }

    fn each(self, field: u64, values: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Self {
        values.into_iter().fold(self, |message, value| message.bytes(field, value))
    }

    fn raw(mut self, bytes: &[u8]) -> Self {
        self.0.extend_from_slice(bytes);
        self
    }
}

impl AsRef<[u8]> for Message {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

fn new() -> Message {
    Message::default()
}

/// Not the file's own name, which a subgraph might use for something else.
pub(super) fn name(id: ValueId) -> String {
    format!("lowwater#{}", id.index())
}

/// Gives the bytes that stand for a constant or a subgraph.
pub(super) type Read<'a> = &'a dyn Fn(&Data) -> Result<Vec<u8>, String>;

pub(super) fn model(
    model: &Model,
    body: &Body,
    has_shapes: bool,
    read: Read,
) -> Result<Vec<u8>, String> {
    let written = body.nodes.iter().flat_map(|node| node.outputs.iter().flatten());
    let mut defined: HashSet<_> = body.inputs.iter().chain(written).copied().collect();
    let (mut opsets, mut own_opsets) = (model.opsets.clone(), BTreeMap::new());
    let (mut graph, mut aliases) = (new().bytes(2, "segment"), HashSet::new());
    for node in &body.nodes {
        if own_opsets.insert(node.domain.clone(), node.opset).is_some_and(|v| v != node.opset) {
            return Err("its operators are from different versions of one set".into());
        }
        for id in node.reads().filter(|&id| defined.insert(id)) {
            let value = &model.values[id];
            let data = value.constant.as_ref().expect("what is not an input is a constant");
            graph = graph.bytes(5, tensor(&value.ty, data, read)?.bytes(8, name(id)));
        }
        for (alias, id) in node.captured.iter().filter(|&pair| aliases.insert(pair)) {
            graph = graph.bytes(1, new().bytes(1, name(*id)).bytes(2, alias).bytes(4, "Identity"));
        }
        graph = graph.bytes(1, self::node(node, read)?);
    }
    let inputs = body.inputs.iter().map(|&id| declaration(model, id, has_shapes));
    graph =
        graph.each(11, inputs).each(12, body.outputs.iter().map(|&id| new().bytes(1, name(id))));
    opsets.extend(own_opsets);
    let opsets = opsets.iter().map(|(domain, &version)| new().bytes(1, domain).int(2, version));
    Ok(new().int(1, IR_VERSION).bytes(7, graph).each(8, opsets).0)
}

/// As a rule only a weight has a shape, so that one session serves all runs. From a rank alone, ONNX infers
/// some sizes wrongly.
fn declaration(model: &Model, id: ValueId, has_shape: bool) -> Message {
    let Value { ty, constant, .. } = &model.values[id];
    let is_weight = constant.is_some() && !model.varying.contains(&id);
    let shape = new().each(1, ty.shape.iter().map(|&size| new().int(1, size as i64)));
    let ty = new().int(1, ty.element as i64).each(2, (has_shape || is_weight).then_some(shape));
    new().bytes(1, name(id)).bytes(2, new().bytes(1, ty))
}

fn tensor(ty: &TensorType, data: &Data, read: Read) -> Result<Message, String> {
    let sized = ty.shape.iter().fold(new(), |message, &size| message.int(1, size as i64));
    Ok(sized.int(2, ty.element as i64).bytes(9, read(data)?))
}

fn node(node: &Node, read: Read) -> Result<Message, String> {
    let label = |id: &Option<ValueId>| id.map(name).unwrap_or_default();
    let attributes =
        node.attributes.iter().map(|it| attribute(it, read)).collect::<Result<Vec<_>, _>>()?;
    let wired =
        new().each(1, node.inputs.iter().map(label)).each(2, node.outputs.iter().map(label));
    Ok(wired
        .bytes(3, &node.name)
        .bytes(4, &node.op_type)
        .each(5, attributes)
        .bytes(7, &node.domain))
}

fn attribute(attribute: &Attribute, read: Read) -> Result<Message, String> {
    let kind = |code| new().int(20, code);
    let message = match &attribute.value {
        AttributeValue::Float(value) => kind(1).float(2, *value),
        AttributeValue::Int(value) => kind(2).int(3, *value),
        AttributeValue::Text(text) => kind(3).bytes(4, text),
        AttributeValue::Tensor(value) => kind(4).bytes(5, tensor(&value.ty, &value.data, read)?),
        AttributeValue::Floats(values) => values.iter().fold(kind(6), |m, &v| m.float(7, v)),
        AttributeValue::Ints(values) => values.iter().fold(kind(7), |m, &v| m.int(8, v)),
        AttributeValue::Texts(texts) => kind(8).each(9, texts),
        AttributeValue::Encoded(data) => Message(read(data)?),
    };
    // The last name wins, and a function may have passed the attribute on under another.
    Ok(message.bytes(1, &attribute.name))
}
