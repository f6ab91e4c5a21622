import shutil
import unicodedata
from pathlib import Path

import numpy as np
import pytest

from foveal.data.splits import cut_validation
from foveal.errors import InputError
from foveal.tasks.classification.data import match_classes
from tests.support import reader_of, write_class_folders, write_idx


def counts(root):
    return {name: samples.counts() for name, samples in reader_of().splits(str(root)).items()}


def test_split_folders_are_found_in_any_spelling(tmp_path):
    for split in ("Train", "VALID", "test"):
        write_class_folders(tmp_path / split, {"a": 2, "b": 1})
    assert counts(tmp_path) == {name: {"a": 2, "b": 1} for name in ("train", "val", "test")}


def test_clutter_is_ignored_and_each_image_is_found_once(tmp_path, caplog):
    write_class_folders(tmp_path, {"a": 2, "b": 1, "a/deeper": 1, "empty": 0, "__MACOSX": 1})
    write_class_folders(tmp_path, {".ipynb_checkpoints": 1, "a/.thumbs": 1})
    write_class_folders(tmp_path, {"b": 1}, suffix=".JPG")
    for name in ("README.md", "a/._0.png", "a/Thumbs.db"):
        (tmp_path / name).write_text("clutter")
    (tmp_path / "a" / "loop").symlink_to(tmp_path)
    (tmp_path / "a" / "other").symlink_to(tmp_path / "b")
    (tmp_path / "a" / "again.png").symlink_to(tmp_path / "a" / "0.png")
    assert counts(tmp_path) == {"train": {"a": 3, "b": 2}}
    assert "empty: this class folder holds no images" in caplog.text


def test_a_folder_of_links_to_images_elsewhere_is_read(tmp_path):
    store = write_class_folders(tmp_path / "store", {"x": 3})
    for name, index in [("a", 0), ("a", 1), ("b", 2)]:
        (tmp_path / "view" / name).mkdir(parents=True, exist_ok=True)
        (tmp_path / "view" / name / f"{index}.png").symlink_to(store / "x" / f"{index}.png")
    assert counts(tmp_path / "view") == {"train": {"a": 2, "b": 1}}


def test_a_flat_validation_folder_is_refused(tmp_path):
    write_class_folders(tmp_path, {"train/a": 1, "train/b": 1, "val": 2})
    with pytest.raises(InputError, match="none in a class folder"):
        reader_of().splits(str(tmp_path))


def test_classes_match_by_name_in_either_unicode_form(tmp_path, caplog):
    write_class_folders(tmp_path, {unicodedata.normalize("NFD", "é"): 1, "10": 2, "new": 1})
    matched = match_classes(reader_of().splits(str(tmp_path))["train"], ["é", "2", "10"])
    assert matched.labels.tolist() == [2, 2, 0]
    assert "these classes: new" in caplog.text


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_idx_files_are_read_in_place(tmp_path, suffix):
    pixels = np.random.default_rng(0).integers(256, size=(3, 5, 4))
    for split in ("train", "t10k"):
        write_idx(tmp_path / f"{split}-images-idx3-ubyte{suffix}", pixels)
        write_idx(tmp_path / f"{split}-labels-idx1-ubyte{suffix}", np.array([2, 10, 2]))
    splits = reader_of().splits(str(tmp_path))
    assert splits.keys() == {"train", "test"}
    assert [splits["test"].classes[label] for label in splits["test"].labels] == ["2", "10", "2"]
    assert np.array_equal(np.asarray(splits["train"].images.open(1))[..., 2], pixels[1])


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_an_idx_file_cut_anywhere_is_refused(tmp_path, suffix):
    images = tmp_path / f"train-images-idx3-ubyte{suffix}"
    write_idx(images, np.zeros((2, 3, 3)))
    write_idx(tmp_path / "train-labels-idx1-ubyte", np.array([0, 1]))
    content = images.read_bytes()
    for length in range(len(content)):
        images.write_bytes(content[:length])
        with pytest.raises(InputError, match="train-images"):
            reader_of().splits(str(tmp_path))


def test_the_cut_is_stratified_ignores_order_and_keeps_copies_together(tmp_path):
    write_class_folders(tmp_path, {"a": 20, "b": 10, "lonely": 1})
    for index in range(10):
        shutil.copy(tmp_path / "b" / f"{index}.png", tmp_path / "b" / f"copy{index}.png")
    samples = reader_of().splits(str(tmp_path))["train"]

    def names(part):
        return {part.images.name(index) for index in range(len(part))}

    train, val = cut_validation(samples, 0.2)
    assert val.counts() == {"a": 4, "b": 4, "lonely": 0}
    contents = [{Path(name).read_bytes() for name in names(part)} for part in (train, val)]
    assert not contents[0] & contents[1]
    reversed_val = cut_validation(samples.take(np.arange(len(samples))[::-1]), 0.2)[1]
    assert names(reversed_val) == names(val)


def test_a_class_may_be_called_training(tmp_path):
    write_class_folders(tmp_path, {"eating": 1, "training": 2})
    assert counts(tmp_path) == {"train": {"eating": 1, "training": 2}}


def test_a_test_folder_without_labels_does_not_stop_training(tmp_path):
    write_class_folders(tmp_path, {"train/a": 1, "train/b": 1, "test/unknown": 0})
    assert counts(tmp_path).keys() == {"train"}
