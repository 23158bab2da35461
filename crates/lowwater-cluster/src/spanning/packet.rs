//! Walks the tree for all the points of a leaf at once, one in each SIMD lane.

use fearless_simd::{f64x8, prelude::*};

use super::bvh::{Bvh, LANES, Node};

pub type Lanes<S> = f64x8<S>;

/// What a walk is for. Its methods must be inlined, to be compiled for the walk's instructions.
pub trait Visitor<S: Simd> {
    /// Whether `node` is of no use, however near.
    #[inline(always)]
    fn ignores(&self, _node: usize) -> bool {
        false
    }

    /// Whether any lane needs `node`, whose box is at these squared distances.
    fn enters(&mut self, node: usize, gaps: Lanes<S>) -> bool;

    /// Takes the squared distances to each point of a leaf. Those past its end mean nothing.
    fn scan(&mut self, leaf: &Node, distances: &[Lanes<S>; LANES]);
}

/// The points that search, with space that one walk leaves for the next.
pub struct Packet<'a, S: Simd> {
    simd: S,
    bvh: &'a Bvh,
    /// One for each dimension.
    coordinates: Vec<Lanes<S>>,
    waiting: Vec<usize>,
    /// About how many vector operations the walks have taken.
    pub work: usize,
}

impl<'a, S: Simd> Packet<'a, S> {
    #[inline(always)]
    pub fn new(simd: S, bvh: &'a Bvh) -> Self {
        let coordinates = vec![Lanes::splat(simd, 0.0); bvh.dimensions];
        Self { simd, bvh, coordinates, waiting: Vec::new(), work: 0 }
    }

    /// Shows `visitor` the tree, roughly from `home` outwards. Spare lanes repeat its last point.
    #[inline(always)]
    pub fn walk(&mut self, home: &Node, visitor: &mut impl Visitor<S>) {
        let bvh = self.bvh;
        for (lane, position) in lane_positions(home).into_iter().enumerate() {
            for (lanes, &value) in self.coordinates.iter_mut().zip(bvh.point(position)) {
                lanes[lane] = value;
            }
        }
        let mut index = 0;
        while !bvh.nodes[index].is_leaf() {
            let right = index + bvh.nodes[index].right as usize;
            index = self.descend(index, right, home.start < bvh.nodes[right].start);
        }
        let centre = bvh.point(home.positions().len() / 2 + home.start as usize);
        let (mut boxes, mut leaves) = (0, 0);
        loop {
            boxes += 1;
            if !visitor.ignores(index) && visitor.enters(index, self.gaps(index)) {
                let node = &bvh.nodes[index];
                if !node.is_leaf() {
                    let (axis, right) = (node.axis as usize, index + node.right as usize);
                    index = self.descend(index, right, centre[axis] <= bvh.bounds(right)[axis][0]);
                    continue;
                }
                leaves += 1;
                visitor.scan(node, &self.distances(node));
            }
            let Some(next) = self.waiting.pop() else { break };
            index = next;
        }
        self.work += boxes * (6 * bvh.dimensions + 40) + leaves * LANES * (3 * bvh.dimensions + 6);
    }

    /// Returns one child of `parent`, and leaves the other waiting.
    #[inline(always)]
    fn descend(&mut self, parent: usize, right: usize, goes_left: bool) -> usize {
        let (near, far) =
            std::hint::select_unpredictable(goes_left, (parent + 1, right), (right, parent + 1));
        self.waiting.push(far);
        near
    }

    /// Rounding is monotonic, so no point of the box has a lower squared distance than this.
    #[inline(always)]
    fn gaps(&self, node: usize) -> Lanes<S> {
        let mut sum = Lanes::splat(self.simd, 0.0);
        for (&lanes, &[low, high]) in self.coordinates.iter().zip(self.bvh.bounds(node)) {
            let gap = lanes - lanes.max(low).min(high);
            sum += gap * gap;
        }
        sum
    }

    #[inline(always)]
    fn distances(&self, leaf: &Node) -> [Lanes<S>; LANES] {
        let dimensions = self.coordinates.len();
        let points: [&[f64]; LANES] =
            std::array::from_fn(|index| &self.bvh.point(leaf.start as usize + index)[..dimensions]);
        let mut sums = [Lanes::splat(self.simd, 0.0); LANES];
        for (axis, &lanes) in self.coordinates.iter().enumerate() {
            for (sum, point) in sums.iter_mut().zip(points) {
                let difference = lanes - point[axis];
                *sum += difference * difference;
            }
        }
        sums
    }
}

/// The position in each lane of a leaf's packet.
#[inline(always)]
pub fn lane_positions(leaf: &Node) -> [usize; LANES] {
    std::array::from_fn(|lane| (leaf.start as usize + lane).min(leaf.end as usize - 1))
}

/// The indices of the bits that are set, from the lowest.
#[inline(always)]
pub fn set_bits(mut bits: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lowest = (bits != 0).then(|| bits.trailing_zeros() as usize);
        bits &= bits.wrapping_sub(1);
        lowest
    })
}
