//! Gives operators on bytes one order of inputs, and finds those that a file spells out with
//! `DequantizeLinear` and `QuantizeLinear`.

use lowwater_onnx::ElementType::{Float32, Int32};
use lowwater_onnx::{AttributeValue, Node, ValueId};

use super::patterns::Finder;
use super::{BIAS, OUTPUT_GRID, SECOND_GRID, THEN, TRANSPOSED};
use crate::editor::{Editor, set};
use crate::native::call::{Call, require};

/// A position that no node has.
const NONE: usize = usize::MAX;

pub(super) fn expand(
    editor: &mut Editor,
    mut node: Node,
    nodes: &mut Vec<Node>,
) -> Result<(), String> {
    let call = Call { model: &editor.model, node: &node };
    // For each input of the lowered operator, its position in the file's.
    let (op_type, positions) = match node.op_type.as_str() {
        "QLinearSigmoid" => return through_floats(editor, &node, "Sigmoid", nodes),
        "QLinearGlobalAveragePool" => {
            require(call.int("channels_last", 0)? == 0, "channels_last is not supported")?;
            return through_floats(editor, &node, "GlobalAveragePool", nodes);
        }
        name @ ("ConvInteger" | "MatMulInteger") => {
            (name, [0, 1, NONE, NONE, NONE, 2, NONE, 3, NONE, NONE])
        }
        "QLinearConv" => ("ConvInteger", [0, 3, 8, NONE, 1, 2, 4, 5, 6, 7]),
        "QLinearMatMul" => ("MatMulInteger", [0, 3, NONE, NONE, 1, 2, 4, 5, 6, 7]),
        "QGemm" => {
            require(
                call.float("alpha", 1.0)? == 1.0 && call.int("transA", 0)? == 0,
                "only transB is supported",
            )?;
            require(
                call.shape(6).is_ok_and(|shape| shape.len() == 1) || !call.has(6),
                "its bias must be a row",
            )?;
            ("MatMulInteger", [0, 3, 6, NONE, 1, 2, 4, 5, 7, 8])
        }
        "MatMulNBits" => {
            require(!call.has(4), "g_idx is not supported")?;
            ("MatMulNBits", [0, 1, 5, NONE, 2, 3, NONE, NONE, NONE, NONE])
        }
        name => (name, [0, 3, NONE, NONE, 1, 2, 4, 5, 6, 7]),
    };
    let (op_type, is_transposed) = (op_type.into(), call.int("transB", 0)?);
    set(&mut node, TRANSPOSED, AttributeValue::Int(is_transposed));
    let inputs = positions.map(|position| node.input(position)).into();
    nodes.push(Node { op_type, domain: String::new(), inputs, ..node });
    Ok(())
}

/// For an operator whose inputs are its bytes, their scale and zero, and those of its output.
fn through_floats(
    editor: &mut Editor,
    node: &Node,
    op_type: &str,
    nodes: &mut Vec<Node>,
) -> Result<(), String> {
    let call = Call { model: &editor.model, node };
    let (input, result) = (call.id(0)?, call.output_id());
    let [before, after] = [input, result].map(|id| editor.retyped(id, Float32));
    let mut convert = |op_type, from, grid: usize, to| {
        let inputs = vec![Some(from), node.input(grid), node.input(grid + 1)];
        Node { inputs, ..editor.node(op_type, &[], to) }
    };
    let (first, last) = (
        convert("DequantizeLinear", input, 1, before),
        convert("QuantizeLinear", after, 3, result),
    );
    nodes.push(first);
    super::expand::expand(editor, stand_in(node, op_type, before, after), nodes)?;
    nodes.push(last);
    Ok(())
}

fn stand_in(node: &Node, op_type: &str, input: ValueId, output: ValueId) -> Node {
    let (name, op_type, inputs, outputs) =
        (node.name.clone(), op_type.into(), vec![Some(input)], vec![Some(output)]);
    Node { name, op_type, inputs, outputs, ..Node::default() }
}

impl Finder<'_> {
    /// The operator on bytes that gives the output of `node`, if there is a kernel for it.
    pub fn on_bytes(&self, node: &Node) -> Option<Node> {
        let output = node.output(0)?;
        let mut found = match node.standard_type() {
            "QuantizeLinear" => {
                let mut found = self.rounded(node.input(0)?)?;
                found.inputs[OUTPUT_GRID..].copy_from_slice(&[node.input(1), node.input(2)]);
                found
            }
            "Conv" | "MatMul" | "Add" | "Mul"
                if self.model.values[output].ty.element == Float32 =>
            {
                self.product(output).or_else(|| self.rescaled(output))?
            }
            _ => return None,
        };
        (found.name, found.outputs) = (node.name.clone(), node.outputs.clone());
        super::has_kernel(self.model, &found).then_some(found)
    }

    /// The bytes, their scale and their zero, if `id` is made from those.
    fn dequantised(&self, id: ValueId) -> Option<(Call<'_>, [Option<ValueId>; 2])> {
        let call = self.call(id, "DequantizeLinear")?;
        Some((call, [call.node.input(1), call.node.input(2)]))
    }

    fn rounded(&self, id: ValueId) -> Option<Node> {
        if let Some(clamp) = self.call(id, "Relu").or(self.call(id, "Clip")) {
            let mut found = self.product(clamp.node.input(0)?)?;
            set(&mut found, THEN, AttributeValue::Text(clamp.node.op_type.clone()));
            found.attributes.extend(clamp.node.attributes.iter().cloned());
            return Some(found);
        }
        self.product(id).or_else(|| {
            let node = self.call(id, "Add").or(self.call(id, "Mul"))?.node;
            let ((a, first), (b, second)) =
                (self.dequantised(node.input(0)?)?, self.dequantised(node.input(1)?)?);
            let inputs =
                [[a.node.input(0), b.node.input(0)], [None; 2], first, second, [None; 2]].concat();
            Some(Node { op_type: format!("QLinear{}", node.op_type), inputs, ..Node::default() })
        })
    }

    /// A product of dequantised operands, with any bias that is on the grid of its sums.
    fn product(&self, id: ValueId) -> Option<Node> {
        let (id, added) = match self.binary(id, "Add") {
            Some((product, bias)) if self.model.values[product].ty == self.model.values[id].ty => {
                (self.call(product, "MatMul").map(|_| product)?, Some(bias))
            }
            _ => (self.unary(id, "Identity").unwrap_or(id), None),
        };
        let node = self.call(id, "Conv").or(self.call(id, "MatMul"))?.node;
        let flip = self.call(node.input(1)?, "Transpose").filter(|_| node.op_type == "MatMul");
        let is_flip =
            |call: &Call| call.node.ints("perm").is_ok_and(|it| it.is_none_or(|it| it == [1, 0]));
        let flipped = flip.filter(is_flip).and_then(|call| call.node.input(0));
        let (x, first) = self.dequantised(node.input(0)?)?;
        let (w, second) = self.dequantised(flipped.or(node.input(1))?)?;
        let columns = usize::from(node.op_type == "MatMul" && flipped.is_none());
        if w.input(1).ok()?.elements() > 1 && w.axis(1) != Ok(columns) {
            return None;
        }
        let bias = match added.or(node.input(BIAS)) {
            Some(bias) => Some(self.on_grid(self.dequantised(bias)?.0, x, w)?),
            None => None,
        };
        let inputs =
            [[x.node.input(0), w.node.input(0)], [bias, None], first, second, [None; 2]].concat();
        let mut found =
            Node { op_type: format!("{}Integer", node.op_type), inputs, ..node.clone() };
        set(&mut found, TRANSPOSED, AttributeValue::Int(flipped.is_some().into()));
        Some(found)
    }

    /// The integers of a row of biases whose scales are those of `x` times those of `w`.
    fn on_grid(&self, bias: Call, x: Call, w: Call) -> Option<ValueId> {
        let scales = |call: Call| {
            let is_fixed = call.node.reads().skip(1).all(|id| !self.model.varying.contains(&id));
            call.floats(1).ok().filter(|scales| is_fixed && !scales.is_empty())
        };
        let (own, [x], weights) =
            (scales(bias)?, <[f32; 1]>::try_from(scales(x)?).ok()?, scales(w)?);
        let matches = |at: usize| {
            (own[at % own.len()] / (x * weights[at % weights.len()]) - 1.0).abs() < 1e-6
        };
        let is_centred = !bias.has(2) || bias.constant(2).ok()?.iter().all(|&byte| byte == 0);
        let ty = bias.input(0).ok()?;
        let is_row = ty.element == Int32 && ty.shape.len() == 1;
        bias.node
            .input(0)
            .filter(|_| is_row && is_centred && (0..own.len().max(weights.len())).all(matches))
    }

    /// Integer sums that are cast, scaled and perhaps shifted, as dynamic quantisation leaves them.
    fn rescaled(&self, id: ValueId) -> Option<Node> {
        let ty = &self.model.values[id].ty;
        let is_row = |id: ValueId| {
            let own = &self.model.values[id].ty;
            own.elements() == 1 || own.shape.last() == Some(&own.elements())
        };
        let scaled = |id| {
            self.either(id, "Mul").find_map(|(cast, scale)| {
                let sums = self.unary(cast, "Cast")?;
                let node = self.call(sums, "MatMulInteger")?.node;
                let own = &self.model.values[sums].ty;
                let mut found = node.clone();
                found.inputs[SECOND_GRID] = Some(scale);
                (own.element == Int32 && own.shape == ty.shape && is_row(scale)).then_some(found)
            })
        };
        scaled(id).or_else(|| {
            let mut terms = self.either(id, "Add").filter(|&(_, bias)| is_row(bias));
            let (mut found, bias) =
                terms.find_map(|(product, bias)| Some((scaled(product)?, bias)))?;
            found.inputs[BIAS] = Some(bias);
            Some(found)
        })
    }
}
