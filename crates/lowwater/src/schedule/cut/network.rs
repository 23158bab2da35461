//! Maximum flow by Dinic's algorithm, in exact integers and without recursion.

use crate::work::meter::Meter;

pub(crate) const SOURCE: usize = 0;
pub(crate) const SINK: usize = 1;
/// More than all bounded capacities together, which are products of two graph totals.
pub(crate) const UNBOUNDED: i128 = i128::MAX / 2;

/// Edge `e` has its reverse at `e ^ 1`.
pub(crate) struct Network {
    /// The edges that leave node `n` are `leaving[starts[n]..starts[n + 1]]`.
    starts: Vec<u32>,
    leaving: Vec<u32>,
    heads: Vec<u32>,
    residual: Vec<i128>,
    /// Distance from the source over edges that have capacity left.
    depth: Vec<Option<u32>>,
}

impl Network {
    pub fn new(nodes: usize, edges: impl Iterator<Item = (usize, usize)>) -> Self {
        let heads: Vec<u32> = edges.flat_map(|(from, to)| [to as u32, from as u32]).collect();
        let mut starts = vec![0; nodes + 1];
        heads.iter().for_each(|&node| starts[node as usize] += 1);
        for node in 0..nodes {
            starts[node + 1] += starts[node];
        }
        let mut leaving = vec![0; heads.len()];
        for edge in (0..heads.len()).rev() {
            let tail = heads[edge ^ 1] as usize;
            starts[tail] -= 1;
            leaving[starts[tail] as usize] = edge as u32;
        }
        Self { starts, leaving, residual: vec![0; heads.len()], heads, depth: vec![None; nodes] }
    }

    /// The greatest flow under `capacities`, one for each edge, or a lesser one if work runs out.
    pub fn max_flow(&mut self, capacities: impl Iterator<Item = i128>, meter: &mut Meter) -> i128 {
        for (pair, capacity) in self.residual.chunks_mut(2).zip(capacities) {
            pair.copy_from_slice(&[capacity, 0]);
        }
        let mut flow = 0;
        while self.reaches_sink() && meter.spend(3 * self.heads.len() as u64) {
            flow += self.blocking_flow(meter);
        }
        meter.spend(2 * self.heads.len() as u64);
        flow
    }

    /// Whether `node` is on the source's side of the last flow's cut.
    pub fn is_reached(&self, node: usize) -> bool {
        self.depth[node].is_some()
    }

    fn reaches_sink(&mut self) -> bool {
        self.depth.fill(None);
        self.depth[SOURCE] = Some(0);
        let mut queue = std::collections::VecDeque::from([(SOURCE, 0)]);
        while let Some((node, depth)) = queue.pop_front() {
            for &edge in &self.leaving[self.starts[node] as usize..self.starts[node + 1] as usize] {
                let head = self.heads[edge as usize] as usize;
                if self.residual[edge as usize] > 0 && self.depth[head].is_none() {
                    self.depth[head] = Some(depth + 1);
                    queue.extend((head != SINK).then_some((head, depth + 1)));
                }
            }
        }
        self.is_reached(SINK)
    }

    /// Takes the sink at any depth, which saves a round for each length of path.
    fn blocking_flow(&mut self, meter: &mut Meter) -> i128 {
        let mut untried = self.starts.clone();
        let mut path: Vec<usize> = Vec::new();
        let mut flow = 0;
        loop {
            let node = path.last().map_or(SOURCE, |&edge| self.heads[edge] as usize);
            if node == SINK {
                let pushed = path.iter().map(|&edge| self.residual[edge]).min().unwrap_or(0);
                for &edge in &path {
                    self.residual[edge] -= pushed;
                    self.residual[edge ^ 1] += pushed;
                }
                flow += pushed;
                if !meter.spend(2 * path.len() as u64) {
                    return flow;
                }
                path.truncate(path.iter().take_while(|&&edge| self.residual[edge] > 0).count());
            } else if untried[node] < self.starts[node + 1] {
                let edge = self.leaving[untried[node] as usize] as usize;
                let head = self.heads[edge] as usize;
                let leads_on = head == SINK || self.depth[head] == Some(path.len() as u32 + 1);
                if leads_on && self.residual[edge] > 0 {
                    path.push(edge);
                } else {
                    untried[node] += 1;
                }
            } else if let Some(edge) = path.pop() {
                untried[self.heads[edge ^ 1] as usize] += 1;
            } else {
                return flow;
            }
        }
    }
}
