"""Does a trained cgformer-small listen? Scores unseen scenes with true and swapped sentences.

foveal train cgformer-small --out runs/shapes && python benchmarks/referring.py runs/shapes
"""

import sys
from dataclasses import replace

from foveal.config.options import InferenceOptions
from foveal.inference.load import load_predictor
from foveal.tasks.referring.shapes import read_shapes

if __name__ == "__main__":
    predictor, scenes = load_predictor(sys.argv[1], InferenceOptions()), read_shapes()["test"]
    # A scene's four objects lie together, and each takes the sentences of the next.
    swapped = tuple(
        each._replace(sentences=scenes.objects[index - index % 4 + (index + 1) % 4].sentences)
        for index, each in enumerate(scenes.objects)
    )
    for name, data in {"own": scenes, "another's": replace(scenes, objects=swapped)}.items():
        scores = predictor.evaluate(data).metrics
        print(f"{name} sentence: mIoU {scores['miou']:.1f} over {scores['count']} sentences")
