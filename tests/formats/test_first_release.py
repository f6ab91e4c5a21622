"""What commit 54e9e3a stored and accepted. Neither this file nor its fixtures may be changed to
suit a later release: one that cannot pass needs a migration."""

import inspect
import json
import shutil
import tomllib
from operator import attrgetter
from pathlib import Path

import pytest
from safetensors.torch import load_file

import foveal
from foveal.cli import main
from tests.formats.released import answers, data_of, fit_own_model, own_model, planned

PINNED = Path(__file__).with_name("54e9e3a")
KINDS = ["classification", "multi-label", "probe", "hf", "mae", "referring"]
POSITIONALS = {"predict": ["none", "x"], "train": [], "recipes": ["none"]}


def read(path):
    return json.loads(Path(path).read_text())


def logged(run, key):
    lines = map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())
    return {line["step"]: line[key] for line in lines if key in line}


def copied(kind):
    return Path(shutil.copytree(PINNED / kind, kind))


def assert_holds(found, pinned, exactly=False):
    """A later release may add entries, and another CPU may round otherwise."""
    for key, value in pinned.items():
        if isinstance(value, dict):
            assert_holds(found[key], value, exactly)
        elif exactly or isinstance(value, str) or key == "classes":
            assert found[key] == value, key
        else:
            assert found[key] == pytest.approx(value, rel=1e-3, abs=1e-3), key


def assert_ends_alike(run, finished):
    for key in ("loss", "val_loss"):
        assert_holds(logged(run, key), logged(finished, key))
    wanted = read(finished / "summary.json")
    keys = ("status", "steps", "metrics", "best_step", "best_weights")
    assert_holds(read(run / "summary.json"), {key: wanted[key] for key in keys})


@pytest.fixture(autouse=True)
def _inputs(_in_own_folder):
    copied("data"), copied("hub")


@pytest.mark.parametrize("kind", KINDS)
def test_a_model_answers_as_it_did(kind):
    assert_holds(answers(copied(kind) / "finished"), read(PINNED / kind / "answers.json"))


@pytest.mark.parametrize("kind", KINDS)
def test_a_stopped_run_opens_and_resumes_to_the_same_end(kind, cli):
    run = copied(kind) / "stopped"
    scores = json.loads(cli("eval", run, "--data", data_of(run), "--device", "cpu", "--json").out)
    assert_holds(scores, read(run / "summary.json")["metrics"])
    done = cli("resume", run, "--data", data_of(run))
    assert done.status == 0, done.err
    assert_ends_alike(run, PINNED / kind / "finished")
    assert_holds(answers(run), read(PINNED / kind / "answers.json"))


@pytest.mark.parametrize("kind", KINDS)
def test_a_finished_run_reports_and_extends(kind, cli):
    run = copied(kind) / "finished"
    assert cli("report", run).status == 0
    assert "<img" in (run / "report.html").read_text(encoding="utf-8")
    assert cli("resume", run, "--data", data_of(run), "--extend", "--steps", 8).status == 0
    assert list(logged(run, "lr")) == [2, 4, 6, 8]


@pytest.mark.parametrize("kind", KINDS)
def test_a_stored_recipe_keeps_every_setting(kind):
    stored = PINNED / kind / "finished"
    recipe = tomllib.loads((stored / "recipe.toml").read_text())
    del recipe["data"]
    assert_holds(planned(str(stored / "recipe.toml"), {"data": data_of(stored)}), recipe, True)


def test_a_trainers_run_resumes_and_its_weights_load():
    run = fit_own_model(copied("trainer") / "stopped").path
    assert_ends_alike(run, PINNED / "trainer" / "finished")
    model = own_model()
    model.load_state_dict(load_file(run / "last" / "model.safetensors"))
    wanted = load_file(PINNED / "trainer" / "finished" / "last" / "model.safetensors")
    assert_holds(model.state_dict(), {"3.weight": wanted["3.weight"].numpy()})


@pytest.mark.parametrize("command", read(PINNED / "flags.json"))
def test_every_flag_is_still_parsed(command, capsys):
    """The parser exits on a flag or a value that it does not know; the command returns."""
    flags = read(PINNED / "flags.json")[command]
    for turn in range(max(map(len, flags.values()), default=1)):
        words = [w for flag, values in flags.items() for w in (flag, *values[turn % len(values)])]
        assert main([command, *POSITIONALS.get(command, ["none"]), *words]) == 2
        assert "There is no field" not in capsys.readouterr().err


@pytest.mark.parametrize("preset", read(PINNED / "presets.json"))
def test_a_preset_plans_the_same_run(preset, cli):
    pinned = read(PINNED / "presets.json")[preset]
    assert_holds(tomllib.loads(cli("recipes", preset).out), pinned["recipe"], True)
    assert_holds(planned(preset, pinned["given"]), pinned["planned"], True)


@pytest.mark.parametrize("folder", read(PINNED / "folders.json"))
def test_the_same_command_gets_the_same_default_folder(folder):
    """Or it would begin a new run where it used to resume."""
    given = read(PINNED / "folders.json")[folder]
    assert foveal.train(given.pop("recipe", None), **given, dry_run=True).path == Path(folder)


def test_public_names_and_arguments_stay():
    pinned, model = read(PINNED / "python.json"), foveal.load(copied("multi-label") / "finished")
    assert set(pinned["names"]) <= set(foveal.__all__)
    for name, arguments in pinned["arguments"].items():
        owner, _, method = name.partition("model.")
        function = attrgetter(owner)(foveal) if owner else getattr(model, method)
        found = [each for each in inspect.signature(function).parameters if each in arguments]
        assert found == arguments
