//! The innermost loops of integer products, for x86. `plain.rs` says what each does.
#![expect(clippy::needless_range_loop, reason = "indexed loops over arrays unroll into registers")]

use std::arch::x86_64::{
    __m128i, __m256, __m256i, _mm_packus_epi16, _mm_set1_epi8, _mm_unpackhi_epi8,
    _mm_unpacklo_epi8, _mm_xor_si128, _mm256_add_epi32, _mm256_add_ps, _mm256_castsi256_si128,
    _mm256_cvtepi32_ps, _mm256_cvtepu8_epi16, _mm256_cvtps_epi32, _mm256_extracti128_si256,
    _mm256_loadu_si256, _mm256_madd_epi16, _mm256_max_ps, _mm256_min_ps, _mm256_mul_ps,
    _mm256_mullo_epi32, _mm256_packs_epi32, _mm256_permute4x64_epi64, _mm256_set1_epi16,
    _mm256_set1_epi32, _mm256_set1_ps, _mm256_setzero_si256, _mm256_slli_epi16, _mm256_srai_epi16,
    _mm256_sub_epi16, _mm256_sub_epi32,
};

use bytemuck::cast;

use super::bytewise::Bytewise;
use super::{Columns, Finish, Loops, Pair, QUAD, Rows, TALL, WIDTH, put};

pub(super) type Row = [__m256i; 2];

/// Proof that the processor has the instructions.
#[derive(Clone, Copy)]
pub(super) struct Avx2(());

impl Avx2 {
    pub fn detect() -> Option<Self> {
        is_x86_feature_detected!("avx2").then_some(Self(()))
    }
}

// SAFETY, of each block: an `Avx2` exists.
impl Loops for Avx2 {
    type Row = Row;
    type Scratch = Bytewise;

    #[inline(always)]
    fn enter(self, work: impl FnOnce()) {
        #[target_feature(enable = "avx2")]
        fn enter(work: impl FnOnce()) {
            work();
        }
        unsafe { enter(work) }
    }

    #[inline(always)]
    fn prepare(self, rows: Rows, zero: i32, panels: usize, scratch: &mut Self::Scratch) {
        unsafe { scratch.fill(rows, zero, panels) };
    }

    #[inline(always)]
    fn multiply(
        self,
        rows: Rows,
        top: usize,
        panel: &[u8],
        scratch: &mut Self::Scratch,
        sums: &mut [Row; TALL],
    ) {
        if scratch.is_filled {
            return unsafe { scratch.multiply(top, panel, sums) };
        }
        let (depth, mut rows, mut sums) = (rows.depth, rows.tile(top), &mut sums[..]);
        while !rows.is_empty() {
            let done = unsafe {
                match rows.len() {
                    count if count >= TALL * depth => multiply::<TALL>(rows, panel, sums),
                    count if count >= 2 * depth => multiply::<2>(rows, panel, sums),
                    _ => multiply::<1>(rows, panel, sums),
                }
            };
            (rows, sums) = (&rows[done * depth..], &mut sums[done..]);
        }
    }

    #[inline(always)]
    fn weigh(self, [low, high]: Row, bytes: [[u8; WIDTH]; 2], flip: u8, weights: &Pair) -> Row {
        let (weights, [first, second]): (Row, [__m128i; 2]) = (cast(*weights), cast(bytes));
        unsafe {
            let flip = _mm_set1_epi8(flip as i8);
            let (first, second) = (_mm_xor_si128(first, flip), _mm_xor_si128(second, flip));
            let front = _mm256_cvtepu8_epi16(_mm_unpacklo_epi8(first, second));
            let back = _mm256_cvtepu8_epi16(_mm_unpackhi_epi8(first, second));
            [
                _mm256_add_epi32(low, _mm256_madd_epi16(front, weights[0])),
                _mm256_add_epi32(high, _mm256_madd_epi16(back, weights[1])),
            ]
        }
    }

    #[inline(always)]
    fn steps(self, bytes: [u8; WIDTH], flip: u8, zero: i16) -> [i16; WIDTH] {
        unsafe {
            let levels =
                _mm256_cvtepu8_epi16(_mm_xor_si128(cast(bytes), _mm_set1_epi8(flip as i8)));
            cast(_mm256_sub_epi16(levels, _mm256_set1_epi16(zero)))
        }
    }

    #[inline(always)]
    fn store(
        self,
        mut sums: Row,
        total: Option<i32>,
        own: &Columns,
        finish: Finish,
        target: &mut [u8],
    ) {
        let (bias, zeros): (Row, Row) = (cast(own.bias), cast(own.zeros));
        let (factors, shifts): ([__m256; 2], [__m256; 2]) = (cast(own.factors), cast(own.shifts));
        let mut floats = factors;
        unsafe {
            for half in 0..2 {
                if let Some(total) = total {
                    let excess = _mm256_mullo_epi32(zeros[half], _mm256_set1_epi32(total));
                    sums[half] = _mm256_sub_epi32(sums[half], excess);
                }
                sums[half] = _mm256_add_epi32(sums[half], bias[half]);
                floats[half] = _mm256_mul_ps(_mm256_cvtepi32_ps(sums[half]), factors[half]);
            }
            match finish {
                Finish::Sums => put([sums[0], sums[1]], target),
                Finish::Floats(_) => {
                    let shifted =
                        [_mm256_add_ps(floats[0], shifts[0]), _mm256_add_ps(floats[1], shifts[1])];
                    put(shifted, target);
                }
                Finish::Bytes(_, grid) => {
                    let (least, most) =
                        (_mm256_set1_ps(own.bounds[0]), _mm256_set1_ps(own.bounds[1]));
                    for half in 0..2 {
                        let steps = _mm256_cvtps_epi32(_mm256_min_ps(
                            _mm256_max_ps(floats[half], least),
                            most,
                        ));
                        sums[half] = _mm256_add_epi32(steps, _mm256_set1_epi32(grid.zero));
                    }
                    let words = _mm256_permute4x64_epi64::<0b1101_1000>(_mm256_packs_epi32(
                        sums[0], sums[1],
                    ));
                    let levels = _mm_packus_epi16(
                        _mm256_castsi256_si128(words),
                        _mm256_extracti128_si256::<1>(words),
                    );
                    put(_mm_xor_si128(levels, _mm_set1_epi8(grid.flip as i8)), target);
                }
            }
        }
    }
}

/// Multiplies in 16 bits, since the instruction for bytes saturates. Returns `ROWS`.
#[target_feature(enable = "avx2")]
fn multiply<const ROWS: usize>(rows: &[i16], panel: &[u8], sums: &mut [Row]) -> usize {
    let depth = panel.len() / WIDTH;
    assert!(rows.len() >= ROWS * depth && sums.len() >= ROWS);
    let mut totals = [[_mm256_setzero_si256(); 2]; ROWS];
    // SAFETY: each quad is within its row and within the panel.
    unsafe {
        // In one pass, both pairs would be begun at once, for which there are too few registers.
        for pair in 0..2 {
            for first in (0..depth / QUAD).map(|quad| quad * QUAD) {
                let widen = |half: usize| {
                    let at = panel.as_ptr().add(first * WIDTH).cast::<__m256i>().add(half);
                    let quads = _mm256_loadu_si256(at);
                    _mm256_srai_epi16::<8>(if pair == 0 {
                        _mm256_slli_epi16::<8>(quads)
                    } else {
                        quads
                    })
                };
                let (low, high) = (widen(0), widen(1));
                for row in 0..ROWS {
                    let both = rows.as_ptr().add(row * depth + first + 2 * pair);
                    let both = _mm256_set1_epi32(both.cast::<i32>().read_unaligned());
                    totals[row][0] = _mm256_add_epi32(totals[row][0], _mm256_madd_epi16(both, low));
                    totals[row][1] =
                        _mm256_add_epi32(totals[row][1], _mm256_madd_epi16(both, high));
                }
            }
        }
    }
    sums[..ROWS].copy_from_slice(&totals);
    ROWS
}
