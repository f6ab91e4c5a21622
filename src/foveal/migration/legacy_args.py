"""The settings of an original script. Reads are tracked, so that unused ones can be reported."""

import argparse
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, TypeVar

from foveal.errors import InputError, listing, suggestion

T = TypeVar("T")

# Reasons that several originals share.
LAUNCH = "processes are started with --devices, torchrun or Slurm"
RESUME = "foveal resumes only its own runs; give this checkpoint to --weights to start from it"
START = "a run goes on from its own last checkpoint"
EVALUATE = "evaluation is a command of its own, foveal eval"
LAYOUT = "the layout and the classes are found in the folder given to --data"
PINNED = "batches for a GPU are always pinned"
EVAL_EVERY = "foveal evaluates every epoch, or every eval_every steps"
SAVE_EVERY = "foveal saves every save_minutes, or every save_every steps"
UNSPLIT = "erasing is the same for the whole batch"


class Flag(NamedTuple):
    """A flag that needs more than a default value to describe it."""

    kind: type
    default: Any = None
    is_list: bool = False
    aliases: tuple[str, ...] = ()
    off: str | None = None
    """The flag that turns this switch off."""


class LegacyArgs:
    def __init__(self, defaults: Mapping[str, Any], reasons: Mapping[str, str]) -> None:
        """`reasons` explain why a recipe has no equivalent of the settings that are never read."""
        self._values = dict(defaults)
        self._reasons = dict(reasons)
        self._spellings: dict[str, str] = {}
        self._read: set[str] = set()
        self._notes: list[str] = []

    def give(self, name: str, value: Any, spelling: str | None = None) -> None:
        self._values[name], self._spellings[name] = value, spelling or name

    def __getitem__(self, name: str) -> Any:
        self._read.add(name)
        return self._values[name]

    def given(self, name: str) -> Any:
        """Return the value only if the user set it, for defaults that suit only the authors."""
        return self[name] if name in self._spellings and self._values[name] != "" else None

    def choose(self, name: str, options: Mapping[Any, T], instead: T) -> T:
        if self[name] not in options:
            known = listing(options, 8)
            self.note(
                name, f"'{self[name]}' becomes '{instead}', as only these carry over: {known}"
            )
        return options.get(self[name], instead)

    def note(self, name: str, text: str) -> None:
        self._read.add(name)
        self._notes.append(f"{self._spellings.get(name, name)}: {text}.")

    def notices(self) -> list[str]:
        unused = "it has no effect beside the other settings"
        return self._notes + [
            f"{spelling} is not carried over: {self._reasons.get(name, unused)}."
            for name, spelling in self._spellings.items()
            if name not in self._read
        ]


def parse_args(
    flags: Mapping[str, Any], words: Sequence[str], reasons: Mapping[str, str]
) -> LegacyArgs:
    defaults = {name: _as_flag(flag).default for name, flag in flags.items()}
    legacy = LegacyArgs(defaults, reasons)
    for name, (value, spelling) in parse_flags(flags, words).items():
        legacy.give(name, value, spelling)
    return legacy


def parse_flags(flags: Mapping[str, Any], words: Sequence[str]) -> dict[str, tuple[Any, str]]:
    """Parse with argparse, as the originals do. Return each given flag's value and spelling."""
    found: dict[str, tuple[Any, str]] = {}

    class Record(argparse.Action):
        def __call__(self, _: Any, __: Any, values: Any, spelling: str | None = None) -> None:
            found[self.dest] = values if self.const is None else self.const, spelling or self.dest

    parser, spellings = _Parser(add_help=False), list[str]()
    for name, flag in ((name, _as_flag(flag)) for name, flag in flags.items()):
        takes: dict[str, Any] = {"type": flag.kind, "nargs": "+" if flag.is_list else None}
        if flag.kind is bool:
            takes = {"nargs": 0, "const": True}
        parser.add_argument(name, *flag.aliases, dest=name, action=Record, **takes)
        if flag.off:
            parser.add_argument(flag.off, dest=name, action=Record, nargs=0, const=False)
        spellings += [name, *filter(None, [flag.off])]
    # Pasted shell commands leave line continuations behind.
    words = [word for word in words if word.strip("\\ \n") or not word]
    for word in parser.parse_known_args(words)[1]:
        hint = suggestion(word.partition("=")[0], spellings)
        raise InputError(f"The original script takes no '{word}'.{hint}")
    return found


def _as_flag(flag: Any) -> Flag:
    return flag if isinstance(flag, Flag) else Flag(type(flag), flag)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"The original script would refuse this: {message}.")
