//! The memory and work of a network, and of a script, before anything is placed.

use std::ops::Range;

use crate::{Action, Block, Instruction, Network, Part, RANK, Region, Script, Span};

/// What one operator costs.
#[derive(Clone, Copy, Debug, Default)]
pub struct Cost {
    /// In any unit.
    pub work: u64,
    /// Held for as long as the model is loaded, as an interpreter's records are.
    pub lasting_bytes: u64,
    /// Held while it runs.
    pub workspace_bytes: u64,
    /// How much of its output may lie over inputs that die there.
    pub shared_bytes: u64,
}

/// Prices instructions for the machine that will run them.
pub trait Target {
    /// `None` if it cannot run this instruction. This is called millions of times.
    fn cost(&mut self, instruction: &Instruction, parts: &[Part]) -> Option<Cost>;
}

/// The bytes that the untiled network holds.
pub(crate) struct Profile {
    /// Before each operator, and after the last.
    pub between: Vec<u64>,
    /// While each runs.
    pub during: Vec<u64>,
    /// For each tensor, one past the last operator that needs it.
    pub ends: Vec<usize>,
}

impl Profile {
    pub fn new(network: &Network) -> Self {
        let bytes = |tensor| network.bytes(tensor, &network.whole(tensor));
        let count = network.ops.len();
        let (mut starts, mut ends) =
            (vec![0; network.tensors.len()], vec![0; network.tensors.len()]);
        for (index, op) in network.ops.iter().enumerate() {
            op.reads.iter().chain(&op.writes).for_each(|&tensor| ends[tensor] = index + 1);
            op.writes.iter().for_each(|&tensor| starts[tensor] = index + 1);
        }
        network.outputs.iter().for_each(|&tensor| ends[tensor] = count + 1);
        let (mut made, mut freed) = (vec![0; count + 2], vec![0; count + 2]);
        for (tensor, (&start, &end)) in starts.iter().zip(&ends).enumerate() {
            made[start] += bytes(tensor);
            freed[end] += bytes(tensor);
        }
        let (mut between, mut during) = (vec![made[0] - freed[0]], Vec::new());
        for (index, op) in network.ops.iter().enumerate() {
            let (made, freed) = (made[index + 1], freed[index + 1]);
            during.push(op.cost.held(between[index], made, freed));
            between.push(between[index] + made - freed);
        }
        Self { between, during, ends }
    }
}

impl Cost {
    fn held(&self, live: u64, made: u64, freed: u64) -> u64 {
        live + made + self.workspace_bytes - self.shared_bytes.min(made).min(freed)
    }
}

/// A script's figures. Lasting bytes and work are what it adds to its operators' own.
#[derive(Clone, Debug)]
pub(crate) struct Estimate {
    pub peak_bytes: u64,
    pub lasting_bytes: i64,
    pub work: i64,
    /// The peak on the way to each run of the last operator.
    pub tile_peaks: Vec<u64>,
}

impl Estimate {
    /// For a loop, in which a region's inputs and output exist throughout. The tiles at the start,
    /// in the middle and at the end of each axis stand for all.
    pub fn of_loop(
        network: &Network,
        profile: &Profile,
        region: &Region,
        target: &mut impl Target,
    ) -> Option<Self> {
        let mut samples = vec![(Block::whole([0; RANK]), 1)];
        for (axis, sizes) in region.grid.iter().enumerate() {
            let (count, earlier) = (sizes.len(), std::mem::take(&mut samples));
            let places =
                [(0, 1), (count / 2, count.saturating_sub(2)), (count - 1, count.min(2) - 1)];
            for (at, times) in places.into_iter().filter(|place| place.1 > 0) {
                let start = sizes[..at].iter().sum();
                samples.extend(earlier.iter().map(|&(mut tile, so_far)| {
                    tile.0[axis] = Span { start, end: start + sizes[at] };
                    (tile, so_far * times as i64)
                }));
            }
        }
        let ops = &network.ops[region.ops.clone()];
        let own: i64 = ops.iter().map(|op| op.cost.work as i64).sum();
        let mut total =
            Self { peak_bytes: 0, lasting_bytes: 0, work: -own, tile_peaks: Vec::new() };
        // As a region that ends nowhere, it frees none of its inputs.
        let endless = region.ops.start..region.ops.start;
        for (tile, times) in samples {
            let script = Script::tile(network, region, tile)?;
            let one = Self::new(network, profile, &endless, &script, target)?;
            total.peak_bytes = total.peak_bytes.max(one.peak_bytes);
            total.work = total.work.saturating_add(one.work.saturating_mul(times));
        }
        let output = ops.last()?.writes[0];
        total.peak_bytes += network.bytes(output, &network.whole(output));
        Some(total)
    }

    pub fn new(
        network: &Network,
        profile: &Profile,
        ops: &Range<usize>,
        Script { parts, instructions }: &Script,
        target: &mut impl Target,
    ) -> Option<Self> {
        let bytes = |part: usize| network.bytes(parts[part].tensor, &parts[part].block);
        let mut last_reads = vec![None; parts.len()];
        let mut is_made = vec![false; parts.len()];
        for (index, instruction) in instructions.iter().enumerate() {
            is_made[instruction.write] = true;
            for &part in &instruction.reads {
                let dies = is_made[part] || profile.ends[parts[part].tensor] <= ops.end;
                last_reads[part] = dies.then_some(index);
            }
        }
        let mut estimate =
            Self { peak_bytes: 0, lasting_bytes: 0, work: 0, tile_peaks: Vec::new() };
        for op in &network.ops[ops.clone()] {
            estimate.lasting_bytes -= op.cost.lasting_bytes as i64;
            estimate.work -= op.cost.work as i64;
        }
        let (mut live, mut tile_peak) = (profile.between[ops.start], 0);
        for (index, instruction) in instructions.iter().enumerate() {
            let mut cost = target.cost(instruction, parts)?;
            let dying = instruction
                .reads
                .iter()
                .filter(|&&part| last_reads[part].take_if(|&mut last| last == index).is_some());
            let (made, freed) = (bytes(instruction.write), dying.map(|&part| bytes(part)).sum());
            if lies_in_place(network, instruction, parts) {
                cost.shared_bytes = made;
            }
            let held = cost.held(live, made, freed);
            live = live + made - freed;
            (estimate.peak_bytes, tile_peak) = (estimate.peak_bytes.max(held), tile_peak.max(held));
            estimate.lasting_bytes += cost.lasting_bytes as i64;
            estimate.work = estimate.work.saturating_add(cost.work as i64);
            if matches!(instruction.action, Action::Run { op, .. } if op + 1 == ops.end) {
                estimate.tile_peaks.push(std::mem::take(&mut tile_peak));
            }
        }
        Some(estimate)
    }
}

fn lies_in_place(network: &Network, instruction: &Instruction, parts: &[Part]) -> bool {
    let Action::Join(axis) = instruction.action else { return false };
    let is_aligned = |&part: &usize| {
        let Part { tensor, block } = &parts[part];
        block.elements() * network.tensors[*tensor].element_bytes == network.bytes(*tensor, block)
    };
    network.joins_in_place
        && parts[instruction.write].block.shape()[..axis].iter().all(|&size| size == 1)
        && instruction.reads[..instruction.reads.len() - 1].iter().all(is_aligned)
}
