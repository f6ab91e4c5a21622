"""What people call their splits."""

import re
from collections.abc import Mapping

SPLIT_NAMES = {
    "train": "train",
    "training": "train",
    "trainval": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}
SUBMISSION = "submission"
"""What a competition wants answers for. It is neither trained on nor scored."""

_FILLERS = "set|sets|data|dataset|split|images?|imgs?|photos?|jpe?g|png|public|private|final|new"
_FILLER = re.compile(rf"{_FILLERS}|[a-z]")
_GENERIC = re.compile(
    r"(jpe?g|png|tiff?|im(g|age)s?|photos?|pics?|pictures?|files?|frames?|data(set)?s?|raw|all"
    r"|original|archive|input|rgb|(un)?labell?ed|unknown|unsorted|extra|samples?|examples?|assets"
    r"|docs?|figures?|thumb(nail)?s|output|results?|misc|annotations?|labels|masks| )+"
)
_ALSO_CLASSES = {"original", "photo", "photos", "unknown", "misc"}
_JOINED = re.compile(rf"({'|'.join(SPLIT_NAMES)})({_FILLERS}|list|labels?)")


def words_of(name: str) -> list[str]:
    """In lower case and without digits: TestImages2, test_images and testimages have the same."""
    words = (word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name))
    pairs = ((word, _JOINED.fullmatch(word)) for word in words)
    return [part for word, joined in pairs for part in (joined.groups() if joined else [word])]


def is_generic(name: str) -> bool:
    """Whether a folder's name says nothing of what its images show, as "images" does."""
    return bool(_GENERIC.fullmatch(" ".join(words_of(name))))


def is_never_a_class(name: str) -> bool:
    """Whether it is generic, and not also a class's name, as "original" is beside "fake"."""
    return is_generic(name) and name.lower() not in _ALSO_CLASSES


def split_named_in(name: str) -> str | None:
    """The split that a file's name speaks of, as train2017 and labels_val do."""
    if lettered := re.search(r"test[AB](?![a-z])", name):  # RefCOCO's.
        return lettered[0]
    words = words_of(name)
    if any(word.startswith(("submi", "samplesubmi")) for word in words):
        return SUBMISSION
    named = [SPLIT_NAMES[word] for word in words if word in SPLIT_NAMES]
    if {"train", "test"} <= set(named):
        return None
    return "train" if named == ["train", "val"] else next(reversed(named), None)


def splits_of_folders(has_subfolders: Mapping[str, bool]) -> dict[str, str]:
    """Which of these sibling folders are splits, and not classes such as train or test tube."""
    named = {name: split for name in has_subfolders if (split := split_named_in(name))}
    named = {name: "test" if split.startswith("test") else split for name, split in named.items()}
    splits = set(named.values())
    if "train" in splits and len(splits) > 1 and 2 * len(named) >= len(has_subfolders):
        return named

    are_alone = all(name in named or is_generic(name) for name in has_subfolders)

    def is_split(name: str) -> bool:
        words = [word for word in words_of(name) if not _FILLER.fullmatch(word)]
        if not all(map(split_named_in, words)):
            return False
        # A class may be called "train" or "valid", but a split holds classes.
        is_ordinary = named[name] == "train" or name.lower() == "valid"
        return not is_ordinary or has_subfolders[name] or are_alone

    return {name: split for name, split in named.items() if is_split(name)}
