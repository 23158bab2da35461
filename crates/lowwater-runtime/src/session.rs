//! A model that is ready to run.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use lowwater_onnx::{Model, TensorType};

use crate::allowance::Allowance;
use crate::execute::Engine;
use crate::layout::Ports;
use crate::machine::Machine;
use crate::memory::{Block, Memory, Place};
use crate::program::Program;
use crate::weights::total_bytes;
use crate::{Executor, RuntimeError};

/// How a model is planned and run.
#[derive(Clone, Default)]
pub struct Settings<'a> {
    /// The order of the steps.
    pub executor: Executor,
    /// By default, one for each core.
    pub threads: Option<NonZeroUsize>,
    /// The planner's options. A budget bounds the arena and ONNX Runtime's tensors together, and
    /// may cause recomputation.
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

    pub(crate) fn budget_bytes(&self) -> Option<usize> {
        match self.planning.goal {
            lowwater::Goal::Budget(bytes) => Some(bytes.try_into().unwrap_or(usize::MAX)),
            _ => None,
        }
    }
}

/// The memory that a session holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Footprint {
    /// All tensors but the caller's own, and scratch space.
    pub arena_bytes: u64,
    /// The constants.
    pub weight_bytes: u64,
    /// The most that ONNX Runtime's own tensors took in the last run, if it is used.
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

impl<'a> StepTime<'a> {
    pub(crate) fn all(program: &'a Program, engine: &'a Engine) -> impl Iterator<Item = Self> {
        program.steps.iter().enumerate().map(|(index, step)| {
            let node = &program.lowered.model.nodes[step.operator];
            let backend = program.lowered.operators[step.operator].backend;
            Self { name: &node.name, kind: &node.op_type, backend, time: engine.time_of(index) }
        })
    }
}

/// A model that is planned for one set of shapes, with its inputs and outputs in the arena.
pub struct Session {
    program: Program,
    engine: Engine,
    machine: Machine,
    /// What the budget leaves beside the arena.
    spare_bytes: Option<usize>,
    fallback_bytes: usize,
    is_set: Vec<bool>,
}

impl Session {
    /// Plans `model` and reads its weights.
    pub fn new(model: Model, settings: &Settings) -> Result<Self, RuntimeError> {
        let mut machine = Machine::new(settings)?;
        let program = Program::new(model, Ports::InArena, &mut machine.means(settings))?;
        let arena_bytes = program.layout.arena_bytes;
        machine.fit_arena(arena_bytes, None)?;
        Ok(Self {
            engine: Engine::new(&program, settings.executor, machine.workers.count()),
            spare_bytes: settings.budget_bytes().map(|bytes| bytes.saturating_sub(arena_bytes)),
            fallback_bytes: 0,
            is_set: vec![false; program.inputs.len()],
            program,
            machine,
        })
    }

    /// The name and type of each input.
    pub fn inputs(&self) -> impl Iterator<Item = (&str, &TensorType)> {
        let model = &self.program.lowered.model;
        model.inputs.iter().map(|&id| (model.values[id].name.as_str(), &model.values[id].ty))
    }

    /// Copies an input into the arena. A run may overwrite it, so every run needs every input.
    pub fn set_input(
        &mut self,
        name: &str,
        ty: &TensorType,
        bytes: &[u8],
    ) -> Result<(), RuntimeError> {
        let refuse = |cause| Err(RuntimeError::Input { name: name.into(), cause });
        let Some((index, (_, taken))) = self.inputs().enumerate().find(|input| input.1.0 == name)
        else {
            let names: Vec<_> = self.inputs().map(|input| input.0).collect();
            return refuse(format!("is not in the model, whose inputs are {names:?}"));
        };
        if ty != taken {
            return refuse(format!("is {ty}, but the model takes {taken}"));
        }
        if bytes.len() != ty.bytes() {
            return refuse(format!("has {} bytes, but {ty} has {}", bytes.len(), ty.bytes()));
        }
        let range = self.program.inputs[index].range.clone();
        self.machine.arena[range.clone()].copy_from_slice(&bytes[..range.len()]);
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
        self.machine.revive_threads()?;
        let (Machine { arena, workers, .. }, program) = (&mut self.machine, &self.program);
        let allowance = &Allowance::new(self.spare_bytes);
        let memory = Memory { blocks: &[Block::writable(arena)], allowance };
        let ran = self.engine.run(program, &memory, workers);
        self.fallback_bytes = allowance.peak_bytes();
        ran.map_err(|error| error.beside(program.layout.arena_bytes))?;
        let (model, arena) = (&program.lowered.model, &self.machine.arena);
        Ok(model.outputs.iter().zip(&program.outputs).map(move |((name, id), place)| {
            let bytes = match place {
                Place::Variable(span) => &arena[span.range.clone()],
                Place::Constant(constant) => &constant[..],
            };
            Output { name, ty: &model.values[*id].ty, bytes }
        }))
    }

    /// The steps, in the plan's order.
    pub fn profile(&self) -> impl Iterator<Item = StepTime<'_>> {
        StepTime::all(&self.program, &self.engine)
    }

    /// How many steps are recomputations.
    pub fn repeats(&self) -> usize {
        self.program.repeats()
    }

    /// The memory that it holds.
    pub fn footprint(&self) -> Footprint {
        Footprint {
            arena_bytes: self.program.layout.arena_bytes as u64,
            weight_bytes: total_bytes(self.program.constants()),
            onnxruntime_bytes: self.program.has_guests().then_some(self.fallback_bytes as u64),
        }
    }
}
