//! The order that operators must keep because of state that is not among their tensors.

use std::collections::HashMap;

use crate::model::{Model, Operator, Storage, Subgraph};

/// Something that outlives an operator, and that others read or change.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum State<'a> {
    /// A resource variable, by its shared name.
    Resource(&'a [u8]),
    /// A variable tensor, by index.
    Tensor(usize),
}

/// The constraints on one operator.
#[derive(Default)]
pub(super) struct Effects {
    /// Operators that must precede it, by index.
    pub after: Vec<usize>,
    /// Operators may not cross a barrier, so each barrier has a phase to itself.
    pub phase: u32,
}

pub(super) fn effects(model: &Model, subgraph: &Subgraph) -> Vec<Effects> {
    let mut handles = HashMap::new();
    // For each state, its last change and the reads since.
    let mut history: HashMap<State, (Option<usize>, Vec<usize>)> = HashMap::new();
    let (mut all, mut phase) = (Vec::new(), 0);
    for (index, operator) in subgraph.operators.iter().enumerate() {
        let operands = operator.inputs.iter().flatten().chain(&operator.outputs);
        let variables = operands.filter(|&&t| subgraph.tensors[t].storage == Storage::Variable);
        let mut touched: Vec<_> = variables.map(|&tensor| (State::Tensor(tensor), true)).collect();
        let mut is_barrier = is_opaque(operator)
            || operator.callees.iter().any(|&callee| has_state(&model.subgraphs[callee]));
        match operator.builtin() {
            "VAR_HANDLE" => {
                let name = operator.options.and_then(|options| options.bytes(1).ok());
                handles.extend(operator.outputs.first().zip(name));
            }
            kind @ ("READ_VARIABLE" | "ASSIGN_VARIABLE") => {
                match operator.input(0).and_then(|handle| handles.get(&handle)) {
                    Some(name) => touched.push((State::Resource(name), kind == "ASSIGN_VARIABLE")),
                    None => is_barrier = true,
                }
            }
            _ => {}
        }
        let mut after = Vec::new();
        for (state, changes) in touched {
            let (last_change, reads) = history.entry(state).or_default();
            after.extend(last_change.filter(|&other| other != index));
            if changes {
                after.append(reads);
                *last_change = Some(index);
            } else {
                reads.push(index);
            }
        }
        all.push(Effects { after, phase: phase + u32::from(is_barrier) });
        phase += 2 * u32::from(is_barrier);
    }
    all
}

/// Whether it may have effects that we cannot follow. A custom operator can even end the run.
fn is_opaque(operator: &Operator) -> bool {
    let kind = operator.builtin();
    matches!(kind, "" | "CALL" | "CALL_ONCE" | "DELEGATE" | "MULTINOMIAL")
        || kind.starts_with("builtin")
        || kind.starts_with("HASHTABLE")
        || kind.starts_with("RANDOM")
}

fn has_state(callee: &Subgraph) -> bool {
    let is_stateful = |operator: &Operator| {
        is_opaque(operator) || !operator.callees.is_empty() || operator.kind.ends_with("_VARIABLE")
    };
    callee.operators.iter().any(is_stateful)
        || callee.tensors.iter().any(|tensor| tensor.storage == Storage::Variable)
}
