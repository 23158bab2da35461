// Searches for each point's least edge to an alien: first in its list, and then where that fails.

@group(0) @binding(12) var<storage, read_write> searchers: array<u32>;
// For each slot, the inverted high half of the least squared weight that its radius has ruled out.
@group(0) @binding(13) var<storage, read_write> skips: array<u32>;

var<private> own_slot: u32;
var<private> own_component: u32;
var<private> own_core: u64;
var<private> least: Outlook;
var<private> radius: u32;
var<private> skipped: u32;

// For one point, the ends rank as the far one does.
fn improves(weight: u64, length: u64, row: u32) -> bool {
    let own = vec3(least.weight, least.length, u64(least.end_row));
    return precedes(vec3(weight, length, u64(row)), own);
}

fn share_radius() {
    radius = radius_of(own_component);
    if high_half(least.weight) < radius {
        radius = high_half(least.weight);
        atomicMax(&radii[own_component], ~radius);
    }
}

fn load() {
    own_component = components[home];
    own_core = cores[home];
    least = outlooks[home];
}

fn position_of(slot: u32) -> u32 {
    return searchers[job.first + slot];
}

fn resume(slot: u32) {
    own_slot = slot;
    skipped = ~skips[slot];
    load();
    share_radius();
}

fn pause(is_done: bool) {
    skips[own_slot] = ~skipped;
    if is_done {
        let weight = high_half(least.weight);
        least.floor = max(least.floor, min(weight, skipped));
        least.state = select(least.state, KNOWN, weight < skipped);
    }
    outlooks[home] = least;
}

fn enters(node: u32) -> bool {
    let summary = summaries[node];
    if summary.component == own_component {
        return false;
    }
    let gap = squared_gap(node);
    let weight = max(gap, max(own_core, u64(summary.core) << 32u));
    if high_half(weight) > radius {
        skipped = min(skipped, high_half(weight));
        return false;
    }
    return improves(weight, gap, summary.row);
}

fn limit() -> u64 {
    return least.weight;
}

fn visit(position: u32) {
    if components[position] == own_component {
        return;
    }
    let core = max(own_core, cores[position]);
    let row = rows[position];
    if improves(core, 0lu, row) {
        let length = squared_distance(position);
        if improves(max(core, length), length, row) {
            least = Outlook(max(core, length), length, position, row, least.floor, least.state);
            share_radius();
        }
    }
}

@compute @workgroup_size(GROUP)
fn read_lists(@builtin(global_invocation_id) id: vec3<u32>) {
    if thread(id) >= job.threads || rests(components[thread(id)]) {
        return;
    }
    move_to(thread(id));
    load();
    if least.state == KNOWN && components[least.end] != own_component {
        share_radius();
        return;
    }
    least = Outlook(FAR, FAR, home, NONE, least.floor, least.state);
    if least.state != UNLISTED {
        for (var index = 0u; index < job.width; index++) {
            visit(lists[index * job.points + home]);
        }
        // No edge that is not listed is shorter than the reach, or lighter than the floor.
        let floor = max(own_core, reaches[home]);
        least.floor = max(least.floor, high_half(min(least.weight, floor)));
        let is_known = !improves(floor, reaches[home], 0u) && least.weight != FAR;
        least.state = select(select(LISTED, UNLISTED, least.weight == FAR), KNOWN, is_known);
    }
    // Every component borders on another in Morton order, so each gets a radius.
    for (var next = max(home, 1u) - 1u; next < min(home + 2u, job.points); next++) {
        visit(next);
    }
    outlooks[home] = least;
    check_loops();
}

var<workgroup> enlisted: atomic<u32>;
var<workgroup> first_place: u32;

// A group's searchers stay together, since they walk the same way.
@compute @workgroup_size(GROUP)
fn enlist(@builtin(global_invocation_id) id: vec3<u32>) {
    let position = min(thread(id), job.points - 1u);
    let component = components[position];
    let may_win = !rests(component) && outlooks[position].floor <= radius_of(component);
    var place = NONE;
    if thread(id) < job.threads && may_win && outlooks[position].state != KNOWN {
        place = atomicAdd(&enlisted, 1u);
    }
    workgroupBarrier();
    if id.x % GROUP == 0u {
        first_place = atomicAdd(&status.searchers, atomicLoad(&enlisted));
    }
    workgroupBarrier();
    if place != NONE {
        searchers[first_place + place] = position;
    }
}
