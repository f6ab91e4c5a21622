import re
from itertools import product

import pytest

from foveal.cli import COMMANDS
from foveal.cli.topics import TOPICS
from foveal.config.fields import nest
from foveal.config.options import EvalOptions
from foveal.config.recipe import recipe_class
from foveal.errors import InputError


@pytest.fixture(autouse=True)
def _on_a_small_screen(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")


def flags_in(page):
    return re.findall(r"(?m)^  (--[\w.-]+)", page)


def topics_in(page):
    return re.findall(r"\w+", page.partition("The topics:")[2])


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_help_fits_one_screen_and_names_no_python_type(cli, command):
    done = cli(*command.split(), "--help")
    lines = done.out.splitlines()
    assert (done.status, done.err) == (0, "")
    assert len(lines) <= 40
    assert [line for line in lines if len(line) > 80] == []
    assert not re.search(r"\b(STR|INT|FLOAT|None|True|False)\b", done.out)


@pytest.mark.parametrize("command", COMMANDS)
def test_every_flag_is_explained_once(cli, command):
    page = cli(command, "--help", "all").out
    assert len(flags_in(page)) == len({*flags_in(page)})
    entries = re.split(r"(?m)^(?=  --)", page)[1:]
    assert [entry for entry in entries if not re.search(r"  [^-\s].*\w", entry)] == []


def test_train_shows_twenty_flags_and_has_each_flag_in_one_topic(cli):
    first = cli("train", "--help").out
    assert first.startswith("usage: foveal train [RECIPE]")
    assert len(flags_in(first)) == 20
    assert {"--data", "--model", "--image-size", "--budget", "--out"} < {*flags_in(first)}
    shown = [flag for t in topics_in(first) for flag in flags_in(cli("train", "-h", t).out)]
    every = sorted(f"--{name.replace('_', '-')}" for name in recipe_class().field_names())
    assert sorted(shown) == sorted(flags_in(cli("train", "--help", "all").out)) == every
    assert f"{len(every) - 20} more flags" in first


def test_the_topics_name_only_real_fields_and_none_twice():
    named = [field for topic in TOPICS.values() for field in topic.fields.split()]
    assert len(named) == len({*named})
    assert {*named} <= {*recipe_class().model_fields, *EvalOptions.model_fields}


@pytest.mark.parametrize("command", COMMANDS)
def test_the_examples_use_real_flags(cli, command):
    page = cli(command, "--help", "all").out
    examples = re.findall(rf"(?m)^  foveal {command} (.*?)(?: -- .*| #.*)?$", page)
    assert {*re.findall(r"--[\w.-]+", " ".join(examples))} <= {*flags_in(page)}


def test_help_takes_a_flags_name_and_forgives_a_wrong_topic(cli):
    assert cli("help", "train", "weight-decay").out.endswith("Default: 0.05.\n")
    assert "--ema.warmup, --ema.no-warmup" in cli("train", "--help", "optimizer").out
    first = cli("train", "--help").out
    assert cli("train", "--lr", "x", "--help", "--seed", 1) == (0, first, "")
    done = cli("train", "--help", "hardwear")
    assert (done.status, done.out, "Did you mean 'hardware'" in done.err) == (0, first, True)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train --epochz 3", "foveal train has no flag --epochz. Did you mean '--epochs'?"),
        ("train --flip 1", "foveal train has no flag --flip. Did you mean '--augment.flip'?"),
        ("train --seed 1 digits --lr x", "--lr takes a number, not 'x'."),
        ("train --batch_size=1.5", "--batch_size takes a whole number, not '1.5'."),
        ("train --compile --seed", "--seed takes a whole number."),
        ("train --mean 1 2", "--mean takes NUMBER NUMBER NUMBER, not '1 2'."),
        ("train --precision half", "--precision takes {fp32,bf16,fp16}, not 'half'."),
        ("train one two", "foveal train has no use for 'two'."),
        ("predict --top-k 2", "foveal predict needs MODEL."),
        ("train --lr 0", "lr cannot be 0.0. It should be greater than 0."),
        ("train --views 1", "views cannot be 1. It should be at least 2."),
        ("train --betas 0.9 2", "A value of betas cannot be 2.0. It should be less than 1."),
        ("sweep --over views=2.5", "views cannot be '2.5'. It should be a whole number."),
    ],
)
def test_a_mistake_in_the_arguments_is_named_in_plain_words(cli, command, message):
    done = cli(*command.split())
    assert (done.status, done.out, done.err.splitlines()[0]) == (2, "", f"error: {message}")


def test_no_refused_value_is_explained_in_pydantics_words():
    jargon = r"a valid|equal to|unable to|after validation|instance|constrained|Input|\w\.\d "
    kind, messages = recipe_class(), set()
    values = [-1, 2.5, 1e9, float("nan"), "", "a:b", [], [0.5], [1, 2, 3, 4], ["a"], {"a": []}]
    for name, value in product([*kind.field_names(), "mix"], values):
        try:
            kind.parse(nest({name: value}))
        except InputError as error:
            messages.add(str(error))
    assert len(messages) > 1000
    assert not [message for message in messages if re.search(jargon, message)]
