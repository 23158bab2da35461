//! Exact sums from x86's instruction for bytes, which is a quarter quicker than that for 16 bits.
//!
//! It saturates unless one operand is at most 128. Most inputs lie near their zero, so each is split
//! into its part within a window of that width, and a rest. The few rests are multiplied one by one.
#![expect(clippy::needless_range_loop, reason = "indexed loops over arrays unroll into registers")]

use std::arch::x86_64::{
    __m256i, _mm256_add_epi32, _mm256_castsi256_ps, _mm256_cmpeq_epi32, _mm256_loadu_si256,
    _mm256_madd_epi16, _mm256_maddubs_epi16, _mm256_min_epu8, _mm256_movemask_ps,
    _mm256_packus_epi16, _mm256_permute4x64_epi64, _mm256_set1_epi8, _mm256_set1_epi16,
    _mm256_set1_epi32, _mm256_setzero_si256, _mm256_shuffle_epi8, _mm256_sub_epi8,
    _mm256_sub_epi16,
};
use std::mem::MaybeUninit;

use bytemuck::{Zeroable, cast};

use super::avx2::Row;
use super::{BLOCK_ROWS, PLACES, QUAD, Rows, SLACK, STAGED, TALL, WIDTH};

/// The window's width.
const SPAN: i16 = 128;
/// With a rest for more than one quad in so many, 16 bits are quicker.
const RARITY: usize = 6;
/// Quads in a vector.
const LANES: usize = 8;

/// What lies above the window in one quad of the input, or below it.
#[derive(Clone, Copy)]
struct Rest {
    bytes: i32,
    /// 1 or -1.
    sign: i16,
    /// The row within its tile, and the quad within that.
    row: u8,
    quad: u16,
}

pub(super) struct Bytewise {
    /// Whether `quads` has `count` rows, and `rests` as many as `starts` says.
    pub is_filled: bool,
    /// Each input's height within the window, in the weights' order.
    quads: [MaybeUninit<i32>; (STAGED + SLACK) / QUAD],
    rests: [MaybeUninit<Rest>; STAGED / QUAD / RARITY + 2 * LANES],
    /// Where the rests of each tile start.
    starts: [usize; BLOCK_ROWS / TALL + 1],
    count: usize,
    /// The quads of a row.
    length: usize,
    /// The window's lowest step, and what that gives with the present panel.
    base: i16,
    floor: Row,
}

impl Default for Bytewise {
    #[inline(always)]
    fn default() -> Self {
        Self {
            is_filled: false,
            quads: [const { MaybeUninit::uninit() }; _],
            rests: [const { MaybeUninit::uninit() }; _],
            starts: [0; _],
            count: 0,
            length: 0,
            base: 0,
            floor: Row::zeroed(),
        }
    }
}

impl Bytewise {
    /// Splits `rows`, unless too many of their inputs lie outside the window, or there is too
    /// little work to repay it.
    #[target_feature(enable = "avx2")]
    pub fn fill(&mut self, rows: Rows, zero: i32, panels: usize) {
        let (length, total) = (rows.depth / QUAD, rows.count * rows.depth / QUAD);
        let base = (zero as i16 - SPAN / 2).clamp(0, 255 - SPAN) - zero as i16;
        (self.is_filled, self.count, self.length, self.base) = (false, rows.count, length, base);
        if rows.count < 2 * TALL || rows.depth < 64 || panels < 4 {
            return;
        }
        let order: [u8; 32] = std::array::from_fn(|at| (at % 16 / 4 * 4 + PLACES[at % 4]) as u8);
        // Packing also turns what is negative into 0.
        let pack = |low, high| {
            let bytes = _mm256_permute4x64_epi64::<0b1101_1000>(_mm256_packus_epi16(low, high));
            _mm256_shuffle_epi8(bytes, cast(order))
        };
        let occupied = |quads| {
            let empty = _mm256_cmpeq_epi32(quads, _mm256_setzero_si256());
            !_mm256_movemask_ps(_mm256_castsi256_ps(empty)) as u8
        };
        let (base, mut found) = (_mm256_set1_epi16(base), 0);
        self.starts.fill(0);
        let vectors = &rows.steps.as_chunks::<{ LANES * QUAD }>().0[..total.div_ceil(LANES)];
        for (first, &steps) in (0..total).step_by(LANES).zip(vectors) {
            let [low, high]: [__m256i; 2] = cast(steps);
            let heights = pack(_mm256_sub_epi16(low, base), _mm256_sub_epi16(high, base));
            let within = _mm256_min_epu8(heights, _mm256_set1_epi8(SPAN as i8));
            self.quads[first..][..LANES].write_copy_of_slice(&cast::<_, [i32; LANES]>(within));
            let below = pack(_mm256_sub_epi16(base, low), _mm256_sub_epi16(base, high));
            let sides = [(_mm256_sub_epi8(heights, within), 1), (below, -1)];
            let mut lanes = occupied(sides[0].0) | occupied(below);
            while lanes != 0 && first + (lanes.trailing_zeros() as usize) < total {
                let lane = lanes.trailing_zeros() as usize;
                let (row, quad) = ((first + lane) / length, ((first + lane) % length) as u16);
                for (quads, sign) in sides {
                    let bytes = cast::<_, [i32; LANES]>(quads)[lane];
                    self.rests[found].write(Rest { bytes, sign, row: (row % TALL) as u8, quad });
                    found += usize::from(bytes != 0);
                }
                (self.starts[row / TALL + 1], lanes) = (found, lanes & (lanes - 1));
            }
            if found > total / RARITY {
                return;
            }
        }
        for tile in 1..self.starts.len() {
            self.starts[tile] = self.starts[tile].max(self.starts[tile - 1]);
        }
        self.is_filled = true;
    }

    /// As [`Loops::multiply`](super::Loops::multiply), for the rows that it was filled with.
    #[target_feature(enable = "avx2")]
    pub fn multiply(&mut self, top: usize, panel: &[u8], sums: &mut [Row; TALL]) {
        let panel = panel.as_chunks::<{ QUAD * WIDTH }>().0;
        if top == 0 {
            let (ones, base) = (_mm256_set1_epi8(1), _mm256_set1_epi16(self.base));
            self.floor = Row::zeroed();
            for weights in panel {
                self.floor = add_products(self.floor, ones, load(weights), base);
            }
        }
        let height = TALL.min(self.count - top);
        assert!(self.is_filled && panel.len() == self.length);
        let rows = &self.quads[top * panel.len()..][..height * panel.len()];
        let rests = &self.rests[self.starts[top / TALL]..self.starts[top / TALL + 1]];
        // SAFETY: `fill` has written these.
        let (mut rows, rests) = unsafe { (rows.assume_init_ref(), rests.assume_init_ref()) };
        for sums in sums[..height].chunks_mut(3) {
            match sums.len() {
                3 => multiply::<3>(rows, panel, self.floor, sums),
                2 => multiply::<2>(rows, panel, self.floor, sums),
                _ => multiply::<1>(rows, panel, self.floor, sums),
            }
            rows = &rows[sums.len() * panel.len()..];
        }
        for rest in rests {
            let (sums, weights) =
                (&mut sums[usize::from(rest.row)], &panel[usize::from(rest.quad)]);
            let (bytes, sign) = (_mm256_set1_epi32(rest.bytes), _mm256_set1_epi16(rest.sign));
            *sums = add_products(*sums, bytes, load(weights), sign);
        }
    }
}

#[inline]
#[target_feature(enable = "avx2")]
fn load(weights: &[u8; QUAD * WIDTH]) -> Row {
    let first = weights.as_ptr().cast::<__m256i>();
    // SAFETY: they are two vectors.
    unsafe { [_mm256_loadu_si256(first), _mm256_loadu_si256(first.add(1))] }
}

/// Adds a `factor` times the products of a quad, whose bytes are at most [`SPAN`], with each column.
#[inline]
#[target_feature(enable = "avx2")]
fn add_products(mut sums: Row, quad: __m256i, weights: Row, factor: __m256i) -> Row {
    for half in 0..2 {
        let pairs = _mm256_maddubs_epi16(quad, weights[half]);
        sums[half] = _mm256_add_epi32(sums[half], _mm256_madd_epi16(pairs, factor));
    }
    sums
}

#[inline]
#[target_feature(enable = "avx2")]
fn multiply<const ROWS: usize>(
    rows: &[i32],
    panel: &[[u8; QUAD * WIDTH]],
    start: Row,
    sums: &mut [Row],
) {
    assert!(rows.len() >= ROWS * panel.len());
    let mut totals = [start; ROWS];
    for (at, weights) in panel.iter().enumerate() {
        let weights = load(weights);
        for row in 0..ROWS {
            // SAFETY: it is within the rows, as was just checked.
            let quad = _mm256_set1_epi32(unsafe { *rows.get_unchecked(row * panel.len() + at) });
            totals[row] = add_products(totals[row], quad, weights, _mm256_set1_epi16(1));
        }
    }
    sums.copy_from_slice(&totals);
}
