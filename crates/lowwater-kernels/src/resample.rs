//! Fills a tensor from places in another that a table gives for each axis.

use bytemuck::{Pod, cast_slice, cast_slice_mut};

use crate::{Workers, dense_strides};

/// Where one position of an axis comes from: a place, or a mix of it and the next.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Source {
    /// Along the input's axis.
    pub at: usize,
    /// The share of the next place.
    pub next: f32,
}

/// A resizing, or a border that repeats the tensor.
#[derive(Clone, Debug)]
pub struct Resampling {
    /// Of the axes up to the last that changes: each one's stride in the input, and its sources.
    axes: Vec<(usize, Vec<Source>)>,
    /// Elements in the axes after those.
    run: usize,
    is_mixed: bool,
}

impl Resampling {
    /// `sources` has a table for each axis of an input of `shape`, which is not a scalar's.
    pub fn new(shape: &[usize], sources: Vec<Vec<Source>>) -> Self {
        let strides = dense_strides(shape).into_iter().map(|stride| stride as usize);
        let mut axes: Vec<_> = strides.zip(sources).collect();
        let same = |size| (0..size).map(|at| Source { at, next: 0.0 });
        while axes.len() > 1
            && same(shape[axes.len() - 1]).eq(axes[axes.len() - 1].1.iter().copied())
        {
            axes.pop();
        }
        let is_mixed = axes.iter().flat_map(|axis| &axis.1).any(|source| source.next != 0.0);
        Self { run: shape[axes.len()..].iter().product(), axes, is_mixed }
    }

    /// Elements have `width` bytes, which is 1, 2, 4 or 8. Only `f32` can be mixed.
    pub fn run(&self, width: usize, input: &[u8], output: &mut [u8], workers: &Workers) {
        let length = self.axes[self.axes.len() - 1].1.len() * self.run;
        workers.for_each_piece(output, length * width, length, &|first, rows| {
            for (row, output) in (first..).zip(rows.chunks_exact_mut(length * width)) {
                match width {
                    _ if self.is_mixed => {
                        output.fill(0);
                        let outer = self.axes.len() - 1;
                        self.mix(outer, row, 1.0, cast_slice(input), cast_slice_mut(output));
                    }
                    1 => self.pick::<u8>(row, input, output),
                    2 => self.pick::<u16>(row, input, output),
                    4 => self.pick::<u32>(row, input, output),
                    _ => self.pick::<u64>(row, input, output),
                }
            }
        });
    }

    fn pick<T: Pod>(&self, mut row: usize, input: &[u8], output: &mut [u8]) {
        let (mut input, last) = (cast_slice::<u8, T>(input), self.axes.len() - 1);
        for (stride, sources) in self.axes[..last].iter().rev() {
            input = &input[sources[row % sources.len()].at * stride..];
            row /= sources.len();
        }
        for (target, source) in
            cast_slice_mut(output).chunks_exact_mut(self.run).zip(&self.axes[last].1)
        {
            match target {
                [only] => *only = input[source.at],
                _ => target.copy_from_slice(&input[source.at * self.run..][..self.run]),
            }
        }
    }

    /// Adds this `share` of the rows that the first `outer` axes mix.
    fn mix(&self, outer: usize, row: usize, share: f32, input: &[f32], output: &mut [f32]) {
        if let Some((stride, sources)) = self.axes[..outer].last() {
            let (Source { at, next }, row) = (sources[row % sources.len()], row / sources.len());
            self.mix(outer - 1, row, share * (1.0 - next), &input[at * stride..], output);
            if next != 0.0 {
                self.mix(outer - 1, row, share * next, &input[(at + 1) * stride..], output);
            }
            return;
        }
        let sources = &self.axes[self.axes.len() - 1].1;
        for (target, &Source { at, next }) in output.chunks_exact_mut(self.run).zip(sources) {
            let (near, far) = (at * self.run, (at + usize::from(next != 0.0)) * self.run);
            for ((sum, a), b) in target.iter_mut().zip(&input[near..]).zip(&input[far..]) {
                *sum += share * ((1.0 - next) * a + next * b);
            }
        }
    }
}
