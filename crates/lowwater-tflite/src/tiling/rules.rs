//! Which part of its inputs each operator needs for a part of its output.

use lowwater_tiling::{IN_STEP, Padding, RANK, Rule, Window};

use crate::kernels::{Call, ELEMENTWISE, Kernel};
use crate::model::{Element, Storage, Tensor};

/// The last axis.
pub(super) const CHANNELS: usize = RANK - 1;

/// The rule of an operator whose first inputs, one for each of the rule's axes, are read in parts.
/// `can_move` says whether weights are this operator's alone.
pub(super) fn rule(call: Call, can_move: impl Fn(&Tensor) -> bool) -> Option<Rule> {
    let (kind, input, output) = (call.operator.builtin(), call.input(0)?, call.output()?);
    let (from, to) = (shape(input)?, shape(output)?);
    let others_are_constant = (1..call.operator.inputs.len())
        .all(|position| call.input(position).is_none_or(|it| it.storage == Storage::Constant));
    let mut rule = match kind {
        _ if call.operator.outputs.len() != 1 || output.storage != Storage::Arena => return None,
        // ESP-NN sizes a softmax's scratch by the second axis, which a tile would shorten.
        "SOFTMAX" => return None,
        _ if ELEMENTWISE.contains(&kind) => broadcast(call, to, None)?,
        "CONCATENATION" => broadcast(call, to, Some(axis(output, call.operator.option(0, 0)?)?))?,
        _ if !others_are_constant => return None,
        "CONV_2D" | "DEPTHWISE_CONV_2D" | "AVERAGE_POOL_2D" | "MAX_POOL_2D" => sliding(call)?,
        "FULLY_CONNECTED"
            if call.input(1)?.shape == [to[CHANNELS], from[CHANNELS]].map(|it| it as u64) =>
        {
            let rows = |mut shape: [i64; RANK]| {
                shape[CHANNELS] = 1;
                shape
            };
            let mut rule = Rule::reshaping(rows(from), rows(to))?;
            rule.can_cut[CHANNELS] = true;
            rule
        }
        "PAD" | "PADV2" => padding(call, from, to)?,
        "RESHAPE" | "SQUEEZE" | "EXPAND_DIMS" => Rule::reshaping(from, to)?,
        "TRANSPOSE" => {
            let mut axes = [None; RANK];
            let order = call.input(1)?.ints().filter(|order| order.len() == output.shape.len())?;
            for (along, &source) in (RANK - order.len()..).zip(&order) {
                axes[axis(input, source)?] = Some(along);
            }
            Rule::following(axes, from, to)?
        }
        "MEAN" | "SUM" | "REDUCE_MAX" | "REDUCE_MIN" => reducing(call, from, to)?,
        _ => return None,
    };
    if let Some(axis) = filter_axis(kind) {
        let has_channels = |tensor: &Tensor, axis: usize| {
            let channels = to[CHANNELS] as u64;
            tensor.shape.get(axis) == Some(&channels)
                && tensor.data.bytes.len() as u64 == tensor.bytes()
                && [0, 1, channels].contains(&tensor.scale_count())
        };
        let filter = call.input(1)?;
        rule.can_cut[CHANNELS] &= has_channels(filter, axis)
            && can_move(filter)
            && call.input(2).is_none_or(|bias| has_channels(bias, 0));
    }
    Some(rule)
}

/// The axis of the weights that is the output's channels, if the operator has weights.
pub(super) fn filter_axis(kind: &str) -> Option<usize> {
    match kind {
        "CONV_2D" | "FULLY_CONNECTED" => Some(0),
        "DEPTHWISE_CONV_2D" => Some(CHANNELS),
        _ => None,
    }
}

/// `None` for a tensor that cannot have parts.
pub(super) fn shape(tensor: &Tensor) -> Option<[i64; RANK]> {
    let missing = RANK.checked_sub(tensor.shape.len())?;
    let size = |axis: usize| axis.checked_sub(missing).map_or(1, |axis| tensor.shape[axis] as i64);
    (tensor.elements() > 0 && tensor.scale_count() <= 1).then(|| std::array::from_fn(size))
}

/// One of a tensor's own axes, which may count from the end, among the `RANK`.
fn axis(tensor: &Tensor, own: i32) -> Option<usize> {
    let rank = tensor.shape.len() as i32;
    (-rank..rank).contains(&own).then(|| RANK - (rank - own.rem_euclid(rank)) as usize)
}

fn broadcast(call: Call, to: [i64; RANK], joined: Option<usize>) -> Option<Rule> {
    let inputs = (0..call.operator.inputs.len()).map(|position| shape(call.input(position)?));
    Rule::broadcasting(&inputs.collect::<Option<Vec<_>>>()?, to, joined)
}

fn sliding(call: Call) -> Option<Rule> {
    let (slide, kind) = (call.slide()?, call.operator.builtin());
    let is_by_channel = kind != "CONV_2D" && slide.depth == slide.channels;
    let is_dense = kind == "CONV_2D" && call.input(1)?.shape.get(CHANNELS) == Some(&slide.depth);
    let axes = [Some(0), Some(1), Some(2), is_by_channel.then_some(CHANNELS)];
    let [down, across] = [slide.down, slide.across].map(|window| Window {
        reach: window.reach() as i64,
        stride: window.stride as i64,
        before: window.before() as i64,
    });
    Some(Rule {
        windows: [Window::POINT, down, across, Window::POINT],
        // A pool leaves its padding out.
        padding: Padding::Same { is_zeros: filter_axis(kind).is_some() },
        ..Rule::new(vec![axes], [true, true, true, is_by_channel || is_dense])
    })
}

fn padding(call: Call, from: [i64; RANK], to: [i64; RANK]) -> Option<Rule> {
    let rank = call.input(0)?.shape.len();
    let amounts = call.input(1)?.ints().filter(|amounts| amounts.len() == 2 * rank)?;
    let mut rule = Rule::new(vec![IN_STEP], [true; RANK]);
    for (axis, &[before, after]) in (RANK - rank..).zip(amounts.as_chunks().0) {
        if before < 0 || after < 0 || i64::from(before) + from[axis] + i64::from(after) != to[axis]
        {
            return None;
        }
        rule.windows[axis].before = before.into();
    }
    (call.output()?.shape.len() == rank).then_some(rule)
}

fn reducing(call: Call, from: [i64; RANK], to: [i64; RANK]) -> Option<Rule> {
    let input = call.input(0)?;
    let reduced: Vec<_> =
        call.input(1)?.ints()?.iter().map(|&own| axis(input, own)).collect::<Option<_>>()?;
    let keeps_axes = call.output()?.shape.len() == input.shape.len();
    let dropped_after =
        |axis| (axis..RANK).filter(|later| !keeps_axes && reduced.contains(later)).count();
    let along =
        |axis| (!reduced.contains(&axis) && from[axis] > 1).then(|| axis + dropped_after(axis));
    Rule::following(std::array::from_fn(along), from, to)
}

/// Whether `SLICE`, `PAD` and `CONCATENATION` all take it.
pub(super) fn can_copy(tensor: &Tensor) -> bool {
    let takes = |name| Kernel::named(name).is_some_and(|kernel| kernel.takes(tensor.element));
    let is_plain =
        tensor.storage != Storage::Constant || tensor.data.bytes.len() as u64 == tensor.bytes();
    let is_centred =
        tensor.element != Element::INT16 || tensor.zero_points.iter().all(|&byte| byte == 0);
    ["SLICE", "PAD", "CONCATENATION"].into_iter().all(takes) && is_plain && is_centred
}
