import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from foveal import InputError
from foveal.config.task_choice import task_of_data
from foveal.data.reader import open_reader
from foveal.data.splits import cut_validation
from foveal.registry import get_spec
from foveal.tasks.regression.numbers import parse_column
from foveal.tasks.regression.scaling import Scaling
from tests.support import write_class_folders
from tests.tasks.cases.regression import write_shades


def write_images(*names):
    for shade, name in enumerate(names):
        Path("data", name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 4), 20 * shade).save(Path("data", name))


def write_table(text, name="labels.csv"):
    write_images("a.png", "b.png", "c.png")
    Path("data", name).write_text(text.replace(" / ", "\n"))
    return f"data/{name}"


def read(data="data", **fields):
    """The targets of each training image, their names, and the problems."""
    found = open_reader(get_spec("regression"), fields).find(str(data))
    train = found.splits["train"]
    values = {Path(train.images.name(n)).name: row for n, row in enumerate(train.targets.tolist())}
    return values, train.names, [str(problem) for problem in found.problems]


@pytest.mark.parametrize(
    ("text", "task", "is_offered"),
    [
        ("image,price / a.png,1.5 / b.png,2 / c.png,3", "regression", False),
        ("image,label / a.png,1 / b.png,2 / c.png,0.25", "regression", False),
        ("image;label / a.png;1,5 / b.png;2 / c.png;3", "regression", False),
        ("a.png,1.5 / b.png,2 / c.png,3", "regression", False),
        ("image,u,v / a.png,1,9 / b.png,2,8 / c.png,3,7", "regression", False),
        ("image,age,sex / a.png,31,0 / b.png,2,1 / c.png,70,0", "regression", False),
        ("image,x,y / a.png,0.5,0.2 / b.png,0.7,0 / c.png,0.1,1", "regression", False),
        ("image,label / a.png,NA / b.png,NA / c.png,0.5", "regression", False),
        ("image,x,y / a.png,1,9 / b.png,2,8 / c.png,3,7", "classification", True),
        ("image,x,y / a.png,1.5,cat / b.png,2,dog / c.png,3,cat", "classification", True),
        ("image,category / a.png,250.1 / b.png,401.9 / c.png,V10", "classification", True),
        ("image,label / a.png,1.1 / b.png,1.10 / c.png,1.2", "classification", True),
        ("image,label / " + "a.png,1 / b.png,2 / " * 9 + "c.png,1.5", "classification", True),
        ("image_id,idx,cat,dog / a.png,7,0,1 / b.png,8,1,1 / c.png,9,0,0", "classification", False),
        ("image,age / a.png,31 / b.png,2 / c.png,70", "classification", True),
        ("image,label / a.png,0.0 / b.png,1.0 / c.png,2.0", "classification", True),
        ("image,label,weight / a.png,cat,1.5 / b.png,dog,2 / c.png,cat,3", "classification", True),
        ("image,label,weight / a.png,0,1.5 / b.png,1,2 / c.png,0,3", "classification", True),
        ("image,cat,dog / a.png,0,1.0 / b.png,1,1 / c.png,0.0,0", "classification", False),
        ("image,label / a.png,1;2 / b.png,3 / c.png,4;5", "classification", False),
        ("image,label / a.png,cat / b.png,dog / c.png,1.5", "classification", False),
    ],
)
def test_the_table_chooses_the_task(text, task, is_offered):
    choice = task_of_data(write_table(text), {})
    assert (choice.name, "--task regression" in choice.reason) == (task, is_offered)


def test_a_fraction_late_in_a_sorted_table_is_found():
    table = write_table("image,label / " + "a.png,0 / " * 1000 + "b.png,0.5 / " * 3)
    assert task_of_data(table, {}).name == "regression"


@pytest.mark.parametrize("name", ["metadata.csv", "sharpness.csv"])
def test_class_folders_stay_classes_beside_a_table_of_numbers(name):
    write_class_folders(Path("data"), {"red": 2, "blue": 2})
    Path("data", name).write_text("file_name,blur\nred/0.png,0.5\nblue/0.png,0.7\n")
    assert task_of_data("data", {}).name == "classification"
    assert task_of_data(f"data/{name}", {}).name == "regression"


def test_stray_files_of_numbers_do_not_change_the_task():
    write_table("image,label / a.png,cat / b.png,dog", "train.csv")
    Path("data/classes.txt").write_text("0\n1\n")
    pq.write_table(pa.table({"path": ["a.png"], "blur": [0.5]}), "data/features.parquet")
    assert task_of_data("data", {}).name == "classification"
    folders = write_class_folders(Path("folders"), {"red": 2, "blue": 2})
    (folders / "train_log.csv").write_text("id,loss\n1,0.5\n2,0.3\n")
    assert task_of_data("folders", {}).name == "classification"
    (arrays := Path("arrays")).mkdir()
    np.savez(arrays / "data.npz", images=np.zeros((2, 4, 4), np.uint8), labels=[0, 1])
    (arrays / "results.csv").write_text("image,score\n1.png,0.5\n2.png,0.3\n")
    assert task_of_data("arrays", {}).name == "classification"


@pytest.mark.parametrize(
    ("header", "targets"),
    [
        ("image,species,weight", ("weight",)),
        ("image,label,weight", ("weight",)),
        ("image,age,target", ("target",)),
        ("image,y,z", ("y", "z")),
        ("path,patient_id,score", ("score",)),
        ("path,patientId,grid", ("grid",)),
    ],
)
def test_classes_and_ids_are_not_targets(header, targets):
    assert read(write_table(f"{header} / a.png,0,1.5 / b.png,1,2 / c.png,2,3"))[1] == targets


def test_the_splits_may_spell_a_target_differently():
    write_table("image,mass / a.png,1.5 / b.png,2", "train.csv")
    write_table("image,Mass / c.png,7", "val.csv")
    assert open_reader(get_spec("regression"), {}).splits("data")["val"].targets == [[7]]


def test_one_wild_target_is_named_and_does_not_set_the_scale(cli):
    data = write_shades(Path("data"), 40)
    values = np.append(np.linspace(0, 1, 39), 9999)
    rows = [f"{number:02}.png,{value}" for number, value in enumerate(values)]
    (data / "labels.csv").write_text("\n".join(["image,mass", *rows]))
    assert "39.png: its mass, 9999, is far from the rest" in cli("check", data).out
    assert Scaling.fit(values[:, None], clip=True).scale[0] < 1


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1.5", "-2", "+.25", "1e3", "3."], [1.5, -2, 0.25, 1000, 3]),
        (["1,5", "2", "1,234"], [1.5, 2, 1.234]),
        (["1,234.5", "1,234", "0.5"], [1234.5, 1234, 0.5]),
        (["1.234,5", "1.234", "1\xa0234,5"], [1234.5, 1234, 1234.5]),
        (["0,123", "1,234"], [0.123, 1.234]),
        (["1.5", "2.5", "3,5"], [1.5, 2.5, 3.5]),
        (["\N{MINUS SIGN}2", "\N{FULLWIDTH DIGIT ONE}"], [-2, 1]),
        (["", "NA", "nan", "inf", "1e999", "1_0", "3 kg", "1,2,3"], [np.nan] * 8),
    ],
)
def test_numbers_are_read_however_they_are_spelt(cells, values):
    np.testing.assert_array_equal(parse_column("mass", cells, None), values)


def test_an_ambiguous_comma_is_refused_until_it_is_named():
    table = write_table("image;mass / a.png;1,234 / b.png;2,500 / c.png;3")
    with pytest.raises(InputError, match=r"'1,234' in mass could be 1234 or 1\.234.*decimal"):
        read(table)
    with pytest.raises(InputError, match=r"'1\.100' in mass could be 1\.1 or 1100"):
        parse_column("mass", ["950", "1.100"], None)
    assert read(table, **{"regression.decimal": "comma"})[0]["a.png"] == [1.234]
    assert read(table, **{"regression.decimal": "point"})[0]["a.png"] == [1234]


def test_bad_cells_and_contradictions_are_named_with_their_lines():
    write_images("d.png", "e.png")
    rows = "a.png,1.5 / b.png, / c.png,n/a / d.png,2 / d.png,3 / e.png,4 / e.png,4"
    values, _, problems = read(write_table(f"image,mass / {rows}"))
    assert values == {"a.png": [1.5], "e.png": [4]}
    assert problems == [
        "data/b.png: line 3 of labels.csv gives it no mass.",
        "data/c.png: line 4 of labels.csv gives it 'n/a' as its mass, which is not a number.",
        "data/d.png: line 6 of labels.csv and line 5 of labels.csv differ, so it is left out.",
        "data/e.png: line 8 of labels.csv repeats line 7 of labels.csv.",
    ]


def test_the_targets_are_the_numeric_columns_or_those_named():
    table = write_table("id,image,Mass,note,tilt / 1,a.png,1.5,ok,9 / 2,b.png,2,odd,8")
    assert read(table)[:2] == ({"a.png": [1.5, 9], "b.png": [2, 8]}, ("Mass", "tilt"))
    assert read(table, columns={"target": "tilt, mass"})[0]["a.png"] == [9, 1.5]
    with pytest.raises(InputError, match=r"no column 'tlit'.*tilt"):
        read(table, columns={"target": "tlit"})


def test_json_lines_and_parquet_read_as_csv_does():
    rows = {"a.png": -1.0, "b.png": 0.25, "c.png": 3.0}
    lines = "\n".join(json.dumps({"image": name, "mass": value}) for name, value in rows.items())
    table = write_table(lines, "labels.jsonl")
    images = [Path("data", name).read_bytes() for name in rows]
    pq.write_table(pa.table({"image": images, "label": [*rows.values()]}), "train.parquet")
    for data in (table, "train.parquet"):
        assert task_of_data(data, {}).name == "regression"
        assert [*read(data)[0].values()] == [[value] for value in rows.values()]


def test_a_test_table_without_targets_is_left_out():
    write_table("image,mass / a.png,1.5 / b.png,2", "train.csv")
    write_table("image / c.png", "test.csv")
    assert "c.png" in read()[2][0]


def test_targets_in_file_names_skip_what_does_not_match():
    write_images("31_0_x.png", "7_1_y.png", "39__z.png")
    fields = {"regression.pattern": r"^(?P<age>\d+)_(?P<sex>\d)_"}
    values, names, problems = read(**fields)
    assert (values, names) == ({"31_0_x.png": [31, 0], "7_1_y.png": [7, 1]}, ("age", "sex"))
    assert problems == ["data/39__z.png: the pattern gives it no age."]
    assert task_of_data("data", fields).name == "regression"
    for pattern, cause in ((r"\d+", "needs a group"), ("(", "not a regular expression")):
        with pytest.raises(InputError, match=cause):
            read(**{"regression.pattern": pattern})


def test_bare_numbers_are_refused_unless_asked_for_and_as_many_as_the_images(cli):
    write_images("1.png", "2.png", "10.png")
    Path("data/ages.txt").write_text("11\n22\n33\n")
    assert "--regression.values ages.txt" in cli("check", "data").err
    asked = {"regression.values": "ages.txt"}
    with pytest.raises(InputError, match="sorted in two ways"):
        read(**asked)
    assert read(**asked, **{"regression.order": "natural"})[0]["10.png"] == [33]
    assert read(**asked, **{"regression.order": "text"})[0]["10.png"] == [22]
    Path("data/ages.txt").write_text("11\n22\n")
    with pytest.raises(InputError, match="has 2 lines, but data has 3 images"):
        read(**asked)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("image,mass / a.png,1.5 / b.png,1.5 / c.png,1.5", "nothing to learn"),
        ("image,error / a.png,1.5 / b.png,2 / c.png,3", "Rename the target"),
        ("image,label / a.png,cat / b.png,dog", "no column of numbers"),
    ],
)
def test_check_refuses_what_train_would(cli, text, cause):
    outcome = cli("check", write_table(text), "--task", "regression")
    assert (outcome.status, cause in outcome.err) == (2, True)


def test_check_counts_the_images_of_each_target(cli):
    found = json.loads(cli("check", write_shades(Path("data"), 12), "--json").out)
    assert (found["task"], found["splits"]) == ("regression", {"train": {"mass": 12, "tilt": 12}})


def test_the_held_out_share_covers_the_range():
    samples = open_reader(get_spec("regression"), {}).splits(str(write_shades(Path("data"), 100)))
    _, val = cut_validation(samples["train"], 0.2)
    ranks = np.sort(samples["train"].targets[:, 0]).searchsorted(val.targets[:, 0])
    assert np.bincount(ranks // 10).tolist() == [2] * 10
