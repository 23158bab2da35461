//! What happened in one step, as plain data.

use std::ops::Range;
use std::sync::Arc;

use index_vec::{IndexVec, index_vec};
use smallvec::SmallVec;

index_vec::define_index_type! {
    /// One version of one storage, numbered in the order that the step met them.
    pub struct ValueId = u32;
}

index_vec::define_index_type! {
    /// One kernel call, numbered in the order that they ran.
    pub struct CallId = u32;
}

/// A list that is nearly always short. On tiny tensors a step would spend its time allocating them.
pub type Few<T> = SmallVec<[T; 4]>;

/// Where in the user's model a call comes from.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Origin {
    /// The operator's name.
    pub kind: String,
    /// The path of the module that called it.
    pub module: String,
    /// The user's file and line.
    pub line: String,
}

/// What a call costs. Costs are in the unit of one FLOP.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Work {
    /// The time of one run.
    pub cost: u64,
    /// The FLOPs of one run.
    pub flops: u64,
    /// The FLOPs of its backward.
    pub backward_flops: u64,
}

/// One kernel call.
#[derive(Clone, Debug, Default)]
pub struct Call {
    /// Where it comes from.
    pub origin: Arc<Origin>,
    /// Its operands, each once.
    pub reads: Few<ValueId>,
    /// Its fresh results, and then the new versions of what it changes in place.
    pub writes: Few<ValueId>,
    /// The operands that it changes in place, in the order of their new versions.
    pub changes: Few<ValueId>,
    /// What it costs.
    pub work: Work,
    /// Bytes that it holds only while it runs.
    pub workspace: u64,
    /// Whether running it again gives the same results, and does nothing else.
    pub repeatable: bool,
    /// Whether it fetches a tensor that lives far, such as a streamed weight.
    pub is_load: bool,
}

impl Call {
    /// Each operand that it changes, with the new version.
    pub fn updates(&self) -> impl Iterator<Item = (ValueId, ValueId)> {
        let new = &self.writes[self.writes.len() - self.changes.len()..];
        self.changes.iter().copied().zip(new.iter().copied())
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Value {
    pub bytes: u64,
    /// A source, such as a weight, has none.
    pub writer: Option<CallId>,
    /// The moment at which the step met it.
    pub birth: usize,
}

/// Something that the step's own code does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Event {
    /// A kernel runs for the first time.
    Call(CallId),
    /// Something saved is asked for. What is not a value, such as a weight, has no id.
    Unpack(Option<ValueId>),
}

/// The bytes that are live in no value: gradients, workspaces and whatever else the step holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Others {
    /// When an event begins.
    pub before: u64,
    /// The most from then until the next event.
    pub peak: u64,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Moment {
    pub event: Event,
    pub others: Others,
    /// A hash of all events so far, without their sizes.
    pub structure: u64,
    /// The same, with them.
    pub identity: u64,
}

/// The step's own code has a tensor on `value` during these moments, so it cannot be dropped.
#[derive(Clone, Debug)]
pub(crate) struct Hold {
    pub value: ValueId,
    pub moments: Range<usize>,
}

/// The calls of one step, what its backward asked for, and the memory around them.
#[derive(Clone, Debug, Default)]
pub struct Course {
    pub(crate) values: IndexVec<ValueId, Value>,
    pub(crate) calls: IndexVec<CallId, Call>,
    pub(crate) moments: Vec<Moment>,
    pub(crate) holds: Vec<Hold>,
    /// How many moments precede the first backward, once that has begun.
    pub(crate) forward: Option<usize>,
}

/// Bytes that tell, with no search, how a course stands to a budget.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Needs {
    /// The peak with nothing dropped.
    pub plain: u64,
    /// The same, of the forward alone.
    pub plain_forward: u64,
    /// The forward's peak with everything dropped that can be.
    pub lean_forward: u64,
    /// Enough for the online rule, which at worst makes each value from the start.
    pub online: u64,
    /// The most at any moment with everything dropped that can be: no plan needs less.
    pub floor: u64,
    /// The largest value.
    pub largest: u64,
    /// The most that is allocated between one unpacking and the next event.
    pub growth: u64,
}

impl Course {
    /// Equal for two courses that made the same calls, at the same sizes, in the same order.
    pub fn identity(&self) -> u64 {
        self.moments.last().map_or(0, |moment| moment.identity)
    }

    /// Whether `other` begins with these very events.
    pub fn begins(&self, other: &Self) -> bool {
        self.beside(other).is_some_and(|(ours, theirs)| ours.identity == theirs.identity)
    }

    /// Whether `other` begins with these events, at any size.
    pub fn resembles(&self, other: &Self) -> bool {
        self.beside(other).is_some_and(|(ours, theirs)| ours.structure == theirs.structure)
    }

    /// Whether it resembles `other`, and no value is larger here.
    pub fn is_no_larger_than(&self, other: &Self) -> bool {
        self.resembles(other)
            && self.values.iter().zip(&other.values).all(|(a, b)| a.bytes <= b.bytes)
    }

    fn beside<'a>(&'a self, other: &'a Self) -> Option<(&'a Moment, &'a Moment)> {
        self.moments.last().zip(other.moments.get(self.moments.len().wrapping_sub(1)))
    }

    /// This course, allowing at each moment for what `other` held, if that is the same step.
    pub fn covering(mut self, other: &Self) -> Self {
        if self.identity() == other.identity() {
            for (ours, theirs) in self.moments.iter_mut().zip(&other.moments) {
                ours.others.before = ours.others.before.max(theirs.others.before);
                ours.others.peak = ours.others.peak.max(theirs.others.peak);
            }
            for (ours, theirs) in self.calls.iter_mut().zip(&other.calls) {
                ours.workspace = ours.workspace.max(theirs.workspace);
            }
        }
        self
    }

    /// The FLOPs of its calls and of their backward.
    pub fn flops(&self) -> u64 {
        self.calls.iter().map(|call| call.work.flops + call.work.backward_flops).sum()
    }

    /// The bytes of all its values.
    pub fn bytes(&self) -> u64 {
        self.values.iter().map(|value| value.bytes).sum()
    }

    /// Whether `value` is worth a transfer, and is not far already.
    pub(crate) fn may_leave(&self, value: ValueId) -> bool {
        const LEAST_BYTES: u64 = 4 << 10;
        let Value { bytes, writer, .. } = self.values[value];
        bytes >= LEAST_BYTES && writer.is_some_and(|call| !self.calls[call].is_load)
    }

    pub(crate) fn forward_moments(&self) -> usize {
        self.forward.unwrap_or(self.moments.len())
    }

    /// Each hold, and each unpacking as a hold of one moment.
    pub(crate) fn uses(&self) -> impl Iterator<Item = Hold> {
        let unpacks =
            self.moments.iter().enumerate().filter_map(|(at, moment)| match moment.event {
                Event::Unpack(Some(value)) => Some(Hold { value, moments: at..at + 1 }),
                _ => None,
            });
        self.holds.iter().cloned().chain(unpacks)
    }

    /// For each moment, the bytes of the values in `spans` that cover it.
    fn levels(&self, spans: impl Iterator<Item = Hold>) -> Vec<u64> {
        let count = self.moments.len();
        let mut changes = vec![0; count + 1];
        for Hold { value, moments } in spans {
            changes[moments.start.min(count)] += self.values[value].bytes as i64;
            changes[moments.end.min(count)] -= self.values[value].bytes as i64;
        }
        let levels = changes[..count].iter().scan(0, |level, change| {
            *level += change;
            Some(*level as u64)
        });
        levels.collect()
    }

    /// For each moment, the bytes of the values that cannot be dropped because they are in use.
    pub(crate) fn held_bytes(&self) -> Vec<u64> {
        self.levels(self.holds.iter().cloned())
    }

    /// What it needs. With no backward yet, whatever is in `saved` counts as kept to the end.
    pub(crate) fn needs_with(&self, saved: impl Iterator<Item = ValueId>) -> Needs {
        let mut ends: IndexVec<ValueId, usize> = index_vec![0; self.values.len()];
        self.uses().for_each(|Hold { value, moments }| ends[value] = ends[value].max(moments.end));
        saved.for_each(|value| ends[value] = usize::MAX);
        let lives = self.values.iter_enumerated().map(|(value, facts)| Hold {
            value,
            moments: facts.birth..ends[value].max(facts.birth),
        });
        let (plain, held) = (self.levels(lives), self.held_bytes());
        let roots = self.root_bytes(&ends);

        let largest = self.values.iter().map(|value| value.bytes).max().unwrap_or(0);
        let mut needs = Needs { largest, ..Needs::default() };
        let mut remaking = Vec::with_capacity(self.moments.len());
        for (at, moment) in self.moments.iter().enumerate() {
            let lean = moment.others.peak + held[at];
            needs.plain = needs.plain.max(moment.others.peak + plain[at]);
            needs.floor = needs.floor.max(lean);
            needs.online = needs.online.max(lean + roots);
            if at < self.forward_moments() {
                needs.plain_forward = needs.plain;
                needs.lean_forward = needs.lean_forward.max(lean + roots);
            }
            let earlier = remaking.last().copied().unwrap_or(0);
            let is_call = matches!(moment.event, Event::Call(_));
            remaking.push(if is_call { lean.max(earlier) } else { earlier });
            if !is_call {
                needs.growth = needs.growth.max(moment.others.peak - moment.others.before);
            }
            if let Event::Unpack(Some(value)) = moment.event {
                let Value { bytes, birth, .. } = self.values[value];
                let beside = moment.others.before + held[at].saturating_sub(bytes);
                needs.online = needs.online.max(beside + remaking[birth.min(at)] + roots);
            }
        }
        needs
    }

    /// What it needs.
    pub fn needs(&self) -> Needs {
        self.needs_with(std::iter::empty())
    }

    /// The values that cannot be made again, and are wanted after the step's code has let go.
    fn root_bytes(&self, ends: &IndexVec<ValueId, usize>) -> u64 {
        let forward = self.forward_moments();
        let mut is_wanted: IndexVec<ValueId, bool> =
            ends.iter().map(|&end| end > forward).collect();
        let mut bytes = 0;
        for call in self.calls.iter().rev() {
            let wanted = call.writes.iter().filter(|&&value| is_wanted[value]);
            let wanted: Vec<_> = wanted.map(|&value| self.values[value].bytes).collect();
            if !call.repeatable {
                bytes += wanted.iter().sum::<u64>();
            } else if !wanted.is_empty() {
                call.reads.iter().for_each(|&value| is_wanted[value] = true);
            }
        }
        bytes
    }

    /// The largest value that the forward's code still names at `moment`, long after its last use.
    pub(crate) fn idle_at(&self, moment: usize) -> Option<(ValueId, u64)> {
        const GRACE: usize = 8;
        let mut last_reads: IndexVec<ValueId, _> = self.values.iter().map(|v| v.birth).collect();
        for (at, moment) in self.moments.iter().enumerate().take(moment + 1) {
            if let Event::Call(call) = moment.event {
                self.calls[call].reads.iter().for_each(|&value| last_reads[value] = at);
            }
        }
        let held = self.holds.iter().filter(|hold| {
            hold.moments.contains(&moment)
                && hold.moments.start < self.forward_moments()
                && last_reads[hold.value] + GRACE < moment
        });
        let idle: Vec<_> = held.map(|hold| (hold.value, self.values[hold.value].bytes)).collect();
        let total = idle.iter().map(|&(_, bytes)| bytes).sum();
        idle.into_iter().max_by_key(|&(_, bytes)| bytes).map(|(value, _)| (value, total))
    }
}
