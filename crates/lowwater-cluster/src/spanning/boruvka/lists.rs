//! Finds least edges in the lists of neighbours, and among those kept from earlier rounds.
//!
//! Which way a point goes is hard to predict, and its neighbours may be far off in memory. So a
//! block of points takes each step together, in a loop with no branch, whose loads overlap.

use std::hint::select_unpredictable;

use rayon::prelude::*;

use super::forest::Target;
use super::round::{Round, keep};
use super::{Rank, interior};
use crate::spanning::bvh::sum;
use crate::spanning::coarse::Coarse;
use crate::spanning::packet::set_bits;
use crate::spanning::prefetch::prefetch;

/// The most points in a cell, which is a subtree whose points take each step together.
pub const CELL: usize = 512;

const CELLS_PER_TASK: usize = 16;

/// Returns the points of `cells` that could still win. Each then has a target that is an alien, or
/// none.
pub fn contenders(round: &Round, cells: &[usize]) -> Vec<Vec<u32>> {
    cells.par_chunks(CELLS_PER_TASK).map(|cells| contenders_among(round, cells)).collect()
}

fn contenders_among(round: &Round, cells: &[usize]) -> Vec<u32> {
    let (mut contenders, mut open) =
        (Vec::with_capacity(cells.len() * CELL), Vec::with_capacity(CELL));
    for &cell in cells {
        let node = &round.bvh.nodes[cell];
        open.clear();
        open.extend(node.start..node.end);
        if round.is_first() {
            contenders.extend_from_slice(&open);
        } else {
            round.narrow(&mut open);
            interior::narrow(round, cell, &mut open);
            contenders.extend_from_slice(&open);
            keep_those_without_edges(round, &mut open);
            round.narrow(&mut open);
        }
        for &position in &open {
            prefetch(round.neighbours.list(position as usize));
            prefetch(round.bvh.point(position as usize));
        }
        match (round.bvh.dimensions, round.bvh.ruler.sums_squares(), round.neighbours.has_cores) {
            (2, true, false) => glance_at_all::<2, false>(round, &mut open),
            (2, true, true) => glance_at_all::<2, true>(round, &mut open),
            (3, true, false) => glance_at_all::<3, false>(round, &mut open),
            (3, true, true) => glance_at_all::<3, true>(round, &mut open),
            _ => {}
        }
        open.iter().for_each(|&position| read_list(round, position as usize));
    }
    round.narrow(&mut contenders);
    contenders.shrink_to_fit();
    contenders
}

/// Leaves the points that need their lists. One whose edge still ends at an alien offers that.
fn keep_those_without_edges(round: &Round, open: &mut Vec<u32>) {
    // Beside atomic stores, the compiler would read these anew for each point.
    let (components, outlooks, radii) = (round.components, round.outlooks, &round.radii[..]);
    let (mut standing, mut count) = ([0; CELL], 0);
    keep(open, |position| {
        let (end, is_unlisted) = outlooks[position].end_or(position);
        let stands = components[end] != components[position];
        standing[count % CELL] = position as u32;
        count += usize::from(stands);
        !stands & !is_unlisted
    });
    for &position in &standing[..count] {
        radii[components[position as usize] as usize]
            .offer(outlooks[position as usize].floor.get());
    }
}

/// A bit for each entry of the list.
#[inline(always)]
fn listed_aliens(components: &[u32], position: usize, list: &[u32]) -> u16 {
    let component = components[position];
    let is_alien = |other: u32| u16::from(components[other as usize] != component);
    let (fours, rest) = list.as_chunks::<4>();
    let add = |bits: u16, &other: &u32| 2 * bits + is_alien(other);
    fours
        .iter()
        .rev()
        .fold(rest.iter().rev().fold(0, add), |bits, four| four.iter().rev().fold(bits, add))
}

/// Does what [`read_list`] would where the first alien clearly wins, or there is none, and leaves the
/// points that need a closer look.
#[inline(never)]
fn glance_at_all<const DIMENSIONS: usize, const HAS_CORES: bool>(
    round: &Round,
    open: &mut Vec<u32>,
) {
    // With one length for all, one check of an index serves them all.
    let (components, count) = (round.components, round.components.len());
    let points = &round.bvh.coordinates.as_chunks::<DIMENSIONS>().0[..count];
    let (outlooks, cores) = (&round.outlooks[..count], &round.neighbours.cores[..count]);
    let (neighbours, radii) = (round.neighbours, &round.radii[..]);
    let core_of = |position: usize| if HAS_CORES { cores[position] } else { 0.0 };

    // The first two aliens, for which the last entry stands in, and whether there is any.
    let mut entries = [([0; 2], false); CELL];
    let is_first = round.is_first();
    for (entries, &position) in entries.iter_mut().zip(&*open) {
        let list = neighbours.list(position as usize);
        let aliens = if is_first { 3 } else { listed_aliens(components, position as usize, list) };
        let entry = |bits: u16| list[(bits | 1 << (list.len() - 1)).trailing_zeros() as usize];
        *entries = ([entry(aliens), entry(aliens & aliens.wrapping_sub(1))], aliens != 0);
    }
    let mut entries = entries.iter().copied();
    keep(open, |position| {
        let ([first, next], has_aliens) = entries.next().unwrap_or_default();
        let length_to = |other| Coarse::of(sum(&points[position], &points[other as usize], true));
        let (length, next_length) = (length_to(first), length_to(next));
        let (core, other_core) = (core_of(position), core_of(first as usize));
        let floor = length.max(Coarse::of(core));
        let is_clear = (length < next_length)
            & ((other_core <= core) | (Coarse::of(other_core) < next_length));
        let weight =
            select_unpredictable(has_aliens, floor.max(Coarse::of(other_core)), Coarse::FAR);
        radii[components[position] as usize].offer(weight);
        let unsettled = select_unpredictable(has_aliens, Target::LISTED, Target::UNLISTED);
        let (floor, target) = select_unpredictable(is_clear, (weight, first), (floor, unsettled));
        outlooks[position].store(floor, target);
        has_aliens & !is_clear
    });
}

#[inline]
fn read_list(round: &Round, position: usize) {
    let (list, component) = (round.neighbours.list(position), round.components[position]);
    let aliens = u64::from(listed_aliens(round.components, position, list));
    let (mut least, mut floor) = (Rank::NO_EDGE, 0.0);
    // The last entry bounds the points that are not listed, so it counts even if it is no alien.
    for index in set_bits(aliens | 1 << (list.len() - 1)) {
        let edge = round.rank(position, list[index] as usize);
        // No edge from here on, listed or not, is shorter than this or weighs less than the floor.
        let length = Coarse::of(edge.length).least();
        floor = length.max(round.neighbours.cores[position]);
        if (floor, length) > (least.weight, least.length) {
            return round.settle(position, &least);
        }
        if aliens >> index & 1 == 1 && edge < least {
            least = edge;
        }
    }
    round.radii[component as usize].lower_to(Coarse::of(least.weight));
    let target = if aliens == 0 { Target::Unlisted } else { Target::Listed };
    round.outlooks[position].set(floor.min(least.weight), target);
}
