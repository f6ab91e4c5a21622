"""The tool that pins a release finds the flags that the commands now take."""

import json
from pathlib import Path

from foveal.cli import COMMANDS, main
from foveal.config.recipe import recipe_class
from tests.formats.pin_release import flags_of


def test_it_finds_the_flags_of_the_first_release():
    pinned = json.loads(Path(__file__).with_name("54e9e3a").joinpath("flags.json").read_text())
    for command in COMMANDS:
        assert flags_of(command).keys() >= set(pinned.get(command, ())), command


def test_it_gives_every_field_values_that_the_parser_takes(capsys):
    flags = flags_of("train")
    assert {f"--{name}".replace("_", "-") for name in recipe_class().field_names()} <= flags.keys()
    assert flags["--precision"] == [["fp32"], ["bf16"], ["fp16"]]
    assert (flags["--no-compile"], flags["--mean"]) == ([[]], [["1", "1", "1"]])
    words = [word for flag, values in flags.items() for word in (flag, *values[-1])]
    assert main(["train", "none", *words]) == 2  # The parser would have exited.
    assert "'none'" in capsys.readouterr().err
