//! `lowwater plan`.

pub mod curve;
mod division;
mod figures;

use std::path::PathBuf;
use std::time::Duration;

use lowwater::collectives::Fault;
use lowwater::job::{self, Planned};
use lowwater::{Goal, Limits, Options, Strategy, format};
use lowwater_report::Rank;
use serde_json::{Value, json};

use crate::answer::{Answer, BadInput, counted, first_few, merged};
use crate::flags::{Threads, parse_seconds};
use crate::input::read_with;
use crate::models::{Model, ModelOptions, job_fault};
use crate::output_file::OutputFile;
use crate::progress::with_bar;
use crate::report;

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
    /// What is recomputed: the best that a search finds, or all but Feng and Huang's checkpoints.
    #[arg(long, value_name = "search|checkpoints", default_value = "search")]
    strategy: Strategy,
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

pub fn run(arguments: &Arguments) -> Result<Answer, BadInput> {
    let paths = &arguments.models;
    let models = arguments.reading.read_all(paths, arguments.backends.is_some())?;
    let inputs: Vec<_> =
        models.iter().flat_map(|model| &model.files).chain(&arguments.backends).cloned().collect();
    let [output, page] = OutputFile::reserve_both(
        [arguments.output.as_deref(), arguments.report.as_deref()],
        &inputs,
    )?;
    let read_backends = |path| read_with(path, format::backends_from_toml);
    let backends = arguments.backends.as_deref().map(read_backends).transpose()?;
    let ranks: Vec<_> = models.iter().map(Model::rank).collect();
    let goal = arguments.budget.unwrap_or_default();
    let options = Options { strategy: arguments.strategy, ..Options::new(goal) };
    let limits = arguments.threads.limits(arguments.time_limit);
    let planned = with_bar("planning", limits, |limits| {
        job::plan(&ranks, &backends.unwrap_or_default(), &options.with_limits(limits))
    });

    let (mut answer, mut shown, mut points) = (Answer::default(), None, Vec::new());
    match &planned {
        Ok(planned) => {
            describe(&mut answer, planned, paths);
            if arguments.sweep {
                let sweep = |limits: Limits| planned.sweep(&options.with_limits(limits));
                let swept = with_bar("sweeping", limits, sweep);
                points = swept.map_err(|error| BadInput::in_file(&paths[0], error))?;
                curve::describe(&mut answer, &points, paths.len());
            }
            if let Some((output, plan)) = output.zip(planned.plan().ok()) {
                output.write(format::plan_to_json(&plan).as_bytes())?;
            }
            let named = paths.iter().map(|path| report::name(path)).zip(&planned.ranks);
            shown = named.map(|(name, rank)| Rank::planned(name, rank)).collect();
        }
        Err(job::Error::Unsafe(faults)) => refuse(&mut answer, faults),
        Err(error) => return Err(job_fault(paths, error)),
    }
    match (page, shown) {
        (Some(page), Some(ranks)) => report::write(&page, ranks, &points)?,
        (Some(_), None) => answer.refusals.push("there is no plan, and so no report".into()),
        (None, _) => {}
    }
    Ok(answer)
}

fn describe(answer: &mut Answer, planned: &Planned, paths: &[PathBuf]) {
    let names: Vec<_> = paths.iter().map(|path| path.display().to_string()).collect();
    let mut entries = Vec::new();
    for (rank, name) in planned.ranks.iter().zip(&names) {
        let same = rank.twin.map(|twin| format!("{name}: the same as {}", names[twin]));
        match (&rank.verdict, same) {
            (Ok(_), Some(same)) => answer.lines.push(same),
            (Ok(fit), None) => {
                answer
                    .lines
                    .push(format!("{name}: {}", counted(rank.graph.ops().len(), "operator")));
                figures::summarise(answer, fit);
            }
            (Err(miss), same) => answer.refusals.push(same.unwrap_or(format!("{name}: {miss}"))),
        }
        let figures = rank.verdict.as_ref().map_or_else(|miss| json!(miss), |fit| json!(fit));
        entries.push(merged(figures, json!({"model": name, "fits": rank.verdict.is_ok()})));
    }
    answer.field("ranks", entries);
    match &planned.order {
        Ok(order) if planned.fits() => {
            if !order.keys.is_empty() {
                answer.lines.push("The ranks cannot deadlock.".into());
                answer.row("collectives", order.keys.len());
                answer.row("added edges", order.edges.iter().map(Vec::len).sum::<usize>());
            }
            answer.field("order", order.keys.clone());
        }
        Ok(_) => {}
        Err(missing) => answer.lines.push(super::check::unchecked(missing)),
    }
    let mut divisions = Vec::new();
    for (rank, name) in planned.ranks.iter().zip(&names) {
        let Some(division) = &rank.division else { return };
        answer.lines.push(format!("{name}: segments"));
        division::summarise(answer, division);
        divisions.push(merged(division, json!({"model": name})));
    }
    answer.field("segmentations", divisions);
}

fn refuse(answer: &mut Answer, faults: &[Fault]) {
    answer.refusals = first_few(faults);
    let entries = faults.iter().map(|fault| merged(fault, json!({"keys": fault.keys()})));
    answer.field("faults", entries.collect::<Value>());
}
