//! The sizes of a job on the card: its buffers, its batches, and the fuel of its kernels.

use super::launch::Launch;

/// Threads in a workgroup.
pub const GROUP: usize = 64;
/// A launch has rows of so many threads, since one row may have only 65,535 workgroups.
pub const THREADS_PER_ROW: usize = GROUP << 15;
/// The values of a digit of the sort, and the threads of its workgroups.
pub const DIGITS: usize = 256;
/// The most workgroups that sort.
pub const STRETCHES: usize = 1024;
pub const MORTON_BITS: usize = 64;
const LEAF: usize = 8;
/// A sweep measures so many points at once, and so many of their axes between two barriers.
const TILE: usize = 32;
const TILE_AXES: usize = 16;
/// Up to here the hierarchy is always walked, and a point's coordinates stay in registers.
const FEW_DIMENSIONS: usize = 4;
/// Above this it never is.
const MANY_DIMENSIONS: usize = 32;
/// A thread's loops turn at most so often in one launch. That is below the limit of Mesa's software
/// driver, and keeps a launch short for a display's watchdog and for Ctrl-C.
const TURNS: usize = 60_000;

pub struct Layout {
    pub points: usize,
    pub dimensions: usize,
    pub k: usize,
    /// The bytes of a coordinate.
    pub stored: usize,
    /// A power of two.
    pub leaves: usize,
    /// The length of a list.
    pub width: usize,
    /// How many neighbours to find: enough for the list and for the core distance.
    pub wanted: usize,
    /// How many points search at once.
    pub batch: usize,
}

impl Layout {
    /// There are at least two points.
    pub fn new(
        points: usize,
        dimensions: usize,
        k: usize,
        stored: usize,
        is_software: bool,
    ) -> Self {
        let width = if dimensions <= FEW_DIMENSIONS { 6 } else { 16 }.min(points - 1);
        let wanted = width.max(k - 1);
        let most = if is_software { 1 << 12 } else { 1 << 21 };
        let batch = most.min((1 << 26) / dimensions).min((1 << 25) / wanted).max(GROUP).min(points);
        let leaves = points.div_ceil(LEAF).next_power_of_two();
        Self { points, dimensions, k, stored, leaves, width, wanted, batch }
    }

    pub fn may_walk(&self) -> bool {
        self.dimensions <= MANY_DIMENSIONS
    }

    pub fn may_sweep(&self) -> bool {
        self.dimensions > FEW_DIMENSIONS
    }

    /// How many coordinates are in the first of their two buffers. One could not hold a million
    /// embeddings in `f64`.
    pub fn split(&self) -> usize {
        self.dimensions * if self.may_sweep() { self.points / 2 } else { self.points }
    }

    pub fn tiles(&self) -> usize {
        self.points.div_ceil(TILE)
    }

    /// The bytes of each buffer, by its name in the kernels.
    pub fn buffers(&self) -> Vec<(&'static str, usize)> {
        let Self { points, dimensions, stored, leaves, width, wanted, batch, .. } = *self;
        let nodes = if self.may_walk() { 2 * leaves } else { 1 };
        let narrow = self.tiles() * TILE * dimensions.next_multiple_of(TILE_AXES);
        let more = (points * dimensions - self.split()).max(1);
        let mut buffers = vec![
            ("status", size_of::<super::launch::Status>()),
            ("frame", 8 * (2 + dimensions)),
            ("bits", 32 * MORTON_BITS),
            ("counts", 4 * DIGITS * STRETCHES),
            ("input", stored * self.split()),
            ("points", stored * self.split()),
            ("more_input", stored * more),
            ("more_points", stored * more),
            ("narrow", if self.may_sweep() { 4 * narrow } else { 4 }),
            ("bounds", 2 * stored * nodes * dimensions),
            ("summaries", 12 * nodes),
            ("lists", 4 * width * points),
            ("outlooks", 32 * points),
            ("heap_lengths", 8 * wanted * batch),
            ("heap_positions", 4 * wanted * batch),
            ("cursors", 4 * batch),
            ("skips", 4 * batch),
        ];
        let wide = ["keys", "values", "sorted_keys", "sorted_values", "cores", "reaches"];
        let short = ["rows", "components", "radii", "choices", "parents", "sizes", "searchers"];
        buffers.extend(wide.map(|name| (name, 8 * points)));
        buffers.extend(short.map(|name| (name, 4 * points)));
        buffers
    }

    /// What every launch is told, with a thread for each point.
    pub fn launch(&self) -> Launch {
        Launch {
            threads: self.points as u32,
            stride: 1,
            points: self.points as u32,
            dimensions: self.dimensions as u32,
            leaves: self.leaves as u32,
            k: self.k as u32,
            wanted: self.wanted as u32,
            width: self.width as u32,
            batch: self.batch as u32,
            split: self.split() as u32,
            ..Launch::default()
        }
    }

    /// The constants that all kernels are compiled with.
    pub fn constants() -> String {
        let names = ["GROUP", "THREADS_PER_ROW", "DIGITS", "LEAF", "TILE", "TILE_AXES"];
        let values = [GROUP, THREADS_PER_ROW, DIGITS, LEAF, TILE, TILE_AXES];
        names
            .iter()
            .zip(values)
            .map(|(name, value)| format!("const {name} = {value}u;\n"))
            .collect()
    }

    /// Those for the kernels that read points.
    pub fn point_constants(&self, sums_squares: bool) -> String {
        let fixed = if self.may_sweep() { 0 } else { self.dimensions };
        let bits = 8 * self.stored;
        format!(
            "alias Stored = f{bits};\nconst FIXED_DIMENSIONS = {fixed}u;\nconst SUMS_SQUARES = {sums_squares};\n"
        )
    }

    /// How many points a launch may take off a heap.
    pub fn drain_fuel(&self) -> usize {
        TURNS / (self.heap_turns() + self.width + 2)
    }

    /// How many nodes a launch may walk.
    pub fn walk_fuel(&self) -> usize {
        TURNS / (self.dimensions + 4 + LEAF * self.visit_turns())
    }

    /// How many tiles a launch may sweep.
    pub fn sweep_fuel(&self) -> usize {
        let tile =
            2 * self.dimensions.next_multiple_of(TILE_AXES) + TILE * (self.visit_turns() + 1);
        (TURNS.saturating_sub(self.dimensions) / tile).max(1)
    }

    fn heap_turns(&self) -> usize {
        self.wanted.ilog2() as usize + 2
    }

    fn visit_turns(&self) -> usize {
        self.dimensions / 8 + self.dimensions % 8 + 3 + self.heap_turns()
    }
}
