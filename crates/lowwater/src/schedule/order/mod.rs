//! Orders a graph's operators for the least peak, running each once.
//!
//! The graph is cut where it narrows to one operator. The segment with the highest peak is then
//! searched with ever wider beams, until another is higher or its peak is proved to be the least.

mod beam;
mod depth_first;
mod tasks;

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;

use super::Options;
use crate::check::replay;
use crate::graph::{Graph, OpId};
use crate::work::meter::{Meter, Watch};
use beam::{Beam, Verdict};
use tasks::Tasks;

/// The work allowed at an effort of 1.
const WORK: f64 = 6e8;

/// How much wider each beam is than the one that failed.
const WIDENING: usize = 4;

/// The tasks in the shortest windows. Each length has two rounds, half a window apart.
const FIRST_WINDOW: usize = 32;
const WINDOW_ROUNDS: usize = 8;

/// An order, and how good it is known to be.
#[derive(Clone, Debug)]
pub struct Order {
    /// Every operator once. It is the graph's plain order unless that has a higher peak.
    pub schedule: Vec<OpId>,
    /// Its peak.
    pub peak_bytes: u64,
    /// No order has a lower peak. When this equals the peak, the order is optimal.
    pub bound_bytes: u64,
}

/// Searches the orders of `graph`. Of the options, only the limits apply.
///
/// ```
/// let text = std::fs::read_to_string("tests/fixtures/branches.json")?;
/// let graph = lowwater::format::graph_from_json(&text)?;
/// let order = lowwater::schedule::order::search(&graph, &lowwater::Options::default());
/// // One branch now ends before the other starts, and no order is better.
/// assert_eq!((order.peak_bytes, order.bound_bytes), (120, 120));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn search(graph: &Graph, options: &Options) -> Order {
    let watch = Watch::new(&options.limits);
    let work = (WORK * options.limits.effort) as u64;
    watch.expect(work);

    let leaders = tasks::leaders(graph);
    let measure = |schedule: &[OpId]| {
        replay(graph, schedule).expect("the search keeps every order valid").peak_bytes
    };
    let starts = [graph.plain_order().to_vec(), depth_first::order(graph, &leaders)];
    let start = starts.into_iter().min_by_key(|start| measure(start)).expect("there are two");
    let tasks = Tasks::new(graph, &leaders, &start);
    let ranges = tasks.segments();
    let longest = ranges.iter().map(Range::len).max().unwrap_or(0);
    let share = if longest > FIRST_WINDOW { work / 2 } else { work };
    let mut order = reorder(&tasks, ranges, graph.floor().0, &mut watch.meter(share));

    // A long segment is lost to the beam by one bad step anywhere, so its parts get a turn too.
    for round in 0..WINDOW_ROUNDS {
        let length = FIRST_WINDOW << (round / 2);
        if length >= longest || order.peak_bytes == order.bound_bytes {
            break;
        }
        let tasks = Tasks::new(graph, &leaders, &order.schedule);
        let windows = windows(tasks.segments(), length, length / 2 * (round % 2));
        let meter = &mut watch.meter((work - share) / WINDOW_ROUNDS as u64);
        // What is proved of a window says nothing of the graph.
        let bound_bytes = order.bound_bytes;
        order = Order { bound_bytes, ..reorder(&tasks, windows, bound_bytes, meter) };
    }
    if measure(graph.plain_order()) == order.peak_bytes {
        order.schedule = graph.plain_order().to_vec();
    }
    order
}

/// Cuts each range at the multiples of `length`, less `shift`.
fn windows(ranges: Vec<Range<usize>>, length: usize, shift: usize) -> Vec<Range<usize>> {
    let mut windows = Vec::new();
    for Range { mut start, end } in ranges {
        while start < end {
            let next = ((start + shift + 1).next_multiple_of(length) - shift).min(end);
            windows.push(start..next);
            start = next;
        }
    }
    windows
}

/// Orders the tasks within each of `ranges`, and aims no lower than `bound`.
fn reorder(tasks: &Tasks, ranges: Vec<Range<usize>>, bound: u64, meter: &mut Meter) -> Order {
    let mut segments = segments(tasks, ranges);
    let bound_bytes = lower(&mut segments, bound, meter);
    let peak_bytes = segments.iter().map(|segment| segment.peak).max().unwrap_or(0);
    let schedule = tasks.schedule(segments.into_iter().flat_map(|segment| segment.order));
    Order { schedule, peak_bytes, bound_bytes }
}

/// A part of the graph that is ordered alone, and the state of its search.
struct Segment<'a> {
    beam: Beam<'a>,
    order: Vec<usize>,
    peak: u64,
    width: usize,
}

fn segments<'a>(tasks: &'a Tasks<'a>, ranges: Vec<Range<usize>>) -> Vec<Segment<'a>> {
    let mut live = tasks.initial_bytes();
    let measure = |segment: Range<usize>| {
        let beam = Beam { tasks, segment: segment.clone(), live };
        let mut peak = 0;
        for task in segment.clone() {
            let effect = tasks.effect(task, live, |other| other < task);
            (peak, live) = (peak.max(effect.held), effect.live);
        }
        Segment { beam, order: segment.collect(), peak, width: 1 }
    };
    ranges.into_iter().map(measure).collect()
}

/// Works on whichever segment is highest. Returns a lower bound on the peak.
fn lower(segments: &mut [Segment], mut bound: u64, meter: &mut Meter) -> u64 {
    let mut by_peak: BinaryHeap<_> = segments
        .iter()
        .enumerate()
        .map(|(index, segment)| (segment.peak, Reverse(index)))
        .collect();
    while let Some((peak, Reverse(index))) = by_peak.pop()
        && peak > bound
        && meter.left() > 0
    {
        segments[index].improve(&mut bound, meter);
        by_peak.push((segments[index].peak, Reverse(index)));
    }
    bound
}

impl Segment<'_> {
    /// Takes the peak as low as the present width can, and widens the beam for the next time.
    fn improve(&mut self, bound: &mut u64, meter: &mut Meter) {
        let mut failed_below = *bound;
        while self.peak > *bound && self.reach(self.peak - 1, bound, meter) {
            // Bisecting between the small steps keeps their number logarithmic.
            let middle = failed_below.max(*bound).midpoint(self.peak);
            if middle < self.peak && !self.reach(middle, bound, meter) {
                failed_below = middle + 1;
            }
        }
        self.width = self.width.saturating_mul(WIDENING);
    }

    fn reach(&mut self, limit: u64, bound: &mut u64, meter: &mut Meter) -> bool {
        match self.beam.search(limit, self.width, meter) {
            Verdict::Found(order, peak) => {
                (self.order, self.peak) = (order, peak);
                return true;
            }
            Verdict::Impossible => *bound = (limit + 1).max(*bound),
            Verdict::Unknown => {}
        }
        false
    }
}
