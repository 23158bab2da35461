//! The trade-off curve: what each budget adds in cost. `docs/report.md` has the method.

use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use super::Bounded;
use crate::check::{Proof, replay, replay_with};
use crate::collectives::{Attempt, Job, JobError};
use crate::deploy::{DeployError, deploy};
use crate::graph::{Graph, OpId};
use crate::schedule::{Goal, Options, PlanError, plan};
use crate::size;
use crate::work::limits::Limits;

/// The gaps between budgets. They widen evenly, since the cost is steepest at the least peak.
const GAPS: u64 = 10;

/// The least peak, and a plan at each budget.
const SEARCHES: usize = GAPS as usize + 2;

/// A budget that fits, and the checked plan found for it. Each figure is the largest rank's.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Point {
    /// The budget of every rank.
    pub budget_bytes: u64,
    /// How much of it the plan takes.
    pub used_bytes: u64,
    /// What repeats and transfers add to the cost of the graph: 0.1 is 10%.
    pub added_cost: f64,
    /// The same for floating-point operations.
    pub added_flops: f64,
}

/// Why there is no curve.
#[derive(Debug, thiserror::Error)]
pub enum SweepError {
    /// The ranks have no safe order.
    #[error(transparent)]
    Job(#[from] JobError),
    /// A search failed, or was cancelled.
    #[error(transparent)]
    Plan(#[from] PlanError),
    /// Placing a schedule failed.
    #[error(transparent)]
    Deploy(#[from] DeployError),
}

/// Plans the `ranks` of a job at those `budgets` that lie between the least that works and the
/// plain peak. The goal in `options` is not used.
///
/// Budgets rise and costs never do. Planning afresh at any point's budget, with these options, fits.
/// There is no point if nothing fits, as when a pool overflows.
pub fn sweep(
    ranks: &[(&Graph, Bounded)],
    budgets: RangeInclusive<u64>,
    options: &Options,
) -> Result<Vec<Point>, SweepError> {
    let graphs: Vec<_> = ranks.iter().map(|&(graph, _)| graph).collect();
    let job = match Job::new(&graphs) {
        Err(JobError::MissingRank(_)) if ranks.len() == 1 => None,
        job => Some(job?),
    };
    let mut sweeper = Sweeper { ranks, job, options, searches: 0 };
    let points = sweeper.climb(budgets)?;
    options.limits.report(1.0);
    Ok(points)
}

/// One rank's plan at one budget or, if that is missed, the least found.
#[derive(Clone)]
struct Fit {
    schedule: Vec<OpId>,
    used_bytes: u64,
    proof: Proof,
}

/// The plans of all ranks at one budget.
struct Trial {
    point: Point,
    schedules: Vec<Vec<OpId>>,
    /// Whether its collectives are in the order that every search tries first.
    has_first_order: bool,
}

struct Sweeper<'a> {
    ranks: &'a [(&'a Graph, Bounded)],
    job: Option<Job<'a>>,
    options: &'a Options<'a>,
    searches: usize,
}

impl Sweeper<'_> {
    fn climb(&mut self, allowed: RangeInclusive<u64>) -> Result<Vec<Point>, SweepError> {
        // Nothing fits in no bytes, and the refusal has the plan that every search falls back on.
        let Some(least) = self.try_budget(0, None)? else { return Ok(Vec::new()) };
        let Some(roomy) = self.try_budget(u64::MAX, None)? else { return Ok(Vec::new()) };
        let [least_bytes, roomy_bytes] = [&least, &roomy]
            .map(|trial| trial.point.used_bytes.max(*allowed.start()).min(*allowed.end()));

        let mut below: Option<Trial> = None;
        let mut points = Vec::new();
        for budget in spread(least_bytes, roomy_bytes) {
            // A fresh search is sure to find only the first order again, so others get no help.
            let seed = below.as_ref().filter(|_| least.has_first_order);
            let Some(trial) = self.try_budget(budget, seed)? else { continue };
            // A budget that buys nothing is left out, so that no cost is shown that it would not get.
            let is_cheaper = |below: &Trial| trial.point.added_cost < below.point.added_cost;
            if trial.point.used_bytes <= budget && below.as_ref().is_none_or(is_cheaper) {
                points.push(trial.point);
                if below.insert(trial).point.added_cost == 0.0 {
                    break;
                }
            }
        }

        let mut budget_bytes = roomy.point.used_bytes;
        for (graph, _) in self.ranks {
            let plain = replay(graph, graph.plain_order()).map_err(PlanError::from)?;
            budget_bytes = budget_bytes.max(plain.peak_bytes).max(*allowed.start());
        }
        let plain = Point { budget_bytes, ..roomy.point };
        let follows =
            |last: &Point| last.budget_bytes < budget_bytes && last.added_cost >= plain.added_cost;
        if allowed.contains(&budget_bytes) && points.last().is_none_or(follows) {
            points.push(plain);
        }
        Ok(points)
    }

    /// Nothing, if a pool overflows.
    fn try_budget(
        &mut self,
        budget_bytes: u64,
        seed: Option<&Trial>,
    ) -> Result<Option<Trial>, SweepError> {
        let (ranks, done) = (self.ranks, self.searches as f64);
        self.searches += 1;
        let attempt = |rank: usize, graph: &Graph, options: &Options| {
            let report = |share: f64| {
                let share = (done + (rank as f64 + share) / ranks.len() as f64) / SEARCHES as f64;
                options.limits.report(share.min(0.99));
            };
            let options = options.with_limits(Limits { progress: Some(&report), ..options.limits });
            match ranks[rank].1 {
                Bounded::Peak => fit_peak(graph, seed.map(|it| &it.schedules[rank][..]), &options),
                // Whether a schedule packs is too much a matter of luck for another to stand in.
                Bounded::Arena => fit_arena(graph, &options),
            }
            .map(|fit| with_excess(fit, budget_bytes))
        };
        let options = Options { goal: Goal::Budget(budget_bytes), ..*self.options };
        let (attempts, has_first_order) = match &self.job {
            Some(job) => {
                let fitted = job.fit(&options, attempt)?;
                (fitted.ranks, fitted.order == *job.order())
            }
            None => (vec![attempt(0, ranks[0].0, &options)?], true),
        };
        let fits: Option<Vec<_>> = attempts.into_iter().map(|attempt| attempt.value).collect();
        Ok(fits.map(|fits| {
            let largest = |figure: fn(&Fit) -> f64| fits.iter().map(figure).fold(0.0, f64::max);
            let point = Point {
                budget_bytes,
                used_bytes: fits.iter().map(|fit| fit.used_bytes).max().unwrap_or(0),
                added_cost: largest(|fit| fit.proof.added_cost),
                added_flops: largest(|fit| fit.proof.added_flops),
            };
            let schedules = fits.into_iter().map(|fit| fit.schedule).collect();
            Trial { point, schedules, has_first_order }
        }))
    }
}

/// A plan, or else the bytes by which a pool overflows.
type Fitting = Result<Fit, u64>;

fn fit_peak(
    graph: &Graph,
    seed: Option<&[OpId]>,
    options: &Options,
) -> Result<Fitting, SweepError> {
    let outcome = match plan(graph, &Options { known: seed, ..*options }) {
        Err(PlanError::CannotFit(short) | PlanError::NoFitFound(short)) => short.least,
        outcome => outcome?,
    };
    let proof =
        replay_with(graph, &outcome.schedule, &outcome.transfers).map_err(PlanError::from)?;
    Ok(Ok(Fit { schedule: outcome.schedule, used_bytes: proof.peak_bytes, proof }))
}

fn fit_arena(graph: &Graph, options: &Options) -> Result<Fitting, SweepError> {
    let placed = match deploy(graph, options) {
        Err(DeployError::OverBudget(over)) => over.least,
        Err(DeployError::PoolOverflows(pool)) => {
            return Ok(Err(pool.least_bytes.saturating_sub(pool.capacity).max(1)));
        }
        deployment => deployment?.placed,
    };
    Ok(Ok(Fit { schedule: placed.schedule, used_bytes: placed.arena_bytes, proof: placed.proof }))
}

fn with_excess(fitting: Fitting, budget_bytes: u64) -> Attempt<Option<Fit>> {
    match fitting {
        Ok(fit) => {
            Attempt { excess_bytes: fit.used_bytes.saturating_sub(budget_bytes), value: Some(fit) }
        }
        Err(excess_bytes) => Attempt { excess_bytes, value: None },
    }
}

/// Rising budgets from `least` to `most`. Those in between are round, for people to type.
fn spread(least: u64, most: u64) -> Vec<u64> {
    let span = u128::from(most.saturating_sub(least));
    let at = |gap: u64| least + (span * u128::from(gap * gap) / u128::from(GAPS * GAPS)) as u64;
    let round = |bytes| size::parse(&size::show_at_least(bytes)).unwrap_or(bytes);
    let between = (1..GAPS).map(|gap| round(at(gap))).filter(|&bytes| bytes < most);
    let mut budgets: Vec<_> = [least].into_iter().chain(between).chain([most.max(least)]).collect();
    budgets.dedup();
    budgets
}
