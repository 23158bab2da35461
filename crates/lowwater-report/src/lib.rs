//! Shows a plan as one self-contained HTML page, which makes no request.
//!
//! The page carries its data as JSON, and the scripts in `page/` draw it as text and on canvases.
//!
//! ```
//! use lowwater_report::{Rank, Report};
//!
//! let graph = lowwater::format::graph_from_json(
//!     r#"{"format": "lowwater-graph", "version": 1, "tensors": [{"name": "a", "bytes": 64}],
//!         "ops": [{"name": "make", "reads": [], "writes": ["a"]}]}"#,
//! )?;
//! let outcome = lowwater::plan(&graph, &lowwater::Options::default())?;
//! let ranks = vec![Rank::new("model", &graph, &outcome.plan)];
//! let page = Report { ranks, ..Report::default() }.to_html()?;
//! assert!(page.starts_with("<!doctype html>"));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod collectives;
mod exact;
mod html;
mod modules;
mod timeline;
mod view;

use std::collections::BTreeSet;

use lowwater::check::CheckError;
use lowwater::graph::Graph;
use lowwater::job::PlannedRank;
use lowwater::plan::RankPlan;
use lowwater::{Bounded, Point};

/// All that a page shows.
#[derive(Clone, Debug, Default)]
pub struct Report<'a> {
    /// One for each graph of the job.
    pub ranks: Vec<Rank<'a>>,
    /// The trade-off curve, if there is one.
    pub curve: &'a [Point],
    /// Sentences to show under the answer.
    pub notes: &'a [String],
}

/// One graph and its plan.
#[derive(Clone, Debug)]
pub struct Rank<'a> {
    /// What to call it, such as its file's name.
    pub name: String,
    /// The graph that was planned.
    pub graph: &'a Graph,
    /// Its plan or, if the budget was missed, the least one found.
    pub plan: &'a RankPlan,
    /// The graph before any rewrite. Its plain order is what the plan is compared with.
    pub unplanned: &'a Graph,
    /// The budget that was asked for.
    pub budget_bytes: Option<u64>,
    /// Whether the budget bounds the arena, and not only the peak.
    pub is_for_arena: bool,
    /// The first phase of a training step's backward, in both graphs.
    pub backward_phase: Option<u32>,
    /// Leads the page in place of the checker's figures, for a step that is more than this graph.
    pub figures: Option<Figures>,
}

/// The figures that lead the page.
#[derive(Clone, Copy, Debug)]
pub struct Figures {
    /// With the plan.
    pub peak_bytes: u64,
    /// Without it.
    pub plain_peak_bytes: u64,
    /// The largest single operator.
    pub floor_bytes: u64,
    /// 0.1 is 10%.
    pub added_cost: f64,
    /// The same for floating-point operations.
    pub added_flops: f64,
}

impl<'a> Rank<'a> {
    /// Takes all that it can from `graph` and `plan`.
    pub fn new(name: impl Into<String>, graph: &'a Graph, plan: &'a RankPlan) -> Self {
        Self {
            name: name.into(),
            graph,
            plan,
            unplanned: graph,
            budget_bytes: plan.budget_bytes,
            is_for_arena: plan.arena_bytes.is_some() && !plan.budget_is_for_peak,
            backward_phase: None,
            figures: None,
        }
    }

    /// The same, for a plan whose budget bounds `bounded`. If that is the peak, a graph of two
    /// phases is shown as a training step. A deployed model has phases only to order its effects.
    pub fn bounded(self, bounded: Bounded) -> Self {
        let phases: BTreeSet<_> = self.graph.ops().iter().map(|op| op.phase).collect();
        let is_training = phases.len() == 2 && bounded == Bounded::Peak;
        Self {
            is_for_arena: bounded == Bounded::Arena && self.plan.arena_bytes.is_some(),
            backward_phase: phases.last().copied().filter(|_| is_training),
            ..self
        }
    }

    /// A rank of [`lowwater::job::plan`], even if it missed its budget. `None` if it has no plan.
    pub fn planned(name: impl Into<String>, rank: &'a PlannedRank) -> Option<Self> {
        let shown = Self::new(name, &rank.graph, rank.plan.as_ref()?).bounded(rank.bounded);
        let missed_bytes = rank.verdict.as_ref().err().map(|miss| miss.budget_bytes);
        Some(Self { budget_bytes: missed_bytes.or(shown.budget_bytes), ..shown })
    }
}

impl Report<'_> {
    /// The page, once the checker has proved every plan. The same report gives the same bytes.
    pub fn to_html(&self) -> Result<String, CheckError> {
        html::page(self)
    }
}
