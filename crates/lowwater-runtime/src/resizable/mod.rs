//! A model whose sizes change between runs, or depend on its data.

mod run;
mod stage;

use std::collections::BTreeSet;
use std::sync::Arc;

use lowwater_onnx::{
    Decision, Dims, Model, ModelFile, OnnxError, Replay, Runner, Signature, Stage, TensorType,
    Trace, ValueId,
};

use crate::machine::Machine;
use crate::weights::total_bytes;
use crate::{Buffer, Footprint, RuntimeError, Settings, StepTime};
use run::{Run, Usage};
use stage::Prepared;

/// The most ways through a model that stay planned.
const KEPT_ROUTES: usize = 8;

/// A tensor of the caller's, which a run reads where it lies.
#[derive(Clone, Copy, Debug)]
pub struct Input<'a> {
    /// Its name in the file. It may be that of an overridable initializer.
    pub name: &'a str,
    /// Its element type and shape.
    pub ty: &'a TensorType,
    /// Its elements, row-major and aligned.
    pub bytes: &'a [u8],
}

/// An output, which a run has written straight into memory that the caller keeps.
#[derive(Debug)]
pub struct OwnedOutput {
    /// Its element type and shape.
    pub ty: TensorType,
    /// Its elements, row-major.
    pub bytes: Buffer,
}

/// One way through the model, and the plans of its stages.
struct Route {
    trace: Trace,
    stages: Vec<Prepared>,
}

/// One session for any input sizes. All its plans share the weights, the arena and the threads.
pub struct Resizable {
    file: Arc<ModelFile>,
    signature: Signature,
    dims: Dims,
    machine: Machine,
    /// The most recently used first.
    routes: Vec<Route>,
    usage: Usage,
}

impl Resizable {
    /// An effort for the planner where a run waits for it, and no budget is at stake.
    pub const HURRIED_EFFORT: f64 = 0.01;

    /// Plans nothing yet. `dims` are sizes that every run must have. The threads and the fallback
    /// are those of these `settings`.
    pub fn new(
        file: Arc<ModelFile>,
        dims: Dims,
        settings: &Settings,
    ) -> Result<Self, RuntimeError> {
        let (signature, machine) = (file.signature()?, Machine::new(settings)?);
        let ports = signature.inputs.iter().chain(&signature.outputs);
        if let Some(port) = ports.into_iter().find(|port| port.is_shapeless) {
            let place = format!("{:?}", port.name);
            let cause = "is not a tensor of numbers, so has no fixed size".into();
            return Err(OnnxError::Shapeless { place, cause }.into());
        }
        Ok(Self { file, signature, dims, machine, routes: Vec::new(), usage: Usage::default() })
    }

    /// What the file declares of its inputs and outputs.
    pub fn signature(&self) -> &Signature {
        &self.signature
    }

    /// The model for inputs of these types, unless a shape in it depends on data.
    pub fn fixed_model(
        &self,
        inputs: &[(&str, &TensorType)],
    ) -> Result<Option<Model>, RuntimeError> {
        let Some(Trace { model, stages, .. }) = self.foresee(inputs)? else { return Ok(None) };
        let results: Vec<_> = model.outputs.iter().map(|&(_, id)| id).collect();
        let wanted = [&model.inputs[..], &results].concat();
        let (own, origins) = stages[0].extract(&model, &wanted);
        let local = |id| origins.position(|&origin| origin == id).expect("it was asked for");
        Ok(Some(Model {
            inputs: model.inputs.iter().map(|&id| local(id)).collect(),
            outputs: model.outputs.into_iter().map(|(name, id)| (name, local(id))).collect(),
            ..own
        }))
    }

    /// Plans for inputs of these types and reads the weights, unless a shape depends on data.
    pub fn load(
        &mut self,
        inputs: &[(&str, &TensorType)],
        settings: &Settings,
    ) -> Result<(), RuntimeError> {
        let Some(trace) = self.foresee(inputs)? else { return Ok(()) };
        let mut stage = Prepared::default();
        let program =
            stage.program(&trace.model, &trace.stages[0], true, &mut self.machine, settings)?;
        let arena_bytes = program.map_or(0, |planned| planned.program.layout.arena_bytes);
        self.usage = Usage { arena_bytes, ..Usage::default() };
        self.routes.insert(0, Route { trace, stages: vec![stage] });
        Ok(())
    }

    /// The trace, if it needs no data. Otherwise the first node without sizes is checked.
    fn foresee(&self, inputs: &[(&str, &TensorType)]) -> Result<Option<Trace>, RuntimeError> {
        struct Idle<'a>(&'a Machine, Result<(), RuntimeError>);

        impl Runner for Idle<'_> {
            fn run(
                &mut self,
                model: &Model,
                stage: &Stage,
                _: usize,
                _: bool,
            ) -> Option<Vec<TensorType>> {
                if let Some(node) = &stage.unsized_node {
                    self.1 = stage::open(&self.0.fallback, model, node).map(drop);
                }
                None
            }

            fn read(&mut self, _: &Model, _: ValueId) -> Option<&[u8]> {
                None
            }
        }

        let inputs = Vec::from_iter(self.order(inputs)?.into_iter().map(|at| inputs[at]));
        let mut idle = Idle(&self.machine, Ok(()));
        match self.file.trace(&self.dims, &inputs, &mut idle) {
            Err(OnnxError::Halted) => idle.1.map(|()| None),
            trace => Ok(Some(trace?)),
        }
    }

    /// Checks `inputs` against the signature, and returns their positions in its order.
    fn order(&self, inputs: &[(&str, &TensorType)]) -> Result<Vec<usize>, RuntimeError> {
        let position = |name: &str| inputs.iter().position(|input| input.0 == name);
        let defaults = self.signature.overridable.iter().map(|port| &port.name);
        let given: BTreeSet<_> =
            defaults.filter(|name| position(name).is_some()).cloned().collect();
        let extended = (!given.is_empty()).then(|| self.signature.overriding(&given));
        let signature = extended.as_ref().unwrap_or(&self.signature);
        let shapes: Vec<_> = inputs.iter().map(|&(name, ty)| (name, &ty.shape[..])).collect();
        signature.bind(&shapes, self.dims.clone())?;
        let check = |port: &lowwater_onnx::Port| {
            let at = position(&port.name).expect("binding has found every input");
            match port.element.filter(|&element| element != inputs[at].1.element) {
                Some(element) => {
                    let cause = format!("is {}, but the model takes {element}", inputs[at].1);
                    Err(RuntimeError::Input { name: port.name.clone(), cause })
                }
                None => Ok(at),
            }
        };
        signature.inputs.iter().map(check).collect()
    }

    /// Runs the model, and returns its outputs in the file's order. `settings` give the budget,
    /// and apply to whatever must be planned.
    pub fn run(
        &mut self,
        inputs: &[Input],
        settings: &Settings,
    ) -> Result<Vec<OwnedOutput>, RuntimeError> {
        let typed: Vec<_> = inputs.iter().map(|input| (input.name, input.ty)).collect();
        let inputs: Vec<_> = self.order(&typed)?.into_iter().map(|at| inputs[at]).collect();
        inputs.iter().try_for_each(Input::check)?;
        self.machine.revive_threads()?;
        self.machine.recycler.begin_run();
        let types: Vec<_> = inputs.iter().map(|input| input.ty).collect();
        let (mut decisions, mut next) = (Vec::<Decision>::new(), 0);
        while let Some(Route { trace, stages }) = self.routes.get_mut(next) {
            next += 1;
            let names = trace.model.inputs.iter().map(|&id| &trace.model.values[id].name);
            let is_same_feed = names.eq(inputs.iter().map(|input| input.name));
            if !is_same_feed || trace.is_by_chance || !trace.allows(&decisions) {
                continue;
            }
            let mut run = Run::new(&inputs, stages, &mut self.machine, settings);
            let replay = trace.replay(&types, &mut run);
            match run.explain(replay)? {
                Replay::Done => {
                    let outputs = run.finish(&trace.model, &mut self.usage);
                    self.routes[..next].rotate_right(1);
                    return outputs;
                }
                Replay::Diverged(so_far) => decisions = so_far,
                Replay::Outgrown => {
                    // It goes last, and keeps its weights for the new trace.
                    self.routes[next - 1..].rotate_left(1);
                    break;
                }
            }
        }
        self.explore(&inputs, settings)
    }

    /// Reads the file again, and runs each stage as it is found.
    fn explore(
        &mut self,
        inputs: &[Input],
        settings: &Settings,
    ) -> Result<Vec<OwnedOutput>, RuntimeError> {
        let typed: Vec<_> = inputs.iter().map(|input| (input.name, input.ty)).collect();
        let mut stages = Vec::new();
        let mut run = Run::new(inputs, &mut stages, &mut self.machine, settings);
        let trace = self.file.trace(&self.dims, &typed, &mut run);
        let trace = run.explain(trace)?;
        let last = trace.stages.len() - 1;
        run.stage(&trace.model, &trace.stages[last], last, true)?;
        let outputs = run.finish(&trace.model, &mut self.usage);
        self.routes.retain(|route| !route.trace.is_by_chance);
        self.routes.insert(0, Route { trace, stages });
        self.routes.truncate(KEPT_ROUTES);
        outputs
    }

    fn stages(&self) -> impl Iterator<Item = &Prepared> {
        self.routes.iter().take(1).flat_map(|route| &route.stages)
    }

    /// The steps of the last run, in its order.
    pub fn profile(&self) -> impl Iterator<Item = StepTime<'_>> {
        self.stages().flat_map(Prepared::profile)
    }

    /// How many of those steps are recomputations.
    pub fn repeats(&self) -> usize {
        self.stages().filter_map(Prepared::current).map(|planned| planned.program.repeats()).sum()
    }

    /// The memory of the last run, once there is a plan.
    pub fn footprint(&self) -> Option<Footprint> {
        self.routes.first()?;
        let has_guests = self.profile().any(|step| step.backend != "native");
        Some(Footprint {
            arena_bytes: self.usage.arena_bytes as u64,
            weight_bytes: total_bytes(self.stages().flat_map(Prepared::constants)),
            onnxruntime_bytes: has_guests.then_some(self.usage.fallback_bytes as u64),
        })
    }
}

impl Input<'_> {
    fn check(&self) -> Result<(), RuntimeError> {
        let Self { name, ty, bytes } = *self;
        let width = ty.element.bits().div_ceil(8).min(8);
        let cause = if bytes.len() != ty.bytes() {
            format!("has {} bytes, but {ty} has {}", bytes.len(), ty.bytes())
        } else if !bytes.is_empty() && !bytes.as_ptr().addr().is_multiple_of(width) {
            format!("is not aligned to {width} bytes")
        } else {
            return Ok(());
        };
        Err(RuntimeError::Input { name: name.into(), cause })
    }
}
