//! One rank's dump, as PyTorch writes it.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::answer::BadInput;
use crate::input::read_text;

/// PyTorch raises this when fields change meaning, and the minor version when it adds some.
const MAJOR_VERSION: &str = "2";

/// The first byte of the pickles that PyTorch writes.
const PICKLE_MARK: u8 = 0x80;

#[derive(Deserialize)]
#[serde(expecting = "an object")]
pub struct Dump {
    pub version: String,
    /// PyTorch leaves the field out when it is empty.
    #[serde(default)]
    pub entries: Vec<Entry>,
    pub pg_config: BTreeMap<String, GroupConfig>,
    /// Has an entry for each group in which a call was ever recorded.
    #[serde(default)]
    pub pg_status: BTreeMap<String, IgnoredAny>,
}

#[derive(Deserialize)]
pub struct GroupConfig {
    /// Empty if the back end does not record them.
    pub ranks: Ranks,
}

/// Ascending. A dump has them as JSON inside a string.
#[derive(Deserialize)]
#[serde(try_from = "serde_json::Value")]
pub struct Ranks(pub Vec<usize>);

#[derive(Deserialize, PartialEq, Eq, Hash)]
pub struct Entry {
    pub record_id: u64,
    /// It helps to tell two ranks from one.
    thread_id: Option<String>,
    /// Its name and description.
    pub process_group: (String, String),
    pub collective_seq_id: u64,
    pub p2p_seq_id: u64,
    #[serde(default)]
    pub is_p2p: bool,
    /// Such as `nccl:all_reduce` or `gloo:recv 1<-0`.
    pub profiling_name: String,
    pub input_sizes: Vec<Vec<u64>>,
    pub output_sizes: Vec<Vec<u64>>,
    #[serde(default)]
    pub input_dtypes: Vec<String>,
    #[serde(default)]
    pub output_dtypes: Vec<String>,
    pub state: State,
    pub retired: bool,
    pub time_created_ns: u64,
    /// 0 or null if it was not seen to complete.
    pub time_discovered_completed_ns: Option<u64>,
}

#[derive(Clone, Copy, Deserialize, PartialEq, Eq, Hash)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Scheduled,
    Started,
    Completed,
}

impl TryFrom<serde_json::Value> for Ranks {
    type Error = &'static str;

    fn try_from(value: serde_json::Value) -> Result<Self, Self::Error> {
        let parsed: Result<Vec<u32>, _> = match value.as_str() {
            Some(text) => serde_json::from_str(text),
            None => serde_json::from_value(value),
        };
        let parsed = parsed.map_err(|_| "expected a list of ranks, such as \"[0, 1]\"")?;
        let mut ranks: Vec<_> = parsed.into_iter().map(|rank| rank as usize).collect();
        ranks.sort_unstable();
        ranks.dedup();
        Ok(Self(ranks))
    }
}

impl Dump {
    pub fn read(path: &Path) -> Result<Self, BadInput> {
        let text = read_text(path).map_err(|error| name_pickle(path).unwrap_or(error))?;
        let refuse = |cause: String| BadInput::in_file(path, cause);
        let mut reader = serde_json::Deserializer::from_str(&text);
        let mut dump: Self = serde_path_to_error::deserialize(&mut reader).map_err(|error| {
            refuse(format!("not a whole Flight Recorder dump in JSON: {error}"))
        })?;
        reader.end().map_err(|error| refuse(format!("more than one dump: {error}")))?;
        if dump.version.split('.').next() != Some(MAJOR_VERSION) {
            let found = &dump.version;
            return Err(refuse(format!(
                "has version {found:?}, but only {MAJOR_VERSION}.x is read"
            )));
        }
        dump.entries.sort_by_key(|entry| entry.record_id);
        match dump.entries.array_windows().find(|[a, b]| a.record_id == b.record_id) {
            Some([entry, _]) => Err(refuse(format!("has record {} twice", entry.record_id))),
            None => Ok(dump),
        }
    }

    /// How many records come before the first that was kept.
    pub fn overwritten(&self) -> u64 {
        self.entries.first().map_or(0, |entry| entry.record_id)
    }

    /// A recorder that is on lists the rank's groups, even before their first call.
    pub fn was_off(&self) -> bool {
        self.entries.is_empty() && self.pg_config.is_empty()
    }

    /// Whether records after the first that was kept may be absent, as `onlyActive` leaves them.
    pub fn may_be_filtered(&self) -> bool {
        let has_gap = self.entries.array_windows().any(|[a, b]| a.record_id + 1 != b.record_id);
        let has_lost_some =
            self.overwritten() > 0 || self.entries.is_empty() && !self.pg_status.is_empty();
        let is_over = |entry: &Entry| entry.retired || entry.state == State::Completed;
        has_gap || self.was_off() || has_lost_some && !self.entries.iter().any(is_over)
    }
}

fn name_pickle(path: &Path) -> Option<BadInput> {
    let mut first = [0];
    File::open(path).and_then(|mut file| file.read_exact(&mut first)).ok()?;
    let cause = "looks like a pickle, and only JSON is read: dump with _dump_fr_trace_json or _dump_nccl_trace_json";
    (first == [PICKLE_MARK]).then(|| BadInput::in_file(path, cause))
}
