// Searches for each point's `job.wanted` nearest, kept in a heap with the furthest on top.

// The bits are inverted, so a heap of zeros is full of points that are further than any.
@group(0) @binding(12) var<storage, read_write> heap_lengths: array<u64>;
@group(0) @binding(13) var<storage, read_write> heap_positions: array<u32>;

var<private> own_slot: u32;
var<private> furthest: u64;

fn entry(index: u32) -> u32 {
    return index * job.batch + own_slot;
}

fn length_at(index: u32) -> u64 {
    return ~heap_lengths[entry(index)];
}

fn replace_top(length: u64, position: u32, size: u32) {
    var index = 0u;
    for (var child = 1u; child < size; child = 2u * index + 1u) {
        child += u32(length_at(min(child + 1u, size - 1u)) > length_at(child));
        if length_at(child) <= length {
            break;
        }
        heap_lengths[entry(index)] = heap_lengths[entry(child)];
        heap_positions[entry(index)] = heap_positions[entry(child)];
        index = child;
    }
    heap_lengths[entry(index)] = ~length;
    heap_positions[entry(index)] = position;
    furthest = length_at(0u);
}

fn position_of(slot: u32) -> u32 {
    return job.first + slot * job.stride;
}

fn resume(slot: u32) {
    own_slot = slot;
    furthest = length_at(0u);
}

fn pause(is_done: bool) {}

fn enters(node: u32) -> bool {
    return squared_gap(node) < furthest;
}

fn limit() -> u64 {
    return furthest;
}

fn visit(position: u32) {
    if position != home && furthest > 0lu {
        let length = squared_distance(position);
        if length < furthest {
            replace_top(length, position, job.wanted);
        }
    }
}

// Takes `job.fuel` points off heaps of `job.at`, and notes the core distance and the list.
@compute @workgroup_size(GROUP)
fn drain(@builtin(global_invocation_id) id: vec3<u32>) {
    if thread(id) >= job.threads {
        return;
    }
    let position = position_of(thread(id));
    resume(thread(id));
    for (var size = job.at; size > job.at - job.fuel; size--) {
        if size == job.k - 1u {
            cores[position] = furthest;
        }
        if size == job.width {
            reaches[position] = furthest;
            for (var index = 0u; index < size; index++) {
                lists[index * job.points + position] = heap_positions[entry(index)];
            }
        }
        replace_top(length_at(size - 1u), heap_positions[entry(size - 1u)], size - 1u);
    }
    check_loops();
}
