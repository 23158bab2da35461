//! Finds the memories of a graph, and the one that each tensor must go in.

use std::collections::HashMap;

use index_vec::IndexVec;

use super::{GraphError, GraphSpec, PoolSpec, Tensor, TensorId};

pub(super) fn assign(
    spec: &GraphSpec,
    tensors: &mut IndexVec<TensorId, Tensor>,
) -> Result<Vec<PoolSpec>, GraphError> {
    let is_declared = !spec.pools.is_empty();
    let mut pools = if is_declared { spec.pools.clone() } else { vec![PoolSpec::default()] };
    let mut indices = HashMap::new();
    for (index, pool) in pools.iter().enumerate() {
        if indices.insert(pool.name.clone(), index).is_some() {
            return Err(GraphError::PoolDeclaredTwice(pool.name.clone()));
        }
    }
    for (declared, tensor) in spec.tensors.iter().zip(tensors).filter(|(_, t)| t.bytes > 0) {
        let Some(name) = &declared.pool else {
            // A later version goes where the earlier one is.
            tensor.pool = (!is_declared && declared.overwrites.is_none()).then_some(0);
            continue;
        };
        if !indices.contains_key(name) {
            if is_declared {
                let cause = format!("is in pool {name:?}, which is not among the pools");
                return Err(GraphError::tensor(&declared.name, cause));
            }
            indices.insert(name.clone(), pools.len());
            pools.push(PoolSpec { name: name.clone(), capacity: None });
        }
        tensor.pool = Some(indices[name]);
    }
    Ok(pools)
}
