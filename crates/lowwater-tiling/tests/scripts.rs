//! Scripts must compute what their regions do. A naive evaluator on integers is the judge.

use fastrand::Rng;
use lowwater_tiling::{
    Action, Cost, Edges, Halo, Instruction, Network, Op, Padding, Part, Region, Rule, Script,
    Target, Tensor, Window, search,
};

/// Rows of values. Tensors here have two axes that matter.
type Image = Vec<Vec<u64>>;

const BY_POSITION: [Option<usize>; 4] = [None, Some(1), Some(2), None];

fn same_padding(size: i64, Window { reach, stride, .. }: Window) -> [i64; 2] {
    let total = ((size - 1) / stride * stride + reach - size).max(0);
    [total / 2, total - total / 2]
}

/// Windows of every kind, and sums of two earlier tensors. Each operator reads the one before.
fn random_network(rng: &mut Rng) -> Network {
    let tensor = |shape| Tensor::new(shape, 1);
    let tensors = vec![tensor([1, rng.i64(5..30), rng.i64(5..30), 1])];
    let mut network = Network { tensors, most_joined: rng.usize(2..6), ..Network::default() };
    for x in 0..rng.usize(1..7) {
        let mut shape = network.tensors[x].shape;
        let alike = (0..x).rfind(|&other| network.tensors[other].shape == shape);
        let reads = [x].into_iter().chain(alike.filter(|_| rng.bool())).collect::<Vec<_>>();
        let mut rule = Rule::new(vec![BY_POSITION; reads.len()], [false, true, true, false]);
        if reads.len() == 1 {
            let kind = rng.u8(..4);
            rule.padding =
                if kind == 0 { Padding::Any } else { Padding::Same { is_zeros: rng.bool() } };
            for axis in [1, 2] {
                let (size, stride) = (shape[axis], [1, 1, 1, 2, 3][rng.usize(..5)]);
                let window = Window { reach: rng.i64(1..=size.min(5)), stride, before: 0 };
                let [before, after] = match kind {
                    0 => [rng.i64(0..window.reach), rng.i64(0..window.reach)],
                    1 => [0, 0],
                    _ => same_padding(size, window),
                };
                rule.windows[axis] = Window { before, ..window };
                shape[axis] = (before + size + after - window.reach) / stride + 1;
            }
        }
        network.tensors.push(tensor(shape));
        network.ops.push(Op { reads, writes: vec![x + 1], rule: Some(rule), ..Op::default() });
    }
    network.outputs = vec![network.ops.len()];
    network
}

fn image([_, rows, columns, _]: [i64; 4], value: impl Fn(i64, i64) -> u64) -> Image {
    (0..rows).map(|row| (0..columns).map(|column| value(row, column)).collect()).collect()
}

fn at(image: &Image, row: i64, column: i64) -> Option<u64> {
    image.get(usize::try_from(row).ok()?)?.get(usize::try_from(column).ok()?).copied()
}

/// Every tap and its place change the result, and so does padding that is not zeros.
fn apply(rule: &Rule, inputs: &[&Image], before: [i64; 2], shape: [i64; 4]) -> Image {
    let [_, down, across, _] = rule.windows;
    let outside = u64::from(rule.padding == Padding::Same { is_zeros: false });
    image(shape, |row, column| {
        let mut hash = inputs.get(1).map_or(0, |other| at(other, row, column).unwrap());
        for (y, x) in (0..down.reach).flat_map(|y| (0..across.reach).map(move |x| (y, x))) {
            let (y, x) =
                (row * down.stride - before[0] + y, column * across.stride - before[1] + x);
            hash = hash.wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(23)
                ^ at(inputs[0], y, x).unwrap_or(outside);
        }
        hash
    })
}

fn evaluate(network: &Network) -> Vec<Image> {
    let mut values = vec![image(network.tensors[0].shape, |y, x| (2 + 100 * y + x) as u64)];
    for op in &network.ops {
        let (rule, inputs) = (op.rule.as_ref().unwrap(), op.reads.iter().map(|&x| &values[x]));
        let before = [rule.windows[1].before, rule.windows[2].before];
        let shape = network.tensors[op.writes[0]].shape;
        values.push(apply(rule, &inputs.collect::<Vec<_>>(), before, shape));
    }
    values
}

fn perform(network: &Network, wholes: &[Image], Script { parts, instructions }: &Script) -> Image {
    let mut values = vec![None; parts.len()];
    for part in (0..parts.len())
        .filter(|&part| instructions.iter().all(|instruction| instruction.write != part))
    {
        values[part] = Some(wholes[parts[part].tensor].clone());
    }
    for instruction in instructions {
        let inputs: Vec<&Image> =
            instruction.reads.iter().map(|&x| values[x].as_ref().unwrap()).collect();
        let (from, to) = (parts[instruction.reads[0]].block, parts[instruction.write].block);
        let moved = |y, x| {
            at(inputs[0], y + to.0[1].start - from.0[1].start, x + to.0[2].start - from.0[2].start)
        };
        assert!(instruction.reads.len() <= network.most_joined);
        values[instruction.write] = Some(match instruction.action {
            Action::Slice => image(to.shape(), |y, x| moved(y, x).unwrap()),
            Action::Pad => image(to.shape(), |y, x| moved(y, x).unwrap_or(0)),
            Action::Join(1) => inputs.iter().flat_map(|&rows| rows.clone()).collect(),
            Action::Join(_) => (0..inputs[0].len())
                .map(|row| inputs.iter().flat_map(|rows| rows[row].clone()).collect())
                .collect(),
            Action::Run { op, padding } => {
                let rule = network.ops[op].rule.as_ref().unwrap();
                for axis in [1, 2] {
                    let (size, window) = (from.shape()[axis], rule.windows[axis]);
                    if rule.padding != Padding::Any && padding != [[0; 2]; 4] {
                        assert_eq!(padding[axis], same_padding(size, window));
                    }
                    let padded = size + padding[axis][0] + padding[axis][1];
                    assert_eq!(to.shape()[axis], (padded - window.reach) / window.stride + 1);
                }
                apply(rule, &inputs, [padding[1][0], padding[2][0]], to.shape())
            }
        });
    }
    values[instructions.last().unwrap().write].take().unwrap()
}

fn random_sizes(rng: &mut Rng, mut left: i64) -> Vec<i64> {
    let most = rng.i64(1..=2 * left);
    let next =
        || Some(rng.i64(1..=most).min(left)).filter(|&size| size > 0).inspect(|size| left -= size);
    std::iter::from_fn(next).collect()
}

#[test]
fn any_grid_in_any_style_computes_the_whole() {
    let mut rng = Rng::with_seed(0);
    for _ in 0..400 {
        let network = random_network(&mut rng);
        let wholes = evaluate(&network);
        let grid = network.tensors.last().unwrap().shape.map(|size| random_sizes(&mut rng, size));
        for halo in [Halo::Recomputed, Halo::Kept] {
            for edges in [Edges::Padded, Edges::Cropped, Edges::CroppedIfStrided] {
                let region = Region { ops: 0..network.ops.len(), grid: grid.clone(), halo, edges };
                let script = Script::new(&network, &region).unwrap();
                assert_eq!(script.check(&network, region.ops.clone()), Ok(()), "{region:?}");
                assert!(
                    perform(&network, &wholes, &script) == *wholes.last().unwrap(),
                    "{region:?}"
                );
            }
        }
    }
}

#[test]
fn a_damaged_script_that_passes_its_check_is_still_right() {
    let (mut rng, mut refused) = (Rng::with_seed(2), 0);
    for _ in 0..600 {
        let network = random_network(&mut rng);
        let grid = network.tensors.last().unwrap().shape.map(|size| random_sizes(&mut rng, size));
        let (ops, edges) = (0..network.ops.len(), [Edges::Padded, Edges::Cropped][rng.usize(..2)]);
        let region = Region { ops: ops.clone(), grid, halo: Halo::Kept, edges };
        let mut script = Script::new(&network, &region).unwrap();
        let (instructions, parts) = (script.instructions.len(), script.parts.len());
        let instruction = &mut script.instructions[rng.usize(..instructions)];
        let span = &mut script.parts[instruction.write].block.0[rng.usize(1..3)];
        match rng.u8(..4) {
            0 => span.end += 1,
            1 => (span.start, span.end) = (span.start + 1, span.end + 1),
            2 => instruction.reads[0] = rng.usize(..parts),
            _ => script.instructions.swap(rng.usize(..instructions), rng.usize(..instructions)),
        }
        if script.check(&network, ops).is_ok() {
            let wholes = evaluate(&network);
            assert!(perform(&network, &wholes, &script) == *wholes.last().unwrap(), "{region:?}");
        } else {
            refused += 1;
        }
    }
    assert!(refused > 450, "{refused}");
}

struct ByElement;

impl Target for ByElement {
    fn cost(&mut self, instruction: &Instruction, parts: &[Part]) -> Option<Cost> {
        Some(Cost {
            work: parts[instruction.write].block.elements(),
            lasting_bytes: 1,
            ..Cost::default()
        })
    }
}

#[test]
fn the_search_trades_work_for_bytes_with_sound_regions() {
    let (mut rng, mut tiled) = (Rng::with_seed(1), 0);
    for _ in 0..60 {
        let mut network = random_network(&mut rng);
        let inner = 1..network.ops.len();
        network.tensors[inner].iter_mut().for_each(|tensor| tensor.element_bytes = rng.u64(1..30));
        let wholes = evaluate(&network);
        let tilings = search(&network, &mut ByElement, 0.02);
        assert!(tilings[0].regions.is_empty());
        assert!(tilings.is_sorted_by(|a, b| a.bytes() > b.bytes() && a.work <= b.work));
        for region in &tilings.last().unwrap().regions {
            let script = Script::new(&network, region).unwrap();
            assert!(perform(&network, &wholes, &script) == wholes[region.ops.end], "{region:?}");
        }
        tiled += usize::from(tilings.len() > 1);
    }
    assert!(tiled > 30, "{tiled}");
}

#[test]
fn an_enlarged_tile_is_refused_without_its_halo() {
    let mut rule = Rule::new(vec![BY_POSITION], [true; 4]);
    (rule.factors[1], rule.windows[1]) = (3, Window { reach: 3, stride: 1, before: 1 });
    let ops = vec![Op { reads: vec![0], writes: vec![1], rule: Some(rule), ..Op::default() }];
    let tensors = [10, 30].map(|height| Tensor::new([1, height, 1, 1], 1)).into();
    let mut network = Network { tensors, ops, ..Network::default() };
    let grid = [vec![1], vec![10; 3], vec![1], vec![1]];
    let region = Region { ops: 0..1, grid, halo: Halo::Recomputed, edges: Edges::Cropped };
    let scripts = |network: &Network| {
        Vec::from_iter(
            region.tiles().into_iter().map(|it| (Script::tile(network, &region, it), it)),
        )
    };
    let (right, sound) = (scripts(&network), network.clone());
    network.ops[0].rule.as_mut().unwrap().windows[1] = Window::POINT;
    for ((right, tile), (short, _)) in right.into_iter().zip(scripts(&network)) {
        assert_eq!(right.unwrap().check_tile(&sound, 0..1, tile), Ok(()));
        assert!(short.unwrap().check_tile(&sound, 0..1, tile).is_err());
    }
}
