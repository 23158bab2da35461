//! Checks a stored plan against the graphs of its job.

use std::borrow::Cow;

use super::{Error, RankError, excuse_missing_ranks};
use crate::check::{self, Proof, RanksError, check_ranks};
use crate::graph::Graph;
use crate::plan::{Plan, RankPlan};
use crate::segment::separate;

/// What the checker found.
#[derive(Debug)]
pub struct Checked<'a> {
    /// What each rank does alone, or its first fault.
    pub ranks: Vec<Result<CheckedRank<'a>, RankError>>,
    /// Why the ranks cannot run together. This is asked only if each is valid alone.
    pub fault: Option<RanksError>,
    /// The ranks that a lone graph lacks, which are not checked.
    pub missing: Option<RanksError>,
}

/// A rank whose plan is valid.
#[derive(Clone, Debug)]
pub struct CheckedRank<'a> {
    /// The graph that its plan runs: the one given, with any copies between back ends.
    pub graph: Cow<'a, Graph>,
    /// What the replay measured.
    pub proof: Proof,
}

impl Checked<'_> {
    /// Whether no fault was found.
    pub fn is_valid(&self) -> bool {
        self.fault.is_none() && self.ranks.iter().all(Result::is_ok)
    }
}

impl<'a> CheckedRank<'a> {
    pub(super) fn new(graph: &'a Graph, plan: &RankPlan) -> Result<Self, RankError> {
        let graph = match plan.segments.as_slice() {
            [] => Cow::Borrowed(graph),
            segments => Cow::Owned(separate(graph, segments)?),
        };
        Ok(Self { proof: check::check(&graph, plan)?, graph })
    }
}

/// Replays `plan` on `graphs`, one for each rank: each alone, and then side by side.
pub fn check<'a>(graphs: &[&'a Graph], plan: &Plan) -> Result<Checked<'a>, Error> {
    if graphs.len() != plan.ranks.len() {
        return Err(Error::RankCount { ranks: plan.ranks.len(), graphs: graphs.len() });
    }
    let ranks = graphs.iter().zip(&plan.ranks).map(|(graph, plan)| CheckedRank::new(graph, plan));
    let ranks: Vec<_> = ranks.collect();
    let run: Option<Vec<&Graph>> = ranks.iter().map(|it| Some(&*it.as_ref().ok()?.graph)).collect();
    let (mut fault, mut missing) = (run.and_then(|run| check_ranks(&run, &plan.ranks).err()), None);
    if let Some(lack @ RanksError::MissingRank { at, .. }) = &fault {
        excuse_missing_ranks(graphs, at.rank, lack)?;
        missing = fault.take();
    }
    Ok(Checked { ranks, fault, missing })
}
