"""Several labels, per-class scores, top-k, and Transformers' backbones."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.stats import binomtest
from sklearn.metrics import average_precision_score, precision_recall_fscore_support

import foveal
from foveal.config.fields import to_settings
from foveal.config.recipe_files import read_recipe, to_toml
from foveal.models.architectures import find_architecture
from foveal.tasks.classification.task import average_precisions
from tests.data.test_tables import QUICK
from tests.support import TINY, StopAt, assert_same_run, write_class_folders

CHANNELS = ("red", "green", "blue")


def test_several_labels_train_with_bce_and_score_by_average_precision(cli):
    rng = np.random.default_rng(0)
    flags, lines = rng.random((60, 3)) < 0.5, ["file,tags"]
    flags[~flags.any(1), 0] = True
    for number, row in enumerate(flags):
        pixels = rng.normal(90 + 30 * row, 60, (12, 12, 3)).clip(0, 255).astype(np.uint8)
        Image.fromarray(pixels).save(f"{number}.png")
        lines.append(f"{number}.png,{' '.join(np.array(CHANNELS)[row])}")
    Path("t.csv").write_text("\n".join(lines))
    run = foveal.train(**TINY, data="t.csv", label_separator=" ", steps=60, lr=0.03, out="run")
    assert (run.settings["loss"], run.settings["multi_label"]) == ("bce", True)
    assert json.loads(cli("eval", "run", "--json").out) == run.metrics
    answers = foveal.load(run).predict("t.csv", top_k=3)
    chances = [[dict(answer.top)[name] for name in CHANNELS] for answer in answers]
    scores = json.loads(
        cli("eval", "run", "--data", "t.csv", "--label-separator", " ", "--json").out
    )
    assert scores["map"] == pytest.approx(100 * average_precision_score(flags, chances))
    assert scores["map"] > 80
    assert set(answers[0].label.split(";")) == {name for name, p in answers[0].top if p > 0.5}
    assert "AP" in cli("eval", "run").out
    with pytest.raises(foveal.InputError, match="one label for each image"):
        foveal.train(**TINY, data="t.csv", multi_label=True, loss="ce")


def test_average_precision_treats_ties_as_scikit_learn_does():
    generator = torch.Generator().manual_seed(0)
    logits = torch.randint(4, (40, 3), generator=generator).float()
    labels = torch.rand(40, 3, generator=generator) < torch.tensor([0.2, 0.7, 0])
    found = average_precisions(logits, labels)
    expected = average_precision_score(labels[:, :2], logits[:, :2], average=None)
    assert (found[:2].tolist(), found[2].isnan()) == (pytest.approx(expected), True)


@pytest.fixture
def poor_model(photos):
    foveal.train(**TINY, data=photos, steps=3, out="run")
    return write_class_folders(Path("data"), {"red": 7, "green": 5, "blue": 9}, seed=3)


def test_eval_gives_each_classs_scores_and_an_interval(cli, poor_model):
    scores = json.loads(cli("eval", "run", "--data", "data", "--json", "--details").out)
    answers = foveal.load("run").predict("data")
    truth, given = [Path(a.path).parent.name for a in answers], [a.label for a in answers]
    precision, recall, _, count = precision_recall_fscore_support(truth, given, zero_division=0)
    found = [(c["precision"] or 0, c["recall"], c["images"]) for c in scores["per_class"]]
    np.testing.assert_allclose(found, np.c_[100 * precision, 100 * recall, count])
    interval = binomtest(int(np.equal(truth, given).sum()), 21).proportion_ci(method="wilson")
    assert scores["top1_interval"] == pytest.approx([100 * end for end in interval], abs=1e-4)
    text = cli("eval", "run", "--data", "data").out
    assert f"between {100 * interval.low:.1f} and" in text
    assert text.splitlines()[1].split()[:2] == ["blue", "9"]


def test_predict_takes_tables_and_gives_the_top_k_as_csv_or_json_lines(cli, poor_model):
    Path("t.tsv").write_text("note\tImage\nx\tdata/red/1\ny\tdata/gone.png\nz\tdata\\blue\\0.png")
    for out in ("p.csv", "p.jsonl"):
        assert cli("predict", "run", "t.tsv", "--top-k", 9, "--out", out).status == 0
    rows = list(csv.DictReader(Path("p.csv").read_text().splitlines()))
    records = [json.loads(line) for line in Path("p.jsonl").read_text().splitlines()]
    assert [row["path"] for row in rows] == ["data/red/1.png", "data/gone.png", "data/blue/0.png"]
    assert (rows[1]["label"], records[1]["label"], records[1]["top"]) == ("", None, [])
    chances = [each["confidence"] for each in records[0]["top"]]
    assert (chances, sum(chances)) == (sorted(chances, reverse=True), pytest.approx(1))
    assert rows[0]["label_3"] == records[0]["top"][2]["label"]
    assert records[0]["label"] == foveal.load("run").predict("data/red/1.png")[0].label


@pytest.mark.parametrize("name", ["test_resnet.r160_in1k", "test_vit"])
def test_timm_opens_a_folder_trained_from_its_model(photos, name):
    fields = {"model": name, "weights": "none", "image_size": 32, "calibrate": False}
    run = foveal.train(data=photos, **fields, steps=2)
    theirs = timm.create_model(f"local-dir:{run.path / 'best'}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(theirs))
    chances = theirs(transform(Image.open(photos / "val/red/0.png"))[None]).softmax(1)[0]
    (ours,) = foveal.load(run).predict(photos / "val/red/0.png", top_k=3)
    expected = dict(zip(theirs.pretrained_cfg["label_names"], chances.tolist(), strict=True))
    assert dict(ours.top) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("family", ["Dinov2", "ViT", "ResNet"])
def test_a_transformers_backbone_trains_resumes_and_then_needs_no_hub(photos, family):
    import transformers

    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"intermediate_size": 16, "image_size": 32, "patch_size": 8}
    if family == "ResNet":
        sizes = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}
    theirs = transformers.AutoModel.from_config(getattr(transformers, f"{family}Config")(**sizes))
    theirs.save_pretrained("hub")
    processor = {"size": {"shortest_edge": 40}, "crop_size": 32, "image_mean": [0.5] * 3}
    Path("hub/preprocessor_config.json").write_text(json.dumps(processor))
    images = torch.randn(2, 3, 32, 32)
    last = theirs.eval()(images).last_hidden_state
    expected = (
        last.mean((2, 3)) if family == "ResNet" else torch.cat([last[:, 0], last[:, 1:].mean(1)], 1)
    )
    torch.testing.assert_close(foveal.create_model("hf:hub", "pretrained").eval()(images), expected)

    settings = {"data": photos, "model": "hf:hub", "image_size": 48, "steps": 4, "layer_decay": 0.7}
    whole = foveal.train(**settings, out="whole")
    published = find_architecture("hf:hub").preprocessing()
    assert (published.image_size, published.crop_ratio, published.mean) == (32, 0.8, (0.5,) * 3)
    foveal.train(**settings, out="broken", hooks=[StopAt(2)])
    assert_same_run(whole, foveal.train(**settings, out="broken"))
    shutil.rmtree("hub")
    assert foveal.load(whole).evaluate(photos) == whole.metrics
    assert foveal.train(data=photos, weights=whole, probe="attentive", steps=1).steps == 1


VALUES = st.none() | st.booleans() | st.integers(-2, 99) | st.floats() | st.text(max_size=4)
FIELDS = st.sampled_from(sorted(foveal.Recipe.field_names()))


@QUICK
@given(
    st.dictionaries(
        FIELDS,
        VALUES.filter(lambda v: v is not None) | st.lists(st.floats(0, 1), max_size=3),
        max_size=3,
    ),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from(["\n", "\r\n", "\r"]),
)
def test_a_recipe_comes_back_however_it_was_saved_and_is_valid_or_refused(fields, encoding, end):
    Path("r.toml").write_bytes(to_toml(fields).replace("\n", end).encode(encoding))
    found = read_recipe(Path("r.toml"))
    assert to_toml(found) == to_toml(fields)
    try:
        to_settings(foveal.Recipe, found)
    except foveal.InputError as error:
        assert str(error)  # noqa: PT017
