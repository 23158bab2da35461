//! A model that is ready to run.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use lowwater_kernels::Workers;
use lowwater_onnx::{Model, TensorType};
use memmap2::MmapMut;

use crate::execute::Engine;
use crate::memory::{Place, reserve};
use crate::native::Native;
use crate::onnxruntime::OnnxRuntime;
use crate::program::Program;
use crate::weights::Weights;
use crate::{Executor, RuntimeError, partition};

/// More threads than this are a mistake on any machine.
const MAX_THREADS: usize = 1024;

/// How a model is planned and run.
#[derive(Clone, Default)]
pub struct Settings<'a> {
    /// The order of the steps.
    pub executor: Executor,
    /// By default, one for each core.
    pub threads: Option<NonZeroUsize>,
    /// The planner's options. A budget bounds the arena, and may cause recomputation.
    pub planning: lowwater::Options<'a>,
    /// ONNX Runtime's shared library, which is loaded only if an operator needs it. By default it
    /// is `ORT_DYLIB_PATH`, or else the one that the system finds.
    pub onnxruntime: Option<PathBuf>,
}

impl Settings<'_> {
    pub(crate) fn thread_count(&self) -> usize {
        let cores = || std::thread::available_parallelism().ok();
        self.threads.or_else(cores).map_or(1, usize::from)
    }
}

/// The memory that a session holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Footprint {
    /// Inputs, outputs, everything between them, and scratch space.
    pub arena_bytes: u64,
    /// The constants.
    pub weight_bytes: u64,
    /// The peaks of ONNX Runtime's tensor allocators so far, added up, if it is used and tells.
    pub onnxruntime_bytes: Option<u64>,
}

/// A result, which lies in the session until the next input is set.
#[derive(Clone, Copy, Debug)]
pub struct Output<'a> {
    /// Its name in the file.
    pub name: &'a str,
    /// Its element type and shape.
    pub ty: &'a TensorType,
    /// Its elements, row-major and aligned.
    pub bytes: &'a [u8],
}

/// One step of the plan.
#[derive(Clone, Copy, Debug)]
pub struct StepTime<'a> {
    /// The node's name.
    pub name: &'a str,
    /// Its operator's type.
    pub kind: &'a str,
    /// `native` or `onnxruntime`.
    pub backend: &'a str,
    /// How long it took in the last run.
    pub time: Duration,
}

/// The part of a session that depends on the inputs' shapes.
pub(crate) struct Planned {
    pub program: Program,
    engine: Engine,
}

impl Planned {
    pub fn new(
        model: Model,
        weights: &mut Weights,
        settings: &Settings,
        threads: usize,
    ) -> Result<Self, RuntimeError> {
        let second = OnnxRuntime::new(settings.onnxruntime.clone(), threads);
        let lowered = partition::lower(model, &Native, &second)?;
        let mut planning = settings.planning;
        planning.limits.threads = planning.limits.threads.or(settings.threads);
        let program = Program::new(lowered, weights, &planning)?;
        Ok(Self { engine: Engine::new(&program, settings.executor, threads), program })
    }
}

/// A planned model, with its weights, its arena and its threads.
pub struct Session {
    planned: Planned,
    weights: Weights,
    arena: MmapMut,
    workers: Workers,
    is_set: Vec<bool>,
}

fn start_threads(threads: usize) -> Result<Workers, RuntimeError> {
    let too_many = || Err(std::io::Error::other(format!("the most is {MAX_THREADS}")));
    let workers = if threads > MAX_THREADS { too_many() } else { Workers::new(threads) };
    let action = format!("start {threads} threads");
    workers.map_err(|cause| RuntimeError::System { action, cause })
}

impl Session {
    /// Plans `model` and reads its weights.
    pub fn new(model: Model, settings: &Settings) -> Result<Self, RuntimeError> {
        let workers = start_threads(settings.thread_count())?;
        let mut weights = Weights::default();
        let planned = Planned::new(model, &mut weights, settings, workers.count())?;
        Ok(Self {
            arena: reserve(planned.program.arena_bytes, "the arena")?,
            is_set: vec![false; planned.program.inputs.len()],
            planned,
            weights,
            workers,
        })
    }

    /// Plans the same file at other sizes, with the weights that are here already.
    pub(crate) fn plan(
        &mut self,
        model: Model,
        settings: &Settings,
    ) -> Result<Planned, RuntimeError> {
        Planned::new(model, &mut self.weights, settings, self.workers.count())
    }

    pub(crate) fn program(&self) -> &Program {
        &self.planned.program
    }

    /// Takes up another plan, and returns the one that it had. The arena only grows.
    pub(crate) fn switch_to(&mut self, planned: Planned) -> Result<Planned, RuntimeError> {
        if planned.program.arena_bytes > self.arena.len() {
            self.arena = reserve(planned.program.arena_bytes, "the arena")?;
        }
        self.is_set = vec![false; planned.program.inputs.len()];
        Ok(std::mem::replace(&mut self.planned, planned))
    }

    /// The name and type of each input.
    pub fn inputs(&self) -> impl Iterator<Item = (&str, &TensorType)> {
        self.planned.program.inputs.iter().map(|port| (port.name.as_str(), &port.ty))
    }

    /// Copies an input into the arena. A run may overwrite it, so every run needs every input.
    pub fn set_input(
        &mut self,
        name: &str,
        ty: &TensorType,
        bytes: &[u8],
    ) -> Result<(), RuntimeError> {
        let refuse = |cause| Err(RuntimeError::Input { name: name.into(), cause });
        let Some(index) = self.inputs().position(|input| input.0 == name) else {
            let names: Vec<_> = self.inputs().map(|input| input.0).collect();
            return refuse(format!("is not in the model, whose inputs are {names:?}"));
        };
        let port = &self.planned.program.inputs[index];
        if *ty != port.ty {
            return refuse(format!("is {ty}, but the model takes {}", port.ty));
        }
        if bytes.len() != ty.bytes() {
            return refuse(format!("has {} bytes, but {ty} has {}", bytes.len(), ty.bytes()));
        }
        self.arena[port.place.clone()].copy_from_slice(&bytes[..port.place.len()]);
        self.is_set[index] = true;
        Ok(())
    }

    /// Runs the model on the inputs that were set, and returns its outputs in the file's order.
    pub fn run(&mut self) -> Result<impl Iterator<Item = Output<'_>>, RuntimeError> {
        if let Some(((name, ty), _)) = self.inputs().zip(&self.is_set).find(|(_, is_set)| !**is_set)
        {
            let cause = format!("is missing; the model takes {ty}");
            return Err(RuntimeError::Input { name: name.into(), cause });
        }
        self.is_set.fill(false);
        if self.workers.is_inherited() {
            self.workers = start_threads(self.workers.count())?;
        }
        self.planned.engine.run(&self.planned.program, &mut self.arena, &self.workers)?;
        Ok(self.planned.program.outputs.iter().map(|port| {
            let bytes = match port.place.clone() {
                Place::Arena(range) => &self.arena[range],
                Place::Weights(number) => &self.planned.program.constants[number][..],
            };
            Output { name: &port.name, ty: &port.ty, bytes }
        }))
    }

    /// The steps, in the plan's order.
    pub fn profile(&self) -> impl Iterator<Item = StepTime<'_>> {
        self.planned.program.steps.iter().enumerate().map(|(index, step)| {
            let operator = &self.planned.program.operators[step.operator];
            let (backend, time) = (operator.backend, self.planned.engine.time_of(index));
            StepTime { name: &operator.name, kind: &operator.kind, backend, time }
        })
    }

    /// How many steps are recomputations.
    pub fn repeats(&self) -> usize {
        self.planned.program.repeats
    }

    /// The memory that it holds.
    pub fn footprint(&self) -> Footprint {
        self.planned.program.footprint()
    }
}
