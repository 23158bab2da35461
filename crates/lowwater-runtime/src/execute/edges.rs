//! Orders every two steps of which one writes bytes that the other uses. That covers the flow of
//! data and the reuse of memory alike, so any order that keeps these edges gives the same result.

use crate::memory::Span;
use crate::program::Step;

/// A stretch of a block that every tensor either covers or misses.
#[derive(Clone, Default)]
struct Cell {
    writer: Option<usize>,
    /// Since that write.
    readers: Vec<usize>,
}

pub(super) struct Edges {
    /// For each step, the later ones that wait for it.
    pub successors: Vec<Vec<usize>>,
    /// For each step, how many it waits for.
    pub waits: Vec<usize>,
}

impl Edges {
    pub fn new(steps: &[Step]) -> Self {
        let ends = |span: &Span| [span.range.start, span.range.end].map(|at| (span.block, at));
        let spans = steps.iter().flat_map(|step| step.places.reads().chain(step.places.writes()));
        let mut borders: Vec<_> = spans.flat_map(ends).collect();
        borders.sort_unstable();
        borders.dedup();
        let cell_at = |byte| borders.partition_point(|&border| border < byte);
        let covered = |span: &Span| cell_at(ends(span)[0])..cell_at(ends(span)[1]);

        let mut cells = vec![Cell::default(); borders.len()];
        let mut edges = Self { successors: vec![Vec::new(); steps.len()], waits: Vec::new() };
        for (index, step) in steps.iter().enumerate() {
            let mut earlier = Vec::new();
            for cell in step.places.reads().flat_map(covered) {
                earlier.extend(cells[cell].writer);
                cells[cell].readers.push(index);
            }
            for cell in step.places.writes().flat_map(covered) {
                earlier.extend(cells[cell].writer.replace(index));
                earlier.append(&mut cells[cell].readers);
            }
            earlier.retain(|&other| other != index);
            earlier.sort_unstable();
            earlier.dedup();
            earlier.iter().for_each(|&other| edges.successors[other].push(index));
            edges.waits.push(earlier.len());
        }
        edges
    }
}
