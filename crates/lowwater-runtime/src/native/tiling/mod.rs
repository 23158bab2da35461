//! Runs regions of a lowered model in tiles, where recomputing cannot meet the budget.
//!
//! A region becomes one operator. Each kind of tile is a small model, which is planned and checked
//! as any other, and whose arena is that operator's workspace.

mod network;
mod region;
mod rules;
mod tile;

use lowwater::Goal;
use lowwater::deploy::DeployError;
use lowwater_tiling::search_loops;

use crate::RuntimeError;
use crate::layout::{Layout, Ports};
use crate::lowered::{Lowered, Member};
use crate::program::Means;
use network::Described;

/// The shares of the budget that are aimed at in turn, since the estimates leave out packing.
const AIMS: [f64; 4] = [1.0, 0.9, 0.75, 0.5];

/// A plan in tiles within `budget`, unless tiles do not help. A refusal names a budget that
/// works, which is at most `untiled_bytes`.
pub(crate) fn plan(
    lowered: &Lowered,
    ports: Ports,
    [budget, untiled_bytes]: [u64; 2],
    means: &mut Means,
) -> Result<Option<(Lowered, Layout)>, RuntimeError> {
    let described = Described::new(lowered, ports);
    let Described { order, network, .. } = &described;
    let mut attempt = |budget: u64| {
        for aim in AIMS {
            let (mut tiled, mut next) = (Vec::new(), 0);
            for region in search_loops(network, &mut &described, (budget as f64 * aim) as u64) {
                let Some(operator) = region::operator(&described, &region, means)? else {
                    continue;
                };
                tiled.extend(order[next..region.ops.start].iter().map(|&index| Member::Old(index)));
                tiled.push(operator);
                next = region.ops.end;
            }
            if next == 0 {
                break;
            }
            tiled.extend(order[next..].iter().map(|&index| Member::Old(index)));
            let mut tiled = lowered.rearranged(tiled, means.backends)?;
            let options = lowwater::Options { goal: Goal::Budget(budget), ..means.options };
            match Layout::search(&mut tiled, ports, &options) {
                Err(RuntimeError::Plan(DeployError::OverBudget(_))) => {}
                layout => return layout.map(|layout| Some((tiled, layout))),
            }
        }
        Ok(None)
    };
    if let Some(planned) = attempt(budget)? {
        return Ok(Some(planned));
    }
    // These do not depend on the budget, so every refusal names the same one.
    let ladder = std::iter::successors(Some(untiled_bytes * 3 / 4), |bytes| Some(bytes * 3 / 4));
    let mut least_bytes = untiled_bytes;
    for bytes in ladder.take_while(|&bytes| bytes > budget) {
        if attempt(bytes)?.is_none() {
            break;
        }
        least_bytes = bytes;
    }
    if least_bytes == untiled_bytes {
        return Ok(None);
    }
    let bytes = |op: usize| {
        let written = network.ops[op].writes.iter().map(|&at| (network.tensors[at], at));
        let counted = written.filter(|(tensor, _)| !tensor.is_resident);
        counted.map(|(_, at)| lowered.model.values[at].ty.bytes()).max()
    };
    // What no tile can hold is the likeliest cause.
    let is_whole = |op: usize| network.ops[op].rule.is_none() && bytes(op) > Some(budget as usize);
    let widest = (0..order.len()).max_by_key(|&op| (is_whole(op), bytes(op)));
    let node = widest.map(|op| described.call(op).node.name.clone()).unwrap_or_default();
    Err(RuntimeError::OverBudget { node, least_bytes })
}
