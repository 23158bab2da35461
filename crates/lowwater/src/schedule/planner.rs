//! Turns a graph and a goal into a checked plan.

use super::offload::Offloading;
use super::search::{Found, Search};
use super::{Goal, Options, Outcome, PlanError, Shortfall, Stop, Strategy, checkpoints, order};
use crate::check::{check, replay};
use crate::graph::{Graph, OpId};
use crate::plan::RankPlan;
use crate::work::meter::Watch;

/// Schedules `graph`, recomputing what the goal needs, and has the checker prove the result.
///
/// The same graph and options give the same plan on any machine, with any number of threads.
///
/// ```
/// use lowwater::{Goal, Options, PlanError, plan};
///
/// let text = std::fs::read_to_string("tests/fixtures/branches.json")?;
/// let graph = lowwater::format::graph_from_json(&text)?;
/// let Err(PlanError::CannotFit(shortfall)) = plan(&graph, &Options::new(Goal::Budget(50))) else {
///     panic!("one operator alone needs more");
/// };
/// let outcome = plan(&graph, &Options::new(Goal::Budget(shortfall.least_bytes)))?;
/// assert_eq!((outcome.plain_peak_bytes, outcome.plan.peak_bytes), (210, 120));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn plan(graph: &Graph, options: &Options) -> Result<Outcome, PlanError> {
    let plain_peak_bytes = replay(graph, graph.plain_order())?.peak_bytes;
    let plain_peak_bytes = options.baseline_bytes.unwrap_or(plain_peak_bytes);
    let budget = budget_of(options, plain_peak_bytes)?;
    let watch = Watch::new(&options.limits);
    let search = Search::new(graph, &watch, &options.limits);
    let planner = Planner { graph, options, plain_peak_bytes, budget, search };

    let outcome = match options.strategy {
        Strategy::Search => planner.by_search(),
        Strategy::Checkpoints => planner.by_checkpoints(),
    }?;
    let shortfall = budget.filter(|&bytes| outcome.plan.peak_bytes > bytes).zip(outcome.peak_op);
    let result = match shortfall {
        Some((budget_bytes, peak_op)) => Err(planner.refuse(budget_bytes, peak_op, outcome)),
        None => Ok(outcome),
    };
    if options.limits.is_cancelled() {
        return Err(PlanError::Cancelled);
    }
    options.limits.report(1.0);
    result
}

/// Checks the options' numbers, and returns the bytes that their goal allows.
pub(crate) fn budget_of(options: &Options, plain_peak: u64) -> Result<Option<u64>, PlanError> {
    require_amount("effort", options.limits.effort)?;
    Ok(match options.goal {
        Goal::Budget(bytes) => Some(bytes),
        Goal::Percent(percent) => {
            require_amount("percentage", percent)?;
            Some(share_of(plain_peak, percent))
        }
        Goal::LeastPeak | Goal::WithinForward => None,
    })
}

fn require_amount(name: &'static str, value: f64) -> Result<(), PlanError> {
    if value.is_finite() && value >= 0.0 {
        Ok(())
    } else {
        Err(PlanError::BadOption { name, value })
    }
}

/// In integers, so that 100% is all of `bytes` however large that is.
fn share_of(bytes: u64, percent: f64) -> u64 {
    let billionths = (percent * 1e7).round() as u64;
    u64::try_from(u128::from(bytes) * u128::from(billionths) / 1_000_000_000).unwrap_or(u64::MAX)
}

struct Planner<'a> {
    graph: &'a Graph,
    options: &'a Options<'a>,
    plain_peak_bytes: u64,
    budget: Option<u64>,
    search: Search<'a>,
}

impl Planner<'_> {
    fn by_search(&self) -> Result<Outcome, PlanError> {
        let known = self.valid_known();
        if let Some(schedule) = known.filter(|_| self.options.reuse) {
            let found = self.appraise(schedule, Stop::Reused);
            if self.meets_limits(&found) {
                return self.prove(found);
            }
        }
        // With nothing to recompute, the ordering search is the stronger one.
        let is_order_only = known.is_none() && self.graph.ops().iter().all(|op| !op.repeatable);
        let order = is_order_only.then(|| order::search(self.graph, self.options).schedule);
        let known = known.or(order.as_deref());
        let found = match (self.offloading(), self.budget, self.options.goal) {
            (None, Some(bytes), _) => self.search.fit(bytes, known),
            (None, None, Goal::LeastPeak) => self.search.least_peak(known),
            (None, None, _) => self.search.within_forward(known),
            (Some(search), Some(bytes), _) => search.fit(bytes, known),
            (Some(search), None, Goal::LeastPeak) => search.least_peak(known),
            (Some(search), None, _) => search.within_forward(known),
        };
        self.prove(found)
    }

    fn offloading(&self) -> Option<Offloading<'_>> {
        self.graph.spec().far.map(|far| Offloading { graph: self.graph, far, plain: &self.search })
    }

    /// A given schedule offloads only what a budget needs.
    fn appraise(&self, schedule: &[OpId], stop: Stop) -> Found {
        match self.offloading() {
            Some(search) => search.appraise(schedule, self.budget.unwrap_or(u64::MAX), stop),
            None => self.search.appraise(schedule, self.budget, stop),
        }
    }

    fn by_checkpoints(&self) -> Result<Outcome, PlanError> {
        let chosen = checkpoints::solve(self.graph);
        replay(self.graph, &chosen.schedule)?;
        let outcome = self.prove(self.appraise(&chosen.schedule, Stop::Solved))?;
        Ok(Outcome { checkpoints: Some(chosen), ..outcome })
    }

    fn valid_known(&self) -> Option<&[OpId]> {
        let known = self.options.known?;
        let is_in_range = known.iter().all(|op| op.index() < self.graph.ops().len());
        (is_in_range && replay(self.graph, known).is_ok()).then_some(known)
    }

    fn meets_limits(&self, found: &Found) -> bool {
        match self.options.goal {
            Goal::WithinForward => self.search.is_within_forward(&found.schedule),
            _ => self.budget.is_none_or(|bytes| found.peak_bytes <= bytes),
        }
    }

    /// The checker holds the search to the peak that it claims.
    fn prove(&self, found: Found) -> Result<Outcome, PlanError> {
        // The peak is the largest step, so with no steps even the inputs count for nothing.
        let peak_bytes = if found.schedule.is_empty() { 0 } else { found.peak_bytes };
        let plan = RankPlan::new(self.graph, &found.schedule, peak_bytes);
        let mut plan = plan.with_transfers(self.graph, &found.transfers);
        plan.budget_bytes = self.budget.filter(|&bytes| peak_bytes <= bytes);
        let proof = check(self.graph, &plan)?;
        let total_cost: f64 = self.graph.ops().iter().map(|op| op.cost as f64).sum();
        Ok(Outcome {
            plan,
            peak_op: proof.peak_step.map(|step| found.schedule[step]),
            schedule: found.schedule,
            transfers: found.transfers,
            traffic: proof.traffic,
            plain_peak_bytes: self.plain_peak_bytes,
            floor_bytes: self.graph.floor().0,
            added_cost: proof.added_cost,
            added_flops: proof.added_flops,
            added_cost_bound: found.cost_bound as f64 / total_cost.max(1.0),
            stop: found.stop,
            checkpoints: None,
        })
    }

    fn refuse(&self, budget_bytes: u64, peak_op: OpId, least: Outcome) -> PlanError {
        let (bound_bytes, witness) =
            self.offloading().map_or_else(|| self.search.peak_bound(), |it| it.peak_bound());
        let witness = witness.filter(|_| bound_bytes > budget_bytes);
        let op = witness.unwrap_or(peak_op);
        let shortfall = Box::new(Shortfall {
            budget_bytes,
            least_bytes: least.plan.peak_bytes,
            bound_bytes,
            op,
            op_name: self.graph.op_spec(op).name.clone(),
            least,
        });
        match witness {
            Some(_) => PlanError::CannotFit(shortfall),
            None => PlanError::NoFitFound(shortfall),
        }
    }
}
