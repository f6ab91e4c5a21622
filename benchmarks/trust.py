"""Default classifiers' calibration, and the first one's unfamiliar images and heat maps.

    python benchmarks/trust.py FOLDER... [--others FOLDER...]

Each model trains on FOLDER/train and holds out a part of that, so FOLDER/val fits nothing.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch
from domains import timed
from PIL import Image
from torch.nn import functional

import foveal
from foveal.config.options import EvalOptions, InferenceOptions
from foveal.inference.evaluate import find_samples
from foveal.inference.load import load_predictor

EXPLAINED, FOREIGN, BINS = 30, 100, 10


def calibration_error(answers):
    confidences = np.array([each.confidence for each in answers])
    are_right = np.array([each.label == Path(each.path).parent.name for each in answers])
    gaps = np.bincount((confidences * BINS).astype(int).clip(max=BINS - 1), confidences - are_right)
    return f"top-1 {100 * are_right.mean():.1f}, ECE {np.abs(gaps).sum() / len(answers):.3f}"


def flagged(answers):
    return f"{100 * np.mean([each.unfamiliar for each in answers]):.1f}%"


def some_photos(folder, count):
    files = sorted(f for f in folder.rglob("*") if f.suffix.lower() in (".jpg", ".png"))
    return files[:: max(1, len(files) // count)][:count]


def blanking(run, files, scratch):
    """The mean confidence in the first answer, with a fifth of each image in the mean colour."""
    timed("-m", "foveal", "explain", run, *files, "--out", scratch)
    model, rng, rows = foveal.load(run), np.random.default_rng(0), []
    for file, answer in zip(files, model.predict(files), strict=True):
        pixels = foveal.read_image(file)
        heat = np.asarray(Image.open(scratch / f"{file.stem}-heat.png"))
        noise = torch.from_numpy(rng.random((1, 1, 7, 7)))
        maps = {
            "nothing": None,
            "the hottest fifth": heat,
            "a random fifth": functional.interpolate(noise, heat.shape, mode="bilinear").numpy(),
            "the map moved at random": np.roll(heat, rng.integers(heat.shape), (0, 1)),
        }
        rows.append({})
        for name, values in maps.items():
            blanked = pixels.reshape(-1, 3).copy()
            if values is not None:
                blanked[np.argsort(values, None)[-heat.size // 5 :]] = 124, 116, 104
            Image.fromarray(blanked.reshape(pixels.shape)).save(path := scratch / "blanked.png")
            rows[-1][name] = dict(model.predict(path, top_k=1000)[0].top)[answer.label]
    return {name: round(float(np.mean([row[name] for row in rows])), 3) for name in rows[0]}


def first_model(run, folder, others, scratch):
    model, predictor = foveal.load(run), load_predictor(str(run), InferenceOptions())
    held_out = find_samples(str(run), EvalOptions(), predictor).images
    print(
        "  flagged of its own validation:",
        flagged(model.predict(map(held_out.name, range(len(held_out))))),
    )
    for other in others:
        print(f"  flagged of {other.name}:", flagged(model.predict(some_photos(other, FOREIGN))))
    print(
        "  confidence after blanking",
        blanking(run, some_photos(folder / "val", EXPLAINED), scratch),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--others", nargs="*", type=Path, default=[])
    options = parser.parse_args()
    for folder in options.folders:
        with tempfile.TemporaryDirectory() as scratch:
            run = Path(scratch, "run")
            timed("-m", "foveal", "train", "--data", folder / "train", "--out", run)
            answers = foveal.load(run).predict(folder / "val")
            print(folder.name, calibration_error(answers), "flagged", flagged(answers), flush=True)
            if folder == options.folders[0]:
                others = options.folders[1:] + options.others
                first_model(run, folder, others, Path(scratch, "why"))
