//! Runs the passes for a whole job, as `lowwater plan` and `lowwater check` do.
//!
//! ```
#![doc = include_str!("../../examples/plan_job.rs")]
//! ```

mod checked;
mod divide;
mod error;
mod rank;
mod sweep;
mod verdict;

use std::borrow::Cow;

use crate::check::check_ranks;
use crate::collectives::{Attempt, Fitted, Job, JobError, MissingRank, Order};
use crate::graph::Graph;
use crate::plan::{Plan, RankPlan};
use crate::schedule::Options;
use crate::segment::BackendSpec;
use crate::work::limits::Limits;
pub use checked::{Checked, CheckedRank, check};
pub use divide::{BackendShare, Division, HostOp, NamedSegment};
pub use error::{Error, RankError};
pub use rank::{Bounded, Rank};
pub use sweep::{Point, SweepError, sweep};
pub use verdict::{Checkpoint, Fit, Kept, Miss, Quality};

/// A job that the passes have been through. The checker has proved every plan in it.
#[derive(Clone, Debug)]
pub struct Planned<'a> {
    /// One for each rank.
    pub ranks: Vec<PlannedRank<'a>>,
    /// The order of the collectives or, for a rank that was planned alone, those that it lacks.
    pub order: Result<Order, MissingRank>,
}

/// What became of one rank.
#[derive(Clone, Debug)]
pub struct PlannedRank<'a> {
    /// The graph that its plan runs: the one given, with any copies between back ends.
    pub graph: Cow<'a, Graph>,
    /// What its budget bounds.
    pub bounded: Bounded,
    /// How it divides among back ends, if there are any.
    pub division: Option<Division>,
    /// Its figures, or the budget that it missed.
    pub verdict: Result<Fit, Miss>,
    /// Its plan or, after a miss, the least one found. There is none if a pool overflows.
    pub plan: Option<RankPlan>,
    /// An earlier rank with the same graph, whose result it shares.
    pub twin: Option<usize>,
}

impl Planned<'_> {
    /// Whether every rank met its budget.
    pub fn fits(&self) -> bool {
        self.ranks.iter().all(|rank| rank.verdict.is_ok())
    }

    /// The job's plan, or the first miss.
    pub fn plan(&self) -> Result<Plan, Box<Miss>> {
        match self.ranks.iter().find_map(|rank| rank.verdict.as_ref().err()) {
            Some(miss) => Err(miss.clone().into()),
            None => Ok(Plan { ranks: self.ranks.iter().flat_map(|it| it.plan.clone()).collect() }),
        }
    }

    /// What each budget costs this job, with any copies between back ends. See [`sweep()`].
    pub fn sweep(&self, options: &Options) -> Result<Vec<Point>, SweepError> {
        let ranks: Vec<_> = self.ranks.iter().map(|rank| (&*rank.graph, rank.bounded)).collect();
        sweep(&ranks, 0..=u64::MAX, options)
    }
}

/// Divides each of `ranks` among `backends`, gives their collectives one order, schedules and
/// places each within the goal, and checks the result.
///
/// A missed budget is no error: the rank's verdict says what does work.
pub fn plan<'a>(
    ranks: &[Rank<'a>],
    backends: &[BackendSpec],
    options: &Options,
) -> Result<Planned<'a>, Error> {
    let divided = divide::all(ranks, backends, &options.limits)?;
    let graphs: Vec<&Graph> = divided.iter().map(|rank| &*rank.graph).collect();
    let (results, order) = order_and_fit(ranks, &graphs, options)?;
    let planned_ranks = divided.into_iter().zip(results).enumerate();
    let planned_ranks = planned_ranks.map(|(index, (divided, result))| PlannedRank {
        plan: result.plan.map(|plan| divided.add_to(plan)),
        graph: divided.graph,
        bounded: ranks[index].bounded,
        division: divided.division,
        verdict: result.verdict,
        twin: Some(result.made_for).filter(|&twin| twin != index),
    });
    let planned = Planned { ranks: planned_ranks.collect(), order };
    prove(ranks, &planned)?;
    Ok(planned)
}

/// Plans each rank under an order of collectives that they share.
fn order_and_fit(
    ranks: &[Rank],
    graphs: &[&Graph],
    options: &Options,
) -> Result<(Vec<rank::Tried>, Result<Order, MissingRank>), Error> {
    for (rank, graph) in graphs.iter().enumerate() {
        graph.check_plannable().map_err(Error::in_rank(rank))?;
    }
    let attempt = |index: usize, graph: &Graph, own: &Options| {
        let report = |share| options.limits.report((index as f64 + share) / ranks.len() as f64);
        let own = own.with_limits(Limits { progress: Some(&report), ..own.limits });
        let result = rank::plan(index, graph, ranks[index].bounded, &own);
        let value = result.map_err(Error::in_rank(index))?;
        let excess_bytes = value.verdict.as_ref().err().map_or(0, Miss::excess_bytes);
        Ok::<_, Error>(Attempt { value, excess_bytes })
    };
    let job = match Job::new(graphs) {
        Ok(job) => job,
        Err(JobError::Unsafe(faults)) => return Err(Error::Unsafe(faults)),
        Err(JobError::MissingRank(missing)) => {
            excuse_missing_ranks(graphs, missing.call.rank, &missing)?;
            return Ok((vec![attempt(0, graphs[0], options)?.value], Err(missing)));
        }
    };
    let Fitted { order, ranks: attempts, bound_bytes } = job.fit(options, attempt)?;
    let mut results: Vec<_> = attempts.into_iter().map(|attempt| attempt.value).collect();
    for (rank, result) in results.iter_mut().enumerate() {
        result.plan.iter_mut().for_each(|plan| order.export(rank, graphs[rank], plan));
        if let Some(miss) = result.verdict.as_mut().err().filter(|_| !order.edges[rank].is_empty())
        {
            miss.restate_for_all_orders(bound_bytes[rank]);
        }
    }
    Ok((results, Ok(order)))
}

/// Each rank's own plan was checked as it was made. This checks what has been added since.
fn prove(ranks: &[Rank], planned: &Planned) -> Result<(), Error> {
    let plans: Option<Vec<_>> = planned.ranks.iter().map(|rank| rank.plan.clone()).collect();
    let Some(plans) = plans else { return Ok(()) };
    let refused = |fault: &dyn ToString| Error::Refused(fault.to_string());
    let mut graphs = Vec::new();
    for (rank, plan) in ranks.iter().zip(&plans) {
        graphs.push(if plan.segments.is_empty() {
            Cow::Borrowed(rank.graph)
        } else {
            CheckedRank::new(rank.graph, plan).map_err(|fault| refused(&fault))?.graph
        });
    }
    if planned.order.is_err() {
        return Ok(());
    }
    let graphs: Vec<&Graph> = graphs.iter().map(|graph| &**graph).collect();
    check_ranks(&graphs, &plans).map_err(|fault| refused(&fault))
}

/// Refuses a job that lacks ranks, unless it is one graph with one collective: that has no order to
/// agree on.
fn excuse_missing_ranks(
    graphs: &[&Graph],
    rank: usize,
    missing: &impl ToString,
) -> Result<(), Error> {
    let ops = graphs.iter().flat_map(|graph| &graph.spec().ops);
    if graphs.len() > 1 || ops.filter(|op| op.collective.is_some()).count() > 1 {
        return Err(Error::Rank { rank, cause: RankError::OthersMissing(missing.to_string()) });
    }
    Ok(())
}
