//! Makes the operator that loops over the tiles of one region.

use std::collections::HashMap;
use std::ops::Range;

use lowwater::{Goal, Options};
use lowwater_kernels::Workers;
use lowwater_onnx::{Node, ValueId};
use lowwater_tiling::{Part, RANK, Region, Script, Tensor};

use super::network::Described;
use super::tile::Tile;
use crate::RuntimeError;
use crate::backend::Kernel;
use crate::layout::{Layout, Ports};
use crate::lowered::{Lowered, Member, Operator};
use crate::memory::{Block, Memory, Operands, Place};
use crate::program::{Means, Program};

/// The most kinds of tile in a region, each of which has a plan.
const MAX_KINDS: usize = 400;
/// The planner's effort for each.
const EFFORT: f64 = 0.01;

/// What a region's operator goes through.
#[derive(Default)]
struct Loop {
    /// One for each kind of tile.
    programs: Vec<Program>,
    /// Each tile's kind, and the parts that it reads and then writes. Their tensors are in `ends`.
    tiles: Vec<(usize, Vec<Part>)>,
    /// The output, and then the operator's inputs.
    ends: Vec<Tensor>,
}

/// `None` if some tile cannot be made, or they are of too many kinds.
pub(super) fn operator(
    described: &Described,
    region: &Region,
    means: &mut Means,
) -> Result<Option<Member>, RuntimeError> {
    let (network, last) = (&described.network, described.call(region.ops.end - 1));
    let (mut found, mut kinds) = (Loop::default(), HashMap::new());
    let mut ends = vec![last.output_id().index()];
    for block in region.tiles() {
        let Some(script) = Script::tile(network, region, block) else { return Ok(None) };
        let checked = script.check_tile(network, region.ops.clone(), block);
        checked
            .map_err(|fault| RuntimeError::unsupported(last.model, last.node, fault.to_string()))?;
        let (tile, next) = (Tile::new(described, script), kinds.len());
        let kind = *kinds.entry(tile.kind()).or_insert(next);
        if kind == MAX_KINDS {
            return Ok(None);
        } else if kind == next {
            found.programs.push(program(&tile, means)?);
        }
        let mut parts = tile.ends();
        for Part { tensor, .. } in &mut parts {
            *tensor = ends.iter().position(|end| end == tensor).unwrap_or_else(|| {
                ends.push(*tensor);
                ends.len() - 1
            });
        }
        found.tiles.push((kind, parts));
    }
    found.ends = ends.iter().map(|&tensor| network.tensors[tensor]).collect();
    let node = Node {
        name: last.node.name.clone(),
        op_type: "Tiled".into(),
        // An operator of another domain is never run again.
        domain: "lowwater".into(),
        inputs: ends[1..].iter().map(|&tensor| Some(ValueId::from_usize(tensor))).collect(),
        outputs: last.node.outputs.clone(),
        ..Node::default()
    };
    let workspace_bytes = found.programs.iter().map(|it| it.layout.arena_bytes).max().unwrap_or(0);
    let constants = found.programs.iter().flat_map(Program::constants).cloned().collect();
    let kernel = Kernel::fallible(move |operands, workers| {
        found.tiles.iter().try_for_each(|(kind, parts)| found.run(*kind, parts, operands, workers))
    });
    let kernel = Kernel { workspace_bytes, constants, ..kernel };
    let operator = Operator { is_guest: false, backend: "native", has_sub_tensors: false, kernel };
    Ok(Some(Member::New(Box::new((node, operator)))))
}

fn program(tile: &Tile, means: &mut Means) -> Result<Program, RuntimeError> {
    let mut lowered = Lowered::new(tile.model(), |_| false, means.backends, means.weights)?;
    let options = Options::new(Goal::default()).with_limits(means.options.limits.scaled(EFFORT));
    let layout = Layout::search(&mut lowered, Ports::InArena, &options)?;
    Program::bound(lowered, layout, Ports::InArena, means.weights)
}

impl Loop {
    fn run(
        &self,
        kind: usize,
        parts: &[Part],
        operands: &mut Operands,
        workers: &Workers,
    ) -> Result<(), String> {
        let (program, reader) = (&self.programs[kind], operands.reader());
        let (output, arena) = operands.output_and_workspace::<u8, u8>(0);
        for (span, part) in program.inputs.iter().zip(parts) {
            let (source, target) =
                (reader.input::<u8>(part.tensor - 1), &mut arena[span.range.clone()]);
            self.for_each_run(part, |whole, own| target[own].copy_from_slice(&source[whole]));
        }
        let memory = Memory { blocks: &[Block::writable(arena)], allowance: reader.allowance() };
        for step in &program.steps {
            // SAFETY: one step runs at a time.
            let mut own = unsafe { memory.operands(&step.places) };
            (program.lowered.operators[step.operator].kernel.run)(&mut own, workers)?;
        }
        let (Place::Variable(span), Some(part)) = (&program.outputs[0], parts.last()) else {
            unreachable!("a region's output is computed")
        };
        let source = &arena[span.range.clone()];
        self.for_each_run(part, |whole, own| output[whole].copy_from_slice(&source[own]));
        Ok(())
    }

    /// Pairs the bytes of a whole tensor with those of its `part`.
    fn for_each_run(&self, part: &Part, mut visit: impl FnMut(Range<usize>, Range<usize>)) {
        let (Tensor { shape, element_bytes, .. }, sizes) =
            (self.ends[part.tensor], part.block.shape());
        let cut = (0..RANK).rfind(|&axis| sizes[axis] < shape[axis]).unwrap_or(0);
        let bytes = |sizes: &[i64]| sizes.iter().product::<i64>() as usize * element_bytes as usize;
        let length = bytes(&sizes[cut..]);
        for run in 0..bytes(&sizes) / length {
            let (mut rest, mut start) = (run as i64, 0);
            for axis in (0..=cut).rev() {
                let count = if axis == cut { 1 } else { sizes[axis] };
                start +=
                    (part.block.0[axis].start + rest % count) as usize * bytes(&shape[axis + 1..]);
                rest /= count;
            }
            visit(start..start + length, run * length..(run + 1) * length);
        }
    }
}
