//! `lowwater shrink`.

use std::path::PathBuf;
use std::slice;

use lowwater::{Bounded, Goal, Options};
use lowwater_report::{Figures, Rank};
use lowwater_tflite::{
    Core, Device, Kernels, Shrunk, TfliteError, Verdict, WordSize, shrink, sweep,
};
use serde_json::json;

use super::plan::curve;
use crate::answer::{Answer, BadInput, bytes, percent};
use crate::flags::Threads;
use crate::input::read_tflite;
use crate::models::KernelsName;
use crate::output_file::OutputFile;
use crate::progress::with_bar;
use crate::report;

#[derive(clap::Args)]
pub struct Arguments {
    /// The model to shrink.
    #[arg(value_name = "MODEL.tflite")]
    model: PathBuf,
    /// Write the new model here.
    #[arg(short, long, value_name = "OUT.tflite")]
    output: PathBuf,
    /// For the whole arena: a size (256kB), a share of the given file's (50%), or min.
    /// It is met by tiling. Without one, the model keeps its operators.
    #[arg(long, value_name = "SIZE|N%|min", allow_hyphen_values = true)]
    budget: Option<Goal>,
    /// The kernels that will run it.
    #[arg(long, value_enum, default_value = "any", ignore_case = true)]
    kernels: KernelsName,
    /// The processor, as cortex-m4 or esp32-s3. By default, the arena has room for the kernels'
    /// scratch buffers on any.
    #[arg(long)]
    core: Option<Core>,
    /// Leave the inputs intact, for a caller that reads them after the run.
    #[arg(long)]
    keep_inputs: bool,
    /// The bits in the target's pointers, on which the interpreter's records depend.
    #[arg(long, value_enum, default_value = "32")]
    word_size: Bits,
    /// Also list the work that each budget adds, from the least that works.
    #[arg(long)]
    sweep: bool,
    /// Write a page that shows the arena or, if the budget is missed, the least one found.
    #[arg(long, value_name = "PAGE.html")]
    report: Option<PathBuf>,
    #[command(flatten)]
    threads: Threads,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Bits {
    /// A microcontroller.
    #[value(name = "32")]
    Narrow = 32,
    /// A host.
    #[value(name = "64")]
    Wide = 64,
}

pub fn run(arguments: &Arguments) -> Result<Answer, BadInput> {
    let path = &arguments.model;
    let paths = [Some(arguments.output.as_path()), arguments.report.as_deref()];
    let [output, page] = OutputFile::reserve_both(paths, slice::from_ref(path))?;
    let file = read_tflite(path)?;
    let word_size = match arguments.word_size {
        Bits::Narrow => WordSize::Bits32,
        Bits::Wide => WordSize::Bits64,
    };
    let (kernels, core) = (arguments.kernels.into(), arguments.core);
    let device = Device { kernels, core, word_size, keeps_inputs: arguments.keep_inputs };
    let result = with_bar("planning", arguments.threads.limits(None), |limits| {
        let options = Options::new(arguments.budget.unwrap_or_default()).with_limits(limits);
        (if arguments.sweep { sweep } else { shrink })(&file, device, &options)
    });

    let mut answer = Answer::default();
    let shrunk = match result {
        Ok(shrunk) => shrunk,
        Err(TfliteError::OverBudget(missed)) => {
            answer.refusals.push(format!("{}: {missed}", path.display()));
            answer.field("least_bytes", missed.least.after.bytes);
            missed.least
        }
        Err(error) => return Err(BadInput::in_file(path, error)),
    };
    let fits = answer.refusals.is_empty();
    if let Some(output) = output.filter(|_| fits) {
        output.write(&shrunk.file)?;
    }
    let bits = arguments.word_size as u8;
    answer.lines.push(format!("{}: the whole arena, on a {bits}-bit target", path.display()));
    answer.field("model", path.display().to_string());
    answer.field("word_size", bits);
    describe_arena(&mut answer, &shrunk, if fits { "after" } else { "least" });
    describe_changes(&mut answer, &shrunk, file.len());
    describe_outcome(&mut answer, &shrunk, kernels, fits);
    describe_kernels(&mut answer, &shrunk);
    if arguments.sweep {
        curve::describe(&mut answer, &shrunk.curve, 1);
    }
    match (page, &shrunk.chart) {
        (Some(page), Some(chart)) => {
            let figures = Figures {
                peak_bytes: chart.plan.peak_bytes,
                plain_peak_bytes: shrunk.before.bytes,
                floor_bytes: chart.graph.floor().0,
                added_cost: shrunk.added_work(),
                added_flops: shrunk.added_multiplications(),
            };
            let rank = Rank {
                unplanned: &chart.unplanned,
                budget_bytes: shrunk.budget_bytes,
                figures: Some(figures),
                ..report::rank(path, &chart.graph, &chart.plan, Bounded::Arena)
            };
            report::write(&page, vec![rank], &shrunk.curve)?;
        }
        (Some(_), None) => answer.refusals.push("there is no plan, and so no report".into()),
        (None, _) => {}
    }
    Ok(answer)
}

fn describe_arena(answer: &mut Answer, shrunk: &Shrunk, label: &str) {
    let Shrunk { before, after, .. } = *shrunk;
    let saving = (after.bytes < before.bytes)
        .then(|| format!(", {} less", percent(1.0 - after.bytes as f64 / before.bytes as f64)));
    answer.row("before", bytes(before.bytes));
    answer.row(label, bytes(after.bytes) + &saving.unwrap_or_default());
    answer.row("head", format!("{}: tensors and scratch buffers", bytes(after.head_bytes)));
    answer.row("tail", format!("{}: records, kernel state and variables", bytes(after.tail_bytes)));
    if after.bytes > after.used_bytes().next_multiple_of(16) {
        answer.row("loading", "the interpreter needs the rest only while it loads the model");
    }
    if !shrunk.unknown_operators.is_empty() {
        let names = Vec::from_iter(shrunk.unknown_operators.iter().map(String::as_str));
        answer.row("left out", format!("the scratch buffers and state of {}", names.join(", ")));
    }
    answer.field("budget_bytes", shrunk.budget_bytes);
    answer.field("before_arena_bytes", before.bytes);
    answer.field("arena_bytes", after.bytes);
    answer.field("used_bytes", after.used_bytes());
    answer.field("tail_bytes", after.tail_bytes);
    answer.field("before_bytes", shrunk.before_bytes);
    answer.field("after_bytes", shrunk.after_bytes);
    answer.field("bound_bytes", shrunk.bound_bytes);
    answer.field("variable_bytes", shrunk.variable_bytes);
    answer.field("unknown_operators", json!(shrunk.unknown_operators));
}

fn describe_changes(answer: &mut Answer, shrunk: &Shrunk, old_file_bytes: usize) {
    let list = |numbers: &[usize], between| {
        Vec::from_iter(numbers.iter().map(usize::to_string)).join(between)
    };
    for region in &shrunk.regions {
        let (operators, grid) = (list(&region.operators, ", "), list(&region.grid, " × "));
        answer.row("tiled", format!("in a grid of {grid}: operators {operators}"));
    }
    if !shrunk.regions.is_empty() {
        let [products, all] = [shrunk.added_multiplications(), shrunk.added_work()].map(percent);
        answer.row("work", format!("{products} more multiplications, {all} more with the copies"));
    }
    let added_flash = shrunk.file.len() as i64 - old_file_bytes as i64;
    if added_flash != 0 {
        let way = if added_flash > 0 { "more" } else { "less" };
        answer.row("flash", format!("{} {way}", bytes(added_flash.unsigned_abs())));
    }
    if !shrunk.added_operators.is_empty() {
        let names = Vec::from_iter(shrunk.added_operators.iter().map(String::as_str));
        answer.row("register", format!("add {} to the resolver", names.join(", ")));
    }
    let regions =
        shrunk.regions.iter().map(|it| json!({"operators": it.operators, "grid": it.grid}));
    answer.field("regions", Vec::from_iter(regions));
    answer.field("added_multiplications", shrunk.added_multiplications());
    answer.field("added_work", shrunk.added_work());
    answer.field("added_flash_bytes", added_flash);
    answer.field("added_operators", json!(shrunk.added_operators));
}

fn describe_outcome(answer: &mut Answer, shrunk: &Shrunk, kernels: Kernels, fits: bool) {
    let (is_changed, outcome) = match &shrunk.verdict {
        _ if !fits => (false, "nothing, since the budget is missed".into()),
        Verdict::Planned => (true, "the operators in order, and an offline plan".into()),
        Verdict::Replaced(fault) => (true, format!("a new plan, since in the old one {fault}")),
        Verdict::NoGain => (false, "an unchanged copy, since no plan found takes less".into()),
        Verdict::Immovable(reason) => (false, format!("an unchanged copy, since {reason}")),
    };
    answer.row("wrote", &outcome);
    if is_changed {
        let others = match kernels {
            Kernels::Any => None,
            Kernels::Reference => Some("optimised kernels, such as CMSIS-NN,"),
            Kernels::CmsisNn | Kernels::EspNn => Some("another library's optimised kernels"),
        };
        others
            .inspect(|others| answer.row("warning", format!("{others} may compute wrong results")));
        answer.row("note", "for an Ethos-U, run Vela first: its output of this file does not load");
        answer.row("", "to debug with kPreserveAllTensors, use the given file");
    }
    answer.field("changed", is_changed);
    answer.field("wrote", outcome);
}

fn describe_kernels(answer: &mut Answer, shrunk: &Shrunk) {
    if shrunk.by_kernels.len() > 1 {
        answer.lines.push("The arena in bytes, with each core's optimised kernels:".into());
        answer.lines.push(format!("  {:<16}{:>10}{:>10}", "", "before", "after"));
        for (name, [before, after]) in &shrunk.by_kernels {
            let limit = shrunk.budget_bytes.unwrap_or(before.bytes);
            let is_over = (shrunk.after.bytes..after.bytes).contains(&limit);
            let remark = if is_over { "  too large: name it with --core" } else { "" };
            answer
                .lines
                .push(format!("  {name:<16}{:>10}{:>10}{remark}", before.bytes, after.bytes));
        }
    }
    let figures = shrunk.by_kernels.iter().map(|(name, [before, after])| {
        let figures = json!({
            "before_arena_bytes": before.bytes, "arena_bytes": after.bytes,
            "head_bytes": after.head_bytes, "tail_bytes": after.tail_bytes,
        });
        (name.to_string(), figures)
    });
    answer.field("by_kernels", serde_json::Map::from_iter(figures));
}
