"""The `foveal` command. It parses and prints, and decides nothing."""

import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module

from foveal.errors import FovealError, InputError, Stopped, suggestion
from foveal.version import __version__

# Each is a module here with a `run(arguments)`, imported only when called for.
COMMANDS = {
    "train": "Train a model, or continue the run that the same command began.",
    "resume": "Continue a run from its folder.",
    "eval": "Score a model.",
    "predict": "Label images, draw masks or reconstructions, or write embeddings.",
    "check": "Look through a data set for what would spoil a run.",
    "report": "Write a run's report again, or one that compares runs.",
    "export": "Write a model as ONNX, and check that it answers the same.",
    "throughput": "Time a model on random images.",
    "recipes": "List the presets, or print one as TOML.",
    "migrate": "Turn a command or YAML file of Vim, InternImage, MAE or CGFormer into a recipe.",
}


def main(arguments: Sequence[str] | None = None) -> int:
    command, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if command in ("-h", "--help"):
        print(_usage())
        return 0
    if command == "--version":
        print(f"foveal {__version__}")
        return 0

    from foveal.reporting.console import say, showing_notices

    try:
        if command not in COMMANDS:
            raise InputError(
                f"There is no command '{command}'.{suggestion(command, COMMANDS)} See --help."
            )
        with showing_notices(is_main=True):
            import_module(f"foveal.cli.{command}").run(rest)
        sys.stdout.flush()
    except FovealError as error:
        say(f"error: {error}", "red")
        return error.exit_status
    except Stopped as stop:
        return 128 + stop.signal_number
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # As after `| head`. Python would try to flush, and fail, again on its way out.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0


def _usage() -> str:
    commands = "\n".join(f"  {name:12}{purpose}" for name, purpose in COMMANDS.items())
    return (
        f"usage: foveal COMMAND [OPTIONS]\n\nTrain vision models.\n\n{commands}\n\n"
        "Try `foveal train`, then `foveal train --data photos/`. Each command has its own --help."
    )
