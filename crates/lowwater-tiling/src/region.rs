//! A run of operators, and how it is tiled.

use std::ops::Range;

use crate::{Block, RANK, Span};

/// Operators that run once for each tile of the last one's output. No other tensor that they
/// write may be needed afterwards.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Region {
    /// Positions in the network's order.
    pub ops: Range<usize>,
    /// For each axis of that output, the sizes of the tiles along it.
    pub grid: [Vec<i64>; RANK],
    /// Where a tile gets what it shares with its neighbours.
    pub halo: Halo,
    /// How operators with [`Padding::Same`](crate::Padding::Same) treat the tensor's edge.
    pub edges: Edges,
}

/// Where a tile gets the values that the tile before it also needed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Halo {
    /// It computes them again.
    Recomputed,
    /// They are sliced off and kept, which costs copies and no arithmetic.
    Kept,
}

/// How a window that can pad only all its sides, or none, pads some of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Edges {
    /// It reads a padded copy.
    Padded,
    /// It pads all sides of a wider part, and the outputs that this spoils are sliced off.
    Cropped,
    /// Cropped if it has a stride, where the output is the cheaper to copy, and otherwise padded.
    CroppedIfStrided,
}

impl Region {
    /// The number of tiles along each axis.
    pub fn counts(&self) -> [usize; RANK] {
        self.grid.each_ref().map(Vec::len)
    }

    /// The tiles in the order in which they run: the innermost axis moves fastest.
    pub fn tiles(&self) -> Vec<Block> {
        let mut tiles = vec![Block::whole([0; RANK])];
        for (axis, sizes) in self.grid.iter().enumerate() {
            let along = |mut tile: Block| {
                sizes.iter().map(move |size| {
                    let start = tile.0[axis].end;
                    tile.0[axis] = Span { start, end: start + size };
                    tile
                })
            };
            tiles = tiles.into_iter().flat_map(along).collect();
        }
        tiles
    }
}
