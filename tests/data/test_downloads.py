"""Data as it is downloaded gives its right result, or a refusal with a command that works."""

import json
import shlex
from pathlib import Path

import numpy as np
import pytest

import foveal
from tests.data import downloads


def each(count, *names):
    return dict.fromkeys(names, count)


SYNSETS, BIRDS = ("n01", "n02", "n03"), ("001.Gull", "002.Tern", "003.Wren")
PETS, PLANES = ("cat", "dog"), ("A320", "Cessna 172", "Falcon 900")

# case: (the classes of each split, what must be said)
CASES = {
    "folders_and_val_table": ({"train": each(6, *PETS), "val": each(2, *PETS)}, []),
    "oxford_pets": ({"train": each(12, "0", "255"), "test": each(6, "0", "255")}, []),
    "masks_beside_images": ({"train": each(4, "benign", "malignant")}, ["8 masks"]),
    "twelve_bit_in_16": ({"train": each(4, "bar", "plain")}, []),
    "float_tiff": ({"train": each(4, "cold", "warm")}, ["nodata.tif"]),
    "gbk_table": ({"train": each(4, "狗", "猫")}, ["gb18030", "--encoding"]),
    "gbk_zip": ({"train": each(4, "狗", "猫")}, ["gb18030", "--encoding"]),
    "space_separated_labels": (
        {"train": each(3, "healthy", "rust", "scab", "scab rust")},
        ["--label-separator ' '"],
    ),
    "group_leak": ({"train": each(40, "mel", "nv")}, ["patient_id"]),
    "coco_repeated_annotation_ids": ({"train": {"box": 3}}, []),
    "tiny_imagenet": ({"train": each(5, *SYNSETS), "val": each(2, *SYNSETS)}, ["6 images"]),
    "imagenet_kaggle": (
        {"train": each(4, *SYNSETS), "val": each(2, *SYNSETS)},
        ["6 images", "LOC_sample_submission.csv"],
    ),
    "cub200": ({"train": each(4, *BIRDS), "test": each(2, *BIRDS)}, ["train_test_split.txt"]),
    "wrapper_folder": ({"train": each(4, "beagle", "husky", "pug")}, []),
    "label_with_spaces": (
        {"train": each(4, *PLANES), "val": each(2, *PLANES), "test": each(2, *PLANES)},
        [],
    ),
    "uncertain_flags": (
        {"train": {"Edema": 3, "Fracture": 4}, "val": each(2, "Edema", "Fracture")},
        ["-1 or a blank cell", "not Sex, Age, View"],
    ),
    "tar_per_class": ({"train": each(4, *SYNSETS)}, []),
    "roboflow_classes": (
        {"train": each(4, *PETS), "val": each(2, *PETS), "test": each(2, *PETS)},
        [],
    ),
}
TASKS = {"coco_repeated_annotation_ids": "referring", "oxford_pets": "segmentation"}


@pytest.fixture
def check(cli):
    def run(case, *flags):
        if not Path(case).exists():
            getattr(downloads, case)(Path(case))
        outcome = cli("check", case, "--json", *flags)
        return outcome, json.loads(outcome.out or "{}")

    return run


@pytest.mark.parametrize("case", CASES)
def test_a_download_is_read_as_it_is_meant(check, case):
    splits, said = CASES[case]
    outcome, found = check(case)
    assert (outcome.status, found["splits"]) == (0, splits)
    assert found["task"] == TASKS.get(case, "classification")
    text = outcome.err + str(found["problems"])
    assert [words for words in said if words not in text] == []
    assert said or not (outcome.err or found["problems"])


def test_the_refusal_of_labels_in_names_gives_a_flag_that_works(check):
    refused, _ = check("label_in_file_name")
    assert refused.status == 2
    flag = shlex.split(refused.err[refused.err.index("--label-pattern") :])
    outcome, found = check("label_in_file_name", *flag)
    assert (outcome.status, found["splits"]) == (0, {"train": each(6, *PETS)})
    assert "sampleSubmission.csv" in str(found["problems"])


def test_the_pets_give_their_breeds_on_request(check):
    _, found = check("oxford_pets", "--task", "classification")
    assert found["splits"] == {"train": each(4, *"123"), "test": each(2, *"123")}
    assert "18 masks" in str(found["problems"])


def test_labels_with_spaces_between_them(check):
    _, found = check("space_separated_labels", "--label-separator", " ")
    assert found["splits"] == {"train": {"healthy": 3, "rust": 6, "scab": 6}}


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        ("xlsx_labels", "labels.xlsx cannot be read"),
        ("dicom_folders", "DICOM"),
        ("multiband_tiff", "13 bands. Choose three or one, as in --bands 4 3 2"),
    ],
)
def test_a_refusal_names_its_cause(check, case, cause):
    outcome, _ = check(case)
    assert outcome.status == 2
    assert cause in outcome.err


def test_chosen_bands_are_read(check):
    outcome, found = check("multiband_tiff", "--bands", 4, 3, 2)
    assert (outcome.status, found["splits"]) == (0, {"train": each(4, "field", "lake")})


def read(case, check, pattern):
    pixel_range = check(case)[1]["pixel_range"]
    files = sorted(Path(case).glob(pattern))
    return [np.asarray(foveal.read_image(file, pixel_range=pixel_range)) for file in files]


def test_twelve_bits_keep_their_contrast_under_one_range(check):
    tops = [image.max() for image in read("twelve_bit_in_16", check, "bar/*")]
    assert tops == [255, 255, round(1023 / 4095 * 255), round(255 / 4095 * 255)]


def test_a_warmer_picture_never_reads_darker(check):
    means = [image.mean() for image in read("float_tiff", check, "*/*.tif")]
    assert means == sorted(set(means))
    assert len(np.unique(read("float_tiff", check, "nodata.tif"))) >= 255 // 3  # 1 of a top of 3.
