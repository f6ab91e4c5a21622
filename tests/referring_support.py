"""A text encoder that needs no network, and small data with masks."""

import json
import pickle

import numpy as np
from PIL import Image

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "left", "top", "box", "cat", "dog"]
SWIN = {"embed_dim": 8, "depths": [1, 2, 1, 1], "num_heads": [1, 1, 2, 2], "window_size": 4}
POLYGONS = [[2, 2, 14, 2, 14, 12, 2, 12], [10, 8, 25, 9, 18, 19.5]]


def write_text_encoder(folder):
    from transformers import BertConfig, BertModel, BertTokenizer

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    BertModel(BertConfig(vocab_size=len(WORDS), num_hidden_layers=1, **sizes)).save_pretrained(
        folder
    )
    BertTokenizer(vocab={word: index for index, word in enumerate(WORDS)}).save_pretrained(folder)
    return folder


def tiny_cgformer(text_encoder):
    return {
        "model": "cgformer_swin_t",
        "model_args": SWIN | {"token_dim": 8, "text_encoder": str(text_encoder)},
        "weights": "none",
        "image_size": 48,
        "batch_size": 6,
        "device": "cpu",
    }


def write_mask_table(root, images=6):
    """Photos of several sizes, each with a bright box on the left and one at the top right."""
    root.mkdir(parents=True, exist_ok=True)
    rng, lines = np.random.default_rng(0), ["image,text,mask,category,split"]
    boxes = {"cat": np.s_[8:, :12], "dog": np.s_[:10, 16:]}
    for number in range(images):
        pixels = rng.integers(80, size=(20 + number, 36 - number, 3), dtype=np.uint8)
        split = "val" if number % 2 else "train"
        for channel, (name, box) in enumerate(boxes.items()):
            mask = np.zeros(pixels.shape[:2], np.uint8)
            mask[box] = pixels[(*box, channel)] = 255
            Image.fromarray(mask).save(root / f"{number}-{name}.png")
            for text in ("the left box", "cat") if name == "cat" else ("top dog",):
                lines.append(f"{number}.png,{text},{number}-{name}.png,{name},{split}")
        Image.fromarray(pixels).save(root / f"{number}.png")
    (root / "table.csv").write_text("\n".join(lines))
    return root / "table.csv"


def coco_file(segmentations):
    return {
        "images": [{"id": 7, "file_name": "a.jpg", "height": 20, "width": 30}],
        "categories": [{"id": 1, "name": "cat"}, {"id": 5, "name": "hot dog"}],
        "annotations": [
            {"id": number, "image_id": 7, "category_id": 1 + 4 * (number % 2), "segmentation": each}
            for number, each in enumerate(segmentations)
        ],
    }


def write_refer(root, segmentations, splits=("train",), name="refcoco", by="unc"):
    (root / name).mkdir(parents=True, exist_ok=True)
    (images := root / "images/mscoco/images/train2014").mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (30, 20), "grey").save(images / "a.jpg")
    (root / name / "instances.json").write_text(json.dumps(coco_file(segmentations)))
    refs = [
        {"ref_id": n, "ann_id": n, "image_id": 7, "split": split, "sentences": [{"sent": "cat"}]}
        for n in range(len(segmentations))
        for split in splits
    ]
    (root / name / f"refs({by}).p").write_bytes(pickle.dumps(refs, protocol=0))
    return root
