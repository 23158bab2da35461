//! Ties lifetimes that share storage at a fixed distance into groups that move as one.

use std::ops::Range;

use crate::arena::Lifetime;
use crate::graph::Graph;

/// The most pairs to compare before tying two groups. Larger ones stay apart, and are copied.
const MAX_PAIRS: usize = 1 << 16;

/// Lifetimes whose offsets differ by fixed amounts.
#[derive(Default)]
pub(super) struct Group {
    pub members: Vec<usize>,
    /// Position 0 must be a multiple of this, and then every member is aligned.
    pub alignment: u64,
    pub pool: Option<usize>,
}

pub(super) struct Groups<'a> {
    lifetimes: &'a [Lifetime],
    /// Those that were absorbed are empty.
    pub groups: Vec<Group>,
    pub group_of: Vec<usize>,
    /// Each lifetime's start, relative to its group's position 0.
    pub positions: Vec<i64>,
    /// The whole that last took a part, and how far from its start the rest of its group ends.
    filled: Option<(usize, i64)>,
}

impl<'a> Groups<'a> {
    /// Every lifetime alone.
    pub fn new(graph: &Graph, lifetimes: &'a [Lifetime]) -> Self {
        let alone = |(index, lifetime): (usize, &Lifetime)| Group {
            members: vec![index],
            alignment: lifetime.tensor.map_or_else(
                || workspace_alignment(lifetime.bytes),
                |id| graph.tensor_spec(id).alignment.unwrap_or(1),
            ),
            pool: lifetime.tensor.map_or(graph.workspace_pool(), |id| graph.tensors()[id].pool),
        };
        Self {
            lifetimes,
            groups: lifetimes.iter().enumerate().map(alone).collect(),
            group_of: (0..lifetimes.len()).collect(),
            positions: vec![0; lifetimes.len()],
            filled: None,
        }
    }

    /// Fixes `output` at `shift` from `input`, unless pools, alignment or other members forbid it.
    pub fn tie(&mut self, output: usize, input: usize, shift: i64) -> bool {
        let (mut moved, mut kept) = (self.group_of[output], self.group_of[input]);
        let mut distance = self.positions[input] + shift - self.positions[output];
        if moved == kept {
            return distance == 0;
        }
        let is_within_input = self.groups[moved].members.len() == 1
            && shift >= 0
            && shift as u64 + self.lifetimes[output].bytes <= self.lifetimes[input].bytes;
        if !is_within_input && self.would_collide(output, input, distance) {
            return false;
        }
        let rank = |group: usize| (self.groups[group].alignment, self.groups[group].members.len());
        if rank(moved) > rank(kept) {
            (moved, kept, distance) = (kept, moved, -distance);
        }
        let (pool, other_pool) = (self.groups[moved].pool, self.groups[kept].pool);
        if pool.zip(other_pool).is_some_and(|(one, other)| one != other)
            || !distance.unsigned_abs().is_multiple_of(self.groups[moved].alignment)
        {
            return false;
        }
        self.groups[kept].pool = pool.or(other_pool);
        for member in std::mem::take(&mut self.groups[moved].members) {
            self.group_of[member] = kept;
            self.positions[member] += distance;
            self.groups[kept].members.push(member);
        }
        true
    }

    /// The bytes of a lifetime, relative to its group's position 0.
    pub fn span(&self, member: usize) -> Range<i64> {
        self.positions[member]..self.positions[member] + self.lifetimes[member].bytes as i64
    }

    fn would_collide(&mut self, output: usize, input: usize, distance: i64) -> bool {
        let [mut moved, kept] = [output, input].map(|m| &self.groups[self.group_of[m]].members[..]);
        // Parts come in order, and one beyond all the earlier ones can meet only the whole.
        let origin = self.positions[output] + distance;
        let spans = kept.iter().map(|&member| self.span(member));
        let (start, end) = spans.fold((i64::MAX, i64::MIN), |(start, end), span| {
            (start.min(span.start - origin), end.max(span.end - origin))
        });
        let filled = self.filled.filter(|&(whole, _)| whole == output).map(|(_, end)| end);
        let filled = filled.or((moved.len() == 1).then_some(i64::MIN));
        self.filled = filled.map(|filled| (output, filled.max(end)));
        if filled.is_some_and(|filled| filled <= start) {
            moved = std::slice::from_ref(&output);
        }
        let has_leave = |output: usize, input: usize, shift: i64| {
            self.lifetimes[output].shares.iter().any(|&(of, s)| of == input && s.shift == shift)
        };
        let collide = |a: usize, b: usize| {
            let (one, other) = (&self.lifetimes[a], &self.lifetimes[b]);
            let shift = self.positions[a] + distance - self.positions[b];
            (a, b) != (output, input)
                && one.first <= other.last
                && other.first <= one.last
                && (1 - one.bytes as i64..other.bytes as i64).contains(&shift)
                && !has_leave(a, b, shift)
                && !has_leave(b, a, -shift)
        };
        moved.len() * kept.len() > MAX_PAIRS
            || moved.iter().any(|&a| kept.iter().any(|&b| collide(a, b)))
    }
}

/// A graph states none, so a workspace gets what its size suggests, as far as a vector needs.
fn workspace_alignment(bytes: u64) -> u64 {
    1 << bytes.trailing_zeros().min(4)
}
