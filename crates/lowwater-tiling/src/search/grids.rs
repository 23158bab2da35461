//! Tries grids on a run of operators.

use std::ops::Range;

use crate::estimate::{Estimate, Profile};
use crate::{Edges, Halo, Network, Padding, RANK, Region, Script, Shape, Target, Window};

/// How many tiles to try along an axis, in a rough look and in a close one.
const FEW_COUNTS: &[i64] = &[2, 4, 8, 16, 32];
const MANY_COUNTS: &[i64] = &[2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 19, 24, 28, 32, 40, 48, 64];

/// The most tiles in a region.
const MAX_TILES: i64 = 256;

/// The most moves in balancing one grid.
const MAX_MOVES: usize = 48;

/// A way to tile a run, and its figures.
pub(super) struct Choice {
    pub region: Region,
    pub estimate: Estimate,
    pub is_balanced: bool,
}

pub(super) struct Explorer<'a, T> {
    network: &'a Network,
    profile: &'a Profile,
    target: &'a mut T,
    /// A lower peak is of no use.
    floor_bytes: u64,
    pub instructions_left: i64,
    pub choices: Vec<Choice>,
}

impl<'a, T: Target> Explorer<'a, T> {
    pub fn new(network: &'a Network, profile: &'a Profile, target: &'a mut T, floor: u64) -> Self {
        Self {
            network,
            profile,
            target,
            floor_bytes: floor,
            instructions_left: 0,
            choices: Vec::new(),
        }
    }

    /// Strips along each axis, in the two styles that differ most.
    pub fn look_roughly(&mut self, run: &Range<usize>) {
        let mut styles = self.styles(run);
        styles.retain(|&(_, edges)| edges == Edges::CroppedIfStrided);
        for axis in self.axes(run) {
            for &style in &styles {
                self.climb(run, style, FEW_COUNTS.iter().map(|&count| along(&[(axis, count)])));
            }
        }
    }

    /// Strips and grids of two axes, in every style.
    pub fn look_closely(&mut self, run: &Range<usize>) {
        let axes = self.axes(run);
        for style in self.styles(run) {
            for (index, &axis) in axes.iter().enumerate() {
                self.climb(run, style, MANY_COUNTS.iter().map(|&count| along(&[(axis, count)])));
                for &inner in &axes[index + 1..] {
                    let squares =
                        (4..=32).map(|sum| along(&[(axis, sum - sum / 2), (inner, sum / 2)]));
                    self.climb(run, style, squares);
                }
            }
        }
    }

    /// Moves positions from the strip that holds the most to the one that holds the least. They
    /// differ in their halos, in the output that has piled up, and in the input that is still needed.
    pub fn balance(&mut self, region: &Region) {
        let mut cut = (0..RANK).filter(|&axis| region.grid[axis].len() > 1);
        let (Some(axis), None) = (cut.next(), cut.next()) else { return };
        let known = self.choices.iter_mut().find(|choice| choice.region == *region);
        let Some(choice) = known.filter(|choice| !choice.is_balanced) else { return };
        choice.is_balanced = true;
        let (mut region, mut estimate) = (region.clone(), choice.estimate.clone());
        let mut amount = (region.grid[axis][0] / 4).max(1);
        for _ in 0..MAX_MOVES {
            let (peaks, mut moved) = (&estimate.tile_peaks, region.clone());
            let strips = 0..peaks.len().min(region.grid[axis].len());
            let highest = strips.clone().max_by_key(|&strip| peaks[strip]).unwrap_or(0);
            let lowest = strips.min_by_key(|&strip| peaks[strip]).unwrap_or(0);
            moved.grid[axis][highest] -= amount;
            moved.grid[axis][lowest] += amount;
            let tried = (moved.grid[axis][highest] > 0).then(|| self.estimate(&moved)).flatten();
            match tried.filter(|tried| descending(&tried.tile_peaks) < descending(peaks)) {
                Some(better) => {
                    if better.peak_bytes < estimate.peak_bytes {
                        let (region, estimate) = (moved.clone(), better.clone());
                        self.choices.push(Choice { region, estimate, is_balanced: true });
                    }
                    (region, estimate) = (moved, better);
                }
                None if amount > 1 => amount /= 2,
                None => break,
            }
        }
    }

    fn axes(&self, run: &Range<usize>) -> Vec<usize> {
        (0..RANK).filter(|&axis| self.network.follow(run, axis).is_some()).collect()
    }

    fn shape(&self, run: &Range<usize>) -> Shape {
        self.network.tensors[self.network.ops[run.end - 1].writes[0]].shape
    }

    /// The styles that can make a difference to this run.
    fn styles(&self, run: &Range<usize>) -> Vec<(Halo, Edges)> {
        let rules = || self.network.ops[run.clone()].iter().flat_map(|op| &op.rule);
        let overlaps = |window: &Window| window.reach > window.stride;
        let has_halo = rules().skip(1).any(|rule| rule.windows.iter().any(overlaps));
        let has_choice = |is_strided: bool| {
            let padded = rules().filter(|rule| rule.padding == Padding::Same { is_zeros: true });
            padded.map(|rule| &rule.windows).any(|windows| {
                windows.iter().any(|window| window.reach > 1)
                    && windows.iter().any(|window| window.stride > 1) == is_strided
            })
        };
        let halos = [Some(Halo::Recomputed), has_halo.then_some(Halo::Kept)];
        let edges = [
            Some(Edges::CroppedIfStrided),
            has_choice(true).then_some(Edges::Padded),
            has_choice(false).then_some(Edges::Cropped),
        ];
        let with_edges = |halo| edges.into_iter().flatten().map(move |edges| (halo, edges));
        halos.into_iter().flatten().flat_map(with_edges).collect()
    }

    /// Tries ever finer grids, for as long as they save more than they add.
    fn climb(
        &mut self,
        run: &Range<usize>,
        (halo, edges): (Halo, Edges),
        grids: impl Iterator<Item = Shape>,
    ) {
        let shape = self.shape(run);
        let untiled = self.profile.during[run.clone()].iter().max();
        let (mut least, mut misses) = (untiled.map_or(0, |&bytes| bytes as i64), 0);
        for counts in grids.take_while(|counts| counts.iter().product::<i64>() <= MAX_TILES) {
            let grid = std::array::from_fn(|axis| evenly(shape[axis], counts[axis]));
            let region = Region { ops: run.clone(), grid, halo, edges };
            let Some(estimate) = self.estimate(&region) else { return };
            let is_last = estimate.peak_bytes <= self.floor_bytes
                || (0..RANK).any(|axis| counts[axis] > 1 && counts[axis] >= shape[axis]);
            let bytes = estimate.peak_bytes.max(self.floor_bytes) as i64 + estimate.lasting_bytes;
            misses = if bytes < least { 0 } else { misses + 1 };
            least = least.min(bytes);
            // A miss is kept too, since it may do better once it is balanced.
            self.choices.push(Choice { region, estimate, is_balanced: false });
            // The first grids of a run may lose to their halos, and rounding makes the rest uneven.
            if is_last || misses > 1 + usize::from(counts.iter().product::<i64>() <= 4) {
                return;
            }
        }
    }

    fn estimate(&mut self, region: &Region) -> Option<Estimate> {
        if self.instructions_left <= 0 {
            return None;
        }
        self.instructions_left -= region.ops.len() as i64;
        let script = Script::new(self.network, region)?;
        self.instructions_left -= script.instructions.len() as i64;
        Estimate::new(self.network, self.profile, &region.ops, &script, self.target)
    }
}

fn along(counts: &[(usize, i64)]) -> Shape {
    let mut all = [1; RANK];
    counts.iter().for_each(|&(axis, count)| all[axis] = count);
    all
}

/// The larger tiles come first, when the least output has piled up.
fn evenly(size: i64, count: i64) -> Vec<i64> {
    let count = count.min(size);
    (0..count).map(|tile| size / count + i64::from(tile < size % count)).collect()
}

fn descending(peaks: &[u64]) -> Vec<u64> {
    let mut peaks = peaks.to_vec();
    peaks.sort_unstable_by(|a, b| b.cmp(a));
    peaks
}
