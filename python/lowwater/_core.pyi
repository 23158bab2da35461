from collections.abc import Callable
from os import PathLike
from typing import Any, Literal, TypeAlias, TypedDict, type_check_only

import numpy as np
from numpy.typing import NDArray

from lowwater.cluster._arguments import Request, Rules, Sparse
from lowwater.plan import Plan

@type_check_only
class Planned(TypedDict):
    fits: bool
    proved: bool
    schedule: list[int]
    peak_bytes: int
    plain_peak_bytes: int
    floor_bytes: int
    added_cost: float
    added_flops: float
    added_cost_bound: float
    stop: Literal["optimal", "near_bound", "work_limit", "time_limit", "reused", "solved"]
    peak_op: int | None
    checkpoints: list[int] | None
    plan_json: str

@type_check_only
class Segmented(TypedDict):
    segments: list[list[int]]
    cut_bytes: int
    left_out: list[tuple[int, str]]
    unsupported: list[tuple[str, int, int, int]]

def segment(
    graph_json: str,
    support: list[tuple[bool, bool, bool]],
    min_size: int,
    max_segments: int | None,
) -> Segmented: ...

@type_check_only
class Clustered(TypedDict):
    labels: bytearray
    probabilities: bytearray
    outlier_scores: bytearray
    persistence: bytearray
    tree: tuple[bytearray, bytearray]
    centroids: bytearray | None
    medoids: bytearray | None

_Points: TypeAlias = NDArray[np.floating]
_Tree: TypeAlias = tuple[NDArray[np.int64], NDArray[np.float64]]

def spanning_tree(input: _Points | Sparse, request: Request) -> tuple[bytearray, bytearray]: ...
def linkage(tree: _Tree) -> bytearray: ...
def dendrogram(tree: _Tree) -> tuple[bytearray, bytearray]: ...
def cut(tree: _Tree, distance: float, min_size: int) -> bytearray: ...
def hdbscan(
    input: _Points | Sparse, request: Request, rules: Rules, *, centroids: bool, medoids: bool
) -> Clustered: ...

class Hierarchy:
    def __init__(self, tree: _Tree, request: Request, rules: Rules) -> None: ...
    def clusters(self) -> bytearray: ...
    def exits(self) -> tuple[bytearray, bytearray]: ...
    def exemplars(self) -> list[bytearray]: ...
    def predictor(self, points: _Points, request: Request) -> Predictor: ...

@type_check_only
class Predictor:
    def predict(self, points: _Points, request: Request) -> tuple[bytearray, bytearray]: ...
    def memberships(self, points: _Points | None, request: Request) -> bytearray: ...

_Declared: TypeAlias = tuple[str, str | None, list[int | str] | None]

class Runtime:
    def __init__(
        self,
        model: str | PathLike[str] | bytes,
        *,
        dims: dict[str, int],
        executor: str,
        threads: int | None,
        onnxruntime: str | None,
        budget: str | None,
    ) -> None: ...
    def signature(self) -> list[list[_Declared]]: ...
    def metadata(self) -> dict[str, Any]: ...
    def run(
        self, inputs: list[tuple[str, str, tuple[int, ...], bytes]], wanted: list[int]
    ) -> list[tuple[str, list[int], bytearray]]: ...
    def footprint(self) -> tuple[int, int, int | None] | None: ...
    def profile(self) -> list[tuple[str, str, str, float]]: ...

def plan(
    graph_json: str,
    *,
    budget: int | None = None,
    percent: float | None = None,
    least: bool = False,
    strategy: str = "search",
    known: list[int] | None = None,
    reuse: bool = False,
    effort: float = 1.0,
    progress: Callable[[float], None] | None = None,
) -> Planned: ...
def check(graph_json: str, schedule: list[int]) -> int: ...

_Point: TypeAlias = tuple[int, int, float, float]

def sweep(
    graph_json: str,
    *,
    least: int = 0,
    most: int | None = None,
    progress: Callable[[float], None] | None = None,
) -> list[_Point]: ...
def report(step: Plan, curve: list[_Point], notes: list[str]) -> str: ...
def parse_size(text: str) -> int: ...
def write_file(path: str | PathLike[str], text: str) -> None: ...
def main(argv: list[str]) -> int: ...
