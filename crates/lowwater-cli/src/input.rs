//! Reads the files named on the command line.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use lowwater_flight::Dump;

use crate::answer::BadInput;

const MAX_TEXT_GIB: u64 = 4;

/// A FlatBuffer's offsets reach no further.
const MAX_TFLITE_GIB: u64 = 2;

/// Reads JSON or TOML, which must be Unicode.
pub fn read_with<T, E: Display>(
    path: &Path,
    parse: fn(&str) -> Result<T, E>,
) -> Result<T, BadInput> {
    parse(&unicode(path, &read_bytes(path)?)?).map_err(|error| BadInput::in_file(path, error))
}

/// Reads a TFLite file, without parsing it.
pub fn read_tflite(path: &Path) -> Result<Vec<u8>, BadInput> {
    read_within(path, MAX_TFLITE_GIB).map_err(|error| BadInput::in_file(path, error))
}

/// A pipe has no size, so the limit also applies to what is read.
fn read_within(path: &Path, limit_gib: u64) -> io::Result<Vec<u8>> {
    let (file, limit, mut bytes) = (File::open(path)?, limit_gib << 30, Vec::new());
    let size = file.metadata()?.len();
    if size <= limit {
        bytes.try_reserve_exact(size as usize)?;
        file.take(limit + 1).read_to_end(&mut bytes)?;
    }
    if size.max(bytes.len() as u64) > limit {
        return Err(io::Error::other(format!("the file passes the limit of {limit_gib} GiB")));
    }
    Ok(bytes)
}

/// Reads a Flight Recorder dump, in either form.
pub fn read_dump(path: &Path) -> Result<Dump, BadInput> {
    let bytes = read_bytes(path)?;
    let dump = match Dump::is_pickle(&bytes) {
        true => Dump::from_pickle(&bytes),
        false => Dump::from_json(&unicode(path, &bytes)?),
    };
    dump.map_err(|error| BadInput::in_file(path, error))
}

/// Reads a file that may be as large as a text file.
pub fn read_bytes(path: &Path) -> Result<Vec<u8>, BadInput> {
    read_within(path, MAX_TEXT_GIB).map_err(|error| BadInput::in_file(path, error))
}

fn unicode(path: &Path, bytes: &[u8]) -> Result<String, BadInput> {
    let (text, encoding, has_faults) = encoding_rs::UTF_8.decode(bytes);
    if !has_faults {
        return Ok(text.into_owned());
    }
    let before = text.split(char::REPLACEMENT_CHARACTER).next().unwrap_or_default();
    let (name, line) = (encoding.name(), before.split('\n').count());
    Err(BadInput::in_file(path, format!("not {name} text at line {line}; save it as UTF-8")))
}
