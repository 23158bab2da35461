//! Packings that are quick to find and prove nothing.

mod climb;
mod first_fit;
mod occupancy;
mod skyline;
mod span_tree;

pub(super) use climb::{Climber, Method};

use super::instance::{Bytes, Instance, Item};
use crate::work::meter::Meter;
use span_tree::SpanTree;

/// What earns an item an early turn.
#[derive(Clone, Copy)]
pub(super) enum Trait {
    Size,
    Area,
    Length,
    /// The load of the fullest section that it is live in, and then its length.
    Crowding,
}

impl Trait {
    pub const ALL: [Self; 4] = [Self::Size, Self::Area, Self::Length, Self::Crowding];

    /// Above 0, and higher for an earlier turn. `noise` is a factor near 1.
    pub fn merit(self, item: &Item, peak_load: Bytes, noise: f64) -> f64 {
        let (length, size) = (item.span().len() as f64, item.size as f64);
        match self {
            Self::Size => (size + length * 1e-6) * noise,
            Self::Area => size * length * noise,
            Self::Length => (length + size * 1e-12) * noise,
            Self::Crowding => peak_load as f64 + length * noise,
        }
    }
}

/// The indices of `merits`, from the highest down.
fn ranking(merits: impl Iterator<Item = f64>) -> Vec<usize> {
    // The bits of positive floats sort as the floats do.
    let mut keys: Vec<_> = merits.map(|merit| !merit.to_bits()).zip(0..).collect();
    keys.sort_unstable();
    keys.into_iter().map(|(_, index)| index).collect()
}

fn ranking_by(instance: &Instance, favoured: Trait) -> Vec<usize> {
    ranking(instance.items.iter().map(|item| favoured.merit(item, 0, 1.0)))
}

/// A packing, whatever the size of the instance and the state of `meter`. If the skyline's is above
/// `goal`, first fit gets a turn.
pub(super) fn opening(instance: &Instance, goal: Bytes, meter: &mut Meter) -> Vec<Bytes> {
    let order = ranking_by(instance, Trait::Area);
    let (offsets, work) = skyline::pack(instance, &SpanTree::new(instance), &order);
    meter.spend(work);
    if instance.height(&offsets) <= goal {
        return offsets;
    }
    first_fit::pack(instance, &ranking_by(instance, Trait::Size), meter)
        .filter(|other| instance.height(other) < instance.height(&offsets))
        .unwrap_or(offsets)
}

/// The packing in which items take their hints where they can. `None` if there are no hints.
pub(super) fn hinted(instance: &Instance, meter: &mut Meter) -> Option<Vec<Bytes>> {
    instance.items.iter().find_map(|item| item.hint)?;
    // Rounding every offset of a packing down to the grain leaves it a packing.
    let wish = |index: usize| instance.items[index].hint.map(|hint| hint - hint % instance.grain);
    let mut order = ranking_by(instance, Trait::Size);
    order.sort_by_key(|&index| wish(index).unwrap_or(Bytes::MAX));
    first_fit::pack_some(instance, &order, wish, Bytes::MAX, meter).into_iter().collect()
}

/// Offsets for as many bytes of items as it can fit within `capacity`, around the pinned ones.
pub(super) fn fill(instance: &Instance, capacity: Bytes, meter: &mut Meter) -> Vec<Option<Bytes>> {
    let brevity = |item: &Item| item.size as f64 / item.span().len() as f64;
    let orders = [ranking(instance.items.iter().map(brevity)), ranking_by(instance, Trait::Size)];
    let bytes = |offsets: &[Option<Bytes>]| -> Bytes {
        instance.items.iter().zip(offsets).filter_map(|(item, at)| at.map(|_| item.size)).sum()
    };
    let [brief, large] =
        orders.map(|order| first_fit::pack_some(instance, &order, |_| None, capacity, meter));
    if bytes(&brief) > bytes(&large) { brief } else { large }
}
