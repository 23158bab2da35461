//! The exact optimum of a small graph, by a shortest path over all states of a run.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashSet};

use fastrand::Rng;
use lowwater::graph::{Graph, OpId, TensorId};
use lowwater::{Goal, PlanError, Stop};

use crate::{added_cost, graphs, try_plan};

pub fn set_of<'a>(tensors: impl IntoIterator<Item = &'a TensorId>) -> u64 {
    tensors.into_iter().fold(0, |set, tensor| set | 1 << tensor.index())
}

pub fn may_run(graph: &Graph, id: OpId, done: u64, live: u64) -> bool {
    let op = &graph.ops()[id];
    let is_done = |other: &OpId| done >> other.index() & 1 == 1;
    let earlier_phases_are_done =
        graph.ops().iter_enumerated().all(|(id, other)| other.phase >= op.phase || is_done(&id));
    set_of(&op.reads) & !live == 0
        && (op.repeatable || !is_done(&id))
        && !op.deadlines.iter().any(is_done)
        && op.after.iter().all(is_done)
        && earlier_phases_are_done
}

/// A state is the operators that have run and the tensors that are held. A step may let go of any
/// of its inputs and outputs, and a run that lets go of what it needs is a dead end.
fn least_added_cost(graph: &Graph, budget: u64) -> Option<u64> {
    let tensors = graph.tensors();
    let those = |test: &dyn Fn(&lowwater::graph::Tensor) -> bool| {
        set_of(&tensors.indices().filter(|&t| test(&tensors[t])).collect::<Vec<_>>())
    };
    let bytes = |set: u64| -> u64 {
        tensors.indices().filter(|t| set >> t.index() & 1 == 1).map(|t| tensors[t].bytes).sum()
    };
    let (outputs, weightless) = (those(&|t| t.is_output), those(&|t| t.bytes == 0));
    let inputs = those(&|t| t.writer.is_none() && (t.is_output || !t.readers.is_empty()));
    let mut queue = BinaryHeap::from([(Reverse(0), 0u64, inputs)]);
    let mut seen = HashSet::new();
    while let Some((Reverse(cost), done, live)) = queue.pop() {
        if done.count_ones() as usize == graph.ops().len() && outputs & !live == 0 {
            return Some(cost);
        }
        if !seen.insert((done, live)) {
            continue;
        }
        for (id, op) in graph.ops().iter_enumerated().filter(|op| may_run(graph, op.0, done, live))
        {
            let (reads, writes) = (set_of(&op.reads), set_of(&op.writes));
            let added = if done >> id.index() & 1 == 1 { op.cost } else { 0 };
            let choices = (reads | writes) & !weightless;
            let subsets = |set: &u64| set.checked_sub(1).map(|less| less & choices);
            for freed in std::iter::successors(Some(choices), subsets) {
                let fresh = op.writes.iter().filter(|&&t| set_of(&tensors[t].reuses) & freed == 0);
                if bytes(live & !writes | set_of(fresh)) + op.workspace <= budget {
                    let state = (done | 1 << id.index(), (live | writes) & !freed);
                    queue.push((Reverse(cost + added), state.0, state.1));
                }
            }
        }
    }
    None
}

#[test]
fn the_oracle_knows_a_chain() {
    // Five layers at three tensors: each backward step but the first two starts over.
    let graph = graphs::chain(5);
    assert_eq!(least_added_cost(&graph, 600), Some(0));
    assert_eq!(least_added_cost(&graph, 300), Some(10 * (3 + 2 + 1)));
    assert_eq!(least_added_cost(&graph, 299), None);
}

#[test]
fn small_graphs_get_the_optimum_and_sound_bounds() {
    let (mut recomputing, mut missed, mut bounded, mut refuted) = (0, 0, 0, 0);
    for seed in 0..300 {
        let graph = graphs::random(&mut Rng::with_seed(seed), 6 + seed as usize % 5);
        let total: u64 = graph.ops().iter().map(|op| op.cost).sum();
        let lowest = try_plan(&graph, Goal::LeastPeak, 1.0).unwrap();
        let (least, plain) = (lowest.plan.peak_bytes, lowest.plain_peak_bytes);
        for budget in [least.saturating_sub(1), least, least.midpoint(plain)] {
            let optimum = least_added_cost(&graph, budget);
            recomputing += usize::from(optimum > Some(0));
            match try_plan(&graph, Goal::Budget(budget), 1.0) {
                Ok(outcome) => {
                    let (cost, optimum) = (added_cost(&graph, &outcome), optimum.unwrap());
                    let bound = (outcome.added_cost_bound * total as f64).round() as u64;
                    assert!(bound <= optimum && optimum <= cost, "seed {seed}, budget {budget}");
                    assert!(outcome.stop != Stop::Optimal || cost == optimum, "seed {seed}");
                    missed += usize::from(cost > optimum);
                    bounded += usize::from(optimum > 0 && 2 * bound >= optimum);
                }
                Err(PlanError::CannotFit(_)) => {
                    assert_eq!(optimum, None, "seed {seed}, budget {budget}");
                    refuted += 1;
                }
                Err(PlanError::NoFitFound(_)) => missed += usize::from(optimum.is_some()),
                Err(error) => panic!("seed {seed}: {error}"),
            }
        }
    }
    println!(
        "of 900: {recomputing} recompute, {missed} missed, {bounded} bounded, {refuted} refuted"
    );
    assert!(recomputing >= 100 && refuted >= 100, "the cases are too easy");
    assert!(missed <= 9, "{missed} of 900 plans are not optimal");
    assert!(2 * bounded >= recomputing, "only {bounded} bounds reach half of the optimum");
}
