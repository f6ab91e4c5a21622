"""Predictions as a notebook shows them: each image with its answer."""

from collections.abc import Iterable, Sequence
from dataclasses import fields
from typing import TYPE_CHECKING, Any, ClassVar, Self, SupportsIndex, overload

from PIL import Image

from foveal.data.images.codes import Colour
from foveal.data.stores.base import Images
from foveal.inference.previews import SIDE, Preview, Source
from foveal.reporting.cell_html import Caption, Tile, tiles_html
from foveal.reporting.pictures import as_data_uri
from foveal.reporting.text import number

if TYPE_CHECKING:
    from foveal.inference.predictor import Prediction

_SMALL_SIDE, _TINY_SIDE = 160, 112
_MOST_SMALL, _MOST_LARGE = 24, 12
_MOST_LINES, _LONGEST_LINE = 8, 120


class Displayed:
    """The base of `Prediction`. A task's own may override `_captions` and `_draw`."""

    # A slot and no field, so that asdict, vars, data frames and pickles hold the answer alone.
    __slots__ = ("_source",)
    _is_drawn: ClassVar[bool] = False
    """Whether `_draw` adds to the image, which is then shown larger."""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)

    def _repr_html_(self: Any) -> str:
        return tiles_html([_tile(self, is_large=True)])

    def _captions(self: Any, colours: Sequence[tuple[str, Colour]]) -> list[Caption]:
        """The answer in words: by default the labels, the sentence, and a subclass's own fields."""
        from foveal.inference.predictor import Prediction

        lines = []
        if self.label is not None:
            lines.append(Caption(_with_share(self.label or "no label", self.confidence)))
            others = self.top[self.top[0][0] == self.label :] if self.top else ()
            lines += (Caption(_with_share(*each), is_faint=True) for each in others)
        if self.text is not None:
            lines.append(Caption(f"“{self.text}”"))
        if self.mask is not None and colours:
            counts = Image.fromarray(self.mask).histogram()
            found = sorted(zip(counts, colours, strict=False), key=lambda each: -each[0])
            size = self.mask.size
            lines += (Caption(_with_share(name, n / size), c) for n, (name, c) in found if n)
        own = (each.name for each in fields(self)[len(fields(Prediction)) :] if each.repr)
        return lines + [Caption(f"{name}: {number(getattr(self, name))}") for name in own]

    def _draw(self, preview: Preview, colours: Sequence[tuple[str, Colour]]) -> Image.Image:
        return preview.image


class Predictions(list["Prediction"]):
    """A list that a notebook shows as pictures. So are its slices."""

    @classmethod
    def of(cls, answers: Iterable["Prediction"], images: Images, source: Source) -> Self:
        found = cls(answers)
        for index, each in enumerate(found):
            needs_image = each.picture is None and each.error is None
            own = source.keeping(images, index) if needs_image else source
            object.__setattr__(each, "_source", own)
        return found

    @overload
    def __getitem__(self, index: SupportsIndex) -> "Prediction": ...

    @overload
    def __getitem__(self, index: slice) -> "Predictions": ...

    def __getitem__(self, index: SupportsIndex | slice) -> "Prediction | Predictions":
        if isinstance(index, slice):
            return Predictions(super().__getitem__(index))
        return super().__getitem__(index)

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)

    def _repr_html_(self) -> str | None:
        shown = self[:_MOST_SMALL]
        if not shown or not all(isinstance(each, Displayed) for each in shown):
            return None
        is_large = len(self) == 1 or any(p._is_drawn or p.picture is not None for p in shown)
        tiles = [_tile(each, is_large) for each in shown[: _MOST_LARGE if is_large else None]]
        first, last = len(tiles), min(len(self), 2 * len(tiles))
        rest = f"The first {first} of {len(self):,}. The slice [{first}:{last}] shows the next."
        return tiles_html(tiles, rest if first < last else "")

    def _repr_pretty_(self, printer: Any, _is_cycle: bool) -> None:
        """A notebook stores this text beside the pictures."""
        rest = [f"... and {len(self) - _MOST_SMALL:,} more"] * (len(self) > _MOST_SMALL)
        printer.text("[" + ",\n ".join([*map(repr, self[:_MOST_SMALL]), *rest]) + "]")


def _tile(prediction: "Prediction", is_large: bool) -> Tile:
    source: Source | None = getattr(prediction, "_source", None)
    name = _shortened(prediction.path)
    if prediction.error is not None:
        return Tile("", _SMALL_SIDE, [Caption(f"No answer: {prediction.error}")], name)
    colours = source.colours if source else ()
    lines = [line._replace(text=_shortened(line.text)) for line in prediction._captions(colours)]
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES - 1 :] = [Caption(f"and {len(lines) - _MOST_LINES + 1} more", None, True)]
    if prediction.unfamiliar:
        lines.append(Caption("unlike the training images"))
    if prediction.picture is not None:
        image = Image.fromarray(prediction.picture)
    elif source and (preview := source.preview(prediction.path)):
        image = prediction._draw(preview, colours)
    else:
        return Tile("", _SMALL_SIDE, [Caption("(no image is kept)", None, True), *lines], name)
    side = SIDE if is_large else _SMALL_SIDE
    if max(image.size) < _TINY_SIDE and prediction.picture is None:
        side = _TINY_SIDE
    width = max(1, round(side * image.width / max(image.size)))
    return Tile(as_data_uri(image, side), side, lines, name, width)


def _with_share(text: str, share: float | None) -> str:
    if share is None:
        return text
    return f"{text} ({'<1%' if share < 0.005 else format(share, '.0%')})"


def _shortened(text: str) -> str:
    half = _LONGEST_LINE // 2
    return text if len(text) <= _LONGEST_LINE else f"{text[:half]}…{text[-half:]}"
