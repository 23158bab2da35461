//! The spanning tree on a graphics card, through wgpu.
//!
//! The card has a hierarchy of its own, but the same sums and the same order of edges, so its tree is
//! the CPU's. No kernel uses subgroups, or waits for another workgroup.

mod card;
mod frame;
mod launch;
mod layout;
mod stages;
#[cfg(test)]
mod tests;

use rayon::prelude::*;

pub use self::card::Card;
use self::frame::Frame;
use self::launch::Launcher;
use self::layout::Layout;
use self::stages::Stages;
use super::job::Job;
use super::{Edge, SpanningTree, order_ties};
use crate::metric::Ruler;
use crate::{Coordinate, Error, Points};

pub fn span<T: Coordinate>(
    card: &Card,
    points: Points<T>,
    job: &Job,
) -> Result<(SpanningTree, Ruler), Error> {
    let frame = Frame::new(points)?;
    let ruler = Ruler { metric: job.options.metric, scale: frame.scale };
    if points.count() == 1 {
        return Ok((SpanningTree::of_one_point(), ruler));
    }
    let stored = if frame.has_subnormals { size_of::<f64>() } else { size_of::<T>() };
    let layout =
        Layout::new(points.count(), points.dimensions(), job.options.k, stored, card.is_software);
    let launcher = Launcher::new(card, job, &layout)?;
    launcher.write("frame", &frame.for_kernels());
    launcher.write("bits", &frame.bits);
    if frame.has_subnormals {
        let scaled = points.coordinates().iter().map(|&value| value.into() * frame.scale);
        launcher.write_points(&scaled.collect::<Vec<f64>>());
    } else {
        launcher.write_points(points.coordinates());
    }

    let mut stages = Stages::new(launcher, ruler.sums_squares())?;
    stages.build(frame.bits.len())?;
    let search = stages.choose_search()?;
    stages.find_neighbours(search)?;
    stages.span(search)?;
    stages.sort(u64::BITS as usize)?;

    // Vulkan's square roots need not be the nearest floats, so the host takes them.
    let weights: Vec<f64> = stages.launcher.read("keys")?;
    let ends: Vec<u64> = stages.launcher.read("values")?;
    let edge = |(weight, ends): (f64, u64)| Edge {
        ends: [(ends >> 32) as u32, ends as u32],
        weight: ruler.distance(weight),
    };
    let mut edges: Vec<Edge> =
        weights.into_par_iter().zip(ends).take(points.count() - 1).map(edge).collect();
    order_ties(&mut edges);
    let mut core_distances = if layout.k > 1 { stages.cores()? } else { vec![0.0; points.count()] };
    core_distances.par_iter_mut().for_each(|core| *core = ruler.distance(*core));
    Ok((SpanningTree { edges, core_distances }, ruler))
}
