"""Reads a set of masks in the classes of a model that was trained on others."""

from collections.abc import Sequence
from pathlib import Path

from foveal.data.names import folded
from foveal.errors import InputError, listing
from foveal.tasks.segmentation.data.classes import Classes, ignored_codes, with_table
from foveal.tasks.segmentation.data.codes import code_of, parse_code
from foveal.tasks.segmentation.data.encoding import Encoding
from foveal.tasks.segmentation.data.legend import IGNORE, Legend
from foveal.tasks.segmentation.data.scan import Content


def matched_legend(
    data: Path,
    model: Legend,
    own: Classes,
    contents: Sequence[Content],
    ignore: Sequence[str],
    is_named_only: bool,
) -> tuple[Legend, Classes]:
    """The model's classes with these masks' codes: by name where names agree, else by value.

    Args:
        is_named_only: The codes are foveal's own numbering of outlines, and mean nothing.
    """
    table = _by_name(model, own)
    names = {each.name for each in own.named}
    shared = {each.name for each in own.named if each.code in table}
    if is_named_only or (own.source and 2 * len(shared) > len(names)):
        encoding = own.encoding
        # What the user's own list leaves out is meant to be ignored.
        table |= dict.fromkeys(
            {*encoding.dominant} - {n.code for n in own.named} - own.unknown, IGNORE
        )
    else:
        encoding, table = _by_value(model, contents)
    classes = Classes(encoding, own.named if encoding == own.encoding else [], "the model")
    # The model's data may have held what these masks lack.
    known = [*model.names, *model.ignored_names, *(t for t in ignore if parse_code(t) is not None)]
    ignored = ignored_codes(ignore, classes, known)
    table = _after_ignoring(model, encoding, ignored) or table
    unwanted = {at for at, name in enumerate(model.names) if name in ignore}
    table = {code: IGNORE if number in unwanted else number for code, number in table.items()}
    table |= dict.fromkeys(ignored, IGNORE)
    classes.unknown = set(encoding.dominant) - table.keys() - encoding.voids
    if all(table.get(code, IGNORE) == IGNORE for code in set(encoding.dominant) - {0}) and (
        classes.unknown
    ):
        theirs = listing(sorted(names) if is_named_only else map(classes.spell, encoding.dominant))
        raise InputError(
            f"The masks of {data} hold {theirs}, which are not the model's classes: "
            f"{listing(_described(model))}. Match them with --segmentation.classes VALUE=NAME."
        )
    return with_table(model.model_dump(), table, classes), classes


def _by_name(model: Legend, own: Classes) -> dict[int, int]:
    numbers = dict.fromkeys(map(folded, model.ignored_names), IGNORE)
    numbers |= {folded(name): number for number, name in enumerate(model.names)}
    return {n.code: numbers[folded(n.name)] for n in own.named if folded(n.name) in numbers}


def _by_value(model: Legend, contents: Sequence[Content]) -> tuple[Encoding, dict[int, int]]:
    """By colour or by index, whichever explains more. Predictions have the model's colours."""
    shown = {code_of(colour): number for number, colour in enumerate(model.colours)}
    has_palettes = any(content.indices is not None for content in contents)
    tables = {False: shown if model.by_index else shown | model.table, True: model.table}
    ways = []
    for by_index, table in tables.items():
        encoding = Encoding.of(contents, by_index and has_palettes)
        found = {encoding.found_as(code): number for code, number in table.items()}
        if len(model.names) == 2 and encoding.dominant in ([0, 1], [0, 255]):
            found.setdefault(encoding.dominant[1], table.get(1, table.get(255, IGNORE)))
        # The colours for display count only where the masks have them.
        stated = {encoding.found_as(code) for code in table.keys() & model.table.keys()}
        kept = {code: n for code, n in found.items() if code in encoding.pixels or code in stated}
        ways.append((encoding, kept))
    return max(ways, key=lambda way: way[0].share(way[1]))


def _after_ignoring(model: Legend, encoding: Encoding, ignored: set[int]) -> dict[int, int]:
    """Models of ADE20K count from 0 the classes that its masks count from 1."""
    rest = sorted(set(encoding.dominant) - ignored - encoding.voids)
    counts_from_zero = model.values == Legend.of_names(model.names).values
    is_shifted = counts_from_zero and 0 in ignored and rest[-1:] == [len(model.names)]
    return {number + 1: number for number in range(len(model.names))} if is_shifted else {}


def _described(legend: Legend) -> list[str]:
    pairs = zip(legend.names, legend.values, strict=True)
    return [name if (name,) == own else f"{name} ({', '.join(own)})" for name, own in pairs]
