//! `--device gpu`, on a card if there is one and in software if not.

use std::path::Path;
use std::process::{Command, Output};

fn lowwater(line: &str, file: &Path, variables: &[(&str, &str)]) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_lowwater"));
    command.args(line.split(' ')).arg(file).envs(variables.iter().copied()).output().unwrap()
}

fn go_without(reason: &str) {
    assert!(std::env::var_os("CI").is_none(), "{reason}");
    eprintln!("skipped: {reason}");
}

#[test]
fn real_points_give_the_files_of_the_cpu() {
    let data = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared/data/points");
    if !data.exists() {
        return go_without(&format!("{} is absent", data.display()));
    }
    let works = |adapter: &&str| {
        let file = data.join("arborx_golden.csv");
        lowwater("mst --device gpu", &file, &[("LOWWATER_GPU", adapter)]).status.success()
    };
    let Some(adapter) = ["", "llvmpipe"].into_iter().find(works) else {
        return go_without("no Vulkan adapter works");
    };
    let folder = tempfile::tempdir().unwrap();
    for name in ["arborx_golden.csv", "hdbscan_clusterable.csv", "us_airports.csv"] {
        for line in ["mst", "mst -k 15", "cluster -k 5", "mst -k 5 --metric cosine"] {
            let [cpu, gpu] = ["cpu", "gpu"].map(|device| {
                let table = folder.path().join(format!("{device}.csv"));
                let line = format!("{line} --device {device} -o {}", table.display());
                let output = lowwater(&line, &data.join(name), &[("LOWWATER_GPU", adapter)]);
                assert!(output.status.success(), "{name}: {output:?}");
                std::fs::read(table).unwrap()
            });
            assert!(cpu == gpu, "{name}: {line}");
        }
    }
}

#[test]
fn no_adapter_is_an_error_and_no_run_on_the_cpu() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("points.csv");
    std::fs::write(&file, "x,y\n0.5,1\n2,3.5\n").unwrap();
    let drivers = folder.path().join("absent.json");
    let drivers = drivers.to_str().unwrap();
    let variables = [("VK_DRIVER_FILES", drivers), ("VK_ICD_FILENAMES", drivers)];
    let output = lowwater("mst --device gpu", &file, &variables);
    assert_eq!(output.status.code(), Some(2));
    assert!(String::from_utf8_lossy(&output.stderr).contains("there is no Vulkan adapter"));
}
