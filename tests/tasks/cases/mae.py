from pathlib import Path

from tests.support import write_class_folders

PREDICT_OUT = "pictures"


def settings(root: Path) -> dict:
    encoder = {"embed_dim": 8, "depth": 1, "num_heads": 1, "patch_size": 4}
    return {
        "data": write_class_folders(root / "photos", {"red": 10, "blue": 10}),
        "model": "mae_tiny",
        "model_args": encoder | {"decoder_dim": 8, "decoder_depth": 1, "decoder_heads": 1},
        "image_size": 16,
        "batch_size": 8,
    }
