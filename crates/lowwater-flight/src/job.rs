//! Puts the dumps together, and refuses those that are not of one job.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use lowwater::collectives::show_ranks;

use crate::Error;
use crate::call::{Call, GroupId, Role, calls_of, split_name};
use crate::dump::Dump;
use crate::naming::ranks_of;
use crate::numbering;

/// The name that PyTorch gives the group of all ranks.
const DEFAULT_GROUP: &str = "0";

pub struct Job {
    /// Ranks are numbered from 0, and each has a dump.
    pub ranks: Vec<Rank>,
    pub groups: Vec<Group>,
    /// What the dumps leave out, and what was assumed in its place.
    pub notes: Vec<String>,
}

pub struct Rank {
    pub path: PathBuf,
    /// In the order they were made.
    pub calls: Vec<Call>,
    /// Whether the ring buffer has overwritten its oldest records.
    pub has_wrapped: bool,
    /// Whether later records may be absent too.
    pub may_be_filtered: bool,
}

pub struct Group {
    /// Its name and any description.
    pub label: String,
    /// Ascending.
    pub members: Vec<usize>,
    /// The same, in the group's own order, by which transfers name them.
    by_position: Vec<usize>,
    /// Whether a dump lists its members. If not, there may be more.
    pub is_listed: bool,
    /// Whether its members' collectives can be matched. If not, all of them are over.
    pub is_numbered_alike: bool,
}

impl Rank {
    /// A refusal, since this rank's records do not reach far enough. `effect` says what is lost.
    pub fn lacks_records(&self, effect: &str) -> Error {
        let (cause, remedy) = if self.calls.is_empty() {
            ("it has no record, as when the recorder is off", "set")
        } else {
            ("the ring buffer has wrapped or records are left out", "raise")
        };
        let advice = format!("{remedy} TORCH_FR_BUFFER_SIZE, and dump without onlyActive");
        Error::in_file(&self.path, format!("{cause}, {effect}: {advice}"))
    }
}

impl Group {
    fn new(name: &str, by_position: Vec<usize>, is_listed: bool) -> Self {
        let mut members = by_position.clone();
        members.sort_unstable();
        Self { label: name.into(), members, by_position, is_listed, is_numbered_alike: true }
    }
}

type Dumps<'a> = BTreeMap<usize, (&'a Path, &'a Dump)>;

/// Split groups may share a name, so a group is known by its name and any one member.
type GroupIds<'a> = HashMap<(&'a str, usize), GroupId>;

/// No two ranks make every call in the same nanosecond.
fn refuse_copies(dumps: &Dumps) -> Result<(), Error> {
    let mut seen = HashMap::new();
    for (rank, (path, dump)) in dumps.iter().filter(|(_, (_, dump))| !dump.entries.is_empty()) {
        if let Some((other_rank, other)) = seen.insert(&dump.entries, (rank, path)) {
            let cause = format!(
                "is a copy of {}, down to its times: ranks {other_rank} and {rank} each need their own dump",
                other.display()
            );
            return Err(Error::in_file(path, cause));
        }
    }
    Ok(())
}

impl Job {
    pub fn new(files: &[(PathBuf, Dump)]) -> Result<Self, Error> {
        let mut job = Self { ranks: Vec::new(), groups: Vec::new(), notes: Vec::new() };
        let dumps = job.by_rank(files)?;
        let mut ids = job.add_listed_groups(&dumps)?;
        job.require_every_rank(&dumps)?;
        job.add_unlisted_groups(&dumps, &mut ids)?;
        for (&rank, (path, dump)) in &dumps {
            let groups = dump.entries.iter().map(|entry| ids[&(&*entry.process_group.0, rank)]);
            let groups: Vec<_> = groups.map(|id| (id, &*job.groups[id].by_position)).collect();
            job.ranks.push(Rank {
                path: path.into(),
                calls: calls_of(rank, dump, &groups).map_err(|it| Error::in_file(path, it))?,
                has_wrapped: dump.overwritten() > 0,
                may_be_filtered: dump.may_be_filtered(),
            });
        }
        refuse_copies(&dumps)?;
        job.require_same_back_ends(&dumps, &ids)?;
        numbering::realign(&mut job)?;
        job.note_lost_records(&dumps);
        Ok(job)
    }

    /// Such as `all_reduce #3 of group 0 (default_pg)`.
    pub fn show(&self, call: &Call) -> String {
        let (op, group) = (&call.op, &self.groups[call.group].label);
        match call.role {
            Role::Collective(number) => format!("{op} #{number} of group {group}"),
            Role::Send(peer) => format!("send to rank {peer} in group {group}"),
            Role::Receive(Some(peer)) => format!("recv from rank {peer} in group {group}"),
            Role::Receive(None) => format!("recv from any rank in group {group}"),
        }
    }

    fn by_rank<'a>(&mut self, files: &'a [(PathBuf, Dump)]) -> Result<Dumps<'a>, Error> {
        let (paths, read): (Vec<&Path>, Vec<&Dump>) =
            files.iter().map(|(path, dump)| (&**path, dump)).unzip();
        let first = paths.first().ok_or(Error("there is no dump".into()))?;
        if let Some(other) = read.iter().position(|dump| dump.version != read[0].version) {
            let cause =
                format!("their versions are {} and {}", read[0].version, read[other].version);
            return Err(Error::different_jobs([first, paths[other]], cause));
        }
        if read.iter().all(|dump| dump.entries.is_empty()) {
            let cause = "no dump has any record: dump the job's own back end (for NCCL from PyTorch 2.15, _dump_fr_trace(backend=\"nccl2\")), without onlyActive, and with TORCH_FR_BUFFER_SIZE above 0";
            return Err(Error::in_file(first, cause));
        }
        let ranks = ranks_of(&paths)?.unwrap_or_else(|| {
            self.notes.push("no file name has a number, so ranks are in the order given".into());
            (0..paths.len()).collect()
        });
        let mut dumps = Dumps::new();
        for ((rank, path), dump) in ranks.into_iter().zip(paths).zip(read) {
            if let Some((other, _)) = dumps.insert(rank, (path, dump)) {
                let cause = format!(
                    "both are named for rank {rank}, unless one is misnamed or given twice"
                );
                return Err(Error::different_jobs([other, path], cause));
            }
        }
        Ok(dumps)
    }

    fn add_listed_groups<'a>(&mut self, dumps: &'a Dumps) -> Result<GroupIds<'a>, Error> {
        let (mut ids, mut listed_in) = (GroupIds::new(), Vec::new());
        for &(path, dump) in dumps.values() {
            for (name, config) in &dump.pg_config {
                let (name, members) = (name.as_str(), &config.ranks.0);
                match members.iter().find_map(|&member| ids.get(&(name, member))) {
                    Some(&id) if self.groups[id].by_position == *members => {}
                    Some(&id) => {
                        let own = Group::new(name, members.clone(), true);
                        let [a, b] = [&self.groups[id], &own].map(|it| show_ranks(&it.members));
                        let b = if a == b { "another order of them" } else { &b };
                        let cause = format!("group {name} has {a} in one, and {b} in the other");
                        return Err(Error::different_jobs([listed_in[id], path], cause));
                    }
                    None => {
                        ids.extend(members.iter().map(|&it| ((name, it), self.groups.len())));
                        self.groups.push(Group::new(name, members.clone(), true));
                        listed_in.push(path);
                    }
                }
            }
        }
        Ok(ids)
    }

    fn require_every_rank(&self, dumps: &Dumps) -> Result<(), Error> {
        let listed = self.groups.iter().flat_map(|group| &group.members).copied();
        // With as many dumps as this, a rank beyond them leaves a gap below.
        let expected: BTreeSet<_> = listed.chain(0..dumps.len()).collect();
        let missing: Vec<_> = expected.into_iter().filter(|it| !dumps.contains_key(it)).collect();
        if missing.is_empty() {
            return Ok(());
        }
        let given: Vec<_> = dumps.keys().copied().collect();
        Err(Error(format!(
            "the dump is missing for {}: the files are those of {}. A rank that wrote none may have crashed, which hangs the others",
            show_ranks(&missing),
            show_ranks(&given)
        )))
    }

    /// Some releases list no members. The ranks that call in such a group are among them.
    fn add_unlisted_groups<'a>(
        &mut self,
        dumps: &'a Dumps,
        ids: &mut GroupIds<'a>,
    ) -> Result<(), Error> {
        let mut callers: BTreeMap<&str, BTreeSet<usize>> = BTreeMap::new();
        for (&rank, (path, dump)) in dumps {
            for name in dump.entries.iter().map(|entry| entry.process_group.0.as_str()) {
                if ids.contains_key(&(name, rank)) {
                    continue;
                }
                if dump.pg_config.get(name).is_some_and(|config| !config.ranks.0.is_empty()) {
                    let cause = format!(
                        "calls in group {name}, which has no rank {rank}: the file is misnamed, or the dumps are from different jobs"
                    );
                    return Err(Error::in_file(path, cause));
                }
                callers.entry(name).or_default().insert(rank);
            }
        }
        for (name, callers) in callers {
            let members: Vec<_> = match name {
                DEFAULT_GROUP => dumps.keys().copied().collect(),
                _ => callers.into_iter().collect(),
            };
            let shown = show_ranks(&members);
            self.notes
                .push(format!("no dump lists group {name}, so only {shown} are known to be in it"));
            ids.extend(members.iter().map(|&member| ((name, member), self.groups.len())));
            self.groups.push(Group::new(name, members, false));
        }
        for (&rank, (_, dump)) in dumps {
            for (name, purpose) in dump.entries.iter().map(|entry| &entry.process_group) {
                let label = &mut self.groups[ids[&(name.as_str(), rank)]].label;
                if label == name && !["", "undefined"].contains(&purpose.as_str()) {
                    *label = format!("{name} ({purpose})");
                }
            }
        }
        Ok(())
    }

    /// Each back end has a recorder of its own, and counts its own calls.
    fn require_same_back_ends(&self, dumps: &Dumps, ids: &GroupIds) -> Result<(), Error> {
        let mut firsts = HashMap::new();
        for (&rank, &(path, dump)) in dumps {
            for entry in &dump.entries {
                let (group, own) = (ids[&(&*entry.process_group.0, rank)], split_name(entry).0);
                let (other, first) = *firsts.entry(group).or_insert((path, own));
                if other != path && first != own {
                    let label = &self.groups[group].label;
                    let cause = format!(
                        "group {label} runs on {first} in one, and on {own} in the other. If they are of one job, dump every rank with the same function"
                    );
                    return Err(Error::different_jobs([other, path], cause));
                }
            }
        }
        Ok(())
    }

    fn note_lost_records(&mut self, dumps: &Dumps) {
        let Some(most) = dumps.values().map(|(_, dump)| dump.overwritten()).max() else { return };
        let wrapped: Vec<_> =
            (0..dumps.len()).filter(|&rank| self.ranks[rank].has_wrapped).collect();
        if !wrapped.is_empty() {
            self.notes.push(format!(
                "the ring buffer has wrapped on {}: up to {most} earlier records are lost, and any fault among them goes unseen",
                show_ranks(&wrapped)
            ));
        }
    }
}
