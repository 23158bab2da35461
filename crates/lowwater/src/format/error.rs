//! Why a file is refused.

use super::VERSION;
use crate::graph::GraphError;

/// A fault in a file. The caller adds the file's name.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum FormatError {
    /// Broken JSON, or a field that is missing, unknown or of the wrong type.
    #[error("line {line}, column {column}: {cause}")]
    Malformed {
        /// Counted from 1.
        line: usize,
        /// In bytes, counted from 1.
        column: usize,
        /// What is wrong, and in which operator, tensor or field.
        cause: String,
    },
    /// JSON that does not say what it is.
    #[error("not a {expected} file: it lacks \"format\": \"{expected}\"")]
    NoFormat {
        /// The format that was asked for.
        expected: &'static str,
    },
    /// A file of another kind.
    #[error("not a {expected} file: its format is {found:?}")]
    WrongFormat {
        /// The format that was asked for.
        expected: &'static str,
        /// The format that the file names.
        found: String,
    },
    /// The version is absent, or not a positive whole number.
    #[error("the file needs a \"version\" that is a whole number, such as {VERSION}")]
    NoVersion,
    /// A file from a later release.
    #[error("the file has version {found}, and this Lowwater reads up to {VERSION}: upgrade it")]
    NewerVersion {
        /// The file's version.
        found: u64,
    },
    /// A fault in a file of back ends.
    #[error("line {line}: {cause}")]
    Backend {
        /// Counted from 1.
        line: usize,
        /// What is wrong.
        cause: String,
    },
    /// A file of back ends that has none.
    #[error("there is no [[backend]] table")]
    NoBackend,
    /// Well-formed JSON that describes no valid graph.
    #[error(transparent)]
    Graph(#[from] GraphError),
}

impl FormatError {
    pub(super) fn malformed(error: &serde_json::Error, place: Option<String>) -> Self {
        let (line, column) = (error.line(), error.column());
        let message = error.to_string();
        let cause = message
            .trim_end_matches(&format!(" at line {line} column {column}"))
            // An integer past 64 bits reaches serde as a float, so the range is the useful part.
            .replace("expected u64", "expected a whole number from 0 to 2^64 - 1")
            .replace("expected u32", "expected a whole number from 0 to 2^32 - 1");
        let place = place.unwrap_or_else(|| "not a valid JSON object".into());
        Self::Malformed { line, column: column.max(1), cause: format!("{place}: {cause}") }
    }
}
