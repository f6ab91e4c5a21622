"""Weights from the Hugging Face hub."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from foveal.errors import InputError, first_line

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


@contextmanager
def reaching_hub(wanted: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # The hub's client raises its HTTP library's errors too, and that library has changed.
        library = type(error).__module__.partition(".")[0]
        if not isinstance(error, OSError) and not library.startswith(("http", "huggingface")):
            raise
        raise InputError(
            f"Could not download {wanted}: {first_line(error)}\n"
            "Check the name and the connection, give --weights a local file, or train from "
            "scratch with --weights none."
        ) from error


def download(location: str) -> Path:
    """ORG/NAME/FILE as a local file, or ORG/NAME as a folder with its weights and config.json."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    repository, file = "/".join(location.split("/")[:2]), "/".join(location.split("/")[2:])
    with reaching_hub(f"'hf:{location}'"):
        if file:
            return Path(hf_hub_download(repository, file))
        with suppress(EntryNotFoundError):
            hf_hub_download(repository, "config.json")
        *preferred, last = WEIGHT_FILES
        for name in preferred:
            with suppress(EntryNotFoundError):
                return Path(hf_hub_download(repository, name)).parent
        return Path(hf_hub_download(repository, last)).parent
