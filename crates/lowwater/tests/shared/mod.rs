//! Finds the outside data, for the unit tests and the tests of any crate.

use std::path::{Path, PathBuf};

/// `name` in `../shared/data`. If it is absent the test is to skip, and under CI it fails.
pub fn shared_data(name: &str) -> Option<PathBuf> {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared/data").join(name);
    if !path.exists() {
        assert!(std::env::var_os("CI").is_none(), "{} is missing", path.display());
        eprintln!("skipped: {} is missing", path.display());
        return None;
    }
    Some(path)
}
