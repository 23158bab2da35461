//! The bounding-volume hierarchy. It holds a scaled copy of the points, in its own order, and a
//! point's index there is its *position*.

pub mod build;
pub mod morton;
mod sketch;

use std::ops::Range;

use fearless_simd::{f64x8, prelude::*};

pub use self::sketch::Sketch;
use crate::metric::Ruler;

/// How many points search together, and how many are measured together.
pub const LANES: usize = 8;
/// The most points in a leaf.
const LEAF: usize = 4 * LANES;

/// Compiles `$body` apart for each sum, and for two and three dimensions, where its loops unroll.
macro_rules! unrolled {
    ($bvh:expr, |$dimensions:ident, $squares:ident| $body:expr) => {
        match ($bvh.dimensions, $bvh.ruler.sums_squares()) {
            ($dimensions @ 2, $squares @ true) => $body,
            ($dimensions @ 3, $squares @ true) => $body,
            ($dimensions, $squares @ true) => $body,
            ($dimensions, $squares @ false) => $body,
        }
    };
}
pub(super) use unrolled;

#[derive(Clone, Copy, Default)]
pub struct Node {
    pub start: u32,
    pub end: u32,
    /// How far on the right child is, or 0 in a leaf. The left child is the next node.
    pub right: u32,
    /// The dimension that parts the children.
    pub axis: u32,
    /// A search from above this coordinate starts on the right.
    pub border: f64,
}

impl Node {
    #[inline]
    pub fn positions(&self) -> Range<usize> {
        self.start as usize..self.end as usize
    }

    /// A leaf's points, in runs of at most [`LANES`] that lie close together.
    #[inline]
    pub fn runs(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        let end = self.end as usize;
        self.positions().step_by(LANES).map(move |start| start..end.min(start + LANES))
    }

    #[inline]
    pub fn is_leaf(&self) -> bool {
        self.right == 0
    }
}

pub struct Bvh {
    pub dimensions: usize,
    pub ruler: Ruler,
    /// The input row at each position.
    pub rows: Vec<u32>,
    /// Parents come before their children, and leaves in order of position.
    pub nodes: Vec<Node>,
    /// Each node's least and greatest coordinate in each dimension.
    pub bounds: Vec<[f64; 2]>,
    /// Padded, so that a full run can be read from any position.
    pub coordinates: Vec<f64>,
    pub sketch: Option<Sketch>,
}

impl Bvh {
    pub fn count(&self) -> usize {
        self.rows.len()
    }

    #[inline]
    pub fn point(&self, position: usize) -> &[f64] {
        &self.coordinates[position * self.dimensions..][..self.dimensions]
    }

    /// The one definition of distance. The SIMD searches do the same operations in the same order,
    /// with none fused, so every machine and every way of searching gets the same bits.
    #[inline(always)]
    pub fn between(&self, a: &[f64], b: &[f64]) -> f64 {
        unrolled!(self, |dimensions, squares| sum(&a[..dimensions], &b[..dimensions], squares))
    }

    /// The same to several points, whose sums need not wait for each other.
    #[inline(always)]
    pub fn between_each<S: Simd>(
        &self,
        simd: S,
        a: &[f64],
        mut others: [&[f64]; LANES],
    ) -> [f64; LANES] {
        unrolled!(self, |dimensions, squares| {
            let mut sums = f64x8::splat(simd, 0.0);
            others.iter_mut().for_each(|other| *other = &other[..dimensions]);
            for (axis, &value) in a[..dimensions].iter().enumerate() {
                let gaps = f64x8::from_fn(simd, |lane| others[lane][axis]) - value;
                sums += if squares { gaps * gaps } else { gaps.abs() };
            }
            sums.to_array()
        })
    }

    /// The same, between two positions.
    #[inline(always)]
    pub fn squared_distance(&self, a: usize, b: usize) -> f64 {
        unrolled!(self, |dimensions, squares| {
            let point = |position| &self.coordinates[position * dimensions..][..dimensions];
            sum(point(a), point(b), squares)
        })
    }

    /// Whether the position before this one has an equal point of a lower row, whose edges come
    /// before this one's.
    #[inline]
    pub fn follows_twin(&self, position: usize) -> bool {
        position > 0
            && self.point(position) == self.point(position - 1)
            && self.rows[position - 1] < self.rows[position]
    }

    /// The least subtree of `least` points or more on the way down to `point`.
    pub fn around(&self, point: &[f64], least: usize) -> Range<usize> {
        let mut index = 0;
        loop {
            let node = &self.nodes[index];
            index += if point[node.axis as usize] <= node.border { 1 } else { node.right as usize };
            if node.is_leaf() || self.nodes[index].positions().len() < least {
                return node.positions();
            }
        }
    }

    /// The largest subtrees of at most `most` points, in order of position.
    pub fn subtrees(&self, most: usize) -> Vec<usize> {
        let (mut found, mut waiting) = (Vec::new(), vec![0]);
        while let Some(index) = waiting.pop() {
            let node = self.nodes[index];
            if node.is_leaf() || node.positions().len() <= most {
                found.push(index);
            } else {
                waiting.extend([index + node.right as usize, index + 1]);
            }
        }
        found
    }

    pub fn runs(&self, subtree: usize) -> impl Iterator<Item = Range<usize>> {
        let end = self.nodes[subtree].end;
        let below = self.nodes[subtree..].iter().take_while(move |node| node.start < end);
        below.filter(|node| node.is_leaf()).flat_map(Node::runs)
    }

    /// The leaf that holds `position`.
    pub fn leaf_at(&self, position: usize) -> usize {
        self.nodes.partition_point(|node| node.start as usize <= position) - 1
    }

    /// A value for each node: `of_leaf` at the leaves, and `join` of the children's above them.
    pub fn summarise<V: Copy + Default + Send>(
        &self,
        of_leaf: impl Fn(Range<usize>) -> V + Sync,
        join: impl Fn(V, V) -> V + Sync,
    ) -> Vec<V> {
        let mut values = vec![V::default(); self.nodes.len()];
        summarise(&self.nodes, &mut values, &of_leaf, &join);
        values
    }
}

#[inline(always)]
pub fn sum(a: &[f64], b: &[f64], squares: bool) -> f64 {
    let differences = a.iter().zip(b).map(|(x, y)| x - y);
    differences.fold(0.0, |sum, gap| sum + if squares { gap * gap } else { gap.abs() })
}

fn summarise<V: Copy + Send>(
    nodes: &[Node],
    values: &mut [V],
    of_leaf: &(impl Fn(Range<usize>) -> V + Sync),
    join: &(impl Fn(V, V) -> V + Sync),
) {
    const NODES_FOR_ONE_THREAD: usize = 4096;
    let mut own = nodes.len();
    if own > NODES_FOR_ONE_THREAD {
        let right = nodes[0].right as usize;
        let (left_values, right_values) = values.split_at_mut(right);
        rayon::join(
            || summarise(&nodes[1..right], &mut left_values[1..], of_leaf, join),
            || summarise(&nodes[right..], right_values, of_leaf, join),
        );
        own = 1;
    }
    for (index, node) in nodes[..own].iter().enumerate().rev() {
        values[index] = match node.right as usize {
            0 => of_leaf(node.positions()),
            right => join(values[index + 1], values[index + right]),
        };
    }
}
