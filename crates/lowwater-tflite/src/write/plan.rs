//! Writes an order and offsets. Operators are reordered by permuting the offsets in their list.

use super::front::{Field, Front, Link};
use crate::TfliteError;
use crate::model::{Model, PLAN_NAME};

const PLAN_VERSION: i32 = 1;

/// `orders` has each subgraph's operators in their new order. Any old plan is dropped.
pub(crate) fn with_plan(
    model: &Model,
    orders: &[Vec<usize>],
    offsets: &[Option<u64>],
) -> Result<Vec<u8>, TfliteError> {
    let header = [PLAN_VERSION, model.subgraphs.len() as i32, offsets.len() as i32].map(Ok);
    let words = header.into_iter().chain(offsets.iter().map(|it| it.map_or(Ok(-1), i32::try_from)));
    let plan = words.map(|word| word.map(i32::to_le_bytes)).collect::<Result<Vec<_>, _>>();
    let plan =
        plan.map_err(|_| TfliteError::Unsupported("the arena passes the limit of 2 GiB".into()))?;

    let mut front = Front::new(model.file)?;
    let mut buffers = front.kept_list(model.root, 4, "buffer")?;
    let mut entries = other_metadata(model, &front)?;
    let name = front.text(PLAN_NAME);
    entries.push(front.table(&[(0, name), (1, Field::Int(buffers.len() as i32))]));
    buffers.push(front.buffer(plan.as_flattened()));
    let fields = [(4, front.list(&buffers)), (6, front.list(&entries))];
    let mut file = front.finish(model.root, &fields)?;

    let shift = file.len() - model.file.len();
    for (index, (subgraph, order)) in model.subgraphs.iter().zip(orders).enumerate() {
        let list = subgraph.table.vector(3, 4)?.position;
        for (at, &old) in (list..).step_by(4).zip(order) {
            let position = subgraph.operators[old].table.position;
            if position < list + 4 * order.len() {
                let cause =
                    format!("subgraph {index}: operator {old} lies within the operator list");
                return Err(TfliteError::Corrupt(cause));
            }
            file[shift + at..][..4].copy_from_slice(&((position - at) as u32).to_le_bytes());
        }
    }
    Ok(file)
}

/// The metadata entries that are not plans.
pub(super) fn other_metadata(model: &Model, front: &Front) -> Result<Vec<Link>, TfliteError> {
    let entries = model.root.each(6, "metadata entry", |table| {
        Ok((table.bytes(0)? != PLAN_NAME.as_bytes()).then(|| front.old(table.position)))
    })?;
    Ok(entries.into_iter().flatten().collect())
}
