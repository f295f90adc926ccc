"""PATE's student data: the public inputs to ask the teachers about, and their answers spread.

It reads only public inputs and released labels, so it costs no privacy.
"""

import math
import warnings

import numpy as np
from scipy import sparse
from sklearn import cluster, decomposition, metrics, neighbors, semi_supervised

from tfdpsc.training.clipping.chunks import RowSource

_DIMENSIONS = 100
_FITTED_ROWS = 10_000
_NEIGHBOURS = 10
_REACH = 0.95
_MOST_ROUNDS = 1000


def embedding(features: RowSource) -> np.ndarray:
    """Returns each row's direction among the main components, which are half whitened."""

    def flat(rows: np.ndarray) -> np.ndarray:
        return np.nan_to_num(features[rows].reshape(len(rows), -1), copy=False)

    everyone = np.arange(features.shape[0])
    sample = flat(everyone[:: math.ceil(len(everyone) / _FITTED_ROWS)])
    with np.errstate(invalid="ignore"):
        components = decomposition.PCA(
            min(_DIMENSIONS, *sample.shape), svd_solver="randomized", random_state=0
        ).fit(sample)
    spread = components.explained_variance_
    blocks = np.array_split(everyone, math.ceil(len(everyone) / 1000))
    points = np.concatenate([components.transform(flat(rows)) for rows in blocks])
    points /= (spread + 1e-3 * spread[0] + 1e-30) ** 0.25
    return points / np.maximum(np.linalg.norm(points, axis=1, keepdims=True), 1e-30)


def query_order(points: np.ndarray, count: int) -> np.ndarray:
    """Picks typical rows from all over the data. Teachers agree on them, and their labels carry."""
    generator = np.random.default_rng(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # About repeated rows.
        clusters = cluster.KMeans(count, init="random", n_init=1, max_iter=10, random_state=0)
        centres = clusters.fit(points).cluster_centers_
    typical = generator.permutation(np.unique(metrics.pairwise_distances_argmin(centres, points)))
    others = generator.permutation(np.setdiff1d(np.arange(len(points)), typical))
    return np.concatenate([typical, others])[:count]


def spread_labels(points: np.ndarray, rows: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Spreads labels along the nearest-neighbour graph (Zhou et al., 2003).

    A wrong label can be outvoted by its surroundings. A row that none reaches gets −1.
    """
    answers = np.full(len(points), -1)
    answers[rows] = labels
    spreading = semi_supervised.LabelSpreading(_affinities, alpha=_REACH, max_iter=_MOST_ROUNDS)
    spreading.fit(points, answers)
    return np.where(spreading.label_distributions_.any(axis=1), spreading.transduction_, -1)


def _affinities(points: np.ndarray, _same_points: np.ndarray) -> sparse.csr_matrix:
    """Links each row to its nearest, by a Gaussian as wide as its own neighbourhood.

    scikit-learn's `knn` kernel is unweighted and one-way, which doubles the wrong labels on MNIST.
    """
    count = min(_NEIGHBOURS, len(points) - 1)
    graph = neighbors.kneighbors_graph(points, count, mode="distance")
    distances = graph.data.reshape(-1, count)
    graph.data = np.exp(-4 * (distances / (distances.max(1, keepdims=True) + 1e-30)) ** 2).ravel()
    return graph + graph.T
