//! `lowwater plan`.

mod arena;
mod curve;
mod ranks;
mod segments;

use std::path::{Path, PathBuf};
use std::time::Duration;

use lowwater::graph::Graph;
use lowwater::plan::RankPlan;
use lowwater::schedule::checkpoints::Checkpoints;
use lowwater::{Goal, Options, Outcome, PlanError, Shortfall, Stop, Strategy, format, size};
use serde_json::{Value, json};

use crate::answer::{Answer, BadInput, bytes, counted, percent};
use crate::flags::{Threads, parse_seconds};
use crate::models::ModelOptions;
use crate::output_file::OutputFile;
use crate::progress::Progress;
use crate::{backends, report};

#[derive(clap::Args)]
pub struct Arguments {
    /// Graph, ONNX or TFLite files. Several are the ranks of one job.
    #[arg(required = true, value_name = "MODEL")]
    models: Vec<PathBuf>,
    /// For each rank: a size (2GiB), a share of the unplanned peak (25%), or min.
    /// By default, the least peak within one extra forward.
    /// For ONNX and TFLite it bounds the arena, and by default nothing is recomputed.
    #[arg(long, value_name = "SIZE|N%|min", allow_hyphen_values = true)]
    budget: Option<Goal>,
    /// How to choose what is recomputed.
    #[arg(long, value_enum, default_value = "search", ignore_case = true)]
    strategy: StrategyName,
    /// Stop searching after this many seconds in all, and take the best plan so far.
    #[arg(long, value_name = "SECONDS", value_parser = parse_seconds, allow_negative_numbers = true)]
    time_limit: Option<Duration>,
    /// Divide the model among the back ends that this file describes, each with its own pool.
    #[arg(long, value_name = "FILE.toml")]
    backends: Option<PathBuf>,
    /// Also list the added cost of each budget, from the least that works to the unplanned peak.
    #[arg(long, conflicts_with_all = ["strategy", "time_limit"])]
    sweep: bool,
    /// Write the plan here.
    #[arg(short, long, value_name = "PLAN.json")]
    output: Option<PathBuf>,
    /// Write a page that shows the plan or, if the budget is missed, the least one found.
    #[arg(long, value_name = "PAGE.html")]
    report: Option<PathBuf>,
    #[command(flatten)]
    threads: Threads,
    #[command(flatten)]
    reading: ModelOptions,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum StrategyName {
    /// Search all orders and repeats, on the true peak.
    Search,
    /// Keep the optimal checkpoints of Feng and Huang.
    Checkpoints,
}

pub fn run(arguments: &Arguments) -> Result<Answer, BadInput> {
    let models = &arguments.models;
    let mut read = arguments.reading.read_all(models)?;
    let inputs: Vec<_> =
        read.iter().flat_map(|model| &model.files).chain(&arguments.backends).cloned().collect();
    let [output, page] = OutputFile::reserve_both(
        [arguments.output.as_deref(), arguments.report.as_deref()],
        &inputs,
    )?;
    let backends = arguments.backends.as_deref().map(backends::read).transpose()?;
    let divide =
        |backends: Vec<_>| segments::divide(&mut read, models, &arguments.reading, &backends);
    let divided = backends.map(divide).transpose()?;
    let graphs: Vec<_> = read.iter().map(|model| &model.graph).collect();
    for (graph, path) in graphs.iter().zip(models) {
        graph.check_plannable().map_err(|error| BadInput::in_file(path, error))?;
    }

    let progress = Progress::new("planning");
    let plan_rank = |answer: &mut Answer, rank: usize, graph: &Graph, options: &Options| {
        let advance = |share| progress.report((rank as f64 + share) / graphs.len() as f64);
        let plan = if read[rank].is_for_arena { arena::plan_for_arena } else { plan_for_peak };
        plan(answer, graph, &models[rank], &Options { progress: Some(&advance), ..*options })
    };
    let mut answer = Answer::default();
    let mut plan = ranks::plan_job(&mut answer, &graphs, models, &arguments.options(), plan_rank)?;
    drop(progress);
    if let Some(divided) = divided {
        divided.add_to(&mut answer, plan.as_mut());
    }
    let mut curve = Vec::new();
    if arguments.sweep && answer.fields.contains_key("ranks") {
        curve = curve::sweep(&mut answer, &read, &models[0], &arguments.options())?;
    }
    if let Some((output, plan)) = output.zip(plan.as_ref()).filter(|_| answer.refusals.is_empty()) {
        output.write(format::plan_to_json(plan).as_bytes())?;
    }
    match (page, plan) {
        (Some(page), Some(plan)) => report::write(&page, &answer, &read, models, &plan, &curve)?,
        (Some(_), None) => answer.refusals.push("there is no plan, and so no report".into()),
        (None, _) => {}
    }
    Ok(answer)
}

/// A rank's plan or, if it does not fit, the least one found, and its entry in the JSON.
type Planned = Result<(Option<RankPlan>, Value), BadInput>;

fn plan_for_peak(answer: &mut Answer, graph: &Graph, path: &Path, options: &Options) -> Planned {
    match lowwater::plan(graph, options) {
        Ok(outcome) => {
            let ops = counted(graph.ops().len(), "operator");
            answer.lines.push(format!("{}: {ops}", path.display()));
            let mut entry = describe(answer, graph, &outcome);
            let plan = arena::add_offsets(answer, &mut entry, graph, &outcome, options);
            Ok((Some(plan.map_err(|error| BadInput::in_file(path, error))?), entry))
        }
        Err(error) => {
            let (PlanError::CannotFit(shortfall) | PlanError::NoFitFound(shortfall)) = &error
            else {
                return Err(BadInput::in_file(path, error));
            };
            answer.refusals.push(format!("{}: {error}", path.display()));
            let proved = matches!(error, PlanError::CannotFit(_));
            Ok((Some(shortfall.least.plan.clone()), shortfall_as_json(graph, shortfall, proved)))
        }
    }
}

impl Arguments {
    fn options(&self) -> Options<'static> {
        Options {
            strategy: match self.strategy {
                StrategyName::Search => Strategy::Search,
                StrategyName::Checkpoints => Strategy::Checkpoints,
            },
            time_limit: self.time_limit,
            threads: self.threads.most,
            ..Options::new(self.budget.unwrap_or_default())
        }
    }
}

/// Adds the rows of the summary, and returns the same as JSON.
fn describe(answer: &mut Answer, graph: &Graph, outcome: &Outcome) -> Value {
    let plan = &outcome.plan;
    answer.row("unplanned", size::show(outcome.plain_peak_bytes));
    answer.row("peak", bytes(plan.peak_bytes));
    if let Some(budget) = plan.budget_bytes {
        answer.row("budget", bytes(budget));
    }
    answer.row("floor", size::show(outcome.floor_bytes));
    let (cost, bound) = (percent(outcome.added_cost), percent(outcome.added_cost_bound));
    answer.row("added cost", format!("{cost} (lower bound {bound})"));
    answer.row("added FLOPs", percent(outcome.added_flops));
    answer.row("stopped", why_it_stopped(outcome.stop));
    json!({
        "fits": true,
        "plain_peak_bytes": outcome.plain_peak_bytes,
        "peak_bytes": plan.peak_bytes,
        "budget_bytes": plan.budget_bytes,
        "floor_bytes": outcome.floor_bytes,
        "repeats": plan.schedule.len() - graph.ops().len(),
        "added_cost": outcome.added_cost,
        "added_cost_bound": outcome.added_cost_bound,
        "added_flops": outcome.added_flops,
        "stop": outcome.stop,
        "checkpoints": outcome.checkpoints.as_ref().map(|chosen| list(answer, graph, chosen)),
    })
}

fn why_it_stopped(stop: Stop) -> &'static str {
    match stop {
        Stop::Optimal => "no plan is better",
        Stop::NearBound => "within 0.1% of the least possible cost",
        Stop::WorkLimit => "at the search's work limit",
        Stop::TimeLimit => "at the time limit",
        Stop::Reused => "a known plan served",
        Stop::Solved => "the checkpoint solver finished",
    }
}

/// Adds a row for each checkpoint, and returns the same as JSON.
fn list(answer: &mut Answer, graph: &Graph, chosen: &Checkpoints) -> Value {
    let [objective, bound, segment] =
        [chosen.objective_bytes, chosen.objective_bound_bytes, chosen.segment_bytes]
            .map(size::show);
    answer.row("objective", format!("{objective} (lower bound {bound}), {segment} in one segment"));
    answer.row("checkpoints", chosen.tensors.len());
    let mut tensors = Vec::new();
    for &id in &chosen.tensors {
        let (name, tensor) = (&graph.tensor_spec(id).name, &graph.tensors()[id]);
        let writer = tensor.writer.map(|op| graph.op_spec(op));
        let (op, module) = writer.map_or(("", ""), |op| (&op.name, &op.module));
        let place = if module.is_empty() { String::new() } else { format!(" in {module}") };
        answer
            .lines
            .push(format!("    {:>10}  {name}, from {op}{place}", size::show(tensor.bytes)));
        tensors.push(json!({"name": name, "bytes": tensor.bytes, "op": op, "module": module}));
    }
    json!({
        "objective_bytes": chosen.objective_bytes,
        "objective_bound_bytes": chosen.objective_bound_bytes,
        "segment_bytes": chosen.segment_bytes,
        "tensors": tensors,
    })
}

fn shortfall_as_json(graph: &Graph, shortfall: &Shortfall, proved: bool) -> Value {
    json!({
        "fits": false,
        "proved": proved,
        "budget_bytes": shortfall.budget_bytes,
        "least_bytes": shortfall.least_bytes,
        "bound_bytes": shortfall.bound_bytes,
        "op": shortfall.op_name,
        "module": graph.op_spec(shortfall.op).module,
    })
}
