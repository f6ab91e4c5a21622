"""Reads a set of masks in the classes of a model that was trained on others."""

from collections.abc import Sequence
from pathlib import Path

from foveal.data.images.codes import code_of, parse_code
from foveal.data.names import folded
from foveal.errors import InputError, listing
from foveal.tasks.segmentation.data.classes import Classes, ignored_codes, with_table
from foveal.tasks.segmentation.data.encoding import Encoding, near_miss
from foveal.tasks.segmentation.data.legend import IGNORE, Legend
from foveal.tasks.segmentation.data.scan import Content


def matched_legend(
    data: Path,
    model: Legend,
    own: Classes,
    contents: Sequence[Content],
    ignore: Sequence[str],
    is_drawn: bool,
) -> tuple[Legend, Classes]:
    """The model's classes with these masks' codes: by name where names agree, else by value.

    Args:
        is_drawn: The codes are foveal's own numbering of outlines, and mean nothing.
    """
    encoding, table = own.encoding, _by_name(model, own)
    names = {each.name for each in own.named}
    shared = {each.name for each in own.named if each.code in table}
    if is_drawn or (own.source and 2 * len(shared) > len(names)):
        # What the user's own list leaves out is meant to be ignored.
        unlisted = {*encoding.dominant} - {each.code for each in own.named} - own.unknown
        table |= dict.fromkeys(unlisted, IGNORE)
    else:
        encoding, table = _by_value(model, contents)
    classes = Classes(encoding, own.named if encoding == own.encoding else [], "the model")
    table = _with_ignored(table, model, classes, ignore)
    classes.unknown = set(encoding.dominant) - table.keys() - encoding.voids
    # Nearly all masks have a 0, so that alone is no match.
    if classes.unknown and all(table.get(c, IGNORE) == IGNORE for c in encoding.dominant if c):
        theirs = listing(sorted(names) if is_drawn else map(classes.spell, encoding.dominant))
        cure = "Rename them." if is_drawn else "Match them with --segmentation.classes VALUE=NAME."
        raise InputError(
            f"The masks of {data} hold {theirs}, which are not the model's classes: "
            f"{listing(_described(model))}. {cure}"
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
    tables = {False: shown if model.by_index else {**shown, **model.table}, True: model.table}
    ways = []
    for by_index, table in tables.items():
        encoding = Encoding.of(contents, by_index and has_palettes)
        found = {encoding.found_as(code): number for code, number in table.items()}
        if model.snaps:  # It may know a colour as JPEG shifted it.
            near = ((code, near_miss(code, list(table))) for code in encoding.dominant)
            found = {code: table[known] for code, known in near if known in table} | found
        # An object is 1 in some sets, and 255 in others.
        if len(model.names) == 2 and encoding.dominant in ([0, 1], [0, 255]):
            for known in table.keys() & {1, 255}:
                found.setdefault(encoding.dominant[1], table[known])
        # The colours for display count only where the masks have them.
        stated = {encoding.found_as(code) for code in table.keys() & model.table.keys()}
        kept = {code: n for code, n in found.items() if code in encoding.pixels or code in stated}
        ways.append((encoding, kept))
    return max(ways, key=lambda way: way[0].share(way[1]))


def _with_ignored(
    table: dict[int, int], model: Legend, classes: Classes, ignore: Sequence[str]
) -> dict[int, int]:
    # The model's data may have held what these masks lack.
    typed_codes = [text for text in ignore if parse_code(text) is not None]
    ignored = ignored_codes(ignore, classes, [*model.names, *model.ignored_names, *typed_codes])
    unwanted = {at for at, name in enumerate(model.names) if name in {*ignore} - {*typed_codes}}
    ignored |= {code for code, number in table.items() if number in unwanted}
    return table | dict.fromkeys(ignored, IGNORE)


def _described(legend: Legend) -> list[str]:
    pairs = zip(legend.names, legend.values, strict=True)
    return [name if (name,) == own else f"{name} ({', '.join(own)})" for name, own in pairs]
