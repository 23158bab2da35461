//! The back end of our own kernels.

mod call;
mod claims;
mod kernels;
mod lower;
pub(crate) mod nonzero;
pub(crate) mod tiling;

use lowwater_onnx::{Model, Node, ValueId};

use crate::backend::{Backend, Kernel, Orders};
use crate::editor::Editor;
use call::Call;

pub(crate) struct Native;

impl Backend for Native {
    fn name(&self) -> &'static str {
        "native"
    }

    /// Lowers the node alone and makes its kernels, so that no second list of rules can drift.
    fn accepts(&self, model: &Model, node: &Node) -> Result<(), String> {
        claims::check(node)?;
        let (mut editor, node, results) = lower::isolate(model, node);
        let lowered = self.lower(&mut editor, vec![node], &results)?;
        lowered
            .iter()
            .try_for_each(|node| self.kernel(&editor.model, node, &Orders::new()).map(drop))
    }

    fn has_sub_tensors(&self) -> bool {
        true
    }

    fn lower(
        &self,
        editor: &mut Editor,
        segment: Vec<Node>,
        results: &[ValueId],
    ) -> Result<Vec<Node>, String> {
        lower::lower(editor, segment, results)
    }

    fn kernel(&self, model: &Model, node: &Node, shared: &Orders) -> Result<Kernel, String> {
        kernels::build(Call { model, node }, shared)
    }
}
