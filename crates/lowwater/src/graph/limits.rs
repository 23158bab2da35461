//! Refuses a graph that is larger than the passes allow for. `docs/formats.md` lists the limits.

use super::{Graph, GraphError, GraphSpec};

/// The most operators in one graph.
pub const MAX_OPS: usize = 1_000_000;

/// The most that a graph's bytes, costs or FLOPs may sum to. It leaves passes room to add them.
pub const MAX_TOTAL: u64 = 1 << 62;

/// The most memories. The packer goes over all buffers for each.
pub const MAX_POOLS: usize = 256;

/// The most for each cost of a far place. It leaves room to multiply them by bytes.
pub const MAX_FAR_COST: u64 = 1 << 48;

/// The longest names, in bytes. A plan spells them out for every run and every placement.
const MAX_NAME: usize = 1 << 16;
const MAX_POOL_NAME: usize = 256;

pub(super) fn check(spec: &GraphSpec) -> Result<(), GraphError> {
    if spec.ops.len() > MAX_OPS {
        return Err(GraphError::TooManyOps);
    }
    let far = spec.far.unwrap_or_default();
    if far.link_cost_per_mib.max(far.drag_per_mib).max(far.start_cost) > MAX_FAR_COST {
        return Err(GraphError::FarTooCostly);
    }
    check_totals(spec)
}

impl Graph {
    /// Refuses a graph whose arena would be slow to pack, or whose plan would dwarf it. Such a
    /// graph still opens, and its stored plans can be checked.
    pub fn check_plannable(&self) -> Result<(), GraphError> {
        if self.pools().len() > MAX_POOLS {
            return Err(GraphError::TooManyPools);
        }
        check_names("tensor", self.spec().tensors.iter().map(|tensor| &tensor.name), MAX_NAME)?;
        check_names("operator", self.spec().ops.iter().map(|op| &op.name), MAX_NAME)?;
        check_names("pool", self.pools().iter().map(|pool| &pool.name), MAX_POOL_NAME)
    }
}

fn check_names<'a>(
    noun: &'static str,
    mut names: impl Iterator<Item = &'a String>,
    limit: usize,
) -> Result<(), GraphError> {
    match names.find(|name| name.len() > limit) {
        Some(name) => Err(GraphError::LongName { noun, start: format!("{name:.40}"), limit }),
        None => Ok(()),
    }
}

fn check_totals(spec: &GraphSpec) -> Result<(), GraphError> {
    let add = |total: &mut u64, amount: u64, quantity, what: &str, name: &str| {
        *total = total.saturating_add(amount);
        if *total > MAX_TOTAL {
            return Err(GraphError::Overflow { place: format!("{what} {name:?}"), quantity });
        }
        Ok(())
    };
    let (mut bytes, mut cost, mut flops) = (0, 0, 0);
    for tensor in &spec.tensors {
        add(&mut bytes, tensor.bytes, "bytes", "tensor", &tensor.name)?;
    }
    for op in &spec.ops {
        add(&mut bytes, op.workspace, "bytes", "operator", &op.name)?;
        add(&mut flops, op.flops, "FLOPs", "operator", &op.name)?;
        add(&mut cost, op.cost.unwrap_or(op.flops.max(1)), "costs", "operator", &op.name)?;
    }
    Ok(())
}
