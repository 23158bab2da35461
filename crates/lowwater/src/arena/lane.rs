//! One of the searches that run side by side on a part. Lanes share results only between rounds,
//! so the number of threads changes nothing.

use super::exact::{self, Conflicts, Guide, Verdict};
use super::heuristic::{Climber, Method};
use super::instance::{Bytes, Instance};
use crate::work::meter::Meter;

/// What all lanes know at the start of a round.
pub(super) struct Round<'a> {
    pub instance: &'a Instance,
    /// `None` if the part is too large for the exact search.
    pub conflicts: Option<&'a Conflicts>,
    pub best: &'a [Bytes],
    /// The height at which the part needs no more work.
    pub goal: Bytes,
    /// Whether a gain that stops short of the goal is of use.
    pub values_gains: bool,
    /// About how much each lane does.
    pub work: u64,
}

/// What a lane found in one round.
pub(super) struct Finding {
    pub offsets: Vec<Bytes>,
    pub height: Bytes,
    /// No packing is lower.
    pub bound: Bytes,
}

pub(super) struct Lane {
    climber: Climber,
    guide: Guide,
    /// How far from the best height to the goal the next target is: 1 over 2 to this power.
    caution: u32,
    /// Whether it aims straight at the goal in alternate rounds.
    is_bold: bool,
    rounds: u32,
}

impl Lane {
    pub fn pair(instance: &Instance) -> [Self; 2] {
        [(Method::Skyline, 1), (Method::FirstFit, 2)].map(|(method, seed)| Self {
            climber: Climber::new(instance, method, seed),
            guide: Guide::new(instance, seed),
            caution: 1,
            is_bold: seed == 1,
            rounds: 0,
        })
    }

    pub fn run(&mut self, round: &Round, meter: &mut Meter) -> Finding {
        let (offsets, height) = (round.best.to_vec(), round.instance.height(round.best));
        let mut found = Finding { offsets, height, bound: 0 };
        let climbing = if round.conflicts.is_some() { round.work / 4 } else { round.work };
        let until = meter.left().saturating_sub(climbing);
        while meter.left() > until && found.height > round.goal {
            if let Some(offsets) = self.climber.pass(round.instance, round.goal, meter) {
                found.offer(round.instance, offsets);
            }
        }
        if let Some(conflicts) = round.conflicts {
            meter.lend(round.work - climbing, |meter| {
                self.search(round, conflicts, &mut found, meter)
            });
        }
        self.rounds += 1;
        found
    }

    fn search(
        &mut self,
        round: &Round,
        conflicts: &Conflicts,
        found: &mut Finding,
        meter: &mut Meter,
    ) {
        let (instance, step) = (round.instance, round.instance.height_step());
        let leaps = !round.values_gains || (self.is_bold && self.rounds.is_multiple_of(2));
        while meter.left() > 0 && found.height > round.goal.max(found.bound) {
            let distance = found.height - round.goal.max(found.bound);
            let gain = if leaps { distance } else { (distance >> self.caution).max(1) };
            let target = (found.height - gain) / step * step;
            if !leaps {
                self.guide.resemble(&found.offsets);
            }
            match exact::search(instance, conflicts, target, &mut self.guide, meter) {
                Verdict::Fits(offsets) => {
                    found.offer(instance, offsets);
                    self.caution = self.caution.saturating_sub(1).max(1);
                }
                Verdict::CannotFit => {
                    found.bound = target + step;
                    if leaps {
                        return;
                    }
                }
                // A target just under the best is the last resort: it alone proves the best optimal.
                Verdict::Unknown if leaps => {}
                Verdict::Unknown if gain <= step => self.caution = 2,
                Verdict::Unknown if self.caution >= 5 => self.caution = 62,
                Verdict::Unknown => self.caution += 1,
            }
        }
    }
}

impl Finding {
    fn offer(&mut self, instance: &Instance, offsets: Vec<Bytes>) {
        let height = instance.height(&offsets);
        if height < self.height {
            (self.offsets, self.height) = (offsets, height);
        }
    }
}
