// Puts the points in Morton order, and builds the hierarchy.

// `Bit` in `frame.rs`.
struct Bit {
    axis: f64,
    low: f64,
    high: f64,
    slices_per_unit: f64,
}

@group(0) @binding(11) var<storage, read_write> input: array<Stored>;
@group(0) @binding(12) var<storage, read_write> more_input: array<Stored>;
@group(0) @binding(13) var<storage, read_write> bits: array<Bit>;

// Sums of squares of this stay finite in `f32`.
const NARROW_LIMIT = 1e14lf;

fn scaled_input(row: u32, axis: u32) -> Stored {
    let index = row * dimensions() + axis;
    if is_beyond_split(index) {
        return more_input[index - job.split] * Stored(frame.scale);
    }
    return input[index] * Stored(frame.scale);
}

@compute @workgroup_size(GROUP)
fn encode(@builtin(global_invocation_id) id: vec3<u32>) {
    let row = thread(id);
    if row >= job.threads {
        return;
    }
    var code = 0lu;
    for (var index = 0u; index < job.at; index++) {
        let bit = bits[index];
        let value = f64(scaled_input(row, u32(bit.axis)));
        let slice = (min(max(value, bit.low), bit.high) - bit.low) * bit.slices_per_unit;
        code = code << 1u | (u64(slice) & 1lu);
    }
    keys[row] = code;
    values[row] = u64(row);
}

// A thread for each coordinate.
@compute @workgroup_size(GROUP)
fn place(@builtin(global_invocation_id) id: vec3<u32>) {
    let index = thread(id);
    if index >= job.threads {
        return;
    }
    let position = index / dimensions();
    let axis = index % dimensions();
    let row = u32(values[position]);
    if is_beyond_split(index) {
        more_points[index - job.split] = scaled_input(row, axis);
    } else {
        points[index] = scaled_input(row, axis);
    }
    if axis == 0u {
        rows[position] = row;
    }
}

// A thread for each coordinate. Clamping brings no two points further apart.
@compute @workgroup_size(GROUP)
fn make_narrow(@builtin(global_invocation_id) id: vec3<u32>) {
    let index = thread(id);
    if index >= job.threads {
        return;
    }
    let axis = index % dimensions();
    let offset = rounded(f64(stored(index)) - frame.centre[axis]) * frame.narrow_scale;
    let clamped = min(max(offset, -NARROW_LIMIT), NARROW_LIMIT);
    narrow[narrow_index(index / dimensions(), axis)] = f32(clamped);
}

// A thread for each node of the level that starts at `job.first`.
@compute @workgroup_size(GROUP)
fn bound_level(@builtin(global_invocation_id) id: vec3<u32>) {
    let node = job.first + thread(id);
    if thread(id) >= job.threads || first_position(node) >= job.points {
        return;
    }
    let first = first_position(node);
    for (var axis = 0u; axis < dimensions(); axis++) {
        var ends = vec2(stored(first * dimensions() + axis));
        if node >= job.leaves {
            for (var position = first + 1u; position < min(first + LEAF, job.points); position++) {
                let value = stored(position * dimensions() + axis);
                ends = vec2(min(ends.x, value), max(ends.y, value));
            }
        } else {
            for (var child = 2u * node; child <= 2u * node + 1u; child++) {
                if first_position(child) < job.points {
                    let own = bounds[child * dimensions() + axis];
                    ends = vec2(min(ends.x, own.x), max(ends.y, own.y));
                }
            }
        }
        bounds[node * dimensions() + axis] = ends;
    }
}
