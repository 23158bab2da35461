//! Graphs and plans as versioned JSON. `docs/formats.md` describes both. Back ends are TOML.

mod backends;
mod error;
mod outline;
#[cfg(test)]
mod tests;

use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};

use crate::graph::{FarSpec, Graph, GraphError, GraphSpec, MAX_OPS, OpSpec, PoolSpec, TensorSpec};
use crate::plan::{Plan, RankPlan};
pub use backends::backends_from_toml;
pub use error::FormatError;
use outline::Outline;

/// The newest version of either format, which added offloading. Every older one still opens.
pub const VERSION: u64 = 2;

const GRAPH_FORMAT: &str = "lowwater-graph";
const PLAN_FORMAT: &str = "lowwater-plan";

// These repeat the fields of `GraphSpec` and `Plan`: `serde(flatten)` would lose an error's place.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct GraphFile {
    #[serde(rename = "format")]
    _format: IgnoredAny,
    #[serde(rename = "version")]
    _version: IgnoredAny,
    tensors: Vec<TensorSpec>,
    ops: Vec<OpSpec>,
    #[serde(default)]
    outputs: Vec<String>,
    #[serde(default)]
    pools: Vec<PoolSpec>,
    #[serde(default)]
    far: Option<FarSpec>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct PlanFile {
    #[serde(rename = "format")]
    _format: IgnoredAny,
    #[serde(rename = "version")]
    _version: IgnoredAny,
    ranks: Vec<RankPlan>,
}

/// Reads and validates a graph.
pub fn graph_from_json(text: &str) -> Result<Graph, FormatError> {
    let outline = Outline::read(text, GRAPH_FORMAT)?;
    if outline.count("ops") > MAX_OPS {
        return Err(GraphError::TooManyOps.into());
    }
    let GraphFile { tensors, ops, outputs, pools, far, .. } = read_body(text, &outline)?;
    Ok(Graph::new(GraphSpec { tensors, ops, outputs, pools, far })?)
}

/// Reads a plan. Whether it is right is for [`check`](crate::check::check) to say.
pub fn plan_from_json(text: &str) -> Result<Plan, FormatError> {
    let PlanFile { ranks, .. } = read_body(text, &Outline::read(text, PLAN_FORMAT)?)?;
    Ok(Plan { ranks })
}

/// Writes a graph as it was given, leaving out the fields that have their default.
pub fn graph_to_json(graph: &Graph) -> String {
    let spec = graph.spec();
    write(GRAPH_FORMAT, spec, spec.far.is_some() || spec.tensors.iter().any(|it| it.stays_near))
}

/// Writes a plan.
pub fn plan_to_json(plan: &Plan) -> String {
    write(PLAN_FORMAT, plan, plan.ranks.iter().any(|rank| !rank.transfers.is_empty()))
}

fn read_body<T: DeserializeOwned>(text: &str, outline: &Outline) -> Result<T, FormatError> {
    serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_str(text)).map_err(
        |error| FormatError::malformed(error.inner(), Some(outline.describe(error.path()))),
    )
}

/// A file gets the oldest version that can hold it, so that more readers open it.
fn write(format: &str, body: &impl Serialize, offloads: bool) -> String {
    #[derive(Serialize)]
    struct File<'a, T> {
        format: &'a str,
        version: u64,
        #[serde(flatten)]
        body: &'a T,
    }
    let version = if offloads { VERSION } else { 1 };
    let text = serde_json::to_string_pretty(&File { format, version, body });
    text.expect("structs of strings and integers always serialise") + "\n"
}
