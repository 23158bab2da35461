//! `LSTM` and `GRU`, with their usual activations.

use lowwater_kernels::{
    Activation, Factors, Packing, Product, Stored, WeightOrder, Window, Workers,
};
use lowwater_onnx::ElementType::{Float32, Int32};

use crate::backend::Kernel;
use crate::memory::Operands;
use crate::native::call::{Call, require};

#[derive(Clone, Copy)]
struct Recurrence {
    steps: usize,
    batch: usize,
    features: usize,
    hidden: usize,
    directions: usize,
    /// 4 for an LSTM, and 3 for a GRU.
    gates: usize,
    is_reversed: bool,
    /// Whether a GRU multiplies its state by the weights before it resets that.
    resets_late: bool,
    order: WeightOrder,
}

pub(super) fn build(call: Call, may_pack: bool) -> Result<Kernel, String> {
    require(call.int("layout", 0)? == 0, "only time as the first axis is supported")?;
    require(call.int("input_forget", 0)? == 0, "input_forget is not supported")?;
    let (&[steps, batch, features], &[directions, _, hidden]) = (call.shape(0)?, call.shape(2)?)
    else {
        return Err("its inputs must have three axes".into());
    };
    let (is_reversed, wanted) = match call.node.text("direction")?.unwrap_or("forward") {
        "forward" => (false, 1),
        "reverse" => (true, 1),
        "bidirectional" => (false, 2),
        other => return Err(format!("the direction {other:?} is not known")),
    };
    require(directions == wanted && steps * batch * hidden > 0, "these sizes are not supported")?;
    let gates = if call.node.op_type == "LSTM" { 4 } else { 3 };
    let (width, state) = (gates * hidden, directions * batch * hidden);
    let counts = [
        steps * batch * features,
        directions * width * features,
        directions * width * hidden,
        directions * 2 * width,
    ];
    for (position, count) in (0..).zip(counts).chain([(5, state), (6, state)]) {
        call.require_list(position, Float32, &[count])?;
    }
    call.require_list(4, Int32, &[batch])?;
    let order = if may_pack { WeightOrder::Panels } else { WeightOrder::ByColumn };
    let resets_late = call.int("linear_before_reset", 0)? != 0;
    let recurrence = Recurrence {
        steps,
        batch,
        features,
        hidden,
        directions,
        gates,
        is_reversed,
        resets_late,
        order,
    };
    let (columns, stored) = (width, Stored::Plain(4));
    let packing =
        Packing { columns, channels: features, taps: 1, is_by_column: true, panels: true, stored };
    Ok(Kernel {
        packed: may_pack.then_some((1, packing)),
        workspace_bytes: ((steps * batch + 1) * width + 2 * state) * size_of::<f32>(),
        ..Kernel::fallible(move |operands, workers| recurrence.run(operands, workers))
    })
}

/// Sets `output` to `input` times the weights, plus the bias.
fn multiply(
    factors: Factors,
    columns: usize,
    order: WeightOrder,
    output: &mut [f32],
    workers: &Workers,
) {
    let (rows, activation) = (output.len() / columns, Activation::NONE);
    let (window, channels) = (Window::pointwise(rows), factors.input.len() / rows);
    let product =
        Product { window, groups: 1, channels, columns, order, accumulates: false, activation };
    product.run(factors, output, workers);
}

impl Recurrence {
    fn run(self, operands: &mut Operands, workers: &Workers) -> Result<(), String> {
        let Self { steps, batch, features, hidden, directions, .. } = self;
        let (reader, width, state) =
            (operands.reader(), self.gates * hidden, directions * batch * hidden);
        let lengths = reader.optional::<i32>(4);
        if let Some(length) =
            lengths.into_iter().flatten().find(|&&it| it < 0 || it as usize > steps)
        {
            return Err(format!("a sequence has length {length}, but there are {steps} steps"));
        }
        let (output, workspace) = operands.output_and_workspace::<f32, f32>(0);
        let (states, rest) = workspace.split_at_mut(2 * state);
        let (fed_back, projected) = rest.split_at_mut(width);
        for (position, target) in [5, 6].into_iter().zip(states.chunks_exact_mut(state)) {
            match reader.optional(position) {
                Some(initial) => target.copy_from_slice(initial),
                None => target.fill(0.0),
            }
        }
        output.fill(0.0);
        let (outputs, cells) = states.split_at_mut(state);
        let mut pairs = outputs.chunks_exact_mut(hidden).zip(cells.chunks_exact_mut(hidden));
        for direction in 0..directions {
            let part = |position, size| {
                Some(&reader.optional::<f32>(position)?[direction * size..][..size])
            };
            let (biases, weights) =
                (part(3, 2 * width), part(1, width * features).unwrap_or_default());
            let factors = Factors {
                input: reader.input(0),
                weights,
                bias: biases.map(|it| &it[..width]),
                narrow: None,
            };
            multiply(factors, width, self.order, projected, workers);
            let (weights, bias) =
                (part(2, width * hidden).unwrap_or_default(), biases.map(|it| &it[width..]));
            let recurrent = Factors { weights, bias, ..Factors::default() };
            for (lane, (state, cell)) in pairs.by_ref().take(batch).enumerate() {
                let length = lengths.map_or(steps, |lengths| lengths[lane] as usize);
                for turn in 0..length {
                    let step =
                        if self.is_reversed || direction == 1 { length - 1 - turn } else { turn };
                    let gates = &mut projected[(step * batch + lane) * width..][..width];
                    self.advance(recurrent, gates, fed_back, [state, cell], workers);
                    let at = ((step * directions + direction) * batch + lane) * hidden;
                    output[at..][..hidden].copy_from_slice(state);
                }
                if length == 0 {
                    [state, cell].into_iter().for_each(|values| values.fill(0.0));
                }
            }
        }
        for position in [1, 2] {
            if operands.has_output(position) {
                let (output, workspace) = operands.output_and_workspace::<f32, f32>(position);
                output.copy_from_slice(&workspace[(position - 1) * state..][..state]);
            }
        }
        Ok(())
    }

    /// One step. `gates` holds what the input gives them.
    fn advance(
        self,
        recurrent: Factors,
        gates: &mut [f32],
        fed_back: &mut [f32],
        [state, cell]: [&mut [f32]; 2],
        workers: &Workers,
    ) {
        let hidden = self.hidden;
        let feed = |input: &[f32], first: usize, target: &mut [f32]| {
            let weights = &recurrent.weights[first * hidden..][..target.len() * hidden];
            let bias = recurrent.bias.map(|bias| &bias[first..][..target.len()]);
            let factors = Factors { input, weights, bias, narrow: None };
            multiply(factors, target.len(), WeightOrder::ByColumn, target, workers);
        };
        let add =
            |sums: &mut [f32], terms: &[f32]| sums.iter_mut().zip(terms).for_each(|(a, b)| *a += b);
        // All gates but the last are sigmoids.
        let split = gates.len() - hidden;
        let ((gates, fresh), (to_gates, to_fresh)) =
            (gates.split_at_mut(split), fed_back.split_at_mut(split));
        feed(state, 0, to_gates);
        add(gates, to_gates);
        Activation::Sigmoid.apply(gates);
        let (first, second) = gates.split_at(hidden);
        if self.gates == 3 && !self.resets_late {
            (0..hidden).for_each(|at| cell[at] = second[at] * state[at]);
            feed(cell, split, to_fresh);
        } else {
            feed(state, split, to_fresh);
        }
        if self.gates == 3 && self.resets_late {
            to_fresh.iter_mut().zip(second).for_each(|(x, reset)| *x *= reset);
        }
        add(fresh, to_fresh);
        Activation::Tanh.apply(fresh);
        if self.gates == 3 {
            return (0..hidden)
                .for_each(|at| state[at] = (1.0 - first[at]) * fresh[at] + first[at] * state[at]);
        }
        let (shown, kept) = second.split_at(hidden);
        (0..hidden).for_each(|at| cell[at] = kept[at] * cell[at] + first[at] * fresh[at]);
        state.copy_from_slice(cell);
        Activation::Tanh.apply(state);
        state.iter_mut().zip(shown).for_each(|(x, shown)| *x *= shown);
    }
}
