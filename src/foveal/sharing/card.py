"""The model card: a README.md with the hub's metadata. Users' names stay text in it."""

import re
from contextlib import suppress
from pathlib import Path

import yaml
from pydantic import ValidationError

from foveal.config.run_folder import SUMMARY
from foveal.errors import InputError
from foveal.files import read_json, write_text
from foveal.models.config import ModelConfig
from foveal.registry import builtin_specs
from foveal.reporting.record import Summary
from foveal.reporting.text import number, one_line
from foveal.sharing.origin import Origin, Source
from foveal.version import __version__

CARD = "README.md"
LIBRARY = "foveal"
OWN_MODEL = "package.module:factory"
"""Stands for the name of the user's own architecture."""

_MOST_CLASSES = 1000


def write_card(
    path: Path,
    repository: str,
    config: ModelConfig,
    folder: Path,
    origin: Origin,
    licence: str | None,
) -> None:
    """`folder` is the model's own, beside which its run's scores may lie."""
    spec = builtin_specs().get(config.task)
    metadata = {
        "library_name": LIBRARY,
        "pipeline_tag": spec and spec.hub_tag,
        "license": licence,
        "base_model": [source.repository for source in origin.sources],
        "tags": [LIBRARY, config.task],
    }
    task = spec.title if spec else f"the task {_code(config.task)}"
    height, width = config.preprocessing.shape
    parts = [
        f"---\n{yaml.safe_dump({k: v for k, v in metadata.items() if v}, sort_keys=False)}---",
        f"# {_code(repository.partition('/')[2])}",
        f"A model for {task}, trained with foveal. Its architecture is "
        f"{_code(config.architecture)}, and its input is {height} x {width} pixels.",
        *_usage(repository, config),
        *_scores(folder),
        *_classes(config),
        *_licences(origin),
    ]
    write_text(path, "\n\n".join(parts) + "\n")


def _usage(repository: str, config: ModelConfig) -> list[str]:
    own = {"model": OWN_MODEL} if config.architecture == OWN_MODEL else {}
    own |= {} if config.task in builtin_specs() else {"task": "package.module:SPEC"}
    text = {"text": "the thing to find"} if "text_encoder" in config.model_args else {}
    load, predict = ("".join(f', {k}="{v}"' for k, v in each.items()) for each in (own, text))
    flags = "".join(f' --{name} "{value}"' for name, value in (own | text).items())
    needs = f", and the author's code for its {' and '.join(own)}" if own else ""
    return [
        "## Use",
        f"It needs foveal {__version__} or later{needs}.",
        f'```python\nimport foveal\n\nmodel = foveal.load("hf:{repository}"{load})\n'
        f'predictions = model.predict(["image.png"]{predict})\n```',
        f"```sh\nfoveal predict hf:{repository} image.png{flags}\n```",
    ]


def _scores(folder: Path) -> list[str]:
    """A run's summary tells of its best weights only, and may lag behind them until it ends."""
    metrics = {}
    if (folder := folder.resolve()).name == "best":
        with suppress(InputError, ValidationError):
            summary = Summary.model_validate(read_json(folder.with_name(SUMMARY)))
            metrics = summary.metrics if summary.status == "finished" else {}
    count = metrics.get("count")
    rows = [
        f"| {_code(name)} | {number(value)} |"
        for name, value in metrics.items()
        if name not in ("count", "skipped")
    ]
    if not (rows and count):
        return ["## Scores", "None were recorded with these weights."]
    return [
        "## Scores",
        f"On {count:,} validation samples. These also chose the weights, so new data may score "
        "worse.",
        "\n".join(["| Metric | Value |", "|---|---|", *rows]),
    ]


def _classes(config: ModelConfig) -> list[str]:
    if not (names := config.classes):
        return []
    text = "\n".join(map(one_line, names[:_MOST_CLASSES]))
    fence = _backticks(text, 3)
    more = [f"config.json lists all {len(names):,}."] * (len(names) > _MOST_CLASSES)
    return [
        "## Outputs",
        "The classes or targets, in order:",
        f"{fence}text\n{text}\n{fence}",
        *more,
    ]


def _licences(origin: Origin) -> list[str]:
    parts = ["## Starting weights"]
    if origin.sources:
        rows = [f"| {_code(each.repository)} | {_licence(each)} |" for each in origin.sources]
        parts.append("\n".join(["| Source | Licence |", "|---|---|", *rows]))
    if not origin.is_complete:
        other = "any other" if origin.sources else "its"
        parts.append(f"The source and the licence of {other} starting weights are not recorded.")
    elif not origin.sources:
        parts.append("None: it was trained from scratch.")
    return parts


def _licence(source: Source) -> str:
    if source.licence:
        return f"{_code(source.licence)}, according to {source.says}"
    return f"not stated in {source.says}" if source.says else "not known: see the source's page"


def _code(text: str) -> str:
    """A code span, in which nothing is markup. A bar would end a table's cell all the same."""
    text = one_line(text).replace("|", "\N{BROKEN BAR}")
    ticks, space = _backticks(text, 1), " " * ("`" in text)
    return f"{ticks}{space}{text}{space}{ticks}"


def _backticks(text: str, least: int) -> str:
    """More than the text has in a row, so that it cannot close them."""
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])
