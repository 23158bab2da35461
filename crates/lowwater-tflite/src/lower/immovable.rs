//! Finds what makes a model depend on where its tensors are, or on more than its graph says.

use crate::TfliteError;
use crate::kernels::Call;
use crate::model::{Model, Storage, Tensor};

pub(crate) fn refuse_immovable(model: &Model) -> Result<(), TfliteError> {
    for (index, subgraph) in model.subgraphs.iter().enumerate() {
        let mut is_set = vec![false; subgraph.tensors.len()];
        subgraph.inputs.iter().for_each(|&input| is_set[input] = true);
        for (position, call) in subgraph.calls().enumerate() {
            if let Some(cause) =
                hides_state(model, call).or_else(|| breaks_data_flow(call, &mut is_set))
            {
                let kind = &call.operator.kind;
                let place = format!("operator {position} ({kind}) of subgraph {index}");
                return Err(TfliteError::Immovable(format!("{place} {cause}")));
            }
        }
    }
    Ok(())
}

/// Each tensor of the arena must be written once, and only then read.
fn breaks_data_flow(Call { operator, tensors }: Call, is_set: &mut [bool]) -> Option<String> {
    let unset = operator.inputs.iter().flatten().filter(|&&input| !is_set[input]);
    let is_in_arena = |tensor: &&Tensor| tensor.storage == Storage::Arena && tensor.bytes() > 0;
    if let Some(tensor) = unset.map(|&input| &tensors[input]).find(is_in_arena) {
        return Some(format!("reads tensor {:?} before anything writes it", tensor.name));
    }
    let is_reused = |&&output: &&usize| match tensors[output].storage {
        Storage::Variable => false,
        Storage::Constant => true,
        Storage::Arena | Storage::Handle => std::mem::replace(&mut is_set[output], true),
    };
    let name = &tensors[*operator.outputs.iter().find(is_reused)?].name;
    Some(format!("writes tensor {name:?}, which is a constant or was written before"))
}

fn hides_state(model: &Model, call: Call) -> Option<String> {
    let is_variable = |&output: &usize| call.tensors[output].storage == Storage::Variable;
    let cause =
        if model.offsets.is_some() && call.operator.is_custom && call.operator.kernel().is_none() {
            "may have the addresses of the model's own plan compiled in"
        } else if call.operator.kind == "CIRCULAR_BUFFER"
            && !call.operator.outputs.iter().all(is_variable)
        {
            "keeps state in an output that is not a variable"
        } else if call.resizes_output() {
            "will give its output another size than the file does"
        } else {
            return None;
        };
    Some(cause.into())
}
