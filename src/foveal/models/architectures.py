"""Resolves a model's name to an architecture: foveal's, timm's, Transformers' or the user's."""

import inspect
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, cast

from torch import nn

from foveal.data.config import ImageSize, Preprocessing
from foveal.errors import InputError, first_line, suggestion
from foveal.models import hub_backbone
from foveal.models.config import ModelConfig
from foveal.models.transformers_parts import fetch_config
from foveal.models.variants import VARIANTS
from foveal.models.weights import create_pretrained_timm, no_pretrained_weights
from foveal.registry import import_named

log = logging.getLogger(__name__)

# Arguments that change what weights mean without changing their names or shapes.
_ARGS_NOT_IN_WEIGHTS = ("class_token", "offset_scale", "post_norm")
# Arguments of timm.create_model that would have a stored config read other files.
_LOADING_ARGUMENTS = ("pretrained", "checkpoint_path", "cache_dir")
_TIMM_ENTRIES = ("classifier", "first_conv", "fixed_input_size")


class Architecture(ABC):
    has_pretrained = False
    weights_location: str | None = None
    """Where its published weights are, unless `build` fetches them itself."""

    def __init__(self, name: str) -> None:
        self.name = name

    def build(self, options: Mapping[str, Any], pretrained: bool = False) -> nn.Module:
        if pretrained and not self.has_pretrained:
            raise no_pretrained_weights(self.name)
        try:
            return self._build(dict(options), pretrained)
        except InputError:
            raise
        except (TypeError, ValueError, AssertionError, RuntimeError, ArithmeticError) as error:
            raise InputError(
                f"'{self.name}' cannot be built with {dict(options)}: {first_line(error)}"
            ) from error

    def preprocessing(self) -> Preprocessing | None:
        """Returns the preprocessing that its published weights expect."""
        return None

    def size_options(self, image_size: ImageSize) -> dict[str, Any]:
        """Returns the arguments that build it for this size; none if it takes any size."""
        return {}

    def pretrained_classes(self) -> dict[str, str]:
        """Maps the folder name of each class of its published weights to a readable name."""
        return {}

    def self_contained(self, args: dict[str, Any]) -> dict[str, Any]:
        """Adds the arguments that a model folder must store to be rebuilt offline."""
        return args

    def config_for_peers(self, config: ModelConfig) -> dict[str, Any]:
        """Returns extra entries for config.json, with which timm can open the folder."""
        return {}

    @abstractmethod
    def _build(self, options: dict[str, Any], pretrained: bool) -> nn.Module: ...


class _Factory(Architecture):
    def __init__(self, name: str, factory: Callable[..., Any]) -> None:
        super().__init__(name)
        self._factory = factory
        self._takes = inspect.signature(factory).parameters

    def size_options(self, image_size: ImageSize) -> dict[str, Any]:
        return {"img_size": image_size} if "img_size" in self._takes else {}

    def _build(self, options: dict[str, Any], pretrained: bool) -> nn.Module:
        if not self._takes:
            options.pop("num_classes", None)
        model = self._factory(**options)
        if not isinstance(model, nn.Module):
            raise InputError(f"'{self.name}' returned a {type(model).__name__}, not an nn.Module.")
        return model


class _Builtin(_Factory):
    def __init__(self, name: str) -> None:
        self._variant = VARIANTS[name]
        super().__init__(name, partial(self._variant.factory(), **self._variant.options))
        self.weights_location = self._variant.weights
        self.has_pretrained = self.weights_location is not None or self._variant.takes_text

    def preprocessing(self) -> Preprocessing | None:
        size, ratio = self._variant.image_size, self._variant.crop_ratio
        if size is None:
            return None
        whole = {"fit": "squash", "interpolation": "bilinear"} if self._variant.takes_text else {}
        return Preprocessing.parse({"image_size": size, "crop_ratio": ratio, **whole})

    def pretrained_classes(self) -> dict[str, str]:
        return _imagenet_classes("imagenet-1k") if self.has_pretrained else {}

    def _build(self, options: dict[str, Any], pretrained: bool) -> nn.Module:
        for name in _ARGS_NOT_IN_WEIGHTS:
            if pretrained and name in self._takes:
                published = self._takes[name].default
                if options.get(name, published) != published:
                    log.warning(
                        f"The weights were trained with {name} = {published}, and will do "
                        "worse with another value."
                    )
        model = super()._build(options, pretrained)
        if pretrained and self._variant.takes_text:
            from foveal.models.cgformer.parts import load_pretrained_parts

            load_pretrained_parts(cast(Any, model), self.name, options)
        return model


class _Timm(Architecture):
    def __init__(self, name: str) -> None:
        import timm

        super().__init__(name)
        if not timm.is_model(name) or ":" in name:
            known = [*VARIANTS, *timm.list_models()]
            raise InputError(
                f"There is no model '{name}'.{suggestion(name, known)} Give a run folder, a timm "
                "name such as resnet18, one of foveal's, hf:ORG/NAME, or package.module:factory."
            )
        try:
            self._published = timm.get_pretrained_cfg(name)
        except RuntimeError as error:
            tags = timm.list_pretrained(f"{name.partition('.')[0]}.*")
            raise InputError(f"timm has no weights '{name}'.{suggestion(name, tags)}") from error
        self.has_pretrained = bool(self._published and self._published.has_weights)

    def preprocessing(self) -> Preprocessing | None:
        published = self._published
        if published is None:
            return None
        # A few of timm's models are for grey images.
        mean, std = ((values * 3)[:3] for values in (tuple(published.mean), tuple(published.std)))
        return Preprocessing.parse(
            {
                "image_size": published.input_size[-1],
                "crop_ratio": published.crop_pct,
                "fit": "squash" if published.crop_mode == "squash" else "center",
                "interpolation": published.interpolation,
                "mean": mean,
                "std": std,
            }
        )

    def size_options(self, image_size: ImageSize) -> dict[str, Any]:
        tied = self._published is not None and self._published.fixed_input_size
        return {"img_size": image_size} if tied else {}

    def pretrained_classes(self) -> dict[str, str]:
        from timm.data import infer_imagenet_subset

        subset = self._published and infer_imagenet_subset(self._published.to_dict())
        return _imagenet_classes(subset) if subset else {}

    def config_for_peers(self, config: ModelConfig) -> dict[str, Any]:
        if config.probe != "none":
            return {}
        own, published = config.preprocessing, self._published and self._published.to_dict()
        layout = {k: v for k, v in (published or {}).items() if k in _TIMM_ENTRIES}
        return {
            "num_classes": len(config.classes),
            "label_names": config.classes,
            "pretrained_cfg": {
                **layout,
                "input_size": (3, *own.shape),
                "crop_pct": own.crop_ratio,
                "crop_mode": "border" if own.fit == "pad" else own.fit,
                **own.model_dump(include={"interpolation", "mean", "std"}),
            },
        }

    def _build(self, options: dict[str, Any], pretrained: bool) -> nn.Module:
        import timm

        if loading := [key for key in options if key.startswith(_LOADING_ARGUMENTS)]:
            raise InputError(f"'{loading[0]}' is no argument of a model. Use weights instead.")
        if not pretrained:
            return timm.create_model(self.name, **options)
        return create_pretrained_timm(self.name, options)


class _Transformers(Architecture):
    has_pretrained = True

    def preprocessing(self) -> Preprocessing:
        return hub_backbone.published_preprocessing(self.name)

    def self_contained(self, args: dict[str, Any]) -> dict[str, Any]:
        return args if "config" in args else args | {"config": fetch_config(self.name)}

    def _build(self, options: dict[str, Any], pretrained: bool) -> nn.Module:
        origin = self.name if pretrained else None
        return hub_backbone.build_classifier(origin, **self.self_contained(options))


def _imagenet_classes(subset: str) -> dict[str, str]:
    from timm.data import ImageNetInfo

    info = ImageNetInfo(subset)
    return {name: info.label_name_to_description(name) for name in info.label_names()}


def is_users_own(name: str) -> bool:
    return ":" in name and not name.startswith(("hf:", "hf-hub:", "local-dir:"))


def find_architecture(name: str) -> Architecture:
    """Resolves a name. package.module:factory is imported, so never pass a stored one."""
    if name in VARIANTS:
        return _Builtin(name)
    if name.startswith("hf:"):
        return _Transformers(name)
    if is_users_own(name):
        return _Factory(name, _import_factory(name))
    return _Timm(name)


def _import_factory(name: str) -> Any:
    factory = import_named(name, "model")
    if not callable(factory):
        raise InputError(f"The model '{name}' is not a function or a class.")
    return factory
