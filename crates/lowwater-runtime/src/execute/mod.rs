//! The three orders in which steps can run.

mod edges;

use std::collections::VecDeque;
use std::str::FromStr;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use lowwater_kernels::Workers;

use crate::RuntimeError;
use crate::memory::Memory;
use crate::program::Program;
use edges::Edges;

/// How steps are ordered. All three give the same bits, in the same arena.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Executor {
    /// In the plan's order. Threads share each step.
    #[default]
    Linear,
    /// In the order in which they become ready. Threads share each step.
    Dataflow,
    /// Steps that are ready together get a thread each. Threads share a step that is alone.
    Parallel,
}

impl FromStr for Executor {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        match name.to_ascii_lowercase().as_str() {
            "linear" => Ok(Self::Linear),
            "dataflow" => Ok(Self::Dataflow),
            "parallel" => Ok(Self::Parallel),
            _ => Err(format!("the executor must be linear, dataflow or parallel, not {name:?}")),
        }
    }
}

/// The progress of a run by readiness. Its lists have room for every step from the start.
struct Frontier {
    waits: Vec<usize>,
    ready: VecDeque<usize>,
    running: Vec<usize>,
    /// A thread found nothing to do, so the others should come back and share the next step.
    is_draining: bool,
    failure: Option<RuntimeError>,
}

pub(crate) struct Engine {
    executor: Executor,
    edges: Edges,
    frontier: Mutex<Frontier>,
    /// Of each step, in the last run.
    nanoseconds: Vec<AtomicU64>,
}

impl Engine {
    pub fn new(program: &Program, executor: Executor, threads: usize) -> Self {
        let edges = Edges::new(if executor == Executor::Linear { &[] } else { &program.steps });
        let frontier = Mutex::new(Frontier {
            waits: edges.waits.clone(),
            ready: VecDeque::with_capacity(edges.waits.len()),
            running: Vec::with_capacity(threads),
            is_draining: false,
            failure: None,
        });
        let nanoseconds = program.steps.iter().map(|_| AtomicU64::new(0)).collect();
        Self { executor, edges, frontier, nanoseconds }
    }

    pub fn time_of(&self, step: usize) -> Duration {
        Duration::from_nanos(self.nanoseconds[step].load(Relaxed))
    }

    pub fn run(
        &mut self,
        program: &Program,
        memory: &Memory,
        workers: &Workers,
    ) -> Result<(), RuntimeError> {
        if self.executor == Executor::Linear {
            // SAFETY: one step runs at a time.
            let run = |step| unsafe { self.run_step(program, memory, workers, step) };
            return (0..program.steps.len()).try_for_each(run);
        }
        let mut frontier = self.frontier();
        frontier.waits.copy_from_slice(&self.edges.waits);
        frontier.running.clear();
        frontier.ready.clear();
        frontier.ready.extend((0..program.steps.len()).filter(|&s| self.edges.waits[s] == 0));
        while !frontier.ready.is_empty() && frontier.failure.is_none() {
            let most = if self.executor == Executor::Parallel { workers.count() } else { 1 };
            let lanes = most.min(frontier.ready.len());
            frontier.is_draining = false;
            drop(frontier);
            workers.for_each(lanes, &|_| self.take_steps(program, memory, workers, lanes > 1));
            frontier = self.frontier();
        }
        frontier.failure.take().map_or(Ok(()), Err)
    }

    fn frontier(&self) -> MutexGuard<'_, Frontier> {
        self.frontier.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Runs a ready step and, if `goes_on`, more for as long as every thread has one.
    fn take_steps(&self, program: &Program, memory: &Memory, workers: &Workers, goes_on: bool) {
        let mut frontier = self.frontier();
        while let Some(step) = frontier.ready.pop_front() {
            let places = |step: usize| &program.steps[step].places;
            debug_assert!(
                !frontier.running.iter().any(|&other| places(other).conflicts_with(places(step))),
                "step {step} overlaps one of the running steps {:?}",
                frontier.running
            );
            frontier.running.push(step);
            drop(frontier);
            // SAFETY: edges order all steps that conflict, and this one's have been waited for.
            let result = unsafe { self.run_step(program, memory, workers, step) };
            frontier = self.frontier();
            frontier.running.retain(|&other| other != step);
            if let Err(error) = result {
                frontier.failure.get_or_insert(error);
                break;
            }
            for &next in &self.edges.successors[step] {
                frontier.waits[next] -= 1;
                if frontier.waits[next] == 0 {
                    frontier.ready.push_back(next);
                }
            }
            if !goes_on || frontier.is_draining {
                return;
            }
        }
        frontier.is_draining = true;
    }

    /// # Safety
    ///
    /// No step that conflicts with this one may run meanwhile.
    unsafe fn run_step(
        &self,
        program: &Program,
        memory: &Memory,
        workers: &Workers,
        index: usize,
    ) -> Result<(), RuntimeError> {
        let (step, started) = (&program.steps[index], Instant::now());
        let operator = &program.lowered.operators[step.operator];
        // SAFETY: by this function's contract, and since a kernel keeps no operand.
        let mut operands = unsafe { memory.operands(&step.places) };
        let result = (operator.kernel.run)(&mut operands, workers);
        self.nanoseconds[index].store(started.elapsed().as_nanos() as u64, Relaxed);
        let node = || program.lowered.model.nodes[step.operator].name.clone();
        if memory.allowance.is_exceeded() && operator.is_guest {
            return Err(RuntimeError::over_allowance(node(), memory.allowance));
        }
        result.map_err(|cause| RuntimeError::Failed { node: node(), cause })
    }
}
