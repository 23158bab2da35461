//! One rank's dump, as PyTorch writes it.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::Error;

/// PyTorch raises this when fields change meaning, and the minor version when it adds some.
const MAJOR_VERSION: &str = "2";

/// The first byte of the pickles that PyTorch writes.
const PICKLE_MARK: u8 = 0x80;

/// The records of one rank.
#[derive(Deserialize)]
#[serde(expecting = "an object")]
pub struct Dump {
    pub(crate) version: String,
    /// PyTorch leaves the field out when it is empty.
    #[serde(default)]
    pub(crate) entries: Vec<Entry>,
    pub(crate) pg_config: BTreeMap<String, GroupConfig>,
    /// Has an entry for each group in which a call was ever recorded.
    #[serde(default)]
    pg_status: BTreeMap<String, IgnoredAny>,
    /// Empty if a hook made the records. Releases with no hooks may lack it.
    comm_lib_version: Option<String>,
}

#[derive(Deserialize)]
pub struct GroupConfig {
    /// Empty if the back end does not record them.
    pub ranks: Ranks,
}

/// By position in the group. A dump has them as JSON inside a string.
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
    /// Only a pickle has stack frames.
    #[serde(default, rename = "frames")]
    pub caller: Caller,
}

/// What a record's stack frames say of how it was called.
#[derive(Clone, Copy, Default, Deserialize, PartialEq, Eq, Hash)]
#[serde(from = "Vec<Frame>")]
pub enum Caller {
    #[default]
    Unknown,
    Batch,
    Other,
}

#[derive(Deserialize)]
struct Frame {
    name: String,
}

impl From<Vec<Frame>> for Caller {
    fn from(frames: Vec<Frame>) -> Self {
        match frames.iter().any(|frame| frame.name == "batch_isend_irecv") {
            true => Self::Batch,
            false if frames.is_empty() => Self::Unknown,
            false => Self::Other,
        }
    }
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
        if parsed.iter().collect::<BTreeSet<_>>().len() < parsed.len() {
            return Err("a rank is listed twice");
        }
        Ok(Self(parsed.into_iter().map(|rank| rank as usize).collect()))
    }
}

impl Dump {
    /// Whether a file that starts with `bytes` is a pickle, and not JSON.
    pub fn is_pickle(bytes: &[u8]) -> bool {
        bytes.first() == Some(&PICKLE_MARK)
    }

    /// Reads what `_dump_fr_trace_json` returns.
    pub fn from_json(text: &str) -> Result<Self, Error> {
        let mut reader = serde_json::Deserializer::from_str(text);
        let dump = Self::read(&mut reader, "JSON")?;
        reader.end().map(|()| dump).map_err(|error| Error(format!("more than one dump: {error}")))
    }

    /// Reads what a time-out writes, as data: a pickle that names a class or a function is refused.
    pub fn from_pickle(bytes: &[u8]) -> Result<Self, Error> {
        let mut reader = pickled::Deserializer::new(bytes, pickled::DeOptions::new());
        let dump = Self::read(&mut reader, "a pickle of plain data")?;
        reader.end().map(|()| dump).map_err(|error| Error(format!("more than one dump: {error}")))
    }

    fn read<'a>(reader: impl serde::Deserializer<'a>, form: &str) -> Result<Self, Error> {
        let mut dump: Self = serde_path_to_error::deserialize(reader).map_err(|error| {
            Error(format!("not a whole Flight Recorder dump in {form}: {error}"))
        })?;
        if dump.version.split('.').next() != Some(MAJOR_VERSION) {
            let found = &dump.version;
            return Err(Error(format!(
                "has version {found:?}, but only {MAJOR_VERSION}.x is read"
            )));
        }
        dump.entries.sort_by_key(|entry| entry.record_id);
        match dump.entries.array_windows().find(|[a, b]| a.record_id == b.record_id) {
            Some([entry, _]) => Err(Error(format!("has record {} twice", entry.record_id))),
            None => Ok(dump),
        }
    }

    /// Whether a batch of transfers would have a record that closes it. A back end that records for
    /// itself writes one, and gives its library's version. PyTorch's hook does neither.
    pub(crate) fn marks_batches(&self) -> bool {
        self.comm_lib_version.as_ref().is_none_or(|version| !version.is_empty())
            || self.entries.iter().any(|entry| entry.profiling_name.ends_with(":coalesced"))
    }

    /// How many records come before the first that was kept.
    pub(crate) fn overwritten(&self) -> u64 {
        self.entries.first().map_or(0, |entry| entry.record_id)
    }

    /// A recorder that is on lists the rank's groups, even before their first call.
    fn was_off(&self) -> bool {
        self.entries.is_empty() && self.pg_config.is_empty()
    }

    /// Whether records after the first that was kept may be absent, as `onlyActive` leaves them.
    pub(crate) fn may_be_filtered(&self) -> bool {
        let has_gap = self.entries.array_windows().any(|[a, b]| a.record_id + 1 != b.record_id);
        let has_lost_some =
            self.overwritten() > 0 || self.entries.is_empty() && !self.pg_status.is_empty();
        let is_over = |entry: &Entry| entry.retired || entry.state == State::Completed;
        has_gap || self.was_off() || has_lost_some && !self.entries.iter().any(is_over)
    }
}
