//! The command as a user runs it.

mod alike;
mod explain;
mod pack;
mod ranks;
mod segments;
#[path = "../../lowwater/tests/shared/mod.rs"]
mod shared;
mod showing;

use std::fs;
use std::process::{Command, Stdio};

use serde_json::Value;
use shared::shared_data;
use tempfile::TempDir;

const GRAPH: &str = include_str!("../../lowwater/tests/fixtures/graph-v1.json");
const PLAN: &str = include_str!("../../lowwater/tests/fixtures/plan-v1.json");

/// A working folder that starts with `graph.json` and `plan.json`.
struct Folder(TempDir);

struct Run {
    status: i32,
    stdout: String,
    stderr: String,
}

impl Folder {
    fn new() -> Self {
        let folder = Self(TempDir::new().unwrap());
        folder.write("graph.json", GRAPH);
        folder.write("plan.json", PLAN);
        folder
    }

    fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.0.path().join(name), contents).unwrap();
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.0.path().join(name)).unwrap()
    }

    fn command(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_lowwater"));
        command.args(line.split_whitespace()).current_dir(self.0.path());
        command
    }

    #[track_caller]
    fn expect(&self, status: i32, line: &str) -> Run {
        let output = self.command(line).output().unwrap();
        let [stdout, stderr] =
            [output.stdout, output.stderr].map(|b| String::from_utf8(b).unwrap());
        let run = Run { status: output.status.code().unwrap(), stdout, stderr };
        assert_eq!(run.status, status, "{line}: {}", run.stderr);
        assert_eq!(run.stderr.is_empty(), status == 0, "{line}: {}", run.stderr);
        run
    }
}

impl Run {
    fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap()
    }
}

#[test]
fn a_written_plan_passes_the_check() {
    let folder = Folder::new();
    for budget in ["2.5kB", "80%", "min"] {
        let line = format!("plan graph.json graph.json --budget {budget} -o plan.json --json");
        let planned = folder.expect(0, &line).json();
        let checked =
            folder.expect(0, "check graph.json graph.json --plan plan.json --json").json();
        assert_eq!(planned["ranks"][1]["plain_peak_bytes"], 3114);
        assert_eq!(planned["ranks"][1]["peak_bytes"], 2114, "{budget}");
        assert_eq!(checked["ranks"][1]["peak_bytes"], 2114, "{budget}");
    }
    assert_eq!(fs::read_dir(folder.0.path()).unwrap().count(), 2, "no draft is left");
}

#[test]
fn a_budget_too_small_gives_one_that_works_and_writes_nothing() {
    let folder = Folder::new();
    let refused = folder.expect(1, "plan graph.json --budget 100 -o plan.json --json");
    assert!(refused.stderr.contains("graph.json: cannot fit"), "{}", refused.stderr);
    assert_eq!(folder.read("plan.json"), PLAN);
    let least = &refused.json()["ranks"][0]["least_bytes"];
    folder.expect(0, &format!("plan graph.json --budget {least}"));
}

#[test]
fn the_least_budget_works_as_it_is_printed() {
    let folder = Folder::new();
    let graph = r#"{"format": "lowwater-graph", "version": 1, "POOLS": [],
        "tensors": [{"name": "a", "bytes": 1048640}],
        "ops": [{"name": "make", "reads": [], "writes": ["a"]}]}"#;
    for pools in ["", r#""pools": [{"name": "sram"}],"#] {
        folder.write("graph.json", graph.replace(r#""POOLS": [],"#, pools));
        let refusal = folder.expect(1, "plan graph.json --budget 1").stderr;
        assert!(refusal.contains("works is 1.01 MiB (1048640 bytes)"), "{refusal}");
        folder.expect(0, "plan graph.json --budget 1.01MiB");
    }
}

#[test]
fn a_graph_with_no_operators_has_no_peak() {
    let folder = Folder::new();
    let graph = r#"{"format": "lowwater-graph", "version": 1,
        "tensors": [{"name": "a", "bytes": 64}], "ops": [], "outputs": ["a"]}"#;
    folder.write("graph.json", graph);
    for line in ["plan graph.json --budget 0 -o plan.json", "check graph.json --plan plan.json"] {
        assert_eq!(folder.expect(0, &format!("{line} --json")).json()["ranks"][0]["peak_bytes"], 0);
    }
}

#[test]
fn checkpoints_are_listed_with_their_modules() {
    let folder = Folder::new();
    folder.write("kept.json", GRAPH.replace("\"repeatable\": true", "\"repeatable\": false"));
    let summary = folder.expect(0, "plan kept.json --strategy checkpoints -o plan.json").stdout;
    assert!(summary.contains("active, from relu in body.1"), "{summary}");
    folder.expect(0, "check kept.json --plan plan.json");
}

#[test]
fn a_variable_is_not_an_input_to_keep() {
    let folder = Folder::new();
    let graph = r#"{"format": "lowwater-graph", "version": 1, "outputs": ["y", "v2"],
        "tensors": [{"name": "x", "bytes": 64}, {"name": "y", "bytes": 64, "reuses": ["x"]},
            {"name": "v0", "bytes": 16}, {"name": "v1", "bytes": 16, "overwrites": "v0"},
            {"name": "v2", "bytes": 16, "overwrites": "v1"}],
        "ops": [{"name": "a", "reads": ["x"], "writes": ["y", "v1"]},
            {"name": "b", "reads": [], "writes": ["v2"]}]}"#;
    folder.write("graph.json", graph);
    for (option, arena) in [("", 80), ("--keep-inputs", 144)] {
        let answer = folder.expect(0, &format!("plan graph.json --json {option}")).json();
        assert_eq!(answer["ranks"][0]["arena_bytes"], arena, "{option}");
    }
}

#[test]
fn a_wrong_plan_is_a_sound_no() {
    let folder = Folder::new();
    folder.write("plan.json", PLAN.replace("2114", "2113"));
    let run = folder.expect(1, "check graph.json --plan plan.json --json");
    assert!(run.stderr.contains(r#"step 4: operator "shrink""#), "{}", run.stderr);
    assert_eq!(run.json()["ok"], false);
}

#[test]
fn bad_input_names_its_cause() {
    let folder = Folder::new();
    folder.write("negative.json", GRAPH.replace("\"cost\": 30", "\"cost\": -30"));
    folder.write("binary.json", [0x80, 0xff, 0]);
    folder.write("model.pt", [0x80, 0xff, 0]);
    let cases = [
        ("plan absent.json", "absent.json: "),
        ("plan binary.json", "binary.json: not UTF-8 text"),
        ("plan model.pt", "any name but .onnx or .tflite is read as a graph file"),
        ("plan plan.json", "plan.json: not a lowwater-graph file"),
        ("plan negative.json", r#"negative.json: line 19, column 38: operator "linear""#),
        ("check graph.json --plan graph.json", "not a lowwater-plan file"),
        ("check graph.json graph.json --plan plan.json", "needs one model for each rank"),
        ("plan graph.json --sweep --time-limit 1", "cannot be used with"),
        ("plan graph.json --budget -1GiB", "negative"),
        ("plan graph.json --budget 99EiB", "overflows"),
        ("plan graph.json --budget nan%", "a percentage is"),
        ("plan graph.json --time-limit -1", "number of seconds"),
        ("plan graph.json -o absent/plan.json", "absent/plan.json: cannot write"),
        ("plan graph.json -o .", "is a folder"),
        ("plan graph.json -o ./graph.json", "is also an input"),
        ("plan", "<MODEL>"),
    ];
    for (line, expected) in cases {
        let run = folder.expect(2, line);
        assert!(run.stderr.contains(expected) && run.stdout.is_empty(), "{line}: {}", run.stderr);
    }
    assert_eq!(folder.read("graph.json"), GRAPH);
    assert_eq!(folder.expect(2, "plan absent.json --json").json()["ok"], false);
}

#[cfg(unix)]
#[test]
fn a_link_to_an_input_is_not_written_through() {
    let folder = Folder::new();
    std::os::unix::fs::symlink("graph.json", folder.0.path().join("link.json")).unwrap();
    folder.expect(2, "plan graph.json -o link.json");
    folder.expect(2, "plan link.json -o graph.json");
    assert_eq!(folder.read("graph.json"), GRAPH);
}

#[test]
fn files_saved_on_windows_open() {
    let folder = Folder::new();
    let marked = |text: &str| format!("\u{feff}{}", text.replace('\n', "\r\n"));
    folder.write("graph.json", marked(GRAPH));
    let wide: Vec<u8> = marked(PLAN).encode_utf16().flat_map(u16::to_le_bytes).collect();
    folder.write("plan.json", wide);
    folder.expect(0, "check graph.json --plan plan.json");
}

#[test]
fn control_characters_in_names_stay_text() {
    let folder = Folder::new();
    let rename = |text: &str| text.replace("shrink", r"\u001b[2J\n\u009b");
    folder.write("graph.json", rename(GRAPH));
    folder.write("plan.json", rename(PLAN));
    let summary = folder.expect(0, "check graph.json --plan plan.json").stdout;
    assert!(summary.contains(r"\u001b[2J\u000a\u009b"), "{summary:?}");
    let refused = folder.expect(1, "plan graph.json --budget 1 --json");
    assert!(!refused.stderr.contains(['\u{1b}', '\u{9b}']), "{:?}", refused.stderr);
    assert_eq!(refused.json()["ok"], false);
}

#[test]
fn a_closed_pipe_is_no_failure() {
    let folder = Folder::new();
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let mut command = folder.command("check graph.json --plan plan.json");
    let output = command.stdout(writer).stderr(Stdio::piped()).output().unwrap();
    assert_eq!((output.status.code(), output.stderr.len()), (Some(0), 0));
}
