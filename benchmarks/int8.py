"""Each run's int8 export against its fp32 export: score, size, latency and the outputs' error.

python benchmarks/int8.py runs/resnet18 runs/dinov2
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

import foveal
from foveal.config.options import EvalOptions, ModelOptions
from foveal.data.loading.dataset import evenly_spread, in_order
from foveal.inference.evaluate import find_samples
from foveal.inference.export import onnx_file
from foveal.inference.export.deployed import Deployed, as_run
from foveal.inference.load import load_predictor


def compare_logits(run: str, file: Path, count: int) -> str:
    """A few flipped answers decide a score, so this says more about the quantiser."""
    predictor = load_predictor(run, ModelOptions())
    samples = find_samples(run, EvalOptions(), predictor)
    dataset = predictor.dataset(samples.images.take(evenly_spread(len(samples), count)))
    images = [dataset.load(each).batch["image"] for each in in_order(len(dataset), 1)]
    feeds = [{"image": (x.expand(-1, -1, -1, 3).permute(0, 3, 1, 2) / 255).numpy()} for x in images]
    exact, found = (
        np.concatenate([model(feed)[0] for feed in feeds])
        for model in (as_run(Deployed(predictor)), onnx_file.load(file))
    )
    error = np.sqrt(np.square(found - exact).mean() / exact.var(0).mean())
    same = (found.argmax(1) == exact.argmax(1)).sum()
    return f"logit error {error:.1%} of their spread, the same label for {same} of {len(feeds)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", help="run folders")
    parser.add_argument("--images", type=int, default=100, help="to compare logits on")
    options = parser.parse_args()
    for run in options.runs:
        with tempfile.TemporaryDirectory() as folder:
            done = foveal.export(run, Path(folder, "model.onnx"), quantize="int8", max_loss=100)
            before, after = done.before, done.after
            print(run)
            for name, (metrics, size, latency) in {"fp32": before, "int8": after}.items():
                scores = "  ".join(f"{key} {value:.4g}" for key, value in metrics.items())
                print(f"  {name}  {scores}  {size:,} bytes  {latency * 1e3:.1f} ms")
            smaller, faster = before.size / after.size, before.latency / after.latency
            print(f"  {smaller:.2f} times smaller, {faster:.2f} times as fast")
            if "top1" in after.metrics:
                print(f"  {compare_logits(run, done.path, options.images)}", flush=True)


if __name__ == "__main__":
    main()
