//! Lower bounds that hold for every order, because they use only what the graph forces.

use index_vec::{IndexVec, index_vec};

use super::{Relaxation, Side};
use crate::graph::{FarSpec, OpId};
use crate::schedule::problem::Problem;
use crate::work::meter::Meter;

/// No schedule within `budget` adds less cost than this.
pub fn cost_bound(problem: &Problem, pivot: OpId, budget: i64, meter: &mut Meter) -> i128 {
    relax(problem, pivot, meter).close_in(budget, meter).1
}

/// Every schedule holds this much at the first run of `pivot`.
pub fn peak_bound(problem: &Problem, pivot: OpId, meter: &mut Meter) -> i64 {
    let mut relaxation = relax(problem, pivot, meter);
    relaxation.footprint + relaxation.solve(1, 0, meter).1 as i64
}

/// If a MiB held through `pivot` costs `price`: the least that repeats and bytes can come to, and
/// what the cheapest choice holds there.
pub fn priced(problem: &Problem, pivot: OpId, price: u64, meter: &mut Meter) -> (i128, i64) {
    let mut relaxation = relax(problem, pivot, meter);
    let (cut, flow) = relaxation.solve(price.into(), FarSpec::MIB.into(), meter);
    let own = i128::from(price) * i128::from(relaxation.footprint);
    ((flow + own) / i128::from(FarSpec::MIB), relaxation.footprint + cut.held as i64)
}

fn relax<'p>(problem: &'p Problem, pivot: OpId, meter: &mut Meter) -> Relaxation<'p> {
    meter.spend(10 * problem.size);
    Relaxation::new(problem, pivot, &forced_sides(problem, pivot))
}

fn forced_sides(problem: &Problem, pivot: OpId) -> IndexVec<OpId, Side> {
    let tasks = &problem.tasks;
    let predecessors = |op: OpId| {
        let writers = tasks[op].reads.iter().map(|read| problem.values[read.tensor].writer);
        writers.chain(tasks[op].leaders.iter().chain(&tasks[op].deadline_of).copied())
    };
    let mut sides = index_vec![Side::Either; tasks.len()];
    let order = problem.graph.plain_order();
    let (earlier, rest) = order.split_at(order.iter().take_while(|&&op| op != pivot).count());
    for &op in rest.iter().skip(1) {
        let waits = predecessors(op).any(|other| other == pivot || sides[other] == Side::After);
        if waits || tasks[op].phase > tasks[pivot].phase {
            sides[op] = Side::After;
        }
    }
    for &op in std::iter::once(&pivot).chain(earlier.iter().rev()) {
        if tasks[op].phase < tasks[pivot].phase {
            sides[op] = Side::Before;
        }
        if op == pivot || sides[op] == Side::Before {
            predecessors(op).for_each(|other| sides[other] = Side::Before);
        }
    }
    sides[problem.fence(0)] = Side::Before;
    sides[problem.fence(problem.phases())] = Side::After;
    sides
}
