//! What one rank's plan achieves, or what it missed. The fields are those of `plan --json`.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::check::Traffic;
use crate::deploy::{OverBudget, Overflow};
use crate::graph::Graph;
use crate::schedule::checkpoints::Checkpoints;
use crate::schedule::{Shortfall, Stop};
use crate::size::{show, show_at_least};

/// The figures of a plan that meets its goal.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Fit {
    /// The peak of the graph's plain order.
    pub plain_peak_bytes: u64,
    /// The plan's peak.
    pub peak_bytes: u64,
    /// The budget, if the goal has one.
    pub budget_bytes: Option<u64>,
    /// The largest single operator.
    pub floor_bytes: u64,
    /// The bytes used, over all pools. A plan that offloads has no offsets, and so no arena.
    pub arena_bytes: Option<u64>,
    /// The bytes used of each pool.
    pub pool_bytes: BTreeMap<String, u64>,
    /// How many steps are repeats.
    pub repeats: usize,
    /// What repeats and transfers add to the cost of the graph: 0.1 is 10%.
    pub added_cost: f64,
    /// The same for floating-point operations.
    pub added_flops: f64,
    /// What crosses the link, if anything does.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub traffic: Option<Traffic>,
    /// How near the best it is known to be.
    #[serde(flatten)]
    pub quality: Quality,
}

/// The lower bound that goes with a plan.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(untagged)]
pub enum Quality {
    /// Where the budget bounds the peak.
    Peak {
        /// No schedule within the budget, or else within this peak, adds less cost.
        added_cost_bound: f64,
        /// Why the search stopped.
        stop: Stop,
        /// What the checkpoint solver kept, if it made the plan.
        checkpoints: Option<Kept>,
    },
    /// Where it bounds the arena.
    Arena {
        /// No schedule without repeats has a smaller arena.
        order_bound_bytes: u64,
        /// Whether the plan reaches that bound.
        optimal: bool,
    },
}

/// The choice of the [checkpoint solver](crate::schedule::checkpoints), by name.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Kept {
    /// The checkpoints and the largest segment together.
    pub objective_bytes: u64,
    /// No choice has a lower objective.
    pub objective_bound_bytes: u64,
    /// The largest segment.
    pub segment_bytes: u64,
    /// The checkpoints.
    pub tensors: Vec<Checkpoint>,
}

/// A tensor that is kept for the backward.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Checkpoint {
    /// The tensor's name.
    pub name: String,
    /// Its size.
    pub bytes: u64,
    /// The operator that writes it. Empty for an input.
    pub op: String,
    /// That operator's module.
    pub module: String,
}

impl Kept {
    pub(super) fn new(graph: &Graph, chosen: &Checkpoints) -> Self {
        let tensors = chosen.tensors.iter().map(|&id| {
            let (name, tensor) = (graph.tensor_spec(id).name.clone(), &graph.tensors()[id]);
            let writer = tensor.writer.map(|op| graph.op_spec(op));
            let (op, module) = writer.map(|op| (op.name.clone(), op.module.clone())).unzip();
            let (op, module) = (op.unwrap_or_default(), module.unwrap_or_default());
            Checkpoint { name, bytes: tensor.bytes, op, module }
        });
        Self {
            objective_bytes: chosen.objective_bytes,
            objective_bound_bytes: chosen.objective_bound_bytes,
            segment_bytes: chosen.segment_bytes,
            tensors: tensors.collect(),
        }
    }
}

/// A budget, or a pool's capacity, that was not met.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, thiserror::Error)]
#[error("{message}")]
pub struct Miss {
    /// Whether it is proved that nothing fits.
    pub proved: bool,
    /// What was asked for.
    pub budget_bytes: u64,
    /// The least that worked.
    pub least_bytes: u64,
    /// No plan needs less.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bound_bytes: Option<u64>,
    /// The operator that sets the least budget.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub op: Option<String>,
    /// That operator's module, where the budget bounds the peak.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub module: Option<String>,
    /// The pool that overflows.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pool: Option<String>,
    #[serde(skip)]
    message: String,
}

impl Miss {
    pub(super) fn of_peak(graph: &Graph, short: &Shortfall, message: String) -> Self {
        Self {
            proved: short.bound_bytes > short.budget_bytes,
            budget_bytes: short.budget_bytes,
            least_bytes: short.least_bytes,
            bound_bytes: Some(short.bound_bytes),
            op: Some(short.op_name.clone()),
            module: Some(graph.op_spec(short.op).module.clone()),
            pool: None,
            message,
        }
    }

    pub(super) fn of_arena(over: &OverBudget, message: String) -> Self {
        Self {
            proved: over.is_proved(),
            budget_bytes: over.budget_bytes,
            least_bytes: over.least.arena_bytes,
            bound_bytes: Some(over.bound_bytes),
            op: over.least.proof.peak_step.map(|step| over.least.plan.schedule[step].clone()),
            message,
            ..Self::default()
        }
    }

    pub(super) fn of_pool(overflow: Overflow, message: String) -> Self {
        let Overflow { pool, capacity, least_bytes } = overflow;
        Self { budget_bytes: capacity, least_bytes, pool: Some(pool), message, ..Self::default() }
    }

    pub(super) fn excess_bytes(&self) -> u64 {
        self.least_bytes.saturating_sub(self.budget_bytes).max(1)
    }

    /// What was proved under one order of collectives says nothing about the others: only
    /// `bound_bytes` holds for all.
    pub(super) fn restate_for_all_orders(&mut self, bound_bytes: u64) {
        if self.pool.is_some() {
            return;
        }
        (self.proved, self.bound_bytes) = (bound_bytes > self.budget_bytes, Some(bound_bytes));
        self.message = format!(
            "{} in {}: every schedule holds at least {}; under the best order of collectives found, the least budget that works is {} ({} bytes)",
            if self.proved { "cannot fit" } else { "no fit found" },
            show(self.budget_bytes),
            show(bound_bytes),
            show_at_least(self.least_bytes),
            self.least_bytes,
        );
    }
}
