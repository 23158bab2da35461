// What every kernel shares. Squared distances travel as their bits, which sort as they do.

enable wgpu_f64;

// `Launch` in `launch.rs`.
struct Launch {
    threads: u32,
    first: u32,
    stride: u32,
    at: u32,
    fuel: u32,
    points: u32,
    dimensions: u32,
    leaves: u32,
    k: u32,
    wanted: u32,
    width: u32,
    batch: u32,
    split: u32,
    zero: u32,
}
var<immediate> job: Launch;

// `Status` in `launch.rs`.
struct Status {
    unfinished: atomic<u32>,
    searchers: atomic<u32>,
    cut_short: atomic<u32>,
    edges: atomic<u32>,
    largest: atomic<u32>,
    resting: atomic<u32>,
}

@group(0) @binding(0) var<storage, read_write> status: Status;
@group(0) @binding(1) var<storage, read_write> keys: array<u64>;
@group(0) @binding(2) var<storage, read_write> values: array<u64>;

const NONE = 0xffffffffu;
const FAR = 0xfffffffffffffffflu;

fn thread(id: vec3<u32>) -> u32 {
    return id.y * THREADS_PER_ROW + id.x;
}

// Mesa's software driver ends all loops early once a thread has made 65,535 turns. The host hands
// out fuel that stays below that, and this makes a miscount an error and not a wrong tree.
fn check_loops() {
    var turns = 0u;
    var trace = 1u;
    for (; turns < 3u + job.zero; turns++) {
        trace *= 3u;
    }
    if trace != 27u {
        atomicStore(&status.cut_short, 1u);
    }
}
