//! The single-linkage hierarchy of a spanning tree, and flat cuts of it.

use crate::Edge;

/// The label of a point that is in no cluster.
pub const NOISE: i32 = -1;

/// A binary tree over `n` points. Nodes `0..n` are the points, and node `n + i` is merge `i`.
///
/// ```
/// use lowwater_cluster::{Dendrogram, Options, Points, spanning_tree};
///
/// let tree = spanning_tree(Points::new(&[0.0, 7.0, 1.0, 9.0], 1)?, &Options::default())?;
/// let dendrogram = Dendrogram::new(&tree.edges);
/// assert_eq!(dendrogram.parents(), [4, 5, 4, 5, 6, 6]);
/// assert_eq!(dendrogram.heights(), [0.0, 0.0, 0.0, 0.0, 1.0, 2.0, 6.0]);
/// assert_eq!(dendrogram.merges()[2].size, 4);
/// # Ok::<(), lowwater_cluster::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
pub struct Dendrogram {
    merges: Vec<Merge>,
}

/// Two nodes become one. It is a row of SciPy's linkage matrix.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Merge {
    /// The nodes, the lower first.
    pub children: [u32; 2],
    /// The weight of the edge that joins them.
    pub height: f64,
    /// How many points they hold together.
    pub size: u32,
}

impl Dendrogram {
    /// `edges` are those of a [`SpanningTree`](crate::SpanningTree), in its order.
    pub fn new(edges: &[Edge]) -> Self {
        let count = edges.len() as u32 + 1;
        let mut components = Components::new(count);
        let mut nodes: Vec<u32> = (0..count).collect();
        let merge = |(edge, node): (&Edge, u32)| {
            let roots = edge.ends.map(|end| components.root(end));
            let [a, b] = roots.map(|root| nodes[root as usize]);
            let root = components.join(roots);
            nodes[root as usize] = node;
            let size = components.size(root);
            Merge { children: [a.min(b), a.max(b)], height: edge.weight, size }
        };
        Self { merges: edges.iter().zip(count..).map(merge).collect() }
    }

    /// How many points there are.
    pub fn points(&self) -> usize {
        self.merges.len() + 1
    }

    /// The merges, by rising height.
    pub fn merges(&self) -> &[Merge] {
        &self.merges
    }

    /// The parent of each node but the last, which is the root.
    pub fn parents(&self) -> Vec<u32> {
        let mut parents = vec![0; 2 * self.merges.len()];
        for (merge, node) in self.merges.iter().zip(self.points() as u32..) {
            merge.children.iter().for_each(|&child| parents[child as usize] = node);
        }
        parents
    }

    /// The height of each node. A point's is 0.
    pub fn heights(&self) -> Vec<f64> {
        let merges = self.merges.iter().map(|merge| merge.height);
        std::iter::repeat_n(0.0, self.points()).chain(merges).collect()
    }
}

/// Labels the parts that a spanning tree's edges lighter than `distance` hold together, in the order
/// of their first rows. A part of fewer than `min_size` points is [`NOISE`]. This is DBSCAN*.
///
/// ```
/// use lowwater_cluster::{NOISE, Options, Points, cut, spanning_tree};
///
/// let tree = spanning_tree(Points::new(&[0.0, 7.0, 1.0, 9.0], 1)?, &Options::default())?;
/// assert_eq!(cut(&tree.edges, 3.0, 2), [0, 1, 0, 1]);
/// assert_eq!(cut(&tree.edges, 2.0, 2), [0, NOISE, 0, NOISE]);
/// # Ok::<(), lowwater_cluster::Error>(())
/// ```
pub fn cut(edges: &[Edge], distance: f64, min_size: usize) -> Vec<i32> {
    let count = edges.len() as u32 + 1;
    let mut components = Components::new(count);
    for edge in edges.iter().filter(|edge| edge.weight < distance) {
        let roots = edge.ends.map(|end| components.root(end));
        components.join(roots);
    }
    let part = |row| {
        let root = components.root(row);
        (components.size(root) as usize >= min_size).then_some(root)
    };
    number_groups((0..count).map(part), count as usize).0
}

/// Gives each row's group, which is below `limit`, a label in the order of first rows, so that
/// labels do not depend on which of several equal edges a tree has. Also returns each label's group.
pub(crate) fn number_groups(
    rows: impl Iterator<Item = Option<u32>>,
    limit: usize,
) -> (Vec<i32>, Vec<u32>) {
    let (mut labels, mut groups) = (vec![NOISE; limit], Vec::new());
    let mut label = |group: u32| {
        let label = &mut labels[group as usize];
        if *label == NOISE {
            *label = groups.len() as i32;
            groups.push(group);
        }
        *label
    };
    (rows.map(|group| group.map_or(NOISE, &mut label)).collect(), groups)
}

/// Union-find. A root holds its component's size, negated, and any other point its parent.
pub(crate) struct Components(Vec<i32>);

impl Components {
    pub fn new(count: u32) -> Self {
        Self(vec![-1; count as usize])
    }

    pub fn root(&mut self, mut point: u32) -> u32 {
        while let Ok(parent) = u32::try_from(self.0[point as usize]) {
            let Ok(grandparent) = u32::try_from(self.0[parent as usize]) else { return parent };
            self.0[point as usize] = grandparent as i32;
            point = grandparent;
        }
        point
    }

    fn size(&self, root: u32) -> u32 {
        self.0[root as usize].unsigned_abs()
    }

    pub fn join(&mut self, [a, b]: [u32; 2]) -> u32 {
        let (large, small) = if self.size(a) < self.size(b) { (b, a) } else { (a, b) };
        self.0[large as usize] += self.0[small as usize];
        self.0[small as usize] = large as i32;
        large
    }
}
