//! A plan as plain data: it runs nothing and owns no graph.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::graph::{Graph, OpId, TensorId};

/// What each rank of a job runs.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Plan {
    /// One entry for each graph of the job, in the same order.
    pub ranks: Vec<RankPlan>,
}

/// The plan of one graph.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RankPlan {
    /// Operator names in the order they run. A name that comes again is a recomputation.
    pub schedule: Vec<String>,
    /// What is offloaded and reloaded, and when. A plan that has any has no placements.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub transfers: Vec<Transfer<String>>,
    /// Pairs of collectives, earlier then later, that the graph alone leaves unordered.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub edges: Vec<[String; 2]>,
    /// The same edges read backwards: for each collective, the keys that it must wait for.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub wait_for: BTreeMap<String, Vec<u64>>,
    /// No step holds more than this.
    pub peak_bytes: u64,
    /// The size of one block of memory that serves the whole run.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub arena_bytes: Option<u64>,
    /// The budget that the plan was made for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub budget_bytes: Option<u64>,
    /// Whether the budget bounds only the peak. Otherwise it bounds the arena too.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub budget_is_for_peak: bool,
    /// Where every copy and workspace lies. A plan for a framework that allocates has none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub placements: Option<Vec<Placement>>,
    /// What back ends run. The rest is then of the graph that
    /// [`separate`](crate::segment::separate) makes with these.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub segments: Vec<SegmentPlan>,
}

/// A copy over the link. Both of its buffers are held from its start until its wait.
///
/// Before each step, offloads start, offloads are waited for, reloads start, and reloads are waited
/// for, in that order. Those of one kind go in the order that the plan lists them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Transfer<T = TensorId> {
    /// What it copies.
    pub tensor: T,
    /// Which way.
    pub direction: Direction,
    /// The step that it starts before, counted from 0.
    pub start: usize,
    /// The step that it is waited for before.
    pub wait: usize,
}

/// The way that a transfer goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Direction {
    /// To the far place.
    Offload,
    /// Back from it, as a new copy.
    Reload,
}

impl<T> Transfer<T> {
    /// The same transfer, with its tensor given another way.
    pub fn of<U>(&self, tensor: U) -> Transfer<U> {
        Transfer { tensor, direction: self.direction, start: self.start, wait: self.wait }
    }
}

/// Operators that one back end runs as a whole.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SegmentPlan {
    /// The back end's name.
    pub backend: String,
    /// The memory that it works in.
    pub pool: String,
    /// Whether its tensors may lie inside one another, as the parts of a concatenation do.
    #[serde(default)]
    pub sub_tensors: bool,
    /// The operators' names.
    pub ops: Vec<String>,
}

/// The bytes of one copy of a tensor, or of one step's workspace.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Placement {
    /// The tensor. A workspace has none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tensor: Option<String>,
    /// The step that writes it, counted from 0. A graph input has none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub step: Option<usize>,
    /// The memory that holds it.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub pool: String,
    /// From the start of the pool.
    pub offset: u64,
    /// Its size, as the graph gives it.
    pub bytes: u64,
}

impl RankPlan {
    /// Names the operators of `schedule`. Nothing is verified until [`check`](crate::check::check).
    pub fn new(graph: &Graph, schedule: &[OpId], peak_bytes: u64) -> Self {
        let schedule = schedule.iter().map(|&op| graph.op_spec(op).name.clone()).collect();
        Self { schedule, peak_bytes, ..Self::default() }
    }

    /// The same plan, which makes `transfers`.
    pub fn with_transfers(self, graph: &Graph, transfers: &[Transfer]) -> Self {
        let named = transfers.iter().map(|it| it.of(graph.tensor_spec(it.tensor).name.clone()));
        Self { transfers: named.collect(), ..self }
    }
}
