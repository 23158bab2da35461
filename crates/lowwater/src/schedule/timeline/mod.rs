//! A schedule that can be edited, measured and rolled back, each in about logarithmic time.
//!
//! It keeps the memory model's books, and leaves the rules of order to the moves that edit it.

mod levels;
mod profile;

use std::cell::Cell;

use index_vec::{IndexVec, index_vec};

use super::problem::{Added, Candidate, Problem, Task};
use crate::graph::{OpId, TensorId};
pub(super) use profile::MAX_ZONES;
use profile::Profile;

/// The most steps that a block starts with.
const BLOCK_STEPS: usize = 16;
/// A block of up to this many steps is never worth spreading.
const LONG_BLOCK: usize = 256;

index_vec::define_index_type! {
    /// One step. It keeps its id while the steps around it come and go.
    pub struct RunId = u32;
}

/// Where a step is now: its block, then its index there. Any edit may change it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Place(u64);

impl Place {
    fn new(block: usize, index: usize) -> Self {
        Self((block as u64) << 32 | index as u64)
    }

    fn block(self) -> usize {
        (self.0 >> 32) as usize
    }

    fn index(self) -> usize {
        self.0 as u32 as usize
    }
}

#[derive(Clone, Copy)]
struct Run {
    op: OpId,
    /// Whether the id is in use. A removed run keeps it until the commit.
    is_taken: bool,
    is_placed: bool,
    place: Place,
    /// What the step holds beyond the bytes that are live before it.
    rise: i64,
    /// The change in live bytes over the step.
    net: i64,
}

/// A read or a write of a tensor.
#[derive(Clone, Copy)]
pub(super) struct Use {
    pub run: RunId,
    pub is_write: bool,
    lends_to: Option<TensorId>,
}

enum Edit {
    Created(RunId),
    Placed(RunId),
    Removed(RunId, Place),
}

pub(super) struct Timeline<'p> {
    pub problem: &'p Problem<'p>,
    runs: IndexVec<RunId, Run>,
    spare: Vec<RunId>,
    blocks: Vec<Vec<RunId>>,
    /// Each task's runs and each tensor's uses, in order.
    runs_of: IndexVec<OpId, Vec<RunId>>,
    uses: IndexVec<TensorId, Vec<Use>>,
    added: Added,
    profile: Profile,
    /// Blocks that changed since the profile last saw them.
    stale: Vec<usize>,
    edits: Vec<Edit>,
    work: Cell<u64>,
}

impl<'p> Timeline<'p> {
    /// `order` is a valid schedule with its fences.
    pub fn new(problem: &'p Problem<'p>, order: &[OpId]) -> Self {
        let blocks = order.len().div_ceil(BLOCK_STEPS).next_power_of_two().max(8);
        let mut timeline = Self {
            problem,
            runs: IndexVec::with_capacity(order.len()),
            spare: Vec::new(),
            blocks: vec![Vec::new(); blocks],
            runs_of: index_vec![Vec::new(); problem.tasks.len()],
            uses: index_vec![Vec::new(); problem.values.len()],
            added: Added::default(),
            profile: Profile::new(blocks),
            stale: Vec::new(),
            edits: Vec::new(),
            work: Cell::new(8 * problem.size),
        };
        problem.tasks.iter().for_each(|task| timeline.added.count(task, -1));
        for (step, &op) in order.iter().enumerate() {
            let block = timeline.even_block(step, order.len());
            let run = timeline.create(op);
            timeline.link(run, Place::new(block, timeline.blocks[block].len()));
        }
        timeline.commit();
        timeline
    }

    pub fn op(&self, run: RunId) -> OpId {
        self.runs[run].op
    }

    pub fn task(&self, run: RunId) -> &'p Task {
        &self.problem.tasks[self.op(run)]
    }

    pub fn place(&self, run: RunId) -> Place {
        self.runs[run].place
    }

    /// The change in live bytes over `run`.
    pub fn net(&self, run: RunId) -> i64 {
        self.runs[run].net
    }

    /// Every id in use is below this.
    pub fn id_limit(&self) -> usize {
        self.runs.len()
    }

    pub fn is_placed(&self, run: RunId) -> bool {
        self.runs[run].is_placed
    }

    pub fn runs_of(&self, op: OpId) -> &[RunId] {
        &self.runs_of[op]
    }

    pub fn first_run(&self, op: OpId) -> RunId {
        self.runs_of[op][0]
    }

    pub fn is_repeat(&self, run: RunId) -> bool {
        self.first_run(self.op(run)) != run
    }

    /// The runs of `op` before `place`, and those from there on.
    pub fn runs_around(&self, op: OpId, place: Place) -> (&[RunId], &[RunId]) {
        let runs = &self.runs_of[op];
        runs.split_at(runs.partition_point(|&run| self.place(run) < place))
    }

    /// The uses of `tensor` before `place`, and those from there on.
    pub fn uses_around(&self, tensor: TensorId, place: Place) -> (&[Use], &[Use]) {
        self.charge(3);
        let uses = &self.uses[tensor];
        uses.split_at(uses.partition_point(|other| self.place(other.run) < place))
    }

    /// The run that wrote the copy of `tensor` that a read at `place` finds.
    pub fn source(&self, tensor: TensorId, place: Place) -> RunId {
        let (earlier, _) = self.runs_around(self.problem.values[tensor].writer, place);
        earlier[earlier.len() - 1]
    }

    /// The reads of the copy of `tensor` that `writer` makes.
    pub fn readers(&self, tensor: TensorId, writer: RunId) -> impl Iterator<Item = RunId> {
        let (_, later) = self.uses_around(tensor, self.place(writer));
        later[1..].iter().take_while(|other| !other.is_write).map(|read| read.run)
    }

    /// The fences around `run`, which is not the first fence. The last may be `run` itself.
    pub fn fences_around(&self, run: RunId) -> (RunId, RunId) {
        let fences = &self.runs_of.raw[self.problem.fence(0).index()..];
        let next = fences.partition_point(|fence| self.place(fence[0]) < self.place(run));
        (fences[next - 1][0], fences[next][0])
    }

    /// The run `steps` after `run`, or before it if negative, if the schedule reaches that far.
    pub fn step_from(&self, run: RunId, steps: isize) -> Option<RunId> {
        let mut block = self.place(run).block();
        let mut index = self.place(run).index() as isize + steps;
        while index < 0 {
            block = block.checked_sub(1)?;
            index += self.blocks[block].len() as isize;
            self.charge(1);
        }
        while index as usize >= self.blocks.get(block)?.len() {
            index -= self.blocks[block].len() as isize;
            block += 1;
            self.charge(1);
        }
        Some(self.blocks[block][index as usize])
    }

    pub fn in_order(&self) -> Vec<RunId> {
        self.charge(self.runs.len() as u64 / 4);
        self.blocks.concat()
    }

    pub fn added(&self) -> Added {
        self.added
    }

    pub fn candidate(&self) -> Candidate {
        self.charge(self.runs.len() as u64 / 2);
        let order = self.blocks.iter().flatten().map(|&run| self.op(run)).collect();
        Candidate { order, peak: self.peak(), added: self.added }
    }

    /// Counts work, in units of a few nanoseconds. Searches are bounded by it, not by a clock.
    pub fn charge(&self, work: u64) {
        self.work.set(self.work.get() + work);
    }

    /// The work done since the last call.
    pub fn take_work(&self) -> u64 {
        self.work.take()
    }

    /// Adds a run of `op` just before `anchor`.
    pub fn insert_before(&mut self, op: OpId, anchor: RunId) -> RunId {
        let run = self.create(op);
        self.edits.push(Edit::Created(run));
        self.link(run, self.place(anchor));
        run
    }

    /// Puts `run` just before `anchor`, which is another run.
    pub fn move_before(&mut self, run: RunId, anchor: RunId) {
        self.remove(run);
        self.edits.push(Edit::Placed(run));
        self.link(run, self.place(anchor));
    }

    pub fn remove(&mut self, run: RunId) {
        self.edits.push(Edit::Removed(run, self.place(run)));
        self.unlink(run);
    }

    /// Undoes the edits since the last commit.
    pub fn roll_back(&mut self) {
        while let Some(edit) = self.edits.pop() {
            match edit {
                Edit::Created(run) => {
                    self.unlink(run);
                    self.spare.push(run);
                }
                Edit::Placed(run) => self.unlink(run),
                Edit::Removed(run, place) => self.link(run, place),
            }
        }
        self.stale.clear();
        self.profile.roll_back();
    }

    pub fn commit(&mut self) {
        self.measure();
        self.profile.commit();
        for edit in self.edits.drain(..) {
            if let Edit::Removed(run, _) = edit
                && !self.runs[run].is_placed
                && std::mem::take(&mut self.runs[run].is_taken)
            {
                self.spare.push(run);
            }
        }
    }

    /// Spreads the steps evenly again if `run`'s block has grown so long that edits there are
    /// slow, as when many steps move to one place. No edit may be pending.
    pub fn relieve(&mut self, run: RunId) {
        let (steps, blocks) = (self.runs.len(), self.blocks.len());
        if self.blocks[self.place(run).block()].len()
            <= LONG_BLOCK + 2 * (steps.isqrt() + steps / blocks)
        {
            return;
        }
        let order = self.in_order();
        self.blocks.iter_mut().for_each(Vec::clear);
        for (step, &run) in order.iter().enumerate() {
            let block = self.even_block(step, order.len());
            self.runs[run].place = Place::new(block, self.blocks[block].len());
            self.blocks[block].push(run);
        }
        self.stale.extend(0..blocks);
        self.commit();
    }

    fn even_block(&self, step: usize, steps: usize) -> usize {
        (step as u64 * self.blocks.len() as u64 / steps as u64) as usize
    }

    fn create(&mut self, op: OpId) -> RunId {
        let run = Run { op, is_taken: true, is_placed: false, place: Place(0), rise: 0, net: 0 };
        match self.spare.pop() {
            Some(id) => {
                self.runs[id] = run;
                id
            }
            None => self.runs.push(run),
        }
    }

    fn link(&mut self, run: RunId, place: Place) {
        let task = self.task(run);
        self.blocks[place.block()].insert(place.index(), run);
        self.renumber(place);
        let written: i64 = task.writes.iter().map(|&t| self.problem.values[t].bytes).sum();
        let entry = &mut self.runs[run];
        (entry.is_placed, entry.rise, entry.net) = (true, written + task.workspace, written);
        let op = entry.op;
        let index = self.runs_around(op, place).0.len();
        self.runs_of[op].insert(index, run);
        self.added.count(task, 1);
        for read in &task.reads {
            self.add_use(read.tensor, Use { run, is_write: false, lends_to: read.lends_to });
        }
        for &tensor in &task.writes {
            self.add_use(tensor, Use { run, is_write: true, lends_to: None });
        }
    }

    fn unlink(&mut self, run: RunId) {
        let (op, task, place) = (self.op(run), self.task(run), self.place(run));
        for tensor in task.reads.iter().map(|read| read.tensor).chain(task.writes.iter().copied()) {
            self.remove_use(tensor, place);
        }
        self.added.count(task, -1);
        let index = self.runs_around(op, place).0.len();
        self.runs_of[op].remove(index);
        self.runs[run].is_placed = false;
        self.blocks[place.block()].remove(place.index());
        self.renumber(place);
    }

    fn renumber(&mut self, from: Place) {
        let block = &self.blocks[from.block()];
        for (index, &run) in block.iter().enumerate().skip(from.index()) {
            self.runs[run].place = Place::new(from.block(), index);
        }
        self.charge(10 + (block.len() - from.index()) as u64 / 2);
        self.touch(from);
    }

    fn touch(&mut self, place: Place) {
        if self.stale.last() != Some(&place.block()) {
            self.stale.push(place.block());
        }
    }

    // A use ends a copy's life unless a read comes next. So adding or removing a use changes that
    // for the one before it, and for no other.

    fn add_use(&mut self, tensor: TensorId, new: Use) {
        let (earlier, later) = self.uses_around(tensor, self.place(new.run));
        let (index, previous) = (earlier.len(), earlier.last().copied());
        let ends_copy = later.first().is_none_or(|next| next.is_write);
        self.charge(3 + later.len() as u64 / 16);
        self.uses[tensor].insert(index, new);
        if let Some(previous) = previous.filter(|_| ends_copy != new.is_write) {
            self.set_frees(tensor, previous, new.is_write);
        }
        if ends_copy {
            self.set_frees(tensor, new, true);
        }
    }

    fn remove_use(&mut self, tensor: TensorId, place: Place) {
        let (earlier, later) = self.uses_around(tensor, place);
        let (index, previous) = (earlier.len(), earlier.last().copied());
        let ends_copy = later.get(1).is_none_or(|next| next.is_write);
        self.charge(3 + later.len() as u64 / 16);
        let old = self.uses[tensor].remove(index);
        if let Some(previous) = previous.filter(|_| ends_copy != old.is_write) {
            self.set_frees(tensor, previous, ends_copy);
        }
    }

    /// Books that `at` now frees its copy of `tensor`, or no longer does.
    fn set_frees(&mut self, tensor: TensorId, at: Use, frees: bool) {
        let values = &self.problem.values;
        let sign = if frees { 1 } else { -1 };
        self.runs[at.run].net -= sign * values[tensor].bytes;
        if let Some(output) = at.lends_to.map(|output| &values[output])
            && !output.reuses.iter().any(|&other| other != tensor && self.frees(at.run, other))
        {
            self.runs[at.run].rise -= sign * output.bytes;
        }
        self.touch(self.place(at.run));
    }

    fn frees(&self, run: RunId, tensor: TensorId) -> bool {
        let (_, later) = self.uses_around(tensor, self.place(run));
        later.first().is_some_and(|own| own.run == run) && later.get(1).is_none_or(|n| n.is_write)
    }
}
