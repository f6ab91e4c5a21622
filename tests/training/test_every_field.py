"""No field is accepted and then does nothing.

Most are shown here, by a run that comes out differently when that field alone changes.
"""

import pkgutil
from pathlib import Path

import pytest
import torch

import foveal
import foveal.tasks
from foveal.config.fields import flatten
from tests.support import TINY, lines_of, weights_of, write_class_folders

MIXING = {"mix.mixup": 1, "mix.cutmix": 1}
TEACHING = {"distill.teacher": "teacher"}
ERASING = {"augment.erase": 1}
WARMING = {"schedule.warmup_steps": 2}
STEPPING = {"schedule.shape": "step", "schedule.step_epochs": 0.5}

# field: (its new value, the other settings of both runs)
CHANGES = {
    "data": ("other", {}),
    "val_data": ("other", {}),
    "val_share": (0.5, {"data": "other"}),
    "model": ("test_resnet", {"model_args": {}, "weights": "none", "image_size": 32}),
    "model_args": ({"width": 5, "depth": 2}, {}),
    "weights": ("teacher", {}),
    "epochs": (2, {"steps": None, "epochs": 1}),
    "steps": (5, {}),
    "batch_size": (4, {}),
    "micro_batch": (4, {}),
    "seed": (1, {}),
    "precision": ("bf16", {}),
    "train_mode": (False, {}),
    "log_every": (1, {}),
    "eval_every": (1, {}),
    "optimizer": ("sgd", {}),
    "lr": (0.1, {}),
    "lr_batch": (2, {}),
    "weight_decay": (0.5, {}),
    "decay_all": (True, {}),
    "no_decay": (["head"], {}),
    "betas": ([0.5, 0.5], {}),
    "eps": (0.1, {}),
    "momentum": (0.5, {"optimizer": "sgd"}),
    "nesterov": (True, {"optimizer": "sgd"}),
    "amsgrad": (True, {}),
    "layer_decay": (0.5, {}),
    "lr_multipliers": ({"head": 2}, {}),
    "freeze": (["head"], {}),
    "train_only": (["head"], {}),
    "clip": (1e-3, {}),
    "schedule.shape": ("linear", {}),
    "schedule.warmup_epochs": (0.5, {}),
    "schedule.warmup_steps": (2, {}),
    "schedule.warmup_lr": (1e-3, WARMING),
    "schedule.from_start": (True, WARMING),
    "schedule.floor": (1e-3, {}),
    "schedule.power": (2, {"schedule.shape": "polynomial"}),
    "schedule.step_epochs": (0.1, STEPPING),
    "schedule.step_factor": (0.5, STEPPING),
    "ema.decay": (0.5, {}),
    "ema.warmup": (False, {"ema.decay": 0.9}),
    "image_size": (10, {}),
    "crop_ratio": (0.5, {}),
    "fit": ("squash", {}),
    "interpolation": ("nearest", {}),
    "mean": ([0.1, 0.1, 0.1], {}),
    "std": ([1, 1, 1], {}),
    "augment.crop": ("simple", {}),
    "augment.min_area": (0.9, {"augment.crop": "resized"}),
    "augment.shift": (3, {}),
    "augment.interpolation": ("nearest", {"augment.crop": "resized"}),
    "augment.scales": ([8, 16], {}),
    "augment.flip": (1, {}),
    "augment.policy": ("three", {}),
    "augment.color_jitter": (0.3, {}),
    "augment.erase": (1, {}),
    "augment.erase_count": (2, ERASING),
    "augment.erase_fill": ("mean", ERASING),
    "augment.repeats": (3, {}),
    "loss": ("bce", {"label_smoothing": 0}),
    "label_smoothing": (0.3, {}),
    "cosub": (True, {"loss": "bce"}),
    "class_weights": ({"red": 3}, {}),
    "balance": ("sampling", {}),
    "mix.mixup": (1, {}),
    "mix.cutmix": (1, {}),
    "mix.cutmix_sides": ([0.2, 0.8], {}),
    "mix.chance": (0.01, MIXING),
    "mix.cutmix_chance": (0.99, MIXING | {"mix.cutmix_chance": 0.01}),
    "mix.mode": ("element", MIXING),
    "mix.until": (0.5, MIXING),
    "distill.teacher": ("teacher", {}),
    "distill.unlabelled": ("other", TEACHING),
    "distill.kind": ("hard", TEACHING),
    "distill.alpha": (0.9, TEACHING),
    "distill.temperature": (4, TEACHING),
}

# These need other data, models or processes, or do not change the weights.
TESTED_ELSEWHERE = {
    "tests/audit": "exclude",
    "tests/training/test_confidence.py": "calibrate",
    "tests/cli": "device dry_run",
    "tests/data": "cache columns label_separator multi_label",
    "tests/data/test_survey.py": "encoding label_pattern layout",
    "tests/data/test_folds.py": "fold folds",
    "tests/data/test_groups.py": "val_by_group",
    "tests/data/test_pixel_range.py": "pixel_range",
    "tests/data/test_tiff.py": "bands",
    "tests/engine": """activation_checkpointing compile deterministic devices ema.on_cpu
        guard.max_skips guard.max_unreadable guard.non_finite keep_checkpoints parallel.exchange
        parallel.strategy parallel.sync_batchnorm parallel.timeout parallel.unused_parameters
        patience save_every save_minutes time_limit workers""",
    "tests/models": "head_rows offset_multiplier weights_key",
    "tests/training/test_fused_probe.py": "unfreeze views",
    "tests/training/test_search.py": "budget",
    "tests/optim": "attention_only",
    "tests/reporting": "track.tensorboard track.tensorboard_axis track.wandb",
    "tests/training": """backbone_multiplier categories channels_last distill.model_args
        distill.weights exclude_categories extend out probe task text_multiplier""",
}


def test_every_field_has_a_test():
    """A task's own section is left to that task's tests."""
    tested = [*CHANGES, *" ".join(TESTED_ELSEWHERE.values()).split()]
    sections = tuple(f"{task.name}." for task in pkgutil.iter_modules(foveal.tasks.__path__))
    shared = [name for name in foveal.Recipe.field_names() if not name.startswith(sections)]
    assert sorted(shared) == sorted(tested)


def outcome(fields):
    run = foveal.train(**fields)
    scores = [
        (line["step"], line.get("val_loss"), line.get("val_ema_loss")) for line in lines_of(run)
    ]
    return scores, [tensor.tolist() for tensor in weights_of(run).values()]


@pytest.fixture(scope="module")
def baselines():
    """The outcomes without the change, by their settings. Most fields share one."""
    return {}


@pytest.mark.parametrize("field", CHANGES)
def test_the_field_changes_the_run(field, photos, baselines):
    value, others = CHANGES[field]
    base = flatten(TINY) | {"data": photos, "steps": 4} | others
    if "other" in (value, *others.values()):
        write_class_folders(Path("other"), {"red": 6, "green": 6, "blue": 6}, seed=5)
    if "teacher" in (value, *others.values()):
        foveal.train(**TINY, data=photos, steps=2, seed=3, out="teacher")
    if (key := repr(others)) not in baselines:
        baselines[key] = outcome(base | {"out": "before"})
    assert outcome(base | {field: value, "out": "after"}) != baselines[key]


@pytest.mark.parametrize("wanted", [False, True])
def test_channels_last_sets_the_memory_format(photos, wanted):
    class Look(foveal.Hook):
        def on_start(self, progress):
            self.weight = progress.model.stages[0][1].weight

    foveal.train(**TINY, data=photos, steps=1, channels_last=wanted, hooks=[look := Look()])
    assert look.weight.is_contiguous(memory_format=torch.channels_last) == wanted
