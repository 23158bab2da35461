//! The operators that TFLite Micro has kernels for.

use super::Call;
use crate::TfliteError;
use crate::model::{Element, Model, Operator};

/// The most inputs of a concatenation.
pub(crate) const MOST_JOINED: usize = 10;

/// A reference kernel. Pairs of sizes are for 32 bits and for 64. A compiler with short enums
/// needs a few bytes less.
pub(crate) struct Kernel {
    pub name: &'static str,
    /// Its parsed options.
    pub options_bytes: [u64; 2],
    /// What it keeps whatever its tensors are.
    pub state_bytes: [u64; 2],
    /// A bit for each type that its data may have.
    types: u32,
}

const fn kernel(name: &'static str, options: [u64; 2], state: [u64; 2], types: u32) -> Kernel {
    Kernel { name, options_bytes: options, state_bytes: state, types }
}

const F32: u32 = 1;
const I32: u32 = 1 << 2;
const U8: u32 = 1 << 3;
const I64: u32 = 1 << 4;
const BOOL: u32 = 1 << 6;
const I16: u32 = 1 << 7;
const I8: u32 = 1 << 9;
const U32: u32 = 1 << 15;
/// Any type, or types that are not checked.
const ANY: u32 = u32::MAX;

/// The builtins, and the interpreter's own custom operators, sorted by name.
const KERNELS: &[Kernel] = &[
    kernel("ABS", [0, 0], [28, 28], F32 | I8 | I16),
    kernel("ADD", [8, 8], [60, 60], F32 | I8 | I16 | I32),
    kernel("ADD_N", [0, 0], [0, 0], F32 | I8),
    kernel("ARG_MAX", [4, 4], [0, 0], F32 | I8),
    kernel("ARG_MIN", [4, 4], [0, 0], F32 | I8),
    kernel("ASSIGN_VARIABLE", [0, 0], [0, 4], ANY),
    kernel("AVERAGE_POOL_2D", [40, 40], [32, 32], F32 | I8 | I16),
    kernel("BATCH_MATMUL", [3, 3], [16, 32], F32 | I8 | I16),
    kernel("BATCH_TO_SPACE_ND", [0, 0], [0, 0], F32 | I8),
    kernel("BROADCAST_ARGS", [0, 0], [0, 0], ANY),
    kernel("BROADCAST_TO", [0, 0], [0, 0], ANY),
    kernel("CALL_ONCE", [4, 4], [8, 8], ANY),
    kernel("CAST", [8, 8], [0, 0], F32 | I8 | I16 | I32 | BOOL | U32),
    kernel("CEIL", [0, 0], [0, 0], F32),
    kernel("CIRCULAR_BUFFER", [0, 0], [8, 8], ANY),
    kernel("CONCATENATION", [8, 8], [24, 80], F32 | I8 | I16 | I32 | I64 | BOOL),
    kernel("CONV_2D", [28, 28], [56, 80], F32 | I8 | I16),
    kernel("COS", [0, 0], [0, 0], F32),
    kernel("CUMSUM", [2, 2], [0, 0], ANY),
    kernel("DEPTHWISE_CONV_2D", [28, 28], [56, 80], F32 | I8 | I16),
    kernel("DEPTH_TO_SPACE", [4, 4], [0, 0], F32 | I8),
    kernel("DEQUANTIZE", [0, 0], [32, 32], I8 | I16 | U8),
    kernel("DIV", [4, 4], [28, 28], F32 | I8 | I32),
    kernel("DYNAMIC_UPDATE_SLICE", [0, 0], [0, 0], ANY),
    kernel("ELU", [0, 0], [256, 256], F32 | I8),
    kernel("EMBEDDING_LOOKUP", [0, 0], [0, 0], ANY),
    kernel("EQUAL", [0, 0], [32, 32], F32 | I8 | I16 | I32 | I64 | BOOL),
    kernel("EXP", [0, 0], [0, 0], F32),
    kernel("EXPAND_DIMS", [0, 0], [0, 0], F32 | I8 | I16),
    kernel("FILL", [0, 0], [0, 0], ANY),
    kernel("FLOOR", [0, 0], [0, 0], F32),
    kernel("FLOOR_DIV", [0, 0], [0, 0], F32),
    kernel("FLOOR_MOD", [0, 0], [0, 0], F32),
    kernel("FULLY_CONNECTED", [24, 32], [48, 72], F32 | I8 | I16),
    kernel("GATHER", [8, 8], [0, 0], F32 | I8),
    kernel("GATHER_ND", [0, 0], [0, 0], F32 | I8),
    kernel("GREATER", [0, 0], [32, 32], F32 | I8 | I16 | I32 | I64),
    kernel("GREATER_EQUAL", [0, 0], [32, 32], F32 | I8 | I16 | I32 | I64),
    kernel("HARD_SWISH", [0, 0], [20, 20], F32 | I8),
    kernel("IF", [8, 8], [8, 8], ANY),
    kernel("L2_NORMALIZATION", [4, 4], [4, 4], F32 | I8),
    kernel("L2_POOL_2D", [40, 40], [0, 0], F32),
    kernel("LEAKY_RELU", [4, 4], [24, 24], F32 | I8 | I16),
    kernel("LESS", [0, 0], [32, 32], F32 | I8 | I16 | I32 | I64),
    kernel("LESS_EQUAL", [0, 0], [32, 32], F32 | I8 | I16 | I32 | I64),
    kernel("LOG", [0, 0], [0, 0], F32),
    kernel("LOGICAL_AND", [0, 0], [0, 0], BOOL),
    kernel("LOGICAL_NOT", [0, 0], [0, 0], BOOL),
    kernel("LOGICAL_OR", [0, 0], [0, 0], BOOL),
    kernel("LOGISTIC", [0, 0], [16, 16], F32 | I8 | I16),
    kernel("LOG_SOFTMAX", [0, 0], [0, 0], F32 | I8),
    kernel("MAXIMUM", [0, 0], [0, 0], F32 | I8 | I16 | I32 | I64),
    kernel("MAX_POOL_2D", [40, 40], [32, 32], F32 | I8 | I16),
    kernel("MEAN", [1, 1], [44, 44], F32 | I8 | I16),
    kernel("MINIMUM", [0, 0], [0, 0], F32 | I8 | I16 | I32 | I64),
    kernel("MIRROR_PAD", [4, 4], [20, 20], F32 | I8),
    kernel("MUL", [4, 4], [36, 36], F32 | I8 | I16 | I32),
    kernel("NEG", [0, 0], [0, 0], F32 | I8),
    kernel("NOT_EQUAL", [0, 0], [32, 32], F32 | I8 | I16 | I32 | I64 | BOOL),
    kernel("PACK", [8, 8], [0, 0], F32 | I8 | I16 | I32 | I64),
    kernel("PAD", [0, 0], [56, 56], F32 | I8 | I16 | I32),
    kernel("PADV2", [0, 0], [56, 56], F32 | I8 | I16 | I32),
    kernel("PRELU", [0, 0], [28, 28], F32 | I8 | I16),
    kernel("QUANTIZE", [0, 0], [32, 32], F32 | I8 | I16 | I32 | U8),
    kernel("READ_VARIABLE", [0, 0], [0, 0], ANY),
    kernel("REDUCE_ALL", [1, 1], [44, 44], ANY),
    kernel("REDUCE_MAX", [1, 1], [44, 44], F32 | I8),
    kernel("REDUCE_MIN", [1, 1], [44, 44], F32 | I8),
    kernel("RELU", [0, 0], [28, 28], F32 | I8 | I16),
    kernel("RELU6", [0, 0], [8, 8], F32 | I8 | I16),
    kernel("RESHAPE", [36, 36], [0, 0], ANY),
    kernel("RESIZE_BILINEAR", [2, 2], [0, 0], F32 | I8),
    kernel("RESIZE_NEAREST_NEIGHBOR", [2, 2], [0, 0], F32 | I8 | I16),
    kernel("REVERSE_V2", [0, 0], [0, 0], ANY),
    kernel("ROUND", [0, 0], [0, 0], F32),
    kernel("RSQRT", [0, 0], [28, 28], F32 | I8 | I16),
    kernel("SELECT_V2", [0, 0], [1, 1], ANY),
    kernel("SHAPE", [4, 4], [0, 0], ANY),
    kernel("SIN", [0, 0], [0, 0], F32),
    kernel("SLICE", [0, 0], [0, 0], F32 | I8 | I16 | I32 | BOOL),
    kernel("SOFTMAX", [4, 4], [56, 80], F32 | I8 | I16),
    kernel("SPACE_TO_BATCH_ND", [0, 0], [4, 4], F32 | I8),
    kernel("SPACE_TO_DEPTH", [4, 4], [0, 0], F32 | I8),
    kernel("SPLIT", [4, 4], [0, 0], F32 | I8 | I16 | I32),
    kernel("SPLIT_V", [4, 4], [0, 0], F32 | I8 | I16 | I32),
    kernel("SQRT", [0, 0], [0, 0], F32),
    kernel("SQUARE", [0, 0], [0, 0], F32),
    kernel("SQUARED_DIFFERENCE", [0, 0], [112, 112], F32 | I8 | I16 | I32),
    kernel("SQUEEZE", [36, 36], [0, 0], ANY),
    kernel("STRIDED_SLICE", [24, 24], [84, 84], F32 | I8 | I16 | I32 | BOOL),
    kernel("SUB", [8, 8], [52, 52], F32 | I8 | I16 | I32),
    kernel("SUM", [1, 1], [44, 44], F32 | I8 | I16),
    kernel("SVDF", [12, 12], [36, 36], F32 | I8),
    kernel("SignalDelay", [0, 0], [20, 32], ANY),
    kernel("SignalEnergy", [0, 0], [8, 8], ANY),
    kernel("SignalFftAutoScale", [0, 0], [0, 0], ANY),
    kernel("SignalFilterBank", [0, 0], [36, 64], ANY),
    kernel("SignalFilterBankLog", [0, 0], [8, 8], ANY),
    kernel("SignalFilterBankSpectralSubtraction", [0, 0], [44, 56], ANY),
    kernel("SignalFilterBankSquareRoot", [0, 0], [0, 0], ANY),
    kernel("SignalFramer", [0, 0], [28, 40], ANY),
    kernel("SignalIrfft", [0, 0], [24, 32], ANY),
    kernel("SignalOverlapAdd", [0, 0], [24, 32], ANY),
    kernel("SignalPCAN", [0, 0], [4, 4], ANY),
    kernel("SignalRfft", [0, 0], [32, 48], ANY),
    kernel("SignalStacker", [0, 0], [36, 56], ANY),
    kernel("SignalWindow", [0, 0], [8, 8], ANY),
    kernel("TANH", [0, 0], [16, 16], F32 | I8 | I16),
    kernel("TFLM_DECODE", [0, 0], [0, 0], ANY),
    kernel("TFLite_Detection_PostProcess", [0, 0], [112, 112], ANY),
    kernel("TRANSPOSE", [0, 0], [0, 0], F32 | I8 | I16),
    kernel("TRANSPOSE_CONV", [20, 20], [72, 88], F32 | I8 | I16),
    kernel("UNIDIRECTIONAL_SEQUENCE_LSTM", [16, 16], [688, 688], F32 | I8 | I16),
    kernel("UNPACK", [8, 8], [0, 0], F32 | I8 | I16 | I32),
    kernel("VAR_HANDLE", [8, 16], [4, 4], ANY),
    kernel("WHILE", [8, 8], [8, 8], ANY),
    kernel("ZEROS_LIKE", [0, 0], [0, 0], F32 | I8 | I32 | I64),
];

impl Kernel {
    pub fn takes(&self, element: Element) -> bool {
        self.types >> element.0 & 1 == 1
    }

    pub fn named(name: &str) -> Option<&'static Self> {
        Some(&KERNELS[KERNELS.binary_search_by_key(&name, |kernel| kernel.name).ok()?])
    }
}

impl Operator<'_> {
    pub fn kernel(&self) -> Option<&'static Kernel> {
        let is_own_custom = |name: &str| {
            name == "CIRCULAR_BUFFER" || name.starts_with("Signal") || name.starts_with("TFL")
        };
        Kernel::named(&self.kind).filter(|kernel| self.is_custom == is_own_custom(kernel.name))
    }
}

/// A custom operator passes, since its kernel is its user's.
pub(crate) fn refuse_missing_kernels(model: &Model) -> Result<(), TfliteError> {
    for (index, subgraph) in model.subgraphs.iter().enumerate() {
        for (position, call) in
            subgraph.calls().enumerate().filter(|(_, it)| !it.operator.is_custom)
        {
            if let Some(cause) = lack(call) {
                let place =
                    format!("operator {position} ({}) of subgraph {index}", call.operator.kind);
                return Err(TfliteError::NoKernel(format!("{place} has no kernel{cause}")));
            }
        }
    }
    Ok(())
}

fn lack(call: Call) -> Option<String> {
    let Some(kernel) = call.operator.kernel() else { return Some(String::new()) };
    let position = match kernel.name {
        "SPLIT" => 1,
        "TRANSPOSE_CONV" => 2,
        _ => 0,
    };
    let data = call.input(position)?.element;
    if !kernel.takes(data) {
        return Some(format!(" for {}", data.name()));
    }
    match kernel.name {
        "CONCATENATION" if call.operator.inputs.len() > MOST_JOINED => {
            Some(format!(" for more than {MOST_JOINED} inputs"))
        }
        "CONV_2D" | "DEPTHWISE_CONV_2D" | "FULLY_CONNECTED" | "TRANSPOSE_CONV" => {
            let weights = call.input(1)?.element;
            let is_hybrid = (data == Element::FLOAT32) != (weights == Element::FLOAT32);
            is_hybrid.then(|| format!(" for {} with weights of {}", data.name(), weights.name()))
        }
        _ => None,
    }
}
