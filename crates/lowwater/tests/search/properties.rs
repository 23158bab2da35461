//! What holds for every graph.

use std::num::NonZeroUsize;

use fastrand::Rng;
use lowwater::check::check;
use lowwater::graph::Graph;
use lowwater::{Goal, Limits, Options, Outcome, PlanError};

use crate::{added_cost, graphs, try_plan};

const EFFORT: f64 = 0.05;

fn random_graphs(count: u64) -> impl Iterator<Item = (u64, Graph)> {
    (0..count).map(|seed| (seed, graphs::random(&mut Rng::with_seed(seed), 5 + seed as usize % 50)))
}

fn assert_sound(graph: &Graph, outcome: &Outcome, seed: u64) {
    let proof = check(graph, &outcome.plan).unwrap();
    assert_eq!(proof.peak_bytes, outcome.plan.peak_bytes, "seed {seed}");
    assert!(outcome.floor_bytes <= proof.peak_bytes, "seed {seed}");
    assert!(proof.peak_bytes <= outcome.plain_peak_bytes, "seed {seed}");
    assert!(outcome.added_cost_bound <= proof.added_cost + 1e-12, "seed {seed}");

    // A front end cuts the schedule at the phases, so each repeat must serve its own phase.
    let ops = graph.ops();
    let is_first = |step: usize| !outcome.schedule[..step].contains(&outcome.schedule[step]);
    let phase_at = |step: usize| {
        let next_first = (step..outcome.schedule.len()).find(|&later| is_first(later));
        let last = ops.iter().map(|op| op.phase).max().unwrap();
        next_first.map_or(last, |later| ops[outcome.schedule[later]].phase)
    };
    for (step, &op) in outcome.schedule.iter().enumerate().filter(|&(step, _)| !is_first(step)) {
        let reads_it = |&later: &usize| {
            ops[outcome.schedule[later]].reads.iter().any(|read| ops[op].writes.contains(read))
        };
        let reader = (step + 1..outcome.schedule.len()).find(reads_it);
        assert_eq!(phase_at(step), phase_at(reader.unwrap_or(usize::MAX)), "seed {seed}");
    }
}

#[test]
fn the_least_budget_works_and_is_what_a_refusal_names() {
    let mut recomputing = 0;
    for (seed, graph) in random_graphs(100) {
        let lowest = try_plan(&graph, Goal::LeastPeak, EFFORT).unwrap();
        assert_sound(&graph, &lowest, seed);
        let least = lowest.plan.peak_bytes;
        recomputing += usize::from(lowest.added_cost > 0.0);
        for budget in [0, least - 1, least, least.midpoint(lowest.plain_peak_bytes)] {
            match try_plan(&graph, Goal::Budget(budget), EFFORT) {
                Ok(outcome) => {
                    assert_sound(&graph, &outcome, seed);
                    assert!(outcome.plan.peak_bytes <= budget, "seed {seed}");
                }
                Err(PlanError::CannotFit(short) | PlanError::NoFitFound(short)) => {
                    assert!(budget < least && short.bound_bytes <= least, "seed {seed}");
                    assert_eq!(short.least_bytes, least, "seed {seed}");
                }
                Err(error) => panic!("seed {seed}: {error}"),
            }
        }
    }
    assert!(recomputing > 50, "only {recomputing} graphs gained from recomputing");
}

#[test]
fn the_default_goal_adds_no_more_than_the_forward() {
    for (seed, graph) in random_graphs(100) {
        let outcome = try_plan(&graph, Goal::WithinForward, EFFORT).unwrap();
        assert_sound(&graph, &outcome, seed);
        let ops = graph.ops();
        let last = ops.iter().map(|op| op.phase).max().unwrap();
        let forward =
            || ops.iter().filter(|op| if last > 0 { op.phase < last } else { op.repeatable });
        let flops: u64 = outcome.schedule.iter().map(|&op| ops[op].flops).sum();
        assert!(added_cost(&graph, &outcome) <= forward().map(|op| op.cost).sum(), "seed {seed}");
        assert!(flops <= ops.iter().chain(forward()).map(|op| op.flops).sum(), "seed {seed}");
    }
}

#[test]
fn the_number_of_threads_does_not_change_the_plan() {
    let graph = graphs::random(&mut Rng::with_seed(7), 150);
    let lowest = try_plan(&graph, Goal::LeastPeak, EFFORT).unwrap();
    let between = Goal::Budget(lowest.plan.peak_bytes.midpoint(lowest.plain_peak_bytes));
    for goal in [between, Goal::LeastPeak, Goal::WithinForward] {
        let with = |threads| {
            let threads = NonZeroUsize::new(threads);
            let options = Options::new(goal).with_limits(Limits {
                threads,
                effort: EFFORT,
                ..Limits::default()
            });
            lowwater::plan(&graph, &options).unwrap().schedule
        };
        let alone = with(1);
        assert!(alone.len() > graph.ops().len());
        assert_eq!(alone, with(2));
        assert_eq!(alone, with(9));
    }
}
