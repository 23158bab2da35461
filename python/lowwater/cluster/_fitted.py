"""What a fit leaves behind. All else is made from it when first asked for, and is never pickled."""

from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lowwater import _core
from lowwater.cluster._arguments import Request, Rules
from lowwater.cluster.hierarchy import CondensedTree, SingleLinkageTree

_RECORD = [("parent", np.intp), ("child", np.intp), ("lambda_val", float), ("child_size", np.intp)]


@dataclass(eq=False)
class Fitted:
    request: Request
    rules: Rules
    # There are none where distances were given.
    points: NDArray[np.floating] | None
    # The tree is of the finite rows alone.
    tree: tuple[NDArray[np.int64], NDArray[np.float64]]
    # The label of each row that is not finite, and 0 for the others.
    left_out: NDArray[np.int8]

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @cached_property
    def predictor(self) -> "_core.Predictor":
        if self.points is None:
            raise ValueError("predictions and memberships need points, but metric='precomputed'")
        return self._hierarchy.predictor(self.points, self.request)

    @cached_property
    def exemplars(self) -> list[NDArray[np.floating]]:
        if self.points is None:
            raise AttributeError("exemplars_ needs points, but metric='precomputed'")
        finite = np.flatnonzero(self.left_out == 0)
        rows = (finite[np.frombuffer(own, np.int64)] for own in self._hierarchy.exemplars())
        return [points[np.lexsort(points.T[::-1])] for points in map(self.points.__getitem__, rows)]

    @cached_property
    def condensed_tree(self) -> CondensedTree:
        count, finite = len(self.left_out), np.flatnonzero(self.left_out == 0)
        parents, births, sizes = np.frombuffer(self._hierarchy.clusters()).reshape(-1, 3).T
        homes, exits = self._hierarchy.exits()
        table: NDArray[Any] = np.zeros(count + len(parents), _RECORD)
        table["child"] = np.delete(np.arange(len(table) + 1), count)
        table["child_size"] = np.r_[np.ones(count), sizes]
        # A row that is not finite leaves the root at once.
        inside = np.r_[finite, np.arange(count, len(table))]
        table["parent"][inside] = np.r_[np.frombuffer(homes, np.int64), parents]
        table["parent"] += count
        with np.errstate(divide="ignore", over="ignore"):
            table["lambda_val"][inside] = 1 / np.r_[np.frombuffer(exits), births]
        return CondensedTree(table[np.lexsort([table["lambda_val"], table["parent"]])])

    @cached_property
    def single_linkage_tree(self) -> SingleLinkageTree:
        finite, others = np.flatnonzero(self.left_out == 0), np.flatnonzero(self.left_out)
        # A row that is not finite joins at infinity.
        ends = np.r_[finite[self.tree[0]], np.c_[np.full(len(others), finite[0]), others].ravel()]
        weights = np.r_[self.tree[1], np.full(len(others), np.inf)]
        return SingleLinkageTree(np.frombuffer(_core.linkage((ends, weights))).reshape(-1, 4))

    @cached_property
    def _hierarchy(self) -> _core.Hierarchy:
        return _core.Hierarchy(self.tree, self.request, self.rules)
