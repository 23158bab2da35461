//! Turns the script of one tile into a small model.

use std::collections::HashMap;

use lowwater_onnx::{AttributeValue, Data, ElementType, Model, Node, Value, ValueId};
use lowwater_tiling::{Action, Block, Part, RANK, Script};

use super::network::Described;
use crate::editor::{Editor, set};
use crate::native::call::Call;
use crate::native::kernels::{kernel_shape, window};
use crate::native::lower::PHASE;

pub(super) struct Tile<'a> {
    described: &'a Described<'a>,
    script: Script,
    /// How many instructions only fetch from the region's inputs. They come first.
    fetches: usize,
    /// The parts that the others read and do not make.
    inputs: Vec<usize>,
}

impl<'a> Tile<'a> {
    pub fn new(described: &'a Described<'a>, script: Script) -> Self {
        let all = &script.instructions;
        let fetches = all.iter().take_while(|it| it.action == Action::Slice).count();
        let (mut is_known, mut inputs) = (vec![false; script.parts.len()], Vec::new());
        for instruction in &all[fetches..] {
            let reads = instruction.reads.iter();
            inputs.extend(reads.filter(|&&part| !std::mem::replace(&mut is_known[part], true)));
            is_known[instruction.write] = true;
        }
        Self { described, script, fetches, inputs }
    }

    /// What its model reads, and then what that gives.
    pub fn ends(&self) -> Vec<Part> {
        let output = self.script.instructions.last().map(|instruction| instruction.write);
        self.inputs.iter().copied().chain(output).map(|part| self.script.parts[part]).collect()
    }

    /// Equal for the tiles of a region that have the same model.
    pub fn kind(&self) -> Vec<i64> {
        let Script { parts, instructions } = &self.script;
        let mut kind = Vec::from_iter(parts.iter().flat_map(|part| part.block.shape()));
        for instruction in &instructions[self.fetches..] {
            let (read, made) = (parts[instruction.reads[0]].block, parts[instruction.write].block);
            kind.extend(instruction.reads.iter().map(|&part| part as i64));
            match instruction.action {
                Action::Run { op, padding } => {
                    kind.extend(padding.as_flattened());
                    kind.extend(phase(self.described.call(op), made).into_iter().flatten());
                }
                _ => kind.extend(read.margins(&made).as_flattened()),
            }
        }
        kind
    }

    pub fn model(&self) -> Editor {
        let (whole, mut model) = (&self.described.lowered.model, Model::default());
        let (mut ids, mut constants) = (HashMap::new(), HashMap::new());
        let instructions = &self.script.instructions[self.fetches..];
        for part in self.inputs.iter().copied().chain(instructions.iter().map(|it| it.write)) {
            let Part { tensor, block } = self.script.parts[part];
            let mut value = whole.values[tensor].clone();
            let sizes = block.shape().map(|size| size as usize);
            value.ty.shape = sizes[RANK - value.ty.shape.len()..].into();
            let name = format!("{}:{part}", value.name);
            ids.insert(part, model.values.push(Value { name, ..value }));
        }
        let mut editor = Editor::new(model);
        for instruction in instructions {
            let (first, output) = (instruction.reads[0], ids[&instruction.write]);
            let made = self.script.parts[instruction.write].block;
            let Action::Run { op, padding } = instruction.action else {
                let mut node = editor.node("Slice", &[ids[&first]], output);
                let (held, own) =
                    (self.script.parts[first].block, RANK - editor.shape(output).len()..RANK);
                let starts = own.clone().map(|axis| made.0[axis].start - held.0[axis].start);
                let ends = own.map(|axis| made.0[axis].end - held.0[axis].start);
                set(&mut node, "starts", AttributeValue::Ints(starts.collect()));
                set(&mut node, "ends", AttributeValue::Ints(ends.collect()));
                editor.model.nodes.push(node);
                continue;
            };
            let (call, mut parts) = (self.described.call(op), instruction.reads.iter());
            let mut node = Node { outputs: vec![Some(output)], ..call.node.clone() };
            for id in node.inputs.iter_mut().flatten() {
                let (value, values) = (&whole.values[*id], &mut editor.model.values);
                *id = match value.constant {
                    Some(_) => *constants.entry(*id).or_insert_with(|| values.push(value.clone())),
                    None => ids[parts.next().expect("it reads a part of each variable")],
                };
            }
            if let Some(phase) = phase(call, made) {
                set(&mut node, PHASE, AttributeValue::Ints(phase.into()));
            }
            refit(&mut editor, &mut node, output, padding);
            editor.model.nodes.push(node);
        }
        editor.model.inputs = self.inputs.iter().map(|part| ids[part]).collect();
        editor.model.outputs =
            Vec::from_iter(instructions.last().map(|it| (String::new(), ids[&it.write])));
        editor
    }
}

/// For a convolution that runs in squares, how far into one a part of its output starts.
fn phase(call: Call, made: Block) -> Option<[i64; 2]> {
    let kernel = (call.node.op_type == "Conv").then(|| kernel_shape(call))?.ok()?;
    window(call, &kernel).ok()?.suits_squares().then(|| [1, 2].map(|axis| made.0[axis].start % 2))
}

/// Makes a node's attributes suit its part.
fn refit(editor: &mut Editor, node: &mut Node, output: ValueId, padding: [[i64; 2]; RANK]) {
    let first = RANK - editor.shape(output).len();
    let pads = |axes: &[[i64; 2]]| {
        AttributeValue::Ints((0..2).flat_map(|side| axes.iter().map(move |it| it[side])).collect())
    };
    match node.standard_type() {
        "Conv" | "ConvInteger" | "MaxPool" | "AveragePool" => {
            node.attributes.retain(|it| it.name != "auto_pad" && it.name != "ceil_mode");
            set(node, "pads", pads(&padding[first + 1..RANK - 1]));
        }
        "Pad" => set(node, "pads", pads(&padding[first..])),
        // The kernel takes sizes from the shapes, once it knows that they were given.
        "Resize" => {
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
