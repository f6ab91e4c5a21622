"""What every task must do. A task joins by adding cases/<name>.py, which holds:

settings(root)  Writes tiny data under root, and returns the fields for `foveal.train`. The data
                holds PNG files, and batch_size is even.
PREDICT_FLAGS   Optional: what `predict` needs besides the model and the images.
PREDICT_OUT     Optional: its --out. A name without an ending is a folder. Default: a CSV file.
"""

import csv
import html
import json
import math
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, fields
from functools import cached_property
from importlib import import_module
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
import torch
from PIL import Image

import foveal
from foveal.config.fields import flatten
from foveal.config.recipe_files import read_recipe, to_toml
from foveal.config.run_folder import FINDINGS, REVIEW
from foveal.heads import main_output
from foveal.registry import BUILTIN, get_spec
from foveal.training.run import stored_run
from tests import processes
from tests.models.mock_hub import WRITER, card_data, serving_hub
from tests.notebook_support import Shown
from tests.pretend_gpu import pretend_gpu
from tests.serving_support import page_of, pixels_of, serving
from tests.support import (
    StopAt,
    assert_same_run,
    assert_same_weights,
    lines_of,
    summary_of,
    weights_of,
)
from tests.sweep_support import table_of, train_in_this_process

TASKS = {name: name for name in BUILTIN} | {"keypoints": "examples.keypoints:SPEC"}
# Adam would blow the last bits of a near-zero gradient up into a whole step.
RUN = {"steps": 6, "eval_every": 3, "log_every": 1, "save_every": 2, "workers": 0}
RUN |= {"optimizer": "sgd", "lr": 0.01, "device": "cpu"}


@dataclass
class Case:
    name: str
    module: ModuleType
    root: Path

    @cached_property
    def fields(self):
        torch.manual_seed(0)
        fields = self.module.settings(self.root) | RUN | {"task": TASKS[self.name]}
        # The micro-batches of one process are then those of two.
        return fields | {"micro_batch": fields["batch_size"] // 2}

    @cached_property
    def run(self):
        """The uninterrupted run that the tests share. They must not change it."""
        assert foveal.train(**self.fields, out=self.root / "run").status == "finished"
        return self.root / "run"

    @property
    def flags(self):
        """A stored model never imports its task, so one that is not installed is named again."""
        return [] if self.name in BUILTIN else ["--task", TASKS[self.name]]

    @property
    def images(self):
        data = Path(self.fields["data"])
        return sorted((data if data.is_dir() else data.parent).rglob("*.png"))[:2]

    @property
    def text_field(self):
        flags = getattr(self.module, "PREDICT_FLAGS", ())
        return {"text": flags[flags.index("--text") + 1]} if "--text" in flags else {}

    def recipe_file(self):
        Path("recipe.toml").write_text(to_toml(flatten(self.fields)))
        return "recipe.toml"

    def predict(self, cli, run, *images):
        out = Path(getattr(self.module, "PREDICT_OUT", "answers.csv"))
        flags = [*self.flags, *getattr(self.module, "PREDICT_FLAGS", ()), "--workers", 0]
        succeeded(cli("predict", run, *images, *flags, "--out", out))
        return out

    def scores(self, cli, run):
        return json.loads(succeeded(cli("eval", run, *self.flags, "--json", "--workers", 0)))


@pytest.fixture(scope="module", params=TASKS)
def case(request, tmp_path_factory):
    name = request.param
    assert Path(__file__).with_name("cases").joinpath(f"{name}.py").exists(), "add the task's case"
    return Case(name, import_module(f"tests.tasks.cases.{name}"), tmp_path_factory.mktemp(name))


def succeeded(outcome):
    assert outcome.status == 0, outcome.err
    return outcome.out


def test_check_names_the_task_and_counts_the_images(case, cli):
    data = case.fields["data"]
    found = json.loads(succeeded(cli("check", data, "--task", TASKS[case.name], "--json")))
    assert (found["task"], found["problems"]) == (case.name, [])
    assert found["images"].keys() == found["splits"].keys()
    assert found["images"]["train"] > 0


def test_images_in_memory_get_the_answers_of_their_files(case):
    model = foveal.load(case.run, task=TASKS[case.name], workers=0)
    text = getattr(case.module, "PREDICT_FLAGS", ())[1:] if case.name == "referring" else ()
    first, second = case.images
    pixels = torch.from_numpy(foveal.read_image(second)).permute(2, 0, 1)
    held = model.predict([first.read_bytes(), pixels, second, b"broken"], text)
    Path("broken.png").write_bytes(b"broken")
    files = model.predict([first, second, second, "broken.png"], text)
    assert [each.path for each in held] == ["<image 0>", "<image 1>", str(second), "<image 3>"]
    assert [each.error for each in held] == [None] * 3 + ["it is empty or not an image"]
    for ours, theirs in zip(held, files, strict=True):
        for name in (each.name for each in fields(ours) if each.compare or each.name == "mask"):
            if name != "path":
                np.testing.assert_equal(getattr(ours, name), getattr(theirs, name))


def test_a_notebook_shows_the_run_and_the_answers(case):
    run = Shown(stored_run(case.run, get_spec(TASKS[case.name])))
    assert run.files[0].startswith(b"<svg")
    assert summary_of(case.run)["metrics"].keys() - {"count", "skipped"} <= {*run.texts}

    model = foveal.load(case.run, task=TASKS[case.name], workers=0)
    text = getattr(case.module, "PREDICT_FLAGS", ())[1:] if case.name == "referring" else ()
    file, held = (
        Shown(model.predict([image, b"broken"], text))
        for image in (case.images[0], foveal.read_image(case.images[0]))
    )
    (ours,), (theirs,) = held.pictures, file.pictures
    assert np.abs(np.asarray(ours, float) - np.asarray(theirs, float)).mean() < 8
    *answer, name, error, _ = held.texts
    assert (name, error) == ("<image 0>", "No answer: it is empty or not an image")
    assert answer == file.texts[:-3]
    assert answer or case.name == "mae"


def test_a_run_trains_and_stores_its_task(case):
    losses = [line["loss"] for line in lines_of(case.run, "grad_norm")]
    assert len(losses) == RUN["steps"]
    assert all(map(math.isfinite, losses))
    spec = get_spec(TASKS[case.name])
    config = json.loads((case.run / "best/config.json").read_text())
    assert (config["task"], config["format"]) == (case.name, spec.model_format)
    assert not spec.metrics or spec.metrics[0].key in summary_of(case.run)["metrics"]
    sections = {name.partition(".")[0] for name in read_recipe(case.run / "recipe.toml")}
    assert sections & TASKS.keys() == ({case.name} if spec.config else set())


def test_a_pushed_model_gives_the_same_answers_and_tells_no_path(case, cli, monkeypatch, tmp_path):
    run, data = case.run, case.fields["data"]

    def answers(model):
        out = case.predict(cli, model, *case.images)
        files = {
            file.name: file.read_bytes() for file in (out.iterdir() if out.is_dir() else [out])
        }
        flags = [*case.flags, "--data", data, "--json", "--workers", 0]
        shutil.rmtree(out) if out.is_dir() else out.unlink()
        return files, succeeded(cli("eval", model, *flags))

    with serving_hub(monkeypatch, tmp_path / "hub", WRITER) as hub:
        succeeded(cli("push", run, "me/model"))
        assert answers("hf:me/model") == answers(run)
    files = hub.files("me/model")
    names = {".gitattributes", "README.md", "config.json", "model.safetensors"}
    assert files.keys() == names | ({"tokenizer.json"} if case.name == "referring" else set())
    assert card_data(files["README.md"].decode())["tags"] == ["foveal", case.name]
    sent = b"".join([*files.values(), *hub.received])
    for secret in (case.root.name, case.root.parent.name, *(image.name for image in case.images)):
        assert secret.encode() not in sent


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_bits(case, cli):
    command = ("train", case.recipe_file(), "--out", "run", "--save-every", 1)
    with processes.started(*processes.FOVEAL, *command) as process:
        processes.wait_until(lambda: processes.saved_step("run"), process, interval=0.001)
        processes.kill(process)
    assert 0 < processes.saved_step("run") < RUN["steps"]
    succeeded(cli("resume", "run"))
    assert_same_run("run", case.run)
    assert Path("run/best/config.json").read_text() == (case.run / "best/config.json").read_text()


@pytest.mark.slow
def test_two_processes_train_as_one_does(case):
    succeeded(processes.run("train", case.recipe_file(), "--out", "run", "--devices", 2))
    # Each process keeps BatchNorm statistics of its own micro-batches, and scores by them.
    ours, theirs = (
        {name: tensor for name, tensor in weights_of(run).items() if not is_statistic(name)}
        for run in ("run", case.run)
    )
    assert_same_weights(ours, theirs, tolerance=1e-5)
    assert summary_of("run")["metrics"]["count"] == summary_of(case.run)["metrics"]["count"]
    assert Path("run", REVIEW).exists() == (case.run / REVIEW).exists()


def is_statistic(name):
    return name.endswith(("running_mean", "running_var", "num_batches_tracked", "threshold"))


def test_eval_equals_the_summary(case, cli):
    assert case.scores(cli, case.run) == pytest.approx(summary_of(case.run)["metrics"], abs=1e-6)


def test_predict_answers_for_each_image_that_can_be_read(case, cli):
    Path("broken.png").write_bytes(b"no image")
    out = case.predict(cli, case.run, *case.images, "broken.png")
    if out.is_dir():
        assert all(any(out.glob(f"{image.stem}*")) for image in case.images)
        assert not any(out.glob("broken*"))
    else:
        rows = csv.DictReader(out.read_text().splitlines())  # A detector has one for each box.
        errors = {row["path"]: bool(row["error"]) for row in rows}
        assert [*errors] == [*map(str, case.images), "broken.png"]
        assert [*errors.values()] == [False, False, True]


@pytest.fixture(scope="module")
def served(case):
    pytest.importorskip("fastapi")
    # A detector of six steps is sure of nothing.
    flags = ["--detection.threshold", 0.001] * (case.name == "detection")
    with serving(case.run, *case.flags, *flags) as served:
        yield served


def test_the_server_gives_predicts_answers_as_its_schema_says(case, served):
    options = {"detection": {"threshold": 0.001}} if case.name == "detection" else {}
    model = foveal.load(case.run, task=TASKS[case.name], workers=0, **options)
    paths = case.images * 2
    contents = [*map(Path.read_bytes, paths), paths[0].read_bytes()[:50]]
    with ThreadPoolExecutor(len(contents)) as pool:
        *responses, broken = pool.map(lambda each: served.post(each, **case.text_field), contents)
    assert broken.status_code == 422
    schema = served.client.get("/openapi.json").json()["components"]["schemas"]["Prediction"]
    for path, answer in zip(paths, (each.json() for each in responses), strict=True):
        assert [*answer, "preview"] == [*schema["properties"]]
        [expected] = model.predict(path, **case.text_field)
        for name in answer.keys() - {"top", "classes"}:
            ours, theirs = answer[name], getattr(expected, name)
            if name in ("mask", "picture"):
                assert np.array_equal(
                    pixels_of(ours), theirs * (255 if theirs.dtype == bool else 1)
                )
            elif name in ("boxes", "intervals"):
                ours, theirs = ([*v.values()] if type(v) is dict else v for v in (ours, theirs))
                np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-2)
            elif name in ("label", "labels", "text"):
                np.testing.assert_equal(ours, theirs)
            else:
                assert ours == pytest.approx(theirs, rel=1e-5, abs=1e-5)
        for each in answer.get("classes", ()):
            assert each["label"] == model.classes[each["index"]]
            assert each["pixels"] == (expected.mask == each["index"]).sum()
    if case.text_field:
        for text in (" ", "a" * 1001):
            assert served.post(contents[0], text=text).status_code == 422


def test_the_servers_preview_is_predicts_picture_made_small(case, served):
    Image.open(case.images[0]).convert("RGB").resize((1280, 320)).save("large.png")
    answer = served.post(Path("large.png").read_bytes(), preview="1", **case.text_field).json()
    model = foveal.load(case.run, task=TASKS[case.name], workers=0)
    [expected] = model.predict("large.png", **case.text_field)
    drawn = expected.picture
    picture = Image.open("large.png") if drawn is None else Image.fromarray(drawn)
    assert (answer["preview"]["width"], answer["preview"]["height"]) == picture.size
    picture.thumbnail((1024, 1024))
    difference = pixels_of(answer["preview"]["image"]) - np.asarray(picture, int)
    assert np.median(np.abs(difference)) < 8  # It is a JPEG.


@pytest.mark.slow
def test_the_servers_page_shows_the_answer(case, served, browser):
    answer = served.post(case.images[0].read_bytes(), preview="1", **case.text_field).json()
    with page_of(browser, served.url) as page:
        page.set_input_files("#file", case.images[0])
        if case.text_field:
            page.fill("#text", case.text_field["text"])
            page.press("#text", "Enter")
        page.locator("#figure img").evaluate("image => image.decode()")
        assert page.get_attribute("#figure img", "src") == answer["preview"]["image"]
        assert page.locator(".box bdi").all_text_contents() == answer.get("labels", [])
        names = [each["label"] for each in answer.get("top", answer.get("classes", ()))]
        names += [*answer.get("values", ()), *answer.get("labels", ()), *filter(answer.get, "xy")]
        assert page.locator(".name").all_text_contents() == names
        assert answer.get("label", answer.get("text", "")) in page.inner_text("#facts")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The Triton form")
def test_a_model_from_a_pretend_gpu_exports_and_names_its_task(case, cli):
    onnx = pytest.importorskip("onnx")
    with pretend_gpu():
        foveal.train(**case.fields | {"device": None, "steps": 2}, out="run")
    succeeded(cli("export", "run", *case.flags))  # It compares the file with the model itself.
    metadata = {each.key: each.value for each in onnx.load("model.onnx").metadata_props}
    assert metadata["task"] == case.name


def test_the_report_states_the_result(case, cli):
    succeeded(cli("report", case.run, "--out", "again.html"))
    scores = summary_of(case.run)["metrics"]
    metrics = [each for each in get_spec(TASKS[case.name]).metrics if each.key in scores]
    for page in (case.run / "report.html", Path("again.html")):
        text = html.unescape(page.read_text())
        assert all(each.title in text for each in metrics)
        for each in metrics:
            assert each.sentence.format(value=scores[each.key], count=scores["count"]) in text
    assert (case.run / FINDINGS).exists(), "the task's `report` has failed"
    assert (case.run / REVIEW).exists() != (case.name in ("mae", "referring"))


@pytest.mark.slow
def test_a_sweep_ranks_folds_that_eval_scores_alike(case, cli, monkeypatch):
    train_in_this_process(monkeypatch)
    ranking = succeeded(cli("sweep", case.recipe_file(), "--folds", 2, "--steps", 1, "--out", "s"))
    key = next((metric.key for metric in get_spec(TASKS[case.name]).metrics), "loss")
    assert ranking.split()[:2] == ["setting", key]
    assert "over 2 runs" in ranking
    scored = case.scores(cli, "s/fold=2")[key]
    assert float(table_of("s")["fold=2"][key]) == pytest.approx(scored, abs=1e-6)


def test_throughput_times_the_trained_model(case, cli):
    flags = ("--passes", 1, "--batch-size", 2, "--device", "cpu", "--json")
    speeds = json.loads(succeeded(cli("throughput", case.run, *case.flags, *flags)))
    assert speeds["training_images_per_second"] > 0


def marked(output, target):
    return {"loss": main_output(output).float().square().mean(), "mark": torch.tensor(7.0)}


def test_a_loss_of_the_users_is_used_or_refused(case):
    fields = case.fields | {"steps": 1, "loss": "tests.tasks.test_conformance:marked"}
    try:
        run = foveal.train(**fields, out="run")
    except foveal.InputError as error:
        refusal = str(error)
    else:
        assert [line["mark"] for line in lines_of(run, "grad_norm")] == [7]
        return
    assert "has no effect" in refusal


@pytest.mark.filterwarnings("ignore:The Triton form")
def test_a_run_trains_resumes_scores_and_predicts_on_a_pretend_gpu(case, cli):
    fields = case.fields | {"device": None, "micro_batch": None, "steps": 2}
    with pretend_gpu():
        run = foveal.train(**fields, out="run", hooks=[StopAt(1)])
        assert (run.settings["device"], run.status) == ("cuda", "stopped")
        run = foveal.train(out="run")
        assert case.scores(cli, "run") == pytest.approx(run.metrics, abs=1e-4)
        case.predict(cli, "run", case.images[0])
