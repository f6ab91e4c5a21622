"""A command's --help: the common flags on one screen, and the others by topic."""

import re
import shutil
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from foveal.cli import COMMANDS
from foveal.cli.flag_info import Flag
from foveal.cli.topics import MAIN, TOPICS, topic_of

_SCREEN = 40
_INDENT = 24
# The parser takes the task's absence to mean that the model or the data decides.
_NO_DEFAULT = {"task"}


@dataclass
class Help:
    command: str
    examples: Sequence[str]
    flags: Sequence[Flag]
    common: Sequence[str]
    """The fields on the first page, besides those that belong to no topic."""

    @property
    def topics(self) -> dict[str, list[Flag]]:
        topics: dict[str, list[Flag]] = {name: [] for name in (MAIN, *TOPICS)}
        for flag in self.flags:
            if not flag.is_positional:
                topics.setdefault(MAIN if flag.is_own else topic_of(flag.name), []).append(flag)
        return {name: flags for name, flags in topics.items() if flags}

    @property
    def usage(self) -> str:
        words = [
            flag.value if flag.is_required else f"[{flag.value}]"
            for flag in self.flags
            if flag.is_positional
        ]
        return " ".join(["usage: foveal", self.command, *words, *["[FLAGS]"] * bool(self.topics)])

    def first_page(self) -> str:
        if len(lines := self._first_page(self.flags)) > _SCREEN:
            main, by_name = self.topics.get(MAIN, []), {flag.name: flag for flag in self.flags}
            common = [by_name[name] for name in self.common if name in by_name]
            common = [flag for flag in common if flag not in main]
            if len(lines := self._first_page([*main, *common])) > _SCREEN:
                lines = self._first_page([*main, *map(_briefly, common)])
        return "\n".join(lines)

    def page(self, topic: str) -> str | None:
        """A topic, "all", or else one flag."""
        topics = self.topics
        if topic == "all":
            return "\n".join([*self._heading(), "\n\n".join(map(self._topic, topics))]).rstrip()
        if topic in topics:
            return self._topic(topic)
        name = topic.replace("-", "_")
        return "\n".join(_entries(flag for flag in self.flags if flag.name == name)) or None

    def _topic(self, name: str) -> str:
        title = f"{name}: {TOPICS[name].title}" if name in TOPICS else f"{name}:"
        return "\n".join([*_wrap(title), *_entries(self.topics[name])])

    def _heading(self) -> list[str]:
        blocks = [
            [self.usage],
            _wrap(COMMANDS[self.command]),
            [f"  {line}".rstrip() for line in self.examples],
            _entries(flag for flag in self.flags if flag.is_positional),
        ]
        return [line for block in blocks if block for line in (*block, "")]

    def _first_page(self, flags: Sequence[Flag]) -> list[str]:
        lines = self._heading()
        if shown := [flag for flag in flags if not flag.is_positional]:
            lines = lines[:-1] if any(flag.is_positional for flag in self.flags) else lines
            lines += [*_entries(shown), ""]
        if more := sum(map(len, self.topics.values())) - len(shown):
            names = ", ".join(name for name in self.topics if name != MAIN)
            how = f"foveal {self.command} --help TOPIC, or --help all"
            return [*lines, f"{more} more flags: {how}. The topics:", *_wrap(names, 2)]
        return lines[:-1]


def _briefly(flag: Flag) -> Flag:
    """With only its first sentence."""
    return flag._replace(help=re.split(r"(?<=\.) ", flag.help)[0])


def _entries(flags: Iterable[Flag]) -> list[str]:
    lines = []
    for flag in flags:
        label, text = f"  {flag.usage}", _wrap(flag.help + _default(flag), _INDENT)
        if text and len(label) + 2 <= _INDENT:
            lines += [label + text[0][len(label) :], *text[1:]]
        else:
            lines += [label, *text]
    return lines


def _default(flag: Flag) -> str:
    value = flag.default
    if not value or flag.is_required or flag.name in _NO_DEFAULT or "Default:" in flag.help:
        return ""
    words = map(str, value) if isinstance(value, tuple) else ["on" if value is True else str(value)]
    return f" Default: {' '.join(words)}."


def _wrap(text: str, indent: int = 0) -> list[str]:
    return textwrap.wrap(
        text,
        min(100, max(60, shutil.get_terminal_size().columns)),
        initial_indent=" " * indent,
        subsequent_indent=" " * indent,
        break_long_words=False,
        break_on_hyphens=False,
    )
