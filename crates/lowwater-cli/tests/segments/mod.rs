//! `lowwater plan --backends`.

use serde_json::{Value, json};

use crate::Folder;

const LINE: &str = "plan chain.json --backends backends.toml";

fn with_backends(text: &str) -> Folder {
    let kinds = ["conv", "relu", "sort", "conv", "pool", "conv", "relu"];
    let tensor = |index| json!({"name": format!("t{index}"), "bytes": 10, "shape": ["n", 5]});
    let op = |(index, kind)| {
        let [read, write] = [index, index + 1].map(|index| format!("t{index}"));
        json!({"name": format!("{kind}{index}"), "kind": kind, "reads": [read], "writes": [write]})
    };
    let graph = json!({
        "format": "lowwater-graph", "version": 1, "outputs": ["t7"],
        "tensors": (0..=kinds.len()).map(tensor).collect::<Vec<_>>(),
        "ops": kinds.iter().enumerate().map(op).collect::<Vec<_>>(),
    });
    let folder = Folder::new();
    folder.write("chain.json", graph.to_string());
    folder.write("backends.toml", text);
    folder
}

#[test]
fn back_ends_choose_in_turn_and_the_host_has_reasons() {
    let folder = with_backends(
        r#"
        [[backend]]
        name = "npu"
        supported = ["conv", "relu"]
        device = { type = "npu" }
        min_size = 2
        batch = { default_max = 8 }

        [[backend]]
        name = "dsp"
        unsupported = ["sort"]
        barred_from_exit = ["pool"]
        "#,
    );
    let answer = folder.expect(0, &format!("{LINE} --json")).json();
    let found = &answer["segmentations"][0];
    let on_npu = |ops| json!({"backend": "npu", "ops": ops, "device": {"type": "npu"}, "batch": "n", "max_batch": 8});
    let on_dsp =
        json!({"backend": "dsp", "ops": ["conv3"], "device": {}, "batch": null, "max_batch": null});
    let segments = json!([on_npu(["conv0", "relu1"]), on_dsp, on_npu(["conv5", "relu6"])]);
    assert_eq!(found["segments"], segments);
    assert_eq!(found["cut_bytes"], 60);
    assert_eq!(found["host"][0]["reasons"], json!(["unsupported", "unsupported"]));
    assert_eq!(found["host"][1]["reasons"], json!(["unsupported", "on_boundary"]));
    let summary = folder.expect(0, LINE).stdout;
    assert!(summary.contains("4 operators in 2 segments"), "{summary}");
    assert!(summary.contains("lacking sort costs 1 split"), "{summary}");
}

#[test]
fn a_bad_file_is_named_with_its_line_and_cause() {
    let start = "[[backend]]\nname = 'a'\n";
    let cases = [
        (String::new(), "there is no [[backend]] table"),
        (format!("{start}suported = []"), "line 3: unknown field `suported`"),
        (format!("{start}supported = []\nmin_size = -1"), "line 4: invalid value"),
        (format!("{start}supported = ["), "line 3: "),
        (start.into(), "line 1: back end \"a\" needs exactly one of"),
        (format!("{start}supported = []\n").repeat(2), "line 4: back end \"a\" is declared twice"),
    ];
    for (text, cause) in cases {
        let complaint = with_backends(&text).expect(2, LINE).stderr;
        assert!(complaint.contains(&format!("backends.toml: {cause}")), "{complaint}");
    }
}

#[test]
fn the_plan_cannot_replace_the_back_ends_file() {
    let text = "[[backend]]\nname = 'a'\nunsupported = []";
    let folder = with_backends(text);
    folder.expect(2, &format!("{LINE} -o backends.toml"));
    assert_eq!(folder.read("backends.toml"), text);
}

fn edit(folder: &Folder, name: &str, change: impl Fn(&mut Value)) {
    let mut file = serde_json::from_str(&folder.read(name)).unwrap();
    change(&mut file);
    folder.write(name, file.to_string());
}

#[test]
fn the_plan_has_pools_and_copies_that_the_checker_sees() {
    let folder = with_backends("[[backend]]\nname = 'npu'\nunsupported = ['sort']");
    let planned = folder.expect(0, &format!("{LINE} -o plan.json --json")).json();
    assert_eq!(planned["ranks"][0]["pool_bytes"], json!({"": 20, "npu": 20}));
    let good = folder.read("plan.json");
    let schedule = "copy to t0@npu#0, conv0, relu1, copy to t2@host, sort2, copy to t3@npu#1, \
        conv3, pool4, conv5, relu6, copy to t7";
    let schedule: Value = schedule.split(", ").collect();
    assert_eq!(serde_json::from_str::<Value>(&good).unwrap()["ranks"][0]["schedule"], schedule);
    let check = "check chain.json --plan plan.json";
    folder.expect(0, check);

    let changes: [(fn(&mut Value), _); 4] = [
        (|rank| drop(rank["schedule"].as_array_mut().unwrap().remove(3)), "before \"copy to t2"),
        (|rank| rank["placements"][1]["pool"] = "".into(), "may not go in pool"),
        (|rank| rank["segments"][0]["ops"][0] = "relu1".into(), "listed twice"),
        (|rank| rank["segments"] = json!([]), "is not in the graph"),
    ];
    for (change, fault) in changes {
        folder.write("plan.json", &good);
        edit(&folder, "plan.json", |plan| change(&mut plan["ranks"][0]));
        let complaint = folder.expect(1, check).stderr;
        assert!(complaint.contains(fault), "{complaint}");
    }
}

#[test]
fn ranks_keep_one_order_of_collectives_on_the_host() {
    let folder = with_backends("[[backend]]\nname = 'npu'\nunsupported = []");
    let tensors = ["a", "b", "c", "d"].map(|name| json!({"name": name, "bytes": 8}));
    for (name, [first, second]) in [("0.json", [1, 2]), ("1.json", [2, 1])] {
        let graph = json!({
            "format": "lowwater-graph", "version": 1, "tensors": tensors, "outputs": ["d"],
            "ops": [
                {"name": "make", "reads": [], "writes": ["a", "b"]},
                {"name": "one", "reads": ["a"], "writes": ["c"], "collective": {"key": first, "wait": "wait"}},
                {"name": "wait", "reads": ["c"], "writes": []},
                {"name": "two", "reads": ["b"], "writes": [], "collective": {"key": second}},
                {"name": "use", "reads": ["c"], "writes": ["d"]},
            ],
        });
        folder.write(name, graph.to_string());
    }
    let line = "plan 0.json 1.json --backends backends.toml -o plan.json --json";
    let host = &folder.expect(0, line).json()["segmentations"][1]["host"];
    assert_eq!(host.as_array().unwrap().len(), 3);
    let checked = folder.expect(0, "check 0.json 1.json --plan plan.json").stdout;
    assert!(checked.contains("cannot deadlock"));
    assert!(folder.read("plan.json").contains("edges"));
}
