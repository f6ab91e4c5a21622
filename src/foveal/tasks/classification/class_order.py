"""Which row of a head belongs to which class. Readers give text order: 0, 1, 10, 2."""

import logging
import re
from contextlib import suppress
from pathlib import Path

from foveal.engine.checkpoints import list_checkpoints
from foveal.errors import InputError, listing
from foveal.model_folder import find_model_folder
from foveal.models.config import ModelConfig

log = logging.getLogger(__name__)


def order_for_run(classes: tuple[str, ...], run: Path) -> tuple[str, ...]:
    """The order of the weights that the run has stored, or for a new run numeric order."""
    if not all(re.fullmatch(r"-?\d+(\.\d+)?", name) for name in classes):
        return classes
    checkpoints = list_checkpoints(run)
    for folder in (*reversed(checkpoints), run / "best", run / "last"):
        with suppress(InputError):  # Any other will do as well as a damaged one.
            card = ModelConfig.read(folder) if find_model_folder(folder) == folder else None
            if card is not None and sorted(card.classes) == sorted(classes):
                return card.classes
    # Checkpoints that record no order are from before there was any but the reader's.
    return classes if checkpoints else tuple(sorted(classes, key=float))


def are_row_numbers(classes: tuple[str, ...], count: int) -> bool:
    """Whether each class is the number of another row of a head with `count` rows."""
    rows = {int(name) for name in classes if re.fullmatch(r"\d{1,9}", name)}
    return len(rows) == len(classes) and all(row < count for row in rows)


def name_rows(
    count: int, classes: tuple[str, ...], flag: str | None, is_imagenet: bool = False
) -> tuple[str, ...]:
    """The class of each row of a head that doesn't name the data's classes, with a notice.

    `flag` is the one that takes a file of rows, if the command has one.
    """
    in_text_order = tuple(sorted(classes))
    are_numbers = are_row_numbers(classes, count)
    cure = (
        f" For another order, give {flag} a file with the row of each of "
        f"{listing(in_text_order, 4)}, one on each line."
    ) * bool(flag)
    if len(classes) == count and not are_numbers:
        log.warning(
            f"The weights name no classes, so the data's are taken in alphabetical order.{cure}"
        )
        return in_text_order
    spelling = {int(name): name for name in classes} if are_numbers else {}
    names = tuple(spelling.get(row, str(row)) for row in range(count))
    if is_imagenet:
        log.warning(
            "The data's classes are numbers, so they are taken in numeric order as ImageNet's "
            f"indices: class N is row N of the head, whose rows follow the sorted synsets.{cure}"
        )
    elif list(names) != sorted(names) and set(names) & set(classes):
        if flag and len(classes) == count:
            cure += f" For text order, it holds 0 to {count - 1}."
        log.warning(
            "The weights name no classes, so the data's are taken in numeric order: class N is row "
            f"N of the head. torchvision's ImageFolder sorts them as text instead.{cure}"
        )
    return names
