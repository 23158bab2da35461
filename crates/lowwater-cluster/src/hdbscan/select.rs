//! Chooses the clusters of a flat clustering from the condensed tree.

use super::{Cluster, Selection, Settings};

/// For each cluster, the chosen one that it is or lies within.
pub fn choose(clusters: &[Cluster], settings: &Settings) -> Vec<Option<u32>> {
    let candidates = match settings.selection {
        Selection::ExcessOfMass => more_stable_than_descendants(clusters, settings),
        Selection::Leaf => leaves(clusters),
    };
    let owners = topmost(clusters, &candidates);
    topmost(clusters, &undo_close_splits(clusters, &owners, settings))
}

fn more_stable_than_descendants(clusters: &[Cluster], settings: &Settings) -> Vec<bool> {
    let mut is_better = vec![false; clusters.len()];
    let mut best_of_children = vec![Vec::new(); clusters.len()];
    for (index, cluster) in clusters.iter().enumerate().rev() {
        // Siblings' order depends on the rows' order, and their sum must not.
        let mut children = std::mem::take(&mut best_of_children[index]);
        children.sort_unstable_by(f64::total_cmp);
        let beneath: f64 = children.iter().sum();
        // A chosen root keeps only the points that stay to its end.
        let size = if cluster.parent.is_some() { cluster.size } else { cluster.last_size };
        is_better[index] = cluster.stability >= beneath
            && settings.max_cluster_size.is_none_or(|most| size as usize <= most)
            && (cluster.parent.is_some() || settings.allow_single_cluster);
        if let Some(parent) = cluster.parent {
            let best = if is_better[index] { cluster.stability } else { beneath };
            best_of_children[parent as usize].push(best);
        }
    }
    is_better
}

/// As in scikit-learn, a root that never splits is no leaf.
fn leaves(clusters: &[Cluster]) -> Vec<bool> {
    let mut is_leaf: Vec<bool> = clusters.iter().map(|cluster| cluster.parent.is_some()).collect();
    clusters
        .iter()
        .filter_map(|cluster| cluster.parent)
        .for_each(|at| is_leaf[at as usize] = false);
    is_leaf
}

/// Marks, for each chosen cluster, its nearest ancestor or itself that split off at epsilon or more.
fn undo_close_splits(
    clusters: &[Cluster],
    owners: &[Option<u32>],
    settings: &Settings,
) -> Vec<bool> {
    let mut is_marked = vec![false; clusters.len()];
    let mut anchors: Vec<usize> = Vec::with_capacity(clusters.len());
    for (index, cluster) in clusters.iter().enumerate() {
        let may_rise = |&parent: &u32| {
            cluster.birth < settings.epsilon && (parent != 0 || settings.allow_single_cluster)
        };
        anchors.push(cluster.parent.filter(may_rise).map_or(index, |up| anchors[up as usize]));
        is_marked[anchors[index]] |= owners[index] == Some(index as u32);
    }
    is_marked
}

/// For each cluster, the highest marked one on its path to the root.
fn topmost(clusters: &[Cluster], is_marked: &[bool]) -> Vec<Option<u32>> {
    let mut owners: Vec<Option<u32>> = Vec::with_capacity(clusters.len());
    for (index, cluster) in clusters.iter().enumerate() {
        let inherited = cluster.parent.and_then(|parent| owners[parent as usize]);
        owners.push(inherited.or(is_marked[index].then_some(index as u32)));
    }
    owners
}
