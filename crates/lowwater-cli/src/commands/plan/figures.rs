//! The summary of a rank that fits.

use lowwater::job::{Checkpoint, Fit, Kept, Quality};
use lowwater::size;

use crate::answer::{Answer, bytes, percent};

pub fn summarise(answer: &mut Answer, fit: &Fit) {
    answer.row("unplanned", size::show(fit.plain_peak_bytes));
    answer.row("peak", bytes(fit.peak_bytes));
    fit.arena_bytes.inspect(|&arena| answer.row("arena", bytes(arena)));
    let has_pools = fit.pool_bytes.iter().any(|(name, _)| !name.is_empty());
    for (name, &used) in fit.pool_bytes.iter().filter(|_| has_pools) {
        let pool = if name.is_empty() { "on the host".into() } else { format!("in pool {name}") };
        answer.row("", format!("{} {pool}", bytes(used)));
    }
    fit.budget_bytes.inspect(|&budget| answer.row("budget", bytes(budget)));
    answer.row("floor", size::show(fit.floor_bytes));
    let (cost, flops) = (percent(fit.added_cost), percent(fit.added_flops));
    match &fit.quality {
        Quality::Peak { added_cost_bound, stop, checkpoints } => {
            answer
                .row("added cost", format!("{cost} (lower bound {})", percent(*added_cost_bound)));
            answer.row("added FLOPs", flops);
            fit.traffic.inspect(|traffic| answer.row("offloaded", traffic));
            answer.row("stopped", stop);
            checkpoints.iter().for_each(|kept| list(answer, kept));
        }
        Quality::Arena { .. } if fit.repeats > 0 => {
            answer.row("repeats", fit.repeats);
            answer.row("added cost", cost);
            answer.row("added FLOPs", flops);
        }
        Quality::Arena { optimal: true, .. } => answer.row("bound", "no order has a smaller arena"),
        Quality::Arena { order_bound_bytes, .. } => {
            answer.row("bound", format!("every order needs {}", bytes(*order_bound_bytes)));
        }
    }
}

fn list(answer: &mut Answer, kept: &Kept) {
    let [objective, bound, segment] =
        [kept.objective_bytes, kept.objective_bound_bytes, kept.segment_bytes].map(size::show);
    answer.row("objective", format!("{objective} (lower bound {bound}), {segment} in one segment"));
    answer.row("checkpoints", kept.tensors.len());
    for Checkpoint { name, bytes, op, module } in &kept.tensors {
        let place = if module.is_empty() { String::new() } else { format!(" in {module}") };
        answer.lines.push(format!("    {:>10}  {name}, from {op}{place}", size::show(*bytes)));
    }
}
