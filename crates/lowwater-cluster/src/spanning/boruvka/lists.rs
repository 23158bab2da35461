//! Finds least edges in the lists of neighbours, and among those kept from earlier rounds.

use std::ops::Range;

use rayon::prelude::*;

use super::Rank;
use super::forest::Target;
use super::round::{POINTS_PER_TASK, Round};
use crate::spanning::coarse::Coarse;
use crate::spanning::packet::set_bits;

/// Returns the points that could still win. Each then has a target that is an alien, or none.
pub fn contenders(round: &Round) -> Vec<Vec<u32>> {
    let count = round.components.len();
    let starts = (0..count).into_par_iter().step_by(POINTS_PER_TASK);
    starts.map(|start| contenders_among(round, start..count.min(start + POINTS_PER_TASK))).collect()
}

fn contenders_among(round: &Round, positions: Range<usize>) -> Vec<u32> {
    let mut contenders = Vec::new();
    for position in positions {
        let (component, outlook) = (round.components[position], &round.outlooks[position]);
        if round.may_win(component, outlook) {
            match outlook.target() {
                Target::At(target) if round.components[target] != component => {
                    round.radii[component as usize].lower_to(outlook.floor.get());
                }
                Target::Unlisted => {}
                _ => read_list(round, position),
            }
            contenders.push(position as u32);
        }
    }
    round.narrow(&mut contenders);
    contenders.shrink_to_fit();
    contenders
}

#[inline]
fn read_list(round: &Round, position: usize) {
    let (list, component) = (round.neighbours.list(position), round.components[position]);
    let is_alien = |other: u32| u64::from(round.components[other as usize] != component);
    let aliens = list.iter().rev().fold(0, |bits, &other| 2 * bits + is_alien(other));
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
