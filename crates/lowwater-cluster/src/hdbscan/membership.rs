//! Soft membership: shares a point among the clusters, by the formulas of the `hdbscan` package.
//!
//! A cluster's share blends the point's nearness to its exemplars with the distance at which the two
//! *meet* in the hierarchy. The shares add up to the chance that the point is in any cluster.

use super::Cluster;
use super::condense::relative_density;

/// The package blends in one way for new points, and in another for fitted ones.
#[derive(Clone, Copy)]
pub enum Blend {
    New,
    Fitted,
}

/// The chosen clusters and their ancestors.
pub struct Skeleton {
    /// Each one's cluster and its parent's place here, parents first. The root is its own parent.
    joints: Vec<(usize, usize)>,
    /// For each cluster, the nearest joint that it is or lies within.
    joint_of_cluster: Vec<usize>,
    /// Each label and its joint, in an order that is free of the rows', as sums must be.
    tips: Vec<(usize, usize)>,
    is_tip: Vec<bool>,
}

/// For each joint, the distance at which the point meets it, and whether it holds the point.
pub type Meetings = Vec<(f64, bool)>;

impl Skeleton {
    pub fn new(clusters: &[Cluster], chosen: &[u32], exemplars: &[Vec<u32>]) -> Self {
        let parent = |cluster: usize| clusters[cluster].parent.unwrap_or(0) as usize;
        let mut is_joint = vec![false; clusters.len()];
        chosen.iter().for_each(|&cluster| is_joint[cluster as usize] = true);
        (1..clusters.len())
            .rev()
            .for_each(|cluster| is_joint[parent(cluster)] |= is_joint[cluster]);
        let (mut joints, mut joint_of_cluster) = (vec![(0, 0)], vec![0; clusters.len()]);
        for cluster in 1..clusters.len() {
            joint_of_cluster[cluster] = joint_of_cluster[parent(cluster)];
            if is_joint[cluster] {
                joints.push((cluster, joint_of_cluster[cluster]));
                joint_of_cluster[cluster] = joints.len() - 1;
            }
        }
        let mut tips: Vec<_> =
            chosen.iter().map(|&cluster| joint_of_cluster[cluster as usize]).enumerate().collect();
        tips.sort_unstable_by_key(|&(label, _)| exemplars[label].first());
        let mut is_tip = vec![false; joints.len()];
        tips.iter().for_each(|&(_, joint)| is_tip[joint] = true);
        Self { joints, joint_of_cluster, tips, is_tip }
    }

    /// Turns a point's distances to each label's exemplars into its shares. The point leaves the
    /// cluster `home` at the distance `exit`.
    pub fn share(
        &self,
        clusters: &[Cluster],
        (home, exit): (u32, f64),
        blend: Blend,
        shares: &mut [f64],
        meetings: &mut Meetings,
    ) {
        self.meet(clusters, home as usize, exit, meetings);
        let core = clusters[home as usize].death;
        let nearest = shares.iter().copied().fold(f64::INFINITY, f64::min);
        let first = self.tips.iter().map(|tip| meetings[tip.1].0).fold(f64::INFINITY, f64::min);
        let score = |meeting| (1.0 - relative_density(meeting, core)).recip();
        let (mut sum, mut likeliest) = (0.0, (-1.0, 0));
        for &(label, joint) in &self.tips {
            let nearness = relative_density(shares[label], nearest).max(f64::MIN_POSITIVE);
            let meeting = meetings[joint].0;
            shares[label] = match blend {
                // `min` also drops the NaN of two infinite scores.
                Blend::New => {
                    nearness.sqrt() * (2.0 * (score(meeting) - score(first))).min(0.0).exp()
                }
                Blend::Fitted => nearness * (-relative_density(meeting, core).recip()).exp().exp(),
            };
            sum += shares[label];
            // Of the clusters that it meets at once, the package takes one by the rows' order.
            if meeting == first && shares[label] > likeliest.0 {
                likeliest = (shares[label], self.joints[joint].0);
            }
        }
        let total = relative_density(first, clusters[likeliest.1].death.min(exit));
        shares.iter_mut().for_each(|share| *share = *share / sum * total);
    }

    fn meet(&self, clusters: &[Cluster], home: usize, exit: f64, meetings: &mut Meetings) {
        meetings.clear();
        meetings.resize(self.joints.len(), (exit, false));
        let own = self.joint_of_cluster[home];
        let mut joint = own;
        while !meetings[joint].1 {
            meetings[joint].1 = true;
            joint = self.joints[joint].1;
        }
        // A point that leaves a joint itself is as near to all that lies within.
        let leaves_own = self.is_tip[own] || self.joints[own].0 == home;
        for (joint, &(_, parent)) in self.joints.iter().enumerate() {
            if !meetings[joint].1 {
                let parts_here = meetings[parent].1 && !(parent == own && leaves_own);
                let split = clusters[self.joints[parent].0].death;
                meetings[joint].0 = if parts_here { split } else { meetings[parent].0 };
            }
        }
    }
}
