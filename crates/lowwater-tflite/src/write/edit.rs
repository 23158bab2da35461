//! Writes a main subgraph with other operators and tensors. The numbers are the schema's slots.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::compact::compact;
use super::front::{Field, Front, Link};
use crate::flatbuffer::{Table, ints};
use crate::model::{Element, Model, Operator, Tensor};
use crate::{TfliteError, builtin};

type Result<T> = std::result::Result<T, TfliteError>;

/// The schema's numbers for `ConcatenationOptions` and for `VALID` padding.
const CONCATENATION_OPTIONS: u8 = 10;
const VALID: u8 = 1;

/// The main subgraph's new lists. A tensor that stays must keep its index, which signatures use.
pub(crate) struct Edit {
    pub tensors: Vec<NewTensor>,
    pub operators: Vec<NewOperator>,
}

/// Each but `Ints` comes from a tensor of the old file.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum NewTensor {
    Kept(usize),
    /// It becomes a variable, which the interpreter keeps apart from everything.
    Variable(usize),
    /// It has another shape.
    Part(usize, Vec<u64>),
    /// Some channels of weights or biases, along this axis.
    Channels(usize, usize, Range<usize>),
    /// A shape, and values.
    Ints(Vec<u64>, Vec<i32>),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct NewOperator {
    /// The old operator that it is a run of.
    pub origin: Option<usize>,
    /// Its kind, if it has no origin, and the axis of a concatenation.
    pub builtin: (&'static str, usize),
    pub is_padded: bool,
    /// `None` keeps its origin as it is.
    pub operands: Option<(Vec<Option<usize>>, usize)>,
}

impl NewOperator {
    pub fn kept(index: usize) -> Self {
        Self { origin: Some(index), builtin: ("", 0), is_padded: false, operands: None }
    }
}

impl Edit {
    /// One that changes nothing.
    pub fn new(model: &Model) -> Self {
        let main = &model.subgraphs[0];
        Self {
            tensors: (0..main.tensors.len()).map(NewTensor::Kept).collect(),
            operators: (0..main.operators.len()).map(NewOperator::kept).collect(),
        }
    }

    /// The new file, without any plan of the old one.
    pub fn write(&self, model: &Model) -> Result<Vec<u8>> {
        let front = Front::new(model.file)?;
        let mut writer = Writer {
            model,
            buffers: front.kept_list(model.root, 4, "buffer")?,
            codes: front.kept_list(model.root, 1, "operator code")?,
            front,
            added_codes: BTreeMap::new(),
            options: BTreeMap::new(),
        };
        let tensors = self.tensors.iter().map(|tensor| writer.tensor(tensor));
        let tensors = tensors.collect::<Result<Vec<_>>>()?;
        let operators = self.operators.iter().map(|operator| writer.operator(operator));
        let operators = operators.collect::<Result<Vec<_>>>()?;

        let Writer { mut front, mut buffers, codes, .. } = writer;
        for index in self.split_buffers(model)? {
            buffers[index] = front.table(&[]);
        }
        let mut fields = front.kept(model.subgraphs[0].table, &[1, 2, 4])?;
        fields.extend([(0, front.list(&tensors)), (3, front.list(&operators))]);
        let mut subgraphs = front.kept_list(model.root, 2, "subgraph")?;
        subgraphs[0] = front.table(&fields);
        let entries = super::plan::other_metadata(model, &front)?;
        let lists = [(1, codes), (2, subgraphs), (4, buffers), (6, entries)];
        let fields = lists.map(|(slot, links)| (slot, front.list(&links)));
        let file = front.finish(model.root, &fields)?;
        Ok(compact(&file).unwrap_or(file))
    }

    /// The buffers that only weights used whose channels now have buffers of their own.
    fn split_buffers(&self, model: &Model) -> Result<BTreeSet<usize>> {
        let (main, others) = (&model.subgraphs[0], &model.subgraphs[1..]);
        let (mut split, mut used) = (BTreeSet::new(), BTreeSet::new());
        let buffer = |tensor: &Tensor| tensor.table.int(2, 0).map(|index| index as usize);
        for tensor in &self.tensors {
            match tensor {
                NewTensor::Channels(old, ..) => split.insert(buffer(&main.tensors[*old])?),
                NewTensor::Kept(old) => used.insert(buffer(&main.tensors[*old])?),
                _ => false,
            };
        }
        for tensor in others.iter().flat_map(|subgraph| &subgraph.tensors) {
            used.insert(buffer(tensor)?);
        }
        Ok(&split - &used)
    }
}

fn channel_data(tensor: &Tensor, axis: usize, channels: &Range<usize>) -> Vec<u8> {
    let width =
        (tensor.shape[axis + 1..].iter().product::<u64>() * tensor.element.bytes()) as usize;
    let rows = tensor.data.bytes.chunks_exact(width * tensor.shape[axis] as usize);
    rows.flat_map(|row| &row[channels.start * width..channels.end * width]).copied().collect()
}

struct Writer<'a> {
    model: &'a Model<'a>,
    front: Front,
    buffers: Vec<Link>,
    codes: Vec<Link>,
    /// Indices into `codes`.
    added_codes: BTreeMap<&'static str, i32>,
    /// The options written so far, by an operator's origin and axis.
    options: BTreeMap<(Option<usize>, usize), Link>,
}

impl Writer<'_> {
    fn tensor(&mut self, new: &NewTensor) -> Result<Link> {
        let tensors = &self.model.subgraphs[0].tensors;
        let copied = |front: &Front, table: Table, slots| {
            let scalars = vec![(1, Field::Byte(table.byte(1)?)), (2, Field::Int(table.int(2, 0)?))];
            Ok::<_, TfliteError>([front.kept(table, slots)?, scalars].concat())
        };
        let (mut fields, shape) = match new {
            NewTensor::Kept(old) => return Ok(self.front.old(tensors[*old].table.position)),
            NewTensor::Variable(old) => {
                let fields = copied(&self.front, tensors[*old].table, &[3, 4, 7][..])?;
                ([fields, vec![(5, Field::Byte(1))]].concat(), tensors[*old].shape.clone())
            }
            NewTensor::Part(old, shape) => {
                let mut fields = self.front.kept(tensors[*old].table, &[3, 4])?;
                fields
                    .extend([(2, self.empty_buffer()?), (1, Field::Byte(tensors[*old].element.0))]);
                (fields, shape.clone())
            }
            NewTensor::Channels(old, axis, channels) => {
                let mut shape = tensors[*old].shape.clone();
                shape[*axis] = channels.len() as u64;
                (self.channels(&tensors[*old], *axis, channels)?, shape)
            }
            NewTensor::Ints(shape, values) => {
                let data = Vec::from_iter(values.iter().flat_map(|value| value.to_le_bytes()));
                let buffer = self.front.buffer(&data);
                (
                    vec![(2, self.add_buffer(buffer)), (1, Field::Byte(Element::INT32.0))],
                    shape.clone(),
                )
            }
        };
        fields.push((0, self.front.ints(shape.iter().map(|&size| size as i32))));
        Ok(self.front.table(&fields))
    }

    fn channels(
        &mut self,
        tensor: &Tensor,
        axis: usize,
        channels: &Range<usize>,
    ) -> Result<Vec<(usize, Field)>> {
        let buffer = self.front.buffer(&channel_data(tensor, axis, channels));
        let is_by_channel = tensor.scale_count() > 1;
        let mut fields =
            self.front.kept(tensor.table, if is_by_channel { &[3] } else { &[3, 4] })?;
        if is_by_channel {
            let scales =
                self.front.ints(ints(tensor.scales).skip(channels.start).take(channels.len()));
            // One zero point may stand for all.
            let zeros = tensor.zero_points.as_chunks().0.iter().map(|&it| i64::from_le_bytes(it));
            let zeros = Vec::from_iter(zeros.cycle().skip(channels.start).take(channels.len()));
            let numbers =
                [(2, scales), (3, self.front.longs(&zeros)), (6, Field::Int(axis as i32))];
            fields.push((4, Field::Link(self.front.table(&numbers))));
        }
        fields.extend([(2, self.add_buffer(buffer)), (1, Field::Byte(tensor.element.0))]);
        Ok(fields)
    }

    fn add_buffer(&mut self, buffer: Link) -> Field {
        self.buffers.push(buffer);
        Field::Int(self.buffers.len() as i32 - 1)
    }

    /// By convention the first is empty. Nothing enforces that.
    fn empty_buffer(&mut self) -> Result<Field> {
        if Table::behind(self.model.file, self.model.root.vector(4, 4)?.position)?
            .bytes(0)?
            .is_empty()
        {
            return Ok(Field::Int(0));
        }
        let buffer = self.front.table(&[]);
        Ok(self.add_buffer(buffer))
    }

    fn operator(&mut self, new: &NewOperator) -> Result<Link> {
        let origin = new.origin.map(|index| &self.model.subgraphs[0].operators[index]);
        let Some((inputs, output)) = &new.operands else {
            return Ok(self
                .front
                .old(origin.expect("a kept operator has an origin").table.position));
        };
        let code = origin.map_or_else(|| self.code(new.builtin.0), |old| old.table.int(0, 0))?;
        let inputs = self.front.ints(inputs.iter().map(|input| input.map_or(-1, |it| it as i32)));
        let mut fields =
            vec![(0, Field::Int(code)), (1, inputs), (2, self.front.ints([*output as i32]))];
        if let Some((kind, options)) = self.options(new, origin)? {
            fields.extend([(4, Field::Link(options)), (3, Field::Byte(kind))]);
        }
        Ok(self.front.table(&fields))
    }

    /// The type of its options, and their table.
    fn options(
        &mut self,
        new: &NewOperator,
        origin: Option<&Operator>,
    ) -> Result<Option<(u8, Link)>> {
        let (kind, fields) = match origin.map(|old| (old, old.options)) {
            None if new.builtin.0 == "CONCATENATION" => {
                (CONCATENATION_OPTIONS, vec![(0, Field::Int(new.builtin.1 as i32))])
            }
            // A reshape's options would give the whole shape, and its second input gives the part's.
            Some((old, Some(options))) if old.builtin() != "RESHAPE" => {
                if old.is_padded == new.is_padded {
                    return Ok(Some((old.table.byte(3)?, self.front.old(options.position))));
                }
                (old.table.byte(3)?, unpadded(old, options)?)
            }
            _ => return Ok(None),
        };
        let entry = self.options.entry((new.origin, new.builtin.1));
        Ok(Some((kind, *entry.or_insert_with(|| self.front.table(&fields)))))
    }

    fn code(&mut self, kind: &'static str) -> Result<i32> {
        if let Some(call) = self.model.calls().find(|call| call.operator.builtin() == kind) {
            return call.operator.table.int(0, 0);
        }
        Ok(*self.added_codes.entry(kind).or_insert_with(|| {
            let code = builtin::code(kind);
            self.codes
                .push(self.front.table(&[(3, Field::Int(code)), (0, Field::Byte(code as u8))]));
            self.codes.len() as i32 - 1
        }))
    }
}

/// A convolution's or a pool's options, with `VALID` padding.
fn unpadded(operator: &Operator, options: Table) -> Result<Vec<(usize, Field)>> {
    let (ints, dilations, bytes): (&[_], &[_], &[_]) = match operator.builtin() {
        "CONV_2D" => (&[1, 2], &[4, 5], &[3, 6]),
        "DEPTHWISE_CONV_2D" => (&[1, 2, 3], &[5, 6], &[4]),
        _ => (&[1, 2, 3, 4], &[], &[5]),
    };
    let int = |default| move |&slot: &usize| Ok((slot, Field::Int(options.int(slot, default)?)));
    let bytes = bytes.iter().map(|&slot| Ok((slot, Field::Byte(options.byte(slot)?))));
    let ints = ints.iter().map(int(0)).chain(dilations.iter().map(int(1)));
    ints.chain(bytes).chain([Ok((0, Field::Byte(VALID)))]).collect()
}
