//! Runs regions of a lowered model in tiles, where recomputing cannot meet the budget.
//!
//! A region becomes one operator. Each kind of tile is a small model, which is planned and checked
//! as any other, and whose arena is that operator's workspace.

mod chain;
mod region;

use std::collections::HashSet;

use lowwater::Goal;
use lowwater::deploy::DeployError;
use lowwater_onnx::Node;

use crate::RuntimeError;
use crate::layout::{Layout, Ports};
use crate::lowered::{Lowered, Member};
use crate::program::Means;
use region::Region;

/// The shares of the budget that are aimed at in turn, since the estimates leave out packing.
const AIMS: [f64; 3] = [1.0, 0.85, 0.6];

/// A plan in tiles within `budget`, unless nothing can be tiled. A refusal names a budget that
/// works, which is at most `untiled_bytes`.
pub(crate) fn plan(
    lowered: &Lowered,
    ports: Ports,
    [budget, untiled_bytes]: [u64; 2],
    means: &mut Means,
) -> Result<Option<(Lowered, Layout)>, RuntimeError> {
    let order = constants_first(lowered);
    let (chain, heights) = chain::describe(lowered, &order, ports);
    if chain.layers.iter().all(|layer| layer.work.is_none()) {
        return Ok(None);
    }
    let mut attempt = |budget: u64| {
        for aim in AIMS {
            let (mut tiled, mut next) = (Vec::new(), 0);
            let loops = chain.choose((budget as f64 * aim) as u64);
            for found in &loops {
                let region = Region {
                    model: &lowered.model,
                    order: &order,
                    chain: &chain,
                    heights: &heights,
                    found,
                };
                let Some(operator) = region.operator(means)? else { continue };
                tiled.extend(
                    order[next..found.layers.start].iter().map(|&index| Member::Old(index)),
                );
                tiled.push(operator);
                next = found.layers.end;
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
    let Lowered { model, .. } = lowered;
    let widest =
        model.nodes.iter().max_by_key(|node| node.output(0).map(|id| model.values[id].ty.bytes()));
    Err(RuntimeError::OverBudget {
        node: widest.map(|node| node.name.clone()).unwrap_or_default(),
        least_bytes,
    })
}

/// The nodes in their order, but that those which read only constants come first, where they
/// divide no region.
fn constants_first(Lowered { model, .. }: &Lowered) -> Vec<usize> {
    const MAX_BYTES: usize = 1 << 16;
    let mut early = HashSet::new();
    let (first, rest): (Vec<_>, Vec<_>) = (0..model.nodes.len()).partition(|&index| {
        let node: &Node = &model.nodes[index];
        let outputs = || node.outputs.iter().flatten().copied();
        let is_early =
            node.reads().all(|id| model.values[id].constant.is_some() || early.contains(&id))
                && outputs().all(|id| model.values[id].ty.bytes() <= MAX_BYTES);
        early.extend(outputs().filter(|_| is_early));
        is_early
    });
    [first, rest].concat()
}
