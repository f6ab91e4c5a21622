"""COCO's instances (Lin et al., 2014), alone or under the sentences of the refer layout."""

import pickle
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

from foveal.data.coco import CocoFile, CocoImage, Instance, image_folders, split_of
from foveal.data.limits import TABLE_BYTES, require_size
from foveal.data.problems import Problems
from foveal.data.stores.files import ImageFiles
from foveal.errors import InputError, first_line, listing
from foveal.files import read_json_value
from foveal.tasks.referring.samples import Referent, ReferringSamples

_REFS = re.compile(r"refs\((?P<by>\w+)\)\.(p|json)")
# The splits that papers report come first.
_SPLIT_BY = ("unc", "umd", "google")
_REFER_IMAGES = ("images/mscoco/images/train2014", "images/train2014", "train2014", "images")
_MALFORMED = (
    pickle.UnpicklingError,
    EOFError,
    TypeError,
    ValueError,
    AttributeError,
    RecursionError,
)


def find_refs(path: Path) -> Path | None:
    """The refs file that is meant by itself, by its data set's folder, or by the folder above."""
    if path.is_file():
        return path if _REFS.fullmatch(path.name) else None
    candidates = [*path.glob("refs(*"), *path.glob("*refcoco*/refs(*"), *path.glob("ref*/refs(*")]
    found = {file: match["by"] for file in candidates if (match := _REFS.fullmatch(file.name))}
    if len(folders := sorted({file.parent for file in found})) > 1:
        raise InputError(f"{path} holds several data sets. Name one: {listing(folders)}.")
    order = (*_SPLIT_BY, *sorted(found.values()))
    return min(found, key=lambda f: (order.index(found[f]), f.suffix != ".p"), default=None)


def read_refer(refs: Path, problems: Problems) -> dict[str, ReferringSamples]:
    folders = [
        above / name for above in (refs.parent.parent, refs.parent) for name in _REFER_IMAGES
    ]
    coco = CocoFile(refs.with_name("instances.json"), folders, problems).require_outlines()
    splits: dict[str, list[tuple[CocoImage, Referent]]] = {}
    with _as_layout(refs, "a list of refs"):
        for ref in _load_refs(refs):
            sentences = tuple(filter(None, (each["sent"].strip() for each in ref["sentences"])))
            instance = coco.instance(ref["ann_id"])
            if instance is None or not sentences:
                lacks = "sentence" if instance else "annotation"
                problems.note(refs, f"ref {ref['ref_id']} has no {lacks}, and is left out")
            elif mask := coco.mask([instance]):
                referent = Referent(mask, sentences, instance.category)
                splits.setdefault(ref["split"], []).append((instance.image, referent))
    return {name: _samples(coco, found) for name, found in splits.items()}


def read_instances(files: Sequence[Path], problems: Problems) -> dict[str, ReferringSamples]:
    """A category's name refers to all of its instances in an image."""
    splits: dict[str, ReferringSamples] = {}
    for file in files:
        if (name := split_of(file)) in splits:
            raise InputError(f"{file.parent} has two {name} files. Name the one to use.")
        coco = CocoFile(file, image_folders(file), problems).require_outlines()
        groups: dict[tuple[CocoImage, str], list[Instance]] = {}
        for each in coco.instances():
            groups.setdefault((each.image, each.category), []).append(each)
        found = [
            (image, Referent(mask, (category,), category))
            for (image, category), members in groups.items()
            if (mask := coco.mask(members))
        ]
        splits[name] = _samples(coco, found)
    return splits


def _samples(coco: CocoFile, found: Sequence[tuple[CocoImage, Referent]]) -> ReferringSamples:
    images = ImageFiles.of(coco.folder, [image.file for image, _ in found])
    return ReferringSamples.of(images, [referent for _, referent in found])


class _PlainUnpickler(pickle.Unpickler):
    """Lists, dictionaries, text and numbers need no class, so none is given out."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it would run {module}.{name}")


def _load_refs(path: Path) -> Any:
    require_size(path, TABLE_BYTES)
    if path.suffix == ".json":
        return read_json_value(path)
    with path.open("rb") as file:
        # Python 2 wrote its strings as bytes.
        return _PlainUnpickler(file, encoding="utf-8", errors="replace").load()


@contextmanager
def _as_layout(path: Path, what: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except KeyError as error:
        raise InputError(f"{path} does not hold {what}: {error} is missing.") from error
    except _MALFORMED as error:
        raise InputError(f"{path} does not hold {what}: {first_line(error)}.") from error
