"""No field is accepted and then does nothing.

Most are shown here, by a run that comes out differently when that field alone changes. The
others name the test that shows their effect.
"""

import re

import pytest
import torch

import foveal
from foveal.config.fields import flatten
from tests.support import REPOSITORY, TINY, lines_of, weights_of, write_class_folders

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
    "distill.kind": ("hard", TEACHING),
    "distill.alpha": (0.9, TEACHING),
    "distill.temperature": (4, TEACHING),
}

SAVING = "test_checkpoints_come_by_steps_and_by_the_clock_and_the_newest_stay"
FAILING = "test_too_many_bad_steps_fail_the_run_and_spare_the_checkpoint"
TIMM_TEACHER = "test_a_distillation_head_alone_learns_from_a_timm_teacher"
TENSORBOARD = "test_tensorboard_reads_back_each_step_once"
THREE_PARTS = "test_the_three_parts_have_their_own_rates_and_start_from_their_weights"
SENTENCES = "test_the_text_length_and_the_categories_shape_the_run"
SHOWN_BY = {
    "backbone_multiplier": THREE_PARTS,
    "text_multiplier": THREE_PARTS,
    "referring.text_length": SENTENCES,
    "categories": SENTENCES,
    "exclude_categories": SENTENCES,
    "multi_label": "test_several_labels_train_with_bce_and_score_by_average_precision",
    "label_separator": "test_several_labels_train_with_bce_and_score_by_average_precision",
    "cache": "test_workers_share_the_cache_and_a_run_resumes_to_the_same_bits_with_it",
    "columns": "test_other_column_names_are_given_by_flag",
    "out": "test_open_fields_keep_their_frozen_values",
    "extend": "test_a_finished_run_is_left_alone_unless_extended",
    "dry_run": "test_a_flag_beats_the_recipe_and_leaves_the_rest",
    "device": "test_bad_input_exits_2_with_its_cause_and_leaves_nothing",
    "devices": "test_a_signal_to_one_process_stops_all_within_a_log_interval",
    "workers": "test_a_failing_machine_ends_the_run_with_the_cause_and_loses_nothing",
    "compile": "test_compiling_keeps_the_result",
    "activation_checkpointing": "test_activation_checkpointing_recomputes_and_changes_no_bit",
    "deterministic": "test_the_deterministic_mode_lasts_as_long_as_the_run",
    "patience": "test_early_stopping_finishes_survives_a_resume_and_can_be_extended",
    "save_every": SAVING,
    "save_minutes": SAVING,
    "keep_checkpoints": SAVING,
    "time_limit": "test_the_time_limit_stops_as_sigterm_does",
    "guard.non_finite": FAILING,
    "guard.max_skips": FAILING,
    "guard.max_unreadable": "test_unreadable_images_are_borne_up_to_a_share",
    "parallel.strategy": "test_the_strategy_decides_what_each_process_holds",
    "parallel.exchange": "test_gradients_travel_in_half_precision",
    "parallel.sync_batchnorm": "test_sync_batchnorm_replaces_the_layers_and_needs_cuda",
    "parallel.unused_parameters": "test_ddp_copes_with_parameters_that_come_and_go",
    "parallel.timeout": "test_a_silent_peer_is_given_up_on",
    "head_rows": "test_fine_tuning_keeps_the_rows_of_known_classes",
    "offset_multiplier": "test_internimages_layer_decay_and_offset_multiplier",
    "task": "test_pretraining_needs_no_labels_and_resumes_exactly",
    "mae.mask_ratio": "test_the_mask_and_the_targets_are_settings_that_the_model_remembers",
    "mae.normalize_targets": "test_the_mask_and_the_targets_are_settings_that_the_model_remembers",
    "probe": "test_a_probe_computes_each_feature_once_and_leaves_the_backbone_alone",
    "attention_only": "test_only_the_chosen_parameters_move",
    "ema.on_cpu": "test_on_cpu_holds_the_average_away_from_the_device",
    "channels_last": "test_channels_last_sets_the_memory_format",
    "distill.weights": TIMM_TEACHER,
    "distill.model_args": TIMM_TEACHER,
    "track.tensorboard": TENSORBOARD,
    "track.tensorboard_axis": TENSORBOARD,
    "track.wandb": "test_wandb_reads_back_what_was_logged",
}


def test_every_field_has_a_test():
    assert sorted(foveal.Recipe.field_names()) == sorted([*CHANGES, *SHOWN_BY])


@pytest.mark.parametrize(("field", "test"), SHOWN_BY.items(), ids=SHOWN_BY)
def test_the_named_test_sets_the_field(field, test):
    suite = "".join(path.read_text() for path in (REPOSITORY / "tests").rglob("test_*.py"))
    (source,) = (block for block in suite.split("\n\n\n") if f"def {test}(" in block)
    name = field.rpartition(".")[2].replace("_", "[-_]")
    assert re.search(rf"""(["'., (]|--){name}["'=]""", source)


def outcome(fields):
    run = foveal.train(**fields)
    scores = [
        (line["step"], line.get("val_loss"), line.get("val_ema_loss")) for line in lines_of(run)
    ]
    return scores, [tensor.tolist() for tensor in weights_of(run).values()]


@pytest.mark.parametrize("field", CHANGES)
def test_the_field_changes_the_run(field, photos, tmp_path):
    value, others = CHANGES[field]
    base = flatten(TINY) | {"data": photos, "steps": 4} | others
    write_class_folders(tmp_path / "other", {"red": 6, "green": 6, "blue": 6}, seed=5)
    if "teacher" in (value, *others.values()):
        foveal.train(**TINY, data=photos, steps=2, seed=3, out="teacher")
    assert outcome(base | {"out": "before"}) != outcome(base | {field: value, "out": "after"})


@pytest.mark.parametrize("wanted", [False, True])
def test_channels_last_sets_the_memory_format(photos, wanted):
    class Look(foveal.Hook):
        def on_start(self, progress):
            self.weight = progress.model.stages[0][1].weight

    foveal.train(**TINY, data=photos, steps=1, channels_last=wanted, hooks=[look := Look()])
    assert look.weight.is_contiguous(memory_format=torch.channels_last) == wanted
