// The two ways of searching. Each thread has a *slot* in a batch, and stops when its fuel is spent.
//
// What they search for is in the file that is compiled with this one:
//   position_of(slot)          the point that searches
//   resume(slot), pause(done)  load and store what it has found
//   enters(node)               whether it needs a node
//   limit()                    a squared distance above which it needs no point
//   visit(position)            shows it a point

// For each slot, the next node: 0 at the start, and `NONE` at the end.
@group(0) @binding(11) var<storage, read_write> cursors: array<u32>;

// The node that follows a subtree, on the way from the leaf `start` outwards.
fn after(node: u32, start: u32) -> u32 {
    let ancestor = start >> (firstLeadingBit(start) - firstLeadingBit(node));
    var whole = node;
    if node != ancestor {
        let levels_below_fork = firstLeadingBit(node ^ ancestor);
        let right_turns = firstTrailingBit(~node);
        if right_turns < levels_below_fork {
            return (node >> right_turns) + 1u;
        }
        whole = node >> (levels_below_fork + 1u);
    }
    return select(whole ^ 1u, NONE, whole == 1u);
}

@compute @workgroup_size(GROUP)
fn walk(@builtin(global_invocation_id) id: vec3<u32>) {
    let slot = thread(id);
    if slot >= job.threads || cursors[slot] == NONE {
        return;
    }
    move_to(position_of(slot));
    resume(slot);
    let start = job.leaves + home / LEAF;
    var node = select(cursors[slot], start, cursors[slot] == 0u);
    for (var fuel = job.fuel; fuel > 0u && node != NONE; fuel--) {
        let first = first_position(node);
        let is_needed = first < job.points && enters(node);
        if is_needed && node >= job.leaves {
            for (var position = first; position < min(first + LEAF, job.points); position++) {
                visit(position);
            }
        }
        node = select(after(node, start), 2u * node, is_needed && node < job.leaves);
    }
    cursors[slot] = node;
    pause(node == NONE);
    if node != NONE {
        atomicAdd(&status.unfinished, 1u);
    }
    check_loops();
}

const VECTORS = TILE / 4u;
const EPSILON = 1.1920929e-7f;
var<workgroup> tile: array<vec4<f32>, TILE_AXES * VECTORS>;

fn terms(gaps: vec4<f32>) -> vec4<f32> {
    return select(abs(gaps), gaps * gaps, SUMS_SQUARES);
}

fn root(sum: f32) -> f32 {
    return select(sum, sqrt(sum), SUMS_SQUARES);
}

// No point within `limit()` has a narrow sum above this, if `size` is the narrow length of home.
//
// Narrowing moves a point by at most EPSILON times its length, and the other point is no longer
// than `size` plus the distance. So it adds at most `EPSILON * (2 size + distance)`. The sum adds
// a share of `EPSILON * (dimensions + 3)`, in any order and fused or not. Both are doubled here.
fn threshold(size: f32) -> f32 {
    var scaled = rounded(bitcast<f64>(min(limit(), 0x7fd0000000000000lu)) * frame.narrow_scale);
    if SUMS_SQUARES {
        scaled *= frame.narrow_scale;
    }
    let reach = root(f32(min(scaled, 1e36lf))) + 4.0 * EPSILON * size + 1e-12;
    return terms(vec4(reach * (1.0 + 2.0 * EPSILON * f32(job.dimensions + 16u)))).x;
}

fn within(sums: vec4<f32>, most: f32) -> u32 {
    return dot(vec4<u32>(sums <= vec4(most)), vec4(1u, 2u, 4u, 8u));
}

// Brute force over `job.fuel` tiles from the `job.at`-th on. Sums in `f32` only sieve.
@compute @workgroup_size(GROUP)
fn sweep(@builtin(global_invocation_id) id: vec3<u32>, @builtin(local_invocation_index) lane: u32) {
    // A spare thread must reach the barriers too.
    let is_spare = thread(id) >= job.threads;
    let slot = min(thread(id), job.threads - 1u);
    move_to(position_of(slot));
    resume(slot);
    var size = 0.0;
    for (var axis = 0u; axis < job.dimensions; axis++) {
        size += terms(vec4(narrow[narrow_index(home, axis)])).x;
    }
    // The group's own tile comes first, to bring the limits down early.
    let own_tile = position_of(min(thread(id) - lane, slot)) / TILE;
    let tiles = (job.points + TILE - 1u) / TILE;
    let end = min(job.at + job.fuel, tiles);
    for (var turn = job.at; turn < end; turn++) {
        let first = (own_tile + turn) % tiles * TILE;
        var sums = array<vec4<f32>, VECTORS>();
        for (var base = 0u; base < job.dimensions; base += TILE_AXES) {
            workgroupBarrier();
            for (var index = lane; index < TILE_AXES * VECTORS; index += GROUP) {
                let at = narrow_index(first, base) + 4u * index;
                tile[index] = vec4(narrow[at], narrow[at + 1u], narrow[at + 2u], narrow[at + 3u]);
            }
            workgroupBarrier();
            let own = narrow_index(home, base);
            for (var axis = 0u; axis < TILE_AXES; axis++) {
                // Written out, so that the sums stay in registers.
                let value = narrow[own + axis * TILE];
                sums[0] += terms(tile[axis * VECTORS] - value);
                sums[1] += terms(tile[axis * VECTORS + 1u] - value);
                sums[2] += terms(tile[axis * VECTORS + 2u] - value);
                sums[3] += terms(tile[axis * VECTORS + 3u] - value);
                sums[4] += terms(tile[axis * VECTORS + 4u] - value);
                sums[5] += terms(tile[axis * VECTORS + 5u] - value);
                sums[6] += terms(tile[axis * VECTORS + 6u] - value);
                sums[7] += terms(tile[axis * VECTORS + 7u] - value);
            }
        }
        let most = select(threshold(root(size)), -1.0, is_spare);
        var near = 0u;
        for (var vector = 0u; vector < VECTORS; vector++) {
            near |= within(sums[vector], most) << (4u * vector);
        }
        for (; near != 0u; near &= near - 1u) {
            let position = first + firstTrailingBit(near);
            if position < job.points {
                visit(position);
            }
        }
    }
    if !is_spare {
        pause(end == tiles);
    }
    check_loops();
}
