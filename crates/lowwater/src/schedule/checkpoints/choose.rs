//! Chooses checkpoints on the division tree: the cheapest for each bound, and then the best bound.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

use super::division::Piece;
use super::flow::Vertex;

/// The most that bounds tried times vertices may come to. Unlike a clock, it is deterministic.
pub(super) const WORK_LIMIT: usize = 30_000_000;

/// The load of a vertex that no segment may hold: above every bound, and still safe to add up.
const FORCED: u128 = 1 << 64;

/// A valid set of checkpoints.
#[derive(Debug)]
pub(super) struct Choice {
    pub is_checkpoint: Vec<bool>,
    pub kept_bytes: u64,
    /// Of the largest segment.
    pub segment_bytes: u64,
}

impl Choice {
    pub fn objective_bytes(&self) -> u64 {
        self.kept_bytes + self.segment_bytes
    }
}

/// The best choice and a lower bound on its objective, which differ only if the work runs out.
///
/// A chain has quadratically many segment sizes, too many to try. But a tighter bound never keeps
/// fewer bytes, so a range of bounds cannot beat its lowest plus what is kept just above it.
pub(super) fn best_choice(
    vertices: &[Vertex],
    pieces: &[Piece],
    work_limit: usize,
) -> (Choice, u64) {
    let mut chooser = Chooser::new(vertices, pieces);
    let mut best = chooser.cheapest_within(u64::MAX);
    let mut ranges = BinaryHeap::from([Reverse((best.kept_bytes, 0, best.segment_bytes))]);
    let mut tries_left = work_limit / vertices.len();
    while let Some(Reverse((at_least, start, end))) = ranges.pop() {
        if at_least >= best.objective_bytes() {
            break;
        }
        if start >= end {
            continue;
        }
        if tries_left == 0 {
            return (best, at_least);
        }
        tries_left -= 1;
        let choice = chooser.cheapest_within(start.midpoint(end));
        let next = chooser.least_refused.min(end.into()) as u64;
        ranges.push(Reverse((start + choice.kept_bytes, start, choice.segment_bytes)));
        ranges.push(Reverse((at_least - start + next, next, end)));
        if choice.objective_bytes() < best.objective_bytes() {
            best = choice;
        }
    }
    let objective = best.objective_bytes();
    (best, objective)
}

/// A place to cut a chain: its entry, a splitting vertex or its exit.
#[derive(Clone, Copy, Default)]
struct CutPoint {
    /// The chain's load before this stop.
    load_before: u128,
    /// The same, with the stop itself.
    load_through: u128,
    /// The least bytes kept up to here, if this stop is a checkpoint.
    kept_bytes: u64,
    /// The checkpoint before it on that shortest path.
    previous: usize,
}

struct Chooser<'a> {
    vertices: &'a [Vertex],
    pieces: &'a [Piece],
    /// What each piece weighs as one segment.
    loads: Vec<u128>,
    /// The least bytes kept inside each piece, under the current bound.
    kept_bytes: Vec<u64>,
    /// The least load that the current bound refused. Every bound below it chooses the same.
    least_refused: u128,
    /// Empty unless the piece is a chain.
    stops: Vec<Vec<CutPoint>>,
    /// The stops within one segment's reach, cheapest first.
    window: VecDeque<usize>,
}

impl<'a> Chooser<'a> {
    fn new(vertices: &'a [Vertex], pieces: &'a [Piece]) -> Self {
        let own_load = |&v: &usize| vertices[v].segment_bytes.map_or(FORCED, u128::from);
        let (mut loads, mut stops) = (Vec::<u128>::new(), Vec::new());
        for piece in pieces {
            let gap_load = |gap: &Vec<usize>| gap.iter().map(|&inner| loads[inner]).sum::<u128>();
            let mut chain = Vec::new();
            if piece.is_chain {
                chain.push(CutPoint::default());
                for (index, gap) in piece.gaps.iter().enumerate() {
                    let load_before = chain[index].load_through + gap_load(gap);
                    let load_through = load_before + piece.own.get(index).map_or(0, own_load);
                    chain.push(CutPoint { load_before, load_through, ..CutPoint::default() });
                }
            }
            stops.push(chain);
            loads.push(piece.own.iter().map(own_load).chain(piece.gaps.iter().map(gap_load)).sum());
        }
        let kept_bytes = vec![0; pieces.len()];
        Self {
            vertices,
            pieces,
            loads,
            kept_bytes,
            least_refused: FORCED,
            stops,
            window: VecDeque::new(),
        }
    }

    /// The fewest checkpoint bytes that leave no segment above `bound`, in linear time.
    fn cheapest_within(&mut self, bound: u64) -> Choice {
        let bound = u128::from(bound);
        self.least_refused = FORCED;
        for (index, piece) in self.pieces.iter().enumerate() {
            if self.loads[index] <= bound {
                self.kept_bytes[index] = 0;
                continue;
            }
            self.least_refused = self.least_refused.min(self.loads[index]);
            self.kept_bytes[index] = if piece.is_chain {
                self.shortest_path(index, bound)
            } else {
                let own = piece.own.iter().map(|&v| self.vertices[v].kept_bytes);
                own.chain(piece.gaps[0].iter().map(|&inner| self.kept_bytes[inner])).sum()
            };
        }
        self.read_choice(bound)
    }

    fn shortest_path(&mut self, index: usize, bound: u128) -> u64 {
        let (piece, stops, window) =
            (&self.pieces[index], &mut self.stops[index], &mut self.window);
        window.clear();
        for (last, gap) in piece.gaps.iter().enumerate() {
            while window.back().is_some_and(|&i| stops[i].kept_bytes >= stops[last].kept_bytes) {
                window.pop_back();
            }
            window.push_back(last);
            let reach = stops[last + 1].load_before;
            while let Some(i) = window.pop_front_if(|i| reach - stops[*i].load_through > bound) {
                self.least_refused = self.least_refused.min(reach - stops[i].load_through);
            }
            // A gap too large for one segment is entered from its own start, and opened.
            let previous = window.front().copied().unwrap_or(last);
            let inside: u64 = gap.iter().map(|&inner| self.kept_bytes[inner]).sum();
            let own = piece.own.get(last).map_or(0, |&v| self.vertices[v].kept_bytes);
            stops[last + 1].kept_bytes = stops[previous].kept_bytes + inside + own;
            stops[last + 1].previous = previous;
        }
        stops[piece.gaps.len()].kept_bytes
    }

    fn read_choice(&self, bound: u128) -> Choice {
        let whole = self.pieces.len() - 1;
        let mut is_checkpoint = vec![false; self.vertices.len()];
        let mut largest = 0;
        let mut exposed = vec![whole];
        while let Some(index) = exposed.pop() {
            let (piece, stops) = (&self.pieces[index], &self.stops[index]);
            if self.loads[index] <= bound {
                largest = largest.max(self.loads[index]);
            } else if piece.is_chain {
                let mut at = piece.gaps.len();
                while at > 0 {
                    let previous = stops[at].previous;
                    if previous + 1 == at {
                        exposed.extend(&piece.gaps[previous]);
                    } else {
                        largest = largest.max(stops[at].load_before - stops[previous].load_through);
                    }
                    if previous > 0 {
                        is_checkpoint[piece.own[previous - 1]] = true;
                    }
                    at = previous;
                }
            } else {
                piece.own.iter().for_each(|&vertex| is_checkpoint[vertex] = true);
                exposed.extend(&piece.gaps[0]);
            }
        }
        Choice { is_checkpoint, kept_bytes: self.kept_bytes[whole], segment_bytes: largest as u64 }
    }
}
