//! Checked access to a node's operands and attributes.

use bytemuck::pod_read_unaligned;
use lowwater_onnx::{ElementType, Model, Node, TensorType, ValueId};

#[derive(Clone, Copy)]
pub(super) struct Call<'a> {
    pub model: &'a Model,
    pub node: &'a Node,
}

impl<'a> Call<'a> {
    pub fn id(self, position: usize) -> Result<ValueId, String> {
        self.node.input(position).ok_or_else(|| format!("input {position} is missing"))
    }

    pub fn has(self, position: usize) -> bool {
        self.node.input(position).is_some()
    }

    pub fn is_constant(self, position: usize) -> bool {
        self.node.input(position).is_some_and(|id| self.model.values[id].constant.is_some())
    }

    pub fn input(self, position: usize) -> Result<&'a TensorType, String> {
        Ok(&self.model.values[self.id(position)?].ty)
    }

    pub fn shape(self, position: usize) -> Result<&'a [usize], String> {
        Ok(&self.input(position)?.shape)
    }

    pub fn output_id(self) -> ValueId {
        self.node.output(0).expect("a claimed node has a first output")
    }

    pub fn output(self) -> &'a TensorType {
        &self.model.values[self.output_id()].ty
    }

    /// The bytes of an element of the output, for kernels that only move elements.
    pub fn width(self) -> Result<usize, String> {
        match self.output().element.bits() {
            bits @ (8 | 16 | 32 | 64) => Ok(bits / 8),
            _ => Err(format!("{} is not supported", self.output().element)),
        }
    }

    /// Refuses any operand that is not of `f32`.
    pub fn require_floats(self) -> Result<(), String> {
        let ids = self.node.inputs.iter().chain(&self.node.outputs).flatten();
        let mut elements = ids.map(|&id| self.model.values[id].ty.element);
        let other = elements.find(|&element| element != ElementType::Float32);
        other.map_or(Ok(()), |element| Err(format!("{element} is not supported")))
    }

    /// The same, but that input 1 may be of float16. Returns whether it is.
    pub fn require_floats_or_halves(self) -> Result<bool, String> {
        let is_half = self.input(1)?.element == ElementType::Float16;
        let mut rest = self.node.clone();
        rest.inputs[1].take_if(|_| is_half);
        Call { node: &rest, ..self }.require_floats().map(|()| is_half)
    }

    /// Refuses an input that is given and is not of `element`, or has none of these `counts`.
    pub fn require_list(
        self,
        position: usize,
        element: ElementType,
        counts: &[usize],
    ) -> Result<(), String> {
        match self.input(position) {
            Ok(ty) if ty.element != element || !counts.contains(&ty.elements()) => {
                Err(format!("{ty} is not supported as input {position}"))
            }
            _ => Ok(()),
        }
    }

    /// How many elements lie before `axis` of the first input, along it and after it.
    pub fn around(self, axis: usize) -> Result<[usize; 3], String> {
        let shape = self.shape(0)?;
        Ok([shape[..axis].iter().product(), shape[axis], shape[axis + 1..].iter().product()])
    }

    pub fn constant(self, position: usize) -> Result<Vec<u8>, String> {
        let data = self.model.values[self.id(position)?].constant.as_ref();
        let data = data.ok_or_else(|| format!("input {position} must be a constant"))?;
        data.read().map_err(|error| error.to_string())
    }

    pub fn floats(self, position: usize) -> Result<Vec<f32>, String> {
        match self.input(position)?.element {
            ElementType::Float32 => {
                Ok(self.constant(position)?.chunks_exact(4).map(pod_read_unaligned).collect())
            }
            other => Err(format!("{other} is not supported as input {position}")),
        }
    }

    /// A list that older operator sets give as the attribute `name`, and newer ones as an input.
    pub fn list(self, name: &str, position: usize) -> Result<Option<Vec<i64>>, String> {
        if let Some(list) = self.node.ints(name)? {
            return Ok(Some(list.to_vec()));
        }
        if !self.has(position) {
            return Ok(None);
        }
        let bytes = self.constant(position)?;
        Ok(Some(match self.input(position)?.element {
            ElementType::Int64 => bytes.chunks_exact(8).map(pod_read_unaligned).collect(),
            ElementType::Int32 => {
                bytes.chunks_exact(4).map(|bytes| pod_read_unaligned::<i32>(bytes).into()).collect()
            }
            other => return Err(format!("{other} is not supported as input {position}")),
        }))
    }

    pub fn int(self, name: &str, default: i64) -> Result<i64, String> {
        Ok(self.node.int(name)?.unwrap_or(default))
    }

    pub fn float(self, name: &str, default: f32) -> Result<f32, String> {
        Ok(self.node.float(name)?.unwrap_or(default))
    }

    /// Counts a negative axis of the first input from the end.
    pub fn index(self, axis: i64) -> Result<usize, String> {
        let rank = self.shape(0)?.len();
        let index = usize::try_from(if axis < 0 { axis + rank as i64 } else { axis }).ok();
        index.filter(|&i| i < rank).ok_or_else(|| format!("axis {axis} is outside rank {rank}"))
    }

    pub fn axis(self, default: i64) -> Result<usize, String> {
        self.index(self.int("axis", default)?)
    }

    /// The axes that a reduction sums over.
    pub fn reduced_axes(self) -> Result<Vec<usize>, String> {
        match self.list("axes", 1)?.filter(|axes| !axes.is_empty()) {
            Some(axes) => axes.into_iter().map(|axis| self.index(axis)).collect(),
            None if self.int("noop_with_empty_axes", 0)? != 0 => Ok(Vec::new()),
            None => Ok((0..self.shape(0)?.len()).collect()),
        }
    }
}

/// `Ok` if `holds`, and otherwise the reason.
pub(super) fn require(holds: bool, reason: &str) -> Result<(), String> {
    if holds { Ok(()) } else { Err(reason.into()) }
}
