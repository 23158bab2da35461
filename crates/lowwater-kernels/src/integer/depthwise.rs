//! The integer convolution under which channels do not mix.

use bytemuck::Zeroable;

use super::{Columns, IntegerProduct, Loops, Pair, Terms, WIDTH, lanes};
use crate::Workers;

/// The most taps, which is even. A larger window runs as a product with many groups.
pub(super) const MAX_TAPS: usize = 50;
/// Strips of channels whose weights are readied at once.
const STRIPS: usize = 16;

/// Some adjacent channels.
#[derive(Clone, Copy)]
struct Strip {
    columns: Columns,
    /// Less their zeros.
    weights: [Pair; MAX_TAPS / 2],
}

pub(super) fn run(
    loops: impl Loops,
    product: &IntegerProduct,
    terms: &Terms,
    output: &mut [u8],
    workers: &Workers,
) {
    let (window, channels) = (&product.window, product.groups);
    // Each piece readies the weights, so there are no more than there are threads.
    let pixels = window.output_pixels().div_ceil(workers.count());
    let length = pixels * channels * terms.output_width();
    workers.for_each_piece(output, length, length * window.taps() / 8, &|piece, output| {
        let blank = Strip { columns: terms.columns(0), weights: Zeroable::zeroed() };
        let mut strips = [blank; STRIPS];
        for first in (0..channels).step_by(STRIPS * WIDTH) {
            let strips = &mut strips[..STRIPS.min((channels - first).div_ceil(WIDTH))];
            for (strip, first) in strips.iter_mut().zip((first..).step_by(WIDTH)) {
                strip.ready(product, terms, first);
            }
            let (strips, top) = ((first, &*strips), piece * pixels);
            loops.enter(
                #[inline(always)]
                || match window.taps() {
                    // The usual window gets loops that are unrolled.
                    9 => slide(loops, product, terms, strips, [top, 9], output),
                    taps => slide(loops, product, terms, strips, [top, taps], output),
                },
            );
        }
    });
}

impl Strip {
    fn ready(&mut self, product: &IntegerProduct, terms: &Terms, first: usize) {
        let flip = if terms.is_signed { 0 } else { 0x80 };
        self.columns = terms.columns(first);
        for (tap, row) in terms.weights.chunks_exact(product.groups).enumerate() {
            for (lane, byte) in row[first..].iter().take(WIDTH).enumerate() {
                let weight = i32::from((byte ^ flip) as i8) - self.columns.zeros[lane];
                self.weights[tap / 2][lane][tap % 2] = weight as i16;
                // Levels are summed as they are, so the bias takes away what their zero adds.
                self.columns.bias[lane] =
                    self.columns.bias[lane].wrapping_sub(terms.grid.zero * weight);
            }
        }
    }
}

/// Computes the channels of `strips`, which start at `first`, for the pixels from `top` on. The
/// window has `count` taps.
#[inline(always)]
fn slide<L: Loops>(
    loops: L,
    product: &IntegerProduct,
    terms: &Terms,
    (first, strips): (usize, &[Strip]),
    [top, count]: [usize; 2],
    output: &mut [u8],
) {
    let (window, channels, bytes) = (&product.window, product.groups, terms.output_width());
    let Terms { input, grid, finish, .. } = *terms;
    let [_, tall, wide] = window.axes.map(|axis| axis.kernel);
    let (mut places, mut offsets) = ([[0; 3]; MAX_TAPS], [0; MAX_TAPS]);
    for tap in 0..count {
        places[tap] = [tap / wide / tall, tap / wide % tall, tap % wide];
        let axes = window.axes.iter().zip(places[tap]);
        offsets[tap] = axes.fold(0, |pixels, (axis, at)| pixels * axis.input + at * axis.dilation);
    }
    let padding = [grid.zero as u8 ^ grid.flip; STRIPS * WIDTH];
    let [mut one, mut other] = [[0; WIDTH]; 2];
    let mut taps = [&padding[..]; MAX_TAPS];
    let pixels = window.pixels(top..top + output.len() / (channels * bytes));
    for (at, output) in pixels.zip(output.chunks_exact_mut(channels * bytes)) {
        let corners = window.source(at, [0; 3]).zip(window.source(at, places[count - 1]));
        let targets = output[first * bytes..].chunks_mut(WIDTH * bytes);
        let start = corners.map(|(corner, _)| corner * channels + first);
        let reach = offsets[count - 1] * channels + strips.len() * WIDTH;
        if let Some(covered) = start.and_then(|start| input.get(start..start + reach)) {
            for (index, (strip, target)) in strips.iter().zip(targets).enumerate() {
                let mut sums = L::Row::zeroed();
                for pair in 0..count.div_ceil(2) {
                    let under = |tap: usize| {
                        let at = offsets[tap.min(count - 1)] * channels + index * WIDTH;
                        // SAFETY: no tap lies past the last, whose every strip is covered.
                        unsafe { *covered.as_ptr().add(at).cast() }
                    };
                    let both = [under(2 * pair), under(2 * pair + 1)];
                    sums = loops.weigh(sums, both, grid.flip, &strip.weights[pair]);
                }
                loops.store(sums, None, &strip.columns, finish, target);
            }
            continue;
        }
        for tap in 0..count {
            let pixel = window.source(at, places[tap]);
            taps[tap] = pixel.map_or(&padding[..], |pixel| &input[pixel * channels + first..]);
        }
        for (index, (strip, target)) in strips.iter().zip(targets).enumerate() {
            let mut sums = L::Row::zeroed();
            for (&[a, b], weights) in
                taps[..count.next_multiple_of(2)].as_chunks().0.iter().zip(&strip.weights)
            {
                let start = index * WIDTH;
                let both = [*lanes(a, start, &mut one), *lanes(b, start, &mut other)];
                sums = loops.weigh(sums, both, grid.flip, weights);
            }
            loops.store(sums, None, &strip.columns, finish, target);
        }
    }
}
