//! Makes the operator that loops over the tiles of one region.

use std::collections::HashMap;
use std::ops::Range;

use lowwater::{Goal, Options};
use lowwater_kernels::Workers;
use lowwater_onnx::{AttributeValue, Data, ElementType, Model, Node, ValueId};
use lowwater_tiling::Span;
use lowwater_tiling::looped::{Chain, Cut, Loop};

use super::chain::{Heights, variables};
use crate::RuntimeError;
use crate::backend::Kernel;
use crate::editor::{Editor, set};
use crate::layout::{Layout, Ports};
use crate::lowered::{Lowered, Member, Operator};
use crate::memory::{Block, Memory, Operands, Place};
use crate::native::call::Call;
use crate::program::{Means, Program};

/// The most kinds of tile in a region, each of which has a plan.
const MAX_KINDS: usize = 400;
/// The planner's effort for each.
const EFFORT: f64 = 0.01;

pub(super) struct Region<'a> {
    pub model: &'a Model,
    /// The node of each layer.
    pub order: &'a [usize],
    pub chain: &'a Chain,
    pub heights: &'a Heights,
    pub found: &'a Loop,
}

/// The tiles along one axis.
struct Strips {
    /// The kind of each, and where its parts of the inputs and of the output start.
    tiles: Vec<(usize, Vec<usize>)>,
    /// The first tile of each kind, and what it needs.
    kinds: Vec<(Span, Cut)>,
}

/// Where an input or the output lies whole.
struct Whole {
    shape: Vec<usize>,
    height: Option<usize>,
    element_bytes: usize,
}

impl Region<'_> {
    fn nodes(&self) -> impl Iterator<Item = &Node> {
        self.order[self.found.layers.clone()].iter().map(|&index| &self.model.nodes[index])
    }

    /// The variables that it reads from outside, and then its output.
    fn ends(&self) -> Vec<ValueId> {
        let (mut made, mut ends) = (Vec::new(), Vec::new());
        for node in self.nodes() {
            for (_, id) in variables(Call { model: self.model, node }) {
                ends.extend((!made.contains(&id) && !ends.contains(&id)).then_some(id));
            }
            made.extend(node.output(0));
        }
        ends.extend(made.pop());
        ends
    }

    /// With the largest tiles that are found to fit, if any do.
    pub fn operator(&self, means: &mut Means) -> Result<Option<Member>, RuntimeError> {
        // The estimate knows of no operator that works in place.
        let (mut side, ends) = (self.found.side * 3 / 2, self.ends());
        while side > 0 {
            let [Some(down), Some(across)] = [0, 1].map(|axis| self.strips(axis, side, &ends))
            else {
                break;
            };
            let count = down.kinds.len() * across.kinds.len();
            if count > MAX_KINDS {
                break;
            }
            let mut plans = Vec::new();
            for (y, x) in down.kinds.iter().flat_map(|y| across.kinds.iter().map(move |x| (y, x))) {
                let mut lowered = Lowered::new(
                    self.tile([y, x], &ends),
                    |_| false,
                    means.backends,
                    means.weights,
                )?;
                let limits = means.options.limits.scaled(EFFORT);
                let options = Options::new(Goal::default()).with_limits(limits);
                let layout = Layout::search(&mut lowered, Ports::InArena, &options)?;
                if layout.arena_bytes as u64 > self.found.room_bytes {
                    break;
                }
                plans.push((lowered, layout));
            }
            if plans.len() == count {
                let bind = |(lowered, layout)| {
                    Program::bound(lowered, layout, Ports::InArena, means.weights)
                };
                let programs = plans.into_iter().map(bind).collect::<Result<_, _>>()?;
                return Ok(Some(self.member(programs, [down, across], &ends)));
            }
            let longest = down.kinds.iter().chain(&across.kinds).map(|kind| kind.0.size()).max();
            side = longest.unwrap_or(0) * 15 / 16;
        }
        Ok(None)
    }

    fn strips(&self, axis: usize, side: i64, ends: &[ValueId]) -> Option<Strips> {
        let (mut strips, mut numbers) =
            (Strips { tiles: Vec::new(), kinds: Vec::new() }, HashMap::new());
        let layers = self.found.layers.clone();
        for tile in self.chain.tiles(layers.clone(), axis, side) {
            let cut = self.chain.cut(layers.clone(), axis, tile)?;
            let (inputs, output) = (&ends[..ends.len() - 1], ends[ends.len() - 1].index());
            let starts = inputs.iter().map(|id| Some(cut.parts[id.index()]?.start));
            let starts = starts.chain([Some(tile.start)]).map(|start| Some(start? as usize));
            let starts = starts.collect::<Option<_>>()?;
            // Tiles are alike if each reads the same places of parts of the same sizes.
            let reads = self.chain.layers[layers.clone()].iter().zip(&cut.reads);
            let reads =
                reads.flat_map(|(layer, spans)| layer.reads.iter().map(|it| it.0).zip(spans));
            let relative = |(image, span): (usize, &Span)| {
                cut.parts[image].map(|part| [span.start - part.start, span.size(), part.size()])
            };
            let key: Vec<_> = reads.chain([(output, &tile)]).map(relative).collect();
            let kind = *numbers.entry(key).or_insert(strips.kinds.len());
            if kind == strips.kinds.len() {
                strips.kinds.push((tile, cut));
            }
            strips.tiles.push((kind, starts));
        }
        Some(strips)
    }

    /// The model that makes one tile from its parts of the inputs.
    fn tile(&self, kinds: [&(Span, Cut); 2], ends: &[ValueId]) -> Editor {
        let (mut model, mut ids) = (Model::default(), HashMap::new());
        let part = |id: ValueId| {
            kinds.map(|kind| kind.1.parts[id.index()].expect("the cut has every variable"))
        };
        for id in self.nodes().flat_map(|node| node.reads().chain(node.output(0))) {
            ids.entry(id).or_insert_with(|| {
                let mut value = self.model.values[id].clone();
                if let Some(&height) = self.heights.get(&id).filter(|_| value.constant.is_none()) {
                    value.ty.shape[height..][..2]
                        .copy_from_slice(&part(id).map(|it| it.size() as usize));
                }
                model.values.push(value)
            });
        }
        model.nodes.extend(self.nodes().cloned());
        let mut editor = Editor::new(model);
        let crop = |editor: &mut Editor, id: ValueId, wanted: [Span; 2]| match self.heights.get(&id)
        {
            Some(&height) if wanted != part(id) => {
                slice(editor, ids[&id], height, part(id), wanted)
            }
            _ => ids[&id],
        };
        for (layer, mut node) in std::mem::take(&mut editor.model.nodes).into_iter().enumerate() {
            let read: Vec<_> = variables(Call { model: self.model, node: &node }).collect();
            node.inputs.iter_mut().chain(&mut node.outputs).flatten().for_each(|id| *id = ids[id]);
            for (number, (position, id)) in read.into_iter().enumerate() {
                let spans = kinds.map(|kind| kind.1.reads[layer][number]);
                let [y, x] =
                    [0, 1].map(|axis| self.chain.images[id.index()].inside(axis, spans[axis]));
                node.inputs[position] = Some(crop(&mut editor, id, [y, x]));
                if position == 0 {
                    let [tall, wide] = spans;
                    let pads = [
                        y.start - tall.start,
                        x.start - wide.start,
                        tall.end - y.end,
                        wide.end - x.end,
                    ];
                    refit(&mut editor, &mut node, pads);
                }
            }
            editor.model.nodes.push(node);
        }
        let (&output, inputs) = ends.split_last().expect("a region has an output");
        let result = crop(&mut editor, output, kinds.map(|kind| kind.0));
        editor.model.inputs = inputs.iter().map(|id| ids[id]).collect();
        editor.model.outputs = vec![(String::new(), result)];
        editor
    }

    fn member(
        &self,
        programs: Vec<Program>,
        [down, across]: [Strips; 2],
        ends: &[ValueId],
    ) -> Member {
        let whole = |id: &ValueId| {
            let ty = &self.model.values[*id].ty;
            Whole {
                shape: ty.shape.clone(),
                height: self.heights.get(id).copied(),
                element_bytes: ty.element.bits() / 8,
            }
        };
        let wholes: Vec<_> = ends.iter().map(whole).collect();
        let (&output, inputs) = ends.split_last().expect("a region has an output");
        let node = Node {
            name: self.nodes().last().map(|node| node.name.clone()).unwrap_or_default(),
            op_type: "Tiled".into(),
            // An operator of another domain is never run again.
            domain: "lowwater".into(),
            inputs: inputs.iter().copied().map(Some).collect(),
            outputs: vec![Some(output)],
            ..Node::default()
        };
        let workspace_bytes = programs.iter().map(|it| it.layout.arena_bytes).max().unwrap_or(0);
        let constants = programs.iter().flat_map(Program::constants).cloned().collect();
        let kernel = Kernel::fallible(move |operands, workers| {
            for (y, x) in down.tiles.iter().flat_map(|y| across.tiles.iter().map(move |x| (y, x))) {
                let program = &programs[y.0 * across.kinds.len() + x.0];
                run_tile(program, &wholes, [&y.1, &x.1], operands, workers)?;
            }
            Ok(())
        });
        let kernel = Kernel { workspace_bytes, constants, ..kernel };
        Member::New(Box::new((
            node,
            Operator { is_guest: false, backend: "native", has_sub_tensors: false, kernel },
        )))
    }
}

/// Adds a node that takes `wanted` from a value that holds `part`.
fn slice(
    editor: &mut Editor,
    id: ValueId,
    height: usize,
    part: [Span; 2],
    wanted: [Span; 2],
) -> ValueId {
    let mut shape = editor.shape(id).to_vec();
    shape[height..][..2].copy_from_slice(&wanted.map(|span| span.size() as usize));
    let output = editor.value(id, "cropped", shape);
    let mut node = editor.node("Slice", &[id], output);
    let starts = [0, 1].map(|axis| wanted[axis].start - part[axis].start);
    let ends = [0, 1].map(|axis| wanted[axis].end - part[axis].start);
    for (name, list) in
        [("starts", starts), ("ends", ends), ("axes", [height as i64, height as i64 + 1])]
    {
        set(&mut node, name, AttributeValue::Ints(list.into()));
    }
    editor.model.nodes.push(node);
    output
}

/// Makes a node's attributes suit its part of the image.
fn refit(editor: &mut Editor, node: &mut Node, pads: [i64; 4]) {
    match node.standard_type() {
        "Conv" | "ConvInteger" | "MaxPool" | "AveragePool" => {
            node.attributes.retain(|it| it.name != "auto_pad" && it.name != "ceil_mode");
            set(node, "pads", AttributeValue::Ints(pads.into()));
        }
        // The kernel takes sizes from the shapes, once it knows that they were given.
        "Resize" => {
            let output = Call { model: &editor.model, node }.output_id();
            let sizes: Vec<_> = editor.shape(output).iter().map(|&size| size as i64).collect();
            let id = editor.value(output, "sizes", vec![sizes.len()]);
            editor.model.values[id].ty.element = ElementType::Int64;
            editor.model.values[id].constant =
                Some(Data::Memory(bytemuck::cast_slice(&sizes).into()));
            node.inputs = vec![node.input(0), None, None, Some(id)];
        }
        _ => {}
    }
}

fn run_tile(
    program: &Program,
    wholes: &[Whole],
    [tops, lefts]: [&[usize]; 2],
    operands: &mut Operands,
    workers: &Workers,
) -> Result<(), String> {
    let (model, reader) = (&program.lowered.model, operands.reader());
    let (output, arena) = operands.output_and_workspace::<u8, u8>(0);
    for (at, (span, &id)) in program.inputs.iter().zip(&model.inputs).enumerate() {
        let (source, target) = (reader.input::<u8>(at), &mut arena[span.range.clone()]);
        wholes[at].for_each_run(
            &model.values[id].ty.shape,
            [tops[at], lefts[at]],
            |whole, part| {
                target[part].copy_from_slice(&source[whole]);
            },
        );
    }
    let memory = Memory { blocks: &[Block::writable(arena)], allowance: reader.allowance() };
    for step in &program.steps {
        // SAFETY: one step runs at a time.
        let mut own = unsafe { memory.operands(&step.places) };
        (program.lowered.operators[step.operator].kernel.run)(&mut own, workers)?;
    }
    let (Place::Variable(span), at) = (&program.outputs[0], wholes.len() - 1) else {
        unreachable!("a region's output is computed")
    };
    let (source, shape) = (&arena[span.range.clone()], &model.values[model.outputs[0].1].ty.shape);
    wholes[at].for_each_run(shape, [tops[at], lefts[at]], |whole, part| {
        output[whole].copy_from_slice(&source[part]);
    });
    Ok(())
}

impl Whole {
    /// Pairs the bytes here with those of a `part` of that shape, whose first pixel is `corner`.
    fn for_each_run(
        &self,
        part: &[usize],
        [top, left]: [usize; 2],
        mut visit: impl FnMut(Range<usize>, Range<usize>),
    ) {
        let Some(axis) = self.height else {
            let bytes = part.iter().product::<usize>() * self.element_bytes;
            return visit(0..bytes, 0..bytes);
        };
        let pixel = self.shape[axis + 2..].iter().product::<usize>() * self.element_bytes;
        let (planes, bytes) = (part[..axis].iter().product::<usize>(), part[axis + 1] * pixel);
        for line in 0..planes * part[axis] {
            let row = line / part[axis] * self.shape[axis] + top + line % part[axis];
            let start = (row * self.shape[axis + 1] + left) * pixel;
            visit(start..start + bytes, line * bytes..(line + 1) * bytes);
        }
    }
}
