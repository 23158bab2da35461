//! Reads a pickle as plain data. Nothing that it names is looked up or called.

use pickled::{DeOptions, HashableValue, Value};

/// A dump nests five deep.
const MAX_DEPTH: usize = 16;
/// A shared stack frame takes two bytes, and stands for four values.
const VALUES_PER_BYTE: usize = 8;

/// The same data as JSON would hold it.
pub fn to_json(bytes: &[u8]) -> Result<serde_json::Value, String> {
    let value = pickled::value_from_slice(bytes, DeOptions::new()).map_err(|it| it.to_string())?;
    Ok(copy(&value, 0, &mut (bytes.len() * VALUES_PER_BYTE))?)
}

/// Shared values are copied at each use, so `left` bounds how many there may be.
fn copy(value: &Value, depth: usize, left: &mut usize) -> Result<serde_json::Value, &'static str> {
    *left =
        left.checked_sub(1).filter(|_| depth < MAX_DEPTH).ok_or("it nests or repeats too much")?;
    match value {
        Value::None => Ok(serde_json::Value::Null),
        Value::Bool(flag) => Ok((*flag).into()),
        Value::I64(number) => Ok((*number).into()),
        Value::Int(number) => {
            u64::try_from(&**number).map(Into::into).or(Err("a number is too large"))
        }
        Value::F64(number) => Ok((*number).into()),
        Value::String(text) => Ok(text.inner().as_str().into()),
        Value::Tuple(items) => items.inner().iter().map(|it| copy(it, depth + 1, left)).collect(),
        Value::List(items) => items.inner().iter().map(|it| copy(it, depth + 1, left)).collect(),
        Value::Dict(dict) => (dict.inner().iter())
            .map(|(key, value)| match key {
                HashableValue::String(key) => {
                    Ok((key.inner().clone(), copy(value, depth + 1, left)?))
                }
                _ => Err("a key is not text"),
            })
            .collect(),
        _ => Err("it holds an object, a cycle or another value that no dump has"),
    }
}
