//! The problem relaxed to one step, the pivot: what to hold through it, and what to make again.
//!
//! A tensor that is written before the pivot and read after it is either held, or its writer runs
//! again, and then the same goes for that writer's inputs. At a fixed price for each byte held,
//! the cheapest choice is a minimum cut. That gives both lower bounds and seeds.

mod bound;
pub(crate) mod network;
mod seed;

use index_vec::{IndexVec, index_vec};

use super::problem::Problem;
use crate::graph::{OpId, TensorId};
use crate::work::meter::Meter;
pub(super) use bound::{cost_bound, peak_bound, priced};
use network::{Network, SINK, SOURCE, UNBOUNDED};
pub(super) use seed::cut_seeds;

/// The most prices that one search for the budget's price tries.
const PRICE_ROUNDS: usize = 12;

/// Where a task's first run is, relative to the pivot.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Side {
    Before,
    After,
    Either,
}

#[derive(Clone, Copy)]
enum Capacity {
    Unbounded,
    Bytes(i64),
    Cost(u64),
}

/// One choice of what to make again.
#[derive(Clone)]
struct Cut {
    repeated: Vec<OpId>,
    held: i128,
    cost: i128,
}

struct Relaxation<'p> {
    problem: &'p Problem<'p>,
    network: Network,
    edges: Vec<(usize, usize, Capacity)>,
    /// The node of each task that may run again.
    op_nodes: Vec<(OpId, usize)>,
    /// What the pivot holds for itself.
    footprint: i64,
}

impl<'p> Relaxation<'p> {
    fn new(problem: &'p Problem, pivot: OpId, sides: &IndexVec<OpId, Side>) -> Self {
        let tasks = &problem.tasks;
        let mut is_met: IndexVec<TensorId, bool> = index_vec![false; problem.values.len()];
        let mut is_own = is_met.clone();
        tasks[pivot].reads.iter().for_each(|read| is_own[read.tensor] = true);
        let tensor_node = |tensor: TensorId| 2 + tensor.index();
        let mut op_node: IndexVec<OpId, Option<usize>> = index_vec![None; tasks.len()];
        let (mut edges, mut op_nodes, mut open) = (Vec::new(), Vec::new(), Vec::new());

        let later = tasks.iter().zip(sides).filter(|(_, side)| **side == Side::After);
        for tensor in later.flat_map(|(task, _)| &task.reads).map(|read| read.tensor) {
            let crosses = sides[problem.values[tensor].writer] == Side::Before && !is_own[tensor];
            if crosses && !std::mem::replace(&mut is_met[tensor], true) {
                edges.push((SOURCE, tensor_node(tensor), Capacity::Unbounded));
                open.push(tensor);
            }
        }
        while let Some(tensor) = open.pop() {
            let (op, bytes) = (problem.values[tensor].writer, problem.values[tensor].bytes);
            let is_too_late = |&by: &OpId| by == pivot || sides[by] == Side::Before;
            let node = op_node[op].unwrap_or_else(|| {
                if !tasks[op].repeatable || tasks[op].deadlines.iter().any(is_too_late) {
                    return SINK;
                }
                let node = 2 + problem.values.len() + op_nodes.len();
                op_nodes.push((op, node));
                edges.push((node, SINK, Capacity::Cost(tasks[op].cost)));
                for read in tasks[op].reads.iter().filter(|read| !is_own[read.tensor]) {
                    edges.push((node, tensor_node(read.tensor), Capacity::Unbounded));
                    if !std::mem::replace(&mut is_met[read.tensor], true) {
                        open.push(read.tensor);
                    }
                }
                node
            });
            op_node[op] = Some(node);
            edges.push((tensor_node(tensor), node, Capacity::Bytes(bytes)));
        }
        let nodes = 2 + problem.values.len() + op_nodes.len();
        let network = Network::new(nodes, edges.iter().map(|&(from, to, _)| (from, to)));
        Self { problem, network, edges, op_nodes, footprint: problem.graph.footprint(pivot) as i64 }
    }

    /// The cheapest cut if a byte weighs `per_byte` and a unit of cost `per_cost`, and a weight
    /// that no cut is under.
    fn solve(&mut self, per_byte: i128, per_cost: i128, meter: &mut Meter) -> (Cut, i128) {
        let capacities = self.edges.iter().map(|&(_, _, capacity)| match capacity {
            Capacity::Unbounded => UNBOUNDED,
            Capacity::Bytes(bytes) => per_byte * i128::from(bytes),
            Capacity::Cost(cost) => per_cost * i128::from(cost),
        });
        let flow = self.network.max_flow(capacities, meter);
        let is_inside = |node| node != SINK && self.network.is_reached(node);
        let repeated: Vec<_> =
            self.op_nodes.iter().filter(|&&(_, node)| is_inside(node)).map(|&(op, _)| op).collect();
        let held = self.edges.iter().map(|&(from, to, capacity)| match capacity {
            Capacity::Bytes(bytes) if is_inside(from) && !is_inside(to) => i128::from(bytes),
            _ => 0,
        });
        let cost = repeated.iter().map(|&op| i128::from(self.problem.tasks[op].cost)).sum();
        (Cut { held: held.sum(), repeated, cost }, flow)
    }

    /// Looks for the price at which the cheapest cut starts to fit `budget`. Returns the cuts met
    /// on the way, and a cost that every cut that fits must reach.
    fn close_in(&mut self, budget: i64, meter: &mut Meter) -> (Vec<Cut>, i128) {
        let room = i128::from(budget - self.footprint);
        let (mut loose, _) = self.solve(0, 1, meter);
        if loose.held <= room {
            return (Vec::new(), 0);
        }
        let (mut tight, _) = self.solve(1, 0, meter);
        let (mut cuts, mut bound) = (vec![tight.clone()], 0);
        for _ in 0..PRICE_ROUNDS {
            // The price at which the two are equally good.
            let (per_byte, per_cost) = (tight.cost - loose.cost, loose.held - tight.held);
            if per_byte <= 0 || per_cost <= 0 || meter.left() == 0 {
                break;
            }
            let (cut, flow) = self.solve(per_byte, per_cost, meter);
            bound = bound.max((flow - per_byte * room + per_cost - 1).div_euclid(per_cost));
            if flow >= per_byte * tight.held + per_cost * tight.cost {
                break;
            }
            cuts.push(cut.clone());
            let end = if cut.held <= room { &mut tight } else { &mut loose };
            *end = cut;
        }
        (cuts, bound)
    }
}
