//! Finds the runs of operators that are worth tiling.

use std::cmp::Reverse;
use std::ops::Range;

use crate::Network;
use crate::estimate::Profile;

/// The most operators in a region that is a whole bulge, and in any other.
const MAX_OPS: usize = 256;
const MAX_OTHER_OPS: usize = 48;

/// The most runs to consider.
const MAX_RUNS: usize = 20_000;

struct Run {
    ops: Range<usize>,
    /// No tiling of it holds less.
    least_bytes: u64,
    /// Its peak without tiles.
    untiled_bytes: u64,
    /// Whether less is held at both its ends than anywhere between. Such runs nest, so they are few.
    is_bulge: bool,
}

/// The runs, in the order in which to try them, and a peak that no tiling gets under. With a
/// `loop_cap` they are for loops, which need not get under that.
pub(super) fn promising(
    network: &Network,
    profile: &Profile,
    loop_cap: Option<u64>,
) -> (Vec<Range<usize>>, u64) {
    let Profile { between, during, .. } = profile;
    let mut runs = Vec::new();
    // The least peak with which each position can be reached.
    let mut floors = vec![0];
    for end in 1..=network.ops.len() {
        let mut floor = floors[end - 1].max(during[end - 1]);
        let (mut untiled_bytes, mut narrowest) = (0, u64::MAX);
        for start in starts(network, profile, end) {
            untiled_bytes = untiled_bytes.max(during[start]);
            let least_bytes = least_bytes(network, profile, start..end, loop_cap.is_some());
            let is_bulge = narrowest > between[start].max(between[end]);
            narrowest = narrowest.min(between[start]);
            if least_bytes < untiled_bytes && (is_bulge || end - start <= MAX_OTHER_OPS) {
                floor = floor.min(floors[start].max(least_bytes));
                runs.push(Run { ops: start..end, least_bytes, untiled_bytes, is_bulge });
            }
        }
        floors.push(floor);
    }
    let floor = loop_cap.unwrap_or(floors[network.ops.len()]);
    runs.retain(|run| loop_cap.is_none_or(|cap| run.least_bytes < cap));
    // An operator at either end stays out, if it neither is too high nor narrows the boundary.
    let is_needless = |run: &Run| {
        let Range { start, end } = run.ops;
        let is_low = |op: usize| during[op] <= run.least_bytes.max(floor);
        is_low(start) && between[start + 1] <= between[start]
            || is_low(end - 1) && between[end - 1] <= between[end]
    };
    runs.retain(|run| run.untiled_bytes > floor && !is_needless(run));
    runs.sort_by_key(|run| (!run.is_bulge, run.ops.len().ilog2(), Reverse(run.untiled_bytes)));
    (runs.into_iter().take(MAX_RUNS).map(|run| run.ops).collect(), floor)
}

/// Where a region that stops before `end` may start, from the latest place back.
fn starts(network: &Network, profile: &Profile, end: usize) -> impl Iterator<Item = usize> {
    let is_inner = move |&index: &usize| {
        let op = &network.ops[index];
        op.rule.is_some()
            && (index + 1 == end || (index + 2..=end).contains(&profile.ends[op.writes[0]]))
    };
    (end.saturating_sub(MAX_OPS)..end).rev().take_while(is_inner)
}

/// No grid holds less than what comes in, or than the output beside its parts. A loop holds what
/// comes in beside the output.
fn least_bytes(network: &Network, profile: &Profile, run: Range<usize>, is_loop: bool) -> u64 {
    let output = network.ops[run.end - 1].writes[0];
    let bytes = network.bytes(output, &network.whole(output));
    if is_loop {
        return profile.between[run.start] + bytes;
    }
    let parts = if network.joins_in_place { 0 } else { bytes };
    profile.between[run.start].max(profile.between[run.end] + parts)
}
