//! Plans a graph into an arena: orders it, recomputes if a budget needs that, and gives offsets.
//! `docs/arena.md` has the method.

mod error;
mod groups;
mod layout;
mod place;
#[cfg(test)]
mod tests;

use crate::check::{check, replay};
use crate::graph::{Graph, OpId};
use crate::schedule::order::{self, Order};
use crate::schedule::{self, Goal, Options, PlanError};
pub use error::{DeployError, OverBudget, Overflow};
pub use place::{Placed, place};

/// The packer's effort at an effort of 1. A deployment packs several times.
const PACKING_EFFORT: f64 = 0.1;

/// How often to ask for a lower peak when packing wastes what the budget left.
const MAX_RETRIES: usize = 3;

/// An arena that the checker has proved, and its figures.
#[derive(Clone, Debug)]
pub struct Deployment {
    /// The plan.
    pub placed: Placed,
    /// The peak of the graph's plain order.
    pub plain_peak_bytes: u64,
    /// No schedule without repeats has a lower peak, and so none has a smaller arena.
    pub order_bound_bytes: u64,
}

impl Deployment {
    /// Whether it is proved that, short of recomputing, no arena is smaller.
    pub fn is_optimal(&self) -> bool {
        self.placed.proof.repeats == 0 && self.placed.arena_bytes == self.order_bound_bytes
    }
}

/// Plans `graph` for the smallest arena. The goal bounds the arena, and not only the peak.
///
/// Under the default goal nothing is recomputed. Under a budget, nothing is unless it must be.
///
/// ```
/// let text = std::fs::read_to_string("tests/fixtures/branches.json")?;
/// let graph = lowwater::format::graph_from_json(&text)?;
/// let deployment = lowwater::deploy::deploy(&graph, &lowwater::Options::default())?;
/// assert_eq!(deployment.placed.arena_bytes, 120);
/// assert!(deployment.is_optimal());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn deploy(graph: &Graph, options: &Options) -> Result<Deployment, DeployError> {
    if graph.spec().far.is_some() {
        return Err(DeployError::FarPlace);
    }
    let plain_peak_bytes = replay(graph, graph.plain_order())?.peak_bytes;
    let baseline_bytes = options.baseline_bytes.unwrap_or(plain_peak_bytes);
    let budget = schedule::budget_of(options, baseline_bytes)?;
    let deployer = Deployer { graph, options };
    let order = order::search(graph, options);
    let mut placed = deployer.reorder(&order, plain_peak_bytes);
    let fits = |placed: &Placed| budget.is_none_or(|bytes| placed.arena_bytes <= bytes);
    let is_settled = placed.as_ref().is_ok_and(fits) && options.goal != Goal::LeastPeak;
    let mut bound_bytes = order.bound_bytes;
    if !is_settled && graph.ops().iter().any(|op| op.repeatable) {
        (placed, bound_bytes) = deployer.recompute(&order, budget, placed)?;
    }
    let mut placed = placed?;
    if let Some(budget_bytes) = budget.filter(|_| !fits(&placed)) {
        let over = OverBudget { budget_bytes, bound_bytes, least: placed };
        return Err(DeployError::OverBudget(over.into()));
    }
    placed.plan.budget_bytes = budget;
    check(graph, &placed.plan)?;
    Ok(Deployment {
        placed,
        plain_peak_bytes: baseline_bytes,
        order_bound_bytes: order.bound_bytes,
    })
}

type Attempt = Result<Placed, DeployError>;

struct Deployer<'a> {
    graph: &'a Graph,
    options: &'a Options<'a>,
}

impl Deployer<'_> {
    fn place(&self, schedule: &[OpId]) -> Attempt {
        place(self.graph, schedule, &self.options.limits.scaled(PACKING_EFFORT).into())
    }

    /// A lower peak may pack worse, so the plain order gets its turn whenever it could win.
    fn reorder(&self, order: &Order, plain_peak_bytes: u64) -> Attempt {
        let placed = self.place(&order.schedule);
        let is_ahead = placed.as_ref().is_ok_and(|placed| placed.arena_bytes <= plain_peak_bytes);
        if is_ahead || order.schedule == self.graph.plain_order() {
            return placed;
        }
        smaller(self.place(self.graph.plain_order()), placed)
    }

    /// The first arena within `budget`, or else the smallest, and a lower bound on all of them.
    fn recompute(
        &self,
        order: &Order,
        budget: Option<u64>,
        reordered: Attempt,
    ) -> Result<(Attempt, u64), DeployError> {
        let search = |goal| {
            let options = Options { goal, known: Some(&order.schedule), ..*self.options };
            schedule::plan(self.graph, &options)
        };
        let mut bound_bytes = self.graph.floor().0;
        let mut target = budget.filter(|&bytes| bytes >= bound_bytes);
        for _ in 0..MAX_RETRIES {
            let Some((budget, peak_bytes)) = budget.zip(target) else { break };
            let outcome = match search(Goal::Budget(peak_bytes)) {
                Ok(outcome) => outcome,
                Err(PlanError::CannotFit(shortfall) | PlanError::NoFitFound(shortfall)) => {
                    // That search saves nothing on parts, so with them its bound may be too high.
                    if !self.graph.shares_in_part() {
                        bound_bytes = bound_bytes.max(shortfall.bound_bytes);
                    }
                    break;
                }
                Err(error) => return Err(error.into()),
            };
            let Ok(placed) = self.place(&outcome.schedule) else { break };
            if placed.arena_bytes <= budget {
                return Ok((Ok(placed), bound_bytes));
            }
            target = outcome.plan.peak_bytes.checked_sub(placed.arena_bytes - budget);
        }
        // Neither depends on the budget, so asking again for the size of the smaller succeeds.
        let least = self.place(&search(Goal::LeastPeak)?.schedule);
        Ok((smaller(reordered, least), bound_bytes))
    }
}

/// The first wins a tie.
fn smaller(first: Attempt, second: Attempt) -> Attempt {
    match (first, second) {
        (Ok(first), Ok(second)) if second.arena_bytes < first.arena_bytes => Ok(second),
        (Ok(only), Ok(_) | Err(DeployError::PoolOverflows(_)))
        | (Err(DeployError::PoolOverflows(_)), Ok(only)) => Ok(only),
        (_, Err(error)) | (Err(error), _) => Err(error),
    }
}
