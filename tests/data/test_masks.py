import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco
from pycocotools.coco import COCO

from foveal import InputError
from foveal.data.config import AugmentConfig, Preprocessing
from foveal.data.images.masks import MaskFile
from foveal.data.loading.dataset import Request
from foveal.data.splits import cut_validation, split_to_score
from foveal.models.text import fetch_tokenizer
from foveal.rng import derive_each
from foveal.tasks.referring.dataset import ObjectDataset, can_mirror, tokenize
from tests.referring_support import POLYGONS, WORDS, coco_file, write_mask_table, write_refer
from tests.support import reader_of

pytestmark = pytest.mark.filterwarnings("ignore:__array__")
BOX = np.pad(np.ones((4, 6), bool), ((2, 6), (1, 9)))


def read(path, **config):
    return reader_of("referring", **config).splits(str(path))


def test_polygons_and_both_kinds_of_run_lengths_equal_pycocotools(tmp_path):
    packed = coco.merge(coco.frPyObjects(POLYGONS[1:], 20, 30))
    outlines = [
        POLYGONS,
        {"size": [20, 30], "counts": [45, 10, 300, 100, 145]},
        packed | {"counts": packed["counts"].decode()},
    ]
    objects = read(write_refer(tmp_path, outlines))["train"]
    theirs = COCO(tmp_path / "refcoco/instances.json")
    for number in range(3):
        expected = theirs.annToMask(theirs.anns[number])
        assert expected.any()
        np.testing.assert_array_equal(objects.open(number)[1], expected)


@pytest.mark.parametrize("part", [[1, 1, 9, 9], [], [0, 0, 1e12, 0, 5, 5]])
def test_a_part_that_cannot_be_drawn_is_dropped_with_a_notice(tmp_path, part):
    found = reader_of("referring").find(str(write_refer(tmp_path, [[part, *POLYGONS]])))
    expected = coco.decode(coco.merge(coco.frPyObjects(POLYGONS, 20, 30)))
    np.testing.assert_array_equal(found.splits["train"].open(0)[1], expected)
    assert "annotation 0 has a polygon" in found.problems[0].reason


def test_every_refer_data_set_and_split_can_be_named(tmp_path):
    write_refer(tmp_path, [POLYGONS], ("train", "val", "testA", "testB"))
    write_refer(tmp_path, [POLYGONS], ("train", "val", "test"), "refcocog", "umd")
    write_refer(tmp_path, [POLYGONS], ("train", "val"), "refcocog", "google")
    with pytest.raises(InputError, match="several data sets"):
        read(tmp_path)
    assert list(splits := read(tmp_path / "refcoco")) == ["train", "val", "testA", "testB"]
    assert split_to_score(splits, "testa") is splits["testA"]
    assert list(read(tmp_path / "refcocog")) == ["train", "val", "test"]
    assert list(read(tmp_path / "refcocog/refs(google).p")) == ["train", "val"]


def test_python_2s_pickles_are_read_and_no_pickle_runs_code(tmp_path):
    refs = write_refer(tmp_path, [POLYGONS]) / "refcoco/refs(unc).p"
    refs.write_bytes(
        b"(l(dS'ann_id'\nI0\nsS'split'\nS'train'\nsS'sentences'\n(l(dS'sent'\nS'caf\\xc3\\xa9'\nsasa."
    )
    assert read(tmp_path)["train"].objects[0].sentences == ("café",)

    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "touched",)

    refs.write_bytes(pickle.dumps([Touch()]))
    with pytest.raises(InputError, match="it would run"):
        read(tmp_path)
    assert not (tmp_path / "touched").exists()


def test_a_coco_category_refers_to_all_its_instances(tmp_path):
    (tmp_path / "annotations").mkdir()
    for split in ("train2017", "val2017"):
        (tmp_path / split).mkdir()
        Image.new("RGB", (30, 20)).save(tmp_path / split / "a.jpg")
        content = json.dumps(coco_file([POLYGONS[:1], POLYGONS[:1], POLYGONS[1:]]))
        (tmp_path / f"annotations/instances_{split}.json").write_text(content)
    val = read(tmp_path)["val"]
    assert [each.sentences for each in val.objects] == [("cat",), ("hot dog",)]
    expected = coco.decode(coco.merge(coco.frPyObjects(POLYGONS, 20, 30)))
    np.testing.assert_array_equal(val.open(0)[1], expected)
    for config in ({"categories": ["hot dog"]}, {"exclude_categories": ["cat"]}):
        assert [each.category for each in read(tmp_path, **config)["val"].objects] == ["hot dog"]
    with pytest.raises(InputError, match="Did you mean 'hot dog'"):
        read(tmp_path, categories=["hotdog"])


def with_palette(indices, colours, **options):
    image = Image.fromarray(indices.astype(np.uint8))
    image.putpalette(colours)
    image.info |= options
    return image


MASKS = {
    "0/1": Image.fromarray(BOX.astype(np.uint8)),
    "0/255": Image.fromarray(BOX * np.uint8(255)),
    "labels and 255": Image.fromarray(np.where(np.arange(16) > 1, BOX, BOX * 255).astype(np.uint8)),
    "one bit": Image.fromarray(BOX),
    "16 bits": Image.fromarray(BOX * np.uint16(65535)),
    "colour": Image.fromarray(BOX[..., None] * np.uint8([0, 128, 0])),
    "palette": with_palette(BOX, [0, 0, 0, 128, 0, 0]),
    "palette, black last": with_palette(~BOX, [255, 255, 255, 0, 0, 0]),
    "palette without black": with_palette(BOX, [68, 1, 84, 253, 231, 36]),
    "palette with transparency": with_palette(BOX, [9, 9, 9, 200, 0, 0], transparency=0),
    "alpha alone": Image.fromarray(BOX[..., None] * np.uint8([0, 0, 0, 255])),
    "opaque": Image.fromarray(BOX * np.uint8(255)).convert("RGBA"),
}


@pytest.mark.parametrize("kind", MASKS)
def test_every_kind_of_png_gives_the_same_mask(kind):
    MASKS[kind].save("mask.png")
    np.testing.assert_array_equal(MaskFile(Path("mask.png")).open(), BOX)


@pytest.mark.parametrize("is_drawn_upright", [True, False])
def test_a_mask_lines_up_with_a_photo_that_the_camera_turned(is_drawn_upright):
    stored, exif = np.rot90(BOX), Image.Exif()
    exif[0x112] = 6
    Image.fromarray(stored).convert("RGB").save("a.png", exif=exif)
    Image.fromarray(BOX if is_drawn_upright else stored).save("m.png")
    Path("t.jsonl").write_text('{"image": "a.png", "text": ["x", "y"], "mask": "m.png"}')
    objects = read("t.jsonl")["train"]
    image, mask = objects.open(0)
    np.testing.assert_array_equal(mask, BOX)
    np.testing.assert_array_equal(np.asarray(image)[..., 0] > 0, BOX)
    assert objects.objects[0].sentences == ("x", "y")


def test_a_mask_of_another_size_and_an_empty_sentence_are_refused(tmp_path):
    table = write_mask_table(tmp_path)
    table.write_text(table.read_text().replace("top dog", " ", 1))
    Image.fromarray(BOX).save(tmp_path / "3-cat.png")
    with pytest.raises(
        InputError, match=r"(?s)line 4 has an empty.*3-cat.png: the mask is 16 x 12"
    ):
        read(table)


def test_long_sentences_keep_their_end_token_and_any_language_goes(text_encoder):
    tokenizer = fetch_tokenizer(str(text_encoder), 5)
    batch = tokenize(tokenizer, ["the left box " * 300, "猫", "Cat"])
    assert [[WORDS[i] for i in row] for row in batch["token_ids"]] == [
        ["[CLS]", "the", "left", "box", "[SEP]"],
        ["[CLS]", "[UNK]", "[SEP]", "[PAD]", "[PAD]"],
        ["[CLS]", "cat", "[SEP]", "[PAD]", "[PAD]"],
    ]
    assert batch["attention_mask"].sum(1).tolist() == [5, 3, 3]


def test_training_draws_a_sentence_and_a_scale_and_never_flips_under_left(tmp_path, text_encoder):
    objects = read(write_mask_table(tmp_path))["train"]
    augment = AugmentConfig(crop="none", flip=1, scales=(24, 40))
    source = ObjectDataset(objects, Preprocessing(), fetch_tokenizer(str(text_encoder), 6), augment)
    keys = derive_each(0, "test", np.arange(40))
    for step_key, size in enumerate((24, 40)):
        batch = source.load(Request(np.zeros(40, np.int64), keys, step_key)).batch
        assert batch["mask"].shape == batch["image"].shape[:3] == (40, size, size)
        says_left = (batch["token_ids"] == WORDS.index("left")).any(1)
        assert 10 < says_left.sum() < 30
        assert batch["mask"][:, -1, 0].tolist() == says_left.tolist()
        assert batch["image"][..., 0][batch["mask"]].float().mean() > 230


def test_sentences_that_a_mirror_would_make_false_are_known():
    sided = [
        "LEFTMOST cow",
        "guy on rt",
        "rigth dog",
        "letf",
        "sixth from end",
        "donut at 3 oclock",
        "chat à gauche",
        "左",
    ]
    assert not any(map(can_mirror, sided))
    assert all(map(can_mirror, ["the man in red", "top shelf", "nearest zebra"]))


def test_a_photos_objects_stay_on_one_side_of_a_cut(tmp_path):
    train, val = cut_validation(read(write_mask_table(tmp_path, 10))["train"], 0.4)
    assert (len(train.objects), len(val.objects)) == (6, 4)
    assert not set(train.images.paths) & set(val.images.paths)


def test_in_a_generated_scene_only_the_words_can_decide():
    splits = read("builtin:shapes")
    assert not set(splits["train"].images.numbers) & set(splits["test"].images.numbers)
    scenes = splits["val"]
    for first in range(0, len(scenes), 4):
        objects = scenes.objects[first : first + 4]
        assert len({text for each in objects for text in each.sentences}) == 12
        assert len({each.category for each in objects}) == 2
        image, masks = scenes.open(first)[0], [each.mask.open() for each in objects]
        assert np.sum(masks, 0).max() == 1
        assert len({tuple(np.unique(np.asarray(image)[m], axis=0).flat) for m in masks}) == 2
        for each, mask in zip(objects, masks, strict=True):
            if "left" in each.sentences[0]:
                assert not mask[:, 48:].any()
