"""DICOM files, written by pydicom."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import foveal
from foveal.data.images import raster
from tests.support import TINY

pydicom = pytest.importorskip("pydicom")

RAMP = np.array([[0, 819, 4095]], np.uint16)
COLOURS = np.random.default_rng(0).integers(256, size=(4, 6, 3), dtype=np.uint8)


def dataset_of(values, photometric="MONOCHROME2", **elements):
    dataset = pydicom.Dataset()
    dataset.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    dataset.set_pixel_data(values, photometric, 8 * values.itemsize)
    dataset.update(elements)
    return dataset


def saved(dataset, path="a.dcm"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return path


def grey(path, pixel_range=None):
    return foveal.read_image(path, pixel_range=pixel_range)[0, :, 0].tolist()


@pytest.mark.parametrize("name", ["a.dcm", "IM0001", "a.png"])
def test_twelve_bits_keep_their_contrast_under_any_name(name):
    assert grey(saved(dataset_of(RAMP), name)) == [0, 51, 255]


def test_values_are_in_the_modalitys_units():
    stored = np.array([[-30, 420, 460, 620, 2000]], np.int16)
    scan = dataset_of(stored, RescaleSlope=2, RescaleIntercept=-1000)
    assert grey(saved(scan), (-160, 240)) == [0, 0, 51, 255, 255]
    transform, group = pydicom.Dataset(), pydicom.Dataset()
    transform.RescaleSlope, transform.RescaleIntercept = 2, -1000
    group.PixelValueTransformationSequence = [transform]
    enhanced = dataset_of(stored, SharedFunctionalGroupsSequence=[group])
    assert grey(saved(enhanced), (-160, 240)) == [0, 0, 51, 255, 255]


def test_monochrome1_is_inverted():
    assert grey(saved(dataset_of(RAMP, "MONOCHROME1"))) == [255, 204, 0]
    assert grey(saved(dataset_of(np.uint8([[0, 55]]), "MONOCHROME1")), (0, 9)) == [255, 200]


def test_padding_is_black_and_not_measured():
    scan = dataset_of(np.int16([[-2000, 0, 819, 4095]]), PixelPaddingValue=-2000)
    scan["PixelPaddingValue"].VR = "SS"
    assert grey(saved(scan)) == [0, 0, 51, 255]


def test_colour_and_the_first_frame():
    frames = dataset_of(np.stack([COLOURS, ~COLOURS]), "RGB")
    assert np.array_equal(foveal.read_image(saved(frames)), COLOURS)
    frames.compress(pydicom.uid.RLELossless)
    assert np.array_equal(foveal.read_image(saved(frames)), COLOURS)
    luma_and_chroma = np.asarray(Image.fromarray(COLOURS).convert("YCbCr"))
    found = foveal.read_image(saved(dataset_of(luma_and_chroma, "YBR_FULL")))
    np.testing.assert_allclose(found.astype(int), COLOURS, atol=3)


def test_a_file_with_no_signature_is_known_by_its_suffix():
    dataset = dataset_of(RAMP)
    del dataset.file_meta
    dataset.save_as("old.DICOM", implicit_vr=True)
    assert grey("old.DICOM") == [0, 51, 255]


def test_a_missing_plug_in_is_named():
    dataset = dataset_of(RAMP, PixelData=pydicom.encaps.encapsulate([b"\xff\xd8"]))
    dataset.file_meta.TransferSyntaxUID = pydicom.uid.JPEGLosslessSV1
    with pytest.raises(foveal.InputError, match=r"JPEG Lossless.*pip install pylibjpeg"):
        foveal.read_image(saved(dataset))


def test_a_missing_extra_is_named(monkeypatch, cli):
    for name in ("normal", "sick"):
        saved(dataset_of(RAMP), f"data/{name}/0.dcm")
    monkeypatch.setitem(sys.modules, "pydicom", None)
    for done in (cli("check", "data"), cli("train", "--data", "data")):
        assert done.status == 2
        assert "DICOM needs a library: pip install pydicom" in " ".join(done.err.split())


def test_limits_hold_before_anything_is_decoded(monkeypatch):
    with pytest.raises(foveal.InputError, match="limit of 500,000,000 pixels"):
        foveal.read_image(saved(dataset_of(RAMP, Rows=30_000, Columns=30_000)))
    deflated = dataset_of(np.zeros((300, 300), np.uint8), Rows=1)
    deflated.file_meta.TransferSyntaxUID = pydicom.uid.DeflatedExplicitVRLittleEndian
    monkeypatch.setattr(raster, "IMAGE_BYTES", 50_000)
    with pytest.raises(foveal.InputError, match="the limit is"):
        foveal.read_image(saved(deflated))


def test_damaged_dicom_folders_are_refused_as_dicom(cli):
    rng = np.random.default_rng(0)
    for name in ("normal", "sick"):
        Path("data", name).mkdir(parents=True)
        for number in range(3):
            Path("data", name, f"{number}.dcm").write_bytes(bytes(128) + b"DICM" + rng.bytes(64))
    for done in (cli("check", "data"), cli("train", "--data", "data")):
        assert (done.status, "DICOM" in done.err) == (2, True)


def test_dicom_folders_train_in_one_range(cli):
    rng = np.random.default_rng(0)
    for name, top in (("normal", 1200), ("sick", 2025)):
        for number in range(3):
            stored = rng.integers(24, top, (48, 48)).astype(np.uint16)
            saved(dataset_of(stored, RescaleIntercept=-1024), f"data/{name}/{number}.dcm")
    found = json.loads(cli("check", "data", "--json").out)
    assert found["splits"] == {"train": {"normal": 3, "sick": 3}}
    run = foveal.train(**TINY, data="data", steps=1)
    assert run.settings["pixel_range"] == found["pixel_range"] == [-1000, 1000]
    assert not any(each.error for each in foveal.load(run).predict("data"))
