// The points in Morton order, the hierarchy over them, and exact distances from one point.
//
// The hierarchy is a complete binary tree. The root is 1, and the children of `n` are `2n` and
// `2n + 1`. Each of the `job.leaves` leaves has the next `LEAF` positions, if there are any.

// `Frame` in `frame.rs`.
struct Frame {
    scale: f64,
    narrow_scale: f64,
    centre: array<f64>,
}

@group(0) @binding(3) var<storage, read_write> frame: Frame;
@group(0) @binding(4) var<storage, read_write> points: array<Stored>;
// The coordinates from `job.split` on.
@group(0) @binding(21) var<storage, read_write> more_points: array<Stored>;
@group(0) @binding(5) var<storage, read_write> rows: array<u32>;
@group(0) @binding(6) var<storage, read_write> bounds: array<vec2<Stored>>;
// The points again, from the centre and in `f32`, with each tile's coordinates axis by axis.
@group(0) @binding(7) var<storage, read_write> narrow: array<f32>;
@group(0) @binding(8) var<storage, read_write> cores: array<u64>;
// Each point's `job.width` nearest, and a squared distance that no other is below.
@group(0) @binding(9) var<storage, read_write> lists: array<u32>;
@group(0) @binding(10) var<storage, read_write> reaches: array<u64>;

// The position that this thread measures from, and its coordinates if they are few.
var<private> home: u32;
var<private> home_point: array<f64, max(FIXED_DIMENSIONS, 1u)>;

fn dimensions() -> u32 {
    return select(FIXED_DIMENSIONS, job.dimensions, FIXED_DIMENSIONS == 0u);
}

fn padded_dimensions() -> u32 {
    return (job.dimensions + TILE_AXES - 1u) / TILE_AXES * TILE_AXES;
}

fn narrow_index(position: u32, axis: u32) -> u32 {
    return (position / TILE * padded_dimensions() + axis) * TILE + position % TILE;
}

fn first_position(node: u32) -> u32 {
    return ((node << (firstLeadingBit(job.leaves) - firstLeadingBit(node))) - job.leaves) * LEAF;
}

fn is_beyond_split(index: u32) -> bool {
    return FIXED_DIMENSIONS == 0u && index >= job.split;
}

fn stored(index: u32) -> Stored {
    if is_beyond_split(index) {
        return more_points[index - job.split];
    }
    return points[index];
}

fn coordinate(position: u32, axis: u32) -> f64 {
    return f64(stored(position * dimensions() + axis));
}

fn move_to(position: u32) {
    home = position;
    for (var axis = 0u; axis < FIXED_DIMENSIONS; axis++) {
        home_point[axis] = coordinate(position, axis);
    }
}

fn home_coordinate(axis: u32) -> f64 {
    if FIXED_DIMENSIONS == 0u {
        return coordinate(home, axis);
    }
    return home_point[axis];
}

// A driver may fuse or reorder float operations, but not across an integer one that it cannot fold.
fn rounded(value: f64) -> f64 {
    return bitcast<f64>(bitcast<u64>(value) ^ u64(job.zero));
}

fn add_gap(sum: f64, gap: f64) -> f64 {
    if SUMS_SQUARES {
        return rounded(sum + rounded(gap * gap));
    }
    return rounded(sum + abs(gap));
}

fn add_axis(sum: f64, position: u32, axis: u32) -> f64 {
    return add_gap(sum, rounded(home_coordinate(axis) - coordinate(position, axis)));
}

fn add_four_axes(sum: f64, position: u32, axis: u32) -> f64 {
    let half = add_axis(add_axis(sum, position, axis), position, axis + 1u);
    return add_axis(add_axis(half, position, axis + 2u), position, axis + 3u);
}

// The operations of `Bvh::between`, in their order.
fn squared_distance(position: u32) -> u64 {
    var sum = 0.0lf;
    var axis = 0u;
    if FIXED_DIMENSIONS == 0u {
        for (; axis + 8u <= dimensions(); axis += 8u) {
            sum = add_four_axes(add_four_axes(sum, position, axis), position, axis + 4u);
        }
    }
    for (; axis < dimensions(); axis++) {
        sum = add_axis(sum, position, axis);
    }
    return bitcast<u64>(sum);
}

// Rounding is monotonic, so no point of the node has a lower squared distance than this.
fn squared_gap(node: u32) -> u64 {
    var sum = 0.0lf;
    for (var axis = 0u; axis < dimensions(); axis++) {
        let ends = vec2<f64>(bounds[node * dimensions() + axis]);
        let own = home_coordinate(axis);
        sum = add_gap(sum, rounded(own - min(max(own, ends.x), ends.y)));
    }
    return bitcast<u64>(sum);
}
