//! Products of matrices and tensors.

use std::collections::BTreeMap;

use super::{Call, Gap, Shape, broadcast};

pub(super) fn matmul(call: &Call, right_position: usize) -> Result<Shape, Gap> {
    multiply(&call.shape_from_rank(0, 1)?, &call.shape_from_rank(right_position, 1)?)
}

/// Neither is a scalar.
pub(super) fn multiply(left: &[i128], right: &[i128]) -> Result<Shape, Gap> {
    let (left_batch, left_matrix) = left.split_at(left.len().saturating_sub(2));
    let (right_batch, right_matrix) = right.split_at(right.len().saturating_sub(2));
    let (rows, depth) = left_matrix.split_at(left_matrix.len() - 1);
    ensure!(depth[0] == right_matrix[0], "cannot multiply {left:?} by {right:?}");
    Ok([&broadcast(left_batch, right_batch)?, rows, &right_matrix[1..]].concat())
}

pub(super) fn gemm(call: &Call, right_position: usize) -> Result<Shape, Gap> {
    let (mut left, mut right) = (call.shape_from_rank(0, 1)?, call.sizes::<2>(right_position)?);
    ensure!(left.len() == 2 || call.node.opset >= 29, "input 0 has shape {left:?}, not a matrix's");
    if call.flag("transA", false)? && left.len() >= 2 {
        let rank = left.len();
        left.swap(rank - 2, rank - 1);
    }
    if call.flag("transB", false)? {
        right.reverse();
    }
    ensure!(left.last() == Some(&right[0]), "cannot multiply {left:?} by {right:?}");
    Ok([&left[..left.len() - 1], &right[1..]].concat())
}

pub(super) fn determinant(call: &Call) -> Result<Shape, Gap> {
    let shape = call.shape_from_rank(0, 2)?;
    Ok(shape[..shape.len() - 2].to_vec())
}

pub(super) fn einsum(call: &Call) -> Result<Shape, Gap> {
    let equation = call.node.text("equation")?.unwrap_or_default();
    let misfit = || format!("equation {equation:?} does not suit its inputs");
    let compact = equation.replace(' ', "").replace("...", ".");
    let (terms, result) = compact.split_once("->").map_or((&*compact, None), |(t, r)| (t, Some(r)));
    // Each letter stands for one size and the dot for any number. Both broadcast.
    let mut labels: BTreeMap<char, (Shape, usize)> = BTreeMap::new();
    for (position, term) in terms.split(',').enumerate() {
        let shape = call.shape(position)?;
        let mut rest = shape.as_slice();
        let letters = term.chars().filter(|&label| label != '.').count();
        for label in term.chars() {
            let width = if label == '.' { shape.len().saturating_sub(letters) } else { 1 };
            let sizes = rest.split_off(..width).ok_or_else(misfit)?;
            let (known, uses) = labels.entry(label).or_default();
            (*known, *uses) = (broadcast(known, sizes)?, *uses + 1);
        }
        ensure!(rest.is_empty(), "{}", misfit());
    }
    labels.entry('.').or_default().1 = 1;
    let unsummed = labels.iter().filter(|(_, (_, uses))| *uses == 1).map(|(&label, _)| label);
    let result: String = result.map_or_else(|| unsummed.collect(), String::from);
    let mut shape = Vec::new();
    for label in result.chars() {
        shape.extend(&labels.get(&label).ok_or_else(misfit)?.0);
    }
    Ok(shape)
}
