//! What is kept of a stage from one run to the next.

use std::sync::Arc;
use std::time::Duration;

use index_vec::IndexVec;
use lowwater_onnx::{Model, Node, Stage, ValueId};

use crate::backend::Backend;
use crate::execute::Engine;
use crate::layout::Ports;
use crate::machine::Machine;
use crate::native::{Native, nonzero};
use crate::onnxruntime::{NAME, OnnxRuntime, Opened};
use crate::program::Program;
use crate::weights::Constant;
use crate::{RuntimeError, Settings, StepTime};

/// The most lowerings of one stage. They differ in which axes have size 0 or 1.
const KEPT_PROGRAMS: usize = 6;

pub(super) struct Planned {
    pub program: Program,
    pub engine: Engine,
    /// The id in the trace of each of the stage's own values.
    pub origins: IndexVec<ValueId, ValueId>,
}

/// A node that runs by itself.
pub(super) struct Unsized {
    pub node: Node,
    /// A native `NonZero` has none.
    pub opened: Option<Opened>,
    pub inputs: Vec<ValueId>,
    /// For each of its inputs that is a constant.
    pub constants: Vec<Option<Arc<Constant>>>,
    pub time: Duration,
}

#[derive(Default)]
pub(super) struct Prepared {
    /// The most recently used first.
    programs: Vec<Planned>,
    /// Whether the first of those is for the last run's sizes.
    is_current: bool,
    pub last: Option<Unsized>,
}

pub(super) fn open(
    fallback: &OnnxRuntime,
    model: &Model,
    node: &Node,
) -> Result<Option<Opened>, RuntimeError> {
    if nonzero::accepts(model, node) {
        return Ok(None);
    }
    fallback.open_node(model, node).map(Some).map_err(|cause| {
        let cause = format!("only running it tells its sizes; {}: {cause}", fallback.name());
        RuntimeError::unsupported(model, node, cause)
    })
}

impl Prepared {
    /// The program for the sizes that `model` has now, unless there is nothing to compute.
    pub fn program(
        &mut self,
        model: &Model,
        stage: &Stage,
        is_changed: bool,
        machine: &mut Machine,
        settings: &Settings,
    ) -> Result<Option<&mut Planned>, RuntimeError> {
        let was_current = std::mem::take(&mut self.is_current);
        if stage.results.iter().all(|&id| model.values[id].constant.is_some()) {
            return Ok(None);
        }
        if !was_current || is_changed || self.programs[0].program.is_over(settings.planning.goal) {
            self.plan(model, stage, machine, settings)?;
        }
        self.is_current = true;
        Ok(self.programs.first_mut())
    }

    fn plan(
        &mut self,
        model: &Model,
        stage: &Stage,
        machine: &mut Machine,
        settings: &Settings,
    ) -> Result<(), RuntimeError> {
        let (threads, mut means) = (machine.workers.count(), machine.means(settings));
        let suits = |it: &Planned| it.program.lowered.suits(model, &it.origins);
        // One that cannot take the sizes is dropped, but not before its weights have a new holder.
        let mut found = self.programs.iter().position(suits).map(|at| self.programs.remove(at));
        let resize = |it: &mut Planned| it.program.resize(model, &it.origins, &mut means).is_ok();
        let (program, origins) = match found.take_if(resize) {
            Some(Planned { program, origins, .. }) => (program, origins),
            None => {
                let (own, origins) = stage.extract(model, &stage.results);
                (Program::new(own, Ports::Lent, &mut means)?, origins)
            }
        };
        let engine = Engine::new(&program, settings.executor, threads);
        self.programs.insert(0, Planned { program, engine, origins });
        self.programs.truncate(KEPT_PROGRAMS);
        Ok(())
    }

    /// Readies the stage's last node for the types that its inputs have now.
    pub fn open_last(
        &mut self,
        model: &Model,
        node: &Node,
        machine: &mut Machine,
    ) -> Result<(), RuntimeError> {
        let opened = open(&machine.fallback, model, node)?;
        let supply = |&id: &ValueId| {
            let constant = model.values[id].constant.as_ref();
            constant.map(|_| machine.weights.supply(model, id, None)).transpose()
        };
        let inputs = opened.as_ref().map_or_else(|| node.reads().collect(), |it| it.inputs.clone());
        let constants = inputs.iter().map(supply).collect::<Result<_, _>>()?;
        let node = Node { name: node.name.clone(), op_type: node.kind(), ..Node::default() };
        self.last = Some(Unsized { node, opened, inputs, constants, time: Duration::ZERO });
        Ok(())
    }

    pub fn current(&self) -> Option<&Planned> {
        self.programs.first().filter(|_| self.is_current)
    }

    pub fn profile(&self) -> impl Iterator<Item = StepTime<'_>> {
        let last = self.last.iter().map(|Unsized { node, opened, time, .. }| StepTime {
            name: &node.name,
            kind: &node.op_type,
            backend: if opened.is_some() { NAME } else { Native.name() },
            time: *time,
        });
        self.current().into_iter().flat_map(|it| StepTime::all(&it.program, &it.engine)).chain(last)
    }

    pub fn constants(&self) -> impl Iterator<Item = &Arc<Constant>> {
        let planned = self.current().into_iter().flat_map(|it| it.program.constants());
        planned.chain(self.last.iter().flat_map(|last| last.constants.iter().flatten()))
    }
}
