"""What people call their splits."""

import re

SPLIT_NAMES = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}


def split_named_in(name: str) -> str | None:
    """The split that a file's name speaks of, as train2017 and labels_val do."""
    if lettered := re.search(r"test[AB](?![a-z])", name):  # RefCOCO's.
        return lettered[0]
    words = re.findall(r"[a-z]+", name.lower())
    return next((SPLIT_NAMES[word] for word in reversed(words) if word in SPLIT_NAMES), None)
