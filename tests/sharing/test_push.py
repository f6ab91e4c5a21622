"""`foveal push`, to a hub on loopback. test_conformance.py pushes a model of each task."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from markdown_it import MarkdownIt

import foveal
from foveal.model_folder import FrozenWeights, read_config, read_weights, write_model_folder
from foveal.tensor_files import write_safetensors
from tests import processes
from tests.models.backbones import write_backbone
from tests.models.mock_hub import READER, WRITER, card_data, serving_hub
from tests.support import TINY, summary_of

QUICK = {"steps": 2, "batch_size": 4, "workers": 0, "device": "cpu"}


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    with serving_hub(monkeypatch, tmp_path / "hub", WRITER) as hub:
        yield hub


@pytest.fixture(scope="module")
def run(photos, tmp_path_factory):
    fields = {name: value for name, value in TINY.items() if name != "epochs"} | QUICK
    return foveal.train(data=photos, out=tmp_path_factory.mktemp("push") / "run", **fields).path


def copy_of(run, **changes):
    folder = Path(shutil.copytree(run / "best", "copy"))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))
    return folder


def pushed(cli, hub, source, *flags):
    outcome = cli("push", source, "me/model", *flags)
    assert outcome.status == 0, outcome.err
    return hub.files("me/model")


def assert_same_answers(local, photos):
    theirs, ours = (
        foveal.load(each, workers=0).predict([photos / "val"], top_k=3)
        for each in ("hf:me/model", local)
    )
    assert [each.top for each in theirs] == [each.top for each in ours]


def test_a_new_repository_is_private_and_gets_one_commit(cli, hub, run):
    assert (run / "best/familiarity.tensors").is_file()
    files = pushed(cli, hub, run)
    assert (hub.private, len(hub.commits)) == ({"me/model"}, 2)  # The first made the repository.
    assert "familiarity.tensors" not in files
    assert "unfamiliar_above" not in json.loads(files["config.json"])
    card = files["README.md"].decode()
    assert card_data(card) == {
        "library_name": "foveal",
        "pipeline_tag": "image-classification",
        "tags": ["foveal", "classification"],
    }
    shown = float(re.search(r"`top1` \| (\S+)", card)[1])
    assert shown == pytest.approx(summary_of(run)["metrics"]["top1"], abs=0.01)
    assert "from scratch" in card


def test_the_cards_example_runs(cli, hub, run, photos):
    card = pushed(cli, hub, run)["README.md"].decode()
    shutil.copy(next(photos.rglob("*.png")), "image.png")
    exec(re.search(r"```python\n(.*?)```", card, re.DOTALL)[1], names := {})
    assert names["predictions"][0].label in ("red", "green", "blue")


def test_only_the_best_weights_get_the_runs_scores(cli, hub, run):
    assert b"top1" in pushed(cli, hub, run / "best")["README.md"]
    assert b"top1" not in pushed(cli, hub, run / "last")["README.md"]


def test_a_dry_run_shows_what_a_push_sends_and_needs_no_token(cli, hub, run, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "")
    outcome = cli("push", run, "me/model", "--dry-run")
    assert (outcome.status, hub.received, hub.requests) == (0, [], [])
    assert "Left out: familiarity.tensors" in outcome.err
    monkeypatch.setenv("HF_TOKEN", WRITER)
    files = pushed(cli, hub, run)
    assert all(files[name].decode() in outcome.out for name in ("README.md", "config.json"))


def test_a_repositorys_visibility_is_never_changed_or_overlooked(cli, hub, run):
    hub.commit("me/model", {})
    assert "is public, so nothing was sent" in cli("push", run, "me/model").err
    hub.private.add("me/model")
    assert "is private" in cli("push", run, "me/model", "--public").err
    assert hub.received == []
    assert cli("push", run, "me/open", "--public", "--license", "mit").status == 0
    assert hub.private == {"me/model"}
    assert card_data(hub.files("me/open")["README.md"].decode())["license"] == "mit"


def test_files_that_are_there_are_kept_and_do_no_harm(cli, hub, run, photos):
    stale = ["frozen.safetensors", "familiarity.tensors", "tokenizer.json", "pytorch_model.bin"]
    kept = dict.fromkeys([*stale, "notes.md"], b"old")
    hub.commit("me/model", kept | {"README.md": b"Mine."})
    hub.private.add("me/model")
    assert "README.md, which foveal did not push" in cli("push", run, "me/model").err
    assert pushed(cli, hub, run, "--overwrite").items() >= kept.items()
    assert_same_answers(run, photos)


def test_a_second_push_replaces_the_cached_model_even_with_a_frozen_part(cli, hub, run, photos):
    pushed(cli, hub, run)
    assert_same_answers(run, photos)
    weights = read_weights(run / "best/model.safetensors")
    head = {name: torch.rand_like(weights.pop(name)) for name in ("head.weight", "head.bias")}
    write_model_folder(Path("new"), head, read_config(run / "best"), {}, FrozenWeights(weights))
    assert "frozen.safetensors" not in pushed(cli, hub, "new")
    assert_same_answers("new", photos)


def test_other_files_and_metadata_stay_behind(cli, hub, run):
    folder = copy_of(run)
    (folder / "holiday.png").write_bytes(b"holiday")
    weights = {k: v.clone() for k, v in read_weights(folder / "model.safetensors").items()}
    write_safetensors(folder / "model.safetensors", weights, {"from": "holiday"})
    assert b"holiday" not in b"".join([*pushed(cli, hub, folder).values(), *hub.received])


@pytest.mark.parametrize("value", ["/home/ann/x", ["C:\\ann"], "ann.pth", {"a/b": 1}, "ann"])
def test_a_path_among_a_models_arguments_is_refused(cli, hub, run, value):
    Path("ann").mkdir()
    folder = copy_of(run, architecture="anns_nets:tiny", model_args={"init": value})
    outcome = cli("push", folder, "me/model")
    assert (outcome.status, hub.received) == (2, [])
    assert "model_args.init" in outcome.err


def test_the_users_module_is_not_named(cli, hub, run):
    files = pushed(cli, hub, copy_of(run, architecture="anns_nets:tiny"))
    assert b"anns_nets" not in b"".join(files.values())
    assert b'model="package.module:factory"' in files["README.md"]
    with pytest.raises(foveal.InputError, match="name it again"):
        foveal.load("hf:me/model")


def test_a_backbone_from_a_folder_is_not_named_and_still_opens(cli, hub, photos):
    write_backbone(Path("secret/backbone"))
    fields = QUICK | {"data": photos, "image_size": 28}
    local = foveal.train(model="hf:secret/backbone", **fields)
    files = pushed(cli, hub, local.path)
    assert b"secret" not in b"".join([*files.values(), *hub.received])
    assert b"starting weights are not recorded" in files["README.md"]
    assert_same_answers(local, photos)
    assert foveal.train(weights="hf:me/model", **fields, out="on").status == "finished"
    assert not any("secret" in path or "local" in path for path in hub.requests)


def test_a_dataframe_and_a_file_of_weights_leave_no_trace(cli, hub, run, photos):
    pandas = pytest.importorskip("pandas")
    paths = sorted((photos / "train").rglob("*.png"))
    frame = pandas.DataFrame({"image": map(str, paths), "label": [p.parent.name for p in paths]})
    weights = {k: v.clone() for k, v in read_weights(run / "best/model.safetensors").items()}
    torch.save(weights, "secret.pth")
    fields = {name: value for name, value in TINY.items() if name != "epochs"} | QUICK
    local = foveal.train(**fields | {"weights": "secret.pth"}, data=frame, out="secret-run")
    files = pushed(cli, hub, local.path)
    sent, data = b"".join([*files.values(), *hub.received]), Path(local.settings["data"])
    for name in ("secret", paths[0].name, photos.parent.name, data.parent.name, data.name):
        assert name.encode() not in sent
    assert b"starting weights are not recorded" in files["README.md"]
    assert_same_answers(local, photos)


def test_the_licence_is_that_of_the_commit_that_the_model_began_from(cli, hub, run):
    first = hub.commit("org/a", {"README.md": b"---\nlicense: cc-by-nc-4.0\n---\n"})
    hub.commit("org/a", {"README.md": b"---\nlicense: mit\n---\n"})
    revisions = {
        "org/a": first,
        "org/b": hub.commit("org/b", {"README.md": b"---\nlicense: other\nlicense_name: b\n---\n"}),
        "org/c": hub.commit("org/c", {"README.md": b"---\ntags: [c]\n---\n"}),
        "org/gone": first,
    }
    card = pushed(cli, hub, copy_of(run, revisions=revisions))["README.md"].decode()
    assert card_data(card)["base_model"] == [*revisions]
    assert "license" not in card_data(card)
    for line in ("a` | `cc-by-nc-4.0`", "b` | `b`", "c` | not stated", "gone` | not known"):
        assert f"| `org/{line}" in card


def test_timms_weights_are_traced_through_earlier_runs(cli, hub, run):
    for name, weights in (("first", "pretrained"), ("second", Path("first").absolute())):
        shutil.copytree(run / "best", f"{name}/best")
        Path(name, "recipe.toml").write_text(f'model = "resnet18.tv_in1k"\nweights = "{weights}"')
    card = pushed(cli, hub, "second")["README.md"].decode()
    assert "| `timm/resnet18.tv_in1k` | `bsd-3-clause`, according to timm |" in card
    assert "not recorded." not in card
    shutil.rmtree("first")
    assert b"starting weights are not recorded" in pushed(cli, hub, "second")["README.md"]


def test_names_of_classes_stay_text(cli, hub, run):
    names = ["```\n# x\n---\nlicense: mit", "<img src=x> [a](b) | N/A", "````"]
    card = pushed(cli, hub, copy_of(run, classes=names))["README.md"].decode()
    assert "license" not in card_data(card)
    blocks = [each.content for each in MarkdownIt().parse(card) if each.info == "text"]
    assert blocks == ["".join(name.replace("\n", "\\n") + "\n" for name in names)]


@pytest.mark.parametrize(
    ("token", "name", "words"),
    [
        ("", "me/model", "hf auth login"),
        ("hf_expired", "me/model", "refuses the token"),
        (READER, "me/model", "may not write to me/model"),
        (WRITER, "others/model", "may not write to others/model"),
        *((WRITER, name, "ORG/NAME") for name in ("model", "me/a/b", "me/a b", "me/é", "me/..")),
    ],
)
def test_a_bad_token_or_name_is_explained(cli, hub, run, monkeypatch, token, name, words):
    monkeypatch.setenv("HF_TOKEN", token)
    outcome = cli("push", run, name)
    assert (outcome.status, hub.commits) == (2, {})
    assert words in outcome.err


def test_other_failures_are_explained(cli, hub, run):
    assert "does not exist" in cli("push", "nothing", "me/model").err
    assert '"license" must be' in cli("push", run, "me/model", "--license", "mine").err
    hub.is_down = True
    outcome = cli("push", run, "me/model")
    assert (outcome.status, "Check the connection" in outcome.err) == (1, True)
    assert hub.files("me/model").keys() == {".gitattributes"}


@pytest.mark.slow
def test_the_command_takes_its_hub_and_token_from_the_environment(hub, run):
    settings = {"HF_ENDPOINT": hub.url, "HF_HOME": Path("home").absolute(), "HF_HUB_OFFLINE": 0}
    outcome = processes.run("push", run, "me/model", fresh=True, HF_HUB_DISABLE_XET=1, **settings)
    assert f"Pushed to {hub.url}/me/model (private)" in outcome.err
    assert "model.safetensors" in hub.files("me/model")
