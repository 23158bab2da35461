//! What names mean in one graph or function body.

use std::collections::HashMap;

use crate::proto::{AttributeProto, Declared, GraphProto, Opsets, Setting};
use crate::{Node, OnnxError, ValueId};

/// What a name stands for.
#[derive(Clone)]
pub(super) enum Binding {
    Tensor(ValueId),
    /// Sequences exist only while loading, as lists of tensors.
    Sequence(Vec<ValueId>),
    /// An optional input that the node or the function's caller left out.
    Omitted,
}

impl Binding {
    pub fn values(&self) -> &[ValueId] {
        match self {
            Self::Tensor(id) => std::slice::from_ref(id),
            Self::Sequence(ids) => ids,
            Self::Omitted => &[],
        }
    }

    pub fn tensor(&self, place: impl ToString) -> Result<ValueId, OnnxError> {
        match self {
            Self::Tensor(id) => Ok(*id),
            Self::Sequence(_) => Err(OnnxError::shapeless(place, "a sequence cannot be used here")),
            Self::Omitted => Err(OnnxError::invalid(place, "a tensor that it needs is omitted")),
        }
    }
}

/// The names of one graph or function body.
pub(super) struct Scope<'s, 'p> {
    outer: Option<&'s Scope<'s, 'p>>,
    bindings: HashMap<&'p str, Binding>,
    declared: HashMap<&'p str, &'p Declared<'p>>,
    pub opsets: &'p Opsets,
    /// The attributes given to the enclosing function.
    arguments: &'s HashMap<&'p str, &'p Setting<'p>>,
    /// Goes before the names of its nodes and values.
    pub prefix: String,
    pub depth: usize,
}

impl<'s, 'p> Scope<'s, 'p> {
    pub fn new(
        graph: &'p GraphProto<'p>,
        outer: Option<&'s Self>,
        opsets: &'p Opsets,
        arguments: &'s HashMap<&'p str, &'p Setting<'p>>,
        prefix: String,
        depth: usize,
    ) -> Self {
        let typed = graph.value_info.iter().chain(&graph.outputs).filter(|d| d.shape.is_some());
        let declared = typed.map(|declared| (declared.name, declared)).collect();
        Self { outer, bindings: HashMap::new(), declared, opsets, arguments, prefix, depth }
    }

    /// The scope of a subgraph of `node`.
    pub fn inner(&'s self, graph: &'p GraphProto<'p>, node: &Node) -> Self {
        let prefix = format!("{}/", node.name);
        Self::new(graph, Some(self), self.opsets, self.arguments, prefix, self.depth + 1)
    }

    /// What `name` stands for, unless only an outer scope binds it.
    pub fn own(&self, name: &str) -> Option<&Binding> {
        self.bindings.get(name)
    }

    pub fn find(&self, name: &str, place: impl ToString) -> Result<Binding, OnnxError> {
        let mut scopes = std::iter::successors(Some(self), |scope| scope.outer);
        match scopes.find_map(|scope| scope.bindings.get(name)) {
            Some(binding) => Ok(binding.clone()),
            None if name.is_empty() => Ok(Binding::Omitted),
            None => Err(OnnxError::invalid(place, format!("needs {name:?}, which nothing makes"))),
        }
    }

    pub fn bind(&mut self, name: &'p str, binding: Binding) -> Result<(), OnnxError> {
        if !name.is_empty() && self.bindings.insert(name, binding).is_some() {
            return Err(OnnxError::invalid(format!("tensor {name:?}"), "is defined twice"));
        }
        Ok(())
    }

    /// The settings of a node's attributes, with references to the function's own followed.
    pub fn settings(
        &self,
        attributes: &'p [AttributeProto<'p>],
    ) -> Vec<(&'p str, &'p Setting<'p>)> {
        let follow = |attribute: &'p AttributeProto<'p>| match &attribute.setting {
            Setting::Reference(outer) => Some((attribute.name, *self.arguments.get(outer)?)),
            setting => Some((attribute.name, setting)),
        };
        attributes.iter().filter_map(follow).collect()
    }
}

/// What the file says of one output of a node.
pub(super) struct Label<'p> {
    /// An omitted output has none.
    pub name: Option<String>,
    pub declared: Option<&'p Declared<'p>>,
}

impl<'p> Label<'p> {
    pub fn new(name: &str, scope: &Scope<'_, 'p>) -> Self {
        let declared = scope.declared.get(name).copied();
        Self { name: (!name.is_empty()).then(|| format!("{}{name}", scope.prefix)), declared }
    }
}
