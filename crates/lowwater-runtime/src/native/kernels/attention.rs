//! `softmax(queries * keys * scale + mask) * values`, a few rows of the scores at a time.

use std::sync::{Mutex, PoisonError};

use lowwater_kernels::{
    Activation, Factors, Product, Walk, WeightOrder, Window, broadcast_strides, rows,
};

use super::product_of;
use crate::backend::Kernel;
use crate::native::call::{Call, require};
use crate::native::lower::TRANSPOSED;

/// Rows of scores in the workspace, which the threads divide among themselves.
const KEPT_ROWS: usize = 192;
/// Rows that a thread takes at once, at the least and at the most.
const BLOCK_ROWS: [usize; 2] = [12, 96];

/// A lowered `Attention` reads queries, keys as the right operand of a product, values and a mask.
pub(super) fn build(call: Call) -> Result<Kernel, String> {
    call.require_floats()?;
    let split = |shape: &[usize]| match *shape {
        [ref batch @ .., rows, columns] => (batch.to_vec(), rows, columns),
        [columns] => (Vec::new(), 1, columns),
        [] => (Vec::new(), 1, 1),
    };
    let (queries, keys, values) =
        (split(call.shape(0)?), split(call.shape(1)?), split(call.shape(2)?));
    let (mask, batch) = (split(call.shape(3).unwrap_or_default()), split(&call.output().shape).0);
    let ((_, height, depth), (_, length, width)) = (queries.clone(), values.clone());
    require(length > 0, "there are no keys")?;
    let strides =
        [&queries.0, &keys.0, &values.0, &mask.0].map(|it| broadcast_strides(it, batch.len()));
    let (walk, scale) = (Walk::new(&batch, strides), call.float("scale", 1.0)?);
    let key_order =
        if call.int(TRANSPOSED, 0)? != 0 { WeightOrder::ByColumn } else { WeightOrder::ByRow };
    let product = |rows, channels, columns, order| {
        let (window, activation) = (Window::pointwise(rows), Activation::NONE);
        Product { window, groups: 1, channels, columns, order, accumulates: false, activation }
    };
    let clears_nans = call.int("clears_nans", 0)? != 0;
    let kept = KEPT_ROWS.min(product_of(&batch) * height);

    let kernel = Kernel::new(move |operands, workers| {
        let [q, k, v] = [0, 1, 2].map(|position| operands.input::<f32>(position));
        let masks = operands.optional::<f32>(3);
        let (output, workspace) = operands.output_and_workspace::<f32, f32>(0);
        let block =
            (kept / workers.count() / 6 * 6).clamp(BLOCK_ROWS[0], BLOCK_ROWS[1]).min(height);
        let heads = output.chunks_exact_mut(height * width).enumerate();
        let blocks = heads.flat_map(|(head, output)| {
            output
                .chunks_mut(block * width)
                .enumerate()
                .map(move |(at, rows)| (head, at * block, rows))
        });
        let (blocks, slots) =
            (Mutex::new(blocks), Mutex::new(workspace.chunks_exact_mut(block * length)));
        workers.for_each(workers.count().min(kept / block), &|_| {
            let Some(slot) = take(&slots) else { return };
            while let Some((head, top, output)) = take(&blocks) {
                let (start, along) = (walk.start(head / walk.length), head % walk.length);
                let at = |side: usize| start[side] as usize + along * walk.steps[side] as usize;
                let count = output.len() / width;
                let scores = &mut slot[..count * length];
                let input = &q[(at(0) * height + top) * depth..][..count * depth];
                let weights = &k[at(1) * depth * length..][..depth * length];
                let factors = Factors { input, weights, ..Factors::default() };
                product(count, depth, length, key_order).run(factors, scores, workers);
                for (row, scores) in (top..).zip(scores.chunks_exact_mut(length)) {
                    let own =
                        masks.map(|all| &all[(at(3) * mask.1 + row % mask.1) * mask.2..][..mask.2]);
                    rows::masked_softmax(scores, scale, own.unwrap_or(&[0.0]));
                    // One NaN spoils the sum, and so all of the row.
                    if clears_nans && scores[0].is_nan() {
                        scores.fill(0.0);
                    }
                }
                let weights = &v[at(2) * length * width..][..length * width];
                let factors = Factors { input: scores, weights, ..Factors::default() };
                product(count, length, width, WeightOrder::ByRow).run(factors, output, workers);
            }
        });
    });
    Ok(Kernel { workspace_bytes: kept * length * size_of::<f32>(), ..kernel })
}

fn take<T>(items: &Mutex<impl Iterator<Item = T>>) -> Option<T> {
    items.lock().unwrap_or_else(PoisonError::into_inner).next()
}
