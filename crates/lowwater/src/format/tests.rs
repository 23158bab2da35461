use super::*;
use crate::check::check;

// Stored files must open forever: add fixtures for a new version, and never edit these.
const GRAPH_V1: &str = include_str!("../../tests/fixtures/graph-v1.json");
const PLAN_V1: &str = include_str!("../../tests/fixtures/plan-v1.json");

fn refusal(from: &str, to: &str) -> String {
    assert!(GRAPH_V1.contains(from), "{from}");
    graph_from_json(&GRAPH_V1.replacen(from, to, 1)).expect_err(to).to_string()
}

#[test]
fn version_1_files_keep_their_meaning() {
    let (graph, plan) = (graph_from_json(GRAPH_V1).unwrap(), plan_from_json(PLAN_V1).unwrap());
    let proof = check(&graph, &plan.ranks[0]).unwrap();
    assert_eq!((proof.peak_bytes, proof.peak_step, proof.repeats), (2114, Some(4), 2));
    assert_eq!((proof.added_cost, proof.added_flops), (0.4, 0.5));
}

#[test]
fn writing_loses_no_field() {
    let value = |text: &str| serde_json::from_str::<serde_json::Value>(text).unwrap();
    assert_eq!(value(&graph_to_json(&graph_from_json(GRAPH_V1).unwrap())), value(GRAPH_V1));
    assert_eq!(value(&plan_to_json(&plan_from_json(PLAN_V1).unwrap())), value(PLAN_V1));
}

#[test]
fn files_that_earlier_builds_wrote_open_whole() {
    let value = |text: &str| serde_json::from_str::<serde_json::Value>(text).unwrap();
    for build in ["d66c402", "b119998"] {
        let read =
            |name| std::fs::read_to_string(format!("tests/fixtures/written-by-{build}/{name}"));
        let [graph_text, plan_text] = ["graph.json", "plan.json"].map(|name| read(name).unwrap());
        let (graph, plan) =
            (graph_from_json(&graph_text).unwrap(), plan_from_json(&plan_text).unwrap());
        assert_eq!(value(&graph_to_json(&graph)), value(&graph_text));
        assert_eq!(value(&plan_to_json(&plan)), value(&plan_text));
        let proof = check(&graph, &plan.ranks[0]).unwrap();
        assert_eq!((proof.repeats, proof.pool_bytes.unwrap().len()), (2, 2), "{build}");
    }
}

#[test]
fn the_examples_in_the_docs_open_and_check() {
    let page = include_str!("../../../../docs/formats.md");
    let mut examples = page.split("```json").skip(1).map(|rest| rest.split("```").next().unwrap());
    let graph = graph_from_json(examples.next().unwrap()).unwrap();
    let plan = plan_from_json(examples.next().unwrap()).unwrap();
    assert_eq!(check(&graph, &plan.ranks[0]).unwrap().peak_bytes, 8192);
}

#[test]
fn the_header_is_judged_before_the_body() {
    let version = r#""version": 1"#;
    let cases = [
        (version, r#""novel": 1, "version": 3"#, "has version 3"),
        (version, r#""version": "1""#, "whole number"),
        (version, r#""version": 0"#, "whole number"),
        ("lowwater-graph", "lowwater-plan", r#"its format is "lowwater-plan""#),
        (r#""format""#, r#""kind""#, "not a lowwater-graph file"),
    ];
    for (from, to, expected) in cases {
        let message = refusal(from, to);
        assert!(message.contains(expected), "{message}");
    }
    let reshaped = r#"{"ranks": 3, "format": "lowwater-plan", "version": 7}"#;
    assert_eq!(plan_from_json(reshaped), Err(FormatError::NewerVersion { found: 7 }));
}

#[test]
fn a_malformed_entry_is_named_and_placed() {
    for number in ["-1", "1.5", "18446744073709551616", "1e999", "\"100\"", "null"] {
        let message = refusal(r#""bytes": 100}"#, &format!(r#""bytes": {number}}}"#));
        assert!(message.starts_with("line 6, column "), "{message}");
        assert!(message.contains(r#"tensor "input" (tensors[1].bytes)"#), "{message}");
    }
    let cases = [
        (r#""reads": ["tail"], "#, "", r#"operator "score" (ops[2]): missing field `reads`"#),
        (r#"{"name": "score""#, r#"{"cots": 1, "name": "score""#, r#""score" (ops[2].cots)"#),
        (r#""name": "score", "#, "", "ops[2]: missing field `name`"),
        (r#""outputs""#, r#""output""#, "unknown field `output`"),
    ];
    for (from, to, expected) in cases {
        let message = refusal(from, to);
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn a_cut_or_deeply_nested_file_is_refused() {
    for end in 0..GRAPH_V1.trim_end().len() {
        assert!(matches!(graph_from_json(&GRAPH_V1[..end]), Err(FormatError::Malformed { .. })));
    }
    let nest = "[".repeat(100_000) + &"]".repeat(100_000);
    assert!(refusal(r#"["tail"]"#, &nest).contains("ops[2].reads"));
}

#[test]
fn too_many_operators_are_refused_before_any_is_read() {
    let ops = "{},".repeat(MAX_OPS) + "{}";
    let text = format!(r#"{{"format": "lowwater-graph", "version": 1, "ops": [{ops}]}}"#);
    assert_eq!(graph_from_json(&text).unwrap_err(), GraphError::TooManyOps.into());
}
