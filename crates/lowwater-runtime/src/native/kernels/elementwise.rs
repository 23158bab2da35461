//! Activations, arithmetic, comparisons and casts.

use lowwater_kernels::Activation;
use lowwater_kernels::elementwise::Elementwise;
use lowwater_kernels::loops::{self, Number};
use lowwater_onnx::{ElementType, TensorType};

use crate::backend::Kernel;
use crate::native::call::{Call, require};

/// Floats that are copied and then activated while they are in the first-level cache.
const BLOCK: usize = 2048;

/// The activation `name` with the attributes of `call`, if `name` is one.
pub(in crate::native) fn activation(name: &str, call: Call) -> Result<Option<Activation>, String> {
    let (least, most) = (f32::NEG_INFINITY, f32::INFINITY);
    Ok(Some(match name {
        "Relu" => Activation::Clamp(0.0, most),
        "Clip" => Activation::Clamp(call.float("min", least)?, call.float("max", most)?),
        "LeakyRelu" => Activation::LeakyRelu(call.float("alpha", 0.01)?),
        "HardSigmoid" => {
            Activation::HardSigmoid(call.float("alpha", 0.2)?, call.float("beta", 0.5)?)
        }
        "HardSwish" => Activation::HardSwish,
        "Sigmoid" => Activation::Sigmoid,
        "Swish" if call.float("alpha", 1.0)? == 1.0 => Activation::Silu,
        "Swish" => return Err("only an alpha of 1 is supported".into()),
        "Gelu" => match call.node.text("approximate")?.unwrap_or("none") {
            "none" => Activation::Gelu,
            "tanh" => Activation::TanhGelu,
            other => return Err(format!("the approximation {other:?} is not known")),
        },
        "Erf" => Activation::Erf,
        "Exp" => Activation::Exp,
        "Tanh" => Activation::Tanh,
        "Elu" => Activation::Elu(call.float("alpha", 1.0)?),
        "Softplus" => Activation::Softplus,
        "Log" => Activation::Log,
        "Sin" => Activation::Sin,
        "Cos" => Activation::Cos,
        _ => return Ok(None),
    }))
}

/// Whether the order of the axes means nothing to the operator.
pub(in crate::native) fn is_elementwise(name: &str) -> bool {
    let others = "Relu Clip LeakyRelu HardSigmoid HardSwish Sigmoid Swish Gelu Erf Exp Tanh \
        Elu Softplus Log Sin Cos Cast Where Identity";
    others.split(' ').any(|other| other == name)
        || [Number::Float, Number::Bool].iter().any(|&n| loops::arithmetic(name, n).is_some())
}

fn number(ty: &TensorType) -> Result<Number, String> {
    match ty.element {
        ElementType::Float32 => Ok(Number::Float),
        ElementType::Float16 => Ok(Number::Half),
        ElementType::Int32 => Ok(Number::Int),
        ElementType::Int64 => Ok(Number::Long),
        ElementType::Bool => Ok(Number::Bool),
        other => Err(format!("{other} is not supported")),
    }
}

pub(super) fn build(call: Call) -> Result<Kernel, String> {
    let name = call.node.op_type.as_str();
    if let Some(activation) = activation(name, call)? {
        call.require_floats()?;
        return Ok(activate(activation));
    }
    let count = call.node.inputs.iter().rposition(Option::is_some).map_or(0, |last| last + 1);
    let inputs = (0..count).map(|position| call.input(position)).collect::<Result<Vec<_>, _>>()?;
    let numbers = inputs.iter().map(|ty| number(ty)).collect::<Result<Vec<_>, _>>()?;
    let (output, result) = (call.output(), number(call.output())?);
    let function = match (name, &numbers[..]) {
        ("Cast", &[from]) => loops::cast(from, result),
        ("Where", &[Number::Bool, yes, no]) if yes == no => Some(loops::select(yes)),
        (_, &[only]) if loops::is_unary(name) => loops::arithmetic(name, only),
        (_, &[left, right]) if left == right => loops::arithmetic(name, left),
        _ => None,
    };
    let function = function.ok_or("these operands are not supported")?;
    let fits = |ty: &&TensorType| {
        let mut pairs = ty.shape.iter().rev().zip(output.shape.iter().rev());
        ty.shape.len() <= output.shape.len() && pairs.all(|(&own, &all)| own == 1 || own == all)
    };
    require(inputs.iter().all(fits), "an input does not broadcast to the output")?;
    let operands: Vec<_> = inputs.iter().map(|ty| (&ty.shape[..], ty.element.bits() / 8)).collect();
    let width = call.width()?;
    let kernel = Elementwise::new(function, &operands, (&output.shape, width));
    let divides_integers = name == "Div" && result != Number::Float;
    let kernel = Kernel::fallible(move |operands, workers| {
        let inputs = [0, 1, 2].map(|position| operands.apart(position));
        let output = operands.output(0);
        let is_zero = |element: &[u8]| element.iter().all(|&byte| byte == 0);
        if divides_integers && inputs[1].unwrap_or(output).chunks_exact(width).any(is_zero) {
            return Err("an integer is divided by zero".into());
        }
        kernel.run(inputs, output, workers);
        Ok(())
    });
    Ok(kernel.in_place(&[0, 1, 2]))
}

fn activate(activation: Activation) -> Kernel {
    let kernel = Kernel::new(move |operands, workers| {
        let input = operands.apart::<f32>(0);
        workers.for_each_piece(operands.output(0), BLOCK, BLOCK, &|first, piece| {
            for (index, block) in (first..).zip(piece.chunks_mut(BLOCK)) {
                if let Some(input) = input {
                    block.copy_from_slice(&input[index * BLOCK..][..block.len()]);
                }
                activation.apply(block);
            }
        });
    });
    kernel.in_place(&[0])
}
