"""Whole runs on a GPU. Each test runs on the pretend one, and on a real one if there is one."""

import json
import math
import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import foveal
from tests.referring_support import write_mask_table
from tests.support import (
    StopAt,
    assert_same_run,
    fit,
    lines_of,
    mlp,
    points,
    write_class_folders,
    write_default_backbone,
)

SLOW = pytest.mark.slow
CNN = {"model": "small_cnn", "model_args": {"width": 4, "depth": 2}, "image_size": 12}
EVERYTHING = {"precision": "fp16", "ema": {"decay": 0.9}, "clip": 1, "class_weights": {"red": 2}}
EVERYTHING |= {"mix": {"mixup": 1, "cutmix": 1}, "augment": {"erase": 0.5}}
VIT = {"embed_dim": 8, "depth": 1, "num_heads": 1, "patch_size": 4}
SWIN = {"embed_dim": 4, "depths": [1, 1, 1, 1], "num_heads": [1, 1, 1, 1], "window_size": 2}
# No image is masked; softmax ignores a bias on all keys; CGFormer's authors clamp their tau.
WITHOUT_GRADIENT = r"backbone.*mask_token|(key|k_proj)\.bias|\.tau$"
RECIPES = {
    "default probe": {},
    "default fine-tuning": {"probe": "none", "lr": 0.01},
    "small images": {"model": "whitened_cnn", "model_args": {"widths": [8, 8]}, "image_size": 16},
    "everything": CNN | EVERYTHING,
    "multi-label": CNN | {"multi_label": True},
    "mae": {
        "task": "mae",
        "model": "mae_tiny",
        "model_args": VIT | {"decoder_dim": 8, "decoder_depth": 1, "decoder_heads": 1},
        "image_size": 16,
    },
    "referring": {
        "model": "cgformer_swin_t",
        "model_args": SWIN | {"fusion_heads": [1, 1, 1, 1], "token_dim": 8},
        "weights": "none",
        "image_size": 64,
    },
    "vim": {"model": "vim_tiny", "model_args": {"embed_dim": 16, "depth": 1}, "weights": "none"}
    | {"image_size": 32},
    "internimage": {"model": "internimage_t", "weights": "none", "image_size": 16}
    | {"model_args": {"channels": 8, "depths": [1, 1], "groups": [1, 2]}},
}


@pytest.fixture
def recipe(request, text_encoder):
    fields = {"steps": 4, "eval_every": 2, "batch_size": 4, "workers": 0, "weight_decay": 0}
    fields |= RECIPES[request.param]
    if request.param == "referring":
        args = fields["model_args"] | {"text_encoder": str(text_encoder)}
        return fields | {"model_args": args, "data": write_mask_table(Path("data"), 2)}
    write_default_backbone()
    return fields | {"data": write_class_folders(Path("data"), {"red": 5, "blue": 5}, 0, (80, 70))}


def recipes(*slow):
    marked = [pytest.param(name, marks=[SLOW] * (name in slow)) for name in RECIPES]
    return pytest.mark.parametrize("recipe", marked, indirect=True)


class Movements(foveal.Hook):
    """Notes, for each step, the parameters that moved."""

    def on_start(self, progress):
        self.trained = {n: p for n, p in progress.model.named_parameters() if p.requires_grad}
        self.devices = {parameter.device.type for parameter in self.trained.values()}
        self.moved, self.before = {}, self.copies()

    def on_step(self, progress):
        before, self.before = self.before, self.copies()
        self.moved[progress.step] = {n for n in before if not before[n].equal(self.before[n])}

    def copies(self):
        return {name: parameter.detach().clone() for name, parameter in self.trained.items()}


@pytest.mark.filterwarnings("ignore:The Triton form")
@recipes("referring")
def test_a_run_trains_validates_resumes_and_predicts(gpu, recipe, cli):
    text = ["--text", "cat"] * (Path(recipe["data"]).suffix == ".csv")
    with gpu():
        run = foveal.train(**recipe, out="run", hooks=[StopAt(3)])
        assert (run.settings["device"], run.status) == ("cuda", "stopped")
        run = foveal.train(out="run")
        scores = json.loads(cli("eval", "run", "--json", "--workers", 0).out)
        done = cli("predict", "run", next(Path("data").rglob("1.png")), *text, "--workers", 0)
    assert (run.status, done.status) == ("finished", 0)
    assert all(math.isfinite(line["val_loss"]) for line in lines_of(run, "val_loss"))
    assert scores == pytest.approx(run.metrics, abs=1e-4)
    on_cpu = json.loads(cli("eval", "run", "--json", "--device", "cpu").out)
    assert on_cpu["loss"] == pytest.approx(scores["loss"], abs=1e-3)


@SLOW
@pytest.mark.filterwarnings("ignore:The Triton form")
@pytest.mark.parametrize("recipe", ["default probe", "default fine-tuning", "mae"], indirect=True)
def test_a_model_from_a_gpu_exports(gpu, recipe, cli):
    with gpu():
        foveal.train(**recipe | {"steps": 1}, out="run")
    done = cli("export", "run")
    assert done.status == 0, done.err


@pytest.mark.filterwarnings("ignore:The Triton form")
@recipes("referring")
def test_every_parameter_still_moves_after_a_validation(gpu, recipe):
    """Adam without its moments moves a weight exactly when it has a gradient in that step."""
    plain = {"optimizer": "adam", "betas": [0, 0], "eps": 1e-18, "lr": 1e-3, "precision": "fp32"}
    with gpu():
        foveal.train(**recipe | plain, hooks=[seen := Movements()])
    assert seen.devices == {"cuda"}
    still = seen.trained.keys() - seen.moved[3] - seen.moved[4]
    assert [name for name in still if not re.search(WITHOUT_GRADIENT, name)] == []


@pytest.mark.parametrize(
    "recipe",
    ["default probe", "default fine-tuning", "small images", "everything", "mae"],
    indirect=True,
)
def test_a_step_of_adamw_or_muon_makes_no_host_sync(gpu, recipe):
    class Strict(foveal.Hook):
        def on_step(self, progress):
            torch.cuda.set_sync_debug_mode("error" if progress.step in (2, 3) else "default")

    # Epochs and log lines read the metrics, so the steps under watch hold neither.
    recipe |= {"data": write_class_folders(Path("many"), {"red": 20, "blue": 20}, 0, (80, 70))}
    with gpu():
        try:
            run = foveal.train(**recipe | {"eval_every": 4}, hooks=[Strict()])
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert (run.status, run.settings["device"]) == ("finished", "cuda")


@pytest.mark.parametrize("recipe", ["default fine-tuning", "everything"], indirect=True)
def test_a_deterministic_run_resumes_to_the_same_bits(gpu, recipe):
    recipe |= {"deterministic": True}
    with gpu():
        foveal.train(**recipe | {"workers": 1}, out="broken", hooks=[StopAt(3)])
        assert_same_run(foveal.train(out="broken"), foveal.train(**recipe, out="unbroken"))


def test_an_operation_with_no_deterministic_kernel_is_named(gpu):
    layers = [nn.Unflatten(1, (1, 4, 4)), nn.AdaptiveAvgPool2d(3), nn.Flatten(), nn.Linear(9, 16)]
    with gpu(), pytest.raises(foveal.InputError, match=r"adaptive_avg_pool2d.*--deterministic"):
        fit(mlp(*layers), device="cuda", deterministic=True)


@pytest.mark.parametrize("optimizer", ["sgd", "lamb", "muon", "adahessian"])
def test_other_optimizers_resume(gpu, optimizer):
    def train(**settings):
        return fit(mlp(), device="cuda", precision="fp32", optimizer=optimizer, steps=4, **settings)

    with gpu():
        train(out="broken", hooks=[StopAt(2)])
        assert_same_run(train(out="broken"), train(out="unbroken"))


@pytest.mark.parametrize("workers", [None, 2])
def test_a_tensor_dataset_may_lie_on_the_gpu(gpu, workers):
    settings = {"device": "cuda", "precision": "fp32", "steps": 3, "workers": workers}
    with gpu():
        data = TensorDataset(*(tensor.cuda() for tensor in points(50).tensors))
        assert_same_run(
            fit(mlp(), None, data, data, **settings), fit(mlp(), val=points(50), **settings)
        )


def test_fp32_convolutions_are_not_rounded_to_tf32(gpu, photos):
    seen = set()

    def look(module, _inputs):
        if isinstance(module, nn.Conv2d) and module.weight.is_cuda:
            seen.add(torch.backends.cudnn.allow_tf32)

    with gpu(), nn.modules.module.register_module_forward_pre_hook(look):
        run = foveal.train(**CNN, data=photos, steps=1, precision="fp32", workers=0)
        foveal.load(run, workers=0).predict(photos / "val")
    assert seen == {False}
    assert torch.backends.cudnn.allow_tf32
