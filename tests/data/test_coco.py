import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from foveal import InputError
from foveal.data.problems import Problems
from foveal.tasks.referring.refcoco import read_instances, read_refer
from tests.referring_support import POLYGONS, write_refer

FILE = Path("instances.json")
LEFT, RIGHT = [0, 0, 2, 0, 2, 4, 0, 4], [4, 0, 6, 0, 6, 4, 4, 4]
# Each object's image, its sentence and the columns that its mask fills.
CLEAN = [("0.png", "cat", [0, 1, 4, 5]), ("1.png", "dog", [2]), ("1.png", "cat", [0, 1])]


@pytest.fixture
def content():
    for number in range(2):
        Image.new("RGB", (6, 4)).save(f"{number}.png")
    run_lengths = {"size": [4, 6], "counts": [8, 4, 12]}
    objects = [(0, 1, [LEFT]), (1, 5, run_lengths), (0, 1, [RIGHT]), (1, 1, [LEFT])]
    return {
        "images": [{"id": n, "file_name": f"{n}.png", "width": 6, "height": 4} for n in range(2)],
        "categories": [{"id": 1, "name": "cat"}, {"id": 5, "name": "dog"}],
        "annotations": [
            {"id": n, "image_id": image, "category_id": category, "segmentation": outline}
            for n, (image, category, outline) in enumerate(objects)
        ],
    }


def samples_of(content, problems=None):
    FILE.write_text(json.dumps(content))
    return read_instances([FILE], Problems() if problems is None else problems)["train"]


def read(content):
    samples = samples_of(content, problems := Problems())
    columns = [np.flatnonzero(samples.open(n)[1].all(0)).tolist() for n in range(len(samples))]
    sentences = [each.sentences[0] for each in samples.objects]
    return list(zip(samples.images.paths, sentences, columns, strict=True)), problems.in_full()


def respelt(value, spell):
    if isinstance(value, dict):
        return {key: respelt(item, spell) for key, item in value.items()}
    if isinstance(value, list):
        return [respelt(item, spell) for item in value]
    return spell(value) if isinstance(value, int) else value


@pytest.mark.parametrize("section", ["images", "categories", "annotations"])
@pytest.mark.parametrize("spell", [int, str, float])
def test_numbers_may_be_written_as_text_or_as_floats(content, section, spell):
    content[section] = respelt(content[section], spell)
    assert read(content) == (CLEAN, "")


@pytest.mark.parametrize("fields", [{"id": 1}, {"id": None, "iscrowd": None}, {}])
def test_every_object_is_kept_whatever_its_id(content, fields):
    for annotation in content["annotations"]:
        del annotation["id"]
        annotation |= fields
    assert read(content) == (CLEAN, "")


def test_records_that_repeat_exactly_count_once(content):
    doubled = {name: records * 2 for name, records in content.items()}
    assert samples_of(doubled).fingerprint() == samples_of(content).fingerprint()


def test_outlines_stay_as_written_since_stored_runs_hash_them(content):
    assert [each.mask.digest() for each in samples_of(content).objects[:2]] == [
        b"[[0,0,2,0,2,4,0,4],[4,0,6,0,6,4,4,4]]",
        b'[{"size":[4,6],"counts":[8,4,12]}]',
    ]


@pytest.mark.parametrize("section", ["images", "categories"])
def test_one_id_for_two_images_or_categories_is_refused(content, section):
    content[section][1]["id"] = content[section][0]["id"]
    with pytest.raises(InputError, match=f"different {section} with the id"):
        read(content)


def test_a_ref_to_an_id_of_two_annotations_is_refused(tmp_path):
    folder = write_refer(tmp_path, [POLYGONS[:1], POLYGONS[1:]]) / "refcoco"
    (folder / FILE).write_text((folder / FILE).read_text().replace('1, "image', '0, "image'))
    with pytest.raises(InputError, match="different annotations with the id 0"):
        read_refer(folder / "refs(unc).p", Problems())


def test_categories_with_one_name_are_one_category(content):
    content["categories"].append({"id": 9, "name": "cat"})
    content["annotations"][2]["category_id"] = 9
    assert read(content) == (CLEAN, "")


@pytest.mark.parametrize("size", [{}, {"width": None, "height": None}, {"width": 0, "height": 0}])
def test_a_size_that_is_not_recorded_is_that_of_the_upright_image(content, size):
    exif = Image.Exif()
    exif[0x112] = 6
    Image.new("RGB", (4, 6)).save("0.png", exif=exif)
    content["images"] = [{"id": n, "file_name": f"{n}.png", **size} for n in range(2)]
    assert read(content) == (CLEAN, "")
    Path("0.png").unlink()
    found, notice = read(content)
    assert found == CLEAN[1:]
    assert "0.png: it cannot be read" in notice


def test_a_polygon_needs_no_list_around_it(content):
    content["annotations"][0]["segmentation"] = LEFT
    assert read(content) == (CLEAN, "")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"image_id": 9}, "the image_id 9"),
        ({"image_id": None}, "no image_id"),
        ({"category_id": 9}, "the category_id 9"),
        ({"category_id": None}, "no category_id"),
        ({"segmentation": None, "bbox": [0, 0, 2, 4]}, "no outline"),
        ({"segmentation": [[None, *LEFT[1:]]]}, "an outline that is neither"),
        ({"segmentation": "123456"}, "an outline that is neither"),
    ],
)
def test_an_annotation_that_cannot_be_used_is_named_and_left_out(content, fields, cause):
    content["annotations"][3] |= fields
    found, notice = read(content)
    assert found == CLEAN[:2]
    assert f"annotation 3 has {cause}" in notice


@pytest.mark.parametrize("outline", [None, [], [[]]])
def test_a_file_of_boxes_is_refused_for_that(content, outline):
    for annotation in content["annotations"]:
        annotation |= {"segmentation": outline, "bbox": [0, 0, 2, 4]}
    with pytest.raises(InputError, match=r"holds boxes.*segmentation cannot train"):
        read(content)


@pytest.mark.parametrize("records", [None, {"a": 1}, [None]])
def test_a_section_that_is_no_list_of_objects_is_named(content, records):
    with pytest.raises(InputError, match="does not hold COCO's instances: 'images'"):
        read(content | {"images": records})
