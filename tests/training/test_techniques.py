import json
from pathlib import Path

import pytest
import torch

import foveal
from foveal.tasks.classification.build import class_weights
from tests.support import TINY, StopAt, lines_of, reader_of, weights_of, write_class_folders


def test_a_student_learns_its_classes_from_a_teacher_that_has_more(photos, tmp_path):
    foveal.train(**TINY, data=photos, steps=40, lr=0.02, out="teacher")
    data = write_class_folders(tmp_path / "two", {"green": 10, "red": 10})
    distill = {"teacher": "teacher", "alpha": 1}
    run = foveal.train(**TINY, data=data, steps=40, lr=0.02, distill=distill, out="student")
    assert lines_of(run, "val_top1")[-1]["val_top1"] == 100

    write_class_folders(data, {"purple": 3})
    with pytest.raises(foveal.InputError, match="does not know the classes purple"):
        foveal.train(**TINY, data=data, distill=distill)


def test_a_changed_teacher_is_refused_on_resuming(photos):
    foveal.train(**TINY, data=photos, steps=2, out="teacher")
    foveal.train(
        **TINY, data=photos, steps=4, distill={"teacher": "teacher"}, out="run", hooks=[StopAt(2)]
    )
    foveal.train(out="teacher", steps=40, extend=True)
    with pytest.raises(foveal.InputError, match="teacher:"):
        foveal.train(out="run")


def test_a_distillation_head_alone_learns_from_a_timm_teacher(photos):
    sizes = {"patch_size": 8, "embed_dim": 12, "depth": 1}
    teacher = foveal.create_model(
        "vit_tiny_patch16_224", num_classes=3, **sizes | {"patch_size": 56}
    )
    torch.save(teacher.state_dict(), "teacher.pth")
    distill = {
        "teacher": "vit_tiny_patch16_224",
        "weights": "teacher.pth",
        "alpha": 1,
        "kind": "hard",
    }
    distill["model_args"] = sizes | {"patch_size": 56}
    student = {"model": "deit_tiny_distilled_patch16_224", "model_args": sizes, "weights": "none"}
    after = weights_of(
        foveal.train(**student, data=photos, image_size=16, steps=2, distill=distill)
    )
    assert after["head_dist.bias"].any()
    assert not after["head.bias"].any()


def test_balanced_loss_weights_are_scikit_learns(tmp_path):
    from sklearn.utils.class_weight import compute_class_weight

    write_class_folders(tmp_path, {"a": 1, "b": 2, "c": 7})
    samples = reader_of().splits(str(tmp_path))["train"]
    expected = compute_class_weight("balanced", classes=torch.arange(3).numpy(), y=samples.labels)
    recipe = foveal.Recipe(balance="loss", class_weights={"b": 2})
    assert class_weights(recipe, samples).tolist() == pytest.approx(expected * [1, 2, 1])


def test_a_model_is_scored_on_a_subset_of_its_classes(cli, photos, tmp_path):
    model = foveal.load(foveal.train(**TINY, data=photos, steps=4, out="run"))
    data = write_class_folders(tmp_path / "two", {"blue": 5, "red": 5})
    images, labels = sorted(data.glob("*/*.png")), torch.arange(10) // 5
    logits = []
    with model.module.register_forward_hook(lambda _, inputs, output: logits.append(output)):
        model.predict(images)
    expected = torch.nn.functional.cross_entropy(logits[0][:, [0, 2]], labels).item()

    Path("names.txt").write_text("red\r\nblue\r\n", encoding="utf-8-sig")
    for subset in ("data", "names.txt"):
        scores = json.loads(cli("eval", "run", "--data", data, "--classes", subset, "--json").out)
        assert scores["loss"] == pytest.approx(expected)

    # A list of rows, such as InternImage's map from ImageNet-22k, where -1 marks a missing class.
    (data / "blue").rename(data / "n01")
    (data / "red").rename(data / "n03")
    write_class_folders(data, {"n02": 1})
    Path("rows.txt").write_text("0\n-1\n2\n")
    scores = model.evaluate(data, classes="rows.txt")
    assert (scores["loss"], scores["skipped"]) == (pytest.approx(expected), 1)


def test_throughput_needs_no_data(cli):
    done = cli(
        "throughput", "small_cnn", "--image-size", 8, "--batch-size", 2, "--passes", 1, "--json"
    )
    figures = json.loads(done.out)
    assert (figures["image_size"], figures["batch_size"]) == (8, 2)
    assert min(figures["inference_images_per_second"], figures["training_images_per_second"]) > 0


def test_rows_pick_the_classes_of_nameless_weights_whatever_the_folders_are_called(tmp_path):
    torch.save(foveal.create_model("small_cnn").state_dict(), "weights.pth")
    model = foveal.load("small_cnn", weights="weights.pth", image_size=8)
    Path("rows.txt").write_text("2\n7\n1\n")
    folders = [
        write_class_folders(tmp_path / names, dict.fromkeys(names, 2)) for names in ("abc", "012")
    ]
    letters, numbers = (model.evaluate(folder, classes="rows.txt") for folder in folders)
    assert (numbers, numbers["count"]) == (letters, 6)
