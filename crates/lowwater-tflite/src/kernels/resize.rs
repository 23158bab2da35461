//! The kernels that set their output's shape themselves, whatever the file says.

use super::{Call, product};

impl Call<'_> {
    /// Whether the kernel will give its output another size than the file does.
    pub fn resizes_output(self) -> bool {
        let sizes = self.prepared_elements().zip(self.output());
        sizes.is_some_and(|(elements, output)| elements != output.elements())
    }

    fn prepared_elements(self) -> Option<u64> {
        let shape = |position| Some(self.input(position)?.shape.as_slice());
        let sizes = match self.operator.builtin() {
            "DEPTH_TO_SPACE" | "SPACE_TO_DEPTH" => shape(0)?.to_vec(),
            "EMBEDDING_LOOKUP" => [shape(0)?, shape(1)?.get(1..)?].concat(),
            "GATHER" => {
                let (data, indices) = (shape(0)?, shape(1)?);
                let option = |slot, rank: usize| {
                    let axis = self.operator.option(slot, 0)?;
                    usize::try_from(if axis < 0 { axis + rank as i32 } else { axis }).ok()
                };
                let (axis, batch_axes) = (option(0, data.len())?, option(1, indices.len())?);
                [data.get(..axis)?, indices.get(batch_axes..)?, data.get(axis + 1..)?].concat()
            }
            "GATHER_ND" => {
                let (&depth, outer) = shape(1)?.split_last()?;
                [outer, shape(0)?.get(depth as usize..)?].concat()
            }
            "BATCH_MATMUL" => {
                let (left_batch, left) = shape(0)?.split_last_chunk::<2>()?;
                let (right_batch, right) = shape(1)?.split_last_chunk::<2>()?;
                let is_transposed = |slot| Some(self.operator.options?.byte(slot).ok()? != 0);
                let outer =
                    |batch: &[u64], back| batch.iter().rev().nth(back).copied().unwrap_or(1);
                let rank = left_batch.len().max(right_batch.len());
                let batch =
                    (0..rank).map(|back| outer(left_batch, back).max(outer(right_batch, back)));
                let (rows, columns) = (is_transposed(0)?, !is_transposed(1)?);
                batch.chain([left[usize::from(rows)], right[usize::from(columns)]]).collect()
            }
            "L2_POOL_2D" => {
                let [rows, columns] = self.windows()?.map(|window| window.count());
                vec![self.size(0, 0)?, rows, columns, self.size(0, 3)?]
            }
            _ => return None,
        };
        Some(product(&sizes))
    }
}
