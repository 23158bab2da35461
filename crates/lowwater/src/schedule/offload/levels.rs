//! The bytes held at each step, with changes and maxima over ranges in logarithmic time.

use std::ops::Range;

/// A complete binary tree over the steps. Node 1 is the root.
#[derive(Clone)]
pub(super) struct Levels {
    /// What was added to all the steps under each node.
    added: Vec<i64>,
    /// The highest of those steps, without what the nodes above have added.
    top: Vec<i64>,
}

impl Levels {
    pub fn new(levels: &[i64]) -> Self {
        let leaves = levels.len().next_power_of_two();
        let mut top = vec![0; 2 * leaves];
        top[leaves..][..levels.len()].copy_from_slice(levels);
        (1..leaves).rev().for_each(|node| top[node] = top[2 * node].max(top[2 * node + 1]));
        Self { added: vec![0; 2 * leaves], top }
    }

    pub fn add(&mut self, steps: &Range<usize>, bytes: i64) {
        self.add_under(1, 0..self.top.len() / 2, steps, bytes);
    }

    fn add_under(&mut self, node: usize, span: Range<usize>, steps: &Range<usize>, bytes: i64) {
        if steps.start <= span.start && span.end <= steps.end {
            self.added[node] += bytes;
            self.top[node] += bytes;
        } else if steps.start.max(span.start) < steps.end.min(span.end) {
            let middle = span.start.midpoint(span.end);
            self.add_under(2 * node, span.start..middle, steps, bytes);
            self.add_under(2 * node + 1, middle..span.end, steps, bytes);
            self.top[node] = self.added[node] + self.top[2 * node].max(self.top[2 * node + 1]);
        }
    }

    pub fn peak(&self) -> i64 {
        self.top[1]
    }

    /// The first of `steps` that holds more than `limit`.
    pub fn first_over(&self, steps: &Range<usize>, limit: i64) -> Option<usize> {
        self.find(1, 0..self.top.len() / 2, steps, limit, false)
    }

    /// The last of them.
    pub fn last_over(&self, steps: &Range<usize>, limit: i64) -> Option<usize> {
        self.find(1, 0..self.top.len() / 2, steps, limit, true)
    }

    fn find(
        &self,
        node: usize,
        span: Range<usize>,
        steps: &Range<usize>,
        limit: i64,
        is_from_the_end: bool,
    ) -> Option<usize> {
        if self.top[node] <= limit || steps.start.max(span.start) >= steps.end.min(span.end) {
            return None;
        }
        if span.len() == 1 {
            return Some(span.start);
        }
        let (middle, limit) = (span.start.midpoint(span.end), limit - self.added[node]);
        let mut halves = [(2 * node, span.start..middle), (2 * node + 1, middle..span.end)];
        halves.rotate_left(is_from_the_end.into());
        halves.into_iter().find_map(|it| self.find(it.0, it.1, steps, limit, is_from_the_end))
    }
}
