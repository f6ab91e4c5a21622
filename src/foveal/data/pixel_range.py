"""Chooses one pixel range and one set of bands for a whole data set, from a sample of it."""

import logging
from dataclasses import dataclass, field

import numpy as np

from foveal.data.config import Bands, Decoding
from foveal.data.images.decode import UnreadableImage
from foveal.data.images.raster import Range, range_of
from foveal.data.images.tiff import TiffHeader
from foveal.data.stores.base import EncodedImages, Images
from foveal.errors import InputError

log = logging.getLogger(__name__)

# Headers alone are read of ordinary images, and fewer where each costs a Parquet row group.
_HEADERS, _COSTLY_HEADERS = 64, 8
_MEASURED, _LEAST_MEASURED, _VALUES_MEASURED = 256, 16, 2**28
_STRAY_SHARE = 0.05


@dataclass
class _Sample:
    """What some of the images hold, in the chosen bands."""

    count: int = 0
    extremes: list[Range | None] = field(default_factory=list)
    """Of each image with more than 8 bits."""
    failures: list[UnreadableImage] = field(default_factory=list)


def choose_decoding(
    images: Images, given: Decoding, earlier: Decoding | None = None, is_binding: bool = False
) -> Decoding:
    """Fills in what is not `given`. For ordinary 8-bit images, nothing is set.

    Args:
        images: The training images.
        earlier: That of a trained model, which is kept where it suits the images.
        is_binding: Keep `earlier` even where it does not, because that model is a teacher.
    """
    order = np.random.default_rng(0).choice(len(images), min(len(images), _MEASURED), False)
    is_costly = isinstance(images, EncodedImages) and not images.knows_sizes
    first = _MEASURED if given.has_decoding else _COSTLY_HEADERS if is_costly else _HEADERS
    earlier, indices = earlier or Decoding(), order.tolist()
    bands = _choose_bands(images, indices[:first], given.bands, earlier.bands)
    sample = _measure(images, indices, first, bands)
    if sample.failures and len(sample.failures) == sample.count:
        raise InputError(f"The training images cannot be used. {sample.failures[0]}.")
    if is_binding and not (earlier.has_decoding or given.has_decoding):
        if sample.extremes or bands:
            log.warning(
                "The teacher stores no pixel range and no bands, so the student reads images as it "
                "does, without them. Unless it was trained so, give --pixel-range or --bands."
            )
        return earlier
    pixel_range = given.pixel_range
    if pixel_range and not sample.extremes:
        _no_effect("pixel_range", "has more than 8 bits", sample.count, len(images))
    if sample.extremes and not pixel_range:
        kept = earlier.pixel_range if is_binding else None
        pixel_range = kept or _kept_or_measured(earlier.pixel_range, range_of(sample.extremes))
    return Decoding(pixel_range=pixel_range, bands=bands)


def describe_decoding(decoding: Decoding) -> str:
    """A line for people. Empty if nothing is set."""
    parts = []
    if decoding.bands:
        noun = "bands {} as red, green and blue" if len(decoding.bands) == 3 else "band {} as grey"
        parts.append(noun.format(", ".join(map(str, decoding.bands))) + " (--bands)")
    if decoding.pixel_range:
        parts.append(
            "values from {:.10g} (black) to {:.10g} (white) ".format(*decoding.pixel_range)
            + "in every image of more than 8 bits (--pixel-range)"
        )
    return "; ".join(parts)


def _choose_bands(
    images: Images, indices: list[int], given: Bands | None, earlier: Bands | None
) -> Bands | None:
    found = {index: _tiff_header(images, index) for index in indices}
    if sliced := [index for index, each in found.items() if each and each.is_sliced]:
        raise InputError(
            f"{images.name(min(sliced))} holds an array with its bands last as a page for each "
            'row. Write it with tifffile\'s planarconfig="contig".'
        )
    headers = {index: each for index, each in found.items() if each and each.data_bands > 1}
    if given is not None:
        if not headers:
            _no_effect("bands", "is a TIFF with several bands", len(indices), len(images))
        return given
    if earlier and headers and all(max(earlier) <= each.band_count for each in headers.values()):
        return earlier
    undecided = [index for index, each in headers.items() if each.needs_bands]
    # A stray file among ordinary ones is named as unreadable when its turn comes.
    if len(undecided) > _STRAY_SHARE * len(indices):
        raise InputError(f"{images.name(min(undecided))} {headers[min(undecided)].band_advice}.")
    return None if all(h.is_picture or h.needs_bands for h in headers.values()) else (1, 2, 3)


def _tiff_header(images: Images, index: int) -> TiffHeader | None:
    try:
        return TiffHeader.read(images.content(index)) if isinstance(images, EncodedImages) else None
    except UnreadableImage:
        return None


def _measure(images: Images, indices: list[int], first: int, bands: Bands | None) -> _Sample:
    """Goes on past the `first` images only if one of those is deep."""
    sample, values = _Sample(), 0
    for index in indices:
        is_enough = values > _VALUES_MEASURED and sample.count >= _LEAST_MEASURED
        if is_enough or (sample.count >= first and not sample.extremes):
            break
        sample.count += 1
        try:
            raster = images.raster(index, bands)
        except UnreadableImage as error:
            sample.failures.append(error)
            continue
        if raster is not None:
            values += raster.values.size
            sample.extremes += [raster.extremes()] if raster.is_deep else []
    return sample


def _kept_or_measured(earlier: Range | None, measured: Range) -> Range:
    """A trained model's range is kept if it nearly holds the values, and they fill a quarter."""
    if earlier is None:
        return measured
    low, high = ((value - earlier[0]) / (earlier[1] - earlier[0]) for value in measured)
    if low > -0.1 and high < 1.1 and high - low >= 0.24:
        return earlier
    log.warning(
        "The images' values do not suit the starting model's pixel range, so it is measured anew. "
        "To keep it, give --pixel-range {:.10g} {:.10g}.".format(*earlier)
    )
    return measured


def _no_effect(name: str, condition: str, seen: int, count: int) -> None:
    if seen == count:
        raise InputError(f"{name} has no effect, because no training image {condition}.")
    log.warning(f"{name} may have no effect: none of {seen} sampled images {condition}.")
