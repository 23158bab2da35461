//! Reads the TOML file that describes back ends.

use std::collections::HashSet;
use std::path::Path;

use lowwater::graph::Device;
use lowwater::segment::{BatchRules, Rules, Support};
use serde::Deserialize;
use toml::Spanned;

use crate::answer::BadInput;
use crate::input::read_text;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    #[serde(default)]
    backend: Vec<Spanned<Description>>,
}

/// One back end. Its lists hold kinds of operator.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [[backend]] table")]
pub struct Description {
    pub name: String,
    supported: Option<HashSet<String>>,
    unsupported: Option<HashSet<String>>,
    #[serde(default)]
    barred_from_entry: HashSet<String>,
    #[serde(default)]
    barred_from_exit: HashSet<String>,
    #[serde(default)]
    device: Device,
    min_size: Option<usize>,
    max_segments: Option<usize>,
    batch: Option<BatchRules>,
    sub_tensors: Option<bool>,
}

/// The back ends at `path`, in order of preference.
pub fn read(path: &Path) -> Result<Vec<Description>, BadInput> {
    let text = read_text(path)?;
    let fault = |offset: usize, cause: &str| {
        let line = 1 + text.bytes().take(offset).filter(|&byte| byte == b'\n').count();
        BadInput::in_file(path, format!("line {line}: {cause}"))
    };
    let file: File = toml::from_str(&text)
        .map_err(|error| fault(error.span().map_or(0, |span| span.start), error.message()))?;
    if file.backend.is_empty() {
        return Err(BadInput::in_file(path, "there is no [[backend]] table"));
    }
    let mut names = HashSet::new();
    for entry in &file.backend {
        let Description { name, supported, unsupported, .. } = entry.get_ref();
        let refuse = |cause| Err(fault(entry.span().start, &format!("back end {name:?} {cause}")));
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

impl Description {
    pub fn support(&self, kind: &str) -> Support {
        Support {
            accepted: self.supported.as_ref().is_none_or(|kinds| kinds.contains(kind))
                && self.unsupported.as_ref().is_none_or(|kinds| !kinds.contains(kind)),
            barred_from_entry: self.barred_from_entry.contains(kind),
            barred_from_exit: self.barred_from_exit.contains(kind),
        }
    }

    pub fn has_sub_tensors(&self) -> bool {
        self.sub_tensors.unwrap_or(true)
    }

    /// The pool of a segment on `device`. A back end that runs on several has one on each.
    pub fn pool(&self, device: &Device) -> String {
        match device.index.filter(|_| self.device.index.is_none()) {
            Some(index) => format!("{}:{index}", self.name),
            None => self.name.clone(),
        }
    }

    pub fn rules(&self) -> Rules {
        Rules {
            device: self.device.clone(),
            min_size: self.min_size.unwrap_or(Rules::default().min_size),
            max_segments: self.max_segments,
            batch: self.batch,
        }
    }
}
