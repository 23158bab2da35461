//! Lowers one subgraph to a graph whose tensors and operators have the subgraph's indices.

mod effects;
mod immovable;

use lowwater::graph::{GraphSpec, OpSpec, OverlapSpec, PartSpec, TensorSpec};

use crate::Kernels;
use crate::device::Build;
use crate::kernels::{Call, Overlap};
use crate::model::{ALIGNMENT, Model, Storage};
pub(crate) use immovable::refuse_immovable;

/// Workspaces have room for the scratch buffers of `builds`. `frame_bytes` is what each subgraph
/// needs while it runs. The tensors for which `may_share` is false stay apart from all others.
pub(crate) fn lower(
    model: &Model,
    index: usize,
    kernels: Kernels,
    builds: &[Build],
    frame_bytes: &[u64],
    may_share: impl Fn(usize) -> bool,
) -> GraphSpec {
    let subgraph = &model.subgraphs[index];
    let name = |&tensor: &usize| subgraph.tensors[tensor].name.clone();
    let op_name = |position: usize| format!("{position}:{}", subgraph.operators[position].kind);
    let mut is_used = vec![false; subgraph.tensors.len()];
    let operands =
        subgraph.operators.iter().flat_map(|op| op.inputs.iter().flatten().chain(&op.outputs));
    operands.chain(&subgraph.inputs).chain(&subgraph.outputs).for_each(|&t| is_used[t] = true);

    let mut spec =
        GraphSpec { outputs: subgraph.outputs.iter().map(name).collect(), ..GraphSpec::default() };
    for (tensor, is_used) in subgraph.tensors.iter().zip(is_used) {
        let resident = matches!(tensor.storage, Storage::Constant | Storage::Variable);
        let is_sized = resident || is_used && tensor.storage == Storage::Arena;
        spec.tensors.push(TensorSpec {
            name: tensor.name.clone(),
            bytes: if is_sized { tensor.padded_bytes() } else { 0 },
            resident,
            alignment: Some(ALIGNMENT),
            ..TensorSpec::default()
        });
    }
    for ((position, call), effects) in
        subgraph.calls().enumerate().zip(effects::effects(model, subgraph))
    {
        let operator = call.operator;
        let frame = operator.callees.iter().map(|&callee| frame_bytes[callee]).max();
        let writes = operator.outputs.iter().filter(|&&output| !spec.tensors[output].resident);
        spec.ops.push(OpSpec {
            name: op_name(position),
            kind: operator.kind.clone(),
            reads: operator.inputs.iter().flatten().map(name).collect(),
            writes: writes.map(name).collect(),
            workspace: frame.unwrap_or_else(|| call.scratch_bytes(builds)),
            phase: effects.phase,
            after: effects.after.into_iter().map(op_name).collect(),
            ..OpSpec::default()
        });
        offer_inputs(call, kernels, &mut spec, &may_share);
    }
    spec
}

fn offer_inputs(
    call: Call,
    kernels: Kernels,
    spec: &mut GraphSpec,
    may_share: impl Fn(usize) -> bool,
) {
    let is_shareable = |t: usize| call.tensors[t].storage == Storage::Arena && may_share(t);
    for (input, overlap) in call.overlaps(kernels) {
        let output = call.operator.outputs[0];
        if is_shareable(input) && is_shareable(output) {
            let input = spec.tensors[input].name.clone();
            match overlap {
                Overlap::InPlace => spec.tensors[output].reuses.push(input),
                Overlap::Around(offset) => {
                    spec.tensors[output].contains.push(PartSpec { input, offset });
                }
                Overlap::Lead(lead) => {
                    let lead = lead.next_multiple_of(ALIGNMENT);
                    spec.tensors[output].overlaps.push(OverlapSpec { input, lead });
                }
            }
        }
    }
}
