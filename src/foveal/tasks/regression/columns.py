"""Decides which columns are targets, and whether a table holds amounts or classes."""

from collections.abc import Iterable, Sequence
from itertools import islice

from foveal.data.reader import Evidence, Match
from foveal.data.tables.columns import IDENTIFIER, USUAL_NAMES, column_for, column_key
from foveal.errors import InputError, listing, suggestion
from foveal.tasks.regression.numbers import is_number, parse_number
from foveal.tasks.regression.sources import Cells

_LABELS = ("finelabel", *USUAL_NAMES["label"].split())
_AMOUNTS = ("target", "label")
_MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "none", "-", "?")
_SAMPLED = 200


def choose_targets(cells: Cells, given: str | None, wanted: Sequence[str] = ()) -> list[str]:
    """The given columns, else a model's, else one named as a target, else all with amounts."""
    keys = {column_key(name): name for name in cells}
    if given:
        names = [given] if given in cells else [name.strip() for name in given.split(",")]
        for name in names:
            if column_key(name) not in keys:
                hint = suggestion(name, cells) or f" It has {listing(cells, 12)}."
                raise InputError(f"The table has no column '{name}'.{hint}")
        return [*dict.fromkeys(keys[column_key(name)] for name in names)]
    if wanted and all(column_key(name) in keys for name in wanted):
        return [keys[column_key(name)] for name in wanted]
    numeric = [name for name in _measurements(cells) if is_numeric(cells[name])]
    amounts = [n for n in numeric if not _names_classes(n) and not _are_flags(cells[n])]
    real = [name for name in amounts if _has_fractions(cells[name])]
    named = [name for name in real or amounts if column_key(name) in _AMOUNTS]
    return named[:1] or [n for n in amounts if column_key(n) not in _AMOUNTS] or numeric


def judge(cells: Cells, given: str | None) -> Evidence:
    """A label column decides. It holds classes, unless it has fractions that are no codes."""
    names = choose_targets(cells, given)
    if not names or not all(is_numeric(cells[name]) for name in names):
        return Evidence()
    keys = {column_key(name): name for name in cells}
    label = names[0] if given else next((keys[key] for key in _LABELS if key in keys), None)
    if not given and column_key(label or "y") == "y":
        texts = (name for key, name in keys.items() if key.endswith(("label", "labels")))
        label = next((name for name in texts if not is_numeric(cells[name])), label)
    if all(_are_flags(cells[name]) for name in names):
        return Evidence()
    # Under no header, whole numbers are a class and its coarser classes, or a class and a box.
    if all(map(str.isdigit, cells)) and not _has_fractions(cells[next(iter(cells))]):
        return Evidence()
    if label is not None:
        is_likely = label in names and not _names_classes(label) and not _are_codes(cells[label])
        is_likely = is_likely and _has_fractions(cells[label])
    else:
        others = _measurements(cells)
        are_numbers = len(others) > 1 and all(is_numeric(cells[name]) for name in others)
        # A column for each class may lie beside whole numbers, such as an age.
        flags = [name for name in others if is_numeric(cells[name]) and _are_flags(cells[name])]
        is_likely = any(_has_fractions(cells[n]) for n in names) or (are_numbers and len(flags) < 2)
    match = Match.LIKELY if is_likely else Match.ON_REQUEST
    return Evidence(match, f"there are numbers in {listing(names)}")


def has_label_column(cells: Cells) -> bool:
    return any(column_key(name) in _LABELS for name in cells)


def is_numeric(cells: Iterable[str]) -> bool:
    """Whether most of its first filled cells are numbers."""
    filled = list(islice((cell for cell in cells if cell.lower() not in _MISSING), _SAMPLED))
    return 2 * sum(map(is_number, filled)) > len(filled)


def _measurements(cells: Cells) -> list[str]:
    """The columns that neither number the rows nor say whose they are."""
    group = column_for("group", cells) if len(cells) > 1 else None
    return [name for name in cells if not IDENTIFIER.search(name) and name != group]


def _names_classes(name: str) -> bool:
    return column_key(name) in _LABELS and column_key(name) not in (*_AMOUNTS, "y")


def _values(cells: Iterable[str]) -> dict[str, float]:
    """Each different spelling of a number, read with its last mark as the decimal one."""
    return {c: parse_number(c, max(".,", key=c.rfind)) for c in set(cells) if is_number(c)}


def _are_flags(cells: Iterable[str]) -> bool:
    return {*_values(cells).values()} <= {-1, 0, 1}


def _has_fractions(cells: Sequence[str]) -> bool:
    """One or two among many whole numbers are slips."""
    fractions = {cell for cell, value in _values(cells).items() if value % 1 > 0}
    return sum(cell in fractions for cell in cells) > min(2, len(cells) // 10)


def _are_codes(cells: Iterable[str]) -> bool:
    """1.1 and 1.10 are two sections of a catalogue, but one number."""
    fractions = [value for value in _values(cells).values() if value % 1 > 0]
    return len(set(fractions)) < len(fractions)
