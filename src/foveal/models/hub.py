"""Files from the Hugging Face hub. What is in the cache is used without asking the network."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from foveal.errors import InputError, first_line

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")

_CONFIG = "config.json"
# A push to the default model's repository must not change what the same command trains.
_PINNED = {"facebook/dinov2-small": "ed25f3a31f01632728cabb09d1542f84ab7b0056"}


class MissingFile(InputError):
    """The repository has none of the files that would do."""


@contextmanager
def reaching_hub(wanted: str) -> Iterator[None]:
    """Turns a failed download into an InputError."""
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

    try:
        yield
    except Exception as error:
        # The hub's client raises its HTTP library's errors too, and that library has changed.
        library = type(error).__module__.partition(".")[0]
        if not isinstance(error, OSError) and not library.startswith(("http", "huggingface")):
            raise
        if isinstance(error, GatedRepoError):
            advice = "It is gated: ask for access on its page of the hub, then run `hf auth login`."
        elif isinstance(error, RepositoryNotFoundError):
            advice = "Check the name. For a private repository, run `hf auth login`."
        else:
            advice = (
                "Check the name and the connection, give --weights a local file, or train from "
                "scratch with --weights none."
            )
        raise InputError(f"Could not download {wanted}: {first_line(error)}\n{advice}") from error


def fetch(repository: str, choices: Sequence[str], beside: Sequence[str] = ()) -> Path:
    """Returns the first of the files `choices` that the repository has, as a local file.

    config.json and the files `beside` come with it, where the repository has them.
    """
    from huggingface_hub import constants
    from huggingface_hub.utils import WeakFileLock  # type: ignore[attr-defined]

    with reaching_hub(f"'hf:{repository}'"):
        if path := _cached(repository, choices):
            return path
        # Of the processes that share a cache, one asks the hub and the others find its files.
        lock = Path(constants.HF_HUB_CACHE, ".locks", f"foveal--{repository.replace('/', '--')}")
        lock.parent.mkdir(parents=True, exist_ok=True)
        with WeakFileLock(lock):
            return _cached(repository, choices) or _download(repository, choices, beside)


def download(location: str) -> Path:
    """Downloads ORG/NAME/FILE to a file, or ORG/NAME to a folder with weights and config.json."""
    repository, file = _parse(location)
    if file:
        return fetch(repository, [file])
    return fetch(repository, WEIGHT_FILES, ["tokenizer.json"]).parent


def download_config(location: str) -> Path | None:
    """Like `download`, without the weights. Returns None if there is no config.json."""
    repository, file = _parse(location)
    try:
        return None if file else fetch(repository, [_CONFIG], ["tokenizer.json"]).parent
    except MissingFile:
        return None


def is_cached(location: str) -> bool:
    """Whether `download` would need no network."""
    repository, file = _parse(location)
    with reaching_hub(f"'hf:{location}'"):
        return _cached(repository, [file] if file else WEIGHT_FILES) is not None


def revisions(locations: Iterable[str]) -> dict[str, str]:
    """Returns the commit that each repository was fetched from. A local folder has none."""
    found = {}
    for repository, file in (_parse(x) for x in locations if not Path(x).expanduser().exists()):
        with suppress(ValueError):  # It is no repository's name.
            if path := _cached(repository, [file] if file else [_CONFIG, *WEIGHT_FILES]):
                found[repository] = path.parents[file.count("/")].name
    return found


def _parse(location: str) -> tuple[str, str]:
    words = location.split("/")
    return "/".join(words[:2]), "/".join(words[2:])


def _cached(repository: str, choices: Sequence[str]) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    for name in choices:
        path = try_to_load_from_cache(repository, name, revision=_PINNED.get(repository))
        if isinstance(path, str):
            return Path(path)
    return None


def _download(repository: str, choices: Sequence[str], beside: Sequence[str]) -> Path:
    from huggingface_hub import HfApi, constants, hf_hub_download

    # Later files come from the commit of the first, so that weights and config belong together.
    config = _cached(repository, [_CONFIG])
    revision = config.parent.name if config else _PINNED.get(repository)
    # One request says which files exist, and fails at once where each download would retry.
    info = HfApi().model_info(repository, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    present = {file.rfilename for file in info.siblings or ()}
    chosen = next((name for name in choices if name in present), None)
    if chosen is None:
        raise MissingFile(f"'hf:{repository}' has no {choices[0]}. Check the name.")
    # The chosen file comes last, so that it proves the others to be in the cache.
    for name in sorted(present & {_CONFIG, *beside} - {chosen}):
        hf_hub_download(repository, name, revision=revision)
    return Path(hf_hub_download(repository, chosen, revision=revision))
