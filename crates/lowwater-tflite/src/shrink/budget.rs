//! Meets a budget. The search only estimates, so tilings are written and measured until one fits.

use std::collections::BTreeMap;
use std::rc::Rc;

use lowwater::Limits;
use lowwater::deploy::Placed;
use lowwater::graph::Graph;
use lowwater_tiling::Tiling;

use super::rewrite::Rewrite;
use crate::model::Model;
use crate::tiling::Tiler;
use crate::write::NewTensor;
use crate::{Device, Kernels, TfliteError, planning};

/// The share of the effort that ordering and placing one tiling gets.
const PLACING_EFFORT: f64 = 0.15;

/// The most tilings to write for one budget, besides those for the least arena.
const MAX_TRIES: usize = 5;

/// The least arena is sought among tilings whose estimates lie so many percent above the least.
const MARGINS: [u64; 6] = [0, 1, 3, 7, 15, 35];

/// The budgets that a sweep tries between the largest and the least.
const SWEEP_STEPS: u64 = 7;

/// A tiling, as it came out.
pub(super) struct Built {
    pub tiling: Tiling,
    pub rewrite: Rewrite,
    pub main: (Graph, Placed),
    pub bound_bytes: u64,
    /// For each tensor of the main subgraph, the old one that it is a part of.
    pub wholes: Vec<Option<usize>>,
}

pub(super) struct Fitter<'a> {
    model: &'a Model<'a>,
    pub tiler: Tiler<'a>,
    device: Device,
    limits: Limits<'a>,
    /// Each has a lower estimate than the last, and more work. The first has no tiles.
    tilings: Vec<Tiling>,
    /// The tail without tiles.
    tail_bytes: u64,
    /// By index. `None` for one that passes a limit.
    built: BTreeMap<usize, Option<Rc<Built>>>,
    /// What [`Self::smallest`] has found.
    smallest: Option<Vec<Rc<Built>>>,
}

impl<'a> Fitter<'a> {
    pub fn new(
        model: &'a Model<'a>,
        order: &[usize],
        untiled: &Rewrite,
        device: Device,
        limits: Limits<'a>,
    ) -> Self {
        let tiler = Tiler::new(model, order, device, device.kernels);
        let tilings = tiler.search(limits.effort);
        let tail_bytes = untiled.arena.tail_bytes;
        Self {
            model,
            tiler,
            device,
            limits,
            tilings,
            tail_bytes,
            built: BTreeMap::new(),
            smallest: None,
        }
    }

    /// The least work found within `budget`. It succeeds for any budget from [`Self::least`]'s up.
    pub fn within(&mut self, budget: u64) -> Result<Option<Rc<Built>>, TfliteError> {
        let (mut next, mut aim) = (0, budget);
        for attempt in 0..MAX_TRIES {
            let Some(index) = (next..self.tilings.len()).find(|&it| self.estimate(it) <= aim)
            else {
                break;
            };
            let Some(built) = self.build(index)? else { break };
            if built.rewrite.arena.bytes <= budget {
                return Ok(Some(built));
            }
            // The next may pack better, so at first it is not charged all of this one's error.
            let error = built.rewrite.arena.bytes - self.estimate(index);
            aim = budget.saturating_sub(error * attempt.min(2) as u64 / 2);
            next = index + 1;
        }
        let smallest = self.smallest()?.into_iter();
        Ok(smallest.filter(|it| it.rewrite.arena.bytes <= budget).min_by_key(|it| it.tiling.work))
    }

    pub fn least(&mut self) -> Result<Option<Rc<Built>>, TfliteError> {
        Ok(self.smallest()?.into_iter().min_by_key(|it| (it.rewrite.arena.bytes, it.tiling.work)))
    }

    /// What evenly spaced budgets below `most` give, down to the least.
    pub fn sweep(&mut self, most: u64) -> Result<Vec<Rc<Built>>, TfliteError> {
        let Some(least) = self.least()?.filter(|it| it.rewrite.arena.bytes < most) else {
            return Ok(Vec::new());
        };
        let (low, mut all) = (least.rewrite.arena.bytes, vec![least]);
        for step in 1..=SWEEP_STEPS {
            // The steps are finer near the least, where the work climbs.
            let above = (most - 1 - low) * step * step / (SWEEP_STEPS * SWEEP_STEPS);
            all.extend(self.within(low + above)?);
        }
        Ok(all)
    }

    fn estimate(&self, index: usize) -> u64 {
        self.tilings[index].bytes() + self.tail_bytes
    }

    fn smallest(&mut self) -> Result<Vec<Rc<Built>>, TfliteError> {
        if let Some(found) = &self.smallest {
            return Ok(found.clone());
        }
        let lowest = self.estimate(self.tilings.len() - 1);
        let within = |margin| {
            (0..self.tilings.len()).find(|&it| self.estimate(it) <= lowest + lowest * margin / 100)
        };
        let mut found: Vec<Rc<Built>> = Vec::new();
        for index in MARGINS.map(within).into_iter().flatten().chain([0]) {
            if found.iter().all(|known| self.estimate(index) < known.rewrite.arena.bytes) {
                found.extend(self.build(index)?);
            }
        }
        // Overlaps that each fit may not all fit together, so a search that counts on none gets a turn.
        if self.device.kernels != Kernels::Any {
            let tiler = Tiler::new(self.model, &self.tiler.order, self.device, Kernels::Any);
            for tiling in tiler.search(self.limits.effort / 2.0).iter().skip(1).rev().take(2) {
                found.extend(self.within_limits(tiling)?);
            }
        }
        Ok(self.smallest.insert(found).clone())
    }

    fn build(&mut self, index: usize) -> Result<Option<Rc<Built>>, TfliteError> {
        if !self.built.contains_key(&index) {
            let built = self.within_limits(&self.tilings[index])?;
            self.built.insert(index, built);
        }
        Ok(self.built[&index].clone())
    }

    fn within_limits(&self, tiling: &Tiling) -> Result<Option<Rc<Built>>, TfliteError> {
        match self.write(tiling) {
            Err(TfliteError::Unsupported(_)) => Ok(None),
            built => Ok(Some(Rc::new(built?))),
        }
    }

    fn write(&self, tiling: &Tiling) -> Result<Built, TfliteError> {
        let edit = self.tiler.edit(&tiling.regions)?;
        let file = edit.write(self.model)?;
        let model = Model::read(&file)?;
        let (device, effort) = (self.device, self.limits.effort * PLACING_EFFORT);
        let limits = Limits { effort, progress: None, ..self.limits };
        let layout = match planning::layout(&model, device.kernels, &device.budgeted(), limits) {
            Err(TfliteError::Immovable(fault)) => return Err(TfliteError::Refused(fault)),
            layout => layout?,
        };
        let whole = |tensor: &NewTensor| {
            if let NewTensor::Part(old, _) = tensor { Some(*old) } else { None }
        };
        Ok(Built {
            tiling: tiling.clone(),
            rewrite: Rewrite::new(&model, &layout.orders, &layout.offsets, device)?,
            main: layout.main,
            bound_bytes: layout.bound_bytes,
            wholes: edit.tensors.iter().map(whole).collect(),
        })
    }
}
