"""The `foveal` command. It parses and prints, and decides nothing."""

import errno
import io
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module

from foveal.errors import FovealError, InputError, RunError, Stopped, suggestion
from foveal.version import __version__

# Each is a module here with a `run(arguments)`, imported only when called for.
COMMANDS = {
    "train": "Train a model. The same command again continues a stopped run.",
    "resume": "Continue a run from its folder.",
    "sweep": "Train every combination of some settings, and rank them.",
    "distill": "Train a small, fast model to answer as a good one does.",
    "eval": "Score a model on labelled data.",
    "predict": "Run a model on images, or write their embeddings.",
    "explain": "Show where in an image a model looks, and similar training images.",
    "check": "Show how a data set is read, and list its problems.",
    "report": "Write a run's HTML report, or one that compares runs.",
    "export": "Write a model as ONNX, int8 or pt2, to run without foveal.",
    "push": "Upload a model and its card to the Hugging Face hub.",
    "serve": "Serve a model over HTTP, with a page to drop images on.",
    "throughput": "Measure a model's speed, in images per second.",
    "data": "List the built-in data sets, or write one as files.",
    "recipes": "List the built-in recipes, or print one as TOML.",
    "migrate": "Turn settings of Vim, InternImage, MAE or CGFormer into a recipe.",
}


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding != "utf-8":
        sys.stdout.reconfigure(errors="backslashreplace")  # It may lack a letter of a class name.
    try:
        return _run(*((sys.argv[1:] if arguments is None else arguments) or ["--help"]))
    except BaseException as error:
        if _was_interrupted(error):
            return 128 + signal.SIGINT
        raise


def _run(command: str, *arguments: str) -> int:
    try:
        try:
            _dispatch(command, arguments)
        finally:
            sys.stdout.flush()
    except FovealError as error:
        return _fail(error)
    except Stopped as stop:
        return 128 + stop.signal_number
    except BrokenPipeError:  # As after `| head`.
        _drop_output()
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        _drop_output()
        where = error.filename or "standard output"
        return _fail(RunError(f"Could not write to {where}: {error.strerror}."))
    return 0


def _dispatch(command: str, arguments: Sequence[str]) -> None:
    if command in ("-h", "--help", "help"):
        if arguments and arguments[0] in COMMANDS:
            _dispatch(arguments[0], ["--help", *arguments[1:]])
        else:
            print(_usage())
    elif command == "--version":
        print(f"foveal {__version__}")
    elif command in COMMANDS:
        from foveal.reporting.console import showing_notices

        with showing_notices(is_main=True):
            import_module(f"foveal.cli.{command}").run(list(arguments))
    else:
        hint = suggestion(command, COMMANDS)
        raise InputError(f"There is no command '{command}'.{hint} See foveal --help.")


def _fail(error: FovealError) -> int:
    from foveal.reporting.console import say

    say(f"error: {error}", "red")
    return error.exit_status


def _was_interrupted(error: BaseException | None) -> bool:
    """A library that is interrupted while it is imported may raise another error for it."""
    return error is not None and (
        isinstance(error, KeyboardInterrupt) or _was_interrupted(error.__context__)
    )


def _drop_output() -> None:
    """Python would try to flush it, and fail, again on its way out."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _usage() -> str:
    commands = "\n".join(f"  {name:12}{purpose}" for name, purpose in COMMANDS.items())
    return (
        f"usage: foveal COMMAND [FLAGS]\n\nTrain vision models.\n\n{commands}\n\n"
        "Try `foveal train`, then `foveal train --data photos/`.\n"
        "`foveal COMMAND --help` shows a command's examples and flags."
    )
