"""Writes an ONNX file of standard operators, and opens one in onnxruntime."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from foveal.errors import InputError, RunError, first_line
from foveal.inference.export.deployed import Deployed, Feed, Run, quietly
from foveal.inference.export.metadata import metadata_of
from foveal.version import __version__

_OPSET = 18


def require_libraries() -> None:
    if missing := [name for name in ("onnx", "onnxscript", "onnxruntime") if not find_spec(name)]:
        raise InputError(f"Exporting needs more libraries: pip install {' '.join(missing)}")


def write(module: Deployed, path: Path) -> None:
    from onnxscript import optimizer

    try:
        with quietly(), torch.no_grad():
            program: Any = torch.onnx.export(
                module,
                **module.tracing_arguments(),
                input_names=list(module.examples(1)),
                output_names=list(module.spec.output_names),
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
    require_standard({node.domain for node in graph.all_nodes()})
    for value in (*graph.inputs, *graph.outputs):
        value.shape = type(value.shape)(["batch", *value.shape[1:]])
    for node in graph.all_nodes():
        node.metadata_props.clear()  # Stack traces, with this machine's paths.
    program.model.producer_name, program.model.producer_version = "foveal", __version__
    program.model.metadata_props.update(metadata_of(module))
    program.save(path)


def require_standard(domains: set[str]) -> None:
    if foreign := domains - {"", "ai.onnx"}:
        raise RunError(f"This model needs operators outside the ONNX standard: {foreign}")


def load(path: Path) -> Run:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Threads that spin between passes would slow the session that this one is timed against.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    with blaming_onnxruntime("open the export"):
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])

    def run(feed: Feed) -> Any:
        with blaming_onnxruntime("run the export"):
            return session.run(None, feed)

    return run


@contextmanager
def blaming_onnxruntime(action: str) -> Iterator[None]:
    try:
        yield
    except (InputError, RunError, OSError):
        raise
    except Exception as error:  # Its errors share no base.
        raise RunError(f"onnxruntime cannot {action}: {first_line(error)}") from error
