use fastrand::Rng;
use serde_json::{Value, json};

use super::*;
use crate::arena::lifetimes;
use crate::check::random_graph::random_graph;
use crate::format::{graph_from_json, plan_from_json, plan_to_json};
use crate::graph::{OverlapSpec, PartSpec, PoolSpec};
use crate::plan::{Placement, Plan, RankPlan};
use crate::{Limits, arena};

/// A random graph, with every offer of storage, alignment and pool that it will accept.
fn random_sharing_graph(rng: &mut Rng) -> Graph {
    let mut graph = random_graph(rng);
    for _ in 0..60 {
        let mut spec = graph.spec().clone();
        let op = &graph.spec().ops[rng.usize(..spec.ops.len())];
        let (Some(input), Some(output)) = (rng.choice(&op.reads), rng.choice(&op.writes)) else {
            continue;
        };
        let tensor = spec.tensors.iter_mut().find(|tensor| tensor.name == *output).unwrap();
        let part = PartSpec { input: input.clone(), offset: 4 * rng.u64(..12) };
        match rng.u8(..8) {
            0..3 => tensor.contains.push(part),
            3..5 => tensor.inside = Some(part),
            5..7 => tensor.overlaps.push(OverlapSpec { input: part.input, lead: part.offset }),
            _ => tensor.alignment = Some(1 << rng.u8(..4)),
        }
        graph = Graph::new(spec).unwrap_or(graph);
    }
    let mut spec = graph.spec().clone();
    if rng.u8(..4) == 0 {
        let pool = |name: &str, capacity| PoolSpec { name: name.into(), capacity };
        spec.pools = vec![pool("fast", Some(rng.u64(..200))), pool("slow", None)];
    }
    Graph::new(spec).unwrap()
}

/// The plain order, with some operators run again wherever that is valid.
fn random_schedule(graph: &Graph, rng: &mut Rng) -> Vec<OpId> {
    let mut schedule = graph.plain_order().to_vec();
    for _ in 0..4 {
        let mut longer = schedule.clone();
        longer.insert(rng.usize(..=schedule.len()), schedule[rng.usize(..schedule.len())]);
        if replay(graph, &longer).is_ok() {
            schedule = longer;
        }
    }
    schedule
}

fn hurried() -> arena::Options<'static> {
    Limits::default().scaled(0.0).into()
}

/// Compares every pair of lifetimes. `placements` are in their order.
fn reference_is_safe(graph: &Graph, schedule: &[OpId], placements: &[Placement]) -> bool {
    let lifetimes = lifetimes(graph, schedule, &[]);
    (0..lifetimes.len()).all(|new| {
        let (life, place) = (&lifetimes[new], &placements[new]);
        let declared = life.tensor.map(|id| graph.tensor_spec(id));
        let pool = graph.pools().iter().find(|pool| pool.name == place.pool).unwrap();
        let is_safe_with = |old: usize| {
            let (other, at) = (&lifetimes[old], &placements[old]);
            let shift = place.offset as i64 - at.offset as i64;
            let offers = || life.shares.iter().filter(|offer| offer.0 == old).map(|offer| offer.1);
            if offers().count() > 0 && declared.is_some_and(|tensor| tensor.overwrites.is_some()) {
                return shift == 0 && place.pool == at.pool;
            }
            other.last < life.first
                || place.pool != at.pool
                || shift >= at.bytes as i64
                || -shift >= place.bytes as i64
                || offers()
                    .any(|share| shift == share.shift || share.or_lower && shift < share.shift)
        };
        place.offset % declared.and_then(|tensor| tensor.alignment).unwrap_or(1) == 0
            && pool.capacity.is_none_or(|capacity| place.offset + place.bytes <= capacity)
            && (0..new).all(is_safe_with)
    })
}

#[test]
fn the_checker_agrees_with_the_reference_on_moved_placements() {
    let (mut accepted, mut refused, mut in_part) = (0, 0, 0);
    for seed in 0..300 {
        let mut rng = Rng::with_seed(seed);
        let graph = random_sharing_graph(&mut rng);
        in_part += usize::from(graph.shares_in_part());
        let schedule = random_schedule(&graph, &mut rng);
        let placed = place(&graph, &schedule, &hurried()).unwrap();
        assert!(graph.floor().0 <= placed.plan.peak_bytes, "seed {seed}");
        let mut plan = RankPlan { arena_bytes: Some(u64::MAX), ..placed.plan };
        for _ in 0..30 {
            let mut moved = plan.placements.clone().unwrap();
            let (one, other) = (rng.usize(..moved.len()), rng.usize(..moved.len()));
            let shift = 4 * rng.i64(-12..12) * rng.i64(0..2);
            moved[one].offset = moved[other].offset.saturating_add_signed(shift);
            moved[one].pool = moved[other].pool.clone();
            let is_safe = reference_is_safe(&graph, &schedule, &moved);
            let mutant = RankPlan { placements: Some(moved), ..plan.clone() };
            assert_eq!(check(&graph, &mutant).is_ok(), is_safe, "seed {seed}");
            if is_safe { (plan, accepted) = (mutant, accepted + 1) } else { refused += 1 }
        }
    }
    assert!(accepted > 1000 && refused > 1000 && in_part > 200, "{accepted} {refused} {in_part}");
}

fn least_peak(graph: &Graph, done: &mut Vec<OpId>, rest: &mut Vec<OpId>) -> u64 {
    if rest.is_empty() {
        return replay(graph, done).map_or(u64::MAX, |proof| proof.peak_bytes);
    }
    let mut least = u64::MAX;
    for index in 0..rest.len() {
        let op = rest.remove(index);
        let mut writers = graph.ops()[op].reads.iter().filter_map(|&t| graph.tensors()[t].writer);
        if writers.all(|writer| done.contains(&writer)) {
            done.push(op);
            least = least.min(least_peak(graph, done, rest));
            done.pop();
        }
        rest.insert(index, op);
    }
    least
}

#[test]
fn the_order_is_the_best_of_all_orders() {
    let mut improved = 0;
    for seed in 0..700 {
        let graph = random_sharing_graph(&mut Rng::with_seed(seed));
        let order = order::search(&graph, &Options::default());
        assert_eq!(replay(&graph, &order.schedule).unwrap().peak_bytes, order.peak_bytes, "{seed}");
        assert_eq!(order.bound_bytes, order.peak_bytes, "seed {seed}");
        if graph.ops().len() <= 7 {
            let least = least_peak(&graph, &mut Vec::new(), &mut graph.plain_order().to_vec());
            assert_eq!(order.peak_bytes, least, "seed {seed}");
            improved += usize::from(order.schedule != graph.plain_order());
        }
    }
    assert!(improved > 50, "{improved}");
}

#[test]
fn a_graph_too_long_for_the_beam_is_ordered_in_windows() {
    let mut rng = Rng::with_seed(0);
    let tensor = |index| json!({"name": format!("t{index}"), "bytes": rng.u64(1..1000)});
    let tensors = Value::from_iter((0..2000).map(tensor));
    let op = |index: usize| {
        let [a, b] = [(); 2].map(|()| rng.usize(index.saturating_sub(20)..index));
        format!("t{a} t{b} -> t{index}")
    };
    let ops: Vec<_> = (1..2000).map(op).collect();
    let graph = graph(tensors, &Vec::from_iter(ops.iter().map(String::as_str)), json!({})).unwrap();
    let order =
        order::search(&graph, &Options::default().with_limits(Limits::default().scaled(0.05)));
    let [plain, found] = [graph.plain_order(), &order.schedule].map(|s| replay(&graph, s).unwrap());
    assert_eq!(found.peak_bytes, order.peak_bytes);
    assert!(order.bound_bytes < found.peak_bytes && found.peak_bytes < plain.peak_bytes * 9 / 10);
}

/// Operators are written `"a b -> c"`, and named after their outputs.
fn graph(tensors: Value, ops: &[&str], rest: Value) -> Result<Graph, String> {
    let op = |text: &&str| {
        let (reads, writes) = text.split_once("->").unwrap();
        let [reads, writes] = [reads, writes].map(|names| Vec::from_iter(names.split_whitespace()));
        json!({"name": writes.join(" "), "reads": reads, "writes": writes})
    };
    let mut file = json!({"format": "lowwater-graph", "version": 1, "ops": Vec::from_iter(ops.iter().map(op))});
    file["tensors"] = tensors;
    file.as_object_mut().unwrap().extend(rest.as_object().unwrap().clone());
    graph_from_json(&file.to_string()).map_err(|error| error.to_string())
}

fn deployed(graph: &Graph) -> Placed {
    deploy(graph, &Options::default()).unwrap().placed
}

fn placement<'a>(plan: &'a mut RankPlan, name: &str) -> &'a mut Placement {
    plan.placements.iter_mut().flatten().find(|p| p.tensor.as_deref() == Some(name)).unwrap()
}

#[test]
fn parts_are_written_inside_their_whole() {
    let tensors = json!([
        {"name": "x", "bytes": 1}, {"name": "a", "bytes": 40}, {"name": "b", "bytes": 60},
        {"name": "all", "bytes": 100, "contains": [{"input": "a"}, {"input": "b", "offset": 40}]},
        {"name": "c", "bytes": 70, "inside": {"input": "all"}},
        {"name": "d", "bytes": 30, "inside": {"input": "all", "offset": 70}},
    ]);
    let ops = ["x -> a", "x -> b", "a b -> all", "all -> c d"];
    let mut plan = deployed(&graph(tensors, &ops, json!({"outputs": ["c", "d"]})).unwrap()).plan;
    assert_eq!(plan.arena_bytes, Some(101));
    let base = placement(&mut plan, "all").offset;
    let offsets = ["a", "b", "c", "d"].map(|name| placement(&mut plan, name).offset - base);
    assert_eq!(offsets, [0, 40, 0, 70]);
}

#[test]
fn inputs_are_kept_intact_on_request() {
    let tensors = json!([{"name": "x", "bytes": 50}, {"name": "y", "bytes": 50, "reuses": ["x"]}]);
    let reusing = graph(tensors, &["x -> y"], json!({"outputs": ["y"]})).unwrap();
    let mut spec = reusing.spec().clone();
    spec.keep_inputs();
    let keeping = Graph::new(spec).unwrap();
    assert_eq!([&reusing, &keeping].map(|graph| deployed(graph).arena_bytes), [50, 100]);
    assert!(check(&keeping, &deployed(&reusing).plan).is_err());
}

/// `state` is a variable. Only one of `a` and `b` fits beside it in the fast pool.
fn pooled(slow_capacity: u64) -> Graph {
    let tensors = json!([
        {"name": "state", "bytes": 8, "pool": "fast", "alignment": 8},
        {"name": "a", "bytes": 30},
        {"name": "b", "bytes": 30, "overlaps": [{"input": "a", "lead": 20}]},
        {"name": "next", "bytes": 8, "overwrites": "state"},
    ]);
    let pools =
        json!([{"name": "fast", "capacity": 40}, {"name": "slow", "capacity": slow_capacity}]);
    let ops = ["state -> a", "a -> b", "b -> next"];
    graph(tensors, &ops, json!({"outputs": ["next"], "pools": pools})).unwrap()
}

#[test]
fn pools_fill_fastest_first_and_keep_their_capacities() {
    let placed = deployed(&pooled(100));
    assert_eq!(json!(placed.proof.pool_bytes), json!({"fast": 38, "slow": 30}));
    let plan = Plan { ranks: vec![placed.plan] };
    assert_eq!(plan_from_json(&plan_to_json(&plan)).unwrap(), plan);
    let refusal = deploy(&pooled(29), &Options::default()).unwrap_err();
    assert!(matches!(refusal, DeployError::PoolOverflows(_)), "{refusal}");
}

#[test]
fn each_misplacement_is_named() {
    type Damage = fn(&mut RankPlan);
    let cases: &[(Damage, &str)] = &[
        (|p| placement(p, "a").step = Some(1), r#"tensor "a" of step 0 has no placement"#),
        (|p| placement(p, "a").bytes = 29, "has 30 bytes"),
        (|p| placement(p, "state").offset = 4, r#"input "state" is not at a multiple"#),
        (|p| placement(p, "state").pool = "slow".into(), r#"may not go in pool "slow""#),
        (|p| placement(p, "a").offset = u64::MAX, "ends past the 100 bytes"),
        (
            |p| placement(p, "a").offset = 19,
            r#"tensor "b" of step 1 overlaps tensor "a" of step 0"#,
        ),
        (|p| placement(p, "next").offset = 8, r#"overwrites "state", so it must have the same"#),
        (|p| p.placements.as_mut().unwrap().push(Placement::default()), "a placement too many"),
        (|p| placement(p, "a").offset = 21, "use 59 bytes"),
    ];
    let graph = pooled(100);
    let mut plan = RankPlan { arena_bytes: Some(58), ..deployed(&graph).plan };
    for (name, pool, offset) in
        [("state", "fast", 0), ("a", "slow", 20), ("b", "slow", 0), ("next", "fast", 0)]
    {
        let place = placement(&mut plan, name);
        (place.pool, place.offset) = (pool.into(), offset);
    }
    check(&graph, &plan).unwrap();
    for (damage, expected) in cases {
        let mut damaged = plan.clone();
        damage(&mut damaged);
        let message = check(&graph, &damaged).expect_err(expected).to_string();
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn offers_that_make_no_sense_are_refused() {
    let cases = [
        (json!({"contains": [{"input": "x", "offset": 1}]}), "past its end"),
        (json!({"inside": {"input": "x", "offset": 1}}), "ends past the 8 bytes"),
        (json!({"inside": {"input": "z"}}), "not a whole input"),
        (json!({"inside": {"input": "x"}}), "also claims"),
        (json!({"overlaps": [{"input": "x"}]}), "only output"),
        (json!({"pool": "absent"}), "not among the pools"),
    ];
    for (mut tensor, expected) in cases {
        (tensor["name"], tensor["bytes"]) = ("y".into(), 8.into());
        let tensors =
            json!([{"name": "x", "bytes": 8}, tensor, {"name": "z", "bytes": 4, "reuses": ["x"]}]);
        let message =
            graph(tensors, &["x -> y z"], json!({"pools": [{"name": "only"}]})).unwrap_err();
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn a_budget_recomputes_only_when_it_must() {
    let sizes = [("x", 1), ("skip", 50), ("a", 40), ("b", 40), ("c", 1), ("y", 1)];
    let tensors = sizes.map(|(name, bytes)| json!({"name": name, "bytes": bytes}));
    let ops = ["x -> skip", "skip -> a", "a -> b", "b -> c", "c skip -> y"];
    let mut spec = graph(json!(tensors), &ops, json!({})).unwrap().spec().clone();
    spec.ops[0].repeatable = true;
    let graph = Graph::new(spec).unwrap();
    let within = |bytes| deploy(&graph, &Options::new(Goal::Budget(bytes)));
    assert_eq!(within(130).unwrap().placed.proof.repeats, 0);
    assert_eq!(within(129).unwrap().placed.proof.repeats, 1);
    let Err(DeployError::OverBudget(over)) = within(89) else { panic!("89 bytes cannot fit") };
    assert!(over.is_proved());
    assert_eq!(within(over.least.arena_bytes).unwrap().placed.arena_bytes, 91);
}
