//! The state of a running step: which values are resident, and who wants them.

mod eviction;
mod following;
mod offloading;
mod remaking;
mod roots;

use std::collections::BTreeSet;
use std::hash::{BuildHasher, Hash};

use index_vec::IndexVec;
use lowwater::graph::FarSpec;
use rustc_hash::FxBuildHasher;

use crate::course::{
    Call, CallId, Course, Event, Few, Hold, Moment, Needs, Others, Value, ValueId,
};
use following::Following;

/// Who asks for a value to be there later.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Keeper {
    /// Autograd, which saves a storage and so sees later changes to it.
    Autograd,
    /// A deferred call, which wants this very version.
    Deferred,
}

/// A call that has just run for the first time.
pub struct Made {
    /// Its `writes` are left for the ledger to fill in.
    pub call: Call,
    /// Equal for calls of one operator.
    pub operator: u64,
    /// The bytes of each value that it wrote.
    pub bytes: Few<u64>,
    /// The other bytes as it ran, less its results.
    pub others: Others,
}

/// What the front end is to do about the ledger's decisions, in this order.
#[derive(Default)]
pub struct Chores {
    /// Start to offload each that [is far](Ledger::is_far).
    pub sent: Few<ValueId>,
    /// Let go of the storage of each that is not resident, once its transfer is over.
    pub freed: Few<ValueId>,
    /// Let go of the far copy of each that is not far.
    pub forgotten: Few<ValueId>,
    /// These will never be repeated.
    pub retired: Few<CallId>,
}

#[derive(Clone, Debug, Default)]
struct State {
    is_resident: bool,
    is_far: bool,
    /// The open hold, while the step's code has a tensor on it.
    hold: Option<usize>,
    saved: u32,
    deferred: u32,
    /// Calls that read it and may yet be repeated.
    readers: u32,
    /// Reads still to come in the chain that is running.
    pins: u32,
    is_planned: bool,
    /// It is never dropped, though its writer can be repeated.
    is_anchored: bool,
}

impl State {
    fn is_kept(&self) -> bool {
        self.saved + self.deferred > 0
    }

    fn is_at_hand(&self) -> bool {
        self.is_resident || self.is_far
    }

    fn is_wanted(&self) -> bool {
        self.is_kept() || self.hold.is_some() || self.readers + self.pins > 0
    }
}

/// Decides what a running step drops and repeats, and writes down its [`Course`].
///
/// A *root* is a value that cannot be made again. It stays resident, or far, while anything
/// wants it.
#[derive(Default)]
pub struct Ledger {
    course: Course,
    states: IndexVec<ValueId, State>,
    consumers: IndexVec<ValueId, Few<CallId>>,
    can_repeat: IndexVec<CallId, bool>,
    /// The resident values that have bytes.
    resident: BTreeSet<ValueId>,
    resident_bytes: u64,
    /// The bytes that are kept for later and not resident.
    dropped_bytes: u64,
    /// The values with an open hold, oldest first.
    in_use: Vec<ValueId>,
    /// The value that was last made or unpacked. Those near it are needed soonest.
    cursor: usize,
    evictions: usize,
    following: Following,
    far: Option<FarSpec>,
    far_values: BTreeSet<ValueId>,
    far_bytes: u64,
    chores: Chores,
}

impl Ledger {
    /// The bytes of all resident values.
    pub fn resident_bytes(&self) -> u64 {
        self.resident_bytes
    }

    /// The bytes that would be live too, had nothing been dropped.
    pub fn dropped_bytes(&self) -> u64 {
        self.dropped_bytes
    }

    /// The values that the step's code was last seen to use, oldest first.
    pub fn in_use(&self) -> &[ValueId] {
        &self.in_use
    }

    /// The id that the next call will have.
    pub fn next_call(&self) -> CallId {
        self.course.calls.next_idx()
    }

    /// A recorded call.
    pub fn call(&self, call: CallId) -> &Call {
        &self.course.calls[call]
    }

    /// The call that made `value`, unless it is a source.
    pub fn writer(&self, value: ValueId) -> Option<CallId> {
        self.course.values[value].writer
    }

    /// The bytes that `value` counts for.
    pub fn bytes(&self, value: ValueId) -> u64 {
        self.course.values[value].bytes
    }

    /// Whether `value` is in memory.
    pub fn is_resident(&self, value: ValueId) -> bool {
        self.states[value].is_resident
    }

    /// Whether `value` cannot be made again.
    pub fn is_root(&self, value: ValueId) -> bool {
        self.states[value].is_anchored || self.writer(value).is_none_or(|c| !self.can_repeat[c])
    }

    /// Whether autograd or a deferred call will ask for `value`.
    pub fn is_kept(&self, value: ValueId) -> bool {
        self.states[value].is_kept()
    }

    /// Whether a call that is deferred, or may be repeated, reads `value`.
    pub fn has_readers(&self, value: ValueId) -> bool {
        self.states[value].readers + self.states[value].deferred > 0
    }

    /// The first repeatable call that read `value`.
    pub fn first_reader(&self, value: ValueId) -> Option<CallId> {
        self.consumers[value].first().copied()
    }

    /// A hash of the events so far and of `operator`, without sizes.
    pub fn structure_with(&self, operator: u64) -> u64 {
        mix(self.course.moments.last().map_or(0, |moment| moment.structure), operator)
    }

    /// What has been decided since the last call.
    pub fn take_chores(&mut self) -> Chores {
        std::mem::take(&mut self.chores)
    }

    /// What has happened so far.
    pub fn course(&self) -> &Course {
        &self.course
    }

    /// What the step so far needs, if all that is saved will be asked for.
    pub fn needs(&self) -> Needs {
        self.course.needs_with(self.states.indices().filter(|&value| self.is_kept(value)))
    }

    /// A tensor from before the step, which is outside the budget.
    pub fn add_source(&mut self) -> ValueId {
        self.add_value(0, None)
    }

    fn add_value(&mut self, bytes: u64, writer: Option<CallId>) -> ValueId {
        let value = self.course.values.push(Value { bytes, writer, birth: self.now() });
        self.states.push(State::default());
        self.consumers.push(Few::new());
        self.change(value, |state| state.is_resident = true);
        value
    }

    fn now(&self) -> usize {
        self.course.moments.len()
    }

    /// Records a call. Its results are in use, and the versions that it overwrote are gone.
    pub fn record(&mut self, made: Made) -> CallId {
        let Made { mut call, operator, bytes, others } = made;
        let id = self.course.calls.next_idx();
        call.writes = bytes.iter().map(|&bytes| self.add_value(bytes, Some(id))).collect();
        self.can_repeat.push(call.repeatable);
        for &value in call.reads.iter().filter(|_| call.repeatable) {
            self.states[value].readers += 1;
            self.consumers[value].push(id);
        }
        let (structure, sizes) = (mix(operator, &call.reads), mix(call.work.flops, &bytes));
        let (reads, writes) = (call.reads.clone(), call.writes.clone());
        let updates: Few<_> = call.updates().collect();
        self.course.calls.push(call);
        for &value in &writes {
            self.hold(value);
            self.cursor = value.index();
        }
        for (old, new) in updates {
            let saved = self.states[old].saved;
            self.change(new, |state| state.saved = saved);
            self.change(old, |state| (state.saved, state.is_resident) = (0, false));
            self.end_hold(old);
        }
        self.add_moment(Event::Call(id), others, structure, sizes);
        self.follow_call(&writes);
        reads.into_iter().for_each(|value| self.settle(value));
        id
    }

    fn add_moment(&mut self, event: Event, others: Others, structure: u64, sizes: u64) {
        let last = self.course.moments.last().map_or((0, 0), |m| (m.structure, m.identity));
        let (identity, structure) = (mix(last.1, (structure, sizes)), mix(last.0, structure));
        self.course.moments.push(Moment { event, others, structure, identity });
    }

    /// Raises the latest moment's other bytes to `peak`.
    pub fn observe(&mut self, peak: u64) {
        if let Some(moment) = self.course.moments.last_mut() {
            moment.others.peak = moment.others.peak.max(peak);
        }
    }

    /// The first backward begins.
    pub fn end_forward(&mut self) {
        self.course.forward.get_or_insert(self.course.moments.len());
    }

    /// The step's code has a tensor on `value`.
    pub fn hold(&mut self, value: ValueId) {
        self.hold_from(value, self.now());
    }

    fn hold_from(&mut self, value: ValueId, moment: usize) {
        if self.states[value].hold.is_none() && self.writer(value).is_some() {
            self.states[value].hold = Some(self.course.holds.len());
            self.course.holds.push(Hold { value, moments: moment..usize::MAX });
            self.in_use.push(value);
        }
    }

    /// The step's code has no tensor on `value` any more.
    pub fn release(&mut self, value: ValueId) {
        self.end_hold(value);
        self.settle(value);
    }

    fn end_hold(&mut self, value: ValueId) {
        if let Some(hold) = self.states[value].hold.take() {
            self.course.holds[hold].moments.end = self.now();
            let place = self.in_use.iter().rposition(|&other| other == value);
            self.in_use.remove(place.expect("an open hold is listed"));
        }
    }

    /// `keeper` will ask for `value` later.
    pub fn keep(&mut self, value: ValueId, keeper: Keeper) {
        self.change(value, |state| *count_of(state, keeper) += 1);
    }

    /// Undoes one [`keep`](Self::keep).
    pub fn let_go(&mut self, value: ValueId, keeper: Keeper) {
        self.change(value, |state| *count_of(state, keeper) -= 1);
        self.settle(value);
    }

    /// Every change to residence or keeping goes through here, so that the totals stay right.
    fn change(&mut self, value: ValueId, change: impl FnOnce(&mut State)) {
        let (bytes, state) = (self.course.values[value].bytes, &mut self.states[value]);
        let is_dropped = |state: &State| u64::from(state.is_kept() && !state.is_resident);
        let was_resident = state.is_resident;
        self.dropped_bytes -= bytes * is_dropped(state);
        change(state);
        self.dropped_bytes += bytes * is_dropped(state);
        if bytes > 0 && state.is_resident && !was_resident {
            self.resident_bytes += bytes;
            self.resident.insert(value);
        } else if bytes > 0 && was_resident && !state.is_resident {
            self.resident_bytes -= bytes;
            self.resident.remove(&value);
        }
    }

    fn free(&mut self, value: ValueId) {
        if self.states[value].is_resident {
            self.change(value, |state| state.is_resident = false);
            self.chores.freed.push(value);
        }
    }

    /// Frees `value` if there is no reason to hold it, and whatever was held only for its sake.
    fn settle(&mut self, value: ValueId) {
        let mut pending = Few::new();
        let mut next = Some(value);
        while let Some(value) = next {
            if self.has_outlived_its_plan(value) {
                pending.extend(self.strand(value));
            }
            if !self.should_stay(value) {
                self.free(value);
            }
            if !self.states[value].is_wanted() {
                self.forget_far(value);
            }
            if let Some(call) = self.writer(value).filter(|&call| self.can_repeat[call])
                && self.course.calls[call].writes.iter().all(|&v| !self.states[v].is_wanted())
            {
                pending.extend(self.retire(call));
            }
            next = pending.pop();
        }
    }

    fn should_stay(&self, value: ValueId) -> bool {
        let state = &self.states[value];
        state.hold.is_some()
            || state.pins > 0
            || state.is_wanted() && (state.is_planned || self.is_irreplaceable(value))
            || state.is_kept() && !self.plan_remakes(value)
    }

    /// `call` will never be repeated. Returns its operands, which are to be settled.
    fn retire(&mut self, call: CallId) -> Few<ValueId> {
        self.can_repeat[call] = false;
        self.chores.retired.push(call);
        let reads = self.course.calls[call].reads.clone();
        reads.iter().for_each(|&value| self.states[value].readers -= 1);
        reads
    }
}

fn count_of(state: &mut State, keeper: Keeper) -> &mut u32 {
    match keeper {
        Keeper::Autograd => &mut state.saved,
        Keeper::Deferred => &mut state.deferred,
    }
}

fn mix(hash: u64, more: impl Hash) -> u64 {
    FxBuildHasher.hash_one((hash, more))
}
