"""`foveal predict`: each answer is written as soon as it is known."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from foveal.data.queries import find_queries
from foveal.errors import InputError
from foveal.recipes.options import PredictOptions
from foveal.recipes.runners import open_runner
from foveal.recipes.runners.base import Prediction
from foveal.reporting.console import say
from foveal.reporting.outputs import write_embeddings, write_pictures
from foveal.reporting.tables import Row, print_rows, write_csv

_FOLDERS = {"mae": "reconstructions", "referring": "masks"}


def predict(
    source: str,
    paths: Sequence[str],
    texts: Sequence[str],
    options: PredictOptions,
    out: Path | None,
    features: bool,
) -> None:
    runner = open_runner(source, options)
    task = runner.opened.task
    queries = find_queries(paths, texts, task == "referring" and not features, options.columns)
    predictions = runner.predictions(queries)
    if features and out is not None:
        write_embeddings(out, runner.embeddings(queries))
    elif task in _FOLDERS:
        out = out or Path(_FOLDERS[task])
        print_rows(_drawn(predictions, out))
    else:
        rows = ((p.path, p.label, p.confidence, p.error) for p in predictions)
        if out is None:
            return print_rows(rows)
        write_csv(out, ["path", "label", "confidence", "error"], rows)
    return say(f"Wrote {out}")


def _drawn(predictions: Iterable[Prediction], folder: Path) -> Iterator[Row]:
    has_drawn = False
    for each in predictions:
        if each.picture is None:
            yield each.path, each.text, each.error
            continue
        stem, pictures = Path(each.path).stem, {"": each.picture}
        if each.mask is not None:
            words = "-".join(re.findall(r"\w+", each.text or ""))
            # File names are limited in bytes.
            stem = f"{stem}-{words}".encode(errors="replace")[:200].decode(errors="ignore")
            pictures = {"": each.mask * np.uint8(255), "-overlay": each.picture}
        has_drawn = True
        yield each.path, each.text, *write_pictures(folder, stem, pictures)
    if not has_drawn:
        raise InputError("No image could be read.")
