//! The crate's modules import in one direction.

use std::path::Path;

/// Each may import only those before it.
const LAYERS: [&str; 12] = [
    "size",
    "work",
    "graph",
    "plan",
    "check",
    "schedule",
    "arena",
    "segment",
    "collectives",
    "deploy",
    "format",
    "job",
];

/// The first name of each `crate::` path in the code under `path`, tests and comments aside.
fn imports(path: &Path) -> Vec<String> {
    if path.file_stem().is_some_and(|name| name == "tests") {
        return Vec::new();
    }
    if let Ok(entries) = path.read_dir() {
        return entries.flat_map(|entry| imports(&entry.unwrap().path())).collect();
    }
    let text = std::fs::read_to_string(path).unwrap();
    let code = text.split("#[cfg(test)]\nmod tests {").take(1).flat_map(str::lines);
    let paths = code
        .filter(|line| !line.trim_start().starts_with("//"))
        .flat_map(|line| line.split("crate::").skip(1));
    paths.map(|rest| rest.chars().take_while(|c| c.is_alphanumeric()).collect()).collect()
}

#[test]
fn no_module_imports_a_later_one() {
    for (index, name) in LAYERS.iter().enumerate() {
        let folder = Path::new("src").join(name);
        let path = if folder.is_dir() { folder } else { folder.with_extension("rs") };
        for import in imports(&path) {
            assert!(LAYERS[..=index].contains(&&*import), "{name} imports crate::{import}");
        }
    }
}
