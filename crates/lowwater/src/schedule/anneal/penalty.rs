//! What going over the budget costs. Each zone of the schedule has its own price.
//!
//! One price on the peak would see no gain until all of the equally high steps came down together.

use std::ops::RangeInclusive;

use super::Scale;
use crate::schedule::timeline::{MAX_ZONES, Timeline};
use crate::work::random::Random;

/// Prices fall more slowly than they rise, so that all zones are often within the budget at once.
const RISE: f64 = 1.05;
const FALL: f64 = 1.0075;

#[derive(Clone)]
pub(super) struct Penalty {
    pub budget: i64,
    /// Any excess counts as this many bytes more, so that a sliver is not left over the budget.
    toll: f64,
    least_price: f64,
    most_price: f64,
    prices: [f64; MAX_ZONES],
    /// Each zone's peak, as last observed.
    peaks: [i64; MAX_ZONES],
    pub total: f64,
}

impl Penalty {
    pub fn new(budget: i64, scale: Scale, heat: f64) -> Self {
        Self {
            budget,
            toll: scale.bytes / 10.0,
            least_price: 0.4 * scale.price / heat.max(1.0).sqrt(),
            most_price: 1000.0 * scale.price,
            prices: [scale.price; MAX_ZONES],
            peaks: [0; MAX_ZONES],
            total: 0.0,
        }
    }

    fn charge(&self, price: f64, peak: i64) -> f64 {
        if peak > self.budget { price * ((peak - self.budget) as f64 + self.toll) } else { 0.0 }
    }

    pub fn of(&self, timeline: &Timeline) -> f64 {
        if timeline.peak() <= self.budget {
            return 0.0;
        }
        timeline.zone_peaks().zip(self.prices).map(|(peak, price)| self.charge(price, peak)).sum()
    }

    pub fn observe(&mut self, timeline: &Timeline) {
        self.peaks.iter_mut().zip(timeline.zone_peaks()).for_each(|(old, new)| *old = new);
        self.total = self.of(timeline);
    }

    /// The most that freeing `bytes` all through `zones` could save.
    pub fn relief(&self, zones: RangeInclusive<usize>, bytes: i64) -> f64 {
        if self.total == 0.0 {
            return 0.0;
        }
        let saved = |zone: usize| {
            let (price, peak) = (self.prices[zone], self.peaks[zone]);
            self.charge(price, peak) - self.charge(price, peak - bytes)
        };
        zones.map(saved).sum()
    }

    /// A zone that is over the budget, drawn by its share of the penalty.
    pub fn draw_zone(&self, random: &mut Random) -> Option<usize> {
        let mut left = self.total * random.below(1 << 20) as f64 / f64::from(1 << 20);
        self.prices.iter().zip(self.peaks).position(|(&price, peak)| {
            left -= self.charge(price, peak);
            left < 0.0
        })
    }

    pub fn price(&self, zone: usize) -> f64 {
        self.prices[zone]
    }

    /// Raises the price in each zone that is over the budget.
    pub fn raise(&mut self) {
        for (price, _) in self.prices.iter_mut().zip(self.peaks).filter(|z| z.1 > self.budget) {
            *price = (*price * RISE).min(self.most_price);
        }
    }

    pub fn lower(&mut self) {
        self.prices.iter_mut().for_each(|price| *price = (*price / FALL).max(self.least_price));
    }
}
