"""`foveal export`: a model as ONNX, written only once it has answered as the model does."""

import json
import logging
import os
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from foveal.data.config import Preprocessing
from foveal.data.referring_source import tokenize
from foveal.errors import InputError, RunError, first_line
from foveal.files import rename
from foveal.models.features import embed
from foveal.recipes.opening import Opened, open_model
from foveal.recipes.options import ModelOptions
from foveal.version import __version__

log = logging.getLogger(__name__)

_OPSET = 18
_TOLERANCE = 1e-4
_SENTENCES = ("the man in red", "a small dog on the left of the table", "cup")


class _Deployed(nn.Module):
    """Takes RGB from 0 to 1, with channels first."""

    # Not "mean", which torch 2.9 also takes as the name of an operator's result.
    pixel_mean: Tensor
    pixel_std: Tensor

    def __init__(self, opened: Opened) -> None:
        super().__init__()
        self.model, self.task = opened.module, opened.task
        self.register_buffer("pixel_mean", torch.tensor(opened.preprocessing.mean)[:, None, None])
        self.register_buffer("pixel_std", torch.tensor(opened.preprocessing.std)[:, None, None])

    def forward(
        self, image: Tensor, token_ids: Tensor | None = None, attention_mask: Tensor | None = None
    ) -> Any:
        image = (image - self.pixel_mean) / self.pixel_std
        if self.task == "referring":
            return self.model(image, token_ids, attention_mask).logits
        return embed(self.model, image) if self.task == "mae" else self.model(image)


def export_onnx(source: str, options: ModelOptions, out: Path) -> float:
    """Returns the largest difference from the model's own outputs."""
    if missing := [name for name in ("onnx", "onnxscript", "onnxruntime") if not find_spec(name)]:
        raise InputError(f"Exporting needs more libraries: pip install {' '.join(missing)}")
    if out.suffix.lower() != ".onnx":
        raise InputError(f"{out} should end in .onnx.")
    opened = open_model(source, options)
    if getattr(opened.module, "eval_noise", False):
        raise InputError("Random answers cannot be checked. Give --model-args eval_noise=false.")
    module = _Deployed(opened).eval()
    log.info("Tracing the model. A deep one takes a few minutes.")
    target = Path(os.path.realpath(out))
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".export-", dir=target.parent) as scratch:
            draft = Path(scratch, target.name)
            _write(module, opened, draft)
            difference = _compare(module, opened, draft)
            # Weights above 2 GB lie in a second file.
            for file in sorted(Path(scratch).iterdir(), reverse=True):
                rename(file, target.with_name(file.name))
    except OSError as error:
        raise InputError(f"{out} cannot be written: {error.strerror}.") from error
    return difference


def _write(module: _Deployed, opened: Opened, path: Path) -> None:
    from onnxscript import optimizer

    inputs, batch = _examples(opened, 2), torch.export.Dim.DYNAMIC
    try:
        with _quietly(), torch.no_grad():
            program: Any = torch.onnx.export(
                module,
                tuple(inputs.values()),
                input_names=list(inputs),
                output_names=["features" if opened.task == "mae" else "logits"],
                dynamic_shapes=[{0: batch}] * len(inputs),
                opset_version=_OPSET,
                dynamo=True,
                # Its search for patterns takes quadratic time, and runtimes fuse for themselves.
                optimize=False,
                verbose=False,
            )
            optimizer.fold_constants(program.model, onnx_shape_inference=True)
            optimizer.remove_unused_nodes(program.model)
    except torch.onnx.OnnxExporterError as error:
        cause = first_line(error.__cause__ or error)
        raise RunError(f"torch cannot write this model as ONNX: {cause}") from error
    graph = program.model.graph
    if foreign := {node.domain for node in graph.all_nodes()} - {"", "ai.onnx"}:
        raise RunError(f"This model needs operators outside the ONNX standard: {foreign}")
    for value in (*graph.inputs, *graph.outputs):
        value.shape = type(value.shape)(["batch", *value.shape[1:]])
    for node in graph.all_nodes():
        node.metadata_props.clear()  # Stack traces, with this machine's paths.
    program.model.producer_name, program.model.producer_version = "foveal", __version__
    program.model.metadata_props.update(_metadata(opened))
    program.save(path)


def _metadata(opened: Opened) -> dict[str, str]:
    own = opened.preprocessing
    size = own.image_size
    entries = {
        "producer": f"foveal {__version__}",
        "task": opened.task,
        "input": f"float32 (batch, 3, {size}, {size}), RGB from 0 to 1; it is normalised inside",
        "resize": _resizing_rule(own),
        "preprocessing": json.dumps(own.model_dump(exclude={"mean", "std"})),
    }
    if opened.classes:
        entries["classes"] = json.dumps([opened.title(n) for n in range(len(opened.classes))])
        entries["activation"] = "sigmoid" if opened.is_multi_label else "softmax"
    if opened.tokenizer is not None:
        entries["tokenizer"] = opened.tokenizer.to_str()
    return entries


def _resizing_rule(own: Preprocessing) -> str:
    size, side = own.image_size, max(1, int(own.image_size / own.crop_ratio))
    how = f"({own.interpolation}, antialiased, as Pillow's resize)"
    rule = (
        f"both sides to {side} {how}"
        if own.fit == "squash"
        else f"the shorter side to {side} {how} and the longer to floor({side} * longer / shorter)"
    )
    return (
        f"{rule}; then crop {size} x {size} at left = round((width - {size}) / 2) and "
        f"top = round((height - {size}) / 2), with halves rounded to even and black outside"
    )


def _compare(module: _Deployed, opened: Opened, path: Path) -> float:
    """On other inputs and batch sizes than it was traced with."""
    import onnxruntime

    differences = []
    for count in (1, 3):
        inputs = _examples(opened, count)
        with torch.no_grad():
            expected = module(**inputs).numpy()
        try:
            session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
            (found,) = session.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})
        except Exception as error:  # Its errors share no base.
            raise RunError(f"onnxruntime cannot run the export: {first_line(error)}") from error
        differences.append(float(np.abs(found - expected).max()))
        if not differences[-1] <= _TOLERANCE * max(1, np.abs(expected).max()):
            raise RunError(
                f"The export differs from the model by {differences[-1]:.2g}, so it is not kept."
            )
    return max(differences)


def _examples(opened: Opened, count: int) -> dict[str, Tensor]:
    generator, size = torch.Generator().manual_seed(count), opened.preprocessing.image_size
    coarse = torch.rand(count, 3, 8, 8, generator=generator)
    smooth = nn.functional.interpolate(coarse, size, mode="bilinear")
    inputs = {"image": 0.9 * smooth + 0.1 * torch.rand(smooth.shape, generator=generator)}
    return inputs | (tokenize(opened.tokenizer, _SENTENCES[:count]) if opened.tokenizer else {})


@contextmanager
def _quietly() -> Iterator[None]:
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)
