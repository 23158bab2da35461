//! Where in its model each operator belongs.

use lowwater::graph::{Graph, OpSpec};

/// Each operator's path, and what separates its parts.
///
/// Where no operator names a module, exporters leave a path in its name or in its output's.
pub fn paths(graph: &Graph) -> (Vec<&str>, char) {
    let ops = graph.spec().ops.iter();
    if ops.clone().any(|op| !op.module.is_empty()) {
        (ops.map(|op| op.module.as_str()).collect(), '.')
    } else {
        (ops.map(exported_path).collect(), '/')
    }
}

fn exported_path(op: &OpSpec) -> &str {
    // An operator that is named after its output, as a copy between pools is, adds no path.
    let output = op.writes.first();
    let own = Some(&op.name).filter(|name| output.is_none_or(|output| !name.ends_with(output)));
    own.into_iter().chain(output).find_map(|name| folder(name)).unwrap_or("")
}

/// `net/conv` for ONNX's `/net/conv/Conv`, and for TFLite's `7:net/conv/Relu;net/conv/BiasAdd`.
fn folder(name: &str) -> Option<&str> {
    let numbered = name.split_once(':').filter(|(index, _)| index.parse::<u64>().is_ok());
    let first = numbered.map_or(name, |(_, rest)| rest).split(';').next()?;
    Some(first.trim_start_matches('/').rsplit_once('/')?.0)
}
