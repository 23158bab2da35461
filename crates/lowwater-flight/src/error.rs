//! Why dumps allow no verdict.

use std::fmt::Display;
use std::path::Path;

/// A damaged dump, or dumps that are not those of one whole job.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Error(pub(crate) String);

impl Error {
    pub(crate) fn in_file(path: &Path, cause: impl Display) -> Self {
        Self(format!("{}: {cause}", path.display()))
    }

    pub(crate) fn different_jobs(paths: [&Path; 2], cause: String) -> Self {
        let [a, b] = paths.map(Path::display);
        Self(format!("{a} and {b} are from different jobs: {cause}"))
    }
}
