//! Predicts the head of the arena as the interpreter will lay it out, and checks that layout.
//!
//! This reads only the file, so it judges a plan in the same way whoever wrote it.

use std::cmp::Reverse;

use crate::device::Build;
use crate::kernels::{Call, Overlap};
use crate::model::{ALIGNMENT, Model, Storage};
use crate::{Kernels, TfliteError};

/// The most operator runs to follow. Subgraphs that call each other twice over multiply them.
const MAX_STEPS: usize = 1_000_000;

/// The most operands of those runs.
const MAX_OPERANDS: usize = 20_000_000;

/// The deepest nesting of subgraphs.
const MAX_DEPTH: usize = 64;

/// The interpreter's time for what has not been used.
const NEVER: i64 = -1;

/// A tensor or a scratch buffer.
#[derive(Clone)]
struct Buffer {
    /// 0 if it is not in the head.
    bytes: u64,
    /// Both are inclusive.
    first: i64,
    last: i64,
    offset: Option<u64>,
}

impl Buffer {
    fn new(bytes: u64, offset: Option<u64>) -> Self {
        Self { bytes, first: NEVER, last: NEVER, offset }
    }

    fn create(&mut self, now: i64) {
        if self.first == NEVER {
            self.first = now;
        }
    }

    fn coexists(&self, other: &Self) -> bool {
        self.first <= other.last && other.first <= self.last
    }

    fn end(&self) -> u64 {
        self.offset.unwrap_or(0) + self.bytes
    }
}

pub(crate) struct Head<'a> {
    model: &'a Model<'a>,
    first_tensors: Vec<usize>,
    /// The tensors of each subgraph in turn, and then the scratch buffers.
    buffers: Vec<Buffer>,
    /// For each operator of each subgraph, its scratch buffers.
    scratch: Vec<Vec<std::ops::Range<usize>>>,
    /// When each operator of the main subgraph starts.
    starts: Vec<i64>,
    now: i64,
    operands_met: usize,
}

impl<'a> Head<'a> {
    pub fn of(model: &'a Model<'a>, build: Build) -> Result<Self, TfliteError> {
        let mut buffers = Vec::new();
        for tensor in model.subgraphs.iter().flat_map(|subgraph| &subgraph.tensors) {
            let offset = model.offsets.as_ref().and_then(|offsets| offsets[buffers.len()]);
            let is_in_head = match tensor.storage {
                Storage::Arena => true,
                Storage::Variable => offset.is_some(),
                Storage::Constant | Storage::Handle => false,
            };
            buffers.push(Buffer::new(if is_in_head { tensor.padded_bytes() } else { 0 }, offset));
        }
        let mut request = |call: Call| {
            let start = buffers.len();
            buffers.extend(
                call.scratch(build).into_iter().flatten().map(|bytes| Buffer::new(bytes, None)),
            );
            start..buffers.len()
        };
        let scratch =
            model.subgraphs.iter().map(|s| s.calls().map(&mut request).collect()).collect();
        let mut head = Self {
            model,
            first_tensors: model.first_tensors(),
            buffers,
            scratch,
            starts: Vec::new(),
            now: 0,
            operands_met: 0,
        };
        head.mark_lifetimes(0, 0)?;
        head.place_the_rest();
        Ok(head)
    }

    pub fn bytes(&self) -> u64 {
        self.buffers.iter().filter(|buffer| buffer.bytes > 0).map(Buffer::end).max().unwrap_or(0)
    }

    /// The tensors and scratch buffers that the interpreter's planner sees.
    pub fn buffer_count(&self) -> u64 {
        self.buffers.iter().filter(|buffer| buffer.bytes > 0).count() as u64
    }

    /// The first operator of the main subgraph during which the most is held, and the largest
    /// tensor of that subgraph among it.
    pub fn fullest(&self) -> Option<(usize, usize)> {
        let mut changes = vec![0; self.now as usize + 2];
        for buffer in self.buffers.iter().filter(|buffer| buffer.first != NEVER) {
            changes[buffer.first as usize] += buffer.bytes as i64;
            changes[buffer.last as usize + 1] -= buffer.bytes as i64;
        }
        let held = changes.iter().scan(0, |held, change| {
            *held += change;
            Some(*held)
        });
        let (_, now) = held.zip(0..).skip(1).min_by_key(|&(held, _)| Reverse(held))?;
        let tensors = self.buffers[..self.model.subgraphs[0].tensors.len()].iter().enumerate();
        let live = tensors.filter(|(_, it)| it.bytes > 0 && (it.first..=it.last).contains(&now));
        let (tensor, _) = live.max_by_key(|(_, buffer)| buffer.bytes)?;
        Some((self.starts.partition_point(|&start| start <= now).checked_sub(1)?, tensor))
    }

    /// The variable tensors that are kept outside the head.
    pub fn variable_bytes(&self) -> u64 {
        let tensors = self.model.subgraphs.iter().flat_map(|subgraph| &subgraph.tensors);
        let outside = tensors.zip(&self.buffers).filter(|(_, buffer)| buffer.bytes == 0);
        outside.filter(|(t, _)| t.storage == Storage::Variable).map(|(t, _)| t.padded_bytes()).sum()
    }

    fn mark_lifetimes(&mut self, index: usize, depth: usize) -> Result<(), TfliteError> {
        let (subgraph, base) = (&self.model.subgraphs[index], self.first_tensors[index]);
        let operands = subgraph.operators.iter().map(|op| op.inputs.len() + op.outputs.len());
        self.operands_met +=
            operands.sum::<usize>() + subgraph.inputs.len() + subgraph.outputs.len();
        let limits = [
            (depth, MAX_DEPTH, "levels"),
            (self.now as usize, MAX_STEPS, "operator runs"),
            (self.operands_met, MAX_OPERANDS, "operands"),
        ];
        if let Some((_, limit, what)) = limits.iter().find(|(count, limit, _)| count > limit) {
            let cause = format!("subgraph {index}: calls pass the limit of {limit} {what}");
            return Err(TfliteError::Unsupported(cause));
        }
        self.touch(subgraph.inputs.iter().map(|input| base + input));
        for (position, operator) in subgraph.operators.iter().enumerate() {
            self.now += 1;
            self.starts.extend((depth == 0).then_some(self.now));
            let outputs = operator.outputs.iter().map(|output| base + output);
            let made = outputs.chain(self.scratch[index][position].clone());
            self.touch(made.clone());
            for &callee in &operator.callees {
                self.now += 1;
                self.mark_lifetimes(callee, depth + 1)?;
            }
            operator
                .inputs
                .iter()
                .flatten()
                .for_each(|input| self.buffers[base + input].last = self.now);
            self.touch(made);
        }
        self.touch(subgraph.outputs.iter().map(|output| base + output));
        Ok(())
    }

    fn touch(&mut self, buffers: impl Iterator<Item = usize>) {
        for index in buffers {
            self.buffers[index].create(self.now);
            self.buffers[index].last = self.now;
        }
    }

    /// Buffers without an offset go largest first, the later of equals first, each in the lowest gap.
    fn place_the_rest(&mut self) {
        let buffers = &mut self.buffers;
        let in_head = (0..buffers.len()).filter(|&index| buffers[index].bytes > 0);
        let (mut placed, mut rest): (Vec<_>, Vec<_>) =
            in_head.partition(|&i| buffers[i].offset.is_some());
        placed.sort_by_key(|&index| buffers[index].offset);
        rest.sort_by_key(|&index| Reverse((buffers[index].bytes, index)));
        for index in rest {
            let mut offset = 0;
            for other in placed.iter().map(|&i| &buffers[i]).filter(|b| b.coexists(&buffers[index]))
            {
                if other.offset >= Some(offset + buffers[index].bytes) {
                    break;
                }
                offset = offset.max(other.end());
            }
            buffers[index].offset = Some(offset);
            placed.insert(placed.partition_point(|&i| buffers[i].offset <= Some(offset)), index);
        }
    }

    /// Says what is wrong, if `kernels` could compute a wrong result in this layout.
    pub fn fault(&self, kernels: Kernels) -> Option<String> {
        let subgraphs = self.model.subgraphs.iter().enumerate();
        let tensors: Vec<_> =
            subgraphs.flat_map(|(at, s)| s.tensors.iter().map(move |t| (at, t))).collect();
        let name = |index: usize| {
            format!("tensor {:?} of subgraph {}", tensors[index].1.name, tensors[index].0)
        };
        // The interpreter keeps what it places apart from everything, so only the plan can be wrong.
        let mut planned = Vec::new();
        for (index, offset) in self.model.offsets.iter().flatten().enumerate() {
            let mut buffer = self.buffers[index].clone();
            if tensors[index].1.storage == Storage::Variable {
                (buffer.first, buffer.last) = (NEVER, i64::MAX);
            }
            match offset.filter(|_| buffer.bytes > 0 && buffer.last != NEVER) {
                Some(offset) if offset % ALIGNMENT != 0 => {
                    return Some(format!("{} is not aligned", name(index)));
                }
                Some(offset) => planned.push((offset, index, buffer)),
                None => {}
            }
        }
        planned.sort_by_key(|&(offset, index, _)| (offset, index));
        let leaves = self.leaves(kernels);
        for (position, (_, low, below)) in planned.iter().enumerate() {
            let reached = planned[position + 1..].iter().take_while(|(at, ..)| *at < below.end());
            for (_, high, _) in reached.filter(|(.., above)| above.coexists(below)) {
                if leaves.binary_search(&(*low, *high)).is_err()
                    && leaves.binary_search(&(*high, *low)).is_err()
                {
                    return Some(format!("{} overlaps {}", name(*low), name(*high)));
                }
            }
        }
        None
    }

    /// The outputs and inputs that lie over each other as their kernels allow, sorted.
    fn leaves(&self, kernels: Kernels) -> Vec<(usize, usize)> {
        let mut leaves = Vec::new();
        let subgraphs = self.model.subgraphs.iter().zip(&self.first_tensors);
        for (subgraph, base) in subgraphs {
            for call in subgraph.calls() {
                for (input, overlap) in call.overlaps(kernels) {
                    let pair = (base + call.operator.outputs[0], base + input);
                    let (written, read) = (&self.buffers[pair.0], &self.buffers[pair.1]);
                    let lies_right = match overlap {
                        Overlap::InPlace => written.offset == read.offset,
                        Overlap::Lead(lead) => written.offset.map(|at| at + lead) <= read.offset,
                        Overlap::Around(lead) => written.offset.map(|at| at + lead) == read.offset,
                    };
                    if lies_right
                        && read.last == written.first
                        && !subgraph.outputs.contains(&input)
                    {
                        leaves.push(pair);
                    }
                }
            }
        }
        leaves.sort_unstable();
        leaves
    }
}
