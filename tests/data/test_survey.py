"""The three rules that come before any layout, and how one reading is chosen among several.

1. Every image and label file is used, or counted in a line that says why not.
2. Nothing named as validation, test or submission is trained on.
3. `check` refuses what `train` would.
"""

import json
import random
import re
import shlex
from collections import Counter
from pathlib import Path

import pytest

import foveal
from foveal.config.task_choice import task_of_data
from foveal.data.run_data import RunData
from foveal.errors import InputError
from tests.data.downloads import class_folders, lines, mask, photo
from tests.support import TINY, StopAt, assert_same_weights, reader_of, weights_of

CLASSES = ["cat", "dog", "red fox"]
SPELLINGS = {
    "train": ["train", "Train", "training", "train_images"],
    "val": ["val", "valid", "Validation", "val_images"],
    "test": ["test", "TEST", "test1", "test_images"],
}
FORMS = ["folders", "folders with images/", "table", "table inside", "list", "flat"]


class Mixture:
    """Splits in layouts of their own, among stray files, and the truth about them."""

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.root = Path("data", *rng.choice([(), (), ("archive",), ("images", "Images")]))
        self.truth, self.forms = {}, {}
        self.classes = rng.sample(CLASSES, rng.randint(2, 3))
        for split in ["train"] * (rng.random() < 0.95) + rng.sample(
            ["val", "test"], rng.randint(0, 2)
        ):
            self.forms[split] = rng.choice(FORMS)
            self.add_split(split, self.forms[split])
        for stray in rng.sample(STRAYS, rng.randint(0, 4)):
            stray(self)

    def add_split(self, split, form):
        folder, rows = self.root / self.rng.choice(SPELLINGS[split]), []
        for number in range(self.rng.randint(2, 3) * len(self.classes)):
            label = self.classes[number % len(self.classes)]
            inner = {"folders": label, "folders with images/": f"{label}/images"}.get(form, "")
            # Splits often number their files alike.
            photo(path := folder / inner / f"im{number}.jpg", number)
            self.truth[path] = split, label
            rows.append((self.rng.choice([path.name, path.stem]), label))
        if form == "list":
            lines(self.root / f"{split}.txt", [f"{folder.name}/{n} {label}" for n, label in rows])
        elif form.startswith("table"):
            table = self.root / f"{split}.csv" if form == "table" else folder / "labels.csv"
            lines(table, ["file,label", *map(",".join, rows)])

    def submission(self):
        name = self.rng.choice(["sample_submission.csv", "sampleSubmission.csv", "submission.csv"])
        lines(self.root / name, ["id,label", *(f"im{n},{n % 2}" for n in range(4))])

    def loose_picture(self):
        photo(self.root / "banner.png", 0)

    def figures(self):
        photo(self.root / "docs" / "figure.png", 0)

    def litter(self):
        for name in ("README.txt", ".DS_Store", "__MACOSX/._a.jpg", "Thumbs.db"):
            lines(self.root / name, ["cat dog"])

    def predictions(self):
        rows = [f"{path.relative_to(self.root)},bird{n % 2}" for n, path in enumerate(self.truth)]
        if self.forms.get("train", "flat") != "flat":  # Else they are the only labels.
            lines(self.root / "predictions.csv", ["path,label", *rows])

    def masks(self):
        if self.forms.get("train", "flat") != "flat":  # Else they are the only labels.
            for path in [*self.truth][:5]:
                mask(path.with_name(f"{path.stem}_mask.png"))

    def notes(self):
        lines(self.root / "sources.csv", ["site,licence", "a,b"])


STRAYS = [
    getattr(Mixture, name)
    for name in (
        "submission",
        "loose_picture",
        "figures",
        "litter",
        "predictions",
        "masks",
        "notes",
    )
]


@pytest.mark.parametrize("seed", range(100))
def test_the_three_rules_hold_for_any_mixture(seed, cli):
    data = Mixture(seed)
    data.root.mkdir(parents=True, exist_ok=True)
    outcome = cli("check", "data", "--json")
    try:
        reader = reader_of(task_of_data("data", {}).name)
        run_data = RunData.read(reader, "data", None)
        run_data.split_to_train(run_data.choose_val_share(None))
    except InputError:
        assert outcome.status == 2
        # Only labels that are missing are a cause.
        assert "flat" in (data.forms.get("train", "flat"), data.forms.get("val"))
        return
    assert outcome.status == 0

    found, used = reader.find("data"), set()
    for split, samples in found.splits.items():
        for index in range(len(samples)):
            used.add(path := Path(samples.images.name(index)))
            assert data.truth[path] == (split, samples.label_of(index))
    labelled = {path for path, (split, _) in data.truth.items() if data.forms[split] != "flat"}
    assert labelled <= used

    report = "\n".join(f"{p['path']}: {p['reason']}" for p in json.loads(outcome.out)["problems"])
    files = [path for path in Path("data").rglob("*") if "__MACOSX" not in path.parts]
    unused = [path for path in files if path.suffix in (".jpg", ".png") and path not in used]
    counted = re.findall(r"(\d+) (?:image|mask)s? (?:is|are) left out", report)
    assert sum(map(int, counted)) == len(unused), report
    strays = [p for p in files if re.match("sample|submi|pred|sources", p.name) and p.is_file()]
    assert [path for path in strays if path.name not in report] == []


def counts(*arguments, **fields):
    return {name: own.counts() for name, own in reader_of(**fields).splits(*arguments).items()}


def test_a_test_table_beside_class_folders_is_never_trained_on():
    class_folders(Path("data/train"), ["cat", "dog"], 3)
    for number in range(2):
        photo(Path(f"data/test/t{number}.jpg"), number)
    lines(Path("data/test.csv"), ["image,label", "t0.jpg,cat", "t1.jpg,dog"])
    assert counts("data") == {"train": {"cat": 3, "dog": 3}, "test": {"cat": 1, "dog": 1}}


def test_two_good_readings_are_refused_with_the_flag_of_each(cli):
    class_folders(Path("data"), ["cat", "dog"], 4)
    rows = [
        f"{name}/{n}.jpg,{['day', 'night'][n % 2]}" for name in ("cat", "dog") for n in range(4)
    ]
    lines(Path("data/labels.csv"), ["image,label", *rows])
    refused = cli("check", "data")
    assert refused.status == 2
    flags = [shlex.split(flag) for flag in re.findall(r"--layout .*", refused.err)]
    read = [json.loads(cli("check", "data", "--json", *flag).out)["splits"] for flag in flags]
    assert [[*splits["train"]] for splits in read] == [["day", "night"], ["cat", "dog"]]
    with pytest.raises(InputError, match="no layout 'nothing'"):
        counts("data", layout="nothing")


def test_all_folders_asks_no_questions():
    for number in range(3):
        photo(Path(f"data/images/{number}.jpg"), number)
        mask(Path(f"data/masks/{number}.png"))
    with pytest.raises(InputError, match="3 segmentation masks"):
        counts("data")
    assert counts("data", layout="all-folders") == {"train": {"images": 3, "masks": 3}}


@pytest.mark.parametrize(
    ("suffix", "content", "name"),
    [("txt", "0 0.5 0.5 0.2 0.2", "YOLO"), ("xml", "<annotation></annotation>", "Pascal VOC")],
)
def test_boxes_are_named_and_never_read_as_classes(suffix, content, name):
    for split in ("train", "valid"):
        for number in range(3):
            photo(Path(f"data/{split}/images/{split}{number}.jpg"), number)
            lines(Path(f"data/{split}/labels/{split}{number}.{suffix}"), [content])
    with pytest.raises(InputError, match=f"6 {name} files of boxes"):
        counts("data")


def test_a_named_encoding_is_taken(caplog):
    for number in range(2):
        photo(Path(f"data/{number}.jpg"), number)
    lines(Path("data/labels.csv"), ["file,label", "0.jpg,żółw", "1.jpg,kot"], "iso8859_2")
    assert counts("data", encoding="iso8859_2") == {"train": {"kot": 1, "żółw": 1}}
    assert not caplog.text


def test_labels_that_differ_by_spaces_are_one_and_by_letter_case_are_named():
    labels = ["red fox", "red  fox", "red\xa0fox", "owl", "Owl"]
    for number in range(5):
        photo(Path(f"data/{number}.jpg"), number)
    lines(Path("data/labels.csv"), ["file,label", *(f"{n}.jpg,{v}" for n, v in enumerate(labels))])
    found = reader_of().find("data")
    assert found.splits["train"].counts() == {"Owl": 1, "owl": 1, "red fox": 3}
    assert "'Owl' a class beside 'owl'" in found.problems.in_full()


def test_several_label_columns_give_an_image_several_labels():
    for number in range(2):
        photo(Path(f"data/{number}.jpg"), number)
    lines(Path("data/labels.csv"), ["file,colour,kind", "0.jpg,red,hat", "1.jpg,red,shoe"])
    expected = Counter(["red", "red", "hat", "shoe"])
    assert counts("data", columns={"label": "colour,kind"}) == {"train": expected}


def test_paths_from_another_machine_and_images_in_several_folders_are_found():
    for number in range(4):
        photo(Path(f"data/part{number // 2}/p{number}.jpg"), number)
    for prefix in ("", "C:\\Users\\me\\shots\\", "/kaggle/input/set/"):
        rows = [f"{prefix}p{n}.jpg,{'ab'[n % 2]}" for n in range(4)]
        lines(Path("data/labels.csv"), ["file,label", *rows])
        assert counts("data") == {"train": {"a": 2, "b": 2}}


def test_a_run_keeps_its_images_when_a_new_run_would_read_others(cli, capsys):
    """As a run of the first release does, which took masks beside photos for samples."""
    class_folders(Path("data"), ["cat", "dog"], 5)
    for path in [*Path("data").glob("*/*.jpg")]:
        mask(path.with_name(f"{path.stem}_mask.png"))
    fields = TINY | {"data": "data", "steps": 4}
    foveal.train(**fields, layout="all-folders", out="whole")
    foveal.train(**fields, layout="all-folders", out="stopped", hooks=[StopAt(2)])
    recipe = Path("stopped/recipe.toml")
    recipe.write_text(recipe.read_text().replace('layout = "all-folders"\n', ""))
    assert "layout" not in recipe.read_text()
    foveal.train(**fields, out="stopped")
    assert "keeps the 20 training images" in capsys.readouterr().err
    assert_same_weights(weights_of("whole"), weights_of("stopped"))
    assert json.loads(cli("eval", "stopped", "--json").out)["count"] == 4
    Path("data/cat/0.jpg").unlink()
    assert "has changed" in cli("eval", "stopped").err
