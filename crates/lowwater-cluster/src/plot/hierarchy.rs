//! The condensed tree as icicles: each point hangs from the top, down to the distance at which it
//! leaves, so a cluster is as wide as the points that it still has.

use crate::{Clustering, CondensedTree, NOISE};

use super::svg::{Axis, Drawing, Paths, SIDE, round_numbers, show};
use super::{Colours, NOISE_COLOUR};

/// A gap parts two siblings if both are at least this many pixels wide.
const PARTED_WIDTH: f64 = 3.0;

pub fn draw(drawing: &mut Drawing, found: &Clustering, colours: &Colours) {
    let tree = &found.condensed;
    let (count, (starts, order)) = (tree.exits.len(), arrange(tree));
    let sampled = |x: usize| order[((x as f64 + 0.5) / SIDE * count as f64) as usize] as usize;
    let columns: Vec<usize> = (0..SIDE as usize).map(sampled).collect();
    let scale = Scale::new(tree, &columns);
    let labels: Vec<i32> = found.labels.iter().copied().filter(|&label| label >= NOISE).collect();
    let across = |position: u32| f64::from(position) / count as f64 * SIDE;

    let (mut bars, mut gaps) = (Paths::default(), Paths::default());
    for (x, &point) in columns.iter().enumerate() {
        let bottom = scale.pixel(tree.exits[point]);
        let label = usize::try_from(labels[point]).ok();
        let birth = label.map(|label| tree.clusters[found.chosen[label] as usize].birth);
        let top = birth.map_or(bottom, |birth| scale.pixel(birth));
        bars.add(NOISE_COLOUR, &format!("M{x}.5 0V{top:.1}"));
        label.inspect(|&own| bars.add(colours.of(own), &format!("M{x}.5 {top:.1}V{bottom:.1}")));
    }
    for (cluster, &start) in tree.clusters.iter().zip(&starts).skip(1) {
        let siblings = tree.clusters[cluster.parent.unwrap_or(0) as usize].last_size - cluster.size;
        if across(cluster.size.min(siblings)) >= PARTED_WIDTH {
            for x in [start, start + cluster.size].map(across) {
                gaps.add("#fff", &format!("M{x:.1} {:.1}V{SIDE}", scale.pixel(cluster.birth)));
            }
        }
    }
    let whole = round_numbers(0.0..count as f64).into_iter().filter(|tick| tick.0.fract() == 0.0);
    let ticks = whole.map(|(value, text)| (across(value as u32), text)).collect();
    let x = Axis { name: "points (the chosen clusters are in colour)".into(), ticks };
    drawing.panel("Condensed tree", [x, scale.axis()], |drawing| {
        // Bars overlap, or their edges would show.
        drawing.stroke(bars, 1.0, 1.6, "butt");
        drawing.stroke(gaps, 1.0, 1.2, "butt");
        for &label in &colours.largest {
            let index = found.chosen[label] as usize;
            let cluster = tree.clusters[index];
            let x = across(starts[index]) + across(cluster.size) / 2.0;
            drawing.tag([x, scale.pixel(cluster.birth) + 10.0], label);
        }
    });
}

/// Orders the points so that each cluster is one run, with those that leave it first at its ends.
/// Returns where each cluster starts, and the point at each position.
fn arrange(tree: &CondensedTree) -> (Vec<u32>, Vec<u32>) {
    let mut own = vec![0u32; tree.clusters.len()];
    tree.homes.iter().for_each(|&home| own[home as usize] += 1);
    let (mut starts, mut next_child) = (Vec::new(), Vec::<u32>::new());
    for (cluster, own) in tree.clusters.iter().zip(own) {
        let start = cluster.parent.map_or(0, |parent| {
            next_child[parent as usize] += cluster.size;
            next_child[parent as usize] - cluster.size
        });
        starts.push(start);
        next_child.push(start + own.div_ceil(2));
    }
    let mut leaving: Vec<(f64, u32)> = tree.exits.iter().copied().zip(0..).collect();
    leaving.sort_unstable_by(|a, b| b.0.total_cmp(&a.0));
    let (mut order, mut placed) = (vec![0; leaving.len()], vec![0; starts.len()]);
    for (_, point) in leaving {
        let home = tree.homes[point as usize] as usize;
        let (inwards, last) = (placed[home] / 2, tree.clusters[home].size - 1);
        let offset = if placed[home] % 2 == 0 { inwards } else { last - inwards };
        order[(starts[home] + offset) as usize] = point;
        placed[home] += 1;
    }
    (starts, order)
}

/// Distance, falling on a logarithmic scale.
struct Scale {
    /// The base-10 logarithms at the top and at the bottom.
    top: f64,
    bottom: f64,
}

impl Scale {
    fn new(tree: &CondensedTree, shown: &[usize]) -> Self {
        let distances =
            shown.iter().map(|&point| tree.exits[point]).chain([tree.clusters[0].death]);
        let logs = distances.map(f64::log10).filter(|log| log.is_finite());
        let high = logs.clone().reduce(f64::max).unwrap_or(0.0);
        let low = logs.reduce(f64::min).unwrap_or(0.0);
        let margin = ((high - low) * 0.05).max(0.1);
        Self { top: high + margin, bottom: low - margin }
    }

    fn pixel(&self, distance: f64) -> f64 {
        (SIDE * (self.top - distance.log10()) / (self.top - self.bottom)).clamp(0.0, SIDE)
    }

    fn axis(&self) -> Axis {
        let decades = self.top - self.bottom;
        let factors: &[f64] = match decades {
            ..1.0 => &[1.0, 1.5, 2.0, 3.0, 4.0, 5.0, 7.0],
            ..4.0 => &[1.0, 2.0, 5.0],
            _ => &[1.0],
        };
        let powers =
            (self.bottom.floor() as i32..=self.top as i32).step_by(decades as usize / 10 + 1);
        let values = powers.flat_map(|power| factors.iter().map(move |f| f * 10f64.powi(power)));
        let inside = values.filter(|value| (self.bottom..self.top).contains(&value.log10()));
        let ticks = inside.map(|value| (self.pixel(value), show(value))).collect();
        Axis { name: "mutual reachability distance".into(), ticks }
    }
}
