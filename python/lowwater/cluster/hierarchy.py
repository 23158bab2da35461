"""The trees of a fitted `HDBSCAN`, in the formats of the `hdbscan` package."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray


@dataclass(frozen=True, eq=False)
class _Table:
    _rows: NDArray[Any]

    def to_numpy(self) -> NDArray[Any]:
        """A copy of the table."""
        return self._rows.copy()

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self.to_numpy(), dtype)


class CondensedTree(_Table):
    """A record for each point and each cluster but the root: `parent`, `child`, the inverse
    distance `lambda_val` at which the child leaves its parent, and `child_size`.

    Of n points, the root is n, and every cluster has a higher number than its parent.
    """

    def to_pandas(self) -> Any:
        """The table as a data frame."""
        import pandas as pd

        return pd.DataFrame(self.to_numpy())


class SingleLinkageTree(_Table):
    """SciPy's linkage matrix, under mutual reachability."""

    def to_pandas(self) -> Any:
        """A data frame of `parent`, `left_child`, `right_child`, `distance` and `size`."""
        import pandas as pd

        names = ["left_child", "right_child", "distance", "size"]
        frame = pd.DataFrame(self.to_numpy(), columns=names)
        frame.insert(0, "parent", np.arange(len(frame)) + len(frame) + 1)
        return frame.astype(dict.fromkeys(["left_child", "right_child", "size"], np.int64))
