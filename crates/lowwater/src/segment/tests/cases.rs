//! The shared cases, each with its exhaustive optimum.

use serde_json::{Value, from_value, json};

use super::oracle::Instance;
use crate::graph::{Device, Graph};
use crate::segment::{BatchRules, Rules, Support};
use crate::shared::shared_data;

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn instance(case: &Value) -> Instance {
    let (mut tensors, mut ops, mut support) = (Vec::new(), Vec::new(), Vec::new());
    for node in list(&case["nodes"]) {
        let id = &node["id"];
        let dim = |size: &Value| match size.as_i64().unwrap() {
            -1 => Value::Null,
            symbol @ ..-1 => json!(symbol.to_string()),
            size => json!(size),
        };
        let shape: Option<Vec<_>> = node["shape"].as_array().map(|s| s.iter().map(dim).collect());
        tensors.push(json!({"name": id, "bytes": 4, "shape": shape}));
        if node["kind"] == "input" {
            continue;
        }
        let sources = |edges: &str| -> Vec<_> {
            list(&case[edges]).iter().filter(|edge| edge[1] == *id).map(|edge| &edge[0]).collect()
        };
        ops.push(json!({
            "name": id, "reads": sources("edges"), "writes": [id], "after": sources("order_edges"),
            "device": node.get("device").unwrap_or(&json!({})), "max_batch": node["max_batch"],
            "broadcasts": node["kind"] == "broadcast", "trivial": node["kind"] == "noop",
        }));
        let is_in = |field: &str| list(&case[field]).contains(id);
        support.push(Support {
            accepted: is_in("supported"),
            barred_from_entry: is_in("no_outside_input"),
            barred_from_exit: is_in("no_outside_output"),
        });
    }
    let options = &case["options"];
    let rules = Rules {
        device: Device { kind: Some("gpu".into()), index: None },
        min_size: options["min_size"].as_u64().unwrap_or(2) as usize,
        max_segments: Some(options["max_segments"].as_u64().unwrap_or(20) as usize),
        batch: (options["one_batch_per_segment"] == true).then_some(BatchRules {
            static_inner_dims: options["static_inner_dims"] == true,
            merge_unknown: true,
            default_max: None,
        }),
    };
    let spec = from_value(json!({"tensors": tensors, "ops": ops, "outputs": []})).unwrap();
    Instance { graph: Graph::new(spec).unwrap(), support, rules }
}

#[test]
fn every_shared_case_is_legal_and_matches_the_best() {
    let Some(path) = shared_data("cases/segments.json") else { return };
    let text = std::fs::read_to_string(path).unwrap();
    let file: Value = serde_json::from_str(&text).unwrap();
    for case in file["cases"].as_array().unwrap() {
        let (instance, best) = (instance(case), &case["best"]);
        let (covered, segments, _) = instance.solve().1;
        let expected = json!([best["covered"], best["segments"]]);
        assert_eq!(json!([covered.0, segments]), expected, "{}", case["name"]);
        if let Some(illegal) = case["illegal_example"].as_array() {
            let label = |name: &str| illegal.iter().position(|s| list(s).contains(&json!(name)));
            let labels = instance.graph.spec().ops.iter().map(|op| label(&op.name)).collect();
            assert_eq!(instance.judge(&labels), None, "{}", case["name"]);
        }
    }
}
