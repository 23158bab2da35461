//! The trade-off curve, judged by planning afresh at each of its budgets.

use std::num::NonZeroUsize;
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;

use fastrand::Rng;
use lowwater::check::replay;
use lowwater::deploy::deploy;
use lowwater::graph::Graph;
use lowwater::{Bounded, Goal, Limits, Options, PlanError, Point, SweepError, sweep};

use crate::{graphs, try_plan};

const EFFORT: f64 = 0.05;

fn options() -> Options<'static> {
    Options::default().with_limits(Limits::default().scaled(EFFORT))
}

fn curve(graph: &Graph, bounded: Bounded) -> Vec<Point> {
    let points = sweep(&[(graph, bounded)], 0..=u64::MAX, &options()).unwrap();
    for [lower, higher] in points.array_windows() {
        assert!(lower.budget_bytes < higher.budget_bytes && lower.added_cost >= higher.added_cost);
    }
    let (plain, last) = (replay(graph, graph.plain_order()).unwrap(), points.last().unwrap());
    assert!(last.budget_bytes >= plain.peak_bytes && last.added_cost == 0.0);
    assert!(points.iter().all(|point| point.used_bytes <= point.budget_bytes));
    points
}

fn random_graphs(count: u64) -> impl Iterator<Item = (u64, Graph)> {
    (0..count).map(|seed| (seed, graphs::random(&mut Rng::with_seed(seed), 5 + seed as usize)))
}

#[test]
fn every_budget_fits_from_the_least_peak_up() {
    let (mut shown, mut fresh) = (0.0, 0.0);
    for (seed, graph) in random_graphs(30) {
        let points = curve(&graph, Bounded::Peak);
        let least = try_plan(&graph, Goal::LeastPeak, EFFORT).unwrap().plan.peak_bytes;
        assert_eq!(points[0].budget_bytes, least, "seed {seed}");
        for point in points {
            shown += point.added_cost;
            fresh += try_plan(&graph, Goal::Budget(point.budget_bytes), EFFORT).unwrap().added_cost;
        }
    }
    assert!(shown > 1.0 && (fresh / shown - 1.0_f64).abs() < 0.05, "{shown} against {fresh}");
}

#[test]
fn an_arena_costs_exactly_what_is_shown() {
    let mut recomputing = 0;
    for (seed, graph) in random_graphs(20) {
        for point in curve(&graph, Bounded::Arena) {
            let options = Options { goal: Goal::Budget(point.budget_bytes), ..options() };
            let placed = deploy(&graph, &options).unwrap().placed;
            assert_eq!(placed.proof.added_cost, point.added_cost, "seed {seed}");
            recomputing += usize::from(point.added_cost > 0.0);
        }
    }
    assert!(recomputing > 5, "{recomputing}");
}

#[test]
fn a_range_holds_the_budgets_and_threads_change_nothing() {
    let graph = graphs::chain(16);
    let with_threads = |threads| {
        let options = options()
            .with_limits(Limits { threads: NonZeroUsize::new(threads), ..options().limits });
        sweep(&[(&graph, Bounded::Peak)], 650..=1250, &options).unwrap()
    };
    let points = with_threads(1);
    assert!(points.len() > 3 && points[0].budget_bytes == 650);
    assert!(points.iter().all(|point| point.budget_bytes <= 1250));
    assert_eq!(points, with_threads(2));
}

#[test]
fn it_reports_progress_and_can_be_cancelled() {
    let graph = graphs::chain(8);
    let shares = Mutex::new(Vec::new());
    let record = |share| shares.lock().unwrap().push(share);
    let watched = options().with_limits(Limits { progress: Some(&record), ..options().limits });
    sweep(&[(&graph, Bounded::Peak)], 0..=u64::MAX, &watched).unwrap();
    let shares = shares.into_inner().unwrap();
    assert_eq!(shares.iter().position(|&share| share >= 1.0), Some(shares.len() - 1));

    let cancel = AtomicBool::new(true);
    let cancelled = options().with_limits(Limits { cancel: Some(&cancel), ..options().limits });
    let result = sweep(&[(&graph, Bounded::Peak)], 0..=u64::MAX, &cancelled);
    assert!(matches!(result, Err(SweepError::Plan(PlanError::Cancelled))));
}
