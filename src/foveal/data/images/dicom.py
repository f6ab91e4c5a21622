"""DICOM files, through pydicom."""

import io
import zlib
from importlib.util import find_spec
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foveal.data.images.raster import Raster, require_within_limits
from foveal.errors import first_line

DICOM_SUFFIXES = (".dcm", ".dicom")
_PLUG_INS = "pip install pylibjpeg pylibjpeg-libjpeg pylibjpeg-openjpeg"


class _Unsupported(ValueError):
    """The file may be sound."""


def is_dicom(content: bytes) -> bool:
    return content[128:132] == b"DICM"


def read_dicom(content: bytes) -> Raster:
    """Reads the first frame in the modality's units, such as Hounsfield's. Raises ValueError."""
    if find_spec("pydicom") is None:
        raise ValueError("DICOM needs a library: pip install pydicom")
    try:
        return _raster(_dataset(content))
    except _Unsupported:
        raise
    except Exception as error:  # pydicom raises nearly every kind.
        raise ValueError(f"DICOM cannot be decoded: {first_line(error).rstrip(':.')}") from error


def _dataset(content: bytes) -> Any:
    from pydicom import dcmread, filereader, uid

    file = io.BytesIO(content)
    filereader.read_preamble(file, force=True)
    meta = filereader.read_dataset(file, False, True, stop_when=lambda tag, *_: tag.group != 2)
    if meta.get("TransferSyntaxUID") == uid.DeflatedExplicitVRLittleEndian:
        _require_bounded_inflation(file)
    dataset = dcmread(io.BytesIO(content), force=True)
    if "TransferSyntaxUID" not in dataset.file_meta:  # Old files have no header to say it.
        syntaxes = {
            (True, True): uid.ImplicitVRLittleEndian,
            (False, True): uid.ExplicitVRLittleEndian,
            (False, False): uid.ExplicitVRBigEndian,
        }
        is_implicit, is_little = map(bool, dataset.original_encoding)
        dataset.file_meta.TransferSyntaxUID = syntaxes[is_implicit, is_little]
    return dataset


def _require_bounded_inflation(file: io.BytesIO) -> None:
    """pydicom inflates a whole file before it reads the image's size."""
    inflater, size = zlib.decompressobj(-zlib.MAX_WBITS), 0
    while not inflater.eof and (part := file.read(2**14)):
        size += len(inflater.decompress(part))
        require_within_limits(1, 8 * size)


def _raster(dataset: Any) -> Raster:
    from pydicom.pixels.processing import apply_color_lut

    if not any(f"{kind}PixelData" in dataset for kind in ("", "Float", "DoubleFloat")):
        raise _Unsupported("this DICOM file is damaged, or holds no image")
    bits = dataset.BitsAllocated
    require_within_limits(dataset.Rows * dataset.Columns, dataset.SamplesPerPixel * bits)
    _require_decoder(dataset.file_meta.TransferSyntaxUID)
    stored = _first_frame(dataset)
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        colours = apply_color_lut(stored, dataset)[..., :3]
        return Raster((colours >> 8 * (colours.itemsize - 1)).astype(np.uint8))
    if stored.ndim == 3:
        return Raster(stored)
    stored, is_inverted = stored[..., None], dataset.PhotometricInterpretation == "MONOCHROME1"
    values = stored * np.uint8(255) if bits == 1 else _in_modality_units(stored, dataset)
    padding = dataset.get("PixelPaddingValue")
    missing = stored == padding if isinstance(padding, int) else None
    return Raster(values, missing, is_inverted=is_inverted)


def _require_decoder(syntax: Any) -> None:
    from pydicom.pixels.decoders.base import get_decoder

    try:
        is_available = get_decoder(syntax).is_available
    except NotImplementedError:
        raise _Unsupported(f"DICOM as '{syntax.name}' is not read. Save it uncompressed") from None
    if not is_available:
        raise _Unsupported(f"DICOM as '{syntax.name}' needs a plug-in: {_PLUG_INS}")


def _first_frame(dataset: Any) -> NDArray[Any]:
    from pydicom.pixels.utils import pixel_array

    syntax = dataset.file_meta.TransferSyntaxUID
    try:
        return pixel_array(dataset, index=0)
    except RuntimeError as error:
        # Pillow counts as a decoder of JPEG, but not of its 12-bit kind.
        if "JPEG" not in syntax.name or find_spec("pylibjpeg"):
            raise
        reason = f"DICOM as '{syntax.name}' is damaged, or needs a plug-in: {_PLUG_INS}"
        raise _Unsupported(reason) from error


def _in_modality_units(stored: NDArray[Any], dataset: Any) -> NDArray[Any]:
    from pydicom.pixels.processing import apply_modality_lut

    # Enhanced files keep the rescaling with their frames.
    for name in ("PerFrameFunctionalGroupsSequence", "SharedFunctionalGroupsSequence"):
        if (groups := dataset.get(name)) and groups[0].get("PixelValueTransformationSequence"):
            dataset = groups[0].PixelValueTransformationSequence[0]
            break
    if dataset.get("ModalityLUTSequence"):
        return apply_modality_lut(stored, dataset)
    slope, intercept = dataset.get("RescaleSlope") or 1, dataset.get("RescaleIntercept") or 0
    return stored if (slope, intercept) == (1, 0) else stored * float(slope) + float(intercept)
