//! A schedule, given the transfers that a budget asks of it.

use super::SMALL_OPS;
use super::gaps::{Gaps, PREFERENCES};
use crate::check::{Proof, replay_with};
use crate::graph::{Graph, OpId, TensorId};
use crate::plan::Transfer;
use crate::schedule::search::signed;

/// The transfers that bring a valid `schedule` within `budget`, or as near to that as they can.
pub fn transfers_for(graph: &Graph, schedule: &[OpId], budget: u64) -> Vec<Transfer> {
    Draft::new(graph, schedule.to_vec(), budget).map(|draft| draft.transfers).unwrap_or_default()
}

/// A schedule with its transfers, as the checker measured it.
#[derive(Clone)]
pub(super) struct Draft {
    pub schedule: Vec<OpId>,
    pub transfers: Vec<Transfer>,
    pub proof: Proof,
    /// The tensors that it offloads as they are first made.
    pub sent: Vec<TensorId>,
}

impl Draft {
    pub fn new(graph: &Graph, schedule: Vec<OpId>, budget: u64) -> Option<Self> {
        let (gaps, limit) = (Gaps::new(graph, &schedule), signed(budget));
        let tried = if graph.ops().len() <= SMALL_OPS { PREFERENCES.len() } else { 1 };
        let drafts = PREFERENCES[..tried].iter().map(|&preference| {
            let choice = gaps.choose(limit, preference);
            let firsts = choice.gaps.iter().filter(|gap| !gap.is_remade);
            let mut sent: Vec<_> = firsts.map(|gap| gap.tensor).collect();
            sent.sort_unstable();
            sent.dedup();
            let transfers = choice.transfers(limit);
            let proof = replay_with(graph, &schedule, &transfers);
            debug_assert!(proof.is_ok(), "{proof:?}");
            Some(Self { schedule: schedule.clone(), transfers, proof: proof.ok()?, sent })
        });
        drafts.flatten().reduce(|best, other| best.or_better([other], budget))
    }

    /// Whether more repeats might fit it in `budget`, or spare it some waiting.
    pub fn is_crowded(&self, budget: u64) -> bool {
        self.proof.peak_bytes > budget || self.proof.traffic.is_some_and(|it| it.waiting > 0.01)
    }

    /// The best of this and `others`.
    pub fn or_better(self, others: impl IntoIterator<Item = Self>, budget: u64) -> Self {
        let better = |a: Self, b: Self| if b.rank(budget) < a.rank(budget) { b } else { a };
        others.into_iter().fold(self, better)
    }

    /// Less is better.
    pub fn rank(&self, budget: u64) -> (u64, f64) {
        (self.proof.peak_bytes.max(budget), self.proof.added_cost)
    }
}
