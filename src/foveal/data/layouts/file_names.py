"""Labels in the images' own names."""

import re
import shlex
from collections.abc import Iterator

import numpy as np

from foveal.data.layouts.reading import Part, Rank, Reading
from foveal.data.names import normal_name
from foveal.data.progress import with_progress
from foveal.data.samples import Groups, LabelledSamples
from foveal.data.stores.base import Indices
from foveal.data.survey.survey import Survey

# All before a last number, the first word, and the last word.
_USUAL = (r"^(.+?)[-_. (]*\d+\)?\.\w+$", r"^([^-_. ]+)[-_. ]", r"[-_ ]([^-_. ]+)\.\w+$")
_TRIED = 2000


def matches(survey: Survey, numbers: Indices, pattern: str) -> Iterator[re.Match[str] | None]:
    """Searches each image's name, or with a slash in the pattern its path from the data's top."""
    expression, paths = re.compile(pattern), survey.tree.paths.take(numbers)
    for path in with_progress(paths, "reading names", len(paths)):
        yield expression.search(normal_name(path if "/" in pattern else path.rpartition("/")[2]))


def labels_in_names(survey: Survey, pattern: str) -> Reading[LabelledSamples]:
    """The label is the group named so, or else the first that is not named "group"."""
    expression, numbers = re.compile(pattern), survey.photos(survey.tree.top)
    named = expression.groupindex
    label = named.get("label") or (2 if named.get("group") == 1 < expression.groups else 1)
    found = [
        (match[label].strip(), match["group"] if "group" in named else "")
        if match and match[label]
        else ("", "")
        for match in matches(survey, numbers, pattern)
    ]
    numbers = numbers[np.array([bool(name) for name, _ in found], np.bool_)]
    names, groups = ([pair[side] or "" for pair in found if pair[0]] for side in (0, 1))
    samples = LabelledSamples.named(survey.select(numbers, survey.tree.top), names)
    if "group" in named:
        samples = samples.in_groups(Groups.of("the file names", groups, is_given=True))
    source, parts = f"the pattern {pattern}", {"train": Part(samples, numbers)}
    return Reading("labels in file names", source, "--label-pattern", (Rank.FORMAT,), parts)


def pattern_offer(survey: Survey) -> str:
    """A sentence with a pattern that finds a few classes in these names, if a usual one does."""
    held = [own for split, own in survey.tree.splits.items() if split != "train"]
    numbers = np.setdiff1d(survey.photos(survey.tree.top), np.concatenate([[], *held]))
    numbers = numbers[:: 1 + len(numbers) // _TRIED].astype(np.int64)
    for pattern in _USUAL:
        names = [match[1] for match in matches(survey, numbers, pattern) if match]
        if (
            len(names) >= 0.9 * len(numbers)
            and 2 <= len(classes := sorted({*names})) <= len(names) / 2
        ):
            examples = ", ".join(classes[:3]) + ", ..." * (len(classes) > 3)
            flag = f"--label-pattern {shlex.quote(pattern)}"
            return f"If the labels are in the names ({examples}), give {flag}"
    return "If the labels are in the names, give --label-pattern."
