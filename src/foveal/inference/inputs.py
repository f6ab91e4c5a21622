"""What to predict on: files, the images below folders, and the rows of tables."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias

from foveal.data.images.decode import UNSUPPORTED, PathLike
from foveal.data.problems import Problems
from foveal.data.split_names import SUBMISSION, split_named_in
from foveal.data.stores.base import Images
from foveal.data.stores.files import ImageFiles
from foveal.data.survey.survey import Survey
from foveal.data.survey.tree import Tree
from foveal.data.tables.columns import Columns
from foveal.data.tables.file_finder import FileFinder, Surroundings
from foveal.data.tables.read import is_table, read_table
from foveal.errors import InputError, listing

Paths: TypeAlias = PathLike | Iterable[PathLike]


class PredictInputs(NamedTuple):
    images: Images
    texts: Sequence[str] = ()
    """A sentence for each image, if the model takes one."""
    top_k: int = 1
    unfamiliar: bool = False
    interval: bool = False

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
    given = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    roles = ("image", "text") if takes_text and not texts else ("image",)
    if encoding and not any(is_table(Path(path).expanduser()) for path in given):
        raise InputError("encoding has no effect, because no table is given.")
    sentences, problems = list[str](), Problems()

    def files() -> Iterator[str]:
        for path in (Path(path).expanduser() for path in given):
            for file, own in _entries(
                path, Columns(roles, (), columns, encoding=encoding), problems
            ):
                sentences.extend(texts or own)
                yield from [file] * max(1, len(texts or own))

    images = ImageFiles.of(Path(), files())
    problems.announce()
    if given and not len(images):
        raise InputError(f"There are no images in {listing(given)}.")
    return PredictInputs(images, sentences)


def _entries(
    path: Path, columns: Columns, problems: Problems
) -> Iterator[tuple[str, Sequence[str]]]:
    if not os.path.lexists(path):
        raise InputError(f"{path} does not exist. Give image files, folders or tables.")
    if is_table(path):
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
