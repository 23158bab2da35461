//! What all subcommands do alike.

use std::fs;

use crate::Folder;

/// Each command that writes one file, up to that file's name.
const WRITERS: [&str; 5] = [
    "plan graph.json -o",
    "check graph.json --plan plan.json --report",
    "pack buffers.csv -o",
    "mst points.csv -o",
    "cluster points.csv -k 2 -o",
];

fn folder() -> Folder {
    let folder = Folder::new();
    folder.write("buffers.csv", "id,lower,upper,size\na,0,2,4\nb,1,3,4\n");
    folder.write("points.csv", "x,y\n0.5,1\n3,2.5\n1,1\n");
    folder
}

#[test]
fn threads_are_asked_for_alike() {
    let folder = folder();
    let working = ["plan graph.json --sweep", "pack buffers.csv", "mst points.csv"];
    for line in working {
        let [one, three] = [1, 3].map(|n| folder.expect(0, &format!("{line} --threads {n}")));
        assert_eq!(one.stdout, three.stdout);
    }
    for line in working.iter().chain(&["cluster p.csv", "shrink m.tflite -o o", "run m.onnx -o o"])
    {
        for count in ["0", "-1", "1.5"] {
            let refusal = folder.expect(2, &format!("{line} --threads {count}")).stderr;
            assert!(refusal.contains("write a whole number, 1 or more"), "{line}: {refusal}");
        }
    }
}

#[test]
fn an_output_that_cannot_be_written_is_refused_with_the_cause() {
    let folder = folder();
    folder.write("kept", "as it was");
    let kept = folder.0.path().join("kept");
    let mut permissions = kept.metadata().unwrap().permissions();
    permissions.set_readonly(true);
    fs::set_permissions(kept, permissions).unwrap();
    let cases = [("kept", "read-only"), ("absent/out", "does not exist"), ("new/", "is a folder")];
    for line in WRITERS.iter().chain(&["shrink absent.tflite -o"]) {
        for (output, cause) in cases {
            let refusal = folder.expect(2, &format!("{line} {output}")).stderr;
            assert!(refusal.contains(output) && refusal.contains(cause), "{line}: {refusal}");
        }
    }
    assert_eq!(folder.read("kept"), "as it was");
    let refusal = folder.expect(2, "run absent.onnx -o kept/outputs").stderr;
    assert!(refusal.contains("kept: is not a folder"), "{refusal}");
}

#[cfg(unix)]
#[test]
fn a_link_to_a_file_that_is_not_yet_there_is_written_through() {
    let folder = folder();
    let [link, target] = ["link.svg", "target"].map(|name| folder.0.path().join(name));
    std::os::unix::fs::symlink("target", &link).unwrap();
    for line in WRITERS {
        folder.expect(0, &format!("{line} link.svg"));
        assert!(link.is_symlink(), "{line}");
        fs::remove_file(&target).unwrap();
    }
    for line in ["plan graph.json -o target --report", "mst points.csv -o target --plot"] {
        let refusal = folder.expect(2, &format!("{line} link.svg")).stderr;
        assert!(refusal.contains("is also the output"), "{line}: {refusal}");
    }
}

#[cfg(unix)]
#[test]
fn a_model_to_run_may_come_from_a_pipe() {
    use std::io::Write;

    let folder = folder();
    let header = "{'descr': '<f4', 'fortran_order': False, 'shape': (1, 4)}\n";
    let start = [&b"\x93NUMPY\x01\x00"[..], &[header.len() as u8, 0], header.as_bytes()].concat();
    folder.write("x.npy", [&start[..], &[0; 16]].concat());
    let (reader, mut writer) = std::io::pipe().unwrap();
    writer.write_all(include_bytes!("../../../lowwater-onnx/tests/fixtures/doubled.onnx")).unwrap();
    drop(writer);
    let mut command = folder.command("run /dev/stdin --input x=x.npy -o outputs");
    let output = command.stdin(reader).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}
