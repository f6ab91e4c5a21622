import json
import re
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image

import foveal
from foveal.inference.export import int8, onnx_file
from foveal.inference.export.metadata import resizing_rule
from foveal.inference.export.rounding import Moments, rounded
from foveal.inference.overwrite import guarding
from tests.export_support import run_script, shorten_timing
from tests.referring_support import tiny_cgformer, write_mask_table
from tests.support import TINY, write_class_folders

SLOW = pytest.mark.slow
MODELS = [
    pytest.param("test_resnet", {}),
    pytest.param("test_vit", {}, marks=SLOW),
    pytest.param(
        "vim_tiny", {"embed_dim": 16, "depth": 2, "patch_size": 8, "stride": 8}, marks=SLOW
    ),
    pytest.param("internimage_t", {"channels": 8, "depths": [1, 1], "groups": [1, 2]}, marks=SLOW),
]


def exported(cli, run):
    done = cli("export", run.path, "--format", "onnx", "--out", "out/m.onnx")
    assert done.status == 0, done.err
    assert sorted(path.name for path in Path("out").iterdir()) == ["m.onnx", "m_onnx.py"]
    model = onnx.load("out/m.onnx")
    onnx.checker.check_model(model)
    assert {node.domain for node in model.graph.node} == {""}
    session = onnxruntime.InferenceSession("out/m.onnx")
    return session, session.get_modelmeta().custom_metadata_map


@pytest.mark.parametrize(("name", "args"), MODELS)
def test_onnxruntime_gives_predicts_answers_from_the_metadata_alone(cli, photos, name, args):
    settings = {"weights": "none", "image_size": 32, "steps": 8, "batch_size": 8}
    run = foveal.train(
        data=photos, model=name, model_args=args, interpolation="bicubic", **settings
    )
    session, metadata = exported(cli, run)
    assert [each.shape for each in session.get_inputs()] == [["batch", 3, 32, 32]]
    assert metadata["resize"].startswith("the shorter side to 32 (bicubic")
    paths = sorted(photos.glob("val/*/[01].png"))[:5]
    images = np.stack(
        [Image.open(path).resize((38, 32), Image.BICUBIC).crop((3, 0, 35, 32)) for path in paths]
    )
    (logits,) = session.run(None, {"image": images.transpose(0, 3, 1, 2) / np.float32(255)})
    for answer, row in zip(foveal.load(run).predict(paths, top_k=3), logits, strict=True):
        chances = torch.from_numpy(row).softmax(0).tolist()
        expected = dict(zip(json.loads(metadata["classes"]), chances, strict=True))
        assert dict(answer.top) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("ratio", [0.875, 1, 1.15])
def test_the_resizing_rule_gives_the_pixels_that_the_model_saw(ratio):
    from foveal.data.config import Preprocessing
    from foveal.data.images.lazy import open_lazily
    from foveal.data.stores.arrays import ImageArray
    from foveal.data.transforms.paired import draw_view

    own, rng = Preprocessing(image_size=32, crop_ratio=ratio), np.random.default_rng(0)
    formulas = (
        r"floor\((\d+) \* longer / shorter\).* left = round\(\(width - (\d+)\) / 2\).* to even"
    )
    side, size = map(int, re.search(formulas, resizing_rule(own)).groups())
    for shape in rng.integers(20, 90, (40, 2)).tolist():
        pixels = rng.integers(256, size=(*shape, 3), dtype=np.uint8)
        height, width = (side * length // min(shape) for length in shape)
        left, top = round((width - size) / 2), round((height - size) / 2)
        resized = Image.fromarray(pixels).resize((width, height), Image.BICUBIC)
        seen = draw_view(pixels.shape[1::-1], own).image(
            open_lazily(ImageArray.of("", pixels[None]), 0)
        )
        np.testing.assert_array_equal(resized.crop((left, top, left + size, top + size)), seen)


@SLOW
def test_a_segmenter_exports_with_its_tokenizer(cli, tmp_path, text_encoder):
    """The conformance test exports the variant with a Swin backbone."""
    from tokenizers import Tokenizer

    settings = tiny_cgformer(text_encoder) | {
        "model": "cgformer_small",
        "image_size": 64,
        "steps": 3,
    }
    settings["model_args"] = {"text_encoder": str(text_encoder)}
    run = foveal.train(**settings, data=write_mask_table(tmp_path / "data"))
    session, metadata = exported(cli, run)
    words = Tokenizer.from_str(metadata["tokenizer"]).encode("the left box")
    ids, mask = torch.tensor([words.ids]), torch.tensor([words.attention_mask])
    image = torch.rand(1, 3, 64, 64)
    inputs = {"image": image, "token_ids": ids, "attention_mask": mask}
    (found,) = session.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})
    mean, std = torch.tensor([run.settings["mean"], run.settings["std"]])[:, :, None, None]
    expected = foveal.load(run).module((image - mean) / std, ids, mask).logits
    np.testing.assert_allclose(found, expected.detach(), atol=1e-4)


@SLOW
def test_a_pretrained_encoder_exports_its_features(cli, photos):
    run = foveal.train("mae-small", data=photos, steps=1, model_args={"depth": 1})
    (output,) = exported(cli, run)[0].get_outputs()
    assert (output.name, output.shape) == ("features", ["batch", 96])


def test_an_export_that_answers_otherwise_is_not_kept(cli, photos, monkeypatch):
    def write_and_change(module, *rest):
        write(module, *rest)
        module.model.head.bias.data += 0.01

    write = onnx_file.write
    monkeypatch.setattr(onnx_file, "write", write_and_change)
    Path("model.onnx").write_text("older")
    done = cli("export", foveal.train(**TINY, data=photos, steps=1, calibrate=False).path)
    assert (done.status, "differs from the model by 0.01" in done.err) == (1, True)
    assert Path("model.onnx").read_text() == "older"


@pytest.fixture(scope="module")
def small(tmp_path_factory, photos):
    """A run with layers large enough to quantise, and its fp32 export."""
    root, settings = tmp_path_factory.mktemp("small"), {"model_args": {"width": 48, "depth": 2}}
    run = foveal.train(**TINY | settings, data=photos, steps=20, out=root / "run")
    return run.path, foveal.export(run, root / "model.onnx")


@pytest.fixture
def run(small, monkeypatch):
    """Its exports skip the seconds of tracing."""
    monkeypatch.setattr(onnx_file, "write", lambda module, path: shutil.copy(small[1], path))
    shorten_timing(monkeypatch)
    return small[0]


def test_int8_is_smaller_and_answers_alike(cli, run, small, photos):
    done = cli("export", run, "--quantize", "int8")
    header, *rows = map(str.split, done.out.splitlines())
    assert header == ["top1", "size", "latency"]
    assert [row[:2] for row in rows] == [["fp32", "100"], ["int8", "100"]]
    assert Path("model.onnx").stat().st_size < 0.33 * small[1].path.stat().st_size
    assert "QuantizeLinear" in {node.op_type for node in onnx.load("model.onnx").graph.node}
    paths = sorted(photos.glob("val/*/*.png"))
    lines = run_script(Path("model_onnx.py"), *paths)
    for line, answer in zip(lines, foveal.load(run).predict(paths), strict=True):
        assert line["label"] == answer.label
        assert line["confidence"] == pytest.approx(answer.confidence, abs=0.02)


def test_int8_is_calibrated_on_training_images_alone(run, photos):
    shutil.copytree(photos / "train", "other/train")
    write_class_folders(Path("other/val"), {"red": 2, "blue": 3}, seed=5)
    own = foveal.export(run, "own.onnx", quantize="int8")
    other = foveal.export(run / "best", "other.onnx", quantize="int8", data=Path("other"))
    assert (own.after.metrics["count"], other.after.metrics["count"]) == (12, 5)
    assert own.path.read_bytes() == other.path.read_bytes()


def test_a_model_folder_needs_data_and_is_not_scored_on_what_calibrated_it(run, photos):
    shutil.copytree(run / "best", "bare")
    with pytest.raises(foveal.InputError, match="Give --data"):
        foveal.export("bare", quantize="int8")
    assert foveal.export("bare", quantize="int8", data=photos / "val").after.metrics["count"] == 6


def test_a_loss_above_the_limit_tries_weights_alone_and_then_keeps_the_old_file(
    cli, run, monkeypatch
):
    def write_and_spoil(source, target, feeds, with_activations):
        write(source, target, feeds, with_activations)
        if with_activations in spoilt:
            model = onnx.load(target)
            model.graph.node[-1].output[0] = "right"
            model.graph.node.append(onnx.helper.make_node("Neg", ["right"], ["logits"]))
            onnx.save(model, target)

    write, spoilt = int8.write, [True, False]
    monkeypatch.setattr(int8, "write", write_and_spoil)
    Path("out").mkdir()
    Path("out/m.onnx").write_text("older")
    command = ("export", run, "--quantize", "int8", "--out", "out/m.onnx")
    done = cli(*command)
    assert (done.status, "loses 100.00 points of top1" in done.err) == (1, True)
    assert [(f.name, f.read_text()) for f in Path("out").iterdir()] == [("m.onnx", "older")]
    for flags, kind in {
        ("--max-loss", 100): "int8 weights and activations",
        (): "int8 weights",
    }.items():
        spoilt = [True]
        assert cli(*command, *flags).status == 0
        session = onnxruntime.InferenceSession("out/m.onnx")
        assert session.get_modelmeta().custom_metadata_map["quantization"] == kind


def test_rounding_errs_less_than_the_nearest_values_on_the_same_grid():
    def images():
        smooth = torch.nn.functional.interpolate(torch.rand(8, 4, 4, 4), 16, mode="bilinear")
        return torch.einsum("oi,nihw->nohw", mixing, smooth).relu() + 0.05 * torch.rand(
            8, 16, 16, 16
        )

    mixing, weight, moments = torch.randn(16, 4), torch.randn(8, 16, 3, 3), Moments()
    for maps in images().numpy():
        moments.add(maps)
    scale = weight.abs().amax((1, 2, 3), keepdim=True) / 64
    ours, unseen = torch.from_numpy(rounded(weight.numpy(), moments, 64)), images()
    torch.testing.assert_close(ours / scale, (ours / scale).round())
    torch.testing.assert_close(ours.abs().amax((1, 2, 3), keepdim=True), 64 * scale)
    error, nearest = (
        torch.conv2d(unseen, each - weight).norm()
        for each in (ours, (weight / scale).round() * scale)
    )
    assert error < 0.5 * nearest


def test_a_script_is_replaced_only_while_it_is_unchanged(cli, run):
    script = foveal.export(run).script
    assert foveal.export(run).script == script == Path("model_onnx.py")
    script.write_text(edited := script.read_text() + "print('mine')\n")
    done = cli("export", run, "--overwrite")
    assert (done.status, "is kept" in done.err, script.read_text()) == (0, True, edited)


def test_deep_images_are_refused_by_the_script_and_their_model_gets_none(cli, run):
    Image.fromarray(np.full((9, 9), 3000, np.uint16)).save("deep.png")
    Path("broken.png").write_text("no image")
    deep, broken = run_script(foveal.export(run).script, "deep.png", "broken.png")
    assert ("8-bit" in deep["error"], "cannot identify" in broken["error"]) == (True, True)
    done = cli("export", run, "--pixel-range", 0, 4095)
    assert (done.status, "no script" in done.err) == (0, True)
    assert not Path("model_onnx.py").exists()


def test_a_pt2_file_within_the_data_is_known_as_foveals_own_and_never_opened(run):
    Path("data").mkdir()
    done = foveal.export(run, "data/m.pt2")
    with guarding(done.path, False, [], ["data"]):
        assert torch.export.load(done.path).module()(torch.rand(7, 3, 12, 12)).shape == (7, 3)
    for source, options in ((done.path, {}), ("small_cnn", {"weights": done.path})):
        with pytest.raises(foveal.InputError, match="is an export, which foveal does not open"):
            foveal.load(source, **options)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((torch.nn.ReLU(),), {}, "source takes a model folder.* torch.ReLU"),
        (("run", 3), {}, "out takes a path"),
        (("run",), {"overwrite": "no"}, "True or False"),
        (("run",), {"quantize": True}, "quantize cannot be True"),
        (("run",), {"quantise": "int8"}, "Did you mean 'quantize'"),
        (("run",), {"max_loss": 2}, "no effect without quantize"),
        (("run", "m.pt"), {}, r"end in \.onnx or \.pt2"),
        (("run", "m.onnx"), {"format": "pt2"}, r"end in \.pt2"),
        (("run", "m.pt2"), {"quantize": "int8"}, "Only ONNX"),
    ],
)
def test_wrong_arguments_are_refused(arguments, options, message):
    with pytest.raises(foveal.InputError, match=message):
        foveal.export(*arguments, **options)
