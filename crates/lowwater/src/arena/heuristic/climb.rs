//! Packs again and again, each time giving earlier turns to the items where the last one overflowed.
//!
//! An item ends too high because of waste beneath it, so all that are live beside it are promoted
//! together: they then pack tightly, and the waste moves to sections that have room for it.

use super::span_tree::SpanTree;
use super::{Trait, first_fit, ranking, skyline};
use crate::arena::instance::{Bytes, Instance};
use crate::work::meter::Meter;
use crate::work::random::Random;

/// The passes without a gain after which a climb is given up.
const PATIENCE: u32 = 24;

/// How an order becomes a packing.
#[derive(Clone, Copy)]
pub(in crate::arena) enum Method {
    Skyline,
    FirstFit,
}

pub(in crate::arena) struct Climber {
    method: Method,
    tree: SpanTree,
    peaks: Vec<(usize, Bytes)>,
    random: Random,
    climbs: usize,
    merits: Vec<f64>,
    /// The lowest height of this climb, and the passes since.
    record: Bytes,
    stale: u32,
    /// The lowest height of any climb, and the merits that gave it.
    best: (Bytes, Vec<f64>),
}

impl Climber {
    pub fn new(instance: &Instance, method: Method, seed: u64) -> Self {
        Self {
            method,
            tree: SpanTree::new(instance),
            peaks: instance.peaks(),
            random: Random::new(seed),
            climbs: 0,
            merits: Vec::new(),
            record: Bytes::MAX,
            stale: 0,
            best: (Bytes::MAX, Vec::new()),
        }
    }

    /// Makes one packing, and learns from what lies above `goal`. `None` if `meter` runs out.
    pub fn pass(
        &mut self,
        instance: &Instance,
        goal: Bytes,
        meter: &mut Meter,
    ) -> Option<Vec<Bytes>> {
        // Each trait gets one plain pass before any gets a climb.
        if self.climbs <= Trait::ALL.len() || self.stale >= PATIENCE {
            self.start_climb(instance);
        }
        let offsets = self.pack(instance, meter)?;
        let height = instance.height(&offsets);
        self.stale = if height < self.record { 0 } else { self.stale + 1 };
        self.record = self.record.min(height);
        if height < self.best.0 {
            self.best = (height, self.merits.clone());
        }
        self.promote(instance, &offsets, goal);
        Some(offsets)
    }

    fn start_climb(&mut self, instance: &Instance) {
        let traits = Trait::ALL.len();
        let resumes = self.climbs >= traits && self.climbs.is_multiple_of(2);
        self.merits = if resumes && !self.best.1.is_empty() {
            self.best.1.clone()
        } else {
            let turn = self.climbs.checked_sub(traits).map_or(self.climbs, |later| later / 2);
            let merit = |(item, &(_, load))| Trait::ALL[turn % traits].merit(item, load, 1.0);
            instance.items.iter().zip(&self.peaks).map(merit).collect()
        };
        (self.climbs, self.record) = (self.climbs + 1, Bytes::MAX);
    }

    fn pack(&self, instance: &Instance, meter: &mut Meter) -> Option<Vec<Bytes>> {
        let mut order = ranking(self.merits.iter().copied());
        meter.spend(30 * order.len() as u64 + instance.sections as u64);
        if let Method::Skyline = self.method {
            let (offsets, work) = skyline::pack(instance, &self.tree, &order);
            meter.spend(work);
            if instance.is_plain() {
                return Some(offsets);
            }
            // First fit then finds the windows and the room under pins that the skyline ignores.
            order.sort_by_key(|&index| offsets[index]);
        }
        first_fit::pack(instance, &order, meter)
    }

    fn promote(&mut self, instance: &Instance, offsets: &[Bytes], goal: Bytes) {
        let random = &mut self.random;
        let factor = |random: &mut Random| 1.0 + random.below(300) as f64 / 100.0;
        let (shared, at_peak) = (factor(random), random.one_in(2));
        let mut marks_before = vec![0u32; instance.sections + 1];
        for (index, item) in instance.items.iter().enumerate() {
            if offsets[index] + item.size > goal {
                let edge = if random.one_in(2) { item.span().start } else { item.span().end - 1 };
                marks_before[1 + if at_peak { self.peaks[index].0 } else { edge }] += 1;
                self.merits[index] *= factor(random);
            }
        }
        for section in 0..instance.sections {
            marks_before[section + 1] += marks_before[section];
        }
        for (item, merit) in instance.items.iter().zip(&mut self.merits) {
            if marks_before[item.span().end] > marks_before[item.span().start] {
                *merit *= shared;
            }
        }
    }
}
