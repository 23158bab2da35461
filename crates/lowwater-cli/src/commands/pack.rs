//! `lowwater pack`.

use std::path::PathBuf;
use std::time::Duration;

use lowwater::arena::{self, Aim, Misfit, Options, PackError, Pool, Solution, Stop};
use lowwater::graph::MAX_POOLS;
use lowwater::size;
use serde_json::json;

use crate::answer::{Answer, BadInput, bytes, counted, percent};
use crate::buffer_table::BufferTable;
use crate::flags::{Threads, parse_seconds};
use crate::input::read_bytes;
use crate::output_file::OutputFile;
use crate::progress::with_bar;
use crate::table::decode;

#[derive(clap::Args)]
pub struct Arguments {
    /// A table with the columns id, lower, upper and size.
    #[arg(value_name = "BUFFERS.csv")]
    buffers: PathBuf,
    /// Stop as soon as the buffers fit in this size. By default, find the least that they fit in.
    #[arg(long, value_name = "SIZE", value_parser = size::parse, allow_hyphen_values = true)]
    capacity: Option<u64>,
    /// A memory that the column pool may name. Give one for each, the fastest first.
    #[arg(long = "pool", value_name = "NAME[=SIZE]", conflicts_with = "capacity")]
    pools: Vec<Pool>,
    /// Go on to the lowest packing, even once the buffers fit.
    #[arg(long)]
    lowest: bool,
    /// Multiplies the work that the search may do. By default 1, or no limit with --time-limit.
    #[arg(long, value_name = "FACTOR", value_parser = parse_effort, allow_negative_numbers = true)]
    effort: Option<f64>,
    /// Search for up to this many seconds, and take the best packing so far.
    #[arg(long, value_name = "SECONDS", value_parser = parse_seconds, allow_negative_numbers = true)]
    time_limit: Option<Duration>,
    /// Write the buffers here, with their offsets.
    #[arg(short, long, value_name = "OUT.csv")]
    output: Option<PathBuf>,
    #[command(flatten)]
    threads: Threads,
}

fn parse_effort(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|&effort| effort >= 0.0).ok_or("write a number, 0 or more, as in 0.1")
}

pub fn run(arguments: &Arguments) -> Result<Answer, BadInput> {
    let path = &arguments.buffers;
    let reserve = |output| OutputFile::reserve(output, std::slice::from_ref(path));
    let output = arguments.output.as_deref().map(reserve).transpose()?;
    let table = BufferTable::read(decode(&read_bytes(path)?).as_bytes(), arguments.pools()?)
        .map_err(|cause| BadInput::in_file(path, cause))?;

    let mut answer = Answer::default();
    describe_file(&mut answer, &path.display().to_string(), &table);
    let error = match arguments.solve(&table) {
        Ok(solution) => {
            describe(&mut answer, &table.problem.pools, &solution);
            output
                .map(|output| output.write_with(|out| table.write(&solution, out)))
                .transpose()?;
            return Ok(answer);
        }
        Err(error) => error,
    };
    let place = match &error {
        PackError::CannotFit(misfit) | PackError::NoFitFound(misfit) => {
            describe_misfit(&mut answer, &table, misfit);
            let name = &table.problem.pools[misfit.pool].name;
            if name.is_empty() { String::new() } else { format!("pool {name}: ") }
        }
        PackError::PinsCollide(_) => String::new(),
        _ => return Err(BadInput::in_file(path, error)),
    };
    answer.field("fits", false);
    answer.field("proved", !matches!(error, PackError::NoFitFound(_)));
    answer.refusals.push(format!("{}: {place}{error}", path.display()));
    Ok(answer)
}

impl Arguments {
    fn pools(&self) -> Result<Vec<Pool>, BadInput> {
        if self.pools.len() > MAX_POOLS {
            return Err(BadInput(format!("--pool: the limit is {MAX_POOLS} pools")));
        }
        for (index, pool) in self.pools.iter().enumerate() {
            if self.pools[..index].iter().any(|other| other.name.eq_ignore_ascii_case(&pool.name)) {
                return Err(BadInput(format!("--pool {} is given twice", pool.name)));
            }
        }
        let only = Pool { capacity: self.capacity, ..Pool::default() };
        Ok(if self.pools.is_empty() { vec![only] } else { self.pools.clone() })
    }

    fn solve(&self, table: &BufferTable) -> Result<Solution, PackError> {
        let aim = if self.lowest { Aim::Lowest } else { Aim::Fit };
        let effort = self.effort.or(self.time_limit.map(|_| f64::INFINITY)).unwrap_or(1.0);
        let limits = self.threads.limits(self.time_limit).scaled(effort);
        with_bar("packing", limits, |limits| arena::solve(&table.problem, &Options { aim, limits }))
    }
}

fn describe_file(answer: &mut Answer, name: &str, table: &BufferTable) {
    let count = table.problem.buffers.len();
    answer.lines.push(format!("{name}: {}", counted(count, "buffer")));
    answer.field("buffers", count);
    if table.title_rows > 0 {
        answer.row("title rows", table.title_rows);
    }
    let others: Vec<_> = table.other_columns().collect();
    if !others.is_empty() {
        answer.row("only copied", others.join(", "));
    }
    answer.field("copied_columns", others);
}

fn describe(answer: &mut Answer, pools: &[Pool], solution: &Solution) {
    let mut entries = Vec::new();
    for (index, (pool, usage)) in pools.iter().zip(&solution.usage).enumerate() {
        let count = solution.pools.iter().filter(|&&own| own == index).count();
        if !pool.name.is_empty() {
            answer.row("pool", format!("{}, with {count} of the buffers", pool.name));
        }
        answer.row("height", bytes(usage.height));
        if let Some(capacity) = pool.capacity {
            answer.row("capacity", bytes(capacity));
        }
        let excess = (usage.height - usage.load) as f64 / usage.load.max(1) as f64;
        answer.row("load", format!("{}, exceeded by {}", bytes(usage.load), percent(excess)));
        if usage.bound > usage.load {
            answer.row("lower bound", bytes(usage.bound));
        }
        entries.push(json!({
            "name": pool.name,
            "buffers": count,
            "capacity_bytes": pool.capacity,
            "height_bytes": usage.height,
            "load_bytes": usage.load,
            "bound_bytes": usage.bound,
        }));
    }
    let reason = match solution.stop {
        Stop::Optimal if pools.len() > 1 => "proved optimal: no pool can hold its buffers in less",
        Stop::Optimal => "proved optimal: no packing is lower",
        Stop::Fits => "the buffers fit",
        Stop::WorkLimit => "at the search's work limit; --effort raises it",
        Stop::TimeLimit => "at the time limit",
    };
    answer.row("stopped", reason);
    answer.field("fits", true);
    answer.field("height_bytes", solution.height());
    answer.field("load_bytes", solution.load());
    answer.field("bound_bytes", solution.bound());
    answer.field("optimal", solution.is_optimal());
    answer.field("stop", json!(solution.stop));
    answer.field("pools", entries);
}

fn describe_misfit(answer: &mut Answer, table: &BufferTable, misfit: &Misfit) {
    let usage = misfit.least.usage[misfit.pool];
    answer.row("capacity", bytes(misfit.capacity));
    answer.row("load", bytes(usage.load));
    answer.row("least found", bytes(usage.height));
    if !misfit.witness.is_empty() {
        answer
            .row("proof", format!("{} of the buffers do not fit even alone", misfit.witness.len()));
    }
    let (mut lines, mut witness) = (Vec::new(), Vec::new());
    for &index in &misfit.witness {
        let (buffer, line) = (&table.problem.buffers[index], table.rows[index].line);
        let (id, size, lower, upper) =
            (&buffer.name, buffer.size, buffer.lifespan.start, buffer.lifespan.end);
        let pin = buffer.offset.map(|at| format!(", pinned at {at}")).unwrap_or_default();
        lines.push(format!("line {line}: {id}, {size} bytes in [{lower}, {upper}){pin}"));
        witness.push(json!({"id": id, "line": line, "lower": lower, "upper": upper, "size": size}));
    }
    answer.list(lines);
    answer.field("pool", table.problem.pools[misfit.pool].name.as_str());
    answer.field("capacity_bytes", misfit.capacity);
    answer.field("load_bytes", usage.load);
    answer.field("least_bytes", usage.height);
    answer.field("witness", witness);
}
