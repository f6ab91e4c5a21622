"""Opens a trained model of any task, from a folder or from a name and weights."""

import logging
import os
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

from foveal.config.fields import to_fields
from foveal.config.options import InferenceOptions, ModelOptions
from foveal.config.recipe import refuse_foreign_fields
from foveal.data.config import Preprocessing
from foveal.distributed import DistContext
from foveal.engine.dist_init import RankInfo, find_device
from foveal.errors import InputError
from foveal.inference import familiarity
from foveal.inference.predictor import Predictor
from foveal.model_folder import CONFIG
from foveal.models.architectures import find_architecture
from foveal.models.blank import BlankParameters
from foveal.models.ref import ModelRef, UnnamedModel, is_model_folder
from foveal.registry import (
    DEFAULT_TASK,
    builtin_specs,
    get_spec,
    import_named,
    spec_of_model,
    stored_spec,
)
from foveal.reporting.text import format_values
from foveal.spec import TaskSpec

log = logging.getLogger(__name__)


def load_predictor(
    source: str, options: ModelOptions, dist: DistContext | None = None, only_answers: bool = False
) -> Predictor[Any]:
    """With plain `ModelOptions`, the model stays on the CPU.

    With `only_answers`, a stored model opens sooner: it is not initialised at random first, and
    its module may be a stand-in for the library's.
    """
    runtime = options if isinstance(options, InferenceOptions) else InferenceOptions(device="cpu")
    dist = dist or DistContext(find_device(runtime.device, RankInfo()))
    ref = _find_model(source, options, only_answers and not options.model_args).fetched()
    spec = task_of_model(ref, options.task)
    refuse_foreign_fields(options, spec)
    stored = to_fields(ref.preprocessing() or Preprocessing())
    changes = {k: v for k, v in to_fields(options).items() if k in Preprocessing.model_fields}
    preprocessing = Preprocessing.parse(stored | changes)
    if ref.file is not None and ref.card is None:
        shown = format_values(to_fields(preprocessing))
        log.info(f"The weights record no preprocessing, so this is assumed: {shown}")
    size = ref.architecture.size_options(preprocessing.image_size)
    kind: type[Predictor[Any]] = import_named(spec.predictor)
    args = ref.stored_args() | size | options.model_args
    with BlankParameters() if only_answers and ref.card else nullcontext():
        model = kind.load(ref, args, preprocessing, options)
    predictor = kind(spec, model, runtime, dist)
    if ref.file and ref.card and (threshold := ref.card.unfamiliar_above):
        folder = ref.file.path.parent
        if (folder / familiarity.FILE).is_file() and preprocessing == ref.card.preprocessing:
            predictor.familiarity = cache(partial(familiarity.Familiarity.read, folder, threshold))
    return predictor


def spec_of_hub_model(name: str, args: Mapping[str, Any] | None = None) -> TaskSpec | None:
    """The task for which a Transformers model has a head. `args` may spare asking the hub."""
    with suppress(InputError):  # Whoever opens the model will say why.
        args = find_architecture(name).self_contained({**(args or {})})
        return next((spec for spec in builtin_specs().values() if spec.owns(args)), None)
    return None


def task_of_model(ref: ModelRef, given: str | None) -> TaskSpec:
    """The task that is stored with the weights. For a bare file, the one that it looks like."""
    if ref.card is not None:
        return stored_spec(ref.card.task, ref.weights, given)
    if given is not None:
        return get_spec(given)
    claims = (s for s in builtin_specs().values() if import_named(s.predictor).recognizes(ref))
    return spec_of_model(ref.architecture.name) or next(claims, get_spec(DEFAULT_TASK))


def _find_model(source: str, options: ModelOptions, may_stand_in: bool) -> ModelRef:
    path = Path(source).expanduser()
    for given in (source, options.weights or ""):
        if given.lower().endswith((".onnx", ".pt2")) and Path(given).expanduser().is_file():
            raise InputError(
                f"{given} is an export, which foveal does not open. Run it with the script that "
                "was written beside it, or give the model's folder."
            )
    find = partial(ModelRef.of, weights_key=options.weights_key, may_stand_in=may_stand_in)
    if source.startswith("hf:") and options.weights is None:
        is_local = Path(source.removeprefix("hf:")).expanduser().is_dir()
        if is_local and spec_of_hub_model(source):
            return find(source, None)
        try:
            return find(options.model, source)
        except UnnamedModel:
            if spec_of_hub_model(source):
                return find(source, None)
            raise
    if is_model_folder(source) or (path / CONFIG).is_file() or path.is_file():
        if options.weights is not None:
            raise InputError(f"{source} has its own weights. With --weights, name an architecture.")
        return find(options.model, str(path))
    if options.weights in (None, "none") and (path.exists() or os.sep in source or "/" in source):
        state = "holds no trained model" if path.exists() else "does not exist"
        raise InputError(f"{source} {state}. Give a model folder or a run folder.")
    if options.model is not None:
        raise InputError(f"The model is named twice: '{source}' and '{options.model}'.")
    ref = find(source, options.weights)
    if ref.weights == "none":
        raise InputError(f"'{source}' is an untrained architecture. Give it --weights.")
    return ref
