//! Finds least edges in the lists of neighbours, and among those kept from earlier rounds.
//!
//! Which way a point goes is hard to predict, and its neighbours may be far off in memory. So a
//! block of points takes each step together, in a loop with no branch, whose loads overlap.

use std::hint::select_unpredictable;
use std::ops::Range;

use rayon::prelude::*;

use super::Rank;
use super::forest::Target;
use super::round::{POINTS_PER_TASK, Round, keep};
use crate::spanning::bvh::sum;
use crate::spanning::coarse::Coarse;
use crate::spanning::packet::set_bits;
use crate::spanning::prefetch::prefetch;

const BLOCK: usize = 512;

/// Returns the points that could still win. Each then has a target that is an alien, or none.
pub fn contenders(round: &Round) -> Vec<Vec<u32>> {
    let count = round.components.len();
    let starts = (0..count).into_par_iter().step_by(POINTS_PER_TASK);
    starts.map(|start| contenders_among(round, start..count.min(start + POINTS_PER_TASK))).collect()
}

fn contenders_among(round: &Round, positions: Range<usize>) -> Vec<u32> {
    let (mut contenders, mut open) =
        (Vec::with_capacity(positions.len()), Vec::with_capacity(BLOCK));
    for start in positions.clone().step_by(BLOCK) {
        open.clear();
        open.extend(start as u32..positions.end.min(start + BLOCK) as u32);
        round.narrow(&mut open);
        contenders.extend_from_slice(&open);
        keep(&mut open, |position| needs_its_list(round, position));
        round.narrow(&mut open);
        for &position in &open {
            prefetch(round.neighbours.list(position as usize));
            prefetch(round.bvh.point(position as usize));
        }
        match (round.bvh.dimensions, round.bvh.ruler.sums_squares()) {
            (2, true) => glance_at_all::<2>(round, &mut open),
            (3, true) => glance_at_all::<3>(round, &mut open),
            _ => {}
        }
        open.iter().for_each(|&position| read_list(round, position as usize));
    }
    round.narrow(&mut contenders);
    contenders.shrink_to_fit();
    contenders
}

/// A point whose edge still ends at an alien offers that instead.
#[inline(always)]
fn needs_its_list(round: &Round, position: usize) -> bool {
    let (component, outlook) = (round.components[position], &round.outlooks[position]);
    let (end, is_unlisted) = outlook.end_or(position);
    let stands = round.components[end] != component;
    round.radii[component as usize].offer(select_unpredictable(
        stands,
        outlook.floor.get(),
        Coarse::FAR,
    ));
    !stands & !is_unlisted
}

/// A bit for each entry of the list.
#[inline(always)]
fn listed_aliens(round: &Round, position: usize) -> u16 {
    let (list, component) = (round.neighbours.list(position), round.components[position]);
    let is_alien = |other: u32| u16::from(round.components[other as usize] != component);
    let (fours, rest) = list.as_chunks::<4>();
    let add = |bits: u16, &other: &u32| 2 * bits + is_alien(other);
    fours
        .iter()
        .rev()
        .fold(rest.iter().rev().fold(0, add), |bits, four| four.iter().rev().fold(bits, add))
}

/// Leaves the points that need a closer look.
fn glance_at_all<const DIMENSIONS: usize>(round: &Round, open: &mut Vec<u32>) {
    let (points, _) = round.bvh.coordinates.as_chunks::<DIMENSIONS>();
    let mut aliens = [0; BLOCK];
    for (aliens, &position) in aliens.iter_mut().zip(&*open) {
        *aliens = listed_aliens(round, position as usize);
    }
    let mut aliens = aliens.iter().copied();
    keep(open, |position| {
        let length_to = |other: usize| sum(&points[position], &points[other], true);
        !glance(round, position, aliens.next().unwrap_or(0), length_to)
    });
}

/// Does what [`read_list`] would if the first alien clearly wins, or there is none, and says if so.
#[inline(always)]
fn glance(round: &Round, position: usize, aliens: u16, length_to: impl Fn(usize) -> f64) -> bool {
    let (list, cores) = (round.neighbours.list(position), &round.neighbours.cores);
    let entry = |bits: u16| list[(bits | 1 << (list.len() - 1)).trailing_zeros() as usize] as usize;
    let (first, next) = (entry(aliens), entry(aliens & aliens.wrapping_sub(1)));
    let [length, next_length] = [first, next].map(|other| Coarse::of(length_to(other)));
    let (core, other_core) = (cores[position], cores[first]);
    let floor = length.max(Coarse::of(core));
    let is_clear =
        (length < next_length) & ((other_core <= core) | (Coarse::of(other_core) < next_length));
    let weight = select_unpredictable(aliens == 0, Coarse::FAR, floor.max(Coarse::of(other_core)));
    round.radii[round.components[position] as usize].offer(weight);
    let unsettled = select_unpredictable(aliens == 0, Target::UNLISTED, Target::LISTED);
    let (floor, target) =
        select_unpredictable(is_clear, (weight, first as u32), (floor, unsettled));
    round.outlooks[position].store(floor, target);
    is_clear | (aliens == 0)
}

#[inline]
fn read_list(round: &Round, position: usize) {
    let (list, component) = (round.neighbours.list(position), round.components[position]);
    let aliens = u64::from(listed_aliens(round, position));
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
