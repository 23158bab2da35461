//! `lowwater explain`, on files. The crate `lowwater-flight` tests the verdicts.

use serde_json::json;

use crate::Folder;

/// One rank's dump of one `all_reduce`.
fn dump(elements: u64, state: &str) -> String {
    let entry = json!({
        "record_id": 0, "process_group": ["0", ""], "collective_seq_id": 1, "p2p_seq_id": 0,
        "profiling_name": "nccl:all_reduce", "input_sizes": [[elements]], "output_sizes": [],
        "input_dtypes": ["Float"], "state": state, "retired": state == "completed",
        "time_created_ns": elements,
    });
    json!({"version": "2.10", "entries": [entry], "pg_config": {"0": {"ranks": "[0, 1]"}}})
        .to_string()
}

#[test]
fn a_hang_and_wrong_data_both_exit_with_1() {
    let folder = Folder::new();
    for (state, headline) in [("started", "The job hangs."), ("completed", "data may be wrong")] {
        folder.write("t_0", dump(4, state));
        folder.write("t_1", format!("\u{feff}{}", dump(8, state)));
        let run = folder.expect(1, "explain t_1 t_0");
        assert!(run.stdout.contains(headline) && run.stderr.contains("mismatch of size"));
        assert_eq!(folder.expect(1, "explain t_0 t_1 --json").json()["hang"], state == "started");
    }
}

#[test]
fn bad_dumps_name_their_file_and_cause() {
    let (folder, text) = (Folder::new(), dump(4, "started"));
    folder.write("t_0", &text);
    folder.write("copy_0", &text);
    folder.write("cut_0", &text[..text.len() / 2]);
    folder.write("negative_0", text.replace("[[4]]", "[[-4]]"));
    folder.write("future_0", text.replace("2.10", "3.0"));
    folder.write("pickle_0", [0x80, 2, b'}']);
    folder.write("off_0", r#"{"version": "2.10", "pg_config": {}}"#);
    let cases = [
        ("t_0", "the dump is missing for rank 1"),
        ("t_0 copy_0", "both are named for rank 0"),
        ("cut_0", "cut_0: not a whole Flight Recorder dump"),
        ("graph.json", "graph.json: not a whole Flight Recorder dump"),
        ("negative_0", "entries[0].input_sizes[0][0]"),
        ("future_0", r#"has version "3.0""#),
        ("pickle_0", "pickle_0: not a whole Flight Recorder dump in a pickle"),
        ("off_0", "no dump has any record"),
        ("absent_0", "absent_0: "),
    ];
    for (files, expected) in cases {
        let run = folder.expect(2, &format!("explain {files}"));
        assert!(run.stderr.contains(expected) && run.stdout.is_empty(), "{files}: {}", run.stderr);
    }
}
