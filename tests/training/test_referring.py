import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import load_file

import foveal
from foveal.data.config import Preprocessing
from foveal.data.transforms.normalize import Normalizer
from foveal.models.cgformer.model import Segmentation
from foveal.tasks.referring.task import Referring
from tests import processes
from tests.referring_support import SWIN, tiny_cgformer, write_mask_table
from tests.support import StopAt, assert_same_run, lines_of, weights_of


@pytest.fixture
def settings(text_encoder, tmp_path):
    return tiny_cgformer(text_encoder) | {"data": write_mask_table(tmp_path / "data")}


def scores_in_numpy(run, table):
    shared, covered = [], []
    for line in table.read_text().splitlines()[1:]:
        image, text, mask, _, split = line.split(",")
        if split == "val":
            found = foveal.load(run).predict(table.parent / image, text)[0].mask
            truth = np.asarray(Image.open(table.parent / mask)) > 0
            shared.append(np.sum(found & truth))
            covered.append(np.sum(found | truth))
    ious = np.divide(shared, covered)
    precisions = {f"prec@{p}": 100 * np.mean(ious > p / 100) for p in range(50, 100, 10)}
    overall = {"miou": 100 * ious.mean(), "oiou": 100 * np.sum(shared) / np.sum(covered)}
    return {"count": 9, "skipped": 0, **overall, **precisions}


def test_it_learns_and_its_scores_equal_numpys(segmenter, cli):
    run, table = segmenter
    scores = json.loads(cli("eval", run.path, "--data", table, "--json").out)
    assert scores == pytest.approx(scores_in_numpy(run, table) | {"loss": scores["loss"]})
    assert scores == json.loads(cli("eval", run.path, "--json").out) == run.metrics
    assert 60 < scores["miou"] != scores["oiou"]
    assert {"iou", "prec@50"} <= lines_of(run, "lr")[0].keys()
    only_dogs = cli(
        "eval", run.path, "--data", table, "--split", "train", "--categories", "dog", "--json"
    )
    assert json.loads(only_dogs.out)["count"] == 3


def test_a_split_that_the_filter_empties_is_not_replaced_by_another(segmenter, settings, cli):
    table = settings["data"]
    table.write_text(table.read_text().replace("dog,val", "cat,val"))
    done = cli("eval", segmenter[0].path, "--data", table, "--categories", "dog")
    assert "val split has no sample left" in done.err


def test_a_stored_text_encoder_is_not_swapped_in_silence(segmenter, settings):
    with pytest.raises(foveal.InputError, match="has its own"):
        foveal.train(**settings | {"weights": segmenter[0].path})


@pytest.mark.slow
def test_three_processes_score_as_one_and_resume_to_the_same_bits(segmenter, settings, cli):
    run, table = segmenter
    flags = ("eval", run.path, "--batch-size", 2, "--json")
    scores = json.loads(processes.run(*flags, "--devices", 3).out)
    assert scores == json.loads(cli(*flags).out)
    assert scores == pytest.approx(scores_in_numpy(run, table) | {"loss": scores["loss"]})
    settings |= {"steps": 4, "micro_batch": 2, "devices": 3, "log_every": 1}
    foveal.train(**settings, out="broken", hooks=[StopAt(2)])
    assert processes.run("train", "broken/recipe.toml", "--out", "whole").status == 0
    assert processes.run("resume", "broken").status == 0
    assert_same_run("whole", "broken")


def test_a_resumed_run_has_the_same_bits_and_needs_no_hub(settings, text_encoder):
    encoder = shutil.copytree(text_encoder, "encoder")
    settings["model_args"]["text_encoder"] = encoder
    settings |= {"steps": 6, "augment": {"flip": 0.5, "scales": [40, 64]}}
    whole = foveal.train(**settings, out="whole")
    foveal.train(**settings, out="broken", hooks=[StopAt(3)])
    shutil.rmtree(encoder)
    assert_same_run(whole, foveal.train(**settings, out="broken", workers=1))
    assert foveal.train(data=settings["data"], weights="whole", steps=1).status == "finished"


def test_the_training_log_counts_a_pixel_from_a_chance_of_035():
    chances = torch.tensor([[[0.36, 0.34, 0.9, 0.1]], [[0.9, 0.9, 0.9, 0.1]]])
    batch = dict.fromkeys(("token_ids", "attention_mask")) | {
        "image": torch.zeros(2, 1, 4, 3),
        "mask": torch.tensor([[[True, True, False, False]]] * 2),
    }
    task = Referring(Normalizer(Preprocessing(), True))
    figures = task.loss(lambda *_: Segmentation(chances.logit(), [chances] * 3), batch)
    assert (figures["iou"], figures["prec@50"]) == pytest.approx((50, 50))


def test_the_three_parts_have_their_own_rates_and_start_from_their_weights(settings, text_encoder):
    swin = timm.create_model("swin_tiny_patch4_window7_224", **SWIN | {"window_size": 7})
    torch.save({"model": swin.state_dict()}, "swin.pth")
    settings |= {"weights": "swin.pth"}
    settings |= {"steps": 1, "weight_decay": 0, "eps": 1e-12, "lr": 0.01}
    trained = weights_of(foveal.train(**settings, backbone_multiplier=0.5, text_multiplier=0.1))
    text, word = load_file(text_encoder / "model.safetensors"), "embeddings.LayerNorm.bias"
    moves = [
        trained["backbone.patch_embed.proj.weight"] - swin.patch_embed.proj.weight,
        trained[f"text_encoder.{word}"] - text[word],
        trained["decoder.proj.vis.3.1.bias"],
    ]
    assert [move.abs().max().item() for move in moves] == pytest.approx([5e-3, 1e-3, 1e-2], 1e-3)


def test_the_text_length_and_the_categories_shape_the_run(settings):
    settings |= {"steps": 1, "batch_size": 3}
    run = foveal.train(**settings, referring={"text_length": 4}, exclude_categories=["cat"])
    stored = json.loads((run.path / "best/tokenizer.json").read_text())
    assert (stored["truncation"]["max_length"], run.metrics["count"]) == (4, 3)
    assert foveal.train(**settings, categories=["cat"]).metrics["count"] == 6


def test_predict_writes_a_mask_and_an_overlay_for_each_sentence(segmenter, cli):
    run, table = segmenter
    shutil.copytree(run.path / "best", "model")
    photo = table.with_name("1.png")
    done = cli(
        "predict", "model", photo, "--text", "the left box", "--text", "top/dog", "--out", "m"
    )
    assert done.status == 0
    left, top = (np.asarray(Image.open(f"m/1-{n}.png")) for n in ("the-left-box", "top-dog"))
    assert (left.shape, set(left.flat)) == ((21, 35), {0, 255})
    assert (left[-3, 3], left[3, -3]) == (255, 0)
    assert not np.array_equal(left, top)
    assert Image.open("m/1-top-dog-overlay.png").size == (35, 21)
    Path("asks.csv").write_text(f"file;sentence\n{photo};the left box\ngone.png;cat\n")
    rows = cli("predict", "model", "asks.csv", "--out", "t").out.splitlines()
    np.testing.assert_array_equal(Image.open(rows[0].split("\t")[2]), left)
    assert "No such file" in rows[1]
    for flags, message in {("--text", " "): "is empty", (): "Say what to find"}.items():
        assert message in cli("predict", "model", photo, *flags).err


def test_the_authors_checkpoint_scores_as_its_folder_does(segmenter, text_encoder):
    run, table = segmenter
    torch.save({"model_state_dict": weights_of(run, "best")}, "best.pth")
    options = {"model_args": tiny_cgformer(text_encoder)["model_args"], "image_size": 48}
    model = foveal.load("cgformer_swin_t", weights="best.pth", **options)
    assert model.evaluate(table) == run.metrics


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"augment": {"crop": "resized"}}, "could contradict a sentence"),
        ({"augment": {"policy": "three"}}, "could contradict a sentence"),
        ({"label_smoothing": 0.1}, "no effect in referring"),
        ({"model": "small_cnn", "task": "referring"}, "draws no masks"),
    ],
)
def test_what_would_do_harm_or_nothing_is_refused(settings, fields, message):
    with pytest.raises(foveal.InputError, match=message):
        foveal.train(**settings | fields)


def test_other_column_names_are_given_by_flag(settings):
    table = settings["data"]
    table.write_text(table.read_text().replace("image,text", "shot,what", 1))
    with pytest.raises(foveal.InputError, match=r"has: shot, what, mask.*--columns"):
        foveal.train(**settings, steps=1)
    run = foveal.train(**settings, steps=1, columns={"image": "shot", "text": "what"})
    assert run.metrics["count"] == 9
