//! Cuts a forward into segments that are repeated one at a time, from boundaries that wait far.

use std::collections::VecDeque;

use index_vec::{IndexVec, index_vec};

use crate::graph::{Graph, OpId, TensorId};

/// The steps before the peak of a schedule that repeats nothing.
pub(super) struct Ascent<'g> {
    graph: &'g Graph,
    /// Each tensor that it makes, with its step and the last of its steps that reads it.
    lives: Vec<(TensorId, usize, usize)>,
    /// For each place between steps, the bytes that cross it on their way to another of its steps.
    crossing: Vec<u64>,
    /// For each place, the bytes made before it that are read after the peak.
    saved: Vec<u64>,
}

impl<'g> Ascent<'g> {
    pub fn new(graph: &'g Graph, schedule: &[OpId], peak_step: usize) -> Self {
        let mut step_of: IndexVec<OpId, usize> = index_vec![0; schedule.len()];
        schedule.iter().enumerate().for_each(|(step, &op)| step_of[op] = step);
        let (mut lives, mut changes, mut saved) = (Vec::new(), vec![0; peak_step + 1], vec![0]);
        for (step, &op) in schedule[..peak_step].iter().enumerate() {
            saved.push(saved[step]);
            for &id in &graph.ops()[op].writes {
                let tensor = &graph.tensors()[id];
                let reads = tensor.readers.iter().map(|&reader| step_of[reader]);
                let last = reads.clone().filter(|&read| read < peak_step).max().unwrap_or(step);
                saved[step + 1] += if reads.max() > Some(peak_step) { tensor.bytes } else { 0 };
                changes[step + 1] += tensor.bytes as i64;
                changes[last + 1] -= tensor.bytes as i64;
                lives.push((id, step, last));
            }
        }
        let crossing = changes.iter().scan(0, |level, change| {
            *level += change;
            Some(*level as u64)
        });
        Self { graph, lives, crossing: crossing.collect(), saved }
    }

    /// The fewest bytes to send, if no segment is to save more than `most` beside its boundary.
    /// What cannot be repeated is sent too.
    pub fn boundaries(&self, most: u64) -> Vec<TensorId> {
        // A shortest path over the places, with those in reach kept cheapest first.
        let mut best: Vec<(u128, usize)> = vec![(0, 0)];
        let mut window = VecDeque::from([0]);
        for place in 1..self.saved.len() {
            let is_far = |from: &mut usize| self.saved[place - 1] - self.saved[*from] > most;
            while window.pop_front_if(is_far).is_some() {}
            let cost = best[window[0]].0 + u128::from(self.crossing[place]);
            best.push((cost, window[0]));
            while window.pop_back_if(|other| best[*other].0 >= cost).is_some() {}
            window.push_back(place);
        }
        let path = std::iter::successors(Some(best.len() - 1), |&at| (at > 0).then(|| best[at].1));
        let mut places: Vec<_> = path.collect();
        places.reverse();

        let is_sent = |&&(id, step, last): &&(TensorId, usize, usize)| {
            let tensor = &self.graph.tensors()[id];
            let next = places[places.partition_point(|&place| place <= step)];
            let is_root = tensor.writer.is_some_and(|op| !self.graph.ops()[op].repeatable);
            tensor.may_leave && (next <= last || is_root)
        };
        let mut sent: Vec<_> = self.lives.iter().filter(is_sent).map(|life| life.0).collect();
        sent.sort_unstable();
        sent
    }
}
