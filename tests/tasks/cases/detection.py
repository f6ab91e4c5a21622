from pathlib import Path

from tests.detection_support import write_scenes


def settings(root: Path) -> dict:
    return {
        "data": write_scenes(root / "scenes", sizes=((80, 48), (100, 90))),
        "model": "test_resnet",
        "weights": "none",
        "image_size": 64,
        "batch_size": 4,
        "detection": {"head_width": 16},
    }
