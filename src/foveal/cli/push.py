from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from tyro.conf import FlagCreatePairsOff, Positional

from foveal.cli.flags import parse
from foveal.cli.startup import starting
from foveal.errors import listing
from foveal.reporting.console import say
from foveal.reporting.text import printable


@dataclass
class Push:
    source: Positional[str]
    """A model folder, or a run folder."""
    repository: Positional[str]
    """ORG/NAME on the hub. It is made if it does not exist."""
    public: FlagCreatePairsOff[bool] = False
    """Let anyone download the model. Without this, it goes only to a private repository."""
    license: str | None = None
    """The licence that you give the model, by the hub's name for it, such as apache-2.0."""
    overwrite: FlagCreatePairsOff[bool] = False
    """Replace a model or a README.md that foveal did not push."""
    dry_run: FlagCreatePairsOff[bool] = False
    """Print the model card, config.json and the list of files, and send nothing."""


def run(arguments: Sequence[str]) -> None:
    command, _ = parse("push", arguments, Push)

    with starting():
        from foveal.model_folder import CONFIG
        from foveal.sharing.card import CARD
        from foveal.sharing.package import write_package
        from foveal.sharing.upload import repository_name, require_token, upload

    repository = repository_name(command.repository)
    if not command.dry_run:
        require_token()
    with TemporaryDirectory(prefix="foveal-push-") as scratch:
        folder = Path(scratch)
        left_out = write_package(command.source, folder, repository, command.license)
        for name in (CARD, CONFIG) if command.dry_run else ():
            print(f"==> {name} <==", printable((folder / name).read_text("utf-8")), sep="\n")
        for file in sorted(folder.iterdir()):
            say(f"{file.name:20}{file.stat().st_size:>15,} bytes")
        if left_out:
            say(f"Left out: {listing(left_out)}")
        kind = "public" if command.public else "private"
        if command.dry_run:
            say(f"Nothing was sent. Without --dry-run, these go to the {kind} model {repository}.")
        else:
            address = upload(folder, repository, command.public, command.overwrite)
            say(f'Pushed to {address} ({kind}). Open it with foveal.load("hf:{repository}").')
