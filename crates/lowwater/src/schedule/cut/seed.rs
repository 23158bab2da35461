//! Turns the cuts around a budget into schedules.

use index_vec::{IndexVec, index_vec};

use super::{Cut, Relaxation, Side};
use crate::graph::OpId;
use crate::schedule::problem::Problem;
use crate::work::meter::Meter;

/// Schedules that hold a little more than `budget` at `pivot`, or a little less, nearest first.
/// `order` has fences and no repeats.
pub fn cut_seeds(
    problem: &Problem,
    order: &[OpId],
    pivot: OpId,
    budget: i64,
    meter: &mut Meter,
) -> Vec<Vec<OpId>> {
    let mut step_of: IndexVec<OpId, usize> = index_vec![0; problem.tasks.len()];
    order.iter().enumerate().for_each(|(step, &op)| step_of[op] = step);
    let side = |step: &usize| match step.cmp(&step_of[pivot]) {
        std::cmp::Ordering::Less => Side::Before,
        std::cmp::Ordering::Equal => Side::Either,
        std::cmp::Ordering::Greater => Side::After,
    };
    let mut relaxation = Relaxation::new(problem, pivot, &step_of.iter().map(side).collect());
    let (mut cuts, _) = relaxation.close_in(budget, meter);
    cuts.sort_by_key(|cut| cut.held);
    let fitting = cuts.partition_point(|cut| cut.held <= i128::from(budget - relaxation.footprint));
    let nearest = [Some(fitting), fitting.checked_sub(1), Some(fitting + 1), Some(fitting + 2)];
    let chosen = nearest.into_iter().filter_map(|index| cuts.get(index?));
    meter.spend(20 * problem.size);
    chosen.map(|cut| repeat_on_demand(problem, order, &step_of, step_of[pivot], cut)).collect()
}

/// Runs each of the cut's tasks again when something after the pivot first needs it.
fn repeat_on_demand(
    problem: &Problem,
    order: &[OpId],
    step_of: &IndexVec<OpId, usize>,
    pivot_step: usize,
    cut: &Cut,
) -> Vec<OpId> {
    let mut is_due: IndexVec<OpId, bool> = index_vec![false; problem.tasks.len()];
    cut.repeated.iter().for_each(|&op| is_due[op] = true);
    let mut seed = order[..=pivot_step].to_vec();
    for &op in &order[pivot_step + 1..] {
        let start = seed.len();
        let (mut reader, mut expanded) = (Some(op), start);
        while let Some(task) = reader.map(|op| &problem.tasks[op]) {
            let writers = task.reads.iter().map(|read| problem.values[read.tensor].writer);
            seed.extend(writers.filter(|&writer| std::mem::take(&mut is_due[writer])));
            reader = seed.get(expanded).copied();
            expanded += 1;
        }
        seed[start..].sort_unstable_by_key(|&repeat| step_of[repeat]);
        seed.push(op);
        problem.tasks[op].deadline_of.iter().for_each(|&too_late| is_due[too_late] = false);
    }
    seed
}
