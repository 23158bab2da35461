//! The goals and options, on graphs whose answers are known.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use lowwater::graph::{Graph, GraphSpec, MAX_TOTAL, OpId, OpSpec};
use lowwater::{Goal, Limits, Options, PlanError, Stop, Strategy, plan};

use crate::graphs::{Builder, backward, chain, forward};
use crate::{added_cost, try_plan};

#[test]
fn a_graph_that_fits_keeps_its_order() {
    for graph in [chain(30), Graph::new(GraphSpec::default()).unwrap()] {
        for goal in [Goal::Percent(100.0), Goal::Percent(1e300), Goal::Budget(u64::MAX)] {
            let outcome = try_plan(&graph, goal, 1.0).unwrap();
            assert_eq!((&outcome.schedule[..], outcome.stop), (graph.plain_order(), Stop::Optimal));
        }
    }
}

#[test]
fn an_empty_graph_has_a_least_peak() {
    let graph = Graph::new(GraphSpec::default()).unwrap();
    for goal in [Goal::LeastPeak, Goal::WithinForward, Goal::Budget(0)] {
        assert_eq!(try_plan(&graph, goal, 1.0).unwrap().plan.peak_bytes, 0);
    }
}

#[test]
fn a_better_order_is_found_where_nothing_can_repeat() {
    // Branches that each swell and then shrink, given with all the swelling first.
    let mut graph = Builder::default();
    let once = || OpSpec { repeatable: false, ..forward(1) };
    let wide: Vec<_> = (0..20).map(|_| graph.op(once(), &[], 100)).collect();
    let wider: Vec<_> = wide.iter().map(|x| graph.op(once(), &[x], 200)).collect();
    let narrow: Vec<_> = wider.iter().map(|x| graph.op(once(), &[x], 1)).collect();
    graph.op(once(), &narrow.iter().collect::<Vec<_>>(), 1);
    let outcome = try_plan(&graph.build(), Goal::WithinForward, 0.1).unwrap();
    assert_eq!((outcome.plain_peak_bytes, outcome.plan.peak_bytes), (4100, 319));
}

#[test]
fn one_more_forward_takes_a_chain_to_the_root_of_its_length() {
    // Segments of 1, 2, 3, ... layers: 20 of them cover 210.
    let outcome = try_plan(&chain(210), Goal::WithinForward, 0.1).unwrap();
    assert!(outcome.plan.peak_bytes <= 2200, "{}", outcome.plan.peak_bytes);
}

#[test]
fn the_least_peak_of_a_deep_chain_is_near_the_floor() {
    let graph = chain(300);
    let outcome = try_plan(&graph, Goal::LeastPeak, 0.1).unwrap();
    assert!(outcome.plan.peak_bytes <= 700, "{}", outcome.plan.peak_bytes);
}

#[test]
fn the_least_peak_does_not_pay_dearly_for_a_few_bytes() {
    // Sparing the ten bytes of each layer would take a quadratic number of repeats.
    let mut graph = Builder::default();
    let mut outputs = vec![graph.op(forward(10), &[], 10)];
    for layer in 1..100 {
        outputs.push(graph.op(forward(10), &[&outputs[layer - 1]], 10));
    }
    let mut gradient = graph.op(backward(20), &[&outputs[99]], 1 << 20);
    for output in outputs.iter().rev() {
        gradient = graph.op(backward(20), &[&gradient, output], 1 << 20);
    }
    let graph = graph.build();
    let outcome = try_plan(&graph, Goal::LeastPeak, 0.1).unwrap();
    assert!(added_cost(&graph, &outcome) <= 1000);
}

#[test]
fn a_refusal_names_the_operator_that_proves_it() {
    // No operator holds more than 600 bytes, but the first output must outlast the second.
    let mut graph = Builder::default();
    let kept = graph.op(OpSpec { repeatable: false, ..forward(1) }, &[], 500);
    let small = graph.op(forward(1), &[&kept], 1);
    let large = graph.op(OpSpec { workspace: 400, ..forward(1) }, &[&small], 99);
    graph.op(backward(1), &[&kept, &large], 1);
    let Err(PlanError::CannotFit(short)) = try_plan(&graph.build(), Goal::Budget(999), 1.0) else {
        panic!("it should be proved that nothing fits");
    };
    assert_eq!((short.op_name.as_str(), short.bound_bytes, short.least_bytes), ("op2", 1000, 1000));
    assert_eq!(short.least.floor_bytes, 600);
}

#[test]
fn a_known_schedule_is_reused_only_if_it_is_valid_and_fits() {
    let graph = chain(20);
    let known = try_plan(&graph, Goal::Budget(600), 0.1).unwrap().schedule;
    let with = |known: &[OpId], budget, reuse| {
        let options = Options { known: Some(known), reuse, ..Options::new(Goal::Budget(budget)) };
        plan(&graph, &options.with_limits(Limits::default().scaled(0.1))).unwrap()
    };
    let reused = with(&known, 1500, true);
    assert_eq!((&reused.schedule, reused.stop), (&known, Stop::Reused));
    assert!(with(&known, 1500, false).added_cost < reused.added_cost);
    assert!(with(&known, 500, true).plan.peak_bytes <= 500);
    for invalid in [&known[1..], &[OpId::new(999)]] {
        assert_ne!(with(invalid, 1500, true).stop, Stop::Reused);
    }
}

#[test]
fn the_checkpoint_strategy_lists_its_choice_or_says_what_it_needs() {
    let graph = chain(36);
    let with =
        |goal| plan(&graph, &Options { strategy: Strategy::Checkpoints, ..Options::new(goal) });
    let outcome = with(Goal::default()).unwrap();
    let peak = outcome.plan.peak_bytes;
    assert_eq!(outcome.checkpoints.unwrap().schedule, outcome.schedule);
    assert!(with(Goal::Budget(peak)).is_ok());
    let refusal = with(Goal::Budget(peak - 1));
    assert!(matches!(refusal, Err(PlanError::NoFitFound(short)) if short.least_bytes == peak));
}

#[test]
fn options_that_are_not_amounts_are_refused() {
    for value in [f64::NAN, f64::INFINITY, -1.0] {
        for (goal, effort) in [(Goal::Percent(value), 1.0), (Goal::LeastPeak, value)] {
            assert!(matches!(try_plan(&chain(3), goal, effort), Err(PlanError::BadOption { .. })));
        }
    }
}

#[test]
fn an_endless_search_ends_when_cancelled_or_out_of_time() {
    let graph = chain(200);
    let endless = Limits::default().scaled(1e30);
    let timed = endless.with_time_limit(Duration::from_millis(500));
    let outcome = plan(&graph, &Options::default().with_limits(timed)).unwrap();
    assert_eq!(outcome.stop, Stop::TimeLimit);

    let cancel = AtomicBool::new(false);
    let press = |_| cancel.store(true, Relaxed);
    let limits = Limits { cancel: Some(&cancel), progress: Some(&press), ..endless };
    let cancelled = Options::new(Goal::Budget(900)).with_limits(limits);
    assert!(matches!(plan(&graph, &cancelled), Err(PlanError::Cancelled)));
}

#[test]
fn progress_rises_to_one() {
    let shares = Mutex::new(Vec::new());
    let record = |share| shares.lock().unwrap().push(share);
    let limits =
        Limits { progress: Some(&record), threads: 1.try_into().ok(), ..Limits::default() };
    plan(&chain(60), &Options::default().with_limits(limits.scaled(0.3))).unwrap();
    let shares = shares.into_inner().unwrap();
    assert!(shares.is_sorted() && shares.last() == Some(&1.0));
    assert!(shares.iter().any(|share| (0.3..0.7).contains(share)));
}

#[test]
fn sizes_and_costs_at_the_limit_do_not_overflow() {
    let mut graph = Builder::default();
    let share = MAX_TOTAL / 16;
    let mut outputs = vec![graph.op(forward(share), &[], share)];
    for layer in 1..8 {
        outputs.push(graph.op(forward(share), &[&outputs[layer - 1]], share));
    }
    let mut gradient = outputs[7].clone();
    for output in outputs.iter().rev() {
        gradient = graph.op(backward(share), &[&gradient, output], share);
    }
    let graph = graph.build();
    for goal in [Goal::LeastPeak, Goal::Budget(3 * share)] {
        assert_eq!(try_plan(&graph, goal, 1.0).unwrap().plan.peak_bytes, 3 * share);
    }
}

#[test]
fn a_long_chain_plans_without_a_deep_stack() {
    let outcome = try_plan(&chain(20_000), Goal::Percent(10.0), 0.01).unwrap();
    assert!(outcome.added_cost < 0.34, "{}", outcome.added_cost);
}
