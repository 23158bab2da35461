//! The solver on whole graphs: finding the forward, and the schedule that comes out.

use fastrand::Rng;

use crate::check::random_graph::random_graph;
use crate::check::replay;
use crate::format::graph_from_json;
use crate::graph::{Graph, GraphSpec, OpSpec, TensorSpec};
use crate::schedule::checkpoints::solve;
use crate::shared::shared_data;

const LAYERS: usize = 16;
const ACTIVATION: u64 = 1000;

/// Inserts an operator that writes one tensor of its own name.
fn insert<'a>(
    spec: &'a mut GraphSpec,
    name: &str,
    bytes: u64,
    reads: &[&str],
    phase: u32,
) -> &'a mut OpSpec {
    spec.tensors.push(TensorSpec { name: name.into(), bytes, ..Default::default() });
    spec.ops.push_mut(OpSpec {
        name: name.into(),
        reads: reads.iter().map(|&read| read.into()).collect(),
        writes: vec![name.into()],
        cost: Some(1),
        repeatable: phase == 0,
        phase,
        ..Default::default()
    })
}

/// Layers `x1` to `x16` and a loss, then a backward that hands over each weight's gradient.
fn training_chain() -> GraphSpec {
    let mut spec = GraphSpec::default();
    let resident = |name| TensorSpec { name, resident: true, ..Default::default() };
    spec.tensors.push(resident("x0".into()));
    for layer in 1..=LAYERS {
        let (input, weight) = (format!("x{}", layer - 1), format!("w{layer}"));
        insert(&mut spec, &format!("x{layer}"), ACTIVATION, &[&input, &weight], 0).cost = Some(100);
        spec.tensors.push(resident(weight));
    }
    insert(&mut spec, &format!("g{LAYERS}"), 4, &[&format!("x{LAYERS}")], 0).repeatable = false;
    for layer in (1..=LAYERS).rev() {
        let [input, gradient] = ["x", "g"].map(|prefix| format!("{prefix}{}", layer - 1));
        insert(&mut spec, &gradient, 4, &[&input, &format!("g{layer}")], 1);
        insert(&mut spec, &format!("step{layer}"), 0, &[&gradient], 1);
        spec.tensors.last_mut().unwrap().overwrites = Some(format!("w{layer}"));
    }
    spec
}

/// The objective, the schedule's peak and the names of the checkpoints.
fn outcome(spec: GraphSpec) -> (u64, u64, Vec<String>) {
    let graph = Graph::new(spec).unwrap();
    let solved = solve(&graph);
    let names = solved.tensors.iter().map(|&t| graph.tensor_spec(t).name.clone()).collect();
    (solved.objective_bytes, replay(&graph, &solved.schedule).unwrap().peak_bytes, names)
}

#[test]
fn a_chain_keeps_about_the_square_root_of_its_layers() {
    let (objective, peak, _) = outcome(training_chain());
    assert_eq!(objective, 7 * ACTIVATION);
    assert!(peak < 7 * ACTIVATION + 20, "{peak}");
}

#[test]
fn without_phases_the_repeatable_operators_are_the_forward() {
    let mut spec = training_chain();
    spec.ops.iter_mut().for_each(|op| op.phase = 0);
    let (objective, peak, _) = outcome(spec);
    assert!(objective <= 7 * ACTIVATION && peak < 7 * ACTIVATION + 20, "{objective}, {peak}");
}

#[test]
fn side_inputs_and_statistics_do_not_tie_the_layers_together() {
    let mut spec = training_chain();
    insert(&mut spec, "mask", 10, &[], 0);
    for layer in 1..=LAYERS {
        let (cast, mean) = (format!("cast{layer}"), format!("mean{layer}"));
        insert(&mut spec, &cast, 1, &[&format!("w{layer}")], 0);
        insert(&mut spec, &format!("track{layer}"), 1, &[&mean], 0).repeatable = false;
        insert(&mut spec, &format!("probe{layer}"), 0, &[&format!("x{layer}")], 0);
        spec.tensors.push(TensorSpec { name: mean.clone(), bytes: 1, ..Default::default() });
        spec.ops[layer - 1].reads.extend(["mask".into(), cast]);
        spec.ops[layer - 1].writes.push(mean);
    }
    let (objective, peak, names) = outcome(spec);
    assert!(objective < 7 * ACTIVATION + 20 && peak < 7 * ACTIVATION + 100, "{objective}, {peak}");
    assert!(names.iter().all(|name| name.starts_with('x')), "{names:?}");
}

#[test]
fn a_segment_of_in_place_operators_holds_one_tensor() {
    let mut spec = training_chain();
    spec.ops.truncate(LAYERS + 1);
    spec.ops[LAYERS].repeatable = true;
    spec.tensors.retain(|tensor| tensor.overwrites.is_none());
    for layer in 2..=LAYERS {
        let output = spec.tensors.iter_mut().find(|t| t.name == format!("x{layer}")).unwrap();
        output.reuses.push(format!("x{}", layer - 1));
    }
    assert_eq!(outcome(spec).0, ACTIVATION);
}

#[test]
fn what_cannot_be_repeated_is_a_checkpoint() {
    let mut spec = training_chain();
    (spec.ops[0].repeatable, spec.ops[1].repeatable) = (false, false);
    assert_eq!(outcome(spec).2[..2], ["x1", "x2"]);
}

#[test]
fn a_layer_is_recomputed_before_its_weight_is_overwritten() {
    let mut spec = training_chain();
    let early = spec.ops.iter().position(|op| op.name == "step1").unwrap();
    let hand_over = OpSpec { reads: Vec::new(), ..spec.ops.remove(early) };
    spec.ops.insert(LAYERS + 1, hand_over);
    let graph = Graph::new(spec).unwrap();
    let schedule = solve(&graph).schedule;
    replay(&graph, &schedule).unwrap();
    let names: Vec<&str> = schedule.iter().map(|&op| graph.op_spec(op).name.as_str()).collect();
    assert_eq!(names[LAYERS + 1..LAYERS + 3], ["x1", "step1"]);
}

#[test]
fn every_schedule_passes_the_checker() {
    let mut repeats = 0;
    for seed in 0..3000 {
        let graph = random_graph(&mut Rng::with_seed(seed));
        let solved = solve(&graph);
        let proof = replay(&graph, &solved.schedule).unwrap_or_else(|e| panic!("seed {seed}: {e}"));
        let kept: u64 = solved.tensors.iter().map(|&t| graph.tensors()[t].bytes).sum();
        assert_eq!(solved.objective_bytes, kept + solved.segment_bytes, "seed {seed}");
        repeats += proof.repeats;
    }
    assert!(repeats > 200, "{repeats}");
    assert_eq!(solve(&Graph::new(GraphSpec::default()).unwrap()).schedule.len(), 0);
}

#[test]
fn resnet50_peaks_no_higher_than_with_the_original_solver() {
    let Some(path) = shared_data("graphs/resnet50.json") else { return };
    let text = std::fs::read_to_string(path).unwrap();
    let (_, peak, _) = outcome(graph_from_json(&text).unwrap().spec().clone());
    assert!(peak <= 242 << 20, "{peak}");
}
