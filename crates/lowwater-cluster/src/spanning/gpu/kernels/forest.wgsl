// The components of Borůvka's rounds. Each is named by one of its positions, its *root*, and a
// root that stops being one leaves its edge in `keys` and `values`.

// What a point knows of its least edge to an *alien*, a point in another component.
struct Outlook {
    // The least edge that it has seen.
    weight: u64,
    length: u64,
    end: u32,
    end_row: u32,
    // The high half of a squared weight that no such edge is below, now or later.
    floor: u32,
    state: u32,
}

// The point's list may hold an alien.
const LISTED = 0u;
const UNLISTED = 1u;
// The edge is the least, for as long as its end is an alien.
const KNOWN = 2u;

// The least of each below a node, and the component of all its points or `NONE`.
struct Summary {
    core: u32,
    row: u32,
    component: u32,
}

@group(0) @binding(14) var<storage, read_write> components: array<u32>;
@group(0) @binding(15) var<storage, read_write> outlooks: array<Outlook>;
@group(0) @binding(16) var<storage, read_write> summaries: array<Summary>;
// At each root, the inverted high half of the least squared weight yet seen to leave it.
@group(0) @binding(17) var<storage, read_write> radii: array<atomic<u32>>;
// At each root, 1 more than the position that its least edge starts from.
@group(0) @binding(18) var<storage, read_write> choices: array<atomic<u32>>;
@group(0) @binding(19) var<storage, read_write> parents: array<atomic<u32>>;
// At each root, how many other points it has.
@group(0) @binding(20) var<storage, read_write> sizes: array<atomic<u32>>;

fn high_half(bits: u64) -> u32 {
    return u32(bits >> 32u);
}

fn radius_of(component: u32) -> u32 {
    return ~atomicLoad(&radii[component]);
}

// The largest component need not search, since all the others take an edge.
fn rests(component: u32) -> bool {
    return component == atomicLoad(&status.resting);
}

// The order of `Rank`.
fn precedes(a: vec3<u64>, b: vec3<u64>) -> bool {
    return a.x < b.x || (a.x == b.x && (a.y < b.y || (a.y == b.y && a.z < b.z)));
}

fn rank_from(position: u32) -> vec3<u64> {
    let edge = outlooks[position];
    let row = rows[position];
    let ends = u64(min(row, edge.end_row)) << 32u | u64(max(row, edge.end_row));
    return vec3(edge.weight, edge.length, ends);
}

@compute @workgroup_size(GROUP)
fn plant(@builtin(global_invocation_id) id: vec3<u32>) {
    let position = thread(id);
    if position < job.threads {
        components[position] = position;
        keys[position] = FAR;
    }
}

fn joined(a: Summary, b: Summary) -> Summary {
    let component = select(NONE, a.component, a.component == b.component);
    return Summary(min(a.core, b.core), min(a.row, b.row), component);
}

fn summary_at(position: u32) -> Summary {
    return Summary(high_half(cores[position]), rows[position], components[position]);
}

@compute @workgroup_size(GROUP)
fn summarise_level(@builtin(global_invocation_id) id: vec3<u32>) {
    let node = job.first + thread(id);
    if thread(id) >= job.threads || first_position(node) >= job.points {
        return;
    }
    if node < job.leaves {
        let right = 2u * node + u32(first_position(2u * node + 1u) < job.points);
        summaries[node] = joined(summaries[2u * node], summaries[right]);
        return;
    }
    let first = first_position(node);
    var summary = summary_at(first);
    for (var position = first + 1u; position < min(first + LEAF, job.points); position++) {
        summary = joined(summary, summary_at(position));
    }
    summaries[node] = summary;
}

// An exchange fails only because another has succeeded, so no thread waits for another.
@compute @workgroup_size(GROUP)
fn choose(@builtin(global_invocation_id) id: vec3<u32>) {
    let position = thread(id);
    if position >= job.threads || outlooks[position].state != KNOWN {
        return;
    }
    let component = components[position];
    if rests(component) || high_half(outlooks[position].weight) > radius_of(component) {
        return;
    }
    let own = rank_from(position);
    var rival = atomicLoad(&choices[component]);
    while rival == 0u || precedes(own, rank_from(rival - 1u)) {
        let result = atomicCompareExchangeWeak(&choices[component], rival, position + 1u);
        if result.exchanged {
            break;
        }
        rival = result.old_value;
    }
    check_loops();
}

// The component that a root's chosen edge leads to, or the root itself.
fn chosen_by(root: u32) -> u32 {
    let choice = atomicLoad(&choices[root]);
    if choice == 0u {
        return root;
    }
    return components[outlooks[choice - 1u].end];
}

@compute @workgroup_size(GROUP)
fn hook(@builtin(global_invocation_id) id: vec3<u32>) {
    let root = thread(id);
    if root >= job.threads || components[root] != root {
        return;
    }
    let other = chosen_by(root);
    // The order of edges is total, so the only cycles are of two components with one edge.
    let stays = root <= other && chosen_by(other) == root;
    atomicStore(&parents[root], select(other, root, stays));
    if !stays {
        let edge = rank_from(atomicLoad(&choices[root]) - 1u);
        keys[root] = edge.x;
        values[root] = edge.z;
        atomicAdd(&status.edges, 1u);
    }
}

// Whatever another thread has stored meanwhile is an ancestor too.
@compute @workgroup_size(GROUP)
fn climb(@builtin(global_invocation_id) id: vec3<u32>) {
    let root = thread(id);
    if root >= job.threads || components[root] != root {
        return;
    }
    var parent = atomicLoad(&parents[root]);
    for (var fuel = job.fuel; fuel > 0u; fuel--) {
        let next = atomicLoad(&parents[parent]);
        if next == parent {
            return;
        }
        parent = next;
        atomicStore(&parents[root], parent);
    }
    atomicAdd(&status.unfinished, 1u);
}

@compute @workgroup_size(GROUP)
fn merge(@builtin(global_invocation_id) id: vec3<u32>) {
    let position = thread(id);
    if position >= job.threads {
        return;
    }
    let root = atomicLoad(&parents[components[position]]);
    if components[position] == position && root != position {
        let size = atomicLoad(&sizes[position]) + 1u;
        let total = atomicAdd(&sizes[root], size) + size;
        if total > atomicLoad(&status.largest) {
            atomicMax(&status.largest, total);
        }
    }
    components[position] = root;
}

// Which of several equals rests changes the work, but not the tree.
@compute @workgroup_size(GROUP)
fn rest(@builtin(global_invocation_id) id: vec3<u32>) {
    let root = thread(id);
    let is_root = root < job.threads && components[root] == root;
    if is_root && atomicLoad(&sizes[root]) == atomicLoad(&status.largest) {
        atomicStore(&status.resting, root);
    }
}

@compute @workgroup_size(GROUP)
fn cores_by_row(@builtin(global_invocation_id) id: vec3<u32>) {
    if thread(id) < job.threads {
        values[rows[thread(id)]] = cores[thread(id)];
    }
}
