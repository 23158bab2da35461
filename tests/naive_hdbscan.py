"""HDBSCAN from its definition: the whole mutual-reachability graph, cut at each of its weights."""

import math
from dataclasses import dataclass, field
from fractions import Fraction

import numpy as np
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import cdist


class TooClose(Exception):
    """Two stabilities differ by less than floating point can tell."""


@dataclass
class Cluster:
    rows: np.ndarray
    birth: float
    death: float = math.inf
    last_rows: np.ndarray = None
    stability: Fraction | float = 0
    children: list = field(default_factory=list)

    def family(self):
        return [self, *(each for child in self.children for each in child.family())]


def reachability(points, k):
    distances = cdist(points, points)
    core = np.sort(distances, axis=1)[:, k - 1]
    return np.maximum(distances, np.maximum.outer(core, core))


def parts(graph, rows, distance):
    count, labels = connected_components(graph[np.ix_(rows, rows)] < distance, directed=False)
    return [rows[labels == label] for label in range(count)]


def density(distance):
    return math.inf if distance == 0 else 0 if distance == math.inf else 1 / Fraction(distance)


def ratio(distance, least):
    return 1.0 if distance <= least else least / distance


class Reference:
    def __init__(self, points, k, size):
        self.graph, self.size = reachability(points, k), size
        self.exits, self.homes = np.zeros(len(points)), [None] * len(points)
        self.root = self.grow(np.arange(len(points)), math.inf)
        least = [min(each.death for each in home.family()) for home in self.homes]
        self.outlier_scores = 1 - np.array(list(map(ratio, self.exits, least)))

    def grow(self, rows, birth):
        cluster = Cluster(rows, birth)
        weights = np.unique(self.graph[np.ix_(rows, rows)])
        for distance in weights[weights < birth][::-1]:
            large = [part for part in parts(self.graph, rows, distance) if len(part) >= self.size]
            staying = large[0] if len(large) == 1 else []
            if len(staying) == len(rows):
                continue
            cluster.stability += (len(rows) - len(staying)) * (density(distance) - density(birth))
            for row in rows:
                self.exits[row], self.homes[row] = distance, cluster
            if len(large) != 1:
                cluster.death, cluster.last_rows = distance, rows
                cluster.children = [self.grow(part, distance) for part in large]
                return cluster
            rows = staying
        raise AssertionError("the lightest weight dissolves every cluster")

    def most_stable(self, cluster, single, most):
        best = [
            each for child in cluster.children for each in self.most_stable(child, single, most)
        ]
        is_root = cluster is self.root
        if len(cluster.last_rows if is_root else cluster.rows) > most or (is_root and not single):
            return best
        beneath = sum(each.stability for each in best)
        if math.isclose(beneath, cluster.stability, rel_tol=1e-12):
            raise TooClose
        return best if beneath > cluster.stability else [cluster]

    def widen(self, cluster, chosen, epsilon, single):
        """The clusters that remain when every split below `epsilon` is undone."""
        if not any(each is one for each in cluster.family() for one in chosen):
            return []
        may_absorb = cluster.death < epsilon and (single or cluster is not self.root)
        if may_absorb or any(cluster is one for one in chosen):
            return [cluster]
        return [
            each for sub in cluster.children for each in self.widen(sub, chosen, epsilon, single)
        ]

    def flat(self, method, single, epsilon, most):
        """Labels and probabilities."""
        chosen = [each for each in self.root.family()[1:] if not each.children]
        if method == "eom":
            chosen = self.most_stable(self.root, single, most or math.inf)
        labels, probabilities = np.full(len(self.exits), -1), np.zeros(len(self.exits))
        for label, cluster in enumerate(self.widen(self.root, chosen, epsilon, single)):
            rows = cluster.rows
            if cluster is self.root:
                rows = rows[self.exits <= (epsilon or cluster.death)]
            labels[rows] = label
            probabilities[rows] = [ratio(self.exits[row], cluster.death) for row in rows]
        return labels, probabilities
