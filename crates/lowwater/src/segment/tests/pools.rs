//! Separated graphs, run on values: each operator must see what it saw in the whole graph.

use std::collections::{BTreeSet, HashMap};

use fastrand::Rng;

use crate::Options;
use crate::check::random_graph::random_graph;
use crate::check::{CheckError, StepFault, check};
use crate::deploy::deploy;
use crate::graph::{Graph, OpId, PoolSpec, TensorId};
use crate::plan::{RankPlan, SegmentPlan};
use crate::segment::{Backend, Rules, Support, keep_together, segment, separate};

fn random_segments(graph: &Graph, rng: &mut Rng) -> Vec<SegmentPlan> {
    let takers: Vec<_> = graph.ops().iter().map(|_| rng.usize(..3)).collect();
    let takers = &takers;
    let supports = [0, 1].map(|backend| {
        move |op: OpId| Support { accepted: takers[op.index()] == backend, ..Support::default() }
    });
    let backends = supports.each_ref().map(|support| Backend { support, rules: Rules::default() });
    let plans = segment(graph, &backends).segments.into_iter().map(|segment| SegmentPlan {
        backend: format!("unit{}", segment.backend),
        pool: format!("unit{}", segment.backend),
        sub_tensors: true,
        ops: segment.ops.iter().map(|&op| graph.op_spec(op).name.clone()).collect(),
    });
    plans.collect()
}

/// Runs `plan` on bytes that remember which tensor of `whole` they hold.
fn run(whole: &Graph, separated: &Graph, plan: &RankPlan) {
    let mut memory: HashMap<(&str, u64), String> = HashMap::new();
    let mut latest = HashMap::new();
    let placements = plan.placements.as_ref().unwrap();
    let bytes = |at: usize| {
        let place = &placements[at];
        (place.offset..place.offset + place.bytes).map(|byte| (&place.pool[..], byte))
    };
    let made_at = |step| (0..placements.len()).filter(move |&at| placements[at].step == step);
    for at in made_at(None) {
        let name = placements[at].tensor.as_ref().unwrap();
        memory.extend(bytes(at).map(|byte| (byte, name.clone())));
        latest.insert(name, at);
    }
    let find =
        |graph: &Graph, name| graph.ops().indices().find(|&op| graph.op_spec(op).name == name);
    for (step, name) in plan.schedule.iter().enumerate() {
        let id = find(separated, &name[..]).unwrap();
        let op = &separated.ops()[id];
        let original = find(whole, &name[..]);
        // A copy overwrites the old version without looking at it.
        let is_seen = |t: &&TensorId| {
            original.is_some() || separated.tensors()[**t].overwritten_by != Some(id)
        };
        let read = op
            .reads
            .iter()
            .filter(is_seen)
            .filter_map(|&t| latest.get(&separated.tensor_spec(t).name));
        let read: Vec<usize> = read.copied().collect();
        let seen: BTreeSet<_> =
            read.iter().flat_map(|&at| bytes(at)).map(|b| memory[&b].clone()).collect();
        if let Some(original) = original {
            let reads =
                whole.ops()[original].reads.iter().filter(|&&t| whole.tensors()[t].bytes > 0);
            assert_eq!(seen, reads.map(|&t| whole.tensor_spec(t).name.clone()).collect());
            let segment = plan.segments.iter().find(|segment| segment.ops.contains(name));
            for at in read.iter().copied().chain(made_at(Some(step))) {
                assert_eq!(placements[at].pool, segment.map_or("", |segment| &segment.pool));
            }
        }
        for at in made_at(Some(step)) {
            let tensor = placements[at].tensor.as_ref();
            let position =
                op.writes.iter().position(|&t| Some(&separated.tensor_spec(t).name) == tensor);
            let value = match original {
                Some(original) => position.and_then(|p| whole.op_spec(original).writes.get(p)),
                None => seen.first(),
            };
            memory.extend(bytes(at).map(|byte| (byte, value.cloned().unwrap_or_default())));
            latest.extend(tensor.map(|name| (name, at)));
        }
    }
    for (id, _) in whole.tensors().iter_enumerated().filter(|(_, t)| t.is_output && t.bytes > 0) {
        let name = &whole.tensor_spec(id).name;
        assert!(bytes(latest[name]).all(|byte| byte.0.is_empty() && memory[&byte] == *name));
    }
}

#[test]
fn every_operator_finds_its_values_in_its_own_pool() {
    let mut interruptions = 0;
    for seed in 0..600 {
        let rng = &mut Rng::with_seed(seed);
        let mut spec = random_graph(rng).spec().clone();
        spec.pools.extend((seed % 3 == 0).then(PoolSpec::default));
        let whole = Graph::new(spec).unwrap();
        let segments = random_segments(&whole, rng);
        let separated = separate(&whole, &segments).unwrap();
        let goal = if seed % 10 == 0 { crate::Goal::LeastPeak } else { <_>::default() };
        let options = Options::new(goal).with_limits(crate::Limits::default().scaled(0.001));
        let plan_of = |graph: &Graph| RankPlan {
            segments: segments.clone(),
            ..deploy(graph, &options).unwrap().placed.plan
        };
        let plan = plan_of(&keep_together(&separated, &segments).unwrap());
        check(&separated, &plan).unwrap();
        run(&whole, &separated, &plan);

        let loose = check(&separated, &plan_of(&separated));
        let is_broken =
            matches!(loose, Err(CheckError::Step { fault: StepFault::Interrupts { .. }, .. }));
        interruptions += usize::from(is_broken);
    }
    assert!(interruptions > 100, "without the edges, only {interruptions} plans break a segment");
}
