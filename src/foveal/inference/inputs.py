"""What to predict on: files, the images below folders, the rows of tables, and images in memory."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from foveal.data.frames.frame import as_frame, has_frames, is_frame, refuse_stream
from foveal.data.frames.images import images_to_predict
from foveal.data.images.decode import UNSUPPORTED
from foveal.data.images.in_memory import KINDS, Held, hold, is_in_memory
from foveal.data.problems import Problems
from foveal.data.split_names import SUBMISSION, split_named_in
from foveal.data.stores.base import Images
from foveal.data.stores.files import ImageFiles
from foveal.data.stores.memory import ImagesInMemory
from foveal.data.survey.survey import Survey
from foveal.data.survey.tree import Tree
from foveal.data.tables.columns import Columns, column_for
from foveal.data.tables.file_finder import FileFinder, Surroundings
from foveal.data.tables.read import is_table, read_table
from foveal.errors import InputError, listing, wrong_type

Paths: TypeAlias = Any
"""A path or an image in memory, or any number of them."""
_Entry: TypeAlias = tuple[str | Held, Sequence[str]]
"""A file or an image in memory, and its own sentences."""


class PredictInputs(NamedTuple):
    images: Images
    texts: Sequence[str] = ()
    """A sentence for each image, if the model takes one."""
    top_k: int = 1
    unfamiliar: bool = False
    interval: bool = False
    overlays: bool = True
    """Whether masks are also drawn over their images, which is slow for large ones."""

    def flag_of(self, is_unfamiliar: bool | None) -> dict[str, int | None]:
        """The column "unfamiliar", if it was asked for."""
        flag = None if is_unfamiliar is None else int(is_unfamiliar)
        return {"unfamiliar": flag} if self.unfamiliar else {}


def find_inputs(
    paths: Paths,
    texts: Sequence[str],
    takes_text: bool,
    columns: Mapping[str, str],
    encoding: str | None = None,
) -> PredictInputs:
    """Each of `texts` is asked of each image. Without any, tables bring their own."""
    if texts and not takes_text:
        raise InputError("text has no effect, because this model takes no sentence.")
    if not all(text.strip() for text in texts):
        raise InputError("A sentence is empty. Say what to find, as in 'the man in red'.")
    roles = ("image", "text") if takes_text and not texts else ("image",)
    given = _as_list(paths, roles)
    files = [each for each in given if isinstance(each, Path)]
    if encoding and not any(map(is_table, files)):
        raise InputError("encoding has no effect, because no table is given.")
    sentences, problems = list[str](), Problems()
    table_columns = Columns(roles, (), columns, encoding=encoding)

    def each_image() -> Iterator[tuple[str, Held | None]]:
        entries = (entry for each in given for entry in _entries(each, table_columns, problems))
        for place, (source, own) in enumerate(entries):
            sentences.extend(texts or own)
            image = (source, None) if isinstance(source, str) else (f"<image {place}>", source)
            yield from [image] * max(1, len(texts or own))

    images: Images
    if len(files) == len(given):
        images = ImageFiles.of(Path(), (name for name, _ in each_image()))
    else:
        found = [*each_image()]
        images = ImagesInMemory([name for name, _ in found], [held for _, held in found])
    problems.announce()
    if given and not len(images):
        raise InputError(f"There are no images in {listing(given)}.")
    return PredictInputs(images, sentences)


def _as_list(paths: Any, roles: Sequence[str]) -> list[Path | _Entry]:
    is_one = isinstance(paths, str | os.PathLike) or is_in_memory(paths) or is_frame(paths)
    if has_frames(paths) and not is_one:
        raise InputError(f"The data has the splits {listing(paths)}. Give one, as in data['test'].")
    refuse_stream("paths", paths)
    if isinstance(paths, Mapping) and not is_one:
        _refuse_row(paths)
    found = list[Path | _Entry]()
    for place, each in enumerate([paths] if is_one or not _is_iterable(paths) else paths):
        if isinstance(each, str | os.PathLike):
            found.append(Path(os.fsdecode(each)).expanduser())
        elif is_frame(each):
            found.extend(images_to_predict(as_frame(each), "text" in roles))
        elif not is_in_memory(each):
            name = "paths" if each is paths else f"Item {place} of paths"
            raise wrong_type(name, each, f"paths, {KINDS}, a DataFrame or a Hugging Face data set")
        elif "text" in roles:
            raise InputError("Say what to find with text=, as in text='the man in red'.")
        elif is_one or isinstance(paths, list | tuple):
            found.extend((held, ()) for held in hold(each))
        else:  # A camera's loop or a loader may fill one buffer again and again.
            found.extend((h.copy() if isinstance(h, np.ndarray) else h, ()) for h in hold(each))
    return found


def _refuse_row(paths: Mapping[Any, Any]) -> None:
    """A dictionary's keys are paths, unless it is a row or a batch of some data set."""
    names = [key for key in paths if isinstance(key, str) and not os.path.lexists(key)]
    if column := column_for("image", names):
        raise InputError(f"paths is a dictionary of columns. Give its images: row['{column}'].")


def _is_iterable(value: Any) -> bool:
    """Also by index alone, as a torch Dataset is."""
    return not isinstance(value, type) and (
        isinstance(value, Iterable) or (isinstance(value, Sized) and hasattr(value, "__getitem__"))
    )


def _entries(path: Path | _Entry, columns: Columns, problems: Problems) -> Iterator[_Entry]:
    if not isinstance(path, Path):
        yield path
    elif not os.path.lexists(path):
        raise InputError(f"{path} does not exist. Give image files, folders or tables.")
    elif is_table(path):
        yield from _rows(path, columns, problems)
    elif "text" in columns.required:
        raise InputError("Say what to find with --text, or give a table of image and text.")
    elif path.is_dir():
        yield from ((f"{path}/{file}", ()) for file in _images_below(path, problems))
    else:
        yield str(path), ()


def _images_below(top: Path, problems: Problems) -> Iterable[str]:
    tree = Tree.on_disk(top)
    problems += tree.problems
    for folder in tree.folders:
        for name in (name for name in folder.files if name.lower().endswith(UNSUPPORTED)):
            reason = "this format is not read; save it as JPEG or PNG"
            problems.note(tree.path_of(folder) / name, reason)
    return tree.paths.take(tree.below(tree.top))


def _rows(table: Path, columns: Columns, problems: Problems) -> Iterator[tuple[str, Sequence[str]]]:
    """A missing file keeps its place, so that the answers line up with the rows."""
    around, split = Surroundings(Survey(table)), split_named_in(table.stem) or ""
    cells = [row.text("image") for row in read_table(table, columns, around.knows, problems)]
    finder = FileFinder(table, cells, around, "image", "test" if split == SUBMISSION else split)
    for row in read_table(table, columns, around.knows):
        lacking = [role for role in columns.required if not row.texts(role)]
        if row.fault or lacking:
            raise InputError(f"{table}, line {row.line}: {row.fault or f'no {lacking[0]}'}.")
        cell = row.text("image")
        yield str(table.parent / (finder.find(cell) or cell)), row.texts("text")
