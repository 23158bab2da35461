//! Matches a running step to the guides of earlier ones, and follows the first that agrees.

use std::sync::Arc;

use super::{Ledger, mix};
use crate::course::{Course, Event, Others, ValueId};
use crate::guide::Guide;

#[derive(Default)]
pub(super) struct Following {
    /// The guides that agree with every event so far. The first is followed.
    guides: Vec<Arc<Guide>>,
    /// The step is smaller than the guide's, so only the events are compared.
    ignores_sizes: bool,
    /// The guide was taken up midway, and values that it would have kept may be missing.
    is_behind: bool,
    /// The next of the acts before the latest moment.
    next_act: usize,
    /// Values that the plan is done with once the repeat under way has its operands.
    finishing: Vec<ValueId>,
    pub is_disturbed: bool,
    /// The guides, and the length of the course and of its holds, when a rehearsal began.
    rehearsal: Option<(Vec<Arc<Guide>>, usize, usize)>,
}

impl Ledger {
    /// The guide that the step has agreed with so far.
    pub fn guide(&self) -> Option<&Arc<Guide>> {
        self.following.guides.first()
    }

    pub(super) fn is_following(&self) -> bool {
        self.guide().is_some()
    }

    /// Whether the step holds just what its guide would have it hold.
    pub fn is_on_plan(&self) -> bool {
        self.is_following() && !self.following.is_behind
    }

    /// Whether it has taken up a guide midway, and nothing has been unpacked since.
    pub fn is_behind_in_forward(&self) -> bool {
        let is_call =
            self.course.moments.last().is_some_and(|it| matches!(it.event, Event::Call(_)));
        self.is_following() && self.following.is_behind && self.following.next_act == 0 && is_call
    }

    /// Whether a value that a guide kept had to be dropped.
    pub fn is_disturbed(&self) -> bool {
        self.following.is_disturbed
    }

    /// From now on, follows the first of `guides` that agrees with the step, and then the next.
    pub fn follow(&mut self, guides: Vec<Arc<Guide>>, ignores_sizes: bool) {
        self.following.guides = guides;
        self.following.ignores_sizes = ignores_sizes;
        self.drop_strangers();
        self.take_up(self.now());
    }

    /// Returns whether the guide that is followed has changed.
    fn drop_strangers(&mut self) -> bool {
        let (course, following) = (&self.course, &mut self.following);
        let first = following.guides.first().map(Arc::as_ptr);
        following.guides.retain(|guide| match following.ignores_sizes {
            _ if course.moments.is_empty() => true,
            true => course.resembles(&guide.course),
            false => course.begins(&guide.course),
        });
        first != following.guides.first().map(Arc::as_ptr)
    }

    /// Marks the values that the guide holds before `moment`.
    fn take_up(&mut self, moment: usize) {
        self.states.iter_mut().for_each(|state| state.is_planned = false);
        self.following.is_behind = moment > 0;
        let Some(guide) = self.guide().cloned() else { return };
        let mut mark = |values: &[ValueId], is_planned| {
            values.iter().for_each(|&value| self.states[value].is_planned = is_planned);
        };
        for (cue, moment) in guide.cues.iter().zip(&guide.course.moments).take(moment) {
            for act in &cue.acts {
                mark(act.deed.writes(&guide.course), true);
                mark(&act.frees, false);
            }
            if let Event::Call(call) = moment.event {
                mark(&guide.course.calls[call].writes, true);
            }
            mark(&cue.frees, false);
        }
        self.resident.clone().into_iter().for_each(|value| self.send_if_planned(value));
    }

    pub(super) fn plan_reloads(&self, value: ValueId) -> bool {
        let until = |guide: &Arc<Guide>| guide.reloaded_until.get(value).copied();
        self.guide().and_then(until).is_some_and(|until| until >= self.now().max(1))
    }

    /// An offload starts as soon as its value exists.
    pub(super) fn send_if_planned(&mut self, value: ValueId) {
        if self.plan_reloads(value) {
            self.send(value);
        }
    }

    fn match_latest(&mut self) {
        if self.drop_strangers() {
            self.take_up(self.now() - 1);
        }
    }

    pub(super) fn follow_call(&mut self, writes: &[ValueId]) {
        self.match_latest();
        if self.is_following() {
            for &value in writes {
                self.states[value].is_planned = true;
                self.send_if_planned(value);
            }
            self.finish_moment();
        }
    }

    fn finish_moment(&mut self) {
        if let Some(guide) = self.guide().cloned() {
            self.unplan(&guide.cues[self.now() - 1].frees);
        }
    }

    fn unplan(&mut self, values: &[ValueId]) {
        for &value in values {
            self.states[value].is_planned = false;
            self.settle(value);
        }
    }

    /// Whether the plan drops `value` here, and makes it again for a later unpacking.
    pub(super) fn plan_remakes(&self, value: ValueId) -> bool {
        let until = |guide: &Arc<Guide>| guide.unpacked_until.get(value).copied();
        self.is_on_plan() && self.guide().and_then(until).is_some_and(|until| until > self.now())
    }

    /// Whether the plan has a use for `value` after the latest event.
    pub fn is_planned(&self, value: ValueId) -> bool {
        self.states[value].is_planned
    }

    /// Whether the plan keeps `value`, though the next call is to change it in place.
    pub fn plan_keeps(&self, value: ValueId) -> bool {
        let cue = self.guide().and_then(|guide| guide.cues.get(self.now()));
        self.states[value].is_planned && cue.is_some_and(|cue| !cue.frees.contains(&value))
    }

    /// The bytes that the guide expects the next call to add.
    pub fn expected_of_call(&self) -> Option<u64> {
        self.expected_at(self.now())
    }

    /// The bytes that the guide expects to be added by the latest event.
    pub fn expected_of_latest(&self) -> Option<u64> {
        self.expected_at(self.now().checked_sub(1)?)
    }

    /// The same, by the node that has just unpacked something, which may first unpack two more.
    pub fn expected_of_node(&self) -> Option<u64> {
        let latest = self.now().checked_sub(1).filter(|_| !self.following.ignores_sizes)?;
        (latest..latest + 3).filter_map(|moment| self.expected_at(moment)).max()
    }

    fn expected_at(&self, moment: usize) -> Option<u64> {
        let course = &self.guide()?.course;
        let moment = course.moments.get(moment)?;
        let results = match moment.event {
            Event::Call(call) => &course.calls[call].writes[..],
            Event::Unpack(_) => &[],
        };
        let results: u64 = results.iter().map(|&value| course.values[value].bytes).sum();
        Some(results + moment.others.peak.saturating_sub(moment.others.before))
    }

    /// The step asks for `value`, while `others` bytes are live in no value. Make what
    /// [`next_targets`](Self::next_targets) names, then `value`, and call
    /// [`end_unpack`](Self::end_unpack).
    pub fn begin_unpack(&mut self, value: Option<ValueId>, others: u64) {
        let others = Others { before: others, peak: others };
        self.add_moment(Event::Unpack(value), others, mix(0, value), 0);
        self.match_latest();
        self.following.next_act = 0;
        if let Some(value) = value {
            self.cursor = value.index();
        }
    }

    /// The values that the plan makes next. Once their chain is chosen, call
    /// [`chain_chosen`](Self::chain_chosen).
    pub fn next_targets(&mut self) -> Option<Vec<ValueId>> {
        let guide = self.guide()?.clone();
        let is_missing = |ledger: &Self, value: ValueId| {
            let state = &ledger.states[value];
            state.is_planned && state.is_wanted() && !state.is_resident
        };
        if self.following.is_behind && self.following.next_act == 0 {
            self.following.next_act = usize::MAX;
            return Some(self.states.indices().filter(|&value| is_missing(self, value)).collect());
        }
        if std::mem::take(&mut self.following.is_behind) {
            (self.following.next_act, self.following.is_disturbed) = (0, false);
            self.resident.clone().into_iter().for_each(|value| self.settle(value));
        }
        let act = guide.cues[self.now() - 1].acts.get(self.following.next_act)?;
        self.following.next_act += 1;
        let writes = act.deed.writes(&guide.course);
        for &value in writes {
            self.states[value].is_planned = !act.frees.contains(&value);
        }
        self.following.finishing = act.frees.clone();
        Some(writes.iter().copied().filter(|&value| is_missing(self, value)).collect())
    }

    /// The chain holds what it reads, so the plan can let go of that.
    pub fn chain_chosen(&mut self) {
        let finishing = std::mem::take(&mut self.following.finishing);
        self.unplan(&finishing);
    }

    /// The step has been given what it asked for.
    pub fn end_unpack(&mut self, value: Option<ValueId>) {
        if let Some(value) = value {
            self.hold_from(value, self.now() - 1);
        }
        self.finish_moment();
    }

    /// The unpackings that follow only foresee the backward, and will be taken back.
    pub fn begin_rehearsal(&mut self) {
        self.end_forward();
        let guides = std::mem::take(&mut self.following.guides);
        self.following.rehearsal = Some((guides, self.now(), self.course.holds.len()));
    }

    /// Whether a rehearsal is under way.
    pub fn is_rehearsing(&self) -> bool {
        self.following.rehearsal.is_some()
    }

    /// Returns the course with the backward that was foreseen, and takes that backward back.
    pub fn end_rehearsal(&mut self) -> Course {
        let foreseen = self.course.clone();
        if let Some((guides, moments, holds)) = self.following.rehearsal.take() {
            let mut rehearsed = self.in_use.clone();
            rehearsed.retain(|&value| self.states[value].hold >= Some(holds));
            rehearsed.into_iter().for_each(|value| self.release(value));
            self.course.moments.truncate(moments);
            self.course.holds.truncate(holds);
            for hold in self.course.holds.iter_mut().filter(|hold| hold.moments.end != usize::MAX) {
                hold.moments.end = hold.moments.end.min(moments);
            }
            self.follow(guides, self.following.ignores_sizes);
        }
        foreseen
    }
}
