"""CUDA has no deterministic backward pass for a bicubic resize, so such a run must not need one."""

from pathlib import Path

import pytest
import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

import foveal
from foveal.models.resizing import deterministic_resizing
from tests.models.backbones import write_backbone
from tests.referring_support import tiny_cgformer, write_mask_table

VIM = {"embed_dim": 8, "depth": 1, "d_state": 2, "patch_size": 8, "stride": 8}


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.add(func.__name__)
        return func(*args, **kwargs or {})


@pytest.fixture
def _deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.usefixtures("_deterministic")
@pytest.mark.parametrize("target", [{"size": (4, 9)}, {"size": 1}, {"scale_factor": (0.45, 1.7)}])
@pytest.mark.parametrize("options", [{}, {"antialias": True}, {"align_corners": True}])
def test_products_give_the_values_and_gradients_of_the_resize(target, options):
    grid, found = torch.randn(1, 3, 7, 6, requires_grad=True), []
    for context in (deterministic_resizing(), torch.enable_grad()):
        with context:
            resized = functional.interpolate(grid, mode="bicubic", **target, **options)
        found.append((resized, torch.autograd.grad(resized.square().sum(), grid)))
    assert "Upsample" not in found[0][0].grad_fn.name()
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("kind", ["dinov2", "registers", "vit", "clip", "timm", "vim", "cgformer"])
def test_a_deterministic_run_at_other_sizes_needs_no_bicubic_backward(kind, photos, text_encoder):
    settings = {"data": photos, "image_size": 32, "weights": "none"}
    if kind == "timm":
        settings |= {"model": "test_vit", "model_args": {"dynamic_img_size": True}}
    elif kind == "vim":
        settings |= {"model": "vim_tiny", "model_args": VIM}
    elif kind == "cgformer":
        settings = tiny_cgformer(text_encoder) | {"data": write_mask_table(Path("masks"))}
    else:
        settings |= {"model": write_backbone("hub", kind)}
    backward = Operations()

    class Watch(foveal.Hook):
        def on_start(self, _):
            backward.__enter__()

        def on_end(self, _):
            backward.__exit__(None, None, None)

    foveal.train(**settings, steps=1, augment={"scales": [64]}, deterministic=True, hooks=[Watch()])
    assert any("backward" in name for name in backward.names)
    assert not [name for name in backward.names if "bicubic" in name and "backward" in name]
