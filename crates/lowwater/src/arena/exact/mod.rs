//! Decides whether an instance fits under a target height.
//!
//! The search fills valleys of the skyline. Each step takes an item that can lie on a valley's
//! floor, and either places it there or denies it that offset. A denied item is lifted onto
//! whatever could block it, since otherwise it could sink back. A dead end blames a set of items,
//! and the search jumps back to the last step that touched one.

mod blame;
mod choose;
mod conflicts;
mod state;

pub(super) use choose::Guide;
pub(super) use conflicts::Conflicts;

use super::instance::{Bytes, Instance};
use crate::work::meter::Meter;
use blame::Blame;
use state::{DeadEnd, Mark, State};

pub(super) enum Verdict {
    Fits(Vec<Bytes>),
    CannotFit,
    Unknown,
}

enum Branch {
    Place,
    /// Holds the blame for the failure of placing the item.
    Deny(Blame),
    Lift,
}

struct Search<'a> {
    state: State<'a>,
    path: Vec<(Branch, usize, Mark)>,
    /// Whether to try every offset where windows give no better step. That is slow, and exact.
    creeps: bool,
    /// Whether offsets were skipped for want of creeping, so that failure proves nothing.
    skipped: bool,
}

/// Searches with restarts until the answer is known or `meter` runs out.
pub(super) fn search(
    instance: &Instance,
    conflicts: &Conflicts,
    target: Bytes,
    guide: &mut Guide,
    meter: &mut Meter,
) -> Verdict {
    let Ok(state) = State::new(instance, conflicts, target) else {
        return Verdict::CannotFit;
    };
    let root = state.mark();
    let mut search = Search { state, path: Vec::new(), creeps: false, skipped: false };
    while meter.left() > 0 {
        let dead_ends = guide.restart(&mut search.state);
        match search.run(dead_ends, guide, meter) {
            Verdict::CannotFit if search.skipped => search.creeps = true,
            Verdict::Unknown => {}
            verdict => return verdict,
        }
        search.state.undo(root);
        search.path.clear();
        search.skipped = false;
    }
    Verdict::Unknown
}

impl Search<'_> {
    fn run(&mut self, mut dead_ends: u64, guide: &mut Guide, meter: &mut Meter) -> Verdict {
        while meter.spend(std::mem::take(&mut self.state.work) as u64 + 30) {
            let Some(item) = guide.choose(&mut self.state) else {
                return Verdict::Fits(self.state.offsets.clone());
            };
            let mut outcome = if self.state.denied[item].is_some() {
                self.lift(item)
            } else {
                self.path.push((Branch::Place, item, self.state.mark()));
                self.state.place(item)
            };
            while let Err(dead_end) = outcome {
                guide.learn(&self.state, dead_end);
                let Some(denied) = self.jump_back(Blame::new(&self.state, dead_end)) else {
                    return Verdict::CannotFit;
                };
                if dead_ends == 0 {
                    return Verdict::Unknown;
                }
                dead_ends -= 1;
                outcome = self.lift(denied);
            }
        }
        Verdict::Unknown
    }

    fn lift(&mut self, item: usize) -> Result<(), DeadEnd> {
        self.path.push((Branch::Lift, item, self.state.mark()));
        let lowest = self.state.lowest[item];
        let (mut next, mut stalls) = (None, false);
        for rest in self.state.rests(item) {
            if rest > lowest {
                next = Some(rest.min(next.unwrap_or(rest)));
            } else {
                stalls = true;
            }
        }
        // Only a window lets a blocker start so low that resting on it is no step up.
        if stalls && self.creeps {
            next = Some(lowest + Bytes::from(self.state.denied[item] == Some(lowest)));
            self.state.forgive(item);
        }
        self.skipped |= stalls && !self.creeps;
        self.state.lift(item, next.ok_or(DeadEnd::Item(item))?)
    }

    /// Undoes steps up to the last placement that is to blame, and denies it. Returns its item.
    fn jump_back(&mut self, mut blame: Blame) -> Option<usize> {
        let state = &mut self.state;
        while let Some((step, item, mark)) = self.path.pop() {
            let neighbours = &state.conflicts.neighbours[item];
            state.work += neighbours.len() / 2 + state.lowest.len() / 32;
            let changed = |set: &blame::ItemSet| state.changed_since(mark).any(|i| set.contains(i));
            let to_blame = match step {
                Branch::Place => {
                    let sensitive =
                        if state.conflicts.has_holes { &blame.items } else { &blame.blocked };
                    changed(&blame.items) || neighbours.iter().any(|n| sensitive.contains(n.other))
                }
                Branch::Deny(_) => changed(&blame.blocked),
                Branch::Lift => blame.items.contains(item),
            };
            state.undo(mark);
            match step {
                _ if !to_blame => {}
                Branch::Lift => blame.add_blockers(state, item),
                Branch::Deny(placing) => {
                    blame.add_all(&placing);
                    blame.discharge(state);
                }
                Branch::Place => {
                    blame.items.insert(item);
                    self.path.push((Branch::Deny(blame), item, mark));
                    state.deny(item);
                    return Some(item);
                }
            }
        }
        None
    }
}
