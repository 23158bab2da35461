//! The exact medoid, from the mean distances of only a few points.
//!
//! A point's mean distance to the others has two cheap lower bounds. It is convex, so it lies above
//! its tangent plane at every point already tried, which is tight in few dimensions. And by Hölder's
//! inequality it is at least `E[d²]^1.5 / E[d⁴]^0.5`, which is tight in many, where distances are
//! all alike. Points are tried by rising bound, until no other can be better.

use std::sync::atomic::AtomicBool;

use crate::Error;
use crate::error::heed;

/// A bound must beat the best by this share, which is far more than its rounding error.
const SLACK: f64 = 1e-9;
/// After this many planes that rule out at most one point each, only one try in as many has a plane.
const PATIENCE: usize = 16;
const LANES: usize = 8;

/// Weighted points around the origin.
pub struct Cloud {
    coordinates: Vec<f64>,
    dimensions: usize,
    /// They add up to 1.
    weights: Vec<f64>,
}

impl Cloud {
    /// `offsets` are from the points' mean, row after row.
    pub fn new(mut offsets: Vec<f64>, mut weights: Vec<f64>) -> Self {
        // Fourth powers must neither overflow nor vanish.
        let scale = offsets.iter().fold(f64::MIN_POSITIVE, |most, x| most.max(x.abs()));
        offsets.iter_mut().for_each(|x| *x /= scale);
        let total: f64 = weights.iter().sum();
        weights.iter_mut().for_each(|weight| *weight /= total);
        Self { dimensions: offsets.len() / weights.len(), coordinates: offsets, weights }
    }

    /// The index of the point with the least mean distance to the others.
    pub fn medoid(&self, cancel: Option<&AtomicBool>) -> Result<usize, Error> {
        let mut open: Vec<(usize, f64)> =
            self.first_bounds(cancel)?.into_iter().enumerate().collect();
        let (mut best, mut fruitless) = ((f64::INFINITY, 0), 0usize);
        while let Some(at) = (0..open.len()).min_by(|&a, &b| open[a].1.total_cmp(&open[b].1)) {
            heed(cancel)?;
            let ((index, _), before) = (open.swap_remove(at), open.len());
            // A plane costs twice what the mean does, and on a sphere it rules out nothing.
            let wants_plane = fruitless < PATIENCE || fruitless.is_multiple_of(PATIENCE);
            let mut slope = vec![0.0; if wants_plane { self.dimensions } else { 0 }];
            let mean = self.mean_distance(self.point(index), &mut slope);
            if (mean, index) < best {
                best = (mean, index);
            }
            let intercept = mean - dot(&slope, &self.point(index)[..slope.len()]);
            open.retain_mut(|(other, bound)| {
                if wants_plane {
                    *bound = bound.max(intercept + dot(&slope, self.point(*other)));
                }
                *bound <= best.0 * (1.0 + SLACK)
            });
            fruitless = if open.len() + 1 < before { 0 } else { fruitless + 1 };
        }
        Ok(best.1)
    }

    fn point(&self, index: usize) -> &[f64] {
        &self.coordinates[index * self.dimensions..][..self.dimensions]
    }

    fn weighted(&self) -> impl Iterator<Item = (&[f64], f64)> {
        self.coordinates.chunks_exact(self.dimensions).zip(self.weights.iter().copied())
    }

    /// The mean distance from `x`, whose gradient there is added to `slope` unless that is empty.
    fn mean_distance(&self, x: &[f64], slope: &mut [f64]) -> f64 {
        let mut mean = 0.0;
        for (y, weight) in self.weighted() {
            let distance = sum_pairs(x, y, |x, y| (x - y) * (x - y)).sqrt();
            if distance > 0.0 {
                mean += weight * distance;
                let pull = weight / distance;
                slope.iter_mut().zip(x).zip(y).for_each(|((sum, x), y)| *sum += pull * (x - y));
            }
        }
        mean
    }

    /// Hölder's bound for each point, from moments, unless those cost more than all the distances.
    fn first_bounds(&self, cancel: Option<&AtomicBool>) -> Result<Vec<f64>, Error> {
        let (count, dimensions) = (self.weights.len(), self.dimensions);
        if count <= dimensions {
            return Ok(vec![0.0; count]);
        }
        // The means of y, of q = |y|², of q², of q y, and of the lower triangle of y yᵀ.
        let (mut mean_y, mut mean_q, mut mean_qq) = (vec![0.0; dimensions], 0.0, 0.0);
        let mut mean_qy = mean_y.clone();
        let mut mean_yy: Vec<Vec<f64>> = (1..=dimensions).map(|width| vec![0.0; width]).collect();
        for (y, weight) in self.weighted() {
            heed(cancel)?;
            let q = dot(y, y);
            (mean_q, mean_qq) = (mean_q + weight * q, mean_qq + weight * q * q);
            add_scaled(&mut mean_y, weight, y);
            add_scaled(&mut mean_qy, weight * q, y);
            mean_yy.iter_mut().zip(y).for_each(|(row, own)| add_scaled(row, weight * own, y));
        }
        let bound = |(x, _): (&[f64], f64)| {
            heed(cancel)?;
            let (p, along) = (dot(x, x), dot(x, &mean_y));
            let term =
                |(i, row): (usize, &Vec<f64>)| x[i] * (2.0 * dot(row, &x[..=i]) - row[i] * x[i]);
            let spread: f64 = mean_yy.iter().enumerate().map(term).sum();
            let second = p + mean_q - 2.0 * along;
            let fourth =
                p * (p + 2.0 * mean_q) + mean_qq + 4.0 * (spread - dot(x, &mean_qy) - p * along);
            Ok(if second > 0.0 && fourth > 0.0 { second * (second / fourth).sqrt() } else { 0.0 })
        };
        self.weighted().map(bound).collect()
    }
}

fn add_scaled(sums: &mut [f64], factor: f64, values: &[f64]) {
    sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += factor * value);
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    sum_pairs(a, b, |a, b| a * b)
}

/// Keeps several sums, so that the compiler may use SIMD without changing their order.
fn sum_pairs(a: &[f64], b: &[f64], term: impl Fn(f64, f64) -> f64) -> f64 {
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<LANES>(), b.as_chunks::<LANES>());
    let mut sums = [0.0; LANES];
    for (a, b) in a.iter().zip(b) {
        (0..LANES).for_each(|lane| sums[lane] += term(a[lane], b[lane]));
    }
    a_rest.iter().zip(b_rest).fold(sums.iter().sum(), |sum, (&a, &b)| sum + term(a, b))
}
