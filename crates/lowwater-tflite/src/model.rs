//! The parts of a TFLite model that planning needs. The numbers are the schema's field slots.

use std::cell::Cell;

use crate::flatbuffer::{Table, Vector, ints};
use crate::kernels::Call;
use crate::{TfliteError, builtin};

/// The interpreter rounds every size, and aligns every buffer, to this.
pub(crate) const ALIGNMENT: u64 = 16;

/// The name of the metadata entry that holds the offsets.
pub(crate) const PLAN_NAME: &str = "OfflineMemoryAllocation";

/// The most tensors, operators and subgraphs together. The interpreter's planner is quadratic.
const MAX_ITEMS: usize = 50_000;

/// The most tensor indices over all operators. Tables can share a list, so a small file has many.
const MAX_INDICES: usize = 1_000_000;

const MAX_RANK: usize = 16;

/// Longer names are cut, in messages and plans alike.
const MAX_NAME: usize = 80;

pub(crate) struct Model<'a> {
    pub file: &'a [u8],
    pub root: Table<'a>,
    pub subgraphs: Vec<Subgraph<'a>>,
    /// The offset of each tensor of each subgraph in turn, if the file carries a plan.
    pub offsets: Option<Vec<Option<u64>>>,
}

pub(crate) struct Subgraph<'a> {
    pub tensors: Vec<Tensor<'a>>,
    pub inputs: Vec<usize>,
    pub outputs: Vec<usize>,
    pub operators: Vec<Operator<'a>>,
    pub table: Table<'a>,
}

#[derive(Clone)]
pub(crate) struct Tensor<'a> {
    /// Its index, and then the file's name for it.
    pub name: String,
    pub element: Element,
    pub shape: Vec<u64>,
    pub storage: Storage,
    /// Its values, if it is a constant.
    pub data: Vector<'a>,
    /// One `f32` for the tensor or one for each channel, if it is quantised.
    pub scales: &'a [u8],
    /// The same in `i64`.
    pub zero_points: &'a [u8],
    pub table: Table<'a>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Storage {
    /// In the file.
    Constant,
    /// Kept between invocations.
    Variable,
    /// The output of `VAR_HANDLE`, which that kernel holds itself.
    Handle,
    Arena,
}

/// The schema's `TensorType`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Element(pub u8);

#[derive(Clone)]
pub(crate) struct Operator<'a> {
    /// A builtin's name, or a custom operator's.
    pub kind: String,
    pub is_custom: bool,
    /// An omitted input is `None`.
    pub inputs: Vec<Option<usize>>,
    pub outputs: Vec<usize>,
    /// The subgraphs that it runs.
    pub callees: Vec<usize>,
    pub options: Option<Table<'a>>,
    pub custom_options: &'a [u8],
    /// Whether it is a convolution or a pool with `SAME` padding.
    pub is_padded: bool,
    pub table: Table<'a>,
}

impl Element {
    pub const FLOAT32: Self = Self(0);
    pub const INT32: Self = Self(2);
    pub const INT16: Self = Self(7);
    pub const INT8: Self = Self(9);
    pub const INT4: Self = Self(17);

    pub fn name(self) -> &'static str {
        const NAMES: &str = "float32 float16 int32 uint8 int64 string bool int16 complex64 int8 \
            float64 complex128 uint64 resource variant uint32 uint16 int4 bfloat16 int2 uint4";
        NAMES.split(' ').nth(self.0.into()).unwrap_or("float8")
    }

    /// As the interpreter counts them, which gives a whole byte to the narrower types.
    fn checked_bytes(self) -> Option<u64> {
        match self.0 {
            3 | 6 | 9 | 17 | 19..=22 => Some(1),
            1 | 7 | 16 | 18 => Some(2),
            0 | 2 | 13 | 15 => Some(4),
            4 | 8 | 10 | 12 => Some(8),
            11 => Some(16),
            _ => None,
        }
    }

    pub fn bytes(self) -> u64 {
        self.checked_bytes().expect("a type was checked when it was read")
    }
}

impl Tensor<'_> {
    /// The scales that the interpreter sees.
    pub fn scale_count(&self) -> u64 {
        if self.zero_points.is_empty() { 0 } else { self.scales.len() as u64 / 4 }
    }

    /// Its values, if it is a constant of int32.
    pub fn ints(&self) -> Option<Vec<i32>> {
        let is_whole = self.data.bytes.len() as u64 == self.bytes();
        (self.storage == Storage::Constant && self.element == Element::INT32 && is_whole)
            .then(|| ints(self.data.bytes).collect())
    }

    pub fn elements(&self) -> u64 {
        self.shape.iter().product()
    }

    pub fn bytes(&self) -> u64 {
        self.elements() * self.element.bytes()
    }

    pub fn padded_bytes(&self) -> u64 {
        self.bytes().next_multiple_of(ALIGNMENT)
    }
}

impl Operator<'_> {
    /// Its kind if it is a builtin, and otherwise `""`: a custom operator may have any name.
    pub fn builtin(&self) -> &str {
        if self.is_custom { "" } else { &self.kind }
    }

    /// Whether it slides a window over an image.
    pub fn slides(&self) -> bool {
        matches!(
            self.builtin(),
            "CONV_2D" | "DEPTHWISE_CONV_2D" | "AVERAGE_POOL_2D" | "MAX_POOL_2D" | "L2_POOL_2D"
        )
    }

    pub fn input(&self, position: usize) -> Option<usize> {
        *self.inputs.get(position)?
    }

    /// An integer field of its builtin options.
    pub fn option(&self, slot: usize, default: i32) -> Option<i32> {
        self.options?.int(slot, default).ok()
    }
}

impl<'a> Model<'a> {
    pub fn read(file: &'a [u8]) -> Result<Self, TfliteError> {
        if file.get(4..8) != Some(b"TFL3") {
            return Err(TfliteError::Corrupt("bytes 4 to 8 are not \"TFL3\"".into()));
        }
        let root = Table::behind(file, 0).map_err(|error| error.within("the root table"))?;
        let reader = Reader {
            kinds: root.each(1, "operator code", read_kind)?,
            buffers: root.each(4, "buffer", read_buffer)?,
            subgraph_count: root.vector(2, 4).map_or(0, |list| list.bytes.len() / 4),
            items: Cell::new(0),
            indices: Cell::new(0),
        };
        let subgraphs = root.each(2, "subgraph", |table| reader.subgraph(table))?;
        if subgraphs.is_empty() {
            return Err(TfliteError::Corrupt("the model has no subgraph".into()));
        }
        let tensor_count = subgraphs.iter().map(|subgraph| subgraph.tensors.len()).sum();
        let plans = root.each(6, "metadata entry", |table| reader.plan(table, tensor_count))?;
        Ok(Self { file, root, subgraphs, offsets: plans.into_iter().flatten().next_back() })
    }

    pub fn calls(&self) -> impl Iterator<Item = Call<'_>> {
        self.subgraphs.iter().flat_map(Subgraph::calls)
    }

    pub fn tensors(&self) -> impl Iterator<Item = &Tensor<'a>> {
        self.subgraphs.iter().flat_map(|subgraph| &subgraph.tensors)
    }

    /// Each subgraph's first position among the tensors of all.
    pub fn first_tensors(&self) -> Vec<usize> {
        let advance = |next: &mut usize, subgraph: &Subgraph| {
            Some(std::mem::replace(next, *next + subgraph.tensors.len()))
        };
        self.subgraphs.iter().scan(0, advance).collect()
    }
}

fn read_kind(table: Table) -> Result<(String, bool), TfliteError> {
    let code = table.int(3, 0)?.max(table.byte(0)?.cast_signed().into());
    Ok(match builtin::name(code) {
        Some("CUSTOM") => (short_name(table.bytes(1)?), true),
        Some(name) => (name.into(), false),
        None => (format!("builtin {code}"), false),
    })
}

fn read_buffer(table: Table<'_>) -> Result<Vector<'_>, TfliteError> {
    if table.long(1)? > 1 {
        let cause = "its data lies outside the FlatBuffer, where TFLite Micro does not look";
        return Err(TfliteError::Unsupported(cause.into()));
    }
    table.vector(0, 1)
}

fn short_name(name: &[u8]) -> String {
    String::from_utf8_lossy(&name[..name.len().min(MAX_NAME)]).into_owned()
}

fn index_below(index: i32, count: usize, noun: &str) -> Result<usize, TfliteError> {
    let missing = || TfliteError::Corrupt(format!("refers to {noun} {index}, of {count}"));
    usize::try_from(index).ok().filter(|&index| index < count).ok_or_else(missing)
}

fn count(total: &Cell<usize>, more: usize, limit: usize, what: &str) -> Result<(), TfliteError> {
    total.set(total.get() + more);
    if total.get() > limit {
        return Err(TfliteError::Unsupported(format!(
            "the model passes the limit of {limit} {what}"
        )));
    }
    Ok(())
}

struct Reader<'a> {
    kinds: Vec<(String, bool)>,
    buffers: Vec<Vector<'a>>,
    subgraph_count: usize,
    items: Cell<usize>,
    indices: Cell<usize>,
}

impl<'a> Reader<'a> {
    fn count_item(&self) -> Result<(), TfliteError> {
        count(&self.items, 1, MAX_ITEMS, "tensors and operators")
    }

    fn buffer(&self, index: i32) -> Result<Vector<'a>, TfliteError> {
        Ok(self.buffers[index_below(index, self.buffers.len(), "buffer")?])
    }

    /// A list of tensor indices, in which -1 is an omitted one.
    fn optional(
        &self,
        table: Table,
        slot: usize,
        of: usize,
    ) -> Result<Vec<Option<usize>>, TfliteError> {
        let list = table.ints(slot)?;
        count(&self.indices, list.len(), MAX_INDICES, "operands")?;
        list.map(|index| (index != -1).then(|| index_below(index, of, "tensor")).transpose())
            .collect()
    }

    fn required(&self, table: Table, slot: usize, of: usize) -> Result<Vec<usize>, TfliteError> {
        let list = self.optional(table, slot, of)?.into_iter();
        list.map(|index| index.map_or_else(|| index_below(-1, of, "tensor"), Ok)).collect()
    }

    fn subgraph(&self, table: Table<'a>) -> Result<Subgraph<'a>, TfliteError> {
        self.count_item()?;
        let mut tensors = table.each(0, "tensor", |tensor| self.tensor(tensor))?;
        let of = tensors.len();
        let operators = table.each(3, "operator", |operator| self.operator(operator, of))?;
        for (index, tensor) in tensors.iter_mut().enumerate() {
            tensor.name = format!("{index}:{}", tensor.name);
        }
        for maker in operators.iter().filter(|operator| operator.builtin() == "VAR_HANDLE") {
            maker.outputs.iter().for_each(|&handle| tensors[handle].storage = Storage::Handle);
        }
        Ok(Subgraph {
            tensors,
            inputs: self.required(table, 1, of).map_err(|error| error.within("its inputs"))?,
            outputs: self.required(table, 2, of).map_err(|error| error.within("its outputs"))?,
            operators,
            table,
        })
    }

    fn tensor(&self, table: Table<'a>) -> Result<Tensor<'a>, TfliteError> {
        self.count_item()?;
        let unsupported = |cause| Err(TfliteError::Unsupported(cause));
        let element = Element(table.byte(1)?);
        let Some(width) = element.checked_bytes() else {
            return unsupported(format!("type {} has no fixed size", element.0));
        };
        let sizes: Vec<_> = table.ints(0)?.take(MAX_RANK + 1).collect();
        let Ok(shape) =
            sizes.iter().map(|&size| u64::try_from(size)).collect::<Result<Vec<_>, _>>()
        else {
            return unsupported(format!("shape {sizes:?} has a dimension without a size"));
        };
        let span = shape.iter().fold(width, |span, &size| span.saturating_mul(size.max(1)));
        if shape.len() > MAX_RANK || span > i32::MAX as u64 {
            return unsupported(format!(
                "shape {sizes:?} passes the limit of rank {MAX_RANK} or 2 GiB"
            ));
        }
        let data = self.buffer(table.int(2, 0)?)?;
        let storage = match (table.byte(5)?, data.bytes) {
            (0, []) => Storage::Arena,
            (0, _) => Storage::Constant,
            _ => Storage::Variable,
        };
        let (scales, zero_points) = match table.table(4)? {
            Some(numbers) => (numbers.vector(2, 4)?.bytes, numbers.vector(3, 8)?.bytes),
            None => Default::default(),
        };
        let name = short_name(table.bytes(3)?);
        Ok(Tensor { name, element, shape, storage, data, scales, zero_points, table })
    }

    fn operator(&self, table: Table<'a>, of: usize) -> Result<Operator<'a>, TfliteError> {
        self.count_item()?;
        if table.long(9)? > 1 {
            return Err(TfliteError::Unsupported("its options lie outside the FlatBuffer".into()));
        }
        let code = index_below(table.int(0, 0)?, self.kinds.len(), "operator code")?;
        let (kind, is_custom) = self.kinds[code].clone();
        let mut operator = Operator {
            kind,
            is_custom,
            inputs: self.optional(table, 1, of)?,
            outputs: self.required(table, 2, of)?,
            callees: Vec::new(),
            options: table.table(4)?,
            custom_options: table.bytes(5)?,
            is_padded: false,
            table,
        };
        if let Some(options) = operator.options.filter(|_| operator.slides()) {
            operator.is_padded = options.byte(0)? == 0;
        }
        let callee_count = match operator.builtin() {
            "IF" | "WHILE" => 2,
            "CALL_ONCE" => 1,
            _ => 0,
        };
        for slot in 0..callee_count {
            let callee = operator.option(slot, 0).unwrap_or(-1);
            operator.callees.push(index_below(callee, self.subgraph_count, "subgraph")?);
        }
        Ok(operator)
    }

    /// The offsets, if this metadata entry is a plan. Three words precede them.
    fn plan(&self, table: Table, tensors: usize) -> Result<Option<Vec<Option<u64>>>, TfliteError> {
        if table.bytes(0)? != PLAN_NAME.as_bytes() {
            return Ok(None);
        }
        count(&self.indices, tensors, MAX_INDICES, "operands")?;
        let words: Vec<_> = ints(self.buffer(table.int(1, 0)?)?.bytes).take(3 + tensors).collect();
        if words.len() < 3 + tensors || words[2] as usize != tensors {
            let cause = format!("its plan does not have an offset for each of {tensors} tensors");
            return Err(TfliteError::Corrupt(cause));
        }
        Ok(Some(words[3..].iter().map(|&offset| u64::try_from(offset).ok()).collect()))
    }
}
