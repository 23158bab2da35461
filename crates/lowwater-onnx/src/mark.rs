//! Hashes by which the repeated layers of a model are seen to be alike, so that work on their
//! shapes is done once.

use std::hash::{DefaultHasher, Hash, Hasher};

use index_vec::IndexVec;

use crate::{AttributeValue, Data, Model, Node, Value, ValueId};

/// The most elements of a constant whose mark always covers them.
pub(crate) const MAX_MARKED_ELEMENTS: usize = 16;

/// Equal for values of one type that have the same elements or none. That of a weight covers only
/// its type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Mark(u64);

/// One for each value of a model.
pub type Marks = IndexVec<ValueId, Mark>;

impl Mark {
    /// That of `value`, which `may_vary` from run to run.
    pub fn of(value: &Value, may_vary: bool) -> Self {
        let mut hasher = DefaultHasher::new();
        (&value.ty, value.constant.is_some()).hash(&mut hasher);
        let is_small = value.ty.elements() <= MAX_MARKED_ELEMENTS;
        let is_weight = match &value.constant {
            None => false,
            Some(Data::Memory(bytes)) if is_small || may_vary => {
                bytes.hash(&mut hasher);
                false
            }
            Some(data) => !is_small || data.read().map(|bytes| bytes.hash(&mut hasher)).is_err(),
        };
        Self(hasher.finish() << 1 | u64::from(is_weight))
    }

    /// Those of every value.
    pub fn all(model: &Model) -> Marks {
        let mark = |(id, value)| Self::of(value, model.varying.contains(&id));
        model.values.iter_enumerated().map(mark).collect()
    }

    /// Whether it leaves out the elements of a constant.
    pub fn is_of_weight(self) -> bool {
        self.0 & 1 == 1
    }
}

/// What some nodes do and to which values, in flat lists that are quick to go through.
#[derive(Clone, Debug, Default)]
pub struct Outlines {
    /// For each node, its form and where its reads start, its outputs start and those end.
    nodes: Vec<(u64, [u32; 3])>,
    operands: Vec<ValueId>,
}

impl Outlines {
    /// Numbers `nodes` from 0.
    pub fn new<'a>(nodes: impl IntoIterator<Item = &'a Node>) -> Self {
        let mut operands = Vec::new();
        let outline = |node: &Node| {
            let start = operands.len();
            operands.extend(node.reads());
            let middle = operands.len();
            operands.extend(node.outputs.iter().flatten());
            (node.form(), [start, middle, operands.len()].map(|at| at as u32))
        };
        Self { nodes: nodes.into_iter().map(outline).collect(), operands }
    }

    /// What a node reads, and what it writes.
    pub fn operands(&self, node: usize) -> [&[ValueId]; 2] {
        let [start, middle, end] = self.nodes[node].1.map(|at| at as usize);
        [&self.operands[start..middle], &self.operands[middle..end]]
    }

    /// A hash of what a node does, and of some `marks`.
    pub fn key(&self, node: usize, marks: impl Iterator<Item = Mark>) -> u64 {
        // Each part is a good hash already, so only their order is left to tell.
        let mix =
            |key: u64, mark: Mark| key.wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29) ^ mark.0;
        marks.fold(self.nodes[node].0, mix)
    }
}

impl Node {
    /// Equal for nodes that do the same with inputs of the same marks, weights aside.
    fn form(&self) -> u64 {
        let hasher = &mut DefaultHasher::new();
        (&self.op_type, &self.domain, self.opset, self.inputs.len()).hash(hasher);
        self.inputs.iter().chain(&self.outputs).for_each(|id| id.is_some().hash(hasher));
        let mut is_unique = !self.bodies.is_empty() || !self.captured.is_empty();
        for attribute in &self.attributes {
            (&attribute.name, std::mem::discriminant(&attribute.value)).hash(hasher);
            match &attribute.value {
                AttributeValue::Int(int) => int.hash(hasher),
                AttributeValue::Ints(ints) => ints.hash(hasher),
                AttributeValue::Float(float) => float.to_bits().hash(hasher),
                AttributeValue::Floats(all) => {
                    Vec::from_iter(all.iter().map(|x| x.to_bits())).hash(hasher)
                }
                AttributeValue::Text(text) => text.hash(hasher),
                AttributeValue::Texts(texts) => texts.hash(hasher),
                AttributeValue::Tensor(tensor) => {
                    let (ty, constant) = (tensor.ty.clone(), Some(tensor.data.clone()));
                    let mark = Mark::of(&Value { name: String::new(), ty, constant }, false);
                    mark.hash(hasher);
                    is_unique |= mark.is_of_weight();
                }
                AttributeValue::Encoded(_) => is_unique = true,
            }
        }
        is_unique.then_some(&self.name).hash(hasher);
        hasher.finish()
    }
}
