//! `--report`: the page that `plan` and `check` write.

use std::collections::BTreeSet;
use std::path::PathBuf;

use lowwater::Point;
use lowwater::plan::Plan;
use lowwater_report::{Rank, Report};

use crate::answer::{Answer, BadInput};
use crate::models::Model;
use crate::output_file::OutputFile;

/// Shows `plan`, with the budgets that the `ranks` of `answer` give: a missed one is in no plan.
pub fn write(
    output: &OutputFile,
    answer: &Answer,
    models: &[Model],
    paths: &[PathBuf],
    plan: &Plan,
    curve: &[Point],
) -> Result<(), BadInput> {
    let ranks = models.iter().zip(&plan.ranks).enumerate().map(|(rank, (model, plan))| {
        // A page gets passed on, and its reader has no use for the writer's folders.
        let name = paths[rank].file_name().unwrap_or_default().to_string_lossy();
        Rank {
            budget_bytes: answer.fields["ranks"][rank]["budget_bytes"].as_u64(),
            is_for_arena: model.is_for_arena && plan.arena_bytes.is_some(),
            backward_phase: backward_phase(model),
            ..Rank::new(name, &model.graph, plan)
        }
    });
    let page = Report { ranks: ranks.collect(), curve, notes: &[] }
        .to_html()
        .map_err(BadInput::unproved)?;
    output.write(page.as_bytes())
}

/// A training step has two phases. A deployed model uses them only to order its effects.
fn backward_phase(model: &Model) -> Option<u32> {
    let phases: BTreeSet<_> = model.graph.ops().iter().map(|op| op.phase).collect();
    phases.last().copied().filter(|_| phases.len() == 2 && !model.is_for_arena)
}
