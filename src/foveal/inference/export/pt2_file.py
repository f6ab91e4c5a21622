"""Writes a `torch.export` program of torch's own operators, and opens the one just written."""

import json
from pathlib import Path
from typing import Any

import torch

from foveal.errors import RunError, first_line, listing
from foveal.inference.export.deployed import Deployed, Feed, Run, as_run, quietly
from foveal.inference.export.metadata import metadata_of

_NAMESPACES = ("aten", "prims", "higher_order")


def write(module: Deployed, path: Path) -> None:
    try:
        with quietly(), torch.no_grad():
            program = torch.export.export(module, **module.tracing_arguments(), strict=False)
    except Exception as error:  # Its errors share no base.
        raise RunError(f"torch cannot export this model: {first_line(error)}") from error
    parts = program.graph_module.modules()
    nodes = [
        n for part in parts if isinstance(part, torch.fx.GraphModule) for n in part.graph.nodes
    ]
    foreign = {n.target for n in nodes if getattr(n.target, "namespace", "aten") not in _NAMESPACES}
    if foreign:
        raise RunError(f"This model needs operators that are not torch's own: {listing(foreign)}")
    for node in nodes:
        node.meta.pop("stack_trace", None)  # It holds this machine's paths.
    metadata = metadata_of(module) | {"output_names": json.dumps(module.spec.output_names)}
    # The archive's top folder is named after the file, and tells `guarding` that it is foveal's.
    marked = path.with_name("foveal.pt2")
    try:
        with quietly():
            torch.export.save(program, marked, extra_files={"metadata.json": json.dumps(metadata)})
    except RuntimeError as error:
        raise RunError(f"torch cannot save this model: {first_line(error)}") from error
    marked.replace(path)


def load(path: Path) -> Run:
    """Loading unpickles, so this is never given a file of the user's."""
    with quietly(), path.open("rb") as file:
        program = as_run(torch.export.load(file).module())

    def run(feed: Feed) -> Any:
        try:
            return program(feed)
        except (AssertionError, RuntimeError) as error:
            raise RunError(f"torch cannot run the export: {first_line(error)}") from error

    return run
