//! Plans that offload, judged by an exact oracle and by a machine that really runs them.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashSet};

use fastrand::Rng;
use lowwater::check::{check, replay_with};
use lowwater::graph::{FarSpec, Graph, GraphSpec, OpId, TensorId};
use lowwater::plan::{Direction, Plan, Transfer};
use lowwater::{Bounded, Goal, Options, Outcome, PlanError, Stop, format};

use crate::oracle::{may_run, set_of};
use crate::{graphs, try_plan};

/// A link that takes `cost` for 100 bytes.
fn link(cost: u64) -> FarSpec {
    FarSpec { link_cost_per_mib: cost * FarSpec::MIB / 100, ..FarSpec::default() }
}

fn with_far(graph: &Graph, far: FarSpec) -> Graph {
    Graph::new(GraphSpec { far: Some(far), ..graph.spec().clone() }).unwrap()
}

fn random(rng: &mut Rng, ops: usize) -> Graph {
    let mut spec = graphs::random(rng, ops).spec().clone();
    spec.tensors.iter_mut().for_each(|tensor| tensor.stays_near = rng.u8(..8) == 0);
    spec.far = Some(FarSpec {
        capacity: (rng.u8(..4) == 0).then(|| rng.u64(..150)),
        drag_per_mib: link(rng.u64(..3)).link_cost_per_mib,
        start_cost: rng.u64(..2),
        ..link(rng.u64(1..30))
    });
    Graph::new(spec).unwrap()
}

fn total_cost(graph: &Graph) -> f64 {
    graph.ops().iter().map(|op| op.cost as f64).sum()
}

fn added_time(graph: &Graph, outcome: &Outcome) -> u64 {
    (outcome.added_cost * total_cost(graph)).round() as u64
}

/// Sets are of operators and of tensors.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct State {
    done: u64,
    near: u64,
    far: u64,
    /// Whether the latest step left every output near.
    is_whole: bool,
    /// What is on the link, in order: its tensor, whether it is arriving, and the time to its end.
    link: Vec<(u64, bool, u64)>,
}

impl State {
    fn after(mut self, time: u64) -> Self {
        self.link.retain(|transfer| transfer.2 > time);
        self.link.iter_mut().for_each(|transfer| transfer.2 -= time);
        self
    }
}

/// The least added time up to `most`, by a shortest path over all states of a run.
fn least_added_time(graph: &Graph, budget: u64, most: u64) -> Option<u64> {
    let (tensors, far) = (graph.tensors(), graph.spec().far.unwrap());
    let ids = |set: u64| tensors.indices().filter(move |t| set >> t.index() & 1 == 1);
    let those =
        |test: &dyn Fn(TensorId) -> bool| set_of(&Vec::from_iter(ids(!0).filter(|&t| test(t))));
    let bytes = |set: u64| -> u64 { ids(set).map(|t| tensors[t].bytes).sum() };
    let (outputs, weightless) =
        (those(&|t| tensors[t].is_output), those(&|t| tensors[t].bytes == 0));
    let is_wanted = |t: TensorId| tensors[t].is_output || !tensors[t].readers.is_empty();
    let near = those(&|t| tensors[t].writer.is_none() && is_wanted(t));
    let mut queue = BinaryHeap::from([Reverse((0, State { near, ..State::default() }))]);
    let mut seen = HashSet::new();
    while let Some(Reverse((cost, state))) = queue.pop() {
        let moving = state.link.iter().fold(0, |set, it| set | it.0);
        let ready = state.near & !state.link.iter().filter(|it| it.1).fold(0, |set, it| set | it.0);
        // A plan ends with a step, so no transfer follows the last.
        if state.done.count_ones() as usize == graph.ops().len() && state.is_whole {
            return Some(cost);
        }
        if !seen.insert(state.clone()) {
            continue;
        }
        let mut push = |added: u64, next: State| {
            queue.extend((cost + added <= most).then_some(Reverse((cost + added, next))));
        };
        state.link.first().inspect(|first| push(first.2, state.clone().after(first.2)));
        for tensor in ids(!moving & !weightless) {
            let (one, size) = (set_of([&tensor]), tensors[tensor].bytes);
            let (is_near, is_far) = (state.near & one != 0, state.far & one != 0);
            if is_near && state.done != 0 {
                push(0, State { near: state.near & !one, ..state.clone() });
            }
            if is_far && far.capacity.is_some() {
                push(0, State { far: state.far & !one, ..state.clone() });
            }
            let has_room = match is_near {
                true => bytes(state.far) + size <= far.capacity.unwrap_or(u64::MAX),
                false => bytes(state.near) + size <= budget,
            };
            let may_run_yet =
                |op: &OpId| graph.ops()[*op].repeatable || state.done >> op.index() & 1 == 0;
            let is_useful =
                tensors[tensor].is_output || tensors[tensor].readers.iter().any(may_run_yet);
            if is_near != is_far && has_room && is_useful && tensors[tensor].may_leave {
                let overhead = far.overhead(size) as u64;
                let mut next = state.clone().after(overhead);
                let end = next.link.last().map_or(0, |last| last.2) + far.link_cost(size) as u64;
                next.link.extend((end > 0).then_some((one, is_far, end)));
                push(overhead, State { near: next.near | one, far: next.far | one, ..next });
            }
        }
        for (id, op) in graph.ops().iter_enumerated() {
            let (reads, writes) = (set_of(&op.reads), set_of(&op.writes));
            let destroyed = those(&|t| tensors[t].overwritten_by == Some(id));
            if !may_run(graph, id, state.done, ready) || (writes | destroyed) & moving != 0 {
                continue;
            }
            let offered = op.writes.iter().fold(0, |set, &t| set | set_of(&tensors[t].reuses));
            let choices = offered & reads & !moving & !weightless;
            let subsets = |set: &u64| set.checked_sub(1).map(|less| less & choices);
            for freed in std::iter::successors(Some(choices), subsets) {
                let fresh = op.writes.iter().filter(|&&t| set_of(&tensors[t].reuses) & freed == 0);
                if bytes(state.near & !writes | set_of(fresh)) + op.workspace <= budget {
                    let added = if state.done >> id.index() & 1 == 1 { op.cost } else { 0 };
                    let (done, near) =
                        (state.done | 1 << id.index(), (state.near | writes) & !freed);
                    let is_whole = outputs & !((ready | writes) & !freed) == 0;
                    push(added, State { done, near, is_whole, ..state.clone().after(op.cost) });
                }
            }
        }
    }
    None
}

#[test]
fn a_chain_is_offloaded_repeated_or_both_by_the_speed_of_its_link() {
    let chain = graphs::chain(48);
    let plan = |far| try_plan(&with_far(&chain, far), Goal::Budget(500), 1.0).unwrap();
    let oracle = |far| least_added_time(&with_far(&graphs::chain(4), far), 300, 100);
    assert_eq!([link(5), link(10), link(1000)].map(oracle), [Some(10), Some(20), Some(30)]);
    let alone = try_plan(&chain, Goal::Budget(500), 1.0).unwrap();
    assert!(alone.added_cost > 0.8);

    let hidden = plan(link(5));
    assert_eq!((hidden.added_cost, hidden.stop), (0.0, Stop::Optimal));
    assert_eq!(hidden.traffic.unwrap().offloaded_bytes, 44 * 100);
    let (slow, small) = (plan(link(30)), plan(FarSpec { capacity: Some(1000), ..link(5) }));
    for mixed in [&slow, &small] {
        assert!(mixed.added_flops > 0.0 && mixed.traffic.is_some());
        assert!(mixed.added_cost < 0.5, "{}", mixed.added_cost);
    }
    assert!(small.traffic.unwrap().far_peak_bytes <= 1000);
    let useless = plan(link(100_000));
    assert!(useless.traffic.is_none() && useless.added_cost <= 1.02 * alone.added_cost);
}

#[test]
fn small_graphs_come_near_the_optimum_with_sound_bounds() {
    let (mut cases, mut offloading, mut optimal, mut unmet, mut lost) = (0, 0, 0, 0, 0.0);
    for seed in 0..90 {
        let graph = random(&mut Rng::with_seed(seed), 4 + seed as usize % 3);
        let lowest = try_plan(&graph, Goal::LeastPeak, 1.0).unwrap();
        let (least, plain) = (lowest.plan.peak_bytes, lowest.plain_peak_bytes);
        for budget in [least.saturating_sub(1), least, least.midpoint(plain)] {
            match try_plan(&graph, Goal::Budget(budget), 1.0) {
                Ok(outcome) => {
                    let time = added_time(&graph, &outcome);
                    let better =
                        time.checked_sub(1).and_then(|it| least_added_time(&graph, budget, it));
                    let optimum = better.unwrap_or(time);
                    let bound = (outcome.added_cost_bound * total_cost(&graph)).round() as u64;
                    assert!(bound <= optimum, "seed {seed}, budget {budget}");
                    assert!(outcome.stop != Stop::Optimal || time == optimum, "seed {seed}");
                    cases += 1;
                    offloading += usize::from(outcome.traffic.is_some());
                    optimal += usize::from(time == optimum);
                    lost += (time - optimum) as f64 / (total_cost(&graph) + optimum as f64);
                }
                Err(error) => {
                    assert!(budget < least, "seed {seed}: {error}");
                    let capacity = graph.spec().far.unwrap().capacity;
                    let instant = with_far(&graph, FarSpec { capacity, ..link(0) });
                    let fits = least_added_time(&instant, budget, u64::MAX).is_some();
                    assert!(!fits || matches!(error, PlanError::NoFitFound(_)), "seed {seed}");
                    unmet += usize::from(fits);
                }
            }
        }
    }
    let lost = lost / cases as f64;
    println!("of {cases}: {offloading} offload, {optimal} optimal, {lost:.4} lost; {unmet} unmet");
    assert!(offloading >= 50, "the cases are too easy");
    assert!(100 * optimal >= 88 * cases && lost < 0.015 && unmet <= 10);
}

/// Runs a plan on a link that takes as long as it may. It succeeds if every read and every transfer
/// finds its value.
fn run(graph: &Graph, schedule: &[OpId], transfers: &[Transfer]) -> Option<()> {
    let tensors = graph.tensors();
    let mut is_near: Vec<_> = tensors.iter().map(|tensor| tensor.writer.is_none()).collect();
    let mut is_far = vec![false; tensors.len()];
    for (step, &id) in schedule.iter().enumerate() {
        for direction in [Direction::Offload, Direction::Reload] {
            let these = transfers.iter().filter(|it| it.direction == direction);
            let is_offload = direction == Direction::Offload;
            for it in these.clone().filter(|it| it.start == step) {
                let source = if is_offload { &is_near } else { &is_far };
                source[it.tensor.index()].then_some(())?;
                is_near[it.tensor.index()] = is_offload;
            }
            for it in these.filter(|it| it.wait == step) {
                let target = if is_offload { &mut is_far } else { &mut is_near };
                target[it.tensor.index()] = true;
            }
        }
        let op = &graph.ops()[id];
        op.reads.iter().all(|read| is_near[read.index()]).then_some(())?;
        let destroyed = op.reads.iter().filter(|&&read| tensors[read].overwritten_by == Some(id));
        let is_moving = |tensor: &TensorId| {
            transfers.iter().any(|it| it.tensor == *tensor && (it.start..it.wait).contains(&step))
        };
        (!destroyed.clone().chain(&op.writes).any(is_moving)).then_some(())?;
        destroyed.for_each(|old| is_near[old.index()] = false);
        op.writes.iter().for_each(|write| is_near[write.index()] = true);
    }
    Some(())
}

#[test]
fn the_checker_catches_every_seeded_fault_of_transfer_order() {
    let (mut faults, mut overruns) = (0, 0);
    for seed in 0..60 {
        let mut rng = Rng::with_seed(seed);
        let graph = random(&mut rng, 30);
        let Outcome { schedule, transfers, plan, .. } =
            try_plan(&graph, Goal::LeastPeak, 0.01).unwrap();
        assert!(run(&graph, &schedule, &transfers).is_some());
        for (index, original) in transfers.iter().enumerate() {
            let with = |start, wait| {
                let mut changed = transfers.clone();
                changed[index] = Transfer { start, wait, ..*original };
                changed
            };
            let mut without = transfers.clone();
            without.remove(index);
            let earlier = (0..original.start).map(|start| with(start, original.wait));
            let later = (original.wait..schedule.len()).map(|wait| with(original.start, wait));
            let shifted = (1..schedule.len()).map(|step| with(step, step));
            for changed in earlier.chain(later).chain(shifted).chain([without.clone()]) {
                let is_faulty = run(&graph, &schedule, &changed).is_none();
                assert!(!is_faulty || replay_with(&graph, &schedule, &changed).is_err(), "{seed}");
                faults += usize::from(is_faulty);
            }
            // Each was made as long as the budget allows, so both of its buffers must be counted.
            let longer = match original.direction {
                Direction::Offload => with(original.start, original.wait + 1),
                Direction::Reload => with(original.start - 1, original.wait),
            };
            let longer = plan.clone().with_transfers(&graph, &longer);
            let is_overrun =
                |error: lowwater::check::CheckError| error.to_string().contains("holds");
            overruns += usize::from(check(&graph, &longer).is_err_and(is_overrun));
        }
    }
    assert!(faults > 5000 && overruns > 100, "{faults} faults, {overruns} overruns");
}

#[test]
fn the_checker_names_what_is_wrong_with_a_transfer() {
    let chain = graphs::chain(8);
    let graph = with_far(&chain, link(5));
    let plan = try_plan(&graph, Goal::Budget(400), 1.0).unwrap().plan;
    let refusal = |graph: &Graph, change: &dyn Fn(&mut Vec<Transfer<String>>)| {
        let mut plan = plan.clone();
        change(&mut plan.transfers);
        check(graph, &plan).unwrap_err().to_string()
    };
    let last = plan.transfers.len() - 1;
    let small = with_far(&chain, FarSpec { capacity: Some(250), ..link(5) });
    for (message, expected) in [
        (refusal(&chain, &|_| {}), "may not be offloaded"),
        (refusal(&small, &|_| {}), "more than the 250 bytes of the far place"),
        (refusal(&graph, &|it| it[0].tensor = "other".into()), "not in the graph"),
        (refusal(&graph, &|it| it[0].start = 0), "not yet written"),
        (refusal(&graph, &|it| it[0].wait = 99), "between two steps"),
        (refusal(&graph, &|it| it[0].wait += 1), "holds 500 bytes"),
        (refusal(&graph, &|it| it.push(it[0].clone())), "has already started"),
        (refusal(&graph, &|it| drop(it.remove(0))), "before an offload"),
        (refusal(&graph, &|it| drop(it.remove(last))), "holds 500 bytes"),
        (refusal(&graph, &|it| it[last - 1].wait += 1), "not been waited for when step 14 reads"),
    ] {
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn offloading_never_needs_more_and_the_least_budget_works_again() {
    for seed in 0..40 {
        let graph = random(&mut Rng::with_seed(seed), 10 + 2 * seed as usize);
        let alone = Graph::new(GraphSpec { far: None, ..graph.spec().clone() }).unwrap();
        let least = |graph| try_plan(graph, Goal::LeastPeak, 0.02).unwrap().plan.peak_bytes;
        let (ours, theirs) = (least(&graph), least(&alone));
        assert!(try_plan(&graph, Goal::Budget(ours), 0.02).is_ok(), "seed {seed}");
        assert!(try_plan(&graph, Goal::Budget(theirs), 0.02).is_ok(), "seed {seed}");
        let within = |graph| try_plan(graph, Goal::WithinForward, 0.02).unwrap().plan.peak_bytes;
        assert!(within(&graph) <= within(&alone), "seed {seed}");
    }
}

#[test]
fn files_that_offload_have_version_two_and_sweep() {
    let graph = with_far(&graphs::chain(16), link(30));
    let plan = Plan { ranks: vec![try_plan(&graph, Goal::Budget(400), 1.0).unwrap().plan] };
    let texts = [format::graph_to_json(&graph), format::plan_to_json(&plan)];
    assert!(texts.iter().all(|text| text.contains("\"version\": 2")));
    assert_eq!(format::graph_from_json(&texts[0]).unwrap().spec(), graph.spec());
    assert_eq!(format::plan_from_json(&texts[1]).unwrap(), plan);
    assert!(format::graph_to_json(&graphs::chain(16)).contains("\"version\": 1"));

    let curve = lowwater::sweep(&[(&graph, Bounded::Peak)], 0..=u64::MAX, &Options::default());
    let curve = curve.unwrap();
    assert_eq!((curve[0].budget_bytes, curve[curve.len() - 1].added_cost), (300, 0.0));
    assert!(curve.iter().all(|point| point.used_bytes <= point.budget_bytes));
    assert!(curve.is_sorted_by(|a, b| a.added_cost >= b.added_cost) && curve[0].added_cost < 1.5);
}
