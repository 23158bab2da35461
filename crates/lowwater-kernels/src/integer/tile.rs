//! The innermost loops of an integer product.

use super::WIDTH;

/// Rows of a full tile.
pub(super) const TALL: usize = 6;

pub(super) type Sums = [[i32; WIDTH]; TALL];

/// Sets the first few `sums` to the products of as many `rows` with a panel.
#[inline(always)]
pub(super) fn multiply(rows: &[i16], panel: &[u8], sums: &mut Sums) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        let depth = panel.len() / WIDTH;
        let (mut rows, mut sums) = (rows, &mut sums[..]);
        while !rows.is_empty() {
            // SAFETY: the processor has the instructions.
            let done = unsafe {
                match rows.len() {
                    count if count >= TALL * depth => with_avx2::<TALL>(rows, panel, sums),
                    count if count >= 2 * depth => with_avx2::<2>(rows, panel, sums),
                    _ => with_avx2::<1>(rows, panel, sums),
                }
            };
            (rows, sums) = (&rows[done * depth..], &mut sums[done..]);
        }
        return;
    }
    plainly(rows, panel, sums);
}

fn plainly(rows: &[i16], panel: &[u8], sums: &mut Sums) {
    for (row, sums) in rows.chunks_exact(panel.len() / WIDTH).zip(sums) {
        *sums = [0; WIDTH];
        for (&[a, b], weights) in row.as_chunks().0.iter().zip(panel.as_chunks::<{ 2 * WIDTH }>().0)
        {
            for (sum, &[first, second]) in sums.iter_mut().zip(weights.as_chunks().0) {
                *sum +=
                    i32::from(a) * i32::from(first as i8) + i32::from(b) * i32::from(second as i8);
            }
        }
    }
}

/// Multiplies in 16 bits, since the instruction for bytes saturates. Returns `ROWS`.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
#[expect(clippy::needless_range_loop, reason = "indexed loops over arrays unroll into registers")]
fn with_avx2<const ROWS: usize>(rows: &[i16], panel: &[u8], sums: &mut [[i32; WIDTH]]) -> usize {
    use std::arch::x86_64::{
        __m256i, _mm_loadu_si128, _mm256_add_epi32, _mm256_cvtepi8_epi16, _mm256_madd_epi16,
        _mm256_set1_epi32, _mm256_setzero_si256,
    };

    let depth = panel.len() / WIDTH;
    assert!(rows.len() >= ROWS * depth && sums.len() >= ROWS);
    let mut totals = [[_mm256_setzero_si256(); 2]; ROWS];
    // SAFETY: each pair is within its row and within the panel, and two vectors are a row of sums.
    unsafe {
        for pair in 0..depth / 2 {
            let weights = panel.as_ptr().add(pair * 2 * WIDTH);
            let low = _mm256_cvtepi8_epi16(_mm_loadu_si128(weights.cast()));
            let high = _mm256_cvtepi8_epi16(_mm_loadu_si128(weights.add(WIDTH).cast()));
            for row in 0..ROWS {
                let both = rows.as_ptr().add(row * depth + 2 * pair).cast::<i32>().read_unaligned();
                let both = _mm256_set1_epi32(both);
                totals[row][0] = _mm256_add_epi32(totals[row][0], _mm256_madd_epi16(both, low));
                totals[row][1] = _mm256_add_epi32(totals[row][1], _mm256_madd_epi16(both, high));
            }
        }
        for row in 0..ROWS {
            sums[row] = std::mem::transmute::<[__m256i; 2], [i32; WIDTH]>(totals[row]);
        }
    }
    ROWS
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Only this reaches the plain loops on a processor that has a faster way.
    #[test]
    fn every_way_gives_the_exact_sums() {
        let depth = 38;
        let panel: Vec<_> = (0..WIDTH * depth).map(|at| (at * 37) as u8).collect();
        for height in 1..=TALL {
            let rows: Vec<_> =
                (0..height * depth).map(|at| (at * 101 % 511) as i16 - 255).collect();
            let [mut fast, mut plain] = [Sums::default(); 2];
            multiply(&rows, &panel, &mut fast);
            plainly(&rows, &panel, &mut plain);
            let weight = |k: usize| i32::from(panel[k / 2 * 2 * WIDTH + 2 * 3 + k % 2] as i8);
            let expected: i32 = (0..depth).map(|k| i32::from(rows[k]) * weight(k)).sum();
            assert_eq!((fast, plain[0][3]), (plain, expected));
        }
    }
}
