import json
import re
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image

import foveal
from foveal.inference import export as exporting
from tests.referring_support import tiny_cgformer, write_mask_table
from tests.support import TINY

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
    assert [path.name for path in Path("out").iterdir()] == ["m.onnx"]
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
    side, size = map(int, re.search(formulas, exporting._resizing_rule(own)).groups())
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

    write = exporting._write
    monkeypatch.setattr(exporting, "_write", write_and_change)
    Path("model.onnx").write_text("older")
    done = cli("export", foveal.train(**TINY, data=photos, steps=1, calibrate=False).path)
    assert (done.status, "differs from the model by 0.01" in done.err) == (1, True)
    assert Path("model.onnx").read_text() == "older"
