"""COCO's instances (Lin et al., 2014), alone or under the sentences of the refer layout."""

import pickle
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

from foveal.data.images.masks import CocoMask, coco_fault
from foveal.data.limits import TABLE_BYTES, require_size
from foveal.data.names import normal_name
from foveal.data.problems import Problems
from foveal.data.split_names import split_named_in
from foveal.data.stores.files import ImageFiles
from foveal.errors import InputError, first_line, listing
from foveal.files import read_json, read_json_value
from foveal.tasks.referring.samples import Referent, ReferringSamples

_REFS = re.compile(r"refs\((?P<by>\w+)\)\.(p|json)")
# The splits that papers report come first.
_SPLIT_BY = ("unc", "umd", "google")
_REFER_IMAGES = ("images/mscoco/images/train2014", "images/train2014", "train2014", "images")
_INSTANCES = ("annotations/instances*.json", "instances*.json", "*/_annotations.coco.json")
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


def find_instances(path: Path) -> list[Path]:
    if path.is_file():
        return [path] if path.suffix.lower() == ".json" else []
    return next((found for pattern in _INSTANCES if (found := sorted(path.glob(pattern)))), [])


def read_refer(refs: Path, problems: Problems) -> dict[str, ReferringSamples]:
    folders = [
        above / name for above in (refs.parent.parent, refs.parent) for name in _REFER_IMAGES
    ]
    coco = _Coco(refs.with_name("instances.json"), folders, problems)
    splits: dict[str, list[tuple[int, Referent]]] = {}
    with _as_layout(refs, "a list of refs"):
        for ref in _load_refs(refs):
            sentences = tuple(filter(None, (each["sent"].strip() for each in ref["sentences"])))
            annotation = coco.annotations.get(ref["ann_id"])
            if annotation is None or not sentences:
                lacks = "sentence" if annotation else "annotation"
                problems.note(refs, f"ref {ref['ref_id']} has no {lacks}, and is left out")
            elif referent := coco.referent([annotation], sentences):
                splits.setdefault(ref["split"], []).append((annotation["image_id"], referent))
    return {name: coco.referents(found) for name, found in splits.items()}


def read_instances(files: Sequence[Path], problems: Problems) -> dict[str, ReferringSamples]:
    """A category's name refers to all of its instances in an image."""
    splits: dict[str, ReferringSamples] = {}
    for file in files:
        name = split_named_in(file.stem) or split_named_in(file.parent.name) or "train"
        if name in splits:
            raise InputError(f"{file.parent} has two {name} files. Name the one to use.")
        own = file.stem.removeprefix("instances_")
        names = (own, f"images/{own}", "images", ".")
        coco = _Coco(file, [top / n for top in file.parents[:2] for n in names], problems)
        groups: dict[tuple[int, int], list[Any]] = {}
        with _as_layout(file, "COCO's instances"):
            for each in coco.annotations.values():
                groups.setdefault((each["image_id"], each["category_id"]), []).append(each)
            found = [
                (image, referent)
                for (image, category), members in groups.items()
                if (referent := coco.referent(members, (coco.categories[category],)))
            ]
        splits[name] = coco.referents(found)
    return {"train": splits[name]} if len(splits) == 1 else splits


class _Coco:
    def __init__(self, path: Path, folders: Sequence[Path], problems: Problems) -> None:
        self.path, self.problems = path, problems
        if path.exists():
            require_size(path, TABLE_BYTES)
        content = read_json(path)
        with _as_layout(path, "COCO's instances"):
            self.images = {image["id"]: image for image in content["images"]}
            self.annotations = {each["id"]: each for each in content["annotations"]}
            self.categories = {c["id"]: normal_name(c["name"]) for c in content["categories"]}
            names = [image["file_name"].replace("\\", "/") for image in content["images"][:50]]
        folder = next((f for f in folders if any((f / n).is_file() for n in names)), None)
        if folder is None:
            raise InputError(f"The images of {path} are in none of: {listing(folders, 8)}.")
        self.folder = folder

    def referent(self, annotations: Iterable[Any], sentences: tuple[str, ...]) -> Referent | None:
        parts = []
        for annotation in annotations:
            image, outline = self.images[annotation["image_id"]], annotation.get("segmentation")
            size = int(image["height"]), int(image["width"])
            own = [outline] if isinstance(outline, dict) else outline or [[]]
            for part in own:
                if fault := coco_fault(part, *size):
                    fault = fault if outline else "no outline"
                    self.problems.note(
                        self.path, f"annotation {annotation['id']} has {fault}, which is dropped"
                    )
                else:
                    parts.append(part)
        category = self.categories[annotation["category_id"]]
        return Referent(CocoMask.of(*size, parts), sentences, category) if parts else None

    def referents(self, found: Sequence[tuple[int, Referent]]) -> ReferringSamples:
        names = [self.images[image]["file_name"].replace("\\", "/") for image, _ in found]
        return ReferringSamples.of(ImageFiles.of(self.folder, names), [each for _, each in found])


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
