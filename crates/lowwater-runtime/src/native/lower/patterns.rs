//! Finds functions that exporters spell out. The last node of each is replaced, which leaves the
//! others unused unless something else reads them.

use std::cell::RefCell;
use std::collections::HashMap;
use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_PI, SQRT_2};

use lowwater_onnx::{AttributeValue, ElementType, Model, Node, ValueId};

use super::TRANSPOSED;
use crate::editor::{Editor, set};
use crate::native::call::Call;

pub(super) fn replace(editor: &mut Editor, nodes: &mut [Node]) {
    let makers = nodes.iter().filter_map(|node| Some((node.output(0)?, node))).collect();
    let finder = Finder { model: &editor.model, makers, read: RefCell::default() };
    let mut find = |node| {
        let found = finder.on_bytes(node).or_else(|| finder.replacement(node));
        editor.used_up.extend(finder.read.take().into_iter().filter(|_| found.is_some()));
        found
    };
    let replacements: Vec<_> = nodes.iter().map(&mut find).collect();
    for (node, replacement) in nodes.iter_mut().zip(replacements) {
        if let Some(replacement) = replacement {
            *node = replacement;
        }
    }
}

pub(super) struct Finder<'a> {
    pub model: &'a Model,
    makers: HashMap<ValueId, &'a Node>,
    /// The scalars whose values it has looked at.
    read: RefCell<Vec<ValueId>>,
}

impl Finder<'_> {
    fn replacement(&self, node: &Node) -> Option<Node> {
        let output = node.output(0)?;
        let ty = &self.model.values[output].ty;
        let rewritten = |op_type: &str, inputs: &[ValueId], attribute: Option<(&str, _)>| {
            let inputs = inputs.iter().copied().map(Some).collect();
            let mut node = Node { op_type: op_type.into(), inputs, ..node.clone() };
            attribute.into_iter().for_each(|(name, value)| set(&mut node, name, value));
            node
        };
        let keeps_type = |x: &ValueId| self.model.values[*x].ty == *ty;
        match node.standard_type() {
            _ if ty.element != ElementType::Float32 => None,
            "Mul" => {
                if let Some((x, way)) = self.gelu(output).filter(|found| keeps_type(&found.0)) {
                    let way = Some(("approximate", AttributeValue::Text(way.into())));
                    return Some(rewritten("Gelu", &[x], way));
                }
                if let Some((inputs, epsilon)) =
                    self.root_norm(output).filter(|f| keeps_type(&f.0[0]))
                {
                    let epsilon = Some(("epsilon", AttributeValue::Float(epsilon)));
                    return Some(rewritten("RMSNormalization", &inputs, epsilon));
                }
                Some(rewritten("Swish", &[self.silu(output)?], None))
            }
            "Add" => {
                let (inputs, epsilon) = self.layer_norm(output).filter(|f| keeps_type(&f.0[0]))?;
                let epsilon = Some(("epsilon", AttributeValue::Float(epsilon)));
                Some(rewritten("LayerNormalization", &inputs, epsilon))
            }
            "MatMul" if node.attributes.is_empty() => {
                if let Some(attention) = self.attention(node) {
                    return Some(attention);
                }
                let inputs = [node.input(0)?, self.unswapped(node)?];
                Some(rewritten("MatMul", &inputs, Some((TRANSPOSED, AttributeValue::Int(1)))))
            }
            _ => None,
        }
    }

    pub fn call(&self, id: ValueId, op_type: &str) -> Option<Call<'_>> {
        let node = *self.makers.get(&id).filter(|node| node.standard_type() == op_type)?;
        Some(Call { model: self.model, node })
    }

    pub fn unary(&self, id: ValueId, op_type: &str) -> Option<ValueId> {
        self.call(id, op_type)?.node.input(0)
    }

    pub fn binary(&self, id: ValueId, op_type: &str) -> Option<(ValueId, ValueId)> {
        let node = self.call(id, op_type)?.node;
        node.input(0).zip(node.input(1))
    }

    /// The operands of a commutative operator, in both orders.
    pub fn either(&self, id: ValueId, op_type: &str) -> impl Iterator<Item = (ValueId, ValueId)> {
        self.binary(id, op_type).into_iter().flat_map(|(a, b)| [(a, b), (b, a)])
    }

    fn scalar(&self, id: ValueId) -> Option<f32> {
        let value = &self.model.values[id];
        let is_scalar = value.ty.elements() == 1 && value.ty.element == ElementType::Float32;
        let bytes = value.constant.as_ref().filter(|_| is_scalar)?.read().ok()?;
        self.read.borrow_mut().push(id);
        Some(f32::from_le_bytes(bytes.try_into().ok()?))
    }

    /// Whether `id` is `number`, but for rounding.
    fn is(&self, id: ValueId, number: f32) -> bool {
        self.scalar(id).is_some_and(|found| (found - number).abs() <= number * f32::EPSILON)
    }

    /// The other operand of a commutative operator, of which one is `number`.
    fn beside(&self, id: ValueId, op_type: &str, number: f32) -> Option<ValueId> {
        Some(self.either(id, op_type).find(|&(_, other)| self.is(other, number))?.0)
    }

    fn silu(&self, id: ValueId) -> Option<ValueId> {
        Some(self.either(id, "Mul").find(|&(x, gate)| self.unary(gate, "Sigmoid") == Some(x))?.0)
    }

    /// The product, in any order, of `x`, `0.5` and one more than a gate. Also returns which
    /// approximation that is.
    fn gelu(&self, id: ValueId) -> Option<(ValueId, &'static str)> {
        let exact = |gate| {
            let scaled = self.unary(gate, "Erf")?;
            let divided = self.binary(scaled, "Div").filter(|&(_, by)| self.is(by, SQRT_2));
            divided.map(|(x, _)| x).or_else(|| self.beside(scaled, "Mul", FRAC_1_SQRT_2))
        };
        let approximate = |gate| {
            let sum = self.beside(self.unary(gate, "Tanh")?, "Mul", FRAC_2_PI.sqrt())?;
            self.either(sum, "Add").find_map(|(x, term)| {
                let (base, exponent) = self.binary(self.beside(term, "Mul", 0.044715)?, "Pow")?;
                (base == x && self.is(exponent, 3.0)).then_some(x)
            })
        };
        let mut factors = self.either(id, "Mul").flat_map(|(pair, c)| {
            self.either(pair, "Mul").flat_map(move |(a, b)| [[a, b, c], [b, c, a], [c, a, b]])
        });
        factors.find_map(|[x, half, gate]| {
            let gate = self.beside(gate, "Add", 1.0).filter(|_| self.is(half, 0.5))?;
            let ways = [(exact(gate), "none"), (approximate(gate), "tanh")];
            Some((x, ways.into_iter().find(|way| way.0 == Some(x))?.1))
        })
    }

    /// The operand of a mean along the last axis, which keeps that axis.
    fn row_mean(&self, id: ValueId) -> Option<ValueId> {
        let call = self.call(id, "ReduceMean")?;
        let rank = call.shape(0).ok()?.len();
        let is_by_row = call.reduced_axes().ok()? == [rank.checked_sub(1)?];
        call.node.input(0).filter(|_| is_by_row && call.output().shape.len() == rank)
    }

    /// The two operands of a commutative operator, of which the second is one row of its output.
    fn with_row(&self, id: ValueId, op_type: &str) -> Option<(ValueId, ValueId)> {
        let row = [*self.model.values[id].ty.shape.last()?];
        self.either(id, op_type).find(|&(_, id)| self.model.values[id].ty.shape == row)
    }

    /// The input and scale of a normalisation by each row's root mean square, and its epsilon.
    fn root_norm(&self, id: ValueId) -> Option<([ValueId; 2], f32)> {
        let (normal, scale) = self.with_row(id, "Mul")?;
        let normal = self.before_copies(normal);
        let inverse = |id| {
            let quotient = || Some(self.binary(id, "Div").filter(|&(one, _)| self.is(one, 1.0))?.1);
            self.unary(id, "Reciprocal").or_else(quotient)
        };
        let times_inverse =
            || self.either(normal, "Mul").find_map(|(x, by)| Some((x, inverse(by)?)));
        let (x, root) = self.binary(normal, "Div").or_else(times_inverse)?;
        let mut terms = self.either(self.unary(root, "Sqrt")?, "Add");
        let (mean, epsilon) = terms.find_map(|(a, b)| Some((a, self.scalar(b)?)))?;
        let (square, x) = (self.row_mean(mean)?, self.before_copies(x));
        let is_x = |id| self.before_copies(id) == x;
        let is_square = self.binary(square, "Mul").is_some_and(|(a, b)| is_x(a) && is_x(b))
            || self.binary(square, "Pow").is_some_and(|(a, b)| is_x(a) && self.is(b, 2.0));
        is_square.then_some(([x, scale], epsilon))
    }

    /// The input, scale and shift of a layer normalisation, and its epsilon.
    fn layer_norm(&self, id: ValueId) -> Option<([ValueId; 3], f32)> {
        let (scaled, shift) = self.with_row(id, "Add")?;
        let ([centred, scale], epsilon) = self.root_norm(scaled)?;
        let (x, mean) = self.binary(centred, "Sub")?;
        (self.row_mean(mean) == Some(x)).then_some(([x, scale, shift], epsilon))
    }

    /// The right operand of a product before its last two axes were swapped, if that is as quick
    /// to multiply by: when it is a constant, or there is one row.
    fn unswapped(&self, product: &Node) -> Option<ValueId> {
        let call = self.call(product.input(1)?, "Transpose")?;
        let rank = call.shape(0).ok()?.len() as i64;
        let swap = (0..rank - 2).chain([rank - 1, rank - 2]);
        let order = call.node.ints("perm").ok()?;
        let swaps = order.map_or(rank == 2, |order| rank >= 2 && swap.eq(order.iter().copied()));
        let left = &self.model.values[product.input(0)?].ty.shape;
        let is_row = left
            .iter()
            .rev()
            .skip(1)
            .take(if rank > 2 { 1 } else { usize::MAX })
            .all(|&size| size == 1);
        call.node.input(0).filter(|_| swaps && (is_row || rank == 2 && call.is_constant(0)))
    }

    /// What `id` is a copy of, through operators that do nothing.
    fn before_copies(&self, mut id: ValueId) -> ValueId {
        let original =
            |id| ["Cast", "Dropout", "Identity"].iter().find_map(|name| self.unary(id, name));
        let ty = &self.model.values[id].ty;
        while let Some(source) = original(id).filter(|&source| self.model.values[source].ty == *ty)
        {
            id = source;
        }
        id
    }

    /// The `x` of `where(isnan(x), 0, x)`, which PyTorch writes for rows that are wholly masked.
    fn without_nans(&self, id: ValueId) -> Option<ValueId> {
        let call = self.call(id, "Where")?;
        let x =
            self.unary(call.node.input(0)?, "IsNaN").filter(|&x| call.node.input(2) == Some(x))?;
        (self.scalar(call.node.input(1)?)? == 0.0 && self.model.values[x].ty == *call.output())
            .then_some(x)
    }

    /// A product with the softmax of another, which may be scaled and then masked.
    fn attention(&self, node: &Node) -> Option<Node> {
        let (shares, values) = (node.input(0)?, node.input(1)?);
        let guarded = self.without_nans(self.before_copies(shares));
        let softmax = self.call(self.before_copies(guarded.unwrap_or(shares)), "Softmax")?;
        let (ty, result) = (softmax.output(), &self.model.values[node.output(0)?].ty);
        let axis = softmax.axis(if softmax.node.opset < 13 { 1 } else { -1 }).ok()?;
        let scored = |id: ValueId| {
            let divided =
                self.binary(id, "Div").and_then(|(a, b)| Some((a, self.scalar(b)?.recip())));
            let multiplied =
                || self.either(id, "Mul").find_map(|(a, b)| Some((a, self.scalar(b)?)));
            let (id, scale) = divided.or_else(multiplied).unwrap_or((id, 1.0));
            let product = self
                .call(id, "MatMul")
                .filter(|it| it.output() == ty && it.node.attributes.is_empty())?;
            Some((product.node, scale))
        };
        let scores = self.before_copies(softmax.node.input(0)?);
        let masked =
            || self.either(scores, "Add").find_map(|(id, mask)| Some((scored(id)?, Some(mask))));
        let ((product, scale), mask) = scored(scores).map(|found| (found, None)).or_else(masked)?;
        let operands = [product.input(0)?, product.input(1)?, values];
        let is_batch = |id: ValueId| {
            let value = &self.model.values[id];
            value.ty.shape.len() >= 2 && value.constant.is_none()
        };
        let rank = ty.shape.len();
        if axis + 1 != rank
            || !operands.into_iter().all(is_batch)
            || result.shape.len() != rank
            || result.shape[..axis] != ty.shape[..axis]
        {
            return None;
        }
        let keys = self.unswapped(product);
        let inputs = vec![product.input(0), keys.or(product.input(1)), Some(values), mask];
        let mut attention = Node { op_type: "Attention".into(), inputs, ..node.clone() };
        set(&mut attention, "clears_nans", AttributeValue::Int(guarded.is_some().into()));
        set(&mut attention, "scale", AttributeValue::Float(scale));
        set(&mut attention, TRANSPOSED, AttributeValue::Int(keys.is_some().into()));
        super::has_kernel(self.model, &attention).then_some(attention)
    }
}
