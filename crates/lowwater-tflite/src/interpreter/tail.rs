//! Repeats the interpreter's allocations from the end of the arena, and those that it makes only
//! while loading. Pairs of sizes are for 32 bits and for 64.

use std::collections::BTreeMap;

use super::{Arena, Head};
use crate::WordSize;
use crate::device::Build;
use crate::kernels::Call;
use crate::model::{ALIGNMENT, Model, Tensor};

/// The arena's allocator, the planner and the model's allocator. A host's also keep statistics.
const ALLOCATORS: [u64; 2] = [116, 448];
const OPTIONS_ALLOCATOR: [u64; 2] = [8, 16];
const SUBGRAPH: [u64; 2] = [8, 24];
const EVAL_TENSOR: [u64; 2] = [12, 24];
const NODE: [u64; 2] = [32, 64];
const FULL_TENSOR: [u64; 2] = [40, 64];
const QUANTIZATION: [u64; 2] = [12, 24];
const SCRATCH_REQUEST: [u64; 2] = [12, 16];
const ALLOCATION_INFO: [u64; 2] = [24, 32];
const PLANNED_BUFFER: u64 = 40;
const RESOURCES: [u64; 2] = [12, 16];
const RESOURCE: [u64; 2] = [20, 40];

/// The scratch requests for which there is always room.
const SPARE_REQUESTS: u64 = 12;

/// About what one more operator adds to the tail.
pub(crate) fn operator_bytes(call: Call, build: Build, word: WordSize) -> u64 {
    let records = call.initial_records(build, word).chain(call.prepared_records(build, word));
    let records = records.map(|it| it.next_multiple_of(ALIGNMENT));
    let options = call.operator.kernel().map_or(0, |kernel| word.pick(kernel.options_bytes));
    let handles = word.bytes() * call.scratch(build).map_or(0, |sizes| sizes.len() as u64);
    word.pick(NODE) + options + records.sum::<u64>() + handles
}

/// What one more tensor does.
pub(crate) fn tensor_bytes(word: WordSize) -> u64 {
    word.pick(EVAL_TENSOR)
}

/// Bytes taken from an aligned end.
struct Stack {
    bytes: u64,
    word: WordSize,
}

impl Stack {
    fn take(&mut self, bytes: u64, alignment: u64) {
        if bytes > 0 {
            self.bytes = (self.bytes + bytes).next_multiple_of(alignment);
        }
    }

    fn take_structs(&mut self, sizes: [u64; 2], count: u64) {
        self.take(self.word.pick(sizes) * count, self.word.bytes());
    }

    /// A `TfLiteTensor`, which has its own copy of the zero points.
    fn take_full_tensor(&mut self, tensor: &Tensor) {
        self.take_structs(FULL_TENSOR, 1);
        if tensor.scale_count() > 0 {
            self.take_structs(QUANTIZATION, 1);
            self.take(4 + 4 * tensor.scale_count(), 4);
        }
    }
}

pub(super) fn arena(model: &Model, head: &Head, build: Build, word: WordSize) -> Arena {
    let mut tail = Stack { bytes: word.pick(ALLOCATORS), word };
    let resources = resources(model);
    if !resources.is_empty() {
        tail.take(word.pick(RESOURCES), ALIGNMENT);
        tail.take(word.pick(RESOURCE) * resources.len() as u64, ALIGNMENT);
    }
    let (subgraphs, tensors) = (model.subgraphs.len() as u64, model.tensors().count() as u64);
    tail.take_structs(OPTIONS_ALLOCATOR, 1);
    tail.take_structs(SUBGRAPH, subgraphs);
    tail.take_structs(EVAL_TENSOR, tensors);
    tail.take_structs(NODE, model.calls().count() as u64);
    for kernel in model.calls().filter_map(|call| call.operator.kernel()) {
        let bytes = word.pick(kernel.options_bytes);
        // Options are flags, or have an `int` or a pointer among them.
        let has_pointer = matches!(kernel.name, "FULLY_CONNECTED" | "VAR_HANDLE");
        tail.take(
            bytes,
            if has_pointer {
                word.bytes()
            } else if bytes < 4 {
                1
            } else {
                4
            },
        );
    }

    for call in model.calls() {
        call.initial_records(build, word).for_each(|bytes| tail.take(bytes, ALIGNMENT));
    }
    resources.values().for_each(|&bytes| tail.take(bytes, ALIGNMENT));
    let (mut requests, mut preparing) = (0, 0);
    let request_list = |requests| word.pick(SCRATCH_REQUEST) * (requests + SPARE_REQUESTS);
    for call in model.calls() {
        call.prepared_records(build, word).for_each(|bytes| tail.take(bytes, ALIGNMENT));
        let mut temporary = Stack { bytes: request_list(requests), word };
        call.fetched(build).for_each(|tensor| temporary.take_full_tensor(tensor));
        preparing = preparing.max(temporary.bytes + tail.bytes);
        requests += call.scratch(build).map_or(0, |sizes| sizes.len() as u64);
    }

    tail.take(word.bytes() * requests, word.bytes());
    tail.take(head.variable_bytes(), ALIGNMENT);
    let lists = request_list(requests)
        + word.bytes() * subgraphs
        + word.pick(ALLOCATION_INFO) * (tensors + requests);
    let planner = PLANNED_BUFFER * head.buffer_count();
    let planning = [lists, planner, tail.bytes].map(|it| it.next_multiple_of(ALIGNMENT));

    let main = &model.subgraphs[0];
    for ends in [&main.inputs, &main.outputs] {
        tail.take(word.bytes() * ends.len() as u64, ALIGNMENT);
        ends.iter().for_each(|&tensor| tail.take_full_tensor(&main.tensors[tensor]));
    }
    let (head_bytes, tail_bytes) = (head.bytes(), tail.bytes);
    let most = (head_bytes + tail_bytes).max(preparing).max(planning.iter().sum());
    Arena { bytes: most.next_multiple_of(ALIGNMENT), head_bytes, tail_bytes }
}

/// The bytes of each resource variable, by its shared name.
fn resources<'a>(model: &'a Model) -> BTreeMap<&'a [u8], u64> {
    let mut sizes = BTreeMap::new();
    for subgraph in &model.subgraphs {
        let mut names = BTreeMap::new();
        for call in subgraph.calls() {
            match call.operator.builtin() {
                "VAR_HANDLE" => {
                    let name = call.operator.options.and_then(|options| options.bytes(1).ok());
                    sizes.entry(name.unwrap_or_default()).or_insert(0);
                    names.extend(call.operator.outputs.first().zip(name));
                }
                "ASSIGN_VARIABLE" => {
                    let name = call.operator.input(0).and_then(|handle| names.get(&handle));
                    if let Some((name, value)) = name.zip(call.input(1)) {
                        sizes.entry(name).and_modify(|bytes| *bytes = value.bytes().max(*bytes));
                    }
                }
                _ => {}
            }
        }
    }
    sizes
}
