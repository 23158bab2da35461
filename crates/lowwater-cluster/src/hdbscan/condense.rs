//! The hierarchy with only the splits that leave two or more parts large enough to be clusters.

use crate::Dendrogram;

/// How clusters split, and where each point leaves them, as the distance falls.
///
/// All edges of one weight are cut at once, so a split may have any number of parts, and the tree
/// is the same for every minimum spanning tree of the points.
#[derive(Clone, Debug, PartialEq)]
pub struct CondensedTree {
    /// The root is first, and a parent comes before its children.
    pub clusters: Vec<Cluster>,
    /// For each point, the last cluster that holds it.
    pub homes: Vec<u32>,
    /// For each point, the distance below which it is in no cluster.
    pub exits: Vec<f64>,
}

/// A node of a [`CondensedTree`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Cluster {
    /// The cluster that it split from. The root has none.
    pub parent: Option<u32>,
    /// The distance of that split. The root's is infinite.
    pub birth: f64,
    /// The distance at which it splits or dissolves.
    pub death: f64,
    /// How many points it has at its birth.
    pub size: u32,
    /// How many it still has at its death.
    pub last_size: u32,
    /// Its size, integrated over the inverse distance. Infinite if it lasts to distance 0.
    pub stability: f64,
}

/// What a merge is to the condensed tree.
#[derive(Clone, Copy)]
enum Role {
    /// It holds all that is left of its cluster.
    Whole,
    /// It is as high as its parent, so it only holds some of the parts of one cut.
    Parts { is_split: bool },
    /// Its points left their cluster at the height of this merge.
    Left { at: u32 },
}

impl CondensedTree {
    /// Condenses `dendrogram`. `min_cluster_size` is at least 2.
    pub(super) fn new(dendrogram: &Dendrogram, min_cluster_size: usize) -> Self {
        let (count, merges) = (dendrogram.points(), dendrogram.merges());
        let root = Cluster::born(None, f64::INFINITY, count as u32);
        let mut tree =
            Self { clusters: vec![root], homes: vec![0; count], exits: vec![0.0; count] };
        let large_parts = count_large_parts(dendrogram, min_cluster_size);
        let mut roles = vec![(0, Role::Whole); merges.len()];
        for (index, merge) in merges.iter().enumerate().rev() {
            let (home, role) = roles[index];
            let (is_split, at) = match role {
                Role::Whole => {
                    tree.clusters[home as usize].last_until(merge.height, merge.size);
                    (large_parts[index] > 1, index as u32)
                }
                Role::Parts { is_split } => (is_split, index as u32),
                Role::Left { at } => (false, at),
            };
            for child in merge.children.map(|child| child as usize) {
                let Some(child) = child.checked_sub(count) else {
                    (tree.homes[child], tree.exits[child]) = (home, merges[at as usize].height);
                    continue;
                };
                let part = merges[child];
                roles[child] = if (part.size as usize) < min_cluster_size {
                    (home, Role::Left { at })
                } else if part.height == merge.height {
                    (home, Role::Parts { is_split })
                } else if is_split {
                    tree.clusters.push(Cluster::born(Some(home), merge.height, part.size));
                    (tree.clusters.len() as u32 - 1, Role::Whole)
                } else {
                    (home, Role::Whole)
                };
            }
        }
        tree
    }

    /// GLOSH: how far each point's density is below the highest beneath its last cluster, 0 to 1.
    pub(super) fn outlier_scores(&self) -> Vec<f64> {
        let mut least: Vec<f64> = self.clusters.iter().map(|cluster| cluster.death).collect();
        for (index, cluster) in self.clusters.iter().enumerate().rev() {
            if let Some(parent) = cluster.parent {
                least[parent as usize] = least[parent as usize].min(least[index]);
            }
        }
        let score = |(&home, &exit)| 1.0 - relative_density(exit, least[home as usize]);
        self.homes.iter().zip(&self.exits).map(score).collect()
    }
}

impl Cluster {
    fn born(parent: Option<u32>, birth: f64, size: u32) -> Self {
        Self { parent, birth, death: birth, size, last_size: size, stability: 0.0 }
    }

    /// One term for each distinct distance, in falling order, makes the sum the same in any row order.
    fn last_until(&mut self, distance: f64, size: u32) {
        // `max` also drops the NaN of two inverses that both overflow.
        self.stability += f64::from(size) * (distance.recip() - self.death.recip()).max(0.0);
        (self.death, self.last_size) = (distance, size);
    }
}

/// The density at `distance` as a share of that at `least`, and at most 1. Either may be 0.
pub(super) fn relative_density(distance: f64, least: f64) -> f64 {
    if distance <= least { 1.0 } else { least / distance }
}

/// For each merge, how many large parts it falls into below its height, up to 255.
fn count_large_parts(dendrogram: &Dendrogram, min_cluster_size: usize) -> Vec<u8> {
    let (count, merges) = (dendrogram.points(), dendrogram.merges());
    let mut counts: Vec<u8> = Vec::with_capacity(merges.len());
    for merge in merges {
        let [a, b] = merge.children.map(|child| match (child as usize).checked_sub(count) {
            Some(child) if merges[child].height == merge.height => counts[child],
            Some(child) => u8::from(merges[child].size as usize >= min_cluster_size),
            None => 0,
        });
        counts.push(a.saturating_add(b));
    }
    counts
}
