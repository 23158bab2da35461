//! A model in which every value has a concrete type.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fmt;
use std::path::{Path, PathBuf};

use index_vec::IndexVec;

use crate::{Attribute, AttributeValue, Data, Marks, ModelFile, OnnxError, TensorType};

/// Sizes for named dimensions. An unnamed one goes by its tensor and axis, as in `x[0]`.
pub type Dims = BTreeMap<String, u64>;

/// The domain of ONNX Runtime's own operators.
pub const CONTRIB: &str = "com.microsoft";

index_vec::define_index_type! {
    /// A position in [`Model::values`].
    pub struct ValueId = u32;
}

/// What is left to compute once functions are inlined and shape arithmetic is folded.
#[derive(Clone, Debug, Default)]
pub struct Model {
    /// Every tensor, those of subgraphs and unused constants among them.
    pub values: IndexVec<ValueId, Value>,
    /// In the file's order, or the valid order nearest to it.
    pub nodes: Vec<Node>,
    /// What the caller supplies. An input with an initializer is a constant instead.
    pub inputs: Vec<ValueId>,
    /// What the caller gets, by name. One may be an input or a constant.
    pub outputs: Vec<(String, ValueId)>,
    /// The version of each operator set. The standard one is `""`.
    pub opsets: BTreeMap<String, i64>,
    /// In a [`Trace`](crate::Trace), no constant but these may differ in another run.
    pub varying: HashSet<ValueId>,
    /// In a [`Trace`](crate::Trace) only, those of the values.
    pub marks: Marks,
}

/// A tensor: an input, a constant or a node's output.
#[derive(Clone, Debug)]
pub struct Value {
    /// Unique among values, and the file's own name where that is.
    pub name: String,
    /// Its element type and shape.
    pub ty: TensorType,
    /// Its elements, if they are known before the run.
    pub constant: Option<Data>,
}

/// One use of an operator.
#[derive(Clone, Debug, Default)]
pub struct Node {
    /// Unique among nodes, and the file's own name where that is.
    pub name: String,
    /// Such as `Conv`.
    pub op_type: String,
    /// Empty for the standard operators.
    pub domain: String,
    /// The version of the domain's operator set.
    pub opset: i64,
    /// By position. An omitted optional input is `None`.
    pub inputs: Vec<Option<ValueId>>,
    /// By position. An omitted optional output is `None`.
    pub outputs: Vec<Option<ValueId>>,
    /// Only those that the file sets.
    pub attributes: Vec<Attribute>,
    /// Outer values that its subgraphs read, with the names that they use.
    pub captured: Vec<(String, ValueId)>,
    /// Its subgraphs.
    pub bodies: Vec<Body>,
}

/// A subgraph of a node. Its values are in the model's table.
#[derive(Clone, Debug)]
pub struct Body {
    /// The attribute that holds it.
    pub attribute: String,
    /// Its formal inputs.
    pub inputs: Vec<ValueId>,
    /// In a valid order.
    pub nodes: Vec<Node>,
    /// Its results.
    pub outputs: Vec<ValueId>,
}

impl Model {
    /// Reads the model at `path`, and none of its weights.
    pub fn open(path: impl AsRef<Path>, dims: &Dims) -> Result<Self, OnnxError> {
        ModelFile::open(path)?.model(dims)
    }

    /// The other files that hold its weights.
    pub fn weight_files(&self) -> BTreeSet<PathBuf> {
        self.values.iter().filter_map(|value| value.constant.as_ref()?.weight_file()).collect()
    }
}

impl Value {
    /// Takes the type and the elements of `other`, and keeps its name.
    pub fn take_on(&mut self, other: &Self) {
        self.ty.shape.clone_from(&other.ty.shape);
        (self.ty.element, self.constant) = (other.ty.element, other.constant.clone());
    }
}

impl Node {
    /// The input at `position`, unless it is omitted.
    pub fn input(&self, position: usize) -> Option<ValueId> {
        *self.inputs.get(position)?
    }

    /// The output at `position`, unless it is omitted.
    pub fn output(&self, position: usize) -> Option<ValueId> {
        *self.outputs.get(position)?
    }

    /// The operator's type if it is a standard one, and otherwise `""`.
    pub fn standard_type(&self) -> &str {
        if self.domain.is_empty() { &self.op_type } else { "" }
    }

    /// The operator's type, after its domain if it has one.
    pub fn kind(&self) -> String {
        match self.domain.as_str() {
            "" => self.op_type.clone(),
            domain => format!("{domain}.{}", self.op_type),
        }
    }

    /// Whether it draws random numbers.
    pub fn is_random(&self) -> bool {
        match self.standard_type() {
            "Dropout" => self.opset < 7 || self.input(2).is_some(),
            name => name.starts_with("Random") || matches!(name, "Bernoulli" | "Multinomial"),
        }
    }

    pub(crate) fn has_subgraph(&self) -> bool {
        self.attributes.iter().any(|it| matches!(it.value, AttributeValue::Encoded(_)))
    }

    /// Every value that it reads, captured ones included.
    pub fn reads(&self) -> impl Iterator<Item = ValueId> {
        self.inputs.iter().flatten().copied().chain(self.captured.iter().map(|&(_, id)| id))
    }
}

impl fmt::Display for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "node {:?} ({})", self.name, self.kind())
    }
}
