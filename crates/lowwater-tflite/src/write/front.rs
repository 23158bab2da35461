//! New tables in front of an old file. FlatBuffers' offsets point forwards, so the new tables can
//! use all of the old bytes.

use flatbuffers::{FlatBufferBuilder, UnionWIPOffset, WIPOffset};
use rustc_hash::FxHashMap;

use crate::TfliteError;
use crate::flatbuffer::Table;
use crate::model::ALIGNMENT;

/// Every field of the root up to here, but the version in slot 0, is an offset.
const ROOT_SLOTS: usize = 10;

/// The old bytes move by a multiple of this, so that the weights keep their alignment.
pub(super) const KEPT_ALIGNMENT: usize = 64;

/// About what we add to a model.
const FRONT_BYTES: usize = 1 << 16;

/// The place of a table or a vector.
pub(super) type Link = WIPOffset<UnionWIPOffset>;

#[derive(Clone, Copy)]
pub(super) enum Field {
    Byte(u8),
    Int(i32),
    Link(Link),
}

pub(super) struct Front {
    builder: FlatBufferBuilder<'static>,
    old_bytes: usize,
    /// How far from the end of the builder's bytes the old ones start.
    old_start: usize,
    int_lists: FxHashMap<Vec<i32>, Link>,
}

impl Front {
    pub fn new(old: &[u8]) -> Result<Self, TfliteError> {
        within_limit(old.len() + FRONT_BYTES)?;
        let builder = FlatBufferBuilder::with_capacity(old.len() + FRONT_BYTES);
        let mut front =
            Self { builder, old_bytes: old.len(), old_start: 0, int_lists: FxHashMap::default() };
        front.old_start = front.aligned(old, KEPT_ALIGNMENT).value() as usize - 4;
        Ok(front)
    }

    /// What lies at this position of the old file.
    pub fn old(&self, position: usize) -> Link {
        Link::new((self.old_start - position) as u32)
    }

    /// Those of an old table's `slots` that hold an offset.
    pub fn kept(&self, table: Table, slots: &[usize]) -> Result<Vec<(usize, Field)>, TfliteError> {
        let link = |&slot| Ok(table.target(slot)?.map(|at| (slot, Field::Link(self.old(at)))));
        slots.iter().map(link).filter_map(Result::transpose).collect()
    }

    /// The tables of an old list.
    pub fn kept_list(
        &self,
        table: Table,
        slot: usize,
        noun: &str,
    ) -> Result<Vec<Link>, TfliteError> {
        table.each(slot, noun, |entry| Ok(self.old(entry.position)))
    }

    pub fn table(&mut self, fields: &[(usize, Field)]) -> Link {
        let start = self.builder.start_table();
        for &(slot, field) in fields {
            let slot = flatbuffers::field_index_to_field_offset(slot as u16);
            match field {
                Field::Byte(value) => self.builder.push_slot_always(slot, value),
                Field::Int(value) => self.builder.push_slot_always(slot, value),
                Field::Link(link) => self.builder.push_slot_always(slot, link),
            }
        }
        self.builder.end_table(start).as_union_value()
    }

    pub fn list(&mut self, links: &[Link]) -> Field {
        Field::Link(self.builder.create_vector(links).as_union_value())
    }

    pub fn text(&mut self, text: &str) -> Field {
        Field::Link(self.builder.create_string(text).as_union_value())
    }

    /// Equal lists are written once.
    pub fn ints(&mut self, values: impl IntoIterator<Item = i32>) -> Field {
        let entry = self.int_lists.entry(values.into_iter().collect());
        Field::Link(*entry.or_insert_with_key(|it| self.builder.create_vector(it).as_union_value()))
    }

    pub fn longs(&mut self, values: &[i64]) -> Field {
        Field::Link(self.builder.create_vector(values).as_union_value())
    }

    /// A buffer's table.
    pub fn buffer(&mut self, data: &[u8]) -> Link {
        let data = self.aligned(data, ALIGNMENT as usize);
        self.table(&[(0, Field::Link(data))])
    }

    fn aligned(&mut self, data: &[u8], alignment: usize) -> Link {
        // The builder ends it with a zero.
        while !(self.builder.unfinished_data().len() + 1 + data.len()).is_multiple_of(alignment) {
            self.builder.push(0_u8);
        }
        self.builder.create_byte_string(data).as_union_value()
    }

    /// The new file, whose root has `fields` in place of the old root's.
    pub fn finish(
        mut self,
        root: Table,
        fields: &[(usize, Field)],
    ) -> Result<Vec<u8>, TfliteError> {
        if (ROOT_SLOTS..root.slot_count()).any(|slot| !matches!(root.target(slot), Ok(None))) {
            return Err(TfliteError::Unsupported(
                "the root table has fields of a newer schema".into(),
            ));
        }
        let others =
            Vec::from_iter((1..ROOT_SLOTS).filter(|&it| fields.iter().all(|new| new.0 != it)));
        let kept = self.kept(root, &others).map_err(|error| error.within("the root table"))?;
        let root = self.table(&[&[(0, Field::Int(root.int(0, 0)?))], fields, &kept].concat());
        // The offset of the root and the identifier take eight bytes more.
        while !(self.builder.unfinished_data().len() + 8).is_multiple_of(KEPT_ALIGNMENT) {
            self.builder.push(0_u8);
        }
        self.builder.finish(root, Some("TFL3"));
        let (mut file, start) = self.builder.collapse();
        file.truncate(file.len() + self.old_bytes - self.old_start);
        file.drain(..start);
        within_limit(file.len()).map(|()| file)
    }
}

fn within_limit(bytes: usize) -> Result<(), TfliteError> {
    let too_large = |_| TfliteError::Unsupported("the file would pass the limit of 2 GiB".into());
    i32::try_from(bytes).map(drop).map_err(too_large)
}
