//! Puts each item in turn at the lowest offset that is free, holes and windows included.

use super::occupancy::Occupancy;
use crate::arena::instance::{Bytes, Instance};
use crate::work::meter::Meter;

/// Packs the items in `order`, or returns `None` if `meter` runs out.
pub(super) fn pack(instance: &Instance, order: &[usize], meter: &mut Meter) -> Option<Vec<Bytes>> {
    pack_some(instance, order, |_| None, Bytes::MAX, meter).into_iter().collect()
}

/// Packs the pinned items and then the rest of `order`. Each tries its `wish` before the lowest
/// offset. Items that would pass `capacity`, or that `meter` does not reach, are left out.
pub(super) fn pack_some(
    instance: &Instance,
    order: &[usize],
    wish: impl Fn(usize) -> Option<Bytes>,
    capacity: Bytes,
    meter: &mut Meter,
) -> Vec<Option<Bytes>> {
    let items = &instance.items;
    let mut held = Occupancy::new(instance.sections);
    let mut offsets: Vec<_> = items.iter().map(|item| item.pin).collect();
    let (pinned, free): (Vec<usize>, Vec<usize>) =
        order.iter().partition(|&&index| items[index].pin.is_some());
    for index in pinned.into_iter().chain(free) {
        let item = &items[index];
        if item.pin.is_none() {
            let granted = wish(index).filter(|&offset| held.lowest_free(item, offset) == offset);
            let offset = granted.unwrap_or_else(|| held.lowest_free(item, 0));
            offsets[index] = Some(offset).filter(|offset| offset + item.size <= capacity);
        }
        if let Some(offset) = offsets[index] {
            held.add(item, offset);
        }
        if !meter.spend(std::mem::take(&mut held.work) as u64) {
            break;
        }
    }
    offsets
}
