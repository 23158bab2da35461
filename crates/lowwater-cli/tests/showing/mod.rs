//! `--report` and `--sweep`. The Python tests open the pages in a browser.

use serde_json::{Value, json};

use crate::Folder;

/// The data that a page draws.
fn data(folder: &Folder, name: &str) -> Value {
    let page = folder.read(name);
    let (_, rest) = page.split_once(r#"type="application/json">"#).unwrap();
    serde_json::from_str(rest.split_once("</script>").unwrap().0).unwrap()
}

#[test]
fn plan_and_check_write_the_same_page() {
    let folder = Folder::new();
    folder.expect(0, "plan graph.json --budget 80% -o plan.json --report planned.html");
    folder.expect(0, "check ./graph.json --plan plan.json --report checked.html");
    assert_eq!(folder.read("planned.html"), folder.read("checked.html"));
    let answer = &data(&folder, "planned.html")["views"][0]["answer"];
    assert_eq!([&answer["plainPeak"], &answer["peak"]], ["3114", "2114"]);
}

#[test]
fn a_missed_budget_is_shown_with_the_least_plan() {
    let folder = Folder::new();
    let line = "plan graph.json graph.json --budget 100 --sweep -o plan.json --report page.html";
    assert!(folder.expect(1, line).stdout.contains("2.07 KiB"));
    assert_eq!(folder.read("plan.json"), crate::PLAN);
    let data = data(&folder, "page.html");
    let answer = &data["views"][0]["answer"];
    assert_eq!([&answer["budget"], &answer["peak"]], ["100", "2114"]);
    assert_eq!(data["ranks"][1]["view"], 0, "ranks that are alike share their data");
}

#[test]
fn a_report_replaces_no_other_file_of_the_command() {
    let folder = Folder::new();
    for line in [
        "plan graph.json --report graph.json",
        "plan graph.json --report new.json -o ./new.json",
        "check graph.json --plan plan.json --report plan.json",
    ] {
        folder.expect(2, line);
    }
    assert_eq!([folder.read("graph.json"), folder.read("plan.json")], [crate::GRAPH, crate::PLAN]);
}

#[test]
fn the_least_budget_of_a_job_may_need_another_order() {
    let folder = Folder::new();
    let rank = json!({
        "format": "lowwater-graph", "version": 1,
        "tensors": [{"name": "a", "bytes": 100}, {"name": "b", "bytes": 100}],
        "ops": [
            {"name": "make1", "reads": [], "writes": ["a"]},
            {"name": "make2", "reads": [], "writes": ["b"], "after": ["make1"]},
            {"name": "sum2", "reads": ["b"], "writes": [], "collective": {"key": 2}},
            {"name": "sum1", "reads": ["a"], "writes": [], "collective": {"key": 1}},
        ],
    });
    folder.write("rank.json", rank.to_string());
    let answer = folder.expect(0, "plan rank.json rank.json --sweep --json").json();
    let budgets = answer["sweep"].as_array().unwrap().iter().map(|point| &point["budget_bytes"]);
    assert_eq!(Vec::from_iter(budgets), [100, 200]);
    assert_eq!(answer["ranks"][0]["peak_bytes"], 200);
    folder.expect(0, "plan rank.json rank.json --budget 100");
}
