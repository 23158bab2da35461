//! Finds least edges in the lists of neighbours, and among those kept from earlier rounds.

use rayon::prelude::*;

use super::Rank;
use super::forest::Target;
use super::round::{POINTS_PER_TASK, Round};
use crate::spanning::coarse::Coarse;

/// Afterwards, each point that could still win has a target that is an alien, or none.
pub fn offer_all(round: &Round) {
    let Round { components, outlooks, .. } = round;
    let points = components.par_iter().zip(*outlooks).enumerate().with_min_len(POINTS_PER_TASK);
    points.for_each(|(position, (&component, outlook))| {
        if !round.may_win(component, outlook) {
            return;
        }
        match outlook.target() {
            Target::At(target) if components[target] != component => {
                round.radii[component as usize].lower_to(outlook.floor.get());
            }
            Target::Unlisted => {}
            _ => read_list(round, position),
        }
    });
}

#[inline]
fn read_list(round: &Round, position: usize) {
    let (component, cores) = (round.components[position], &round.neighbours.cores);
    let list = round.neighbours.list(position);
    let mut least = Rank::NO_EDGE;
    // The least rank that any point from here on, listed or not, can have.
    let rest = |length: f64| {
        let length = Coarse::of(length).least();
        (length.max(cores[position]), length)
    };
    let mut aliens = 0;
    for (index, &other) in list.iter().enumerate() {
        aliens |= u64::from(round.components[other as usize] != component) << index;
    }
    // The last entry bounds the points that are not listed, so it is measured in any case.
    let mut floor = (0.0, 0.0);
    for index in crate::spanning::packet::set_bits(aliens | 1 << (list.len() - 1)) {
        let length = round.bvh.squared_distance(position, list[index] as usize);
        floor = rest(length);
        if floor > (least.weight, least.length) {
            return round.settle(position, &least);
        }
        let rank = Rank::new(cores, position, list[index] as usize, length);
        if aliens >> index & 1 == 1 && rank < least {
            least = rank;
        }
    }
    round.radii[component as usize].lower_to(Coarse::of(least.weight));
    let target = if aliens == 0 { Target::Unlisted } else { Target::Listed };
    round.outlooks[position].set(floor.0.min(least.weight), target);
}
