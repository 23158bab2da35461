//! Combines tiled runs into tilings of the whole network.
//!
//! Under a cap on the peak, the cheapest cover of the operators is a shortest path. Lasting bytes
//! and work both add up along it, so it is found for several prices of one in the other.

use super::Tiling;
use super::grids::Choice;
use crate::estimate::Profile;
use crate::{Network, Region};

/// How many times the network's work it is worth to save its whole untiled peak in lasting bytes.
const PRICES: [f64; 6] = [0.01, 0.3, 1.5, 8.0, 50.0, 1e6];

/// Each cap lies at least this share under the last peak.
const CAP_STEP: u64 = 256;

/// The tilings that no other beats in both bytes and work, the untiled network first.
pub(super) fn combine(network: &Network, profile: &Profile, choices: &[Choice]) -> Vec<Tiling> {
    let untiled_bytes = profile.during.iter().copied().max().unwrap_or(0);
    let work: f64 = network.ops.iter().map(|op| op.cost.work as f64).sum();
    let mut found = Vec::new();
    for price in PRICES {
        let byte_price = price * work.max(1.0) / untiled_bytes.max(1) as f64;
        let mut edges = Edges::new(profile, choices, byte_price);
        let mut cap = untiled_bytes.checked_sub(1);
        while let Some(path) = cap.and_then(|cap| edges.cheapest(cap)) {
            cap = (path.peak_bytes - path.peak_bytes / CAP_STEP).checked_sub(1);
            found.push(path);
        }
    }
    found.sort_by_key(|path| (path.work, path.peak_bytes + path.lasting_bytes));
    let untiled =
        Tiling { regions: Vec::new(), peak_bytes: untiled_bytes, lasting_bytes: 0, work: 0 };
    let (mut least, mut tilings) = (untiled_bytes, vec![untiled]);
    for Path { choices, peak_bytes, lasting_bytes, work } in found {
        if peak_bytes + lasting_bytes < least {
            least = peak_bytes + lasting_bytes;
            tilings.push(Tiling { regions: regions(&choices), peak_bytes, lasting_bytes, work });
        }
    }
    tilings
}

/// The regions that keep the peak within `cap` for the least work.
pub(super) fn cheapest(profile: &Profile, choices: &[Choice], cap: u64) -> Option<Vec<Region>> {
    Some(regions(&Edges::new(profile, choices, 0.0).cheapest(cap)?.choices))
}

fn regions(from_the_last: &[&Choice]) -> Vec<Region> {
    from_the_last.iter().rev().map(|choice| choice.region.clone()).collect()
}

#[derive(Default)]
struct Path<'a> {
    /// From the last back.
    choices: Vec<&'a Choice>,
    peak_bytes: u64,
    lasting_bytes: u64,
    work: u64,
}

struct Edges<'a> {
    during: &'a [u64],
    /// For each run, its choices with their prices. Each is cheaper than the last, and higher.
    runs: Vec<Vec<(&'a Choice, f64)>>,
}

impl<'a> Edges<'a> {
    fn new(profile: &'a Profile, choices: &'a [Choice], byte_price: f64) -> Self {
        let mut sorted: Vec<_> = choices.iter().collect();
        sorted.sort_by_key(|it| (it.region.ops.end, it.region.ops.start, it.estimate.peak_bytes));
        let worthwhile = |run: &[&'a Choice]| {
            let mut kept: Vec<(&Choice, f64)> = Vec::new();
            for &choice in run {
                let estimate = &choice.estimate;
                let price =
                    estimate.work.max(0) as f64 + byte_price * estimate.lasting_bytes as f64;
                if kept.last().is_none_or(|&(_, least)| price < least) {
                    kept.push((choice, price));
                }
            }
            kept
        };
        let runs = sorted.chunk_by(|a, b| a.region.ops == b.region.ops).map(worthwhile).collect();
        Self { during: &profile.during, runs }
    }

    /// Caps must fall from call to call.
    fn cheapest(&mut self, cap: u64) -> Option<Path<'a>> {
        self.runs.retain_mut(|run| {
            run.truncate(run.partition_point(|(choice, _)| choice.estimate.peak_bytes <= cap));
            !run.is_empty()
        });
        let mut edges = self.runs.iter().flat_map(|run| run.last()).peekable();
        // For each position, the price of reaching it and the choice that ends there.
        let mut reached = vec![(0.0, None)];
        for (index, &bytes) in self.during.iter().enumerate() {
            let mut best = (if bytes <= cap { reached[index].0 } else { f64::INFINITY }, None);
            while let Some(&(choice, price)) =
                edges.next_if(|(it, _)| it.region.ops.end == index + 1)
            {
                let price = reached[choice.region.ops.start].0 + price;
                // Of equals the shortest wins, since its other operators run only once.
                if price <= best.0 {
                    best = (price, Some(choice));
                }
            }
            reached.push(best);
        }
        let (mut path, mut at) = (Path::default(), self.during.len());
        if reached[at].0 == f64::INFINITY {
            return None;
        }
        while at > 0 {
            let Some(choice @ Choice { region, estimate, .. }) = reached[at].1 else {
                at -= 1;
                path.peak_bytes = path.peak_bytes.max(self.during[at]);
                continue;
            };
            path.choices.push(choice);
            path.peak_bytes = path.peak_bytes.max(estimate.peak_bytes);
            path.lasting_bytes += estimate.lasting_bytes.max(0) as u64;
            path.work = path.work.saturating_add(estimate.work.max(0) as u64);
            at = region.ops.start;
        }
        Some(path)
    }
}
