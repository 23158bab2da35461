//! Gives a schedule its offsets.

use super::layout::{Layout, Sharing};
use super::{DeployError, Overflow};
use crate::arena::{self, Misfit, PackError, Solution};
use crate::check::{Proof, check, replay};
use crate::graph::{Graph, OpId};
use crate::plan::RankPlan;
use crate::work::limits::Limits;

/// A schedule and its offsets, which the checker has proved.
#[derive(Clone, Debug)]
pub struct Placed {
    /// With `arena_bytes` and `placements`.
    pub plan: RankPlan,
    /// The plan's schedule, as ids.
    pub schedule: Vec<OpId>,
    /// The bytes used, over all pools. The plan's peak is a lower bound on it.
    pub arena_bytes: u64,
    /// What the checker measured.
    pub proof: Proof,
}

/// One way to share storage, and the best packing of it so far.
struct Attempt {
    layout: Layout,
    solution: Solution,
    misfit: Option<Box<Misfit>>,
}

impl Attempt {
    fn new(layout: Layout, options: &arena::Options) -> Result<Self, DeployError> {
        match arena::solve(&layout.problem, options) {
            Ok(solution) => Ok(Self { layout, solution, misfit: None }),
            Err(PackError::CannotFit(misfit) | PackError::NoFitFound(misfit)) => {
                Ok(Self { layout, solution: misfit.least.clone(), misfit: Some(misfit) })
            }
            Err(error) => Err(error.into()),
        }
    }

    /// Lower is better: a fit, then the fewest bytes in the slowest pools.
    fn rank(&self) -> (bool, Vec<u64>) {
        (self.misfit.is_some(), self.solution.usage.iter().rev().map(|pool| pool.height).collect())
    }

    /// Whether more work on `other` could beat this.
    fn may_lose_to(&self, other: &Self) -> bool {
        let has_choices = self.misfit.is_some() || self.solution.usage.len() > 1;
        has_choices || other.solution.bound() < self.solution.height()
    }
}

/// Packs the copies and workspaces of a valid `schedule` into the graph's pools.
pub fn place(
    graph: &Graph,
    schedule: &[OpId],
    options: &arena::Options,
) -> Result<Placed, DeployError> {
    let peak_bytes = replay(graph, schedule)?.peak_bytes;
    let lifetimes = arena::lifetimes(graph, schedule, &[]);
    let limits = Limits { effort: 0.0, progress: None, ..options.limits };
    let hurried = arena::Options { limits, ..*options };
    let mut attempts: Vec<Attempt> = Vec::new();
    let mut queue = Vec::new();
    for sharing in [Sharing::All, Sharing::Needed, Sharing::WithoutParts] {
        let layout = Layout::new(graph, &lifetimes, sharing, peak_bytes)?;
        if queue.iter().all(|other: &Attempt| other.layout.problem != layout.problem) {
            queue.push(Attempt::new(layout, &hurried)?);
        }
    }
    queue.sort_by_key(Attempt::rank);
    let limits = Limits { effort: options.limits.effort / queue.len() as f64, ..options.limits };
    let thorough = arena::Options { limits, ..*options };
    for attempt in queue {
        let is_open = attempts.iter().chain([&attempt]).all(|best| best.may_lose_to(&attempt));
        attempts.push(if is_open { Attempt::new(attempt.layout, &thorough)? } else { attempt });
    }
    let best = attempts.into_iter().min_by_key(Attempt::rank).expect("there is always one layout");
    if let Some(misfit) = best.misfit {
        let pool = graph.pools()[misfit.pool].name.clone();
        let (capacity, least_bytes) = (misfit.capacity, misfit.least_bytes());
        return Err(DeployError::PoolOverflows(Overflow { pool, capacity, least_bytes }));
    }
    let arena_bytes = best.solution.height();
    let plan = RankPlan {
        arena_bytes: Some(arena_bytes),
        placements: Some(best.layout.placements(graph, &lifetimes, &best.solution)),
        ..RankPlan::new(graph, schedule, peak_bytes)
    };
    let proof = check(graph, &plan)?;
    Ok(Placed { plan, schedule: schedule.to_vec(), arena_bytes, proof })
}
