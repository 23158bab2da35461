//! The graph as the ordering search sees it.
//!
//! An operator that can free nothing, such as the read of a variable, gains nothing by running
//! early. It is deferred: it runs just before the first task that needs it, and is never a choice.

use std::cell::Cell;
use std::ops::Range;

use index_vec::{IndexVec, index_vec};

use crate::graph::{Graph, OpId, TensorId};

/// The most deferred operators that one operator may wait for, and still be deferred itself.
const MAX_DEFERRED: usize = 16;

/// Looking at this many of a tensor's readers takes as long as one operand.
const READERS_PER_WORK: usize = 8;

pub(super) type Edges = IndexVec<OpId, Vec<OpId>>;

/// For each operator, those that must run before it.
pub(super) fn leaders(graph: &Graph) -> Edges {
    let mut leaders: Edges = graph.ops().iter().map(|op| op.after.clone()).collect();
    for (id, op) in graph.ops().iter_enumerated() {
        leaders[id].extend(op.reads.iter().filter_map(|&read| graph.tensors()[read].writer));
        op.deadlines.iter().for_each(|&overwriter| leaders[overwriter].push(id));
    }
    for list in &mut leaders {
        list.sort_unstable();
        list.dedup();
    }
    leaders
}

pub(super) struct Task {
    pub op: OpId,
    /// The deferred operators that it needs, in a valid order.
    deferred: Vec<OpId>,
    pub leaders: Vec<usize>,
    pub followers: Vec<usize>,
}

/// What running a task does to memory.
pub(super) struct Effect {
    /// The bytes held while it runs.
    pub held: u64,
    /// The bytes live afterwards.
    pub live: u64,
    pub work: u64,
}

pub(super) struct Tasks<'g> {
    graph: &'g Graph,
    /// In a valid order.
    pub list: Vec<Task>,
    /// The tasks that read each tensor, in order.
    readers: IndexVec<TensorId, Vec<usize>>,
    /// The tasks that need each deferred operator, in order.
    triggers: IndexVec<OpId, Vec<usize>>,
}

impl<'g> Tasks<'g> {
    pub fn new(graph: &'g Graph, leaders: &Edges, order: &[OpId]) -> Self {
        let mut tasks = Self {
            graph,
            list: Vec::new(),
            readers: index_vec![Vec::new(); graph.tensors().len()],
            triggers: index_vec![Vec::new(); order.len()],
        };
        let may_wait = may_wait(graph, leaders);
        // What waiting for each operator comes to: deferred operators, and tasks.
        let mut stands_for: IndexVec<OpId, (Vec<OpId>, Vec<usize>)> =
            index_vec![Default::default(); order.len()];
        let mut positions: IndexVec<OpId, usize> = index_vec![0; order.len()];
        for (position, &op) in order.iter().enumerate() {
            positions[op] = position;
            let awaited = || leaders[op].iter().map(|&leader| &stands_for[leader]);
            let mut deferred: Vec<_> = awaited().flat_map(|of| of.0.iter().copied()).collect();
            let mut leaders: Vec<_> = awaited().flat_map(|of| of.1.iter().copied()).collect();
            deferred.sort_unstable_by_key(|&op| positions[op]);
            deferred.dedup();
            leaders.sort_unstable();
            leaders.dedup();
            if may_wait[op] && deferred.len() + leaders.len() < MAX_DEFERRED {
                deferred.push(op);
                stands_for[op] = (deferred, leaders);
            } else {
                stands_for[op].1 = vec![tasks.list.len()];
                tasks.push(Task { op, deferred, leaders, followers: Vec::new() });
            }
        }
        tasks
    }

    fn push(&mut self, task: Task) {
        let index = self.list.len();
        task.leaders.iter().for_each(|&leader| self.list[leader].followers.push(index));
        task.deferred.iter().for_each(|&op| self.triggers[op].push(index));
        self.graph.ops()[task.op].reads.iter().for_each(|&read| self.readers[read].push(index));
        self.list.push(task);
    }

    /// The bytes that are live before the first task.
    pub fn initial_bytes(&self) -> u64 {
        let inputs = self.graph.tensors().iter().filter(|tensor| tensor.writer.is_none());
        inputs.filter(|t| t.is_output || !t.readers.is_empty()).map(|tensor| tensor.bytes).sum()
    }

    pub fn effect(&self, index: usize, mut live: u64, is_done: impl Fn(usize) -> bool) -> Effect {
        let (task, tensors) = (&self.list[index], self.graph.tensors());
        let kept = |op: OpId| -> u64 {
            let written = self.graph.ops()[op].writes.iter().map(|&write| &tensors[write]);
            written.filter(|t| t.is_output || !t.readers.is_empty()).map(|t| t.bytes).sum()
        };
        let mut work = 1;
        for &op in &task.deferred {
            work += self.triggers[op].len();
            if !self.triggers[op].iter().any(|&trigger| is_done(trigger)) {
                live += kept(op);
            }
        }
        let passed = Cell::new(0);
        let dies = |id: TensorId| {
            let others = self.readers[id].iter().rev().filter(|&&reader| reader != index);
            let mut others = others.inspect(|_| passed.update(|count| count + 1));
            !tensors[id].is_output && others.all(|&reader| is_done(reader))
        };
        let op = &self.graph.ops()[task.op];
        let fresh: u64 = op.writes.iter().map(|&write| tensors[write].fresh_bytes(dies)).sum();
        let reads = op.reads.iter().filter(|&&read| tensors[read].bytes > 0);
        let freed: u64 = reads.filter(|&&read| dies(read)).map(|&read| tensors[read].bytes).sum();
        let work =
            (work + op.reads.len() + op.writes.len() + passed.get() / READERS_PER_WORK) as u64;
        Effect { held: live + fresh + op.workspace, live: live + kept(task.op) - freed, work }
    }

    /// Ranges of tasks that every valid order runs one after the other.
    pub fn segments(&self) -> Vec<Range<usize>> {
        let count = self.list.len();
        // A task is a cut if every other one is its ancestor or its descendant.
        let mut precedes_all_later = vec![true; count];
        let mut earliest = count;
        for (index, task) in self.list.iter().enumerate().rev() {
            precedes_all_later[index] = earliest > index;
            earliest = earliest.min(task.leaders.last().map_or(0, |&leader| leader + 1));
        }
        let phase = |index: usize| self.graph.ops()[self.list[index].op].phase;
        let (mut bounds, mut latest) = (vec![0, count], 0);
        for (index, task) in self.list.iter().enumerate() {
            if latest <= index && precedes_all_later[index] {
                bounds.extend([index, index + 1]);
            } else if index > 0 && phase(index) != phase(index - 1) {
                bounds.push(index);
            }
            latest = latest.max(task.followers.first().copied().unwrap_or(count));
        }
        bounds.sort_unstable();
        bounds.dedup();
        bounds.array_windows().map(|&[start, end]| start..end).collect()
    }

    /// The schedule that runs the tasks in `order`.
    pub fn schedule(&self, order: impl Iterator<Item = usize>) -> Vec<OpId> {
        let mut has_run: IndexVec<OpId, bool> = index_vec![false; self.triggers.len()];
        let ops =
            order.flat_map(|task| self.list[task].deferred.iter().chain([&self.list[task].op]));
        ops.copied().filter(|&op| !std::mem::replace(&mut has_run[op], true)).collect()
    }
}

/// Whether running each operator later can raise no step: it frees nothing and holds nothing extra.
fn may_wait(graph: &Graph, leaders: &Edges) -> IndexVec<OpId, bool> {
    let (ops, tensors) = (graph.ops(), graph.tensors());
    let mut may_wait: IndexVec<OpId, Option<bool>> = index_vec![None; ops.len()];
    for (follower, leaders) in leaders.iter_enumerated() {
        for &leader in leaders {
            *may_wait[leader].get_or_insert(true) &= ops[leader].phase == ops[follower].phase;
        }
    }
    let frees_nothing = |id: OpId| {
        let outlives = |&read: &TensorId| {
            let follows = |&reader: &OpId| leaders[reader].binary_search(&id).is_ok();
            let tensor = &tensors[read];
            let last_readers = || tensor.readers.iter().rev().take(MAX_DEFERRED);
            tensor.bytes == 0 || tensor.is_output || last_readers().any(follows)
        };
        let is_kept =
            |&write: &TensorId| tensors[write].is_output || !tensors[write].readers.is_empty();
        ops[id].workspace == 0
            && ops[id].reads.iter().all(outlives)
            && ops[id].writes.iter().all(is_kept)
    };
    ops.indices().map(|id| may_wait[id] == Some(true) && frees_nothing(id)).collect()
}
