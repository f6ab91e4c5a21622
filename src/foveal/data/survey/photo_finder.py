"""Finds the image that a mask or a file of shapes belongs to."""

from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

from foveal.data.names import folded
from foveal.data.problems import Problems
from foveal.data.survey import mask_names as names
from foveal.data.survey.survey import Survey
from foveal.data.survey.tree import Folder


class PhotoFinder:
    """Images go by their numbers in the survey."""

    def __init__(self, survey: Survey, numbers: Iterable[int]) -> None:
        self._place_of = cache(names.place_of)
        self._places: set[tuple[str, ...]] = set()
        self._by_key: dict[str, dict[tuple[str, ...], list[int]]] = {}
        self._tree = survey.tree
        rows = [(number, *names.split_path(survey.tree.paths[number])) for number in numbers]
        stems = {(folder, folded(stem)) for _, folder, stem in rows}
        for number, folder, stem in rows:
            self._places.add(place := self._place_of(folder))
            own, *others = names.photo_keys(stem)
            for key in (own, *(key for key in others if (folder, key) not in stems)):
                self._by_key.setdefault(key, {}).setdefault(place, []).append(number)

    def find(self, key: str, folder: Folder) -> list[int]:
        """The images of this name whose folder is most like the mask's."""
        places, place = self._by_key.get(key, {}), self._place_of(folder.prefix)
        if place in places:
            return places[place]
        # Where the mask's part of the data has images, another part's namesake is not its own.
        needed = {*place} if place in self._places else set()
        split = folder.within
        ranked: dict[int, list[int]] = {}
        for other, numbers in places.items():
            theirs = self._tree.folder_of(numbers[0]).within
            if needed <= {*other} and (None in (split, theirs) or split == theirs):
                ranked.setdefault(len({*place} ^ {*other}), []).extend(numbers)
        return ranked[min(ranked)] if ranked else []


def sidecars(
    survey: Survey, photos: Iterable[int], suffix: str, problems: Problems
) -> Iterator[tuple[int, Path]]:
    """The files of this kind that are named for an image, each with that image's number."""
    finder, seen = PhotoFinder(survey, photos), set[int]()
    for folder, files in survey.annotations.sidecars.items():
        for name in sorted(name for name in files if name.lower().endswith(suffix)):
            path, stem = survey.tree.path_of(folder) / name, folded(name).removesuffix(suffix)
            found = finder.find(stem, folder) or finder.find(
                stem.rpartition(".")[0] or stem, folder
            )
            if len(found) == 1 and found[0] not in seen:
                seen.add(found[0])
                yield found[0], path
            else:
                problems.note(path, "it is not the only file for one image, so it is left out")
