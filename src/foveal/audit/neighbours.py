"""Each embedding's nearest neighbours among the others."""

import numpy as np
from numpy.typing import NDArray
from sklearn.decomposition import PCA
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import normalize

from foveal.data.stores.base import Indices

_WIDTH, _ROWS_FITTED, _ROWS_AT_ONCE = 128, 4000, 4096


def nearest_neighbours(embeddings: NDArray[np.floating], count: int) -> Indices:
    """Up to `count` for each of two rows or more, by cosine similarity, the nearest first.

    The search takes quadratic time, so many rows are cut to their first principal components.
    """
    if len(embeddings) > _ROWS_FITTED and embeddings.shape[1] > _WIDTH:
        few = embeddings[:: len(embeddings) // _ROWS_FITTED].astype(np.float32)
        pca = PCA(_WIDTH, svd_solver="randomized", random_state=0).fit(few)
        parts = np.array_split(embeddings, 1 + len(embeddings) // _ROWS_AT_ONCE)
        rows = np.concatenate([pca.transform(part.astype(np.float32)) for part in parts])
    else:
        rows = embeddings - embeddings.mean(0, dtype=np.float32)
    search = NearestNeighbors(n_neighbors=min(count, len(rows) - 1), algorithm="brute")
    neighbours: Indices = search.fit(normalize(rows)).kneighbors(return_distance=False)
    return neighbours
