"""What the names of files and folders say about images and their masks."""

import re
from collections.abc import Iterator

from foveal.data.names import folded
from foveal.data.split_names import SPLIT_NAMES, words_of
from foveal.data.survey.annotations import is_named_for_masks

_MARK = r"(?:mask|seg|gt|label|anno|trimap|matte|truth|ground_?truth)"
_PHOTO = r"(?:images?|imgs?|im|photos?|rgb|sat|leftimg8bit|orig(?:inal)?|raw|input)"
_ROLE = re.compile(
    rf"ground.?truths?|(?:mask|seg|gt|label|ann|trimap|matte|target|manual)[a-z]*|(?:jpeg|png)?{_PHOTO}"
)
_MARKED = re.compile(
    r"(?:^|[-_. ])(?:masks?|seg|segmentation|gt|labels?|trimap|anno)(?:[-_. ]?\d+)?$"
)
_MASK_ENDING = re.compile(rf"[-_. ]+(?:{_MARK}.*|[a-z]+\d?)")
_MASK_BEGINNING = re.compile(rf"{_MARK}[a-z]*(?:[-_. ]+|(?=\d)|$)")
_PHOTO_MARK = re.compile(rf"^{_PHOTO}(?:[-_. ]+|(?=\d)|$)|[-_. ]+(?:{_PHOTO}|training|test|0000)$")
_PREVIEWS = {"overlay", "overlays", "viz", "visualization", "preview", "previews"}
_INSTANCES = {"object", "objects", "instance", "instances", "inst"}


def split_path(path: str) -> tuple[str, str]:
    """The folder and the file's stem."""
    folder, _, name = path.rpartition("/")
    return folder, name.rpartition(".")[0]


def is_mask_folder(folder: str) -> bool:
    """Goes by the innermost name that speaks of masks or of images."""
    for name in reversed(folder.split("/")):
        words = words_of(name)
        # labelled_images and annotated_frames hold the photos.
        if any(is_named_for_masks(word) and not word.endswith("ed") for word in words):
            return True
        if any(re.fullmatch(_PHOTO, word) for word in words):
            return False
    return False


def is_mask_stem(stem: str) -> bool:
    return bool(_MARKED.search(folded(stem)))


def is_preview(name: str) -> bool:
    """Whether it ends as the names of masks drawn over their images do."""
    return not _PREVIEWS.isdisjoint(words_of(name)[-1:])


def is_of_instances(name: str) -> bool:
    return not _INSTANCES.isdisjoint(words_of(name))


def place_of(folder: str) -> tuple[str, ...]:
    """The words that an image's folder shares with its mask's: train, for trainannot."""
    words = re.findall(r"[^\W\d_]+|\d+", _ROLE.sub(" ", folded(folder)))
    return tuple(sorted(SPLIT_NAMES.get(word, word) for word in words))


def photo_keys(stem: str) -> list[str]:
    """The names that its mask may build on: its own, and that without a mark such as _sat."""
    return list(dict.fromkeys([folded(stem), _PHOTO_MARK.sub("", folded(stem), count=1)]))


def mask_keys(stem: str, suffix: str | None) -> Iterator[tuple[str, str]]:
    """The names that its image may have, best first, each with what follows it in the mask's."""
    name = folded(stem)
    if suffix and (ending := ending_in(stem, suffix)):
        yield name[: ending.start()].rstrip("-_. "), suffix
    yield name, ""
    for cut in reversed([*re.finditer(r"[-_. ]+", stem)]):
        if _MASK_ENDING.fullmatch(folded(rest := stem[cut.start() :])):
            # NAME_mask_1 is a further part of NAME_mask.
            yield folded(stem[: cut.start()]), re.sub(r"[-_ ]\d+$", "", rest)
    if beginning := _MASK_BEGINNING.match(name):
        yield name[beginning.end() :], ""


def ending_in(stem: str, suffix: str) -> re.Match[str] | None:
    """The suffix may be typed with the file's extension."""
    plain = re.sub(r"\.(png|jpe?g|tiff?|bmp|gif)$", "", folded(suffix))
    return re.search(rf"{re.escape(plain)}([-_ ]\d+)?$", folded(stem))
