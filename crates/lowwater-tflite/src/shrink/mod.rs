//! Rewrites a model for a smaller arena, or leaves it alone where no gain is certain.

mod budget;
mod chart;
mod rewrite;
mod shrunk;

use std::collections::BTreeSet;

use lowwater::{Goal, Options, Point};

use crate::device::Build;
use crate::interpreter::Head;
use crate::kernels::{Call, refuse_missing_kernels};
use crate::lower::refuse_immovable;
use crate::model::{Model, Storage};
use crate::planning::Layout;
use crate::write::{Edit, NewTensor};
use crate::{Device, Kernels, OverBudget, TfliteError};
use budget::{Built, Fitter};
pub use chart::Chart;
use rewrite::{Rewrite, best_untiled};
pub use shrunk::{Shrunk, TiledRegion, Verdict};

/// Orders and places `file` for a device, which may be given as just its [`Kernels`].
///
/// Under the default goal the model keeps its operators. Any other goal is for the whole arena, and
/// is met by tiling if it must be. [`Goal::Percent`] is of the given file's arena.
pub fn shrink(
    file: &[u8],
    device: impl Into<Device>,
    options: &Options,
) -> Result<Shrunk, TfliteError> {
    run(file, device.into(), options, false)
}

/// The same, with [`Shrunk::curve`].
pub fn sweep(
    file: &[u8],
    device: impl Into<Device>,
    options: &Options,
) -> Result<Shrunk, TfliteError> {
    run(file, device.into(), options, true)
}

fn run(
    file: &[u8],
    device: Device,
    options: &Options,
    sweeps: bool,
) -> Result<Shrunk, TfliteError> {
    if device.possible().is_empty() {
        return Err(TfliteError::Unsupported(
            "those kernels are not for that core and word size".into(),
        ));
    }
    let model = Model::read(file)?;
    refuse_missing_kernels(&model)?;
    let job = Job { given: Rewrite::unchanged(&model, device)?, model: &model, device };
    let budget = match options.goal {
        Goal::Budget(bytes) => Some(bytes),
        Goal::Percent(percent) => Some((job.given.arena.bytes as f64 * percent / 100.0) as u64),
        Goal::LeastPeak | Goal::WithinForward => None,
    };
    let marked = with_inputs_kept(&model, device)?;
    let (shrunk, cause) = match refuse_immovable(&model) {
        Ok(()) => job.improve(marked.as_deref(), budget, options, sweeps)?,
        Err(TfliteError::Immovable(reason)) if marked.is_none() => {
            let cause = format!("The model cannot be changed, since {reason}");
            let mut shrunk = job.describe(&job.given, Verdict::Immovable(reason))?;
            shrunk.curve.extend(sweeps.then(|| point(&shrunk)));
            (shrunk, cause)
        }
        Err(error) => {
            return Err(TfliteError::Unsupported(format!("cannot keep the inputs, since {error}")));
        }
    };
    let shrunk = Shrunk { budget_bytes: budget, ..shrunk };
    match budget.filter(|&bytes| shrunk.after.bytes > bytes) {
        None => Ok(shrunk),
        Some(budget_bytes) => {
            Err(TfliteError::OverBudget(OverBudget { budget_bytes, least: shrunk, cause }.into()))
        }
    }
}

/// The model with its inputs as variables, if that changes it. A plan alone cannot keep an input,
/// since the interpreter would put scratch buffers over it.
fn with_inputs_kept(model: &Model, device: Device) -> Result<Option<Vec<u8>>, TfliteError> {
    let (main, mut edit) = (&model.subgraphs[0], Edit::new(model));
    let is_reused = |&&input: &&usize| main.tensors[input].storage == Storage::Arena;
    let inputs = Vec::from_iter(main.inputs.iter().filter(is_reused));
    inputs.iter().for_each(|&&input| edit.tensors[input] = NewTensor::Variable(input));
    (device.keeps_inputs && !inputs.is_empty()).then(|| edit.write(model)).transpose()
}

fn point(shrunk: &Shrunk) -> Point {
    Point {
        budget_bytes: shrunk.after.bytes,
        used_bytes: shrunk.after.bytes,
        added_cost: shrunk.added_work(),
        added_flops: shrunk.added_multiplications(),
    }
}

struct Job<'a> {
    model: &'a Model<'a>,
    given: Rewrite,
    device: Device,
}

impl Job<'_> {
    /// The least work within the goal or else the least arena, and what sets its size. `marked`
    /// stands for the given file.
    fn improve(
        &self,
        marked: Option<&[u8]>,
        budget: Option<u64>,
        options: &Options,
        sweeps: bool,
    ) -> Result<(Shrunk, String), TfliteError> {
        let source = Model::read(marked.unwrap_or(self.model.file))?;
        let fault = Head::of(self.model, Build::Reference)?.fault(self.device.kernels);
        let baseline = (marked.is_none() && fault.is_none()).then_some(&self.given);
        let planned = fault.map_or(Verdict::Planned, Verdict::Replaced);
        let (best, layout) = best_untiled(&source, baseline, self.device, options.limits)?;
        let verdict = if best.is_some() { planned.clone() } else { Verdict::NoGain };
        let untiled = best.as_ref().unwrap_or(&self.given);
        let mut shrunk = self.describe(untiled, verdict)?;

        let must_tile =
            options.goal == Goal::LeastPeak || budget.is_some_and(|it| untiled.arena.bytes > it);
        let mut chosen = None;
        if must_tile || sweeps {
            let mut fitter =
                Fitter::new(&source, &layout.orders[0], untiled, self.device, options.limits);
            let mut curve = Vec::new();
            if sweeps {
                curve.push(point(&shrunk));
                for built in fitter.sweep(untiled.arena.bytes)? {
                    curve.push(point(&self.describe(&built.rewrite, Verdict::Planned)?));
                }
            }
            if must_tile {
                let fitting = budget.map(|bytes| fitter.within(bytes)).transpose()?.flatten();
                chosen = if fitting.is_some() { fitting } else { fitter.least()? };
                chosen.take_if(|built| built.rewrite.arena.bytes >= untiled.arena.bytes);
            }
            if let Some(built) = &chosen {
                shrunk = self.describe(&built.rewrite, planned)?;
                shrunk.regions = self.regions(built, &fitter.tiler.order);
            }
            shrunk.curve = cheapest(curve);
        }
        self.finish(shrunk, chosen.as_deref(), &layout)
    }

    fn finish(
        &self,
        mut shrunk: Shrunk,
        built: Option<&Built>,
        untiled: &Layout,
    ) -> Result<(Shrunk, String), TfliteError> {
        let main = built.map_or(&untiled.main, |built| &built.main);
        shrunk.bound_bytes = Some(built.map_or(untiled.bound_bytes, |built| built.bound_bytes));
        shrunk.chart =
            Some(Chart::new(main, shrunk.after.bytes, &untiled.main.0, shrunk.before.tail_bytes)?);

        let model = Model::read(&shrunk.file)?;
        let (build, _) = built
            .map_or(&self.given, |built| &built.rewrite)
            .arenas
            .largest(&self.device.budgeted());
        let cause = Head::of(&model, build)?.fullest().map(|(operator, index)| {
            let (new, whole) = (&model.subgraphs[0], built.and_then(|built| built.wholes[index]));
            let name = &self.model.subgraphs[0].tensors[whole.unwrap_or(index)].name;
            let (part, bytes) = (whole.map_or("", |_| "a tile of "), new.tensors[index].bytes());
            let kind = &new.operators[operator].kind;
            format!("The head is fullest in a {kind}, where the largest is {part}tensor {name:?}, of {bytes} bytes")
        });
        Ok((shrunk, cause.unwrap_or_else(|| "No tensor of the main subgraph sets it".into())))
    }

    fn regions(&self, built: &Built, order: &[usize]) -> Vec<TiledRegion> {
        let main = &self.model.subgraphs[0];
        let describe = |region: &lowwater_tiling::Region| {
            let output = &main.tensors[main.operators[order[region.ops.end - 1]].outputs[0]];
            let grid = region.counts()[lowwater_tiling::RANK - output.shape.len()..].to_vec();
            TiledRegion { operators: order[region.ops.clone()].to_vec(), grid }
        };
        built.tiling.regions.iter().map(describe).collect()
    }

    /// The figures that the two files give.
    fn describe(&self, rewrite: &Rewrite, verdict: Verdict) -> Result<Shrunk, TfliteError> {
        let new = Model::read(&rewrite.file)?;
        let (models, rewrites) = ([self.model, &new], [&self.given, rewrite]);
        let [old_kinds, new_kinds] =
            models.map(|it| BTreeSet::from_iter(it.calls().map(|call| &call.operator.kind)));
        let possible = self.device.possible();
        let libraries = possible.chunk_by(|a, b| a.name() == b.name());
        let of_head = if self.device.kernels == Kernels::Any {
            vec![Build::Reference]
        } else {
            self.device.budgeted()
        };
        let [before_bytes, after_bytes] =
            rewrites.map(|it| it.arenas.largest(&of_head).1.head_bytes);
        let is_unknown = |call: &Call| call.scratch(Build::Reference).is_none();
        let total =
            |of: fn(Call) -> u64| models.map(|it| it.calls().map(of).fold(0, u64::saturating_add));
        Ok(Shrunk {
            file: rewrite.file.clone(),
            verdict,
            budget_bytes: None,
            before: self.given.arena,
            after: rewrite.arena,
            by_kernels: libraries
                .map(|builds| (builds[0].name(), rewrites.map(|it| it.arenas.largest(builds).1)))
                .collect(),
            before_bytes,
            after_bytes,
            bound_bytes: None,
            variable_bytes: Head::of(&new, Build::Reference)?.variable_bytes(),
            unknown_operators: new
                .calls()
                .filter(is_unknown)
                .map(|call| call.operator.kind.clone())
                .collect(),
            regions: Vec::new(),
            multiplications: total(|call| call.multiplications()),
            work: total(|call| call.work()),
            added_operators: new_kinds.difference(&old_kinds).map(|&kind| kind.clone()).collect(),
            curve: Vec::new(),
            chart: None,
        })
    }
}

/// From the least budget up, each point that takes less work than all before it.
fn cheapest(mut points: Vec<Point>) -> Vec<Point> {
    points.sort_by_key(|point| point.budget_bytes);
    points.dedup_by(|larger, smaller| larger.added_cost >= smaller.added_cost);
    points
}
