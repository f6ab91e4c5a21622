"""`foveal predict`: each answer is written as soon as it is known."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from foveal.config.options import AnswerConfig, PredictOptions
from foveal.errors import InputError
from foveal.inference.inputs import Paths, PredictInputs, find_inputs
from foveal.inference.predictor import Prediction, Predictor
from foveal.inference.runners import open_runner
from foveal.inference.writers import write_embeddings, write_pictures
from foveal.reporting.console import say
from foveal.reporting.tables import Row, print_rows, write_csv, write_json_lines

_COLUMNS = ("path", "label", "confidence", "error")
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
    if features and out is not None:
        if texts or options.top_k > 1:
            raise InputError("text and top_k have no effect on features.")
        write_embeddings(out, runner.embeddings(find_inputs(paths, (), False, options.columns)))
        return say(f"Wrote {out}")
    predictions = runner.predictions(ask(runner, paths, texts, options))
    ranks = range(2, min(options.top_k, len(runner.opened.classes)) + 1)
    if runner.opened.is_multi_label and options.top_k > 1:
        ranks = range(1, ranks.stop)  # Its label is not its likeliest one.
    rows = (_row(prediction, ranks) for prediction in predictions)
    if runner.opened.task in _FOLDERS:
        out = out or Path(_FOLDERS[runner.opened.task])
        print_rows(_drawn(predictions, out))
    elif out is None:
        return print_rows(rows)
    elif out.suffix.lower() in (".jsonl", ".ndjson"):
        write_json_lines(out, (_record(each, options.top_k > 1) for each in predictions))
    else:
        further = [f"{name}_{rank}" for rank in ranks for name in ("label", "confidence")]
        write_csv(out, [*_COLUMNS, *further], rows)
    return say(f"Wrote {out}")


def ask(
    runner: Predictor, paths: Paths, texts: Sequence[str], config: AnswerConfig
) -> PredictInputs:
    if config.top_k > 1 and not runner.opened.classes:
        raise InputError("top_k has no effect, because this model gives no labels.")
    queries = find_inputs(paths, texts, runner.opened.task == "referring", config.columns)
    return queries._replace(top_k=config.top_k)


def _row(each: Prediction, ranks: range) -> Row:
    further = (each.top[rank - 1] if each.top else (None, None) for rank in ranks)
    return [*_record(each, False).values(), *(cell for pair in further for cell in pair)]


def _record(each: Prediction, with_top: bool) -> dict[str, Any]:
    record = {name: getattr(each, name) for name in _COLUMNS}
    top = [{"label": label, "confidence": confidence} for label, confidence in each.top]
    return record | {"top": top} if with_top else record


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
