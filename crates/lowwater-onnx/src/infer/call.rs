//! A node as inference and folding see it: its inputs' types, and their values where known.

use std::cell::{Cell, OnceCell};

use index_vec::IndexVec;

use super::{Gap, Shape, axis_index};
use crate::fold::{Known, MAX_FOLDED_ELEMENTS, Number};
use crate::mark::MAX_MARKED_ELEMENTS;
use crate::{Data, ElementType, Node, TensorType, Value, ValueId};

pub(crate) struct Call<'a> {
    pub node: &'a Node,
    pub output_count: usize,
    pub values: &'a IndexVec<ValueId, Value>,
    known: &'a Known,
    needed_weight_file: Cell<bool>,
    /// Whether elements were read that a [`Mark`](crate::Mark) may leave out.
    pub has_read_many: Cell<bool>,
    /// Why a value that was asked for could not be read.
    pub read_failure: OnceCell<String>,
    /// The first value that was asked for and is not known before the run.
    pub missing: OnceCell<ValueId>,
}

impl<'a> Call<'a> {
    pub fn new(
        node: &'a Node,
        output_count: usize,
        values: &'a IndexVec<ValueId, Value>,
        known: &'a Known,
    ) -> Self {
        let (needed_weight_file, has_read_many, read_failure, missing) = Default::default();
        Self {
            node,
            output_count,
            values,
            known,
            needed_weight_file,
            has_read_many,
            read_failure,
            missing,
        }
    }

    /// Whether a value was read that is only known while the weight files are present. Such a
    /// node is not folded away, so that the graph is the same with and without them.
    pub fn needed_weight_file(&self) -> bool {
        self.needed_weight_file.get()
    }

    pub fn has(&self, position: usize) -> bool {
        self.node.input(position).is_some()
    }

    fn id(&self, position: usize) -> Result<ValueId, Gap> {
        Ok(self.node.input(position).ok_or_else(|| format!("input {position} is missing"))?)
    }

    pub fn input(&self, position: usize) -> Result<&'a Value, Gap> {
        Ok(&self.values[self.id(position)?])
    }

    pub fn element(&self, position: usize) -> Result<ElementType, Gap> {
        Ok(self.input(position)?.ty.element)
    }

    pub fn shape(&self, position: usize) -> Result<Shape, Gap> {
        Ok(widen(&self.input(position)?.ty))
    }

    /// The shape of an input that must have `N` dimensions.
    pub fn sizes<const N: usize>(&self, position: usize) -> Result<[i128; N], Gap> {
        let wrong = |shape| format!("input {position} must have rank {N}, but has shape {shape:?}");
        Ok(self.shape(position)?.try_into().map_err(wrong)?)
    }

    /// The shape of an input that must have `rank` dimensions or more.
    pub fn shape_from_rank(&self, position: usize, rank: usize) -> Result<Shape, Gap> {
        let shape = self.shape(position)?;
        ensure!(shape.len() >= rank, "input {position} has shape {shape:?}, below rank {rank}");
        Ok(shape)
    }

    /// Whether an input's elements might be read before the run.
    pub fn is_fixed(&self, id: ValueId) -> bool {
        self.values[id].constant.is_some() || self.known.get(id).is_some()
    }

    pub fn numbers(&self, position: usize) -> Result<Vec<Number>, Gap> {
        let id = self.id(position)?;
        let Value { name, ty, constant } = &self.values[id];
        let unknown = |why: &str| Gap::Unknown(format!("its shape depends on {name:?}, {why}"));
        if ty.elements() == 0 {
            return Ok(Vec::new());
        }
        self.has_read_many.update(|has| has || ty.elements() > MAX_MARKED_ELEMENTS);
        let unreadable = |cause: &String| {
            self.read_failure.get_or_init(|| cause.clone());
            unknown(&format!("which needs a weight file ({cause})"))
        };
        let data = match (constant, self.known.get(id)) {
            (Some(data), _) | (_, Some(Ok(data))) => data,
            (_, Some(Err(cause))) => return Err(unreadable(cause)),
            (None, None) => {
                self.missing.get_or_init(|| id);
                return Err(unknown("which is not known before the run"));
            }
        };
        if ty.elements() > MAX_FOLDED_ELEMENTS {
            return Err(unknown("which is too large to fold"));
        }
        if constant.is_none() || matches!(data, Data::External { .. }) {
            self.needed_weight_file.set(true);
        }
        let bytes = data.read().map_err(|error| unreadable(&error.to_string()))?;
        Number::decode(ty.element, &bytes).ok_or_else(|| unknown("whose type is not folded"))
    }

    pub fn scalar(&self, position: usize) -> Result<Number, Gap> {
        match self.numbers(position)?[..] {
            [number] => Ok(number),
            _ => Err(format!("input {position} must have one element").into()),
        }
    }

    pub fn ints(&self, position: usize) -> Result<Vec<i128>, Gap> {
        Ok(self.numbers(position)?.iter().map(|number| number.int()).collect())
    }

    pub fn int(&self, name: &str, default: i64) -> Result<i128, Gap> {
        Ok(self.node.int(name)?.unwrap_or(default).into())
    }

    pub fn required_int(&self, name: &str) -> Result<i128, Gap> {
        Ok(self.node.int(name)?.ok_or_else(|| format!("attribute {name:?} is missing"))?.into())
    }

    pub fn flag(&self, name: &str, default: bool) -> Result<bool, Gap> {
        Ok(self.int(name, default.into())? != 0)
    }

    pub fn list(&self, name: &str) -> Result<Option<Vec<i128>>, Gap> {
        Ok(self.node.ints(name)?.map(|ints| ints.iter().map(|&int| int.into()).collect()))
    }

    /// A list that older operator sets give as an attribute, and newer ones as an input.
    pub fn list_or_input(&self, name: &str, position: usize) -> Result<Option<Vec<i128>>, Gap> {
        if self.has(position) { self.ints(position).map(Some) } else { self.list(name) }
    }

    /// The attribute `axis`, as an index below `rank`.
    pub fn axis(&self, default: i64, rank: usize) -> Result<usize, Gap> {
        Ok(axis_index(self.int("axis", default)?, rank)?)
    }

    /// An element type that an attribute names.
    pub fn element_named(&self, name: &str, default: ElementType) -> Result<ElementType, Gap> {
        match self.node.int(name)? {
            None | Some(0) => Ok(default),
            Some(code) => ElementType::from_code(code).map_err(Gap::Unknown),
        }
    }
}

pub(super) fn widen(ty: &TensorType) -> Shape {
    ty.shape.iter().map(|&size| size as i128).collect()
}
