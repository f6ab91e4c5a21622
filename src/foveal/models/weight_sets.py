"""Finds a set of weights in a checkpoint, which may hold several: raw and EMA, student and teacher.

Nested entries get dotted names, so an entry of the file and a prefix of its keys are one thing.
"""

import logging
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

from torch import Tensor

from foveal.errors import InputError, listing, suggestion

log = logging.getLogger(__name__)

_WRAPPERS = ("model", "state_dict", "model_state_dict", "module", "model_ema", "state_dict_ema")
# A pickle's dictionaries can hold one another, or themselves.
_DEEPEST, _MOST_ENTRIES = 8, 1_000_000


def choose_set(content: Any, key: str | None, origin: str) -> dict[str, Tensor]:
    """Returns the tensors under `key`, or else under the usual wrappers.

    Any other wrapper stays in the names: it takes the model to tell which of them fits.
    """
    entries = content if isinstance(content, Mapping) else {}
    found = {
        path: value
        for path, value in islice(_walk(entries), _MOST_ENTRIES)
        if isinstance(value, Tensor)
    }
    if not found:
        raise InputError(
            f"{origin} holds no state dictionary, only: {listing(entries) or 'an object'}."
        )
    if key is None:
        return _unwrapped(found, origin)
    tensors = {".".join(path): tensor for path, tensor in found.items()}
    return under(tensors, _prefix_named(key, tensors, origin))


def under(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}


def count_prefixes(names: Iterable[str]) -> Counter[str]:
    """How many names begin with each prefix, its last dot included."""
    parts = (name.split(".", _DEEPEST) for name in names)
    return Counter(".".join(own[:end]) + "." for own in parts for end in range(1, len(own)))


def announce_choice(origin: str, taken: str, others: Iterable[str]) -> None:
    if flags := " or ".join(f"--weights-key {other.rstrip('.')}" for other in others):
        which = f"'{taken.rstrip('.')}'" if taken else "the outermost"
        log.warning(
            f"{origin} holds several sets of weights, and {which} is taken. "
            f"For another, give {flags} (weights_key in Python)."
        )


def _walk(entries: Mapping[Any, Any]) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yields every value with its path, the outer ones first. An optimizer's state is skipped."""
    queue: deque[tuple[tuple[str, ...], Mapping[Any, Any]]] = deque([((), entries)])
    while queue:
        outer, mapping = queue.popleft()
        for name, value in mapping.items():
            yield (path := (*outer, str(name))), value
            if isinstance(value, Mapping) and "param_groups" not in value and len(path) < _DEEPEST:
                queue.append((path, value))


def _unwrapped(found: dict[tuple[str, ...], Tensor], origin: str) -> dict[str, Tensor]:
    taken, passed_over = "", dict[str, int]()
    while True:
        sizes = Counter(path[0] for path in found if len(path) > 1)
        if (wrapper := next((name for name in _WRAPPERS if name in sizes), None)) is None:
            break
        passed_over |= {taken + name: size for name, size in sizes.items() if name != wrapper}
        found = {path[1:]: v for path, v in found.items() if path[0] == wrapper and path[1:]}
        taken += f"{wrapper}."
    # A much smaller entry is the state of something else, such as a loss.
    announce_choice(origin, taken, [k for k, size in passed_over.items() if 2 * size > len(found)])
    return {".".join(path): tensor for path, tensor in found.items()}


def _prefix_named(key: str, names: Iterable[str], origin: str) -> str:
    """The outer parts of a path may be left out, as in `teacher` for `state_dict.teacher`."""
    entries = [prefix.removesuffix(".") for prefix in count_prefixes(names)]
    matches = [key] if key in entries else [name for name in entries if name.endswith(f".{key}")]
    if len(matches) > 1:
        raise InputError(f"weights_key '{key}' could be any of {listing(matches)} in {origin}.")
    if not matches:
        outer = listing(name for name in entries if "." not in name)
        known = [*entries, *(name.partition(".")[2] for name in entries)]
        raise InputError(
            f"weights_key names '{key}', but {origin} has no such entry.{suggestion(key, known)} "
            f"Its tensors lie under: {outer or 'no entry'}."
        )
    return f"{matches[0]}."
