"""Stores what a release writes and accepts, for the tests of later releases to read.

    python -m tests.formats.pin_release FOLDER [KIND ...]

Run it with that release installed. Recipes hold absolute paths, so give FOLDER a neutral one, and
move it here afterwards. With kinds, only those runs are stored.
"""

import inspect
import io
import json
import os
import shutil
import sys
import tomllib
from contextlib import redirect_stdout, suppress
from pathlib import Path
from unittest.mock import patch

import torch
import transformers

import foveal
from foveal.cli import COMMANDS, main
from foveal.registry import BUILTIN
from tests.formats.released import answers, fit_own_model, planned
from tests.referring_support import SWIN, write_mask_table, write_text_encoder
from tests.support import StopAt, write_class_folders

RUN = {"steps": 6, "eval_every": 2, "log_every": 2, "batch_size": 4, "device": "cpu"}
RUN |= {"precision": "fp32", "workers": 0, "lr": 0.01}
CNN = {"model": "small_cnn", "model_args": {"width": 4, "depth": 1}, "image_size": 8}
MAE = {"embed_dim": 8, "depth": 1, "num_heads": 1, "patch_size": 4}
DECODER = {"decoder_dim": 4, "decoder_depth": 1, "decoder_heads": 1}
CGFORMER = {"embed_dim": 2, "depths": [1, 1, 1, 1], "num_heads": [1, 1, 1, 1], "window_size": 2}
CGFORMER |= {"fusion_heads": [1, 1, 1, 1], "token_dim": 8, "text_encoder": "hub/bert"}
KINDS = {
    "classification": CNN | {"data": "data/photos", "ema": {"decay": 0.5}, "mix": {"mixup": 1}},
    "multi-label": CNN | {"data": "data/tags.csv"},
    "probe": {"model": "hf:hub/dinov2", "probe": "linear", "data": "data/photos"},
    "hf": {"model": "hf:hub/vit", "data": "data/photos"},
    "mae": {
        "task": "mae",
        "model": "mae_tiny",
        "model_args": MAE | DECODER,
        "image_size": 8,
        "data": "data/photos",
    },
    "referring": {
        "model": "cgformer_swin_t",
        "model_args": CGFORMER,
        "weights": "none",
        "image_size": 32,
        "optimizer": "sgd",
        "data": "data/masks/table.csv",
    },
}
SHRUNKEN = {
    "vim": {"embed_dim": 16, "depth": 1},
    "internimage": {"channels": 8, "depths": [1, 1, 2, 1], "groups": [1, 1, 2, 2]},
    "mae": {"embed_dim": 16, "depth": 2, "num_heads": 2},
    "cgformer": {"token_dim": 8, "text_encoder": "hub/bert"},
}
NAMED = [
    {},
    {"epochs": 3, "lr": 0.01, "workers": 1},
    {"recipe": "digits"},
    *(RUN | fields for fields in KINDS.values()),
]


def write_inputs():
    write_class_folders(Path("data/photos/train"), {"red": 4, "green": 4, "blue": 4}, 0, (10, 8))
    write_class_folders(Path("data/photos/val"), {"red": 2, "green": 2, "blue": 2}, 1, (10, 8))
    rows = [
        f"{path.relative_to('data')},{path.parts[3]}{';even' * (int(path.stem) % 2 == 0)},"
        + path.parts[2]
        for path in sorted(Path("data/photos").glob("*/*/*"))
    ]
    Path("data/tags.csv").write_text("\n".join(["image,labels,split", *rows, ""]))
    write_mask_table(Path("data/masks"), 2)
    write_text_encoder(Path("hub/bert"))
    sizes = {"hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
    sizes |= {"image_size": 16, "patch_size": 4}
    configs = {
        "dinov2": transformers.Dinov2Config(**sizes, mlp_ratio=2),
        "vit": transformers.ViTConfig(**sizes, intermediate_size=8),
    }
    for name, config in configs.items():
        transformers.AutoModel.from_config(config).save_pretrained(f"hub/{name}")
        Path(f"hub/{name}/preprocessor_config.json").write_text('{"size": 8}')


def store_run(kind, folder):
    for state, hooks in {"stopped": [StopAt(3)], "finished": []}.items():
        if kind == "trainer":
            fit_own_model(folder / state, hooks)
        else:
            foveal.train(**RUN | KINDS[kind], out=folder / state, hooks=hooks)
        (folder / state / "report.html").unlink()
        (folder / state / ".lock").unlink()
    if kind != "trainer":
        write_json(folder / "answers.json", answers(folder / "finished"))


def printed(*arguments):
    with redirect_stdout(io.StringIO()) as out:
        main(arguments)
    return out.getvalue()


def flags_of(command):
    """Each flag with an example of each kind of value that it takes."""
    # From what --help is made of, since its text leaves out the --no- of a switch that is off.
    with patch("foveal.cli.flags._print_help") as show, suppress(SystemExit):
        main([command, "--help"])
    flags = {}
    for flag in show.call_args.args[0].flags:
        words = [] if flag.is_switch else flag.value.removesuffix(" ...").split()
        if flag.name == "task":  # An unknown one is refused before any other flag is parsed.
            values = [[task] for task in BUILTIN]
        elif words and words[0].startswith("{"):
            values = [[choice] for choice in words[0].strip("{}").split(",")]
        else:  # Any other word stands for a number, or for text, which may be one.
            values = [["x=1" if "=" in word else "1" for word in words]]
        flags |= dict.fromkeys([] if flag.is_positional else flag.spellings, values)
    return flags


def plan_of(preset):
    recipe = tomllib.loads(printed("recipes", preset))
    shrunken = dict(SHRUNKEN.get(preset.partition("-")[0], {}))
    if recipe.get("task") == "mae":
        shrunken |= {"decoder_dim": 16, "decoder_depth": 1, "decoder_heads": 2}
    elif recipe.get("model") in ("internimage_h", "internimage_g"):
        shrunken |= {"level2_post_norm_block_ids": [0], "use_clip_projector": False}
    shrunken |= SWIN if preset == "cgformer-refcoco" else {}
    given = {"model_args": shrunken, "device": "cpu", "precision": "fp32", "workers": 0}
    given["data"] = "data/masks/table.csv" if preset.startswith("cgformer") else "data/photos"
    if "probe" in recipe or recipe.get("weights", "none") != "none":
        given["weights"] = "none"  # The tests have no network.
    return {"recipe": recipe, "given": given, "planned": planned(preset, given)}


def pin_interface():
    write_json("flags.json", {command: flags_of(command) for command in COMMANDS})
    presets = [line.split()[0] for line in printed("recipes").splitlines()]
    write_json("presets.json", {preset: plan_of(preset) for preset in presets})
    folders = {}
    for given in NAMED:
        fields = {name: value for name, value in given.items() if name != "recipe"}
        run = foveal.train(given.get("recipe"), **fields, dry_run=True)
        folders[run.path.as_posix()] = given
    write_json("folders.json", folders)
    model = foveal.load("classification/finished")
    functions = {name: getattr(foveal, name) for name in ("train", "load", "create_model")}
    functions |= {name: getattr(foveal, name) for name in ("read_image", "Trainer")}
    functions |= {f"ops.{name}": getattr(foveal.ops, name) for name in ("selective_scan", "dcnv3")}
    functions |= {f"model.{n}": getattr(model, n) for n in ("predict", "embed", "evaluate")}
    arguments = {name: list(inspect.signature(f).parameters) for name, f in functions.items()}
    write_json("python.json", {"names": foveal.__all__, "arguments": arguments})


def write_json(path, value):
    lines = (f"{json.dumps(key)}: {json.dumps(item)}" for key, item in value.items())
    Path(path).write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    root, *kinds = sys.argv[1:]
    Path(root).mkdir(exist_ok=True)
    os.chdir(root)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    if not Path("data").exists():
        write_inputs()
    for kind in kinds or [*KINDS, "trainer"]:
        suffix = f"-transformers-{transformers.__version__}" if kinds else ""
        shutil.rmtree(kind + suffix, ignore_errors=True)
        store_run(kind, Path(kind + suffix))
    if not kinds:
        pin_interface()
