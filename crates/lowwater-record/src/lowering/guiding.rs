//! Turns a plan for a course's graph into a guide, and a guide back into a schedule.

use index_vec::{IndexVec, index_vec};
use lowwater::graph::OpId;
use lowwater::plan::{Direction, Transfer};

use super::{Lowered, describe, is_unpacking, origin};
use crate::course::{Call, Event, ValueId};
use crate::guide::{Act, Cue, Deed, Guide};

impl Lowered {
    /// The schedule that makes the repeats of `guide`, which is for a course that resembles this.
    pub fn schedule(&self, guide: &Guide) -> Vec<OpId> {
        let mut schedule = Vec::new();
        for (op, role) in self.roles.iter_enumerated() {
            if is_unpacking(&self.course, role) {
                let cues = role.moments.clone().filter_map(|moment| guide.cues.get(moment));
                schedule.extend(cues.flat_map(|cue| &cue.acts).filter_map(|act| match act.deed {
                    Deed::Repeat(call) => self.op_of.get(call),
                    _ => None,
                }));
            }
            schedule.push(op);
        }
        schedule
    }

    /// The guide for a valid schedule and its transfers.
    pub fn guide(&self, schedule: &[OpId], transfers: &[Transfer]) -> Guide {
        let (course, before) = (&self.course, self.deeds(schedule, transfers));
        let mut cues = vec![Cue::default(); course.moments.len()];
        let mut is_read_later: IndexVec<ValueId, bool> = index_vec![false; course.values.len()];
        for (op, role) in self.roles.iter_enumerated().rev() {
            let writes = role.call.map_or(&[][..], |call| &course.calls[call].writes);
            let frees = step_back(&mut is_read_later, &role.reads, writes);
            cues[role.moments.end - 1].frees.extend(frees);
            for &deed in before[op].iter().rev() {
                let (reads, writes) = (deed.reads(course), deed.writes(course));
                if !writes.is_empty() && writes.iter().all(|&value| !is_read_later[value]) {
                    continue;
                }
                let frees = step_back(&mut is_read_later, reads, writes);
                match is_unpacking(course, role) {
                    true => cues[role.moments.start].acts.push(Act { deed, frees }),
                    false => cues[role.moments.start.saturating_sub(1)].frees.extend(frees),
                }
            }
        }

        let mut unpacked_until = index_vec![0; course.values.len()];
        let mut reloaded_until = unpacked_until.clone();
        for (at, (moment, cue)) in course.moments.iter().zip(&mut cues).enumerate() {
            cue.acts.reverse();
            if let Event::Unpack(Some(value)) = moment.event {
                unpacked_until[value] = at + 1;
            }
            for act in &cue.acts {
                if let Deed::Reload(value) = act.deed {
                    reloaded_until[value] = at + 1;
                }
            }
        }
        Guide { course: course.clone(), cues, unpacked_until, reloaded_until }
    }

    /// What precedes each first run. Repeats and reloads wait for an unpacking, where they can run.
    fn deeds(&self, schedule: &[OpId], transfers: &[Transfer]) -> IndexVec<OpId, Vec<Deed>> {
        let mut moves = vec![Vec::new(); schedule.len()];
        for direction in [Direction::Offload, Direction::Reload] {
            for transfer in transfers.iter().filter(|it| it.direction == direction) {
                let value = ValueId::new(transfer.tensor.index());
                match direction {
                    Direction::Offload => moves[transfer.wait].push(Deed::Offload(value)),
                    Direction::Reload => moves[transfer.start].push(Deed::Reload(value)),
                }
            }
        }
        let mut before: IndexVec<OpId, Vec<Deed>> = index_vec![Vec::new(); self.roles.len()];
        let (mut waiting, mut next) = (Vec::new(), OpId::new(0));
        for (&op, moves) in schedule.iter().zip(moves) {
            let role = &self.roles[op];
            if op < next {
                waiting.extend(moves.into_iter().chain(role.call.map(Deed::Repeat)));
                continue;
            }
            next = op + 1;
            if is_unpacking(&self.course, role) {
                before[op] = waiting.drain(..).chain(moves).collect();
            } else {
                let reloads: Vec<_>;
                (before[op], reloads) = moves.iter().partition(|it| matches!(it, Deed::Offload(_)));
                waiting.extend(reloads);
            }
        }
        before
    }

    /// The repeats and reloads of `guide` as Python, under the unpacking that each precedes.
    pub fn listing(&self, guide: &Guide) -> String {
        let names = |values: &[ValueId]| {
            Vec::from_iter(values.iter().map(|value| format!("v{}", value.index()))).join(", ")
        };
        let mut lines = vec!["def repeats():".to_owned()];
        for (moment, cue) in guide.cues.iter().enumerate().filter(|it| !it.1.acts.is_empty()) {
            let place = describe(origin(&self.course, moment));
            lines.push(format!("# Before the backward after {}", place.escape_debug()));
            for Act { deed, frees } in &cue.acts {
                lines.push(match *deed {
                    Deed::Repeat(call) => {
                        let Call { origin, reads, writes, .. } = &self.course.calls[call];
                        let kind =
                            origin.kind.replace(|c: char| !c.is_alphanumeric() && c != '.', "_");
                        format!("{} = {kind}({})", names(writes), names(reads))
                    }
                    Deed::Offload(value) => format!("offload({})", names(&[value])),
                    Deed::Reload(value) => format!("{0} = reload('{0}')", names(&[value])),
                });
                let mut made = frees.clone();
                made.retain(|&value| self.course.values[value].writer.is_some());
                lines.extend((!made.is_empty()).then(|| format!("del {}", names(&made))));
            }
            lines.push("yield".into());
        }
        lines.extend((lines.len() == 1).then(|| "pass".into()));
        lines.join("\n    ") + "\n"
    }
}

/// Moves `is_read_later` to before an operator, and returns the values whose copy ends there.
fn step_back(
    is_read_later: &mut IndexVec<ValueId, bool>,
    reads: &[ValueId],
    writes: &[ValueId],
) -> Vec<ValueId> {
    let frees = reads.iter().chain(writes).copied().filter(|&v| !is_read_later[v]).collect();
    writes.iter().for_each(|&value| is_read_later[value] = false);
    reads.iter().for_each(|&value| is_read_later[value] = true);
    frees
}
