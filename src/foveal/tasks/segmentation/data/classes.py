"""Makes the legend of a set of masks, from what they hold and what names them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from foveal.data.class_files import ClassFile
from foveal.data.images.codes import colour_of, spell_code
from foveal.data.names import folded
from foveal.data.problems import Problems
from foveal.errors import InputError, listing, suggestion
from foveal.tasks.segmentation.data.encoding import Encoding
from foveal.tasks.segmentation.data.legend import IGNORE, MOST_CLASSES, Legend, distinct_colours
from foveal.tasks.segmentation.data.naming import Named, code_in_masks, fitted_names, given_names
from foveal.tasks.segmentation.mask_config import MaskConfig


@dataclass
class Classes:
    """What the codes of a set of masks stand for."""

    encoding: Encoding
    named: list[Named] = field(default_factory=list)
    source: str = ""
    """What the names come from. Without one, each class is named for its code."""
    unknown: set[int] = field(default_factory=set)
    """The codes that are no class, though nobody asked to ignore them."""

    def spell(self, code: int) -> str:
        return spell_code(code, self.encoding.in_colour)


def find_classes(
    encoding: Encoding, options: MaskConfig, files: Sequence[ClassFile], problems: Problems
) -> Classes:
    if options.classes:
        return Classes(encoding, given_names(options.classes, encoding), "segmentation.classes")
    classes = Classes(encoding)
    found = [code for code in encoding.dominant if code not in encoding.voids]
    for file in files:
        if named := fitted_names(file.classes, encoding):
            classes.source, classes.unknown = file.path.name, {*found} - {n.code for n in named}
            # Lists often leave out the background, and it is a class unless the user says not.
            classes.named = [Named(0, classes.spell(0))] * (0 in classes.unknown) + named
            classes.unknown.discard(0)
            return classes
    classes.unknown = set(encoding.lone)
    found = [code for code in found if code not in encoding.lone]
    for file in files:
        problems.tell(
            file.path,
            "its names are not used, because it does not match the masks, which hold "
            f"{listing(map(classes.spell, found), 8)}. Name these with --segmentation.classes "
            "VALUE=NAME",
        )
    for code in found:
        is_same_object = code == 255 and encoding.is_mixed_binary
        classes.named.append(Named(code, classes.spell(1 if is_same_object else code)))
    return classes


def new_legend(data: Path, classes: Classes, ignore: Sequence[str]) -> Legend:
    encoding, ignored = classes.encoding, ignored_codes(ignore, classes)
    kept = [each for each in classes.named if each.code not in ignored]
    firsts = {each.name: each for each in reversed(kept)}
    numbers = {name: at for at, name in enumerate(dict.fromkeys(each.name for each in kept))}
    _require_class_count(data, classes, list(numbers))
    table = {each.code: numbers[each.name] for each in kept}
    colours = [_own_colour(firsts[name], encoding) for name in numbers]
    fields = {
        "names": list(numbers),
        "colours": distinct_colours([None if c is None else colour_of(c) for c in colours]),
        "ignored_names": sorted({n.name for n in classes.named if classes.source} - {*numbers}),
    }
    return with_table(fields, table | dict.fromkeys(ignored, IGNORE), classes)


def with_table(fields: Mapping[str, Any], table: Mapping[int, int], classes: Classes) -> Legend:
    """A legend that reads these masks by the table, and ignores the classes that it lacks."""
    encoding = classes.encoding
    table = dict.fromkeys(encoding.dominant, IGNORE) | dict(table)
    texts: dict[int, list[str]] = {}
    for code in sorted(table):
        texts.setdefault(table[code], []).append(classes.spell(code))
    return Legend.parse(
        {
            **fields,
            "values": [texts.get(number, ()) for number in range(len(fields["names"]))],
            "ignored": texts.get(IGNORE, ()),
            "by_index": encoding.by_index,
            "snaps": encoding.is_soft or not encoding.pixels.keys() <= table.keys(),
        }
    )


def ignored_codes(ignore: Sequence[str], classes: Classes, known: Collection[str] = ()) -> set[int]:
    """The codes of the setting `ignore`. `known` are further texts that are no mistake."""
    encoding, codes = classes.encoding, set[int]()
    for text in ignore:
        own = {each.code for each in classes.named if folded(each.name) == folded(text)}
        code = code_in_masks(text, encoding)
        # Recipes ignore 255 by custom, whether or not any pixel has it.
        if code is not None and code in (
            255,
            *encoding.pixels,
            *(each.code for each in classes.named),
        ):
            own = {code}
        if not own and text not in known:
            names = list(dict.fromkeys(each.name for each in classes.named))
            hint = suggestion(text, names) if code is None else ""
            raise InputError(
                f"segmentation.ignore has '{text}', but the masks hold only "
                f"{listing(_described(classes), 12)}.{hint}"
            )
        codes |= own
    return codes


def _described(classes: Classes) -> list[str]:
    names = {each.code: f" ({each.name})" for each in classes.named if classes.source}
    return [classes.spell(code) + names.get(code, "") for code in classes.encoding.dominant]


def _own_colour(named: Named, encoding: Encoding) -> int | None:
    if encoding.in_colour:
        return named.code
    default = 0 if named.code == 0 else None
    return encoding.palette.get(named.code, default if named.colour is None else named.colour)


def _require_class_count(data: Path, classes: Classes, names: Sequence[str]) -> None:
    if len(names) > MOST_CLASSES:
        raise InputError(
            f"The masks of {data} hold {len(names):,} classes, and the limit is {MOST_CLASSES}. If "
            "they number single objects, give masks of classes. Otherwise choose or merge classes "
            "with --segmentation.classes VALUE=NAME."
        )
    if len(names) > 1:
        return
    if len(classes.encoding.dominant) > 1:
        cure = f"They hold {listing(_described(classes), 8)}: ignore fewer of them."
    elif classes.encoding.is_soft:
        cure = "JPEG blurs class numbers that lie close together, so save the masks as PNG."
    else:
        cure = "An alpha channel is not read as a label."
    only = f"only the class {names[0]}" if names else "no class"
    raise InputError(f"The masks of {data} leave {only}, and training needs two classes. {cure}")
