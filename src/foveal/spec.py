"""What a task declares about itself. Imports neither torch nor NumPy, so `--help` stays quick."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from foveal.settings import Settings


class Metric(NamedTuple):
    key: str
    """Its name in `Task.summarize`, such as "top1"."""
    title: str = ""
    """The title of its chart in the report, if it should have one."""
    sentence: str = ""
    """The result in words, with {value} and {count}. The first one heads the report."""
    maximize: bool = True
    is_percent: bool = True


@dataclass(frozen=True)
class TaskSpec:
    """A task's parts. Each class may be named as "module:Class", to be imported on first use."""

    name: str
    """The value of `--task`, of "task" in config.json, and the name of its recipe section."""
    title: str
    """Its name in messages."""
    reader: str | type
    builder: str | type
    predictor: str | type
    metrics: tuple[Metric, ...] = ()
    """The first one that a run has should be the one that its `Task.monitor` names."""
    config: type[Settings] | None = None
    """Its section of the recipe: [name] in TOML, and --name.field on the command line."""
    data_config: type[Settings] | None = None
    """The fields of that section that `check` and `eval` take too: `config`, or its base class."""
    predict_config: type[Settings] | None = None
    """Those that `eval`, `predict` and `foveal.load` take, to run a stored model differently."""
    ladder: str | type | None = None
    """The methods that a search tries. Without any, a budget chooses only the run's length."""
    uses: frozenset[str] = frozenset()
    """The optional shared fields that it honours. The others are refused."""
    losses: tuple[str, ...] = ()
    """The values of `--loss` that it takes, besides a function of the user's."""
    is_square: bool = False
    """Whether it refuses an --image-size of HxW."""
    validate: Callable[[Any], None] | None = None
    """Raises ValueError for a recipe that cannot work."""
    datasets: Mapping[str, str] = field(default_factory=dict)
    """Built-in data sets, each with the function that reads it. The first is the default."""
    models: tuple[str, ...] = ()
    """Patterns of the architectures that only this task can train."""
    hub_heads: tuple[str, ...] = ()
    """Endings of the names of Transformers' model classes that are made for this task."""
    presets: Path | None = None
    """A folder of recipes."""
    model_format: int = 2
    """The format of its model folders. The first release takes any of format 1 for its own."""
    demo: Path | None = None
    """The recipe of a run that names neither a model nor data, or only this recipe's data."""
    hub_tag: str | None = None
    """The Hugging Face hub's name for the task, which a model card gives as its pipeline_tag."""
    student: Mapping[str, Any] = field(default_factory=dict)
    """The settings of the loss with which `foveal distill` trains, unless a kind is given."""
    teaches_labelled: bool = True
    """Whether a teacher adds anything on labelled images. If not, it needs unlabelled ones."""

    def owns(self, model_args: Mapping[str, Any]) -> bool:
        """Whether these are the arguments of a Transformers model with a head for this task."""
        kinds = model_args.get("config", {}).get("architectures") or ()
        return any(str(kind).endswith(self.hub_heads) for kind in kinds)
