//! The packer's entry point: checks the problem, shares out the work, and validates the answer.

use super::budget::Budget;
use super::pools::{Contents, Task};
use super::{Aim, Misfit, Options, PackError, Pool, Problem, Solution, Stop, Usage};
use super::{validate, witness};
use crate::work::meter::Watch;

/// The work allowed at effort 1, for each buffer and in all.
const WORK_PER_BUFFER: f64 = 1e7;
const MOST_WORK: f64 = 2.5e9;
/// After a misfit, the least capacity and the witness each get this fraction of the work again.
const AFTERMATH: u64 = 8;

/// Packs `problem`, and validates the result.
pub fn solve(problem: &Problem, options: &Options) -> Result<Solution, PackError> {
    problem.check()?;
    if options.limits.effort.is_nan() || options.limits.effort < 0.0 {
        return Err(PackError::BadEffort(options.limits.effort));
    }
    check_pins(problem)?;
    let watch = Watch::new(&options.limits);
    let usual_work = MOST_WORK.min(WORK_PER_BUFFER * problem.buffers.len() as f64);
    let work = (options.limits.effort * usual_work) as u64;
    watch.expect(work);
    let threads = options.limits.thread_count();
    let budget = |left| Budget { watch: &watch, threads, left };
    // Capped so that a misfit is reported promptly even when the effort has no limit.
    let aftermath = work.min(usual_work as u64) / AFTERMATH;

    let chosen: Vec<_> = (0..problem.buffers.len()).collect();
    let task = Task { buffers: &problem.buffers, chosen: &chosen, pools: &problem.pools };
    let overload = witness::overload(&task);
    let mut fitting = budget(if overload.is_some() { 0 } else { work });
    let attempt = task.fit(&mut fitting);
    let mut contents = attempt.contents;
    let fits = task.overflowing(&contents).is_none();
    let wants_lowest = |pool: &Pool| options.aim != Aim::Fit || pool.capacity.is_none();
    let enough = if let Aim::Within(height) = options.aim { Some(height) } else { None };
    let to_lower: Vec<_> = (0..contents.len())
        .filter(|&i| {
            let (pool, packing) = (&problem.pools[i], &contents[i].packing);
            if fits {
                wants_lowest(pool) && packing.height > packing.bound
            } else {
                !pool.holds(packing.height)
            }
        })
        .collect();
    for &pool in &to_lower {
        let mut share = budget(if fits { fitting.left } else { aftermath } / to_lower.len() as u64);
        let own = &mut contents[pool];
        let lowest = task.pack(own.members.clone(), enough.filter(|_| fits), &mut share).packing;
        let bound = own.packing.bound.max(lowest.bound);
        // After a misfit only this result is reported: it does not depend on the capacity, so
        // asking for its height finds it again.
        if !fits || lowest.height <= own.packing.height {
            own.packing = lowest;
        }
        own.packing.bound = bound;
    }

    let mut solution = assemble(problem, &contents);
    let is_done = |(pool, usage): (&Pool, &Usage)| {
        usage.height <= usage.bound.max(enough.unwrap_or(0))
            || (!wants_lowest(pool) && pool.holds(usage.height))
    };
    solution.stop = if solution.is_optimal() {
        Stop::Optimal
    } else if problem.pools.iter().zip(&solution.usage).all(is_done) {
        Stop::Fits
    } else if watch.timed_out() {
        Stop::TimeLimit
    } else {
        Stop::WorkLimit
    };
    let result = match task.overflowing(&contents) {
        None => validate(problem, &solution.offsets, &solution.pools)
            .map(|()| solution)
            .map_err(PackError::from),
        Some(pool) => {
            validate(&without_capacities(problem.clone()), &solution.offsets, &solution.pools)?;
            let has_no_choice = task.tied_to(pool).len() == contents[pool].members.len();
            let is_impossible = attempt.is_impossible
                || (has_no_choice && !problem.pools[pool].holds(solution.usage[pool].bound));
            let shrunk = || is_impossible.then(|| witness::shrink(&task, &mut budget(aftermath)));
            Err(misfit(problem, pool, overload.or_else(shrunk), solution))
        }
    };
    if options.limits.is_cancelled() { Err(PackError::Cancelled) } else { result }
}

fn without_capacities(mut problem: Problem) -> Problem {
    problem.pools.iter_mut().for_each(|pool| pool.capacity = None);
    problem
}

fn check_pins(problem: &Problem) -> Result<(), PackError> {
    let buffers: Vec<_> = problem.buffers.iter().filter(|b| b.offset.is_some()).cloned().collect();
    let offsets: Vec<_> = buffers.iter().filter_map(|buffer| buffer.offset).collect();
    let pools: Vec<_> = buffers.iter().map(|buffer| buffer.pool.unwrap_or(0)).collect();
    let pinned = without_capacities(Problem { buffers, pools: problem.pools.clone() });
    validate(&pinned, &offsets, &pools).map_err(PackError::PinsCollide)
}

fn assemble(problem: &Problem, contents: &[Contents]) -> Solution {
    let count = problem.buffers.len();
    let (mut offsets, mut pools, mut usage) = (vec![0; count], vec![0; count], Vec::new());
    for (pool, Contents { members, packing }) in contents.iter().enumerate() {
        for (&index, &offset) in members.iter().zip(&packing.offsets) {
            (offsets[index], pools[index]) = (offset, pool);
        }
        let (load, _) = witness::peak(&problem.buffers, members);
        usage.push(Usage { height: packing.height, load, bound: packing.bound.max(load) });
    }
    Solution { offsets, pools, usage, stop: Stop::WorkLimit }
}

fn misfit(
    problem: &Problem,
    pool: usize,
    witness: Option<Vec<usize>>,
    least: Solution,
) -> PackError {
    let capacity = problem.pools[pool].capacity.unwrap_or(u64::MAX);
    let mut misfit =
        Box::new(Misfit { pool, capacity, witness: witness.unwrap_or_default(), least });
    misfit.witness.sort_unstable();
    if misfit.witness.is_empty() {
        PackError::NoFitFound(misfit)
    } else {
        PackError::CannotFit(misfit)
    }
}
