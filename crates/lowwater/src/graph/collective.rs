//! Validates collectives, and makes an asynchronous one hold its buffers until its wait.

use std::collections::{HashMap, HashSet};

use index_vec::IndexVec;

use super::{GraphError, GraphSpec, Op, OpId, Tensor, TensorId};

pub(super) fn resolve(
    spec: &GraphSpec,
    op_ids: &HashMap<&str, OpId>,
    tensors: &mut IndexVec<TensorId, Tensor>,
    ops: &mut IndexVec<OpId, Op>,
) -> Result<(), GraphError> {
    let mut waits = Vec::new();
    for (id, op) in ops.indices().zip(&spec.ops) {
        let Some(collective) = &op.collective else { continue };
        let refuse = |cause: &str| Err(GraphError::op(&op.name, cause));
        if op.repeatable {
            return refuse("is a collective, so it cannot be repeatable");
        }
        if collective.group.as_deref().is_some_and(is_empty_or_repeats) {
            return refuse("has a group that is empty or names a rank twice");
        }
        let Some(name) = &collective.wait else { continue };
        match op_ids.get(name.as_str()) {
            Some(&wait) if spec.ops[wait.index()].collective.is_none() => waits.push((id, wait)),
            Some(_) => return refuse(&format!("has the wait {name:?}, which is a collective")),
            None => return refuse(&format!("has the wait {name:?}, which is not an operator")),
        }
    }

    let mut complete_at = HashMap::new();
    for (start, wait) in waits {
        let Op { mut reads, writes, .. } = ops[start].clone();
        reads.retain(|&read| tensors[read].overwritten_by != Some(start));
        // A new copy of an input would end the life of the one that is being sent.
        for writer in reads.iter().filter_map(|&read| tensors[read].writer) {
            ops[writer].repeatable = false;
        }
        reads.iter().chain(&writes).for_each(|&buffer| tensors[buffer].may_leave = false);
        complete_at.extend(writes.iter().map(|&write| (write, wait)));
        ops[wait].reads.extend(reads.into_iter().chain(writes));
        ops[wait].after.push(start);
        ops[wait].repeatable = false;
    }
    // The outputs hold nothing that can be read until the wait.
    for (id, op) in ops.iter_mut_enumerated() {
        let awaited = op.reads.iter().filter_map(|read| complete_at.get(read));
        op.after.extend(awaited.filter(|&&wait| wait != id));
    }
    Ok(())
}

fn is_empty_or_repeats(group: &[u32]) -> bool {
    let is_ascending = group.is_sorted_by(|a, b| a < b);
    group.is_empty() || !is_ascending && group.iter().collect::<HashSet<_>>().len() < group.len()
}
