//! Rewrites operators on sequences into ones on tensors. Exporters use them for lists and chunks.

use super::growth::ENTRY_BYTES;
use super::{Binding, Label, Resolver};
use crate::infer::{Call, Gap, axis_index};
use crate::{Attribute, AttributeValue, Data, ElementType, Node, OnnxError, TensorType, ValueId};

/// The most tensors in a sequence.
const MAX_LENGTH: usize = 4096;

impl Resolver<'_> {
    /// The node's result, if it makes or reads a sequence.
    pub(super) fn apply_to_sequence(
        &mut self,
        node: &Node,
        inputs: &[Binding],
        labels: &[Label],
    ) -> Result<Option<Binding>, OnnxError> {
        let tensor = |position| inputs.get(position).unwrap_or(&Binding::Omitted).tensor(node);
        let list = match (node.standard_type(), inputs.first()) {
            ("SequenceEmpty", _) => Vec::new(),
            ("SequenceConstruct", _) => (0..inputs.len()).map(tensor).collect::<Result<_, _>>()?,
            ("SplitToSequence", _) => self.split(node, tensor(0)?, tensor(1).ok())?,
            ("Identity", Some(Binding::Sequence(list))) => list.clone(),
            ("SequenceInsert", Some(Binding::Sequence(list))) => {
                let at = self.position(node, tensor(2).ok(), list.len(), list.len() + 1)?;
                [&list[..at], &[tensor(1)?], &list[at..]].concat()
            }
            ("SequenceErase", Some(Binding::Sequence(list))) => {
                let at = self.position(node, tensor(1).ok(), list.len(), list.len())?;
                [&list[..at], &list[at + 1..]].concat()
            }
            ("SequenceAt", Some(Binding::Sequence(list))) => {
                let at = self.position(node, Some(tensor(1)?), list.len(), list.len())?;
                return Ok(Some(Binding::Tensor(list[at])));
            }
            ("SequenceLength", Some(Binding::Sequence(list))) => {
                let length = self.integers(node, &[list.len() as i64], Vec::new());
                return Ok(Some(Binding::Tensor(length)));
            }
            ("ConcatFromSequence", Some(Binding::Sequence(list))) => {
                return self.concatenate(node, list.clone(), labels);
            }
            _ => return Ok(None),
        };
        refuse_long(node, list.len())?;
        Ok(Some(Binding::Sequence(list)))
    }

    /// An index below `limit`. Negative ones count from `length`, and the default is the highest.
    fn position(
        &mut self,
        node: &Node,
        given: Option<ValueId>,
        length: usize,
        limit: usize,
    ) -> Result<usize, OnnxError> {
        let index = match given {
            Some(id) => self.fixed_integers(node, id)?.first().copied().unwrap_or(i128::MAX),
            None => limit as i128 - 1,
        };
        let at = usize::try_from(if index < 0 { index + length as i128 } else { index });
        let outside = || format!("position {index} is outside a sequence of {length}");
        at.ok().filter(|&at| at < limit).ok_or_else(|| OnnxError::invalid(node, outside()))
    }

    fn fixed_integers(&mut self, node: &Node, id: ValueId) -> Result<Vec<i128>, OnnxError> {
        let id = self.compute(id)?;
        self.decide(id, true);
        let reader = Node { inputs: vec![Some(id)], ..Node::default() };
        let values = Call::new(&reader, 0, &self.model.values, &self.known).ints(0);
        values.map_err(|(Gap::Invalid(why) | Gap::Unknown(why))| OnnxError::unsupported(node, why))
    }

    fn split(
        &mut self,
        node: &Node,
        whole: ValueId,
        sizes: Option<ValueId>,
    ) -> Result<Vec<ValueId>, OnnxError> {
        let invalid = |cause| OnnxError::invalid(node, cause);
        self.decide(whole, false);
        let shape = &self.model.values[whole].ty.shape;
        let axis = node.int("axis").map_err(invalid)?.unwrap_or(0);
        let length = shape[axis_index(axis.into(), shape.len()).map_err(invalid)?] as i128;
        let given = sizes.map_or(Ok(vec![1]), |id| self.fixed_integers(node, id))?;
        let is_chunk = sizes.is_none_or(|id| self.model.values[id].ty.shape.is_empty());
        let parts: Vec<i64> = match given[..] {
            [chunk @ (1..)] if is_chunk => {
                let starts = (0..=MAX_LENGTH as i128).map(|part| part * chunk);
                starts
                    .take_while(|&at| at < length)
                    .map(|at| chunk.min(length - at) as i64)
                    .collect()
            }
            _ => given.iter().map(|&size| size as i64).collect(),
        };
        refuse_long(node, parts.len())?;
        let by_size = [("axis", AttributeValue::Int(axis))];
        let inputs = [whole, self.integers(node, &parts, vec![parts.len()])];
        let pieces = self.rewrite(node, "Split", &inputs, &by_size, parts.len())?;
        if sizes.is_some() || node.int("keepdims").map_err(invalid)? != Some(0) {
            return Ok(pieces);
        }
        self.on_axis(node, "Squeeze", pieces, axis)
    }

    fn concatenate(
        &mut self,
        node: &Node,
        mut list: Vec<ValueId>,
        labels: &[Label],
    ) -> Result<Option<Binding>, OnnxError> {
        let invalid = |cause| OnnxError::invalid(node, cause);
        let axis = node.int("axis").map_err(invalid)?.unwrap_or(0);
        if node.int("new_axis").map_err(invalid)? == Some(1) {
            list = self.on_axis(node, "Unsqueeze", list, axis)?;
        }
        let concat =
            self.stand_in(node, "Concat", &list, &[("axis", AttributeValue::Int(axis))])?;
        Ok(self.add_node(concat, labels)?.pop().or(Some(Binding::Omitted)))
    }

    fn on_axis(
        &mut self,
        node: &Node,
        op_type: &str,
        list: Vec<ValueId>,
        axis: i64,
    ) -> Result<Vec<ValueId>, OnnxError> {
        let axes = self.integers(node, &[axis], vec![1]);
        list.into_iter()
            .map(|id| Ok(self.rewrite(node, op_type, &[id, axes], &[], 1)?[0]))
            .collect()
    }

    fn rewrite(
        &mut self,
        node: &Node,
        op_type: &str,
        inputs: &[ValueId],
        attributes: &[(&str, AttributeValue)],
        count: usize,
    ) -> Result<Vec<ValueId>, OnnxError> {
        let stand_in = self.stand_in(node, op_type, inputs, attributes)?;
        self.growth.add_bytes(count * (ENTRY_BYTES + stand_in.name.len()))?;
        let label =
            |part| Label { name: Some(format!("{}:{part}", stand_in.name)), declared: None };
        let labels: Vec<_> = (0..count).map(label).collect();
        self.add_node(stand_in, &labels)?.iter().map(|result| result.tensor(node)).collect()
    }

    fn stand_in(
        &mut self,
        node: &Node,
        op_type: &str,
        inputs: &[ValueId],
        attributes: &[(&str, AttributeValue)],
    ) -> Result<Node, OnnxError> {
        let attribute = |(name, value): &(&str, AttributeValue)| Attribute {
            name: name.to_string(),
            value: value.clone(),
        };
        let stand_in = Node {
            name: self.node_names.claim(format!("{}/{op_type}", node.name)),
            op_type: op_type.into(),
            // The first version in which axes and sizes are inputs.
            opset: node.opset.max(13),
            inputs: inputs.iter().copied().map(Some).collect(),
            attributes: attributes.iter().map(attribute).collect(),
            ..Node::default()
        };
        self.growth.add_node(&stand_in)?;
        let read = inputs.iter().map(|&id| ENTRY_BYTES + self.model.values[id].name.len());
        self.growth.add_bytes(read.sum())?;
        Ok(stand_in)
    }

    fn integers(&mut self, node: &Node, values: &[i64], shape: Vec<usize>) -> ValueId {
        let data = Data::Memory(values.iter().flat_map(|value| value.to_le_bytes()).collect());
        let ty = TensorType { element: ElementType::Int64, shape };
        self.add_value(format!("{}/constant", node.name), ty, Some(data))
    }
}

fn refuse_long(node: &Node, length: usize) -> Result<(), OnnxError> {
    if length > MAX_LENGTH {
        let cause = format!("a sequence is longer than the limit of {MAX_LENGTH}");
        return Err(OnnxError::shapeless(node, cause));
    }
    Ok(())
}
