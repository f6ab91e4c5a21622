"""Puts together the script that runs an export, from `standalone/` and the task's own part.

The script is the same for every model of a task. Names and numbers stay in the model file's
metadata, so none of the user's text becomes code.
"""

import ast
import hashlib
import logging
import os
import re
import sys
from collections import defaultdict
from pathlib import Path

from foveal.files import writing
from foveal.inference.export.deployed import Deployed

log = logging.getLogger(__name__)

_Import = ast.Import | ast.ImportFrom

_PARTS = Path(__file__).with_name("standalone")
_FIRST_LINE = "# Written by foveal export, which replaces it only while it is unchanged: {}\n"
_DISTRIBUTIONS = {"PIL": "pillow"}


def write_script(module: Deployed, out: Path, kind: str) -> Path | None:
    """Returns where it lies: model_onnx.py for model.onnx. None, with a notice, if it doesn't."""
    path = out.with_name(re.sub(r"\W", "_", out.name) + ".py")
    part = module.spec.script or _PARTS / "outputs.py"
    if os.path.lexists(path) and not _is_unchanged(path):
        log.warning(f"{path} is yours or was edited, so it is kept. Rename it to get a new script.")
    elif reason := _why_unserved(module):
        path.unlink(missing_ok=True)  # An earlier model's would misread the images.
        log.warning(f"There is no script for this model, because {reason}.")
    else:
        text = _joined([_PARTS / f"on_{kind}.py", _PARTS / "common.py", part], out.name)
        with writing(path) as scratch:
            scratch.write_bytes(_signed(text.encode()))
        return path
    return None


def _why_unserved(module: Deployed) -> str | None:
    if module.preprocessing.has_decoding:
        return (
            "its images have bands or more than 8 bits, which Pillow alone reads otherwise. "
            "The file's metadata says how to scale them, under 'pixels'"
        )
    if module.spec.script is None and module.spec.extra_inputs(1):
        return "it takes more than an image, and its task has no script"
    return None


def _signed(body: bytes) -> bytes:
    return _FIRST_LINE.format(hashlib.sha256(body).hexdigest()[:12]).encode() + body


def _is_unchanged(path: Path) -> bool:
    if path.is_symlink() or not path.is_file() or not os.access(path, os.R_OK):
        return False
    content = path.read_bytes().replace(b"\r\n", b"\n")
    return content == _signed(content.partition(b"\n")[2])


def _joined(parts: list[Path], model_name: str) -> str:
    """The last part's docstring, all imports but those of foveal, and then each part's code."""
    imports, bodies, docstring = list[_Import](), [], ""
    for part in parts:
        text = part.read_text(encoding="utf-8")
        tree, end = ast.parse(text), 0
        docstring = ast.get_docstring(tree) or ""
        for node in tree.body[bool(docstring) :]:
            if not isinstance(node, _Import):
                break
            imports.append(node)
            end = node.end_lineno or 0
        bodies.append("\n".join(text.splitlines()[end:]).strip())
    libraries = {*map(_package, imports)} - sys.stdlib_module_names - {"foveal"}
    needs = " ".join(sorted(_DISTRIBUTIONS.get(name, name) for name in libraries))
    groups = [
        _merged([node for node in imports if _package(node) in names])
        for names in (sys.stdlib_module_names, libraries)
    ]
    code = "\n\n\n".join(bodies).replace('"MODEL_FILE"', ascii(model_name), 1)
    header = f'"""{docstring}\n\nIt needs: pip install {needs}\n"""'
    return "\n\n".join([header, *groups, code]) + "\n"


def _package(node: _Import) -> str:
    return (getattr(node, "module", None) or node.names[0].name).partition(".")[0]


def _merged(imports: list[_Import]) -> str:
    plain, members = set[str](), defaultdict[str, set[str]](set)
    for node in imports:
        names = members[node.module or ""] if isinstance(node, ast.ImportFrom) else plain
        names.update(map(ast.unparse, node.names))
    lines = [f"from {name} import {', '.join(sorted(own))}" for name, own in members.items()]
    return "\n".join([*(f"import {name}" for name in sorted(plain)), *sorted(lines, key=str.lower)])
