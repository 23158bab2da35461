//! Takes apart `Mish`, and the operators that ONNX Runtime's optimiser has fused. Later passes fuse them again
//! in their own way.

use lowwater_onnx::{AttributeValue, CONTRIB, Node, ValueId};

use crate::editor::{Editor, set};
use crate::native::call::{Call, require};

pub(super) fn covers(node: &Node) -> bool {
    let name = &node.op_type;
    let is_fused = name.ends_with("Gelu") || name.starts_with("Fused") || name.starts_with("Skip");
    node.domain == CONTRIB && is_fused || node.standard_type() == "Mish"
}

/// Standard operators, each of which works on the result of the one before.
struct Chain<'a> {
    editor: &'a mut Editor,
    result: ValueId,
    last: ValueId,
    nodes: Vec<Node>,
}

impl Chain<'_> {
    fn then(&mut self, op_type: &str, others: &[ValueId]) -> &mut Node {
        let output = self.editor.alike(self.result, "partial");
        let inputs = [&[std::mem::replace(&mut self.last, output)], others].concat();
        self.nodes.push_mut(self.editor.node(op_type, &inputs, output))
    }

    fn add(&mut self, term: Option<ValueId>) {
        if let Some(term) = term {
            self.then("Add", &[term]);
        }
    }

    fn scale(&mut self, factor: f32) {
        if factor != 1.0 {
            let factor = self.editor.floats(self.result, Vec::new(), &[factor]);
            self.then("Mul", &[factor]);
        }
    }

    fn activate(&mut self, node: &Node, values: &[f32]) -> Result<(), String> {
        let Some(name) = node.text("activation")? else { return Ok(()) };
        let keys: &[_] = match name {
            "Relu" | "Sigmoid" | "Tanh" | "Softplus" => &[],
            "Elu" | "LeakyRelu" => &["alpha"],
            "HardSigmoid" => &["alpha", "beta"],
            "Clip" => &["min", "max"],
            other => return Err(format!("the activation {other:?} is not supported")),
        };
        require(values.len() >= keys.len(), "its activation lacks a parameter")?;
        let activation = self.then(name, &[]);
        keys.iter()
            .zip(values)
            .for_each(|(key, &it)| set(activation, key, AttributeValue::Float(it)));
        Ok(())
    }

    /// Has the last node write `output`.
    fn give(&mut self, output: ValueId) {
        self.nodes.last_mut().expect("it has a node").outputs = vec![Some(output)];
        self.last = output;
    }
}

pub(super) fn take_apart(editor: &mut Editor, node: &Node) -> Result<Vec<Node>, String> {
    let call = Call { model: &editor.model, node };
    let (input, result, second) = (call.id(0)?, call.output_id(), call.id(1));
    let mut chain = Chain { editor, result, last: input, nodes: Vec::new() };
    match node.op_type.as_str() {
        "Mish" => {
            chain.then("Softplus", &[]);
            chain.then("Tanh", &[]);
            chain.then("Mul", &[input]);
        }
        "QuickGelu" => {
            chain.scale(node.float("alpha")?.unwrap_or(1.702));
            chain.then("Sigmoid", &[]);
            chain.then("Mul", &[input]);
        }
        name @ ("Gelu" | "BiasGelu" | "FastGelu") => {
            chain.add(node.input(1));
            let way = if name == "FastGelu" { "tanh" } else { "none" };
            set(chain.then("Gelu", &[]), "approximate", AttributeValue::Text(way.into()));
        }
        "FusedMatMul" => {
            let is_plain = |name| node.int(name).is_ok_and(|flag| flag.unwrap_or(0) == 0);
            require(
                is_plain("transBatchA") && is_plain("transBatchB"),
                "its batch must come first",
            )?;
            let mut operands = [input, second?];
            for (id, flag) in operands.iter_mut().zip(["transA", "transB"]) {
                if let Some(rows) =
                    chain.editor.shape(*id).len().checked_sub(2).filter(|_| !is_plain(flag))
                {
                    let order = Vec::from_iter((0..rows).chain([rows + 1, rows]));
                    *id = chain.editor.transpose(&mut chain.nodes, *id, &order);
                }
            }
            chain.last = operands[0];
            chain.then("MatMul", &operands[1..]);
            chain.scale(node.float("alpha")?.unwrap_or(1.0));
        }
        name @ ("FusedConv" | "FusedGemm") => {
            let others = Vec::from_iter([second?].into_iter().chain(node.input(2)));
            let own = node.attributes.iter().filter(|it| !it.name.starts_with("activation"));
            chain.then(&name["Fused".len()..], &others).attributes.extend(own.cloned());
            chain.add(node.input(3));
            let singles = [node.float("activation_alpha")?, node.float("activation_beta")?];
            let singles = Vec::from_iter(singles.into_iter().map_while(|value| value));
            chain.activate(node, node.floats("activation_params")?.unwrap_or(&singles))?;
        }
        name => {
            let skip = second?;
            require(
                node.output(1).or(node.output(2)).is_none(),
                "its statistics are not supported",
            )?;
            let (shape, own) = (chain.editor.shape(input), chain.editor.shape(skip));
            require(own.len() <= shape.len(), "its skip has too many axes")?;
            let is_centred = name == "SkipLayerNormalization";
            // The bias comes first, so that the product before it can take both.
            chain.add(node.input(if is_centred { 4 } else { 3 }));
            chain.add(Some(skip));
            node.output(3).into_iter().for_each(|sum| chain.give(sum));
            let scale = node.input(2).ok_or("input 2 is missing")?;
            let others =
                Vec::from_iter([scale].into_iter().chain(node.input(3).filter(|_| is_centred)));
            let op_type = if is_centred { "LayerNormalization" } else { "RMSNormalization" };
            let epsilon = AttributeValue::Float(node.float("epsilon")?.unwrap_or(1e-12));
            set(chain.then(op_type, &others), "epsilon", epsilon);
        }
    }
    chain.give(result);
    chain.nodes.last_mut().expect("it has a node").name.clone_from(&node.name);
    Ok(chain.nodes)
}
