//! Plans a neural network into a byte budget, and proves the plan.
//!
//! A front end describes a model as a [`graph::Graph`]: operators, and tensors in bytes. Each pass
//! borrows it and returns plain data, which [`check`](mod@check) proves without help from any search.
//!
//! ```
//! use lowwater::{Goal, Options, check, format};
//!
//! // `a` is needed again at the end, and is cheap to make twice.
//! let graph = format::graph_from_json(r#"{"format": "lowwater-graph", "version": 1,
//!     "tensors": [{"name": "a", "bytes": 100}, {"name": "b", "bytes": 10},
//!                 {"name": "c", "bytes": 100}, {"name": "d", "bytes": 10}],
//!     "ops": [{"name": "make", "reads": [], "writes": ["a"], "repeatable": true},
//!             {"name": "narrow", "reads": ["a"], "writes": ["b"]},
//!             {"name": "widen", "reads": ["b"], "writes": ["c"]},
//!             {"name": "sum", "reads": ["c"], "writes": ["d"]},
//!             {"name": "join", "reads": ["a", "d"], "writes": []}]}"#)?;
//!
//! let outcome = lowwater::plan(&graph, &Options::new(Goal::Budget(150)))?;
//! assert_eq!(outcome.plain_peak_bytes, 210);
//! assert_eq!(outcome.plan.schedule, ["make", "narrow", "widen", "sum", "make", "join"]);
//! assert_eq!(check::check(&graph, &outcome.plan)?.peak_bytes, 110);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! | To | Call |
//! |---|---|
//! | Run every pass, as the command does | [`job::plan`], [`job::check`] |
//! | Order and recompute, for a peak | [`plan()`] |
//! | Only order | [`schedule::order::search`] |
//! | Choose checkpoints exactly | [`schedule::checkpoints::solve`] |
//! | Plan an arena, with offsets | [`deploy::deploy`] |
//! | Pack buffers whose lifespans are given | [`arena::solve`] |
//! | Give several ranks one order of collectives | [`collectives::Job::new`] |
//! | Divide a graph among back ends | [`segment::segment`] |
//! | Prove a plan | [`check::check`], [`check::check_ranks`] |
//! | Read and write JSON | [`format`](mod@format) |

pub mod arena;
pub mod check;
pub mod collectives;
pub mod deploy;
pub mod format;
pub mod graph;
pub mod job;
pub mod plan;
pub mod schedule;
pub mod segment;
#[cfg(test)]
#[path = "../tests/shared/mod.rs"]
mod shared;
pub mod size;
mod work;

pub use job::{Bounded, Point, SweepError, sweep};
pub use schedule::{Goal, Options, Outcome, PlanError, Shortfall, Stop, Strategy, plan};
pub use work::limits::Limits;
