//! Lower bounds where a tensor may also wait far.

use super::Offloading;
use crate::graph::{FarSpec, OpId};

impl Offloading<'_> {
    /// A peak that no plan is under, and the operator that proves it.
    pub fn peak_bound(&self) -> (u64, Option<OpId>) {
        let Some(capacity) = self.far.capacity else { return self.graph.floor() };
        let (alone, op) = self.plain.peak_bound();
        self.graph.floor().max((alone.saturating_sub(capacity), op))
    }

    /// A cost that every plan within `budget` adds.
    ///
    /// Each byte that is far at a pivot crosses the link twice. So the added cost is at least the
    /// repeats plus the drag on those bytes, and at least their time on the link less the graph's
    /// cost. Any mean of the two prices those bytes, and a cut bounds it.
    pub(super) fn cost_bound(&self, budget: u64) -> i128 {
        let FarSpec { link_cost_per_mib: link, drag_per_mib: drag, .. } = self.far;
        let total: i128 = self.graph.ops().iter().map(|op| i128::from(op.cost)).sum();
        // Each has the weights of the first and the second in the mean, and the price.
        let means = [(1, 0, drag / 2), (1, 0, 2 * drag)];
        let means = means.into_iter().chain([3, 1].map(|it| (it, 1, 2 * drag + 2 * link / it)));
        let bounds = means.map(|(first, second, price)| {
            let (first, second) = (i128::from(first), i128::from(second));
            (first * self.plain.cost_at_price(budget, price) - second * total) / (first + second)
        });
        bounds.fold(0, i128::max)
    }
}
