"""Commits a folder to a repository on the Hugging Face hub."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from huggingface_hub import (
    CommitOperationAdd,
    HfApi,
    constants,
    get_token,
    hf_hub_download,
    try_to_load_from_cache,
)
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, RepositoryNotFoundError
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from foveal.errors import FovealError, InputError, RunError, first_line, listing
from foveal.model_folder import CONFIG
from foveal.models.hub import reaching_hub
from foveal.sharing.card import LIBRARY


def repository_name(given: str) -> str:
    name = given.removeprefix("hf:")
    with suppress(HFValidationError):
        validate_repo_id(name)
        if "/" in name and name.isascii() and name.isprintable():
            return name
    raise InputError(
        f"'{given}' is not a repository's name. Give ORG/NAME, with your user name or an "
        "organisation as ORG. Both take letters, digits, '-', '_' and '.'."
    )


def require_token() -> None:
    if not get_token():
        raise InputError(
            "Pushing needs a Hugging Face token with write access. Run `hf auth login`, or set "
            "HF_TOKEN."
        )


def upload(folder: Path, repository: str, is_public: bool, overwrite: bool) -> str:
    """Adds the folder's files in one commit, deletes none, and returns the repository's address."""
    api, files = HfApi(), sorted(folder.iterdir())
    look = partial(api.model_info, repository, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    with _explaining(repository, api.endpoint):
        try:
            info = look()
        except RepositoryNotFoundError:
            api.create_repo(repository, private=not is_public, exist_ok=True)
            info = look()  # Somebody else may have made it just now.
        _require_visibility(repository, bool(info.private), is_public)
        taken = {each.rfilename for each in info.siblings or ()} & {file.name for file in files}
        is_ours = info.card_data is not None and info.card_data.get("library_name") == LIBRARY
        if taken and not (is_ours or overwrite):
            raise InputError(
                f"{repository} holds {listing(sorted(taken))}, which foveal did not push. Choose "
                "another name, or replace them with --overwrite."
            )
        api.create_commit(
            repository,
            [CommitOperationAdd(file.name, file) for file in files],
            commit_message="Upload a model with foveal",
            parent_commit=info.sha,  # So that what was checked above is what gets replaced.
        )
    # A cached model is opened without asking the hub. This points the cache at the new commit.
    if try_to_load_from_cache(repository, CONFIG):
        with suppress(InputError), reaching_hub(repository):
            hf_hub_download(repository, CONFIG)
    return f"{api.endpoint}/{repository}"


def _require_visibility(repository: str, is_private: bool, is_public: bool) -> None:
    """It is never changed: that would publish a history, or take a model from its users."""
    if is_private and is_public:
        raise InputError(
            f"{repository} is private, and making it public would publish its history too. Do "
            "that in its settings on the hub, or push without --public."
        )
    if not (is_private or is_public):
        raise InputError(
            f"{repository} is public, so nothing was sent. Give --public to publish the model, "
            "or choose another name."
        )


@contextmanager
def _explaining(repository: str, endpoint: str) -> Iterator[None]:
    try:
        yield
    except FovealError:
        raise
    except HfHubHTTPError as error:
        status, reason = error.response.status_code, error.server_message or first_line(error)
        if status == 401:
            raise InputError(
                "The hub refuses the token. Run `hf auth login` again, or check HF_TOKEN."
            ) from error
        if status in (403, 404):
            raise InputError(
                f"The token may not write to {repository}: {reason}\nCheck that it has write "
                f"access, and that {repository.partition('/')[0]} is you or your organisation."
            ) from error
        raise RunError(f"The hub refused the push to {repository}: {reason}") from error
    except ValueError as error:  # The hub has checked the card's metadata, or the files.
        raise InputError(f"The hub refused the push to {repository}: {error}") from error
    except Exception as error:
        # As in `reaching_hub`. A large file's upload fails with a RuntimeError.
        library = type(error).__module__.partition(".")[0]
        if not (isinstance(error, OSError | RuntimeError) or library.startswith(("http", "hugg"))):
            raise
        raise RunError(
            f"Could not push to {endpoint}: {first_line(error)}\nCheck the connection, and run "
            "the command again."
        ) from error
