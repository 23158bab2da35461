//! Protocol buffers' wire format, read in place so that a weight is only ever a byte range.

use std::ops::Range;
use std::sync::Arc;

use crate::{Data, Folder, ModelFile, OnnxError};

/// The deepest nesting of messages. Each level of subgraphs takes three.
const MAX_DEPTH: usize = 100;

/// Shapes and axes are read at every new size, which should take no system call.
const MAX_COPIED_BYTES: usize = 256;

/// A file's bytes, and where they came from.
pub(crate) struct Source<'a> {
    pub bytes: &'a [u8],
    pub file: Arc<ModelFile>,
    pub folder: Option<Arc<Folder>>,
}

/// A range of the file that is consumed from the front.
#[derive(Clone)]
pub(super) struct Span<'a> {
    pub source: &'a Source<'a>,
    range: Range<usize>,
    depth: usize,
}

/// One field of a message.
#[derive(Clone)]
pub(super) struct Field<'a> {
    pub number: u64,
    wire_type: u64,
    payload: Span<'a>,
}

const VARINT: u64 = 0;
const FIXED_64: u64 = 1;
const DELIMITED: u64 = 2;
const FIXED_32: u64 = 5;

impl<'a> Span<'a> {
    pub fn whole(source: &'a Source<'a>) -> Self {
        Self { source, range: 0..source.bytes.len(), depth: 0 }
    }

    pub fn bytes(&self) -> &'a [u8] {
        &self.source.bytes[self.range.clone()]
    }

    pub fn data(&self) -> Data {
        if self.range.len() <= MAX_COPIED_BYTES {
            return Data::Memory(self.bytes().into());
        }
        let (offset, len) = (self.range.start as u64, self.range.len());
        Data::Embedded { file: self.source.file.clone(), offset, len }
    }

    pub fn corrupt(&self, cause: impl Into<String>) -> OnnxError {
        OnnxError::Corrupt { offset: self.range.start, cause: cause.into() }
    }

    pub fn next_field(&mut self) -> Result<Option<Field<'a>>, OnnxError> {
        if self.range.is_empty() {
            return Ok(None);
        }
        let tag = self.varint()?;
        let (number, wire_type) = (tag >> 3, tag & 7);
        let len = match wire_type {
            _ if number == 0 => return Err(self.corrupt("a field has number 0")),
            VARINT => {
                let mut rest = self.clone();
                rest.varint()?;
                (rest.range.start - self.range.start) as u64
            }
            FIXED_64 => 8,
            DELIMITED => self.varint()?,
            FIXED_32 => 4,
            _ => return Err(self.corrupt(format!("field {number} has wire type {wire_type}"))),
        };
        let left = self.range.len();
        if len > left as u64 {
            let cause = format!("field {number} needs {len} bytes but {left} remain (truncated?)");
            return Err(self.corrupt(cause));
        }
        let range = self.range.start..self.range.start + len as usize;
        self.range.start = range.end;
        let payload = Self { source: self.source, range, depth: self.depth + 1 };
        Ok(Some(Field { number, wire_type, payload }))
    }

    fn varint(&mut self) -> Result<u64, OnnxError> {
        let mut value = 0;
        for (index, &byte) in self.bytes().iter().take(10).enumerate() {
            value |= u64::from(byte & 0x7f) << (7 * index);
            if byte < 0x80 {
                self.range.start += index + 1;
                return Ok(value);
            }
        }
        Err(self.corrupt("an integer does not end (truncated?)"))
    }
}

impl<'a> Field<'a> {
    fn expect(self, wire_types: &[u64], what: &str) -> Result<Span<'a>, OnnxError> {
        if wire_types.contains(&self.wire_type) {
            Ok(self.payload)
        } else {
            Err(self.payload.corrupt(format!("field {} should be {what}", self.number)))
        }
    }

    pub fn int(self) -> Result<i64, OnnxError> {
        Ok(self.expect(&[VARINT], "an integer")?.varint()? as i64)
    }

    /// Visits a repeated field's integers, packed or not.
    pub fn each_int(self, mut visit: impl FnMut(i64)) -> Result<(), OnnxError> {
        let mut rest = self.expect(&[VARINT, DELIMITED], "integers")?;
        while !rest.range.is_empty() {
            visit(rest.varint()? as i64);
        }
        Ok(())
    }

    /// The little-endian bytes of floats or doubles, packed or not.
    pub fn fixed(self) -> Result<Span<'a>, OnnxError> {
        self.expect(&[FIXED_32, FIXED_64, DELIMITED], "floats")
    }

    pub fn floats(self) -> Result<impl Iterator<Item = f32>, OnnxError> {
        let span = self.expect(&[FIXED_32, DELIMITED], "floats")?;
        match span.bytes().as_chunks() {
            (floats, []) => Ok(floats.iter().map(|&bytes| f32::from_le_bytes(bytes))),
            _ => Err(span.corrupt("a list of floats ends within one")),
        }
    }

    pub fn span(self) -> Result<Span<'a>, OnnxError> {
        let span = self.expect(&[DELIMITED], "a message or a string")?;
        if span.depth > MAX_DEPTH {
            return Err(span.corrupt(format!("messages nest deeper than the limit of {MAX_DEPTH}")));
        }
        Ok(span)
    }

    pub fn text(self) -> Result<&'a str, OnnxError> {
        let span = self.span()?;
        str::from_utf8(span.bytes()).map_err(|_| span.corrupt("a name is not UTF-8"))
    }
}
