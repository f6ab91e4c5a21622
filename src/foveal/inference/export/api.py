"""`foveal.export`: writes a draft, checks it, and only then gives it its name."""

import logging
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from foveal.config.fields import flatten, to_settings
from foveal.config.options import ExportOptions
from foveal.data.frames.store import path_to_score
from foveal.data.images.decode import PathLike
from foveal.errors import InputError, as_path, require_type
from foveal.files import rename
from foveal.inference.export import onnx_file, pt2_file
from foveal.inference.export.deployed import Deployed, verify
from foveal.inference.export.quantize import Measures, Quantization
from foveal.inference.export.script import write_script
from foveal.inference.load import load_predictor
from foveal.inference.overwrite import guarding

log = logging.getLogger(__name__)

_FORMATS = {"onnx": onnx_file, "pt2": pt2_file}


@dataclass(frozen=True)
class Exported:
    """What `foveal.export` returns."""

    path: Path
    script: Path | None
    """The script that runs the file, if one was written."""
    difference: float
    """The largest between the fp32 file's outputs and the model's."""
    before: Measures | None = None
    """With `quantize`: the fp32 file's `metrics`, `size` in bytes and `latency` in seconds."""
    after: Measures | None = None
    """The same for the int8 file."""

    def __fspath__(self) -> str:
        return os.fspath(self.path)


def export(
    source: PathLike, /, out: PathLike | None = None, *, overwrite: bool = False, **options: Any
) -> Exported:
    """Write a model as a file that runs without foveal, and beside it a script that runs it.

    Args:
        source: A model folder, a run folder, or a model name with `weights`.
        out: The file, ending in .onnx or .pt2. Default: model.onnx, or model.pt2 by `format`.
        overwrite: Let `out` replace a file that belongs to a data set or to a run.
        **options: The other flags of `foveal export`: `format`, `quantize`, `max_loss`, `data`,
            `weights`, `image_size`, and so on.
    """
    source = as_path("source", source, "a model folder, a run or a model's name")
    require_type("overwrite", overwrite, bool, "True or False")
    data = options.pop("data", None)
    with nullcontext() if data is None else path_to_score(data, options) as stored:
        config = to_settings(ExportOptions, flatten(options | {"data": stored}))
        name = f"model.{config.format or 'onnx'}" if out is None else as_path("out", out)
        return _export(source, Path(name).expanduser(), overwrite, config)


def _export(source: str, path: Path, overwrite: bool, config: ExportOptions) -> Exported:
    kind = _format_of(path, config)
    with guarding(path, overwrite, [source], [config.data] if config.data else []):
        predictor = load_predictor(source, config)
        module = Deployed(predictor)
        # Whatever is wrong with the data shows before the minutes of tracing.
        quantization = config.quantize and Quantization(source, config, predictor, module)
        with _drafting(path) as draft:
            log.info("Tracing the model. A deep one takes a few minutes.")
            _FORMATS[kind].write(module, draft)
            difference = verify(module, _FORMATS[kind].load(draft))
            measures = quantization.replace(draft) if quantization else ()
    return Exported(path, write_script(module, path, kind), difference, *measures)


def _format_of(path: Path, config: ExportOptions) -> str:
    kind, allowed = path.suffix.lower()[1:], [config.format] if config.format else [*_FORMATS]
    if kind not in allowed:
        raise InputError(f"{path} should end in .{' or .'.join(allowed)}.")
    if os.path.exists(path) and not os.path.isfile(path):  # noqa: PTH110, PTH113
        raise InputError(f"{path} is not a regular file. Choose another --out.")
    if kind == "onnx":
        onnx_file.require_libraries()
    elif config.quantize:
        raise InputError("Only ONNX files are quantised. Give an --out that ends in .onnx.")
    return kind


@contextmanager
def _drafting(path: Path) -> Iterator[Path]:
    """Yields a path in a scratch folder, whose files then move to where `path` leads."""
    target = Path(os.path.realpath(path))
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".export-", dir=target.parent) as scratch:
            yield Path(scratch, target.name)
            # ONNX weights above 2 GB lie in a second file.
            for file in sorted(Path(scratch).iterdir(), reverse=True):
                rename(file, target.with_name(file.name))
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}.") from error
