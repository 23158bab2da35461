//! Nodes with subgraphs: takes a branch that is decided, and types the bodies of the others.

use super::{Binding, Resolver, Scope, declared, order};
use crate::infer::{Call, Gap, control};
use crate::proto::{GraphProto, Setting};
use crate::{Body, Node, OnnxError, TensorType};

impl<'p> Resolver<'p> {
    /// The branch that an `If` takes, if a runner can tell or it always does.
    pub(super) fn decided_branch(
        &mut self,
        node: &mut Node,
        settings: &[(&'p str, &'p Setting<'p>)],
    ) -> Result<Option<&'p GraphProto<'p>>, OnnxError> {
        let Some(id) = node.input(0).filter(|_| node.standard_type() == "If") else {
            return Ok(None);
        };
        let id = self.compute(id)?;
        node.inputs[0] = Some(id);
        self.decide(id, true);
        let call = Call::new(node, 0, &self.model.values, &self.known);
        let is_lasting = |_: &_| self.staging.is_some() || !call.needed_weight_file();
        let Some(condition) = call.scalar(0).ok().filter(is_lasting) else { return Ok(None) };
        let taken = if condition.int() != 0 { "then_branch" } else { "else_branch" };
        Ok(match settings.iter().find(|(name, _)| *name == taken) {
            Some((_, Setting::Graph(graph, _))) => Some(graph),
            _ => None,
        })
    }

    pub(super) fn add_bodies(
        &mut self,
        node: &mut Node,
        settings: &[(&'p str, &'p Setting<'p>)],
        scope: &Scope<'_, 'p>,
    ) -> Result<(), OnnxError> {
        for &(attribute, setting) in settings {
            let Setting::Graph(graph, _) = setting else { continue };
            for name in order::free_names(graph) {
                if node.captured.iter().all(|(other, _)| other != name) {
                    node.captured.push((name.into(), scope.find(name, &node)?.tensor(&node)?));
                }
            }
            // A runner takes the subgraph as the file has it.
            if self.staging.is_some() {
                continue;
            }
            let mut inner = scope.inner(graph, node);
            let mut inputs = Vec::new();
            for (formal, ty) in graph.inputs.iter().zip(self.formal_types(node, graph)?) {
                inputs.push(self.define(&mut inner, formal.name, ty, None)?);
            }
            if node.reads().any(|id| self.bounded.contains(&id)) {
                self.bounded.extend(&inputs);
            }
            let outer_nodes = std::mem::take(&mut self.model.nodes);
            let results = self.walk(graph, &mut inner)?;
            let nodes = std::mem::replace(&mut self.model.nodes, outer_nodes);
            let outputs = results.iter().map(|result: &Binding| result.tensor(&node));
            let outputs = outputs.collect::<Result<_, _>>()?;
            node.bodies.push(Body { attribute: attribute.into(), inputs, nodes, outputs });
        }
        Ok(())
    }

    fn formal_types(&self, node: &Node, graph: &GraphProto) -> Result<Vec<TensorType>, OnnxError> {
        match control::body_inputs(&Call::new(node, 0, &self.model.values, &self.known)) {
            Ok(types) if types.len() == graph.inputs.len() => Ok(types),
            Ok(types) => {
                let (given, taken) = (types.len(), graph.inputs.len());
                Err(OnnxError::invalid(node, format!("gives {given} inputs to a body of {taken}")))
            }
            Err(Gap::Invalid(cause)) => Err(OnnxError::invalid(node, cause)),
            Err(Gap::Unknown(_)) => {
                let place = |name| format!("{node}: subgraph input {name:?}");
                let inputs = graph.inputs.iter();
                inputs
                    .map(|input| declared::concrete(input, self.dims, place(input.name)))
                    .collect()
            }
        }
    }
}
