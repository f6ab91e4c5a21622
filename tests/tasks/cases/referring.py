from pathlib import Path

from tests.referring_support import write_mask_table, write_text_encoder

PREDICT_FLAGS = ("--text", "the left box")
PREDICT_OUT = "masks"


def settings(root: Path) -> dict:
    swin = {"embed_dim": 4, "depths": [1, 1, 1, 1], "num_heads": [1, 1, 1, 1], "window_size": 2}
    text = {"token_dim": 8, "text_encoder": str(write_text_encoder(root / "text"))}
    return {
        "data": write_mask_table(root / "masks", 4),
        "model": "cgformer_swin_t",
        "model_args": swin | text | {"fusion_heads": [1, 1, 1, 1]},
        "weights": "none",
        "image_size": 64,
        "batch_size": 4,
    }
