from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec

from tyro.conf import Positional

from foveal.cli.flags import named_task, parse
from foveal.cli.startup import starting
from foveal.config.fields import to_settings
from foveal.config.recipe import with_model_sections
from foveal.errors import InputError
from foveal.inference.serving.listener import listen, url_of
from foveal.inference.serving.options import ServeOptions, ServerConfig
from foveal.reporting.console import say

_COMMON = (*ServerConfig.model_fields, "device", "precision", "batch_size")
_LIBRARIES = {"fastapi": "fastapi", "uvicorn": "uvicorn", "python_multipart": "python-multipart"}


@dataclass
class Serve:
    """
    foveal serve runs/a
    curl -F file=@cat.jpg http://127.0.0.1:8000/predict
    """

    source: Positional[str]
    """A model folder, a run folder, or a model name with --weights."""


def run(arguments: Sequence[str]) -> None:
    kind = with_model_sections(ServeOptions, named_task(arguments))
    command, fields = parse("serve", arguments, Serve, kind, without=["workers"], common=_COMMON)
    options = to_settings(kind, fields | {"workers": 0})
    if missing := [package for module, package in _LIBRARIES.items() if not find_spec(module)]:
        raise InputError(f"Serving needs the extra 'serve', or: pip install -U {' '.join(missing)}")

    # First, so that a port that is taken is reported without waiting for the model.
    with listen(options.host, options.port) as listener:
        with starting():
            from foveal.inference.load import load_predictor
            from foveal.inference.serving.server import Server

            server = Server(load_predictor(command.source, options, only_answers=True), options)
        ready = f"Serving {command.source} at {url_of(listener)} until Ctrl-C."
        server.run(listener, on_ready=lambda: say(ready))
