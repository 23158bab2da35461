//! The fields of `ModelProto` that are there for people.

use std::collections::BTreeMap;

use super::tensor::entry;
use super::wire::Field;
use super::{Source, Span};
use crate::OnnxError;

/// What a model says of itself.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Metadata {
    /// The program that wrote it.
    pub producer_name: String,
    /// Its namespace.
    pub domain: String,
    /// Its own version, if it has one.
    pub version: Option<i64>,
    /// Its documentation.
    pub description: String,
    /// The name of its graph.
    pub graph_name: String,
    /// The documentation of its graph.
    pub graph_description: String,
    /// Its `metadata_props`.
    pub custom: BTreeMap<String, String>,
}

pub(crate) fn metadata<'a>(source: &'a Source<'a>) -> Result<Metadata, OnnxError> {
    let (mut span, mut metadata) = (Span::whole(source), Metadata::default());
    let text = |field: Field| field.text().map(String::from);
    while let Some(field) = span.next_field()? {
        match field.number {
            2 => metadata.producer_name = text(field)?,
            4 => metadata.domain = text(field)?,
            5 => metadata.version = Some(field.int()?),
            6 => metadata.description = text(field)?,
            7 => {
                let mut graph = field.span()?;
                while let Some(field) = graph.next_field()? {
                    match field.number {
                        2 => metadata.graph_name = text(field)?,
                        10 => metadata.graph_description = text(field)?,
                        _ => {}
                    }
                }
            }
            14 => {
                let (key, value) = entry(field.span()?)?;
                metadata.custom.insert(key.into(), value.into());
            }
            _ => {}
        }
    }
    Ok(metadata)
}
