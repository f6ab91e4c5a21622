"""TIFFs that are more than pictures: many bands, deep values, or a value for no data."""

import io
import logging
import re
import warnings
from contextlib import suppress
from importlib.util import find_spec
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, TiffImagePlugin

from foveal.data.config import Bands
from foveal.data.images.full_depth import stored_values
from foveal.data.images.raster import Raster, opacity_of, require_within_limits

_TAG = ExifTags.Base
_GDAL_NODATA = 42113
_MIN_IS_WHITE, _MIN_IS_BLACK, _RGB = 0, 1, 2
_PREMULTIPLIED, _STRAIGHT = 1, 2
_NARROWEST_FRAME = 24

# Both log what they then raise, which without a handler would be printed for each file.
for _name in ("tifffile", TiffImagePlugin.__name__):
    logging.getLogger(_name).addHandler(logging.NullHandler())


class TiffHeader(NamedTuple):
    """The first page of a grey, RGB or many-band TIFF."""

    size: tuple[int, int]
    """Width and height, before rotation."""
    orientation: int
    photometric: int
    band_count: int
    bits: int
    kind: str
    """NumPy's letter for the values' type."""
    is_big_endian: bool
    is_planar: bool
    alpha: int | None
    """The band that is tagged as alpha, counted from 1."""
    is_premultiplied: bool
    no_data: float | None
    is_sliced: bool
    """Whether tifffile, told nothing, wrote (rows, columns, bands) as a page for each row."""

    @classmethod
    def read(cls, content: bytes) -> Self | None:
        """None for any other file, and for a damaged one. It needs no tifffile."""
        if not content.startswith(tuple(TiffImagePlugin.PREFIXES)):
            return None
        with suppress(Exception), warnings.catch_warnings(action="ignore"):
            tags = _first_directory(content)
            photometric = tags.get(_TAG.PhotometricInterpretation, _MIN_IS_WHITE)
            count, extras = int(tags.get(_TAG.SamplesPerPixel, 1)), tags.get(_TAG.ExtraSamples, ())
            roles = dict(enumerate(extras, count - len(extras) + 1))
            alpha = next((n for n in roles if roles[n] in (_PREMULTIPLIED, _STRAIGHT)), None)
            header = cls(
                size=(int(tags[_TAG.ImageWidth]), int(tags[_TAG.ImageLength])),
                orientation=tags.get(_TAG.Orientation, 1),
                photometric=photometric,
                band_count=count,
                bits=int(max(tags.get(_TAG.BitsPerSample, (1,)))),
                kind={1: "u", 2: "i", 3: "f"}[tags.get(_TAG.SampleFormat, (1,))[0]],
                is_big_endian=tags.prefix == TiffImagePlugin.MM,
                is_planar=count > 1 and tags.get(_TAG.PlanarConfiguration) == 2,
                alpha=alpha,
                is_premultiplied=roles.get(alpha or 0) == _PREMULTIPLIED,
                no_data=_number(tags.get(_GDAL_NODATA, "")),
                is_sliced=count == 1 and _has_bands_last(str(tags.get(_TAG.ImageDescription))),
            )
            if photometric in (_MIN_IS_WHITE, _MIN_IS_BLACK, _RGB) and min(*header.size, count) > 0:
                return header
        return None

    @property
    def data_bands(self) -> int:
        return self.band_count - (self.alpha is not None)

    @property
    def is_picture(self) -> bool:
        """Whether it is grey or RGB, with no further band but alpha."""
        return self.data_bands == (3 if self.photometric == _RGB else 1)

    @property
    def needs_bands(self) -> bool:
        """Whether only the user can say which bands to read."""
        return self.data_bands not in ((3, 4) if self.photometric == _RGB else (1, 3))

    @property
    def band_advice(self) -> str:
        example = "4 3 2" if self.band_count > 3 else "1"
        return f"has {self.band_count} bands. Choose three or one, as in --bands {example}"

    def is_ordinary(self, bands: Bands | None) -> bool:
        """Whether it is an 8-bit picture that is wanted as it is."""
        is_shallow = self.bits <= 8 and self.kind == "u"
        return is_shallow and self.is_picture and self.chosen(bands) == self.chosen(None)

    def chosen(self, bands: Bands | None) -> Bands:
        if self.data_bands == 1:
            return (1,)
        if bands is None and self.needs_bands:
            raise ValueError(f"it {self.band_advice}")
        if bands is not None and max(bands) > self.band_count:
            raise ValueError(f"it has {self.band_count} bands, and --bands asks for {max(bands)}")
        return bands or (1, 2, 3)


def read_tiff(
    content: bytes, header: TiffHeader, bands: Bands | None, opened: Image.Image | None
) -> Raster:
    """Reads through Pillow, if that has `opened` it and gets these bands right, else tifffile."""
    require_within_limits(header.size[0] * header.size[1], header.band_count * header.bits)
    chosen = header.chosen(bands)
    alpha_band = None if header.alpha in chosen else header.alpha
    if opened is not None and _pillow_suffices(opened, header, max(*chosen, alpha_band or 1)):
        # Pillow rotates it, and takes no notice of the sign of 8 and 32 bits.
        values, orientation = stored_values(opened, content), 1
        values = values.astype(f"{header.kind}{values.itemsize}", copy=False)
    else:
        values, orientation = _read_with_tifffile(content), header.orientation
    alpha = None if alpha_band is None else values[..., [alpha_band - 1]]
    values = values[..., [band - 1 for band in chosen]]
    missing = None
    if header.no_data is not None and values.dtype != np.uint8:
        with np.errstate(over="ignore"):
            missing = values == header.no_data
    if alpha is not None and header.is_premultiplied:
        values = (values / np.maximum(opacity_of(alpha), 1e-6)).astype(values.dtype)
    return Raster(values, missing, alpha, header.photometric == _MIN_IS_WHITE, orientation)


def _pillow_suffices(opened: Image.Image, header: TiffHeader, last_band: int) -> bool:
    """It is preferred because it needs no extra, and brings its own codecs."""
    is_misread = header.is_premultiplied or (header.is_planar and header.bits > 8)
    # Its libtiff path swaps the bytes of signed and float values twice.
    is_swapped = header.is_big_endian and header.kind != "u" and opened.info["compression"] != "raw"
    return last_band <= len(opened.getbands()) and not (is_misread or is_swapped)


def _read_with_tifffile(content: bytes) -> NDArray[Any]:
    if find_spec("tifffile") is None:
        raise ValueError("a TIFF with such bands needs a library: pip install tifffile")
    import tifffile

    with tifffile.TiffFile(io.BytesIO(content)) as file:
        page = file.pages.first
        for shape in (page.shaped, page.chunks):  # A tile may be larger than its image.
            require_within_limits(1, int(np.prod(shape, dtype=object)) * page.bitspersample)
        try:
            planes = page.asarray(squeeze=False, maxworkers=1)
        except (ValueError, ImportError, NotImplementedError) as error:
            if "imagecodecs" not in str(error) and not isinstance(error, ImportError):
                raise
            raise ValueError("its compression needs a plug-in: pip install imagecodecs") from error
    # Its axes are planes, depth, rows, columns and interleaved bands.
    return np.moveaxis(planes[:, 0], 0, 2).reshape(*planes.shape[2:4], -1)


def _first_directory(content: bytes) -> TiffImagePlugin.ImageFileDirectory_v2:
    is_big_tiff = content[2] == 43
    tags = TiffImagePlugin.ImageFileDirectory_v2(content[: 16 if is_big_tiff else 8])
    file = io.BytesIO(content)
    file.seek(tags.next)
    tags.load(file)
    return tags


def _has_bands_last(description: str) -> bool:
    shape = re.match(r'{"shape": \[(\d+), (\d+), (\d+)\]', description)
    rows, columns, bands = map(int, shape.groups()) if shape else (0, 0, 0)
    return 1 < bands < min(rows, columns, _NARROWEST_FRAME)


def _number(text: str) -> float | None:
    try:
        return float(text.replace(",", "."))
    except ValueError:
        return None
