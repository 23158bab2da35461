//! Spells a region out as instructions that slice, pad, run and join.

use smallvec::{SmallVec, smallvec};

use crate::demand::Demand;
use crate::{Block, Halo, Network, RANK, Region};

/// The instructions that stand for a region's operators. The last writes the result.
#[derive(Clone, Debug, Default)]
pub struct Script {
    /// What the instructions read and write. One that none writes is a whole input of the region.
    pub parts: Vec<Part>,
    /// In a good order. Any that respects reads and writes is right.
    pub instructions: Vec<Instruction>,
}

/// An array of its own, which holds a block of one of the network's tensors.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Part {
    /// The tensor, whose type it has.
    pub tensor: usize,
    /// Where it lies in that tensor.
    pub block: Block,
}

/// One new operator. The blocks of its parts give its offsets and amounts.
#[derive(Clone, Debug)]
pub struct Instruction {
    /// What it does.
    pub action: Action,
    /// Parts, by index.
    pub reads: SmallVec<[usize; 2]>,
    /// The part that it makes.
    pub write: usize,
}

/// What an instruction does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Action {
    /// Copies a smaller block.
    Slice,
    /// Copies into a larger block, with zeros around.
    Pad,
    /// Concatenates along this axis.
    Join(usize),
    /// Runs one of the network's operators on parts of its inputs.
    Run {
        /// Its position.
        op: usize,
        /// What it must add itself to its first input, before and after, along each axis.
        padding: [[i64; 2]; RANK],
    },
}

impl Script {
    /// `None` if the region cannot be tiled so: an operator has no rule, a tile lies wholly in
    /// padding, or a tensor would have to be copied that cannot be.
    pub fn new(network: &Network, region: &Region) -> Option<Self> {
        let mut writer = Writer::new(network, region);
        // For each axis, the parts that wait to be joined along it.
        let mut waiting: [Vec<usize>; RANK] = Default::default();
        let output = *network.ops[region.ops.end - 1].writes.first()?;
        let whole = network.whole(output);
        for tile in region.tiles() {
            let mut part = writer.tile(output, tile)?;
            for axis in (0..RANK).rev() {
                waiting[axis].push(part);
                if tile.0[axis].end < whole.0[axis].end {
                    break;
                }
                part = writer.join(std::mem::take(&mut waiting[axis]), axis)?;
            }
        }
        Some(writer.finish())
    }

    /// Makes one `tile` of the region's output, and joins nothing. Its inputs are sliced first.
    pub fn tile(network: &Network, region: &Region, tile: Block) -> Option<Self> {
        let mut writer = Writer::new(network, region);
        writer.tile(*network.ops[region.ops.end - 1].writes.first()?, tile)?;
        let Writer { mut script, inputs, .. } = writer;
        let is_fetch =
            |it: &Instruction| it.action == Action::Slice && inputs.contains(&it.reads[0]);
        script.instructions.sort_by_key(|instruction| !is_fetch(instruction));
        Some(script)
    }
}

/// The newest part of a tensor, and the block of it that is not spoilt.
#[derive(Clone, Copy)]
struct Held {
    part: usize,
    sound: Block,
}

/// What one tile asks of one operator.
#[derive(Clone, Copy)]
struct Task {
    needed: Block,
    /// The start of that, which the tile before has made.
    kept: Option<Block>,
    /// The rest, and the run that makes it.
    fresh: Option<(Block, Demand)>,
}

struct Writer<'a> {
    network: &'a Network,
    region: &'a Region,
    script: Script,
    /// Each tensor that the region writes, and its operator, sorted.
    makers: Vec<(usize, usize)>,
    /// The parts that are the region's inputs.
    inputs: Vec<usize>,
    /// By operator, from the region's first.
    held: Vec<Option<Held>>,
    /// The instructions that slice off a halo for a later tile.
    halos: Vec<Instruction>,
}

impl<'a> Writer<'a> {
    fn new(network: &'a Network, region: &'a Region) -> Self {
        let (script, held) = (Script::default(), vec![None; region.ops.len()]);
        let ops = network.ops[region.ops.clone()].iter().enumerate();
        let mut makers =
            Vec::from_iter(ops.filter_map(|(index, op)| Some((*op.writes.first()?, index))));
        makers.sort_unstable();
        Self { network, region, script, makers, inputs: Vec::new(), held, halos: Vec::new() }
    }

    fn maker(&self, tensor: usize) -> Option<usize> {
        Some(self.makers[self.makers.binary_search_by_key(&tensor, |maker| maker.0).ok()?].1)
    }

    fn tile(&mut self, output: usize, tile: Block) -> Option<usize> {
        for (index, task) in self.tasks(tile)?.into_iter().enumerate() {
            if let Some(task) = task {
                self.perform(index, &task)?;
            }
        }
        self.fetch(output, tile)
    }

    /// Goes backwards, so that each operator knows all that its readers need.
    fn tasks(&self, tile: Block) -> Option<Vec<Option<Task>>> {
        let Self { network, region, .. } = *self;
        let mut needs = vec![None; region.ops.len()];
        *needs.last_mut()? = Some(tile);
        let mut tasks = vec![None; needs.len()];
        for (index, op) in network.ops[region.ops.clone()].iter().enumerate().rev() {
            let (rule, whole) = (op.rule.as_ref()?, network.whole(op.writes[0]));
            let Some(Block(asked)) = needs[index] else { continue };
            let span = |axis| if rule.can_cut[axis] { asked[axis] } else { whole.0[axis] };
            let needed = Block(std::array::from_fn(span));
            let earlier = self.held[index].filter(|_| region.halo == Halo::Kept);
            let (kept, fresh) = divide(needed, earlier.map(|held| held.sound));
            let mut task = Task { needed, kept, fresh: None };
            if let Some(fresh) = fresh {
                let demand = Demand::new(network, op, fresh, region.edges)?;
                for (tensor, block) in self.reads(index, &demand) {
                    if let Some(maker) = self.maker(tensor) {
                        needs[maker] = Some(needs[maker].map_or(block, |more| block.hull(&more)));
                    }
                }
                task.fresh = Some((fresh, demand));
            }
            tasks[index] = Some(task);
        }
        Some(tasks)
    }

    fn reads(&self, index: usize, demand: &Demand) -> SmallVec<[(usize, Block); 2]> {
        let op = &self.network.ops[self.region.ops.start + index];
        let axes = op.rule.iter().flat_map(|rule| &rule.axes);
        let read = |(position, (&tensor, axes))| match position {
            0 => (tensor, demand.input),
            _ => (tensor, demand.in_step(axes, &self.network.whole(tensor))),
        };
        op.reads.iter().zip(axes).enumerate().map(read).collect()
    }

    fn perform(&mut self, index: usize, task: &Task) -> Option<()> {
        let op = self.region.ops.start + index;
        let tensor = self.network.ops[op].writes[0];
        let mut part = None;
        if let Some(kept) = task.kept {
            let instructions = self.script.instructions.len();
            part = Some(self.fetch(tensor, kept)?);
            self.halos.extend(self.script.instructions.drain(instructions..));
        }
        if let Some((fresh, demand)) = task.fresh {
            let made = self.run(index, &demand)?;
            part = Some(match part {
                None => made,
                Some(kept) => {
                    let pair = vec![kept, self.slice(made, fresh)?];
                    self.join(pair, fresh.only_difference(&task.needed)?)?
                }
            });
        }
        self.held[index] = Some(Held { part: part?, sound: task.needed });
        Some(())
    }

    fn run(&mut self, index: usize, demand: &Demand) -> Option<usize> {
        let op = self.region.ops.start + index;
        let reads = self.reads(index, demand).into_iter();
        let mut reads: SmallVec<[usize; 2]> =
            reads.map(|(tensor, block)| self.fetch(tensor, block)).collect::<Option<_>>()?;
        if demand.reads_padded_copy {
            reads[0] = self.copy(Action::Pad, smallvec![reads[0]], demand.covered)?;
        }
        let padding = demand.covered.margins(&self.script.parts[reads[0]].block);
        let made = Part { tensor: self.network.ops[op].writes[0], block: demand.output };
        Some(self.instruction(Action::Run { op, padding }, reads, made))
    }

    fn fetch(&mut self, tensor: usize, block: Block) -> Option<usize> {
        let source = match self.maker(tensor) {
            Some(maker) => self.held[maker]?.part,
            None => self.input(tensor),
        };
        self.slice(source, block)
    }

    fn input(&mut self, tensor: usize) -> usize {
        let parts = &mut self.script.parts;
        self.inputs.iter().copied().find(|&part| parts[part].tensor == tensor).unwrap_or_else(
            || {
                self.inputs.push(parts.len());
                parts.push(Part { tensor, block: self.network.whole(tensor) });
                parts.len() - 1
            },
        )
    }

    fn slice(&mut self, source: usize, block: Block) -> Option<usize> {
        if self.script.parts[source].block == block {
            return Some(source);
        }
        self.copy(Action::Slice, smallvec![source], block)
    }

    fn join(&mut self, mut parts: Vec<usize>, axis: usize) -> Option<usize> {
        let most = self.network.most_joined;
        let mut at = 0;
        while parts.len() > 1 {
            // An early join takes no more than it must, since its parts are copied twice.
            let count = if parts.len() > most { most.min(parts.len() + 1 - most) } else { most };
            at = if at + count <= parts.len() { at } else { 0 };
            let group: SmallVec<[usize; 2]> =
                parts.drain(at..parts.len().min(at + count)).collect();
            let blocks = group.iter().map(|&part: &usize| self.script.parts[part].block);
            let block = blocks.reduce(|hull, block| hull.hull(&block))?;
            parts.insert(at, self.copy(Action::Join(axis), group, block)?);
            at += 1;
        }
        parts.pop()
    }

    fn copy(&mut self, action: Action, reads: SmallVec<[usize; 2]>, block: Block) -> Option<usize> {
        let tensor = self.script.parts[reads[0]].tensor;
        let can_copy = self.network.tensors[tensor].can_copy;
        can_copy.then(|| self.instruction(action, reads, Part { tensor, block }))
    }

    fn instruction(&mut self, action: Action, reads: SmallVec<[usize; 2]>, made: Part) -> usize {
        let write = self.script.parts.len();
        self.script.parts.push(made);
        self.script.instructions.push(Instruction { action, reads, write });
        write
    }

    /// Each halo is sliced off as soon as its source exists, which can then die in its own tile.
    fn finish(self) -> Script {
        let Self { mut script, halos, .. } = self;
        let mut order: Vec<_> = (0..script.parts.len()).map(|part| (part, part)).collect();
        halos.iter().for_each(|halo| order[halo.write].0 = order[halo.reads[0]].0);
        script.instructions.extend(halos);
        script.instructions.sort_by_key(|instruction| order[instruction.write]);
        script
    }
}

/// Divides `needed` into a start that `earlier` holds, and the rest.
fn divide(needed: Block, earlier: Option<Block>) -> (Option<Block>, Option<Block>) {
    let Some(kept) = earlier.and_then(|earlier| earlier.common(&needed)) else {
        return (None, Some(needed));
    };
    match kept.only_difference(&needed) {
        None if kept == needed => (Some(kept), None),
        Some(axis) if kept.0[axis].start == needed.0[axis].start => {
            let mut fresh = needed;
            fresh.0[axis].start = kept.0[axis].end;
            (Some(kept), Some(fresh))
        }
        _ => (None, Some(needed)),
    }
}
