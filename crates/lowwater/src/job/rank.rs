//! Schedules and places one rank.

use super::{Fit, Kept, Miss, Quality, RankError};
use crate::arena::{self, Aim};
use crate::check::{Proof, check};
use crate::deploy::{DeployError, Placed, deploy, place};
use crate::graph::{Graph, OpId};
use crate::plan::RankPlan;
use crate::schedule::{self, Options, PlanError, Strategy};
use crate::work::limits::Limits;

/// The search for a training step's schedule has used most of the time that a user will wait.
const HURRIED_EFFORT: f64 = 0.01;

/// A hurried arena that is further above the peak than this is worth more work.
const TOLERATED_WASTE: f64 = 0.03;
/// The share of the effort that tries for no more than that.
const SHORT_EFFORT: f64 = 0.25;

/// What a budget bounds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bounded {
    /// The peak, as in [`plan`](crate::plan()). For a framework that allocates for itself.
    Peak,
    /// The arena, as in [`deploy`].
    Arena,
}

/// One rank of a job.
#[derive(Clone, Copy, Debug)]
pub struct Rank<'a> {
    /// Its graph.
    pub graph: &'a Graph,
    /// What its budget bounds.
    pub bounded: Bounded,
    /// The same operators, each writing its own tensors, if views in `graph` hide the bytes that
    /// cross between back ends. Segments are then chosen on this.
    pub without_views: Option<&'a Graph>,
}

impl<'a> Rank<'a> {
    /// The budget bounds the arena if `graph` has pools or tensors that lie inside others.
    pub fn new(graph: &'a Graph) -> Self {
        let has_layout = graph.shares_in_part() || !graph.spec().pools.is_empty();
        let bounded = if has_layout { Bounded::Arena } else { Bounded::Peak };
        Self { graph, bounded, without_views: None }
    }
}

/// What planning gave under one order of collectives.
#[derive(Clone)]
pub(super) struct Tried {
    /// Later ranks with the same graph get a copy.
    pub made_for: usize,
    pub verdict: Result<Fit, Miss>,
    pub plan: Option<RankPlan>,
}

type Judged = Result<(Result<Fit, Miss>, Option<RankPlan>), RankError>;

pub(super) fn plan(
    made_for: usize,
    graph: &Graph,
    bounded: Bounded,
    options: &Options,
) -> Result<Tried, RankError> {
    let (verdict, plan) = match bounded {
        Bounded::Peak => for_peak(graph, options),
        Bounded::Arena => for_arena(graph, options),
    }?;
    Ok(Tried { made_for, verdict, plan })
}

fn for_peak(graph: &Graph, options: &Options) -> Judged {
    let outcome = match schedule::plan(graph, options) {
        Ok(outcome) => outcome,
        Err(ref error @ (PlanError::CannotFit(ref short) | PlanError::NoFitFound(ref short))) => {
            let miss = Miss::of_peak(graph, short, error.to_string());
            return Ok((Err(miss), Some(short.least.plan.clone())));
        }
        Err(error) => return Err(error.into()),
    };
    let (plan, proof) = if outcome.transfers.is_empty() {
        let placed = place_quickly(graph, &outcome.schedule, &options.limits)?;
        let budget_bytes = outcome.plan.budget_bytes;
        let budget_is_for_peak = budget_bytes.is_some();
        (RankPlan { budget_bytes, budget_is_for_peak, ..placed.plan }, placed.proof)
    } else {
        let proof = check(graph, &outcome.plan)?;
        (outcome.plan, proof)
    };
    let quality = Quality::Peak {
        added_cost_bound: outcome.added_cost_bound,
        stop: outcome.stop,
        checkpoints: outcome.checkpoints.map(|chosen| Kept::new(graph, &chosen)),
    };
    fitting(graph, plan, proof, outcome.plain_peak_bytes, quality)
}

fn place_quickly(graph: &Graph, schedule: &[OpId], limits: &Limits) -> Result<Placed, DeployError> {
    let pack = |aim, effort| {
        let limits = Limits { effort, deadline: None, progress: None, ..*limits };
        place(graph, schedule, &arena::Options { aim, limits })
    };
    let mut best = pack(Aim::Lowest, HURRIED_EFFORT)?;
    let tolerated = (best.plan.peak_bytes as f64 * (1.0 + TOLERATED_WASTE)) as u64;
    // The last few percent take most of a search's time, so one that can stop short goes first.
    for (aim, share) in [(Aim::Within(tolerated), SHORT_EFFORT), (Aim::Lowest, 1.0)] {
        if best.arena_bytes > tolerated && limits.deadline.is_none() {
            best =
                std::cmp::min_by_key(best, pack(aim, limits.effort * share)?, |it| it.arena_bytes);
        }
    }
    Ok(best)
}

fn for_arena(graph: &Graph, options: &Options) -> Judged {
    if options.strategy != Strategy::Search {
        return Err(RankError::CheckpointsForArena);
    }
    match deploy(graph, options).map_err(|error| (error.to_string(), error)) {
        Ok(deployment) => {
            let (order_bound_bytes, optimal) =
                (deployment.order_bound_bytes, deployment.is_optimal());
            let quality = Quality::Arena { order_bound_bytes, optimal };
            let Placed { plan, proof, .. } = deployment.placed;
            fitting(graph, plan, proof, deployment.plain_peak_bytes, quality)
        }
        Err((message, DeployError::OverBudget(over))) => {
            Ok((Err(Miss::of_arena(&over, message)), Some(over.least.plan)))
        }
        Err((message, DeployError::PoolOverflows(overflow))) => {
            Ok((Err(Miss::of_pool(overflow, message)), None))
        }
        Err((_, error)) => Err(error.into()),
    }
}

fn fitting(
    graph: &Graph,
    plan: RankPlan,
    proof: Proof,
    plain_peak_bytes: u64,
    quality: Quality,
) -> Judged {
    let fit = Fit {
        plain_peak_bytes,
        peak_bytes: plan.peak_bytes,
        budget_bytes: plan.budget_bytes,
        floor_bytes: graph.floor().0,
        arena_bytes: plan.arena_bytes,
        pool_bytes: proof.pool_bytes.unwrap_or_default(),
        repeats: proof.repeats,
        added_cost: proof.added_cost,
        added_flops: proof.added_flops,
        traffic: proof.traffic,
        quality,
    };
    Ok((Ok(fit), Some(plan)))
}
