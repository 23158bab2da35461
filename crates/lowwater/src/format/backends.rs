//! The TOML file that describes back ends.

use std::collections::HashSet;

use serde::Deserialize;
use toml::Spanned;

use super::FormatError;
use crate::segment::BackendSpec;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    #[serde(default)]
    backend: Vec<Spanned<BackendSpec>>,
}

/// Reads back ends, in order of preference. `docs/segmenting.md` describes the file.
pub fn backends_from_toml(text: &str) -> Result<Vec<BackendSpec>, FormatError> {
    let fault = |offset: usize, cause: String| {
        let line = 1 + text.bytes().take(offset).filter(|&byte| byte == b'\n').count();
        FormatError::Backend { line, cause }
    };
    let file: File = toml::from_str(text)
        .map_err(|error| fault(error.span().map_or(0, |it| it.start), error.message().into()))?;
    if file.backend.is_empty() {
        return Err(FormatError::NoBackend);
    }
    let mut names = HashSet::new();
    for entry in &file.backend {
        let BackendSpec { name, supported, unsupported, .. } = entry.get_ref();
        let refuse = |cause| Err(fault(entry.span().start, format!("back end {name:?} {cause}")));
        if name.is_empty() {
            return refuse("needs a name, which its pool gets too");
        }
        if !names.insert(name) {
            return refuse("is declared twice");
        }
        if supported.is_some() == unsupported.is_some() {
            return refuse("needs exactly one of `supported` and `unsupported`");
        }
    }
    Ok(file.backend.into_iter().map(Spanned::into_inner).collect())
}
