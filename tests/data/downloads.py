"""Writes miniatures of data sets as they are downloaded. No two pictures are alike."""

import io
import json
import struct
import tarfile
import zipfile

import numpy as np
from PIL import Image

_COLOURS = [(220, 30, 30), (30, 220, 30), (30, 30, 220), (220, 220, 30), (30, 220, 220)]
_random = np.random.default_rng(0)


def encoded(kind, form="JPEG"):
    """A noisy square whose colour tells its class."""
    pixels = np.add(_COLOURS[kind % 5], _random.integers(-25, 25, (32, 32, 3)))
    file = io.BytesIO()
    Image.fromarray(pixels.astype(np.uint8)).save(file, form)
    return file.getvalue()


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


def photo(path, kind):
    write(path, encoded(kind, {".png": "PNG", ".ppm": "PPM"}.get(path.suffix, "JPEG")))


def mask(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(_random.integers(0, 2, (32, 32), np.uint8) * 255).save(path)


def lines(path, rows, encoding="utf-8"):
    write(path, "".join(f"{row}\n" for row in rows).encode(encoding))


def class_folders(root, names, count):
    for kind, name in enumerate(names):
        for number in range(count):
            photo(root / name / f"{number}.jpg", kind)


def tiff(path, pixels, photometric, extra=()):
    """An uncompressed TIFF of any band count, which Pillow cannot write."""
    height, width, bands = pixels.shape
    data = pixels.astype(pixels.dtype.newbyteorder("<")).tobytes()
    tags = {
        256: [width], 257: [height], 258: [8 * pixels.itemsize] * bands, 259: [1],
        262: [photometric], 273: [8], 277: [bands], 278: [height], 279: [len(data)], 284: [1],
        338: list(extra), 339: [{"u": 1, "i": 2, "f": 3}[pixels.dtype.kind]] * bands,
    }  # fmt: skip
    entries = []
    for tag, values in tags.items():
        if values:
            packed = struct.pack(f"<{len(values)}H", *values)
            if len(packed) > 4:
                packed, data = struct.pack("<I", 8 + len(data)), data + packed
            entries.append(struct.pack("<HHI", tag, 3, len(values)) + packed.ljust(4, b"\0"))
    directory = struct.pack("<H", len(entries)) + b"".join(entries) + bytes(4)
    write(path, b"II*\0" + struct.pack("<I", 8 + len(data)) + data + directory)


def folders_and_val_table(root):
    class_folders(root / "train", ["cat", "dog"], 6)
    for number in range(4):
        photo(root / f"val/v_{number}.JPEG", number % 2)
    lines(
        root / "val.csv", ["ImageId,Label", *(f"v_{n},{['cat', 'dog'][n % 2]}" for n in range(4))]
    )


def label_in_file_name(root):
    for number in range(6):
        photo(root / f"train/cat.{number}.jpg", 0)
        photo(root / f"train/dog.{number}.jpg", 1)
        photo(root / f"test1/{number + 1}.jpg", number % 2)
    lines(root / "sampleSubmission.csv", ["id,label", *(f"{n + 1},0" for n in range(6))])


def oxford_pets(root):
    rows = {"trainval": [], "test": []}
    for kind, name in enumerate(["Bengal", "beagle", "pug"]):
        for number in range(6):
            photo(root / f"images/{name}_{number}.jpg", kind)
            mask(root / f"annotations/trimaps/{name}_{number}.png")
            row = f"{name}_{number} {kind + 1} {1 + (kind > 0)} {max(kind, 1)}"
            rows["trainval" if number < 4 else "test"].append(row)
    for name, own in rows.items():
        lines(root / f"annotations/{name}.txt", own)


def xlsx_labels(root):
    rows = [("file", "label"), *((f"{n}.jpg", ["cat", "dog"][n % 2]) for n in range(8))]
    for n in range(8):
        photo(root / f"batch{n // 4}/{n}.jpg", n % 2)
    cell = '<c t="inlineStr"><is><t>{}</t></is></c>'.format
    sheet = "".join(f"<row>{cell(a)}{cell(b)}</row>" for a, b in rows)
    with zipfile.ZipFile(root / "labels.xlsx", "w") as book:  # Only the sheet: enough to be seen.
        book.writestr(
            "xl/worksheets/sheet1.xml", f"<worksheet><sheetData>{sheet}</sheetData></worksheet>"
        )


def masks_beside_images(root):
    for kind, name in enumerate(["benign", "malignant"]):
        for number in range(4):
            photo(root / name / f"{name} ({number}).png", kind)
            mask(root / name / f"{name} ({number})_mask.png")


def twelve_bit_in_16(root):
    for kind, name in enumerate(["bar", "plain"]):
        (root / name).mkdir(parents=True, exist_ok=True)
        for number, (top, suffix) in enumerate(
            [(4095, "png"), (4095, "tif"), (1023, "png"), (255, "png")]
        ):
            values = _random.integers(0, top + 1, (32, 32)).astype(np.uint16)
            values[12:20] = values[12:20] if kind else top
            Image.fromarray(values).save(root / name / f"{number}_max{top}.{suffix}")


def float_tiff(root):
    for name, tops in {"cold": [0.5, 0.8, 1.0, 1.05], "warm": [1.2, 1.5, 2.0, 3.0]}.items():
        (root / name).mkdir(parents=True, exist_ok=True)
        for top in tops:
            values = np.linspace(0, top, 32 * 32, dtype=np.float32).reshape(32, 32)
            Image.fromarray(values).save(root / name / f"max{top}.tif")
    values = _random.uniform(0, 1, (32, 32)).astype(np.float32)
    values[0, 0] = -9999
    Image.fromarray(values).save(root / "nodata.tif")


def gbk_table(root):
    for n in range(8):
        photo(root / f"{n}.jpg", n % 2)
    lines(
        root / "labels.csv", ["file,label", *(f"{n}.jpg,{'猫狗'[n % 2]}" for n in range(8))], "gbk"
    )


def gbk_zip(root):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for n in range(8):
            archive.writestr(f"photos/{['Qq', 'Ww'][n % 2]}/{n}.jpg", encoded(n % 2))
    content = file.getvalue()
    for stand_in, name in {b"Qq": "猫", b"Ww": "狗"}.items():
        content = content.replace(b"photos/" + stand_in, b"photos/" + name.encode("gbk"))
    write(root / "photos.zip", content)


def space_separated_labels(root):
    rows = ["image,labels"]
    for n in range(12):
        photo(root / f"train_images/{n}.jpg", n % 4)
        rows.append(f"{n}.jpg,{['healthy', 'rust', 'scab', 'scab rust'][n % 4]}")
    lines(root / "train.csv", rows)


def group_leak(root):
    rows = ["image,patient_id,label"]
    for n in range(80):
        photo(root / f"images/{n}.jpg", n // 4 % 2)
        rows.append(f"{n}.jpg,P{n // 4},{['mel', 'nv'][n // 4 % 2]}")
    lines(root / "labels.csv", rows)


def coco_repeated_annotation_ids(root):
    images = [{"id": n, "file_name": f"{n}.jpg", "width": 32, "height": 32} for n in range(3)]
    outline = [[4, 4, 20, 4, 20, 20, 4, 20]]
    objects = [
        {"id": 1, "image_id": n, "category_id": 1, "segmentation": outline} for n in range(3)
    ]
    for number in range(3):
        photo(root / f"train2017/{number}.jpg", number)
    content = {"images": images, "annotations": objects, "categories": [{"id": 1, "name": "box"}]}
    lines(root / "annotations/instances_train2017.json", [json.dumps(content)])


def tiny_imagenet(root):
    names = ["n01", "n02", "n03"]
    for kind, name in enumerate(names):
        for number in range(5):
            photo(root / f"train/{name}/images/{name}_{number}.JPEG", kind)
        boxes = [f"{name}_{number}.JPEG\t0\t0\t9\t9" for number in range(5)]
        lines(root / f"train/{name}/{name}_boxes.txt", boxes)
    for number in range(6):
        photo(root / f"val/images/val_{number}.JPEG", number % 3)
        photo(root / f"test/images/test_{number}.JPEG", number % 3)
    rows = [f"val_{n}.JPEG\t{names[n % 3]}\t0\t3\t20\t31" for n in range(6)]
    lines(root / "val/val_annotations.txt", rows)
    lines(root / "wnids.txt", names)


def imagenet_kaggle(root):
    names, data = ["n01", "n02", "n03"], root / "ILSVRC/Data/CLS-LOC"
    train, val = [], []
    for kind, name in enumerate(names):
        for number in range(4):
            photo(data / f"train/{name}/{name}_{number}.JPEG", kind)
            train.append(f"{name}_{number},{name} {number} {kind} 20 30 ")
    for number in range(6):
        photo(data / f"val/v_{number:08}.JPEG", number % 3)
        photo(data / f"test/t_{number:08}.JPEG", number % 3)
        val.append(f"v_{number:08},{names[number % 3]} {number} 2 25 30 ")
    lines(root / "LOC_train_solution.csv", ["ImageId,PredictionString", *train])
    lines(root / "LOC_val_solution.csv", ["ImageId,PredictionString", *val])
    lines(
        root / "LOC_sample_submission.csv", ["ImageId,PredictionString", "t_00000000,n01 1 1 2 2"]
    )
    lines(root / "LOC_synset_mapping.txt", [f"{name} thing {name}" for name in names])
    lines(root / "ILSVRC/ImageSets/CLS-LOC/val.txt", [f"v_{n:08} {n + 1}" for n in range(6)])
    lines(root / "ILSVRC/Annotations/CLS-LOC/val/v_00000000.xml", ["<annotation/>"])


def cub200(root):
    names = ["001.Gull", "002.Tern", "003.Wren"]
    class_folders(root / "images", names, 6)
    rows = list(enumerate(((kind, n) for kind in range(3) for n in range(6)), 1))
    lines(root / "images.txt", [f"{i} {names[kind]}/{n}.jpg" for i, (kind, n) in rows])
    lines(root / "image_class_labels.txt", [f"{i} {kind + 1}" for i, (kind, _) in rows])
    lines(root / "train_test_split.txt", [f"{i} {int(n < 4)}" for i, (_, n) in rows])
    lines(root / "classes.txt", [f"{kind + 1} {name}" for kind, name in enumerate(names)])


def wrapper_folder(root):
    class_folders(root / "images/Images", ["beagle", "husky", "pug"], 4)
    lines(root / "annotations/Annotation/beagle/0", ["<annotation/>"])


def label_with_spaces(root):
    names, number = ["A320", "Cessna 172", "Falcon 900"], 0
    for split, count in {"train": 4, "val": 2, "test": 2}.items():
        rows = []
        for kind in list(range(3)) * count:
            number += 1
            photo(root / f"images/{number:07}.jpg", kind)
            rows.append(f"{number:07} {names[kind]}")
        lines(root / f"images_variant_{split}.txt", rows)


def uncertain_flags(root):
    head = "Path,Sex,Age,View,Edema,Fracture"
    for split, count in {"train": 12, "valid": 4}.items():
        rows = [head]
        for n in range(count):
            path = f"{split}/patient{n:05}/study1/view1.jpg"
            photo(root / path, n)
            flags = ["1.0", "", "-1.0", "0.0"][n % 4], ["", "1.0", "0.0"][n % 3]
            flags = flags if split == "train" else (float(n % 2), float(n < 2))
            rows.append(f"{root.name}/{path},Unknown,{40 + n},Frontal,{flags[0]},{flags[1]}")
        lines(root / f"{split}.csv", rows)


def tar_per_class(root):
    root.mkdir(parents=True, exist_ok=True)
    for kind, name in enumerate(["n01", "n02", "n03"]):
        with tarfile.open(root / f"{name}.tar", "w") as archive:
            for number in range(4):
                content, member = encoded(kind), tarfile.TarInfo(f"{name}_{number}.JPEG")
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))


def dicom_folders(root):
    for name in ["normal", "sick"]:
        for number in range(3):
            write(root / name / f"{number}.dcm", bytes(128) + b"DICM" + _random.bytes(64))


def multiband_tiff(root):
    for name in ["field", "lake"]:
        for number in range(4):
            pixels = _random.integers(0, 4000, (32, 32, 13)).astype(np.uint16)
            tiff(root / name / f"{number}.tif", pixels, 1, [0] * 12)


def roboflow_classes(root):
    for split, count in {"train": 8, "valid": 4, "test": 4}.items():
        rows = ["filename, cat, dog"]
        for number in range(count):
            photo(root / split / f"p{number}_jpg.rf.{split}.jpg", number % 2)
            rows.append(f"p{number}_jpg.rf.{split}.jpg, {1 - number % 2}, {number % 2}")
        lines(root / split / "_classes.csv", rows)
    lines(root / "README.roboflow.txt", ["Exported."])
