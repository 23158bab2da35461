//! The collectives of one rank, in running order.

use std::collections::HashMap;

use lowwater::collectives::show_ranks;
use lowwater::graph::OpId;
use serde::Serialize;

use crate::Rank;
use crate::exact::Exact;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Call<'a> {
    key: Exact,
    step: usize,
    /// The step of its wait, if it is asynchronous, and else its own.
    last_step: usize,
    operation: Option<&'a str>,
    group: String,
    /// The keys that only the plan's edges put before it.
    waits_for: Vec<Exact>,
}

pub fn calls<'a>(rank: &Rank<'a>, schedule: &[OpId]) -> Vec<Call<'a>> {
    let steps: HashMap<_, _> = rank.plan.schedule.iter().zip(0..).collect();
    let call = |(step, &op): (usize, &OpId)| {
        let op = rank.graph.op_spec(op);
        let collective = op.collective.as_ref()?;
        let waits_for = rank.plan.wait_for.get(&op.name).into_iter().flatten();
        let group = collective.group.iter().flatten().map(|&rank| rank as usize);
        Some(Call {
            key: Exact(collective.key),
            step,
            last_step: collective.wait.as_ref().map_or(step, |wait| steps[wait]),
            operation: collective.op.as_deref(),
            group: match collective.group {
                Some(_) => show_ranks(&Vec::from_iter(group)),
                None => "all ranks".into(),
            },
            waits_for: waits_for.map(|&key| Exact(key)).collect(),
        })
    };
    schedule.iter().enumerate().filter_map(call).collect()
}
