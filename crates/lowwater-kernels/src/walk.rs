//! Goes through a shape in row-major order, and tracks a position in each of several tensors.

use bytemuck::{Pod, cast_slice, cast_slice_mut};

use crate::Workers;

/// The side of the blocks in which a matrix is transposed. Of floats, it is a cache line.
const SIDE: usize = 16;

/// The strides of a row-major tensor.
pub fn dense_strides(shape: &[usize]) -> Vec<isize> {
    (0..shape.len()).map(|axis| shape[axis + 1..].iter().product::<usize>() as isize).collect()
}

/// The strides of a row-major tensor that is broadcast to `rank` dimensions.
pub fn broadcast_strides(shape: &[usize], rank: usize) -> Vec<isize> {
    let own = dense_strides(shape).into_iter().zip(shape);
    let own = own.map(|(stride, &size)| if size == 1 { 0 } else { stride });
    let mut strides: Vec<_> = own.rev().chain(std::iter::repeat(0)).take(rank).collect();
    strides.reverse();
    strides
}

/// A shape, with axes merged wherever all `N` tensors allow, as a list of rows.
#[derive(Clone, Debug)]
pub struct Walk<const N: usize> {
    /// Sizes and strides of the axes outside a row, innermost first.
    outer: Vec<(usize, [isize; N])>,
    /// Elements in a row.
    pub length: usize,
    /// Each tensor's stride along a row.
    pub steps: [isize; N],
}

impl<const N: usize> Walk<N> {
    /// Each list of `strides` has one for each axis of `shape`.
    pub fn new(shape: &[usize], strides: [Vec<isize>; N]) -> Self {
        let mut outer: Vec<(usize, [isize; N])> = Vec::new();
        for (axis, &size) in shape.iter().enumerate().rev().filter(|&(_, &size)| size != 1) {
            let steps = strides.each_ref().map(|strides| strides[axis]);
            match outer.last_mut() {
                Some((inner, by)) if by.map(|by| by * *inner as isize) == steps => *inner *= size,
                _ => outer.push((size, steps)),
            }
        }
        let (length, steps) = if outer.is_empty() { (1, [0; N]) } else { outer.remove(0) };
        Self { outer, length, steps }
    }

    /// Whether there is one row.
    pub fn is_flat(&self) -> bool {
        self.outer.is_empty()
    }

    /// Each tensor's position at the start of `row`.
    pub fn start(&self, mut row: usize) -> [isize; N] {
        let mut positions = [0; N];
        for (size, strides) in &self.outer {
            let at = (row % size) as isize;
            positions.iter_mut().zip(strides).for_each(|(position, by)| *position += at * by);
            row /= size;
        }
        positions
    }
}

/// Fills `output` by walking through `input` from element `first`. Elements have `width` bytes,
/// which is 1, 2, 4 or 8.
pub fn gather(
    walk: &Walk<1>,
    first: usize,
    width: usize,
    input: &[u8],
    output: &mut [u8],
    workers: &Workers,
) {
    match width {
        1 => gather_as::<u8>(walk, first, input, output, workers),
        2 => gather_as::<u16>(walk, first, input, output, workers),
        4 => gather_as::<u32>(walk, first, input, output, workers),
        _ => gather_as::<u64>(walk, first, input, output, workers),
    }
}

fn gather_as<T: Pod + Send + Sync>(
    walk: &Walk<1>,
    first: usize,
    input: &[u8],
    output: &mut [u8],
    workers: &Workers,
) {
    let (input, [step]) = (cast_slice::<u8, T>(input), walk.steps);
    // Rows along the next axis out are evenly spaced, which spares most of the divisions.
    let (height, [down]) = walk.outer.first().copied().unwrap_or((1, [0]));
    let unit = walk.length * if down == 1 { SIDE } else { 1 };
    workers.for_each_piece(cast_slice_mut(output), unit, unit, &|piece, mut rows| {
        let (mut row, mut start, mut left) = (piece * unit / walk.length, 0, 0);
        while !rows.is_empty() {
            if left == 0 {
                (start, left) = (first as isize + walk.start(row)[0], height - row % height);
            }
            let count = if down == 1 { SIDE.min(left).min(rows.len() / walk.length) } else { 1 };
            let (output, rest) = rows.split_at_mut(count * walk.length);
            if count > 1 {
                transpose(input, start, step, walk.length, output);
            } else if step == 1 {
                output.copy_from_slice(&input[start as usize..][..walk.length]);
            } else {
                for (at, element) in output.iter_mut().enumerate() {
                    *element = input[(start + at as isize * step) as usize];
                }
            }
            (rows, row) = (rest, row + count);
            (start, left) = (start + down * count as isize, left - count);
        }
    });
}

/// Fills up to [`SIDE`] rows of `length`, whose columns are runs of the input that are `step` apart.
fn transpose<T: Pod>(input: &[T], start: isize, step: isize, length: usize, rows: &mut [T]) {
    let (count, mut block) = (rows.len() / length, [[T::zeroed(); SIDE]; SIDE]);
    for first in (0..length).step_by(SIDE) {
        let width = SIDE.min(length - first);
        for (column, target) in (first..).zip(&mut block[..width]) {
            let run = &input[(start + column as isize * step) as usize..];
            match run.first_chunk() {
                Some(whole) => *target = *whole,
                None => target[..count].copy_from_slice(&run[..count]),
            }
        }
        for (at, row) in (0..SIDE).zip(rows.chunks_exact_mut(length)) {
            match row[first..].first_chunk_mut::<SIDE>() {
                Some(whole) => *whole = std::array::from_fn(|column| block[column][at]),
                None => row[first..].iter_mut().zip(&block).for_each(|(to, run)| *to = run[at]),
            }
        }
    }
}
