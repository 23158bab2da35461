//! Jobs with known answers.

use serde_json::{Value, json};

use super::jobs::{order, plan_of};
use crate::check::{check_ranks, replay};
use crate::collectives::{JobError, keep_given_order};
use crate::graph::{Graph, GraphError, OpId};
use crate::shared::shared_data;

fn items(list: &Value) -> &[Value] {
    list.as_array().unwrap()
}

/// Gives each operator an output of its own name, of 10 bytes unless `tensors` declares it.
fn try_graph(mut ops: Value, mut tensors: Vec<Value>) -> Result<Graph, GraphError> {
    for op in ops.as_array_mut().unwrap() {
        op["writes"] = json!([op["name"]]);
        op["reads"] = op.get("reads").cloned().unwrap_or(json!([]));
        if tensors.iter().all(|tensor| tensor["name"] != op["name"]) {
            tensors.push(json!({"name": op["name"], "bytes": 10}));
        }
    }
    let spec = json!({"tensors": tensors, "ops": ops, "outputs": []});
    Graph::new(serde_json::from_value(spec).unwrap())
}

fn graph(ops: Value) -> Graph {
    try_graph(ops, Vec::new()).unwrap()
}

fn graph_of_case(rank: &Value, groups: &Value) -> Graph {
    let op = |node: &Value| {
        let inputs = items(&rank["edges"]).iter().filter(|edge| edge[1] == node["id"]);
        let collective = node.get("key").map(|key| {
            let group = node["group"].as_str().map(|name| &groups[name]);
            json!({"key": key, "group": group,
                   "op": node["op"], "elements": node["elements"], "dtype": node["dtype"]})
        });
        let reads: Vec<_> = inputs.map(|edge| &edge[0]).collect();
        json!({"name": node["id"], "reads": reads, "collective": collective})
    };
    graph(items(&rank["nodes"]).iter().map(op).collect())
}

#[test]
fn the_shared_cases_give_their_expected_results() {
    let Some(path) = shared_data("cases/collectives.json") else { return };
    let text = std::fs::read_to_string(path).unwrap();
    let file: Value = serde_json::from_str(&text).unwrap();
    for case in items(&file["cases"]) {
        let job: Vec<_> =
            items(&case["ranks"]).iter().map(|it| graph_of_case(it, &case["groups"])).collect();
        let graphs: Vec<_> = job.iter().collect();
        let found = match order(&graphs) {
            Ok(order) => {
                let named = job.iter().zip(&order.edges).map(|(graph, edges)| {
                    let name = |op| &graph.op_spec(op).name;
                    let mut edges: Vec<_> = edges.iter().map(|edge| edge.map(name)).collect();
                    edges.sort();
                    edges
                });
                let edges: Vec<_> = named.collect();
                json!({"result": "ok", "order": order.keys, "control_edges": edges})
            }
            Err(JobError::Unsafe(faults)) => {
                let plans: Vec<_> = job.iter().map(|it| plan_of(it, it.plain_order())).collect();
                assert!(check_ranks(&graphs, &plans).is_err(), "{}", case["name"]);
                json!({"result": json!(faults[0])["kind"], "keys": faults[0].keys()})
            }
            Err(other) => panic!("{}: {other}", case["name"]),
        };
        for (field, expected) in case["expected"].as_object().unwrap() {
            assert_eq!(&found[field], expected, "{}", case["name"]);
        }
    }
}

#[test]
fn the_pass_and_the_checker_both_name_each_disagreement() {
    let cases = [
        (json!([[{"key": 1}, {"key": 1}]]), "duplicate key"),
        (json!([[{"key": 1}], [], [{"key": 1}]]), "never joined by rank 1"),
        (json!([[{"key": 1}, {"key": 2}], [{"key": 2}]]), "never joined by rank 1"),
        (json!([[{"key": 1, "group": [0, 2]}], []]), "no graph was given for rank 2"),
        (json!([[{"key": 1, "group": [1]}], []]), "a group without that rank"),
        (json!([[{"key": 1, "group": [0]}], [{"key": 1, "group": [1]}]]), "group mismatch"),
        (json!([[{"key": 1, "op": "sum"}], [{"key": 1, "op": "max"}]]), "operation mismatch"),
        (json!([[{"key": 1, "elements": 0}], [{"key": 1, "elements": 1}]]), "size mismatch"),
        (
            json!([[{"key": 1}], [{"key": 1, "dtype": "f32"}], [{"key": 1, "dtype": "i32"}]]),
            "type mismatch",
        ),
    ];
    for (ranks, expected) in cases {
        let op = |(index, call)| json!({"name": format!("call{index}"), "collective": call});
        let rank = |calls| graph(items(calls).iter().enumerate().map(op).collect());
        let job: Vec<_> = items(&ranks).iter().map(rank).collect();
        let graphs: Vec<_> = job.iter().collect();
        let plans: Vec<_> = job.iter().map(|it| plan_of(it, it.plain_order())).collect();
        let by_pass = order(&graphs).expect_err(expected).to_string();
        let by_checker = check_ranks(&graphs, &plans).expect_err(expected).to_string();
        assert!(by_pass.contains(expected), "{by_pass}");
        assert!(by_checker.contains(expected), "{by_checker}");
    }
}

fn peak(graph: &Graph, schedule: &[usize]) -> Result<u64, String> {
    let schedule: Vec<_> = schedule.iter().copied().map(OpId::new).collect();
    replay(graph, &schedule).map(|proof| proof.peak_bytes).map_err(|error| error.to_string())
}

#[test]
fn an_asynchronous_collective_holds_its_buffers_until_its_wait() {
    let ops = json!([
        {"name": "make", "repeatable": true},
        {"name": "start", "reads": ["make"], "collective": {"key": 1, "wait": "finish"}},
        {"name": "overlap", "workspace": 100},
        {"name": "finish"},
        {"name": "use", "reads": ["start"]},
    ]);
    let copying = graph(ops.clone());
    assert_eq!(peak(&copying, &[0, 1, 2, 3, 4]), Ok(130));
    assert_eq!(peak(&copying, &[0, 1, 3, 2, 4]), Ok(120));
    assert!(peak(&copying, &[0, 1, 2, 4, 3]).unwrap_err().contains(r#"come after "finish""#));
    assert!(peak(&copying, &[0, 1, 2, 0, 3, 4]).unwrap_err().contains("not repeatable"));
    let in_place = vec![json!({"name": "start", "bytes": 10, "overwrites": "make"})];
    assert_eq!(peak(&try_graph(ops.clone(), in_place).unwrap(), &[0, 1, 2, 3, 4]), Ok(120));
    let clobbering = vec![json!({"name": "overlap", "bytes": 10, "overwrites": "make"})];
    assert!(peak(&try_graph(ops, clobbering).unwrap(), &[0, 1, 2, 3, 4]).is_err());
}

#[test]
fn a_malformed_collective_is_refused() {
    let cases = [
        (json!({"key": 1, "group": []}), "is empty or names a rank twice"),
        (json!({"key": 1, "group": [1, 0, 1]}), "is empty or names a rank twice"),
        (json!({"key": 1, "wait": "later"}), "which is not an operator"),
        (json!({"key": 1, "wait": "sum"}), "which is a collective"),
    ];
    for (collective, expected) in cases {
        let error = try_graph(json!([{"name": "sum", "collective": collective}]), Vec::new());
        assert!(error.unwrap_err().to_string().contains(expected), "{expected}");
    }
}

#[test]
fn a_rank_planned_alone_can_keep_its_given_order() {
    let free = graph(json!([
        {"name": "a", "collective": {"key": 1}}, {"name": "b", "collective": {"key": 2}},
    ]));
    assert!(peak(&free, &[1, 0]).is_ok());
    assert!(peak(&keep_given_order(free), &[1, 0]).is_err());
}
