//! Tiles for a runtime that can loop over them, and write each into its place.
//!
//! Such a runtime adds no operator for a tile and joins nothing, so a region may have any number
//! of tiles. It may also enlarge its images. Halos are always computed again.

use std::ops::Range;

use crate::{Span, Window};

/// The most layers of a region.
const MAX_LAYERS: usize = 128;
/// The least side of a tile.
const LEAST_SIDE: i64 = 4;

/// A tensor, as an image. One that is never cut has one pixel.
#[derive(Clone, Copy, Debug)]
pub struct Image {
    /// Its height and width.
    pub size: [i64; 2],
    /// The bytes of a pixel, over all channels and the batch.
    pub pixel_bytes: u64,
    /// Whether the whole of it lies outside the budget. Its parts do not.
    pub is_resident: bool,
    /// Whether it is needed after the last layer.
    pub is_output: bool,
}

/// How a layer's output follows an input along one axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    /// A window slides over it, and the layer can pad any side.
    Sliding(Window),
    /// Each position makes `factor`, which also read `halo` positions on either side.
    Enlarging {
        /// 1 or more.
        factor: i64,
        /// 0 or more.
        halo: i64,
    },
}

/// An operator.
#[derive(Clone, Debug)]
pub struct Layer {
    /// Images by index, each with its reach unless it is read whole. Only the first may enlarge.
    pub reads: Vec<(usize, Option<[Reach; 2]>)>,
    /// Exactly one, if it can be tiled.
    pub writes: Vec<usize>,
    /// The work of a pixel of that, if it can be tiled.
    pub work: Option<u64>,
}

/// Layers in the order in which they run, and their images.
#[derive(Clone, Debug)]
pub struct Chain {
    /// One that no layer writes is there from the start.
    pub images: Vec<Image>,
    /// A region is a run of these.
    pub layers: Vec<Layer>,
}

/// A run of layers of which only the last one's output is needed later.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Loop {
    /// Positions in the chain.
    pub layers: Range<usize>,
    /// What the budget leaves for one tile.
    pub room_bytes: u64,
    /// About the side of a tile that fits there.
    pub side: i64,
}

/// What one tile needs along one axis.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cut {
    /// By image, the part that is made or fetched.
    pub parts: Vec<Option<Span>>,
    /// By layer of the region and by read, the part that is read. It includes any padding.
    pub reads: Vec<Vec<Span>>,
}

impl Image {
    fn bytes(&self) -> u64 {
        if self.is_resident { 0 } else { (self.size[0] * self.size[1]) as u64 * self.pixel_bytes }
    }

    /// The part of `span` that is not padding.
    pub fn inside(&self, axis: usize, span: Span) -> Span {
        Span { start: span.start.max(0), end: span.end.min(self.size[axis]) }
    }
}

impl Chain {
    /// Works back from the `tile` of the region's output. `None` if a layer is not needed, or
    /// would read nothing but padding.
    pub fn cut(&self, layers: Range<usize>, axis: usize, tile: Span) -> Option<Cut> {
        let (mut parts, mut reads) = (vec![None; self.images.len()], Vec::new());
        parts[self.layers[layers.end - 1].writes[0]] = Some(tile);
        for layer in self.layers[layers].iter().rev() {
            let (needed, mut spans) = (parts[layer.writes[0]]?, Vec::new());
            for &(index, reach) in &layer.reads {
                let image = &self.images[index];
                let span = match reach.map(|reach| reach[axis]) {
                    None => Span { start: 0, end: image.size[axis] },
                    Some(Reach::Sliding(Window { reach, stride, before })) => Span {
                        start: needed.start * stride - before,
                        end: (needed.end - 1) * stride - before + reach,
                    },
                    Some(Reach::Enlarging { factor, halo }) => {
                        let (start, end) = (needed.start / factor, (needed.end - 1) / factor + 1);
                        let span =
                            image.inside(axis, Span { start: start - halo, end: end + halo });
                        let made = Span { start: span.start * factor, end: span.end * factor };
                        parts[layer.writes[0]] = Some(made);
                        span
                    }
                };
                let own = Some(image.inside(axis, span)).filter(|own| own.size() > 0)?;
                let old = parts[index].unwrap_or(own);
                parts[index] =
                    Some(Span { start: old.start.min(own.start), end: old.end.max(own.end) });
                spans.push(span);
            }
            reads.push(spans);
        }
        reads.reverse();
        Some(Cut { parts, reads })
    }

    /// Tiles of at most about `side` along one axis. Where it can, each starts in the same phase of
    /// every stride, so that those which touch no edge are alike.
    pub fn tiles(&self, layers: Range<usize>, axis: usize, side: i64) -> Vec<Span> {
        let size = self.images[self.layers[layers.end - 1].writes[0]].size[axis];
        let written =
            self.layers[layers].iter().map(|layer| self.images[layer.writes[0]].size[axis]);
        let period = (size / written.min().unwrap_or(size)).max(1);
        let period = if period <= side { period } else { 1 };
        let (periods, each) = ((size + period - 1) / period, side / period);
        let count = (periods + each - 1) / each;
        let edge = |at: i64| (((periods + count - 1) / count) * at * period).min(size);
        (0..count)
            .map(|at| Span { start: edge(at), end: edge(at + 1) })
            .filter(|it| it.size() > 0)
            .collect()
    }

    /// The regions that bring the peak within `budget` for the least work, by estimates. A layer
    /// that no region helps is left as it is.
    pub fn choose(&self, budget: u64) -> Vec<Loop> {
        let count = self.layers.len();
        let (mut born, mut last) = (vec![0; self.images.len()], vec![0; self.images.len()]);
        for (at, layer) in self.layers.iter().enumerate() {
            layer.writes.iter().for_each(|&image| (born[image], last[image]) = (at + 1, at + 1));
            layer.reads.iter().for_each(|&(image, _)| last[image] = at + 1);
        }
        // `born` and `last` count the layers that have run by then.
        let (mut before, mut too_wide) = (vec![0; count + 1], vec![0; count + 1]);
        for (index, image) in self.images.iter().enumerate() {
            last[index] = if image.is_output { count + 1 } else { last[index] };
            before[born[index]..last[index]].iter_mut().for_each(|bytes| *bytes += image.bytes());
        }
        let output_bytes = |at: usize| {
            self.layers[at].writes.iter().map(|&it| self.images[it].bytes()).sum::<u64>()
        };
        for at in 0..count {
            too_wide[at + 1] = too_wide[at] + u32::from(before[at] + output_bytes(at) > budget);
        }

        // For each prefix: the layers that are left too wide, the added work, and its last region.
        let mut best: Vec<(u32, f64, Option<Loop>)> = vec![(0, 0.0, None)];
        for end in 1..=count {
            let (left, work, _) = best[end - 1];
            let mut winner = (left + too_wide[end] - too_wide[end - 1], work, None);
            for start in (end.saturating_sub(MAX_LAYERS)..end).rev() {
                let layer = &self.layers[start];
                if layer.work.is_none() || start + 1 < end && last[layer.writes[0]] > end {
                    break;
                }
                let room = budget.checked_sub(before[start] + output_bytes(end - 1));
                let room =
                    room.filter(|_| too_wide[end] > too_wide[start] && best[start].0 <= winner.0);
                let Some((region, added)) = room.and_then(|room| self.fit(start..end, room, &last))
                else {
                    continue;
                };
                if (best[start].0, best[start].1 + added) < (winner.0, winner.1) {
                    winner = (best[start].0, best[start].1 + added, Some(region));
                }
            }
            best.push(winner);
        }
        let (mut regions, mut end) = (Vec::new(), count);
        while end > 0 {
            let region = best[end].2.take();
            end = region.as_ref().map_or(end - 1, |region| region.layers.start);
            regions.extend(region);
        }
        regions.reverse();
        regions
    }

    /// The largest tile that fits in the room, and about the work that such tiles add.
    fn fit(&self, layers: Range<usize>, room_bytes: u64, last: &[usize]) -> Option<(Loop, f64)> {
        let size = self.images[self.layers[layers.end - 1].writes[0]].size;
        let sides = std::iter::successors(Some(size[0].max(size[1])), |side| Some(side * 3 / 4));
        for side in sides.take_while(|&side| side >= LEAST_SIDE) {
            let [down, across] = [0, 1].map(|axis| {
                let start = (size[axis] - side).max(0) / 2;
                self.cut(layers.clone(), axis, Span { start, end: size[axis].min(start + side) })
            });
            let (down, across) = (down?.parts, across?.parts);
            let pixels = |image: usize| {
                down[image].zip(across[image]).map_or(0, |(y, x)| (y.size() * x.size()) as u64)
            };
            let bytes = |image: usize| pixels(image) * self.images[image].pixel_bytes;
            let made: u64 =
                self.layers[layers.clone()].iter().map(|layer| bytes(layer.writes[0])).sum();
            let mut live = (0..self.images.len()).map(bytes).sum::<u64>() - made;
            let tiles = size.map(|size| (size as f64 / side as f64).ceil()).iter().product::<f64>();
            let (mut peak, mut added) = (0, 0.0);
            for (at, layer) in layers.clone().zip(&self.layers[layers.clone()]) {
                let (output, mut dying) =
                    (layer.writes[0], Vec::from_iter(layer.reads.iter().map(|it| it.0)));
                live += bytes(output);
                peak = peak.max(live);
                dying.sort_unstable();
                dying.dedup();
                live -= dying.into_iter().filter(|&it| last[it] == at + 1).map(bytes).sum::<u64>();
                let whole = self.images[output].size.iter().product::<i64>() as f64;
                added += (tiles * pixels(output) as f64 - whole).max(0.0) * layer.work? as f64;
            }
            if peak <= room_bytes {
                // Copying in and out is work too.
                let copied = (size[0] * size[1]) as f64
                    * self.images[self.layers[layers.end - 1].writes[0]].pixel_bytes as f64;
                return Some((Loop { layers, room_bytes, side }, added + copied));
            }
        }
        None
    }
}
