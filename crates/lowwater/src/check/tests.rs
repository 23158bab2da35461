use fastrand::Rng;

use super::random_graph::random_graph;
use super::*;
use crate::format::{graph_from_json, plan_from_json};

/// The rules, each applied by searching the whole schedule.
fn reference_is_valid(graph: &Graph, schedule: &[OpId]) -> bool {
    let first = |op: OpId| schedule.iter().position(|&other| other == op);
    let step_is_valid = |(step, &id): (usize, &OpId)| {
        let (op, earlier) = (&graph.ops()[id], &schedule[..step]);
        let finds = |&t: &TensorId| {
            graph.tensors()[t].writer.is_none_or(|writer| earlier.contains(&writer))
        };
        (op.repeatable || !earlier.contains(&id))
            && op.reads.iter().all(finds)
            && op.after.iter().all(|before| earlier.contains(before))
            && op.deadlines.iter().all(|overwriter| !earlier.contains(overwriter))
            && graph
                .ops()
                .iter_enumerated()
                .all(|(other, it)| it.phase >= op.phase || first(other) < first(id))
    };
    graph.ops().indices().all(|op| first(op).is_some())
        && schedule.iter().enumerate().all(step_is_valid)
}

/// Whether the copy of `id` that exists before step `from` is still to be read.
fn is_awaited(graph: &Graph, schedule: &[OpId], id: TensorId, from: usize) -> bool {
    let tensor = &graph.tensors()[id];
    let touches = |op: &&OpId| tensor.readers.contains(op) || tensor.writer == Some(**op);
    schedule[from..].iter().find(touches).map_or(tensor.is_output, |&op| tensor.writer != Some(op))
}

fn reference_held(graph: &Graph, schedule: &[OpId], step: usize) -> u64 {
    let live = graph.tensors().iter_enumerated().filter(|&(id, tensor)| {
        if tensor.writer == Some(schedule[step]) {
            tensor.reuses.iter().all(|&input| is_awaited(graph, schedule, input, step + 1))
        } else {
            is_awaited(graph, schedule, id, step)
        }
    });
    live.map(|(_, tensor)| tensor.bytes).sum::<u64>() + graph.ops()[schedule[step]].workspace
}

fn mutate(schedule: &mut Vec<OpId>, rng: &mut Rng) {
    let from = rng.usize(..schedule.len());
    let op = if rng.bool() { schedule.remove(from) } else { schedule[from] };
    if rng.u8(..8) > 0 {
        schedule.insert(rng.usize(..=schedule.len()), op);
    }
}

#[test]
fn agrees_with_the_reference_on_mutated_schedules() {
    let (mut accepted, mut refused) = (0, 0);
    for seed in 0..300 {
        let mut rng = Rng::with_seed(seed);
        let graph = random_graph(&mut rng);
        let mut schedule = graph.plain_order().to_vec();
        for _ in 0..40 {
            let mut mutant = schedule.clone();
            mutate(&mut mutant, &mut rng);
            let verdict = replay(&graph, &mutant);
            assert_eq!(verdict.is_ok(), reference_is_valid(&graph, &mutant), "seed {seed}");
            let Ok(proof) = verdict else {
                refused += 1;
                continue;
            };
            let held: Vec<u64> =
                (0..mutant.len()).map(|step| reference_held(&graph, &mutant, step)).collect();
            assert_eq!(held_bytes(&graph, &mutant, &[]), held, "seed {seed}");
            assert_eq!(Some(&proof.peak_bytes), held.iter().max());
            assert!(proof.peak_bytes >= graph.floor().0, "seed {seed}");
            (schedule, accepted) = (mutant, accepted + 1);
        }
    }
    assert!(accepted > 2000 && refused > 2000, "{accepted} accepted, {refused} refused");
}

#[test]
fn each_fault_names_its_step_operator_and_tensor() {
    type Damage = fn(&mut RankPlan);
    let cases: &[(Damage, &str)] = &[
        (|p| p.schedule[1] = "gelu".into(), r#"step 1: operator "gelu" is not in the graph"#),
        (|p| p.schedule.swap(0, 1), r#"step 0: operator "relu" reads "hidden" before "linear""#),
        (|p| p.schedule.push("score".into()), r#"step 10: operator "score" runs again"#),
        (|p| p.schedule.push("linear".into()), r#"reads "weight" after "update" has overwritten"#),
        (|p| p.schedule.truncate(9), r#"operator "update" never runs"#),
        (|p| p.peak_bytes = 2113, r#"step 4: operator "shrink" holds 2114 bytes"#),
        (|p| p.arena_bytes = Some(2113), "arena_bytes is 2113"),
        (|p| p.budget_bytes = Some(2199), "needs 2200 bytes, over its budget_bytes of 2199"),
        (|p| p.peak_bytes = 2501, "needs 2501 bytes"),
    ];
    let graph = graph_from_json(include_str!("../../tests/fixtures/graph-v1.json")).unwrap();
    let plan = plan_from_json(include_str!("../../tests/fixtures/plan-v1.json")).unwrap();
    for (damage, expected) in cases {
        let mut damaged = plan.ranks[0].clone();
        damage(&mut damaged);
        let message = check(&graph, &damaged).expect_err(expected).to_string();
        assert!(message.contains(expected), "{message}");
    }
}
