//! Cuts out of a file the bytes that nothing refers to, such as weights that were split.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::front::KEPT_ALIGNMENT;
use crate::flatbuffer::Table;

/// What the schema has in a table's slot.
#[derive(Clone, Copy)]
enum Slot {
    Scalar,
    /// Of numbers so many bytes wide.
    Vector(usize),
    One(&'static [Slot]),
    Many(&'static [Slot]),
    /// An operator's options, whose type is in the slot before.
    Options,
    /// Something that TFLite Micro does not use, and that we cannot follow.
    Unknown,
}
use Slot::{Many, One, Options, Scalar, Unknown, Vector};

const TEXT: Slot = Vector(1);
const WORDS: Slot = Vector(4);
const NAMED: &[Slot] = &[TEXT, Scalar];
const QUANTIZATION: &[Slot] = &[WORDS, WORDS, WORDS, Vector(8), Scalar, Unknown, Scalar];
const TENSOR: &[Slot] = &[
    WORDS,
    Scalar,
    Scalar,
    TEXT,
    One(QUANTIZATION),
    Scalar,
    Unknown,
    WORDS,
    Scalar,
    Many(&[]),
    Scalar,
];
const OPERATOR: &[Slot] = &[
    Scalar, WORDS, WORDS, Scalar, Options, TEXT, Scalar, TEXT, WORDS, Scalar, Scalar, Scalar,
    Unknown, Scalar,
];
const MODEL: &[Slot] = &[
    Scalar,
    Many(&[Scalar, TEXT, Scalar, Scalar]),
    Many(&[Many(TENSOR), WORDS, WORDS, Many(OPERATOR), TEXT, Scalar]),
    TEXT,
    Many(&[TEXT, Scalar, Scalar]),
    WORDS,
    Many(NAMED),
    Many(&[Many(NAMED), Many(NAMED), TEXT, TEXT, Scalar]),
    Many(&[]),
    Many(&[]),
];

/// Among the operators that have kernels, only three have options that are not all scalars.
fn options(kind: u8) -> &'static [Slot] {
    const RESHAPE: u8 = 17;
    const SQUEEZE: u8 = 30;
    const VAR_HANDLE: u8 = 111;
    match kind {
        RESHAPE | SQUEEZE => &[WORDS],
        VAR_HANDLE => &[TEXT, TEXT],
        _ => &[Scalar; 16],
    }
}

/// `None` if the file has something that we cannot follow.
pub(super) fn compact(file: &[u8]) -> Option<Vec<u8>> {
    let mut walk = Walk { file, used: Vec::new(), links: BTreeMap::new(), met: BTreeSet::new() };
    walk.used.push(0..8);
    walk.table(0, MODEL)?;
    walk.used.sort_by_key(|range| range.start);

    // For each stretch that is kept, its old start and how far it moves.
    let (mut stretches, mut end) = (vec![(0, 0)], 0);
    let (mut new, mut copied) = (Vec::new(), 0);
    for range in &walk.used {
        let cut = range.start.saturating_sub(end) / KEPT_ALIGNMENT * KEPT_ALIGNMENT;
        if cut > 0 {
            new.extend(file.get(copied..end)?);
            copied = end + cut;
            stretches.push((copied, copied - new.len()));
        }
        end = end.max(range.end);
    }
    new.extend(&file[copied..end.min(file.len())]);

    let moved =
        |at: usize| at - stretches[stretches.partition_point(|&(start, _)| start <= at) - 1].1;
    for (&at, &(target, sign)) in &walk.links {
        let distance = sign * (moved(target) as i64 - moved(at) as i64);
        new.get_mut(moved(at)..moved(at) + 4)?.copy_from_slice(&(distance as i32).to_le_bytes());
    }
    Some(new)
}

struct Walk<'a> {
    file: &'a [u8],
    used: Vec<Range<usize>>,
    /// Where each offset is, where it points, and whether it is added or subtracted.
    links: BTreeMap<usize, (usize, i64)>,
    /// The tables and vectors that have been followed.
    met: BTreeSet<usize>,
}

impl Walk<'_> {
    /// Follows the offset at `at`.
    fn table(&mut self, at: usize, slots: &[Slot]) -> Option<()> {
        let table = Table::behind(self.file, at).ok()?;
        self.links.insert(at, (table.position, 1));
        if !self.met.insert(table.position) {
            return Some(());
        }
        let [vtable, fields] = table.extents().ok()?;
        self.links.insert(table.position, (vtable.start, -1));
        self.used.extend([vtable, fields]);
        for slot in 0..table.slot_count() {
            let Some(field) = table.field(slot) else { continue };
            match *slots.get(slot)? {
                Scalar => {}
                Unknown => return None,
                One(slots) => self.table(field, slots)?,
                Options => self.table(field, options(table.byte(slot - 1).ok()?))?,
                Vector(width) => _ = self.vector(table, slot, width)?,
                Many(slots) => {
                    for entry in self.vector(table, slot, 4)?.step_by(4) {
                        self.table(entry, slots)?;
                    }
                }
            }
        }
        Some(())
    }

    /// Returns the bytes of its elements, or none if it has been met before.
    fn vector(&mut self, table: Table, slot: usize, width: usize) -> Option<Range<usize>> {
        let vector = table.vector(slot, width).ok()?;
        let (start, end) = (vector.position - 4, vector.position + vector.bytes.len());
        self.links.insert(table.field(slot)?, (start, 1));
        // A string has a zero after it.
        self.used.push(start..end + 1);
        Some(if self.met.insert(start) { vector.position..end } else { end..end })
    }
}
