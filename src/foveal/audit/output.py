"""An audit's findings for people: in words, as pictures, and as a table for `--exclude`."""

import csv
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from foveal.audit.findings import Entry, Findings, NearDuplicates
from foveal.data.exclusions import note_as_written, relative_to_data
from foveal.files import writing
from foveal.reporting.pictures import as_data_uri
from foveal.reporting.report_data import Figure, Gallery
from foveal.reporting.text import spreadsheet_cell

_HEADER = ("path", "finding", "split", "label", "suggested", "score", "duplicate_of")
_SIDE, _SIDE_BY_SIDE = 160, 4


def in_words(findings: Findings) -> str:
    leaks = sum(each.is_leak for each in findings.near_duplicates)
    return (
        f"Likely label errors: {len(findings.label_errors):,}. "
        f"Sets of near-duplicates: {len(findings.near_duplicates):,}"
        + f", of which {leaks:,} span splits and make the scores too high" * bool(leaks)
        + f". Outliers: {len(findings.outliers):,}."
    )


def galleries(findings: Findings, data: str, most: int) -> list[Gallery]:
    def figure(image: Entry, caption: str) -> Figure:
        picture = as_data_uri(image.samples.images.open(image.row), _SIDE)
        return Figure(picture, caption, _place(image, data), image.path)

    def title(name: str, count: int) -> str:
        return name + f": the first {most} of {count:,}" * (count > most)

    errors, copies, outliers = findings
    return [
        Gallery(
            title("Likely label errors", len(errors)),
            [
                figure(
                    image,
                    f"labelled {image.label or 'nothing'}, but looks like {like or 'nothing'}",
                )
                for image, like, _ in errors[:most]
            ],
            note="A classifier trained on the other images disagrees. Some may only be hard cases.",
        ),
        Gallery(
            title("Near-duplicates", len(copies)),
            [_copies(each, data) for each in sorted(copies, key=lambda c: not c.is_leak)[:most]],
            is_wide=True,
            note="Those that span splits come first.",
        ),
        Gallery(
            title("Outliers", len(outliers)),
            [figure(image, image.label or "") for image, _ in outliers[:most]],
            note="These are far from every other image.",
        ),
    ]


def write_table(findings: Findings, data: str, path: Path) -> None:
    """Its paths start at the data, so that it stays valid when the data moves."""
    with (
        writing(path) as scratch,
        scratch.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        rows = ([spreadsheet_cell(cell) for cell in row] for row in _rows(findings, data))
        csv.writer(file).writerows([_HEADER, *rows])
    note_as_written(path)


def _rows(findings: Findings, data: str) -> Iterator[tuple[str, ...]]:
    def cells(image: Entry, finding: str) -> tuple[str, ...]:
        return relative_to_data(image.path, data), finding, image.split, image.label or ""

    for image, suggested, score in findings.label_errors:
        yield *cells(image, "label error"), suggested, str(score), ""
    for (kept, *others), similarity in findings.near_duplicates:
        original = relative_to_data(kept.path, data)
        yield from (
            (*cells(each, "near-duplicate"), "", str(similarity), original) for each in others
        )
    for image, score in findings.outliers:
        yield *cells(image, "outlier"), "", str(score), ""


def _copies(copies: NearDuplicates, data: str) -> Figure:
    shown = copies.images[: _SIDE_BY_SIDE - 1] + copies.images[_SIDE_BY_SIDE - 1 :][-1:]
    squares = [
        ImageOps.pad(each.samples.images.open(each.row), (_SIDE, _SIDE), color="white")
        for each in shown
    ]
    row = np.hstack([np.asarray(ImageOps.expand(square, 2, "white")) for square in squares])
    labels = dict.fromkeys(each.label for each in copies.images)
    caption = f"{len(copies.images)} images, similarity {copies.similarity:.3f}"
    caption += f", labelled {' and '.join(map(str, labels))}" * (len(labels) > 1)
    places = "; ".join(_place(each, data) for each in shown)
    return Figure(as_data_uri(Image.fromarray(row), row.shape[1]), caption, places)


def _place(image: Entry, data: str) -> str:
    path = relative_to_data(image.path, data)
    return path if path.startswith(image.split) else f"{path} ({image.split})"
