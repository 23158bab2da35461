//! One run through the stages: what lies between them, and the budget that they share.

use std::collections::{HashMap, HashSet};
use std::ops::Deref;
use std::sync::Arc;
use std::time::Instant;

use lowwater::Goal;
use lowwater::deploy::DeployError;
use lowwater_onnx::{Model, Node, OnnxError, Runner, Stage, TensorType, ValueId};

use super::stage::{Planned, Prepared};
use super::{Input, OwnedOutput};
use crate::allowance::Allowance;
use crate::machine::Machine;
use crate::memory::{Block, Memory, Place};
use crate::native::nonzero;
use crate::{Buffer, RuntimeError, Settings};

/// The most that a run has held.
#[derive(Clone, Copy, Default)]
pub(super) struct Usage {
    /// With the tensors between stages.
    pub arena_bytes: usize,
    pub fallback_bytes: usize,
}

/// The bytes of an input or of a stage's result. Views share them.
#[derive(Clone)]
enum Held<'a> {
    Lent(&'a [u8]),
    Made(Arc<Buffer>),
}

impl Deref for Held<'_> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::Lent(bytes) => bytes,
            Self::Made(buffer) => buffer,
        }
    }
}

pub(super) struct Run<'a> {
    stages: &'a mut Vec<Prepared>,
    machine: &'a mut Machine,
    settings: &'a Settings<'a>,
    held: HashMap<ValueId, Held<'a>>,
    usage: Usage,
    failure: Option<RuntimeError>,
}

impl Runner for Run<'_> {
    fn run(
        &mut self,
        model: &Model,
        stage: &Stage,
        number: usize,
        is_changed: bool,
    ) -> Option<Vec<TensorType>> {
        let types = self.stage(model, stage, number, is_changed);
        types.map_err(|error| self.failure = Some(error)).ok()
    }

    fn read(&mut self, _: &Model, id: ValueId) -> Option<&[u8]> {
        Some(&self.held[&id])
    }
}

impl<'a> Run<'a> {
    pub fn new(
        inputs: &[Input<'a>],
        stages: &'a mut Vec<Prepared>,
        machine: &'a mut Machine,
        settings: &'a Settings,
    ) -> Self {
        // A trace numbers its inputs first.
        let lend =
            |(at, input): (_, &Input<'a>)| (ValueId::from_usize(at), Held::Lent(input.bytes));
        let held = inputs.iter().enumerate().map(lend).collect();
        Self { stages, machine, settings, held, usage: Usage::default(), failure: None }
    }

    /// Gives the reason why the reading was halted, in place of that bare fact.
    pub fn explain<T>(&mut self, result: Result<T, OnnxError>) -> Result<T, RuntimeError> {
        result.map_err(|error| self.failure.take().unwrap_or(error.into()))
    }

    /// The bytes between stages that the budget must cover.
    fn held_bytes(&self, stage: &Stage) -> usize {
        let made = |id| match self.held.get(id) {
            Some(Held::Made(buffer)) => Some(buffer),
            _ => None,
        };
        let mut seen: HashSet<_> =
            stage.foreseen.iter().filter_map(made).map(Arc::as_ptr).collect();
        let counted = self.held.keys().filter_map(made).filter(|it| seen.insert(Arc::as_ptr(it)));
        counted.map(|buffer| buffer.len()).sum()
    }

    pub fn stage(
        &mut self,
        model: &Model,
        stage: &Stage,
        number: usize,
        is_changed: bool,
    ) -> Result<Vec<TensorType>, RuntimeError> {
        if number == self.stages.len() {
            self.stages.push(Prepared::default());
        }
        for id in &stage.unread {
            self.held.remove(id);
        }
        self.compute(model, stage, number, is_changed)?;
        for id in &stage.released {
            self.held.remove(id);
        }
        let Some(node) = &stage.unsized_node else { return Ok(Vec::new()) };
        if is_changed || self.stages[number].last.is_none() {
            self.stages[number].open_last(model, node, self.machine)?;
        }
        match self.discover(model, stage, node, number) {
            Err(RuntimeError::OverBudget { .. }) if !self.machine.arena.is_empty() => {
                self.machine.fit_arena(0, Some(0))?;
                self.discover(model, stage, node, number)
            }
            types => types,
        }
    }

    /// Runs the nodes whose sizes are known.
    fn compute(
        &mut self,
        model: &Model,
        stage: &Stage,
        number: usize,
        is_changed: bool,
    ) -> Result<(), RuntimeError> {
        let is_counted =
            |id: &&ValueId| model.values[**id].constant.is_none() && !stage.foreseen.contains(id);
        let counted = stage.results.iter().filter(is_counted);
        let result_bytes: usize = counted.map(|&id| model.values[id].ty.bytes()).sum();
        let (beside, budget) =
            (self.held_bytes(stage) + result_bytes, self.settings.budget_bytes());
        let over = |bytes: usize| RuntimeError::OverBudget {
            node: stage.widest_node(model).map(|node| node.name.clone()).unwrap_or_default(),
            least_bytes: bytes as u64,
        };
        let room = budget.map(|bytes| bytes.saturating_sub(beside));
        let mut settings = self.settings.clone();
        settings.planning.goal = room.map_or(settings.planning.goal, |it| Goal::Budget(it as u64));
        let planned =
            self.stages[number].program(model, stage, is_changed, self.machine, &settings);
        let planned = planned.map_err(|error| match error {
            RuntimeError::Plan(DeployError::OverBudget(it)) if beside > 0 || stage.is_by_data => {
                over(beside + it.least.arena_bytes as usize)
            }
            error => error.beside(beside),
        })?;
        let Some(Planned { program, engine, origins }) = planned else { return Ok(()) };
        let (own, arena_bytes) = (&program.lowered.model, program.layout.arena_bytes);
        if budget.is_some_and(|bytes| beside > bytes) {
            return Err(over(beside + arena_bytes));
        }
        let most = room.map(|room| if program.has_guests() { arena_bytes } else { room });
        self.machine.fit_arena(arena_bytes, most)?;

        let inputs: Vec<_> = own.inputs.iter().map(|&id| self.held[&origins[id]].clone()).collect();
        // Under a budget, all that the caller drops goes back to the system.
        let recycled = own
            .outputs
            .iter()
            .filter(|it| budget.is_none() && stage.foreseen.contains(&origins[it.1]));
        let recycled: Vec<_> = recycled.map(|&(_, id)| program.lowered.owner(id)).collect();
        let reserve = |id: &ValueId| match own.values[*id].ty.bytes() {
            bytes if recycled.contains(id) => self.machine.recycler.take(bytes),
            bytes => Buffer::zeroed(bytes, budget.is_some()),
        };
        let mut results = program.results.iter().map(reserve).collect::<Result<Vec<_>, _>>()?;
        if !recycled.is_empty() {
            self.machine.recycler.release();
        }
        let mut blocks = vec![Block::writable(&mut self.machine.arena)];
        blocks.extend(inputs.iter().map(|held| Block::readable(held)));
        blocks.extend(results.iter_mut().map(|buffer| Block::writable(buffer)));
        let allowance = &Allowance::new(room.map(|room| room.saturating_sub(arena_bytes)));
        let ran =
            engine.run(program, &Memory { blocks: &blocks, allowance }, &self.machine.workers);
        self.usage.add(beside + arena_bytes, allowance);
        ran.map_err(|error| error.beside(beside + arena_bytes))?;

        let results = results.into_iter().map(|buffer| Held::Made(buffer.into()));
        let blocks: Vec<_> = inputs.into_iter().chain(results).collect();
        for (&(_, id), place) in own.outputs.iter().zip(&program.outputs) {
            let held = match place {
                Place::Variable(span) => blocks[span.block - 1].clone(),
                Place::Constant(bytes) => Held::Made(Buffer::copy_of(bytes, false)?.into()),
            };
            self.held.insert(origins[id], held);
        }
        Ok(())
    }

    /// Runs the node whose sizes are not.
    fn discover(
        &mut self,
        model: &Model,
        stage: &Stage,
        node: &Node,
        number: usize,
    ) -> Result<Vec<TensorType>, RuntimeError> {
        let (beside, started) = (self.held_bytes(stage), Instant::now());
        let spare = |bytes: usize| bytes.saturating_sub(beside + self.machine.arena.len());
        let allowance = &Allowance::new(self.settings.budget_bytes().map(spare));
        let last = self.stages[number].last.as_mut().expect("it has been opened");
        let inputs = last.inputs.iter().zip(&last.constants).map(|(id, constant)| {
            let bytes = constant.as_ref().map(|constant| &constant[..]);
            (&model.values[*id].ty, bytes.unwrap_or_else(|| &self.held[id]))
        });
        let inputs = Vec::from_iter(inputs);
        let outputs = match &last.opened {
            Some(opened) => opened.session.discover(&inputs, allowance),
            None => nonzero::run(inputs[0].0, inputs[0].1, allowance).map(|it| vec![Some(it)]),
        };
        last.time = started.elapsed();
        match last.opened {
            Some(_) => self.usage.add(beside, allowance),
            None => self.usage.add(beside + allowance.peak_bytes(), &Allowance::default()),
        }
        if allowance.is_exceeded() {
            return Err(RuntimeError::over_allowance(node.name.clone(), allowance).beside(beside));
        }
        let outputs =
            outputs.map_err(|cause| RuntimeError::Failed { node: node.name.clone(), cause })?;
        let mut types = Vec::new();
        for (&id, output) in node.outputs.iter().flatten().zip(outputs) {
            let Some((ty, buffer)) = output else {
                let cause = "an output is not a tensor of numbers".into();
                return Err(OnnxError::Shapeless { place: node.to_string(), cause }.into());
            };
            self.held.insert(id, Held::Made(buffer.into()));
            types.push(ty);
        }
        Ok(types)
    }

    /// Hands over the outputs. Only one that shares its bytes with something else is copied.
    pub fn finish(
        mut self,
        model: &Model,
        usage: &mut Usage,
    ) -> Result<Vec<OwnedOutput>, RuntimeError> {
        *usage = self.usage;
        self.machine.recycler.release();
        let held: Vec<_> = model.outputs.iter().map(|(_, id)| self.held.get(id).cloned()).collect();
        self.held.clear();
        let output = |(&(_, id), held): (&(String, ValueId), Option<Held>)| {
            let value = &model.values[id];
            let bytes = match (&value.constant, held.map(Held::into_buffer)) {
                (Some(data), _) => {
                    let mut buffer = Buffer::zeroed(data.byte_count(), false)?;
                    data.read_at(0, &mut buffer).map_err(OnnxError::from)?;
                    buffer
                }
                (None, held) => held.expect("every output has been computed")?,
            };
            Ok(OwnedOutput { ty: value.ty.clone(), bytes })
        };
        model.outputs.iter().zip(held).map(output).collect()
    }
}

impl Held<'_> {
    fn into_buffer(self) -> Result<Buffer, RuntimeError> {
        match self {
            Self::Made(buffer) => Arc::try_unwrap(buffer).or_else(|it| Buffer::copy_of(&it, false)),
            Self::Lent(bytes) => Buffer::copy_of(bytes, false),
        }
    }
}

impl Usage {
    fn add(&mut self, arena_bytes: usize, allowance: &Allowance) {
        self.arena_bytes = self.arena_bytes.max(arena_bytes);
        self.fallback_bytes = self.fallback_bytes.max(allowance.peak_bytes());
    }
}
