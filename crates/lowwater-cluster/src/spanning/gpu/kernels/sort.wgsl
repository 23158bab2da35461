// One pass of a stable radix sort, on the byte of the keys at bit `job.at`. Each workgroup has a
// stretch of `job.stride` keys, and each of its threads keeps the counts of one digit.

@group(0) @binding(3) var<storage, read_write> sorted_keys: array<u64>;
@group(0) @binding(4) var<storage, read_write> sorted_values: array<u64>;
// For each stretch and each digit, how many keys have it, and then where the first goes.
@group(0) @binding(5) var<storage, read_write> counts: array<u32>;

const WORDS = DIGITS / 32u;
var<workgroup> tallies: array<atomic<u32>, DIGITS>;
var<workgroup> starts: array<u32, DIGITS>;
// For each digit, a bit for each thread whose key has it.
var<workgroup> holders: array<atomic<u32>, DIGITS * WORDS>;

fn digit_of(key: u64) -> u32 {
    return u32(key >> job.at) % DIGITS;
}

@compute @workgroup_size(DIGITS)
fn count_digits(
    @builtin(workgroup_id) group: vec3<u32>,
    @builtin(local_invocation_index) own: u32,
) {
    let end = min((group.x + 1u) * job.stride, job.points);
    for (var index = group.x * job.stride + own; index < end; index += DIGITS) {
        atomicAdd(&tallies[digit_of(keys[index])], 1u);
    }
    workgroupBarrier();
    counts[group.x * DIGITS + own] = atomicLoad(&tallies[own]);
}

@compute @workgroup_size(DIGITS)
fn sum_counts(@builtin(local_invocation_index) own: u32) {
    let end = (job.points + job.stride - 1u) / job.stride * DIGITS;
    var total = 0u;
    for (var index = own; index < end; index += DIGITS) {
        total += counts[index];
    }
    starts[own] = total;
    workgroupBarrier();
    var start = 0u;
    for (var digit = 0u; digit < own; digit++) {
        start += starts[digit];
    }
    for (var index = own; index < end; index += DIGITS) {
        let count = counts[index];
        counts[index] = start;
        start += count;
    }
}

@compute @workgroup_size(DIGITS)
fn move_keys(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) own: u32) {
    starts[own] = counts[group.x * DIGITS + own];
    for (var offset = 0u; offset < job.stride; offset += DIGITS) {
        let index = group.x * job.stride + offset + own;
        let key = keys[min(index, job.points - 1u)];
        let digit = digit_of(key);
        let bit = 1u << (own % 32u);
        if index < job.points {
            atomicOr(&holders[own / 32u * DIGITS + digit], bit);
        }
        workgroupBarrier();
        if index < job.points {
            let before = atomicLoad(&holders[own / 32u * DIGITS + digit]) & (bit - 1u);
            var place = starts[digit] + countOneBits(before);
            for (var word = 0u; word < own / 32u; word++) {
                place += countOneBits(atomicLoad(&holders[word * DIGITS + digit]));
            }
            sorted_keys[place] = key;
            sorted_values[place] = values[index];
        }
        workgroupBarrier();
        for (var word = 0u; word < WORDS; word++) {
            starts[own] += countOneBits(atomicExchange(&holders[word * DIGITS + own], 0u));
        }
        workgroupBarrier();
    }
    check_loops();
}
