"""Makes foveal's architectures known to `timm.create_model`. Imports neither torch nor timm."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from typing import Any

from foveal.models.variants import VARIANTS

default_cfgs: dict[str, Any] = {}
"""timm looks for this name in the module of each function that it registers."""


def register_with_timm() -> None:
    """Registers now, or once timm is imported: importing it here would cost seconds."""
    if "timm" in sys.modules:
        _register()
    else:
        sys.meta_path.insert(0, _AfterTimm())


class _AfterTimm:
    _is_searching = False

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name != "timm" or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec: Any = find_spec(name)
        finally:
            self._is_searching = False
        execute = spec.loader.exec_module

        def execute_and_register(module: Any) -> None:
            execute(module)
            _register()

        spec.loader.exec_module = execute_and_register
        return spec  # type: ignore[no-any-return]


def _register() -> None:
    from timm.models import PretrainedCfg, is_model, register_model

    for name, variant in VARIANTS.items():
        if variant.image_size is not None and not variant.takes_text and not is_model(name):
            size = (3, variant.image_size, variant.image_size)
            config = PretrainedCfg(
                architecture=name, input_size=size, crop_pct=variant.crop_ratio, classifier="head"
            )
            default_cfgs[name] = config.to_dict()
            register_model(_entry(name))


def _entry(name: str) -> Callable[..., Any]:
    def create(
        pretrained: bool = False,
        pretrained_cfg: Any = None,
        pretrained_cfg_overlay: dict[str, Any] | None = None,
        cache_dir: Any = None,
        features_only: bool = False,
        out_indices: Any = None,
        **overrides: Any,
    ) -> Any:
        from timm.models._features import FeatureGetterNet

        from foveal.errors import InputError
        from foveal.models.create import create_model

        if cache_dir is not None or isinstance(pretrained_cfg, str):
            raise InputError(
                f"'{name}' takes no weights tag and no cache_dir; set HF_HOME instead."
            )
        config = default_cfgs[name] | (pretrained_cfg_overlay or {})
        weights = (config.get("file") or "pretrained") if pretrained else None
        model: Any = create_model(name, weights, **overrides)
        model.pretrained_cfg = model.default_cfg = config
        if out_indices is None:
            out_indices = min(4, len(model.feature_info))
        return FeatureGetterNet(model, out_indices, prune=False) if features_only else model

    create.__name__ = name
    return create
