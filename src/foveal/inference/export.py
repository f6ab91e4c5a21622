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

from foveal.config.options import ModelOptions
from foveal.data.config import Preprocessing
from foveal.errors import InputError, RunError, first_line
from foveal.files import rename
from foveal.inference.load import load_predictor
from foveal.inference.predictor import Predictor
from foveal.version import __version__

log = logging.getLogger(__name__)

_OPSET = 18
_TOLERANCE = 1e-4


class _Deployed(nn.Module):
    """Takes RGB from 0 to 1 with channels first, and then the task's other inputs."""

    # Not "mean", which torch 2.9 also takes as the name of an operator's result.
    pixel_mean: Tensor
    pixel_std: Tensor

    def __init__(self, predictor: Predictor[Any]) -> None:
        super().__init__()
        self.model, self.spec = predictor.model.module, predictor.export_spec()
        self.preprocessing, self.task = predictor.model.preprocessing, predictor.spec.name
        self.register_buffer("pixel_mean", torch.tensor(self.preprocessing.mean)[:, None, None])
        self.register_buffer("pixel_std", torch.tensor(self.preprocessing.std)[:, None, None])

    def forward(self, inputs: list[Tensor]) -> tuple[Tensor, ...]:
        outputs = self.spec.forward(
            self.model, (inputs[0] - self.pixel_mean) / self.pixel_std, *inputs[1:]
        )
        return outputs if isinstance(outputs, tuple) else (outputs,)

    def examples(self, count: int) -> dict[str, Tensor]:
        generator = torch.Generator().manual_seed(count)
        coarse = torch.rand(count, 3, 8, 8, generator=generator)
        smooth = nn.functional.interpolate(coarse, self.preprocessing.shape, mode="bilinear")
        image = 0.9 * smooth + 0.1 * torch.rand(smooth.shape, generator=generator)
        return {"image": image, **self.spec.extra_inputs(count)}


def export_onnx(source: str, options: ModelOptions, out: Path) -> float:
    """Returns the largest difference from the model's own outputs."""
    if missing := [name for name in ("onnx", "onnxscript", "onnxruntime") if not find_spec(name)]:
        raise InputError(f"Exporting needs more libraries: pip install {' '.join(missing)}")
    if out.suffix.lower() != ".onnx":
        raise InputError(f"{out} should end in .onnx.")
    module = _Deployed(load_predictor(source, options)).eval()
    log.info("Tracing the model. A deep one takes a few minutes.")
    target = Path(os.path.realpath(out))
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".export-", dir=target.parent) as scratch:
            draft = Path(scratch, target.name)
            _write(module, draft)
            difference = _compare(module, draft)
            # Weights above 2 GB lie in a second file.
            for file in sorted(Path(scratch).iterdir(), reverse=True):
                rename(file, target.with_name(file.name))
    except OSError as error:
        raise InputError(f"{out} cannot be written: {error.strerror}.") from error
    return difference


def _write(module: _Deployed, path: Path) -> None:
    from onnxscript import optimizer

    inputs, batch = module.examples(2), torch.export.Dim.DYNAMIC
    try:
        with _quietly(), torch.no_grad():
            program: Any = torch.onnx.export(
                module,
                ([*inputs.values()],),
                input_names=list(inputs),
                output_names=list(module.spec.output_names),
                dynamic_shapes=([{0: batch}] * len(inputs),),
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
    program.model.metadata_props.update(_metadata(module))
    program.save(path)


def _metadata(module: _Deployed) -> dict[str, str]:
    own = module.preprocessing
    return {
        "producer": f"foveal {__version__}",
        "task": module.task,
        "input": "float32 (batch, 3, {}, {}), RGB from 0 to 1; it is normalised inside".format(
            *own.shape
        ),
        **({"pixels": _decoding_rule(own)} if own.has_decoding else {}),
        "resize": _resizing_rule(own),
        "preprocessing": json.dumps(own.model_dump(exclude={"mean", "std"})),
        **module.spec.metadata,
    }


def _decoding_rule(own: Preprocessing) -> str:
    steps = []
    if own.bands:
        steps.append(f"of a TIFF with several bands take {list(own.bands)}, counted from 1")
    if own.pixel_range:
        low, high = own.pixel_range
        steps.append(
            f"in an image of more than 8 bits map {low} to 0 and {high} to 255, clip and round, "
            "with 0 for no data"
        )
    return f"before resizing, {'; '.join(steps)}"


def _resizing_rule(own: Preprocessing) -> str:
    height, width = own.shape
    rows, columns = (max(1, int(side / own.crop_ratio)) for side in own.shape)
    how = f"({own.interpolation}, antialiased, as Pillow's resize)"
    if own.fit == "squash":
        rule = (
            f"both sides to {rows} {how}"
            if rows == columns
            else f"the height to {rows} and the width to {columns} {how}"
        )
    elif own.fit == "center" and rows == columns:
        rule = (
            f"the shorter side to {rows} {how} and the longer to floor({rows} * longer / shorter)"
        )
    else:
        scale = f"{'max' if own.fit == 'center' else 'min'}({columns} / width, {rows} / height)"
        rule = f"both sides times {scale}, rounded down {how}"
    return (
        f"{rule}; then crop {width} x {height} at left = round((width - {width}) / 2) and "
        f"top = round((height - {height}) / 2), with halves rounded to even and black outside"
    )


def _compare(module: _Deployed, path: Path) -> float:
    """Run the file on other inputs and batch sizes than it was traced with."""
    import onnxruntime

    differences = []
    for count in (1, 3):
        inputs = module.examples(count)
        with torch.no_grad():
            expected = [y.numpy() for y in module([*inputs.values()])]
        try:
            session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
            feed = {name: tensor.numpy() for name, tensor in inputs.items()}
            found = session.run(None, feed)
        except Exception as error:  # Its errors share no base.
            raise RunError(f"onnxruntime cannot run the export: {first_line(error)}") from error
        if own := module.spec.difference:
            difference, scale = own(found, expected), 1
        else:
            ours, theirs = np.concatenate(found, None), np.concatenate(expected, None)
            difference, scale = np.abs(ours - theirs).max(), max(1, np.abs(theirs).max())
        differences.append(float(difference))
        if not difference <= _TOLERANCE * scale:
            raise RunError(
                f"The export differs from the model by {differences[-1]:.2g}, so it is not kept."
            )
    return max(differences)


@contextmanager
def _quietly() -> Iterator[None]:
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)
