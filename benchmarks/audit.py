"""How many planted faults `check --deep` finds: wrong labels, against cleanlab, and copies.

    python benchmarks/audit.py FOLDER...        # class folders, or numbers for the copies alone

cleanlab ranks the out-of-fold probabilities of a logistic regression on the same embeddings.
"""

import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from cleanlab.filter import find_label_issues
from cleanlab.rank import get_label_quality_scores
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold, cross_val_predict
from sklearn.preprocessing import scale

from foveal.audit.findings import audit
from foveal.audit.label_errors import doubt_labels
from foveal.config.task_choice import task_of_data
from foveal.data.config import Decoding
from foveal.data.reader import open_reader
from foveal.data.stores.files import ImageFiles
from foveal.distributed import DistContext
from foveal.registry import get_spec
from foveal.training.deep_check import embed_images

CHANGED, LISTED, SEEDS, COPIES = 0.03, 0.05, 3, 120


def found_labels(embeddings, labels, seed):
    """The share of the changed labels in foveal's list, cleanlab's, and cleanlab's ranking."""
    rng, count, classes = np.random.default_rng(seed), len(labels), labels.max() + 1
    changed, noisy = rng.choice(count, round(CHANGED * count), replace=False), labels.copy()
    noisy[changed] = (labels[changed] + rng.integers(1, classes, len(changed))) % classes
    folds, probe = (
        StratifiedKFold(5, shuffle=True, random_state=0),
        LogisticRegression(C=0.01, max_iter=1000),
    )
    held_out = cross_val_predict(probe, embeddings, noisy, cv=folds, method="predict_proba")
    lists = (
        doubt_labels(embeddings, noisy).rows,
        find_label_issues(noisy, held_out, return_indices_ranked_by="self_confidence", n_jobs=1),
        get_label_quality_scores(noisy, held_out).argsort(),
    )
    return [100 * np.isin(changed, each[: round(LISTED * count)]).mean() for each in lists]


def plant(image, kind, rng, path):
    """Resized, saved at a low quality, cropped by 3 to 15% along each side, or all three."""
    if kind in (0, 3):
        factor = rng.uniform(0.5 if image.width > 64 else 0.8, 1.5)
        image = image.resize([int(factor * side) for side in image.size], Image.Resampling.BILINEAR)
    if kind in (2, 3):
        kept = rng.uniform(0.85, 0.97, 2) * image.size
        corner = rng.uniform(0, image.size - kept)
        image = image.crop(np.r_[corner, corner + kept].round().tolist())
    image.save(path, quality=int(rng.integers(40, 80)) if kind in (1, 3) else 90)
    return path


def found_copies(splits, embeddings):
    """The share of the copies that are listed with their original, and the other sets listed."""
    rng, train = np.random.default_rng(1), splits["train"]
    chosen = train.take(rng.choice(len(train), COPIES, replace=False))
    with tempfile.TemporaryDirectory() as folder:
        copies = [
            plant(chosen.images.open(n), n % 4, rng, f"{folder}/{n}.jpg") for n in range(COPIES)
        ]
        planted = replace(chosen, images=ImageFiles.of(Path(), copies))
        embeddings = np.r_[embeddings, embed_images([planted.images], Decoding(), DistContext())]
        listed = audit(splits | {"planted": planted}, embeddings).near_duplicates
    sets = [{image.path for image in each.images} for each in listed]
    pairs = [{copy, chosen.images.name(n)} for n, copy in enumerate(copies)]
    share = np.mean([any(pair <= own for own in sets) for pair in pairs])
    return 100 * share, sum(len(own - {*copies}) > 1 for own in sets)


if __name__ == "__main__":
    print("foveal, cleanlab's list, its ranking | copies found, other sets")
    for data in sys.argv[1:]:
        splits = open_reader(get_spec(task_of_data(data, {}).name), {}).splits(data)
        embeddings = embed_images(
            [own.images for own in splits.values()], Decoding(), DistContext()
        )
        labels, shares = np.concatenate([own.targets for own in splits.values()]), []
        if labels.ndim == 1:
            scaled = scale(embeddings.astype(float)).astype(np.float32)
            shares = np.mean([found_labels(scaled, labels, seed) for seed in range(SEEDS)], 0)
        copies, others = found_copies(splits, embeddings)
        print(Path(data).name, *(f"{s:.1f}" for s in shares), f"| {copies:.1f}", others, flush=True)
