//! A back end that is described by the kinds of operator that it runs.

use std::collections::BTreeSet;

use serde::Deserialize;

use super::{BatchRules, Rules, Support};
use crate::graph::Device;

/// One `[[backend]]` table of `docs/segmenting.md`. Its lists hold kinds, in any letter case.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [[backend]] table")]
pub struct BackendSpec {
    /// Unique among back ends. Its pool has this name too.
    pub name: String,
    /// If given, it runs only these.
    pub supported: Option<Vec<String>>,
    /// It runs none of these.
    pub unsupported: Option<Vec<String>>,
    /// These may read only weights and their own segment's tensors.
    #[serde(default)]
    pub barred_from_entry: Vec<String>,
    /// The outputs of these may not leave their segment.
    #[serde(default)]
    pub barred_from_exit: Vec<String>,
    /// Where it runs.
    #[serde(default)]
    pub device: Device,
    /// The fewest operators in a segment, trivial ones aside.
    pub min_size: Option<usize>,
    /// The most segments.
    pub max_segments: Option<usize>,
    /// Set if a segment has one batch size.
    pub batch: Option<BatchRules>,
    /// Whether the parts of a concatenation may lie inside the whole, as they do by default.
    pub sub_tensors: Option<bool>,
}

impl BackendSpec {
    /// What it can do with an operator of this kind.
    pub fn support(&self, kind: &str) -> Support {
        let lists = |kinds: &[String]| kinds.iter().any(|it| it.eq_ignore_ascii_case(kind));
        Support {
            accepted: self.supported.as_deref().is_none_or(lists)
                && !self.unsupported.as_deref().is_some_and(lists),
            barred_from_entry: lists(&self.barred_from_entry),
            barred_from_exit: lists(&self.barred_from_exit),
        }
    }

    /// What it asks of a segment.
    pub fn rules(&self) -> Rules {
        Rules {
            device: self.device.clone(),
            min_size: self.min_size.unwrap_or(Rules::default().min_size),
            max_segments: self.max_segments,
            batch: self.batch,
        }
    }

    /// The pool of a segment on `device`. A back end that runs on several has one on each.
    pub(crate) fn pool(&self, device: &Device) -> String {
        match device.index.filter(|_| self.device.index.is_none()) {
            Some(index) => format!("{}:{index}", self.name),
            None => self.name.clone(),
        }
    }

    /// A misspelling in these lists gives the back end what it cannot run.
    pub(crate) fn limited_kinds_not_among(&self, kinds: &BTreeSet<&str>) -> Vec<String> {
        let lists =
            self.unsupported.iter().chain([&self.barred_from_entry, &self.barred_from_exit]);
        let is_absent = |it: &&String| !kinds.iter().any(|kind| kind.eq_ignore_ascii_case(it));
        lists.flatten().filter(is_absent).cloned().collect::<BTreeSet<_>>().into_iter().collect()
    }
}
