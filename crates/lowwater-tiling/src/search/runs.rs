//! Finds the runs of operators that are worth tiling.

use std::cmp::Reverse;
use std::ops::Range;

use crate::Network;
use crate::estimate::Profile;

/// The most operators in a region.
const MAX_OPS: usize = 48;

/// The most runs to consider.
const MAX_RUNS: usize = 20_000;

/// The runs, those over the highest peaks first, and a peak that no tiling gets under.
pub(super) fn promising(network: &Network, profile: &Profile) -> (Vec<Range<usize>>, u64) {
    let mut runs = Vec::new();
    // The least peak with which each position can be reached.
    let mut floors = vec![0];
    for end in 1..=network.ops.len() {
        let mut floor = floors[end - 1].max(profile.during[end - 1]);
        let mut highest = 0;
        for start in starts(network, profile, end) {
            highest = highest.max(profile.during[start]);
            let least = least_bytes(network, profile, start..end);
            if least < highest {
                floor = floor.min(floors[start].max(least));
                runs.push((start..end, least, highest));
            }
        }
        floors.push(floor);
    }
    let floor = floors[network.ops.len()];
    // An operator at either end stays out, if it neither is too high nor narrows the boundary.
    let is_needless = |run: &Range<usize>, least: u64| {
        let (Range { start, end }, between) = (run.clone(), &profile.between);
        let is_low = |op: usize| profile.during[op] <= least.max(floor);
        is_low(start) && between[start + 1] <= between[start]
            || is_low(end - 1) && between[end - 1] <= between[end]
    };
    runs.retain(|(run, least, highest)| *highest > floor && !is_needless(run, *least));
    runs.sort_by_key(|(run, least, highest)| (Reverse(*highest), *least.max(&floor), run.len()));
    (runs.into_iter().take(MAX_RUNS).map(|(run, ..)| run).collect(), floor)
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

/// No grid holds less than what comes in, or than the output beside its parts.
fn least_bytes(network: &Network, profile: &Profile, run: Range<usize>) -> u64 {
    let output = network.ops[run.end - 1].writes[0];
    let parts =
        if network.joins_in_place { 0 } else { network.bytes(output, &network.whole(output)) };
    profile.between[run.start].max(profile.between[run.end] + parts)
}
