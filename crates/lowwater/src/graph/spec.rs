//! A graph as front ends build it and files store it: by name, and not yet validated.

use std::collections::{HashMap, HashSet};

use serde::{Deserialize, Serialize};

/// The tensors and operators of one rank.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct GraphSpec {
    /// Every tensor that an operator names.
    pub tensors: Vec<TensorSpec>,
    /// The operators, best given in the order they would run unplanned.
    pub ops: Vec<OpSpec>,
    /// Tensors whose last copy stays live to the end.
    pub outputs: Vec<String>,
    /// The memories, fastest first. A tensor that names none may go in any of these.
    #[serde(default, skip_serializing_if = "is_default")]
    pub pools: Vec<PoolSpec>,
    /// Where tensors may be offloaded to. Without it, none is.
    #[serde(default, skip_serializing_if = "is_default")]
    pub far: Option<FarSpec>,
}

impl GraphSpec {
    /// Makes every input an output too, so that the caller finds it intact after the run.
    /// A variable is no input: its last version is an output already.
    pub fn keep_inputs(&mut self) {
        let mut written: HashSet<_> = self.ops.iter().flat_map(|op| &op.writes).collect();
        let mut previous: HashMap<_, _> =
            self.tensors.iter().filter_map(|t| Some((&t.name, t.overwrites.as_ref()?))).collect();
        for output in &self.outputs {
            let mut version = previous.remove(output);
            while let Some(name) = version {
                written.insert(name);
                version = previous.remove(name);
            }
        }
        let owners = self.tensors.iter().filter(|t| !t.resident && t.view.is_none());
        let inputs = owners.map(|t| &t.name).filter(|t| !written.contains(t));
        self.outputs.extend(Vec::from_iter(inputs.cloned()));
    }
}

/// One memory, with addresses of its own.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PoolSpec {
    /// Unique among pools.
    pub name: String,
    /// The most bytes that it has.
    #[serde(default, skip_serializing_if = "is_default")]
    pub capacity: Option<u64>,
}

/// A place outside the budget, and the link to it. Costs are in the unit of the operators'.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct FarSpec {
    /// The most bytes that it has.
    #[serde(default, skip_serializing_if = "is_default")]
    pub capacity: Option<u64>,
    /// The link's time for 1 MiB. It carries one transfer at a time, while operators run.
    pub link_cost_per_mib: u64,
    /// The time that operators lose to each MiB that is moved, even where the link is hidden.
    #[serde(default, skip_serializing_if = "is_default")]
    pub drag_per_mib: u64,
    /// The time that they lose to starting a transfer.
    #[serde(default, skip_serializing_if = "is_default")]
    pub start_cost: u64,
}

impl FarSpec {
    /// The bytes that its rates are for.
    pub const MIB: u64 = 1 << 20;

    /// The link's time for a transfer of `bytes`.
    pub fn link_cost(&self, bytes: u64) -> u128 {
        (u128::from(bytes) * u128::from(self.link_cost_per_mib)).div_ceil(Self::MIB.into())
    }

    /// What operators lose to that transfer.
    pub fn overhead(&self, bytes: u64) -> u128 {
        let drag = (u128::from(bytes) * u128::from(self.drag_per_mib)).div_ceil(Self::MIB.into());
        u128::from(self.start_cost) + drag
    }
}

/// One value. A mutated buffer is one tensor for each version.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TensorSpec {
    /// Unique among tensors.
    pub name: String,
    /// Size of the storage.
    pub bytes: u64,
    /// Held outside the budget, as weights are. Nothing may write it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub resident: bool,
    /// It is never offloaded.
    #[serde(default, skip_serializing_if = "is_default")]
    pub stays_near: bool,
    /// Makes this a window on another tensor: it owns no bytes, and nothing writes it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub view: Option<ViewSpec>,
    /// Inputs of the writer. This tensor takes the storage of the first whose copy dies there.
    #[serde(default, skip_serializing_if = "is_default")]
    pub reuses: Vec<String>,
    /// Inputs of the writer that may already lie inside this tensor, if they die there.
    #[serde(default, skip_serializing_if = "is_default")]
    pub contains: Vec<PartSpec>,
    /// An input of the writer that this tensor may stay inside, if that input dies there.
    #[serde(default, skip_serializing_if = "is_default")]
    pub inside: Option<PartSpec>,
    /// Inputs of the writer that this tensor may run into from below, if they die there.
    #[serde(default, skip_serializing_if = "is_default")]
    pub overlaps: Vec<OverlapSpec>,
    /// The version that this one replaces in the same storage, and that nothing may read later.
    #[serde(default, skip_serializing_if = "is_default")]
    pub overwrites: Option<String>,
    /// A power of two that the tensor's address must be a multiple of.
    #[serde(default, skip_serializing_if = "is_default")]
    pub alignment: Option<u64>,
    /// The memory that holds the tensor.
    #[serde(default, skip_serializing_if = "is_default")]
    pub pool: Option<String>,
    /// Its dimensions, if its rank is known. Only the batch rules of back ends read them.
    #[serde(default, skip_serializing_if = "is_default")]
    pub shape: Option<Vec<super::Dim>>,
}

/// Where a view lies in its parent.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ViewSpec {
    /// The tensor that is looked at, which may itself be a view.
    pub parent: String,
    /// Bytes from the parent's start.
    #[serde(default)]
    pub offset: u64,
}

/// A sub-tensor: an input of a concatenation, or an output of a split.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PartSpec {
    /// The writer's input, which is the part or the whole.
    pub input: String,
    /// Bytes from the whole's start to the part's.
    #[serde(default)]
    pub offset: u64,
}

/// How far an output must start before an input so that its writes trail the reads.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct OverlapSpec {
    /// The writer's input.
    pub input: String,
    /// The least bytes from the output's start to the input's.
    #[serde(default)]
    pub lead: u64,
}

/// One operator.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct OpSpec {
    /// Unique among operators.
    pub name: String,
    /// What it computes, for people. No pass reads it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub kind: String,
    /// The part of the model that it comes from, for people.
    #[serde(default, skip_serializing_if = "is_default")]
    pub module: String,
    /// Its inputs.
    pub reads: Vec<String>,
    /// Its outputs.
    pub writes: Vec<String>,
    /// Time of one run, in any unit that the graph shares. Defaults to `flops`, and at least 1.
    #[serde(default, skip_serializing_if = "is_default")]
    pub cost: Option<u64>,
    /// Floating-point operations of one run.
    #[serde(default, skip_serializing_if = "is_default")]
    pub flops: u64,
    /// Bytes held only while it runs.
    #[serde(default, skip_serializing_if = "is_default")]
    pub workspace: u64,
    /// Whether it may run more than once.
    #[serde(default, skip_serializing_if = "is_default")]
    pub repeatable: bool,
    /// First runs go in order of phase. A training step's forward is 0 and its backward 1.
    #[serde(default, skip_serializing_if = "is_default")]
    pub phase: u32,
    /// The device that it is pinned to.
    #[serde(default, skip_serializing_if = "is_default")]
    pub device: super::Device,
    /// The largest batch that it will see.
    #[serde(default, skip_serializing_if = "is_default")]
    pub max_batch: Option<u64>,
    /// Whether its inputs broadcast against each other, so that all have a say in its batch.
    #[serde(default, skip_serializing_if = "is_default")]
    pub broadcasts: bool,
    /// Whether it computes nothing, and so adds nothing to the size of a segment.
    #[serde(default, skip_serializing_if = "is_default")]
    pub trivial: bool,
    /// Operators whose first run precedes this one's.
    #[serde(default, skip_serializing_if = "is_default")]
    pub after: Vec<String>,
    /// Set if the operator communicates with other ranks.
    #[serde(default, skip_serializing_if = "is_default")]
    pub collective: Option<Collective>,
}

/// A call that every rank of a group makes together.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Collective {
    /// The same on every rank that takes part.
    pub key: u64,
    /// The ranks that take part. By default, all of the job's.
    #[serde(default, skip_serializing_if = "is_default")]
    pub group: Option<Vec<u32>>,
    /// What it does, such as a sum. The ranks that state this, the size or the type must agree.
    #[serde(default, skip_serializing_if = "is_default")]
    pub op: Option<String>,
    /// Its size.
    #[serde(default, skip_serializing_if = "is_default")]
    pub elements: Option<u64>,
    /// The type of its elements.
    #[serde(default, skip_serializing_if = "is_default")]
    pub dtype: Option<String>,
    /// Makes it asynchronous: this operator waits for it, and its buffers are held until then.
    #[serde(default, skip_serializing_if = "is_default")]
    pub wait: Option<String>,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
