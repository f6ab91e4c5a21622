import hashlib
import json
import math
from pathlib import Path

import pytest
import torch

import foveal
from foveal.ops.fusion import fused_kernels
from tests.models.golden import Golden
from tests.support import StopAt, assert_same_run, assert_same_weights, weights_of

MICRO = {"img_size": 32, "patch_size": 8, "stride": 8, "embed_dim": 16, "depth": 2}


@pytest.mark.parametrize(
    ("case", "name", "bound"),
    [
        ("vim_micro", "vim_tiny", 1e-4),
        ("vim_tiny", "vim_tiny", 1e-3),
        ("vim_tiny_stride8", "vim_tiny_stride8", 1e-3),
    ],
)
def test_goldens(case, name, bound):
    golden = Golden(case)
    overrides = (
        {key: golden.config[key] for key in (*MICRO, "num_classes")} if "micro" in case else {}
    )
    model = golden.load(foveal.create_model(name, **overrides))
    golden.watch("tokens", model.layers[0], lambda inputs, _: inputs[0])
    for index, layer in enumerate(model.layers):
        golden.watch(f"mixer{index}", layer.mixer)
        golden.watch(f"stream{index}", layer)
    golden.classify(model)
    golden.check(model, bound, 1e-4)


def test_the_position_table_is_resized_around_the_middle_token():
    small = foveal.create_model("vim_tiny", **MICRO).eval()
    with torch.no_grad():
        small.pos_embed[0] = torch.tensor([0.0] * 8 + [99] + [1] * 8)[:, None]
    torch.save({"model": small.state_dict()}, "small.pth")
    large = foveal.create_model("vim_tiny", "small.pth", **MICRO | {"img_size": 64}).eval()
    column = large.pos_embed[0, :, 0].detach()
    assert column[32] == 99
    rows = torch.cat([column[:32], column[33:]]).view(8, 8)
    torch.testing.assert_close(rows, rows[:, :1].expand(8, 8))
    assert (rows[0, 0].item(), rows[7, 0].item()) == pytest.approx((0, 1), abs=1e-6)

    images = torch.randn(1, 3, 64, 64)
    torch.testing.assert_close(small(images), large(images))
    assert small(images[..., :40]).shape == (1, 1000)


@pytest.mark.parametrize(
    ("options", "in_training", "in_evaluation"),
    [
        ({"class_token": "first"}, {0}, 0),
        ({"class_token": "middle"}, {2}, 2),
        ({"class_token": "random"}, {0, 1, 2, 3, 4}, 0),
        ({"random_token_order": True}, {0, 1, 2, 3, 4}, 2),
    ],
)
def test_the_class_token_is_read_wherever_it_goes(options, in_training, in_evaluation):
    torch.manual_seed(0)
    model, slots = foveal.create_model("vim_tiny", **MICRO | {"img_size": 16}, **options), []
    torch.nn.init.constant_(model.cls_token, 1000)
    model.layers[0].register_forward_pre_hook(
        lambda _, x: slots.append(x[0][0, :, 0].argmax().item())
    )
    images = torch.randn(1, 3, 16, 16)
    assert all(model.forward_features(images).min() > 0.9 for _ in range(40))
    assert set(slots) == in_training
    model.eval()(images)
    assert slots[-1] == in_evaluation


def test_initial_values_follow_the_paper():
    torch.manual_seed(0)
    model = foveal.create_model("vim_tiny")
    mixer = model.layers[3].mixer
    steps = torch.nn.functional.softplus(mixer.dt_proj.bias)
    assert 0.00099 < steps.min() < 0.002 < 0.08 < steps.max() < 0.101
    assert mixer.out_proj.weight.max().item() == pytest.approx(1 / math.sqrt(384 * 24), rel=0.01)
    assert model.patch_embed.proj.weight.var().item() == pytest.approx(1 / 768, rel=0.02)
    assert mixer.A_b_log[7].exp().tolist() == pytest.approx(range(1, 17))


@pytest.mark.parametrize("way", ["hook", "adapter"])
def test_what_is_attached_to_a_small_projection_takes_effect(way):
    model = foveal.create_model("vim_tiny", **MICRO).eval()
    mixer, x = model.layers[0].mixer, torch.randn(2, 5, 16)
    with torch.no_grad():
        expected = mixer(x)
        mixer.x_proj_b.weight /= 64

    class Adapted(torch.nn.Linear):
        def forward(self, x):
            return 64 * super().forward(x)

    if way == "hook":
        mixer.x_proj_b.register_forward_hook(lambda _, __, output: 64 * output)
    else:
        mixer.x_proj_b.__class__ = Adapted
    assert torch.equal(mixer(x), expected)


@pytest.mark.parametrize("is_fused", [True, False])
def test_fsdp_can_free_every_parameter_after_a_pass(is_fused):
    model = foveal.create_model("vim_tiny", **MICRO | {"embed_dim": 32})
    with fused_kernels(is_fused):
        model(torch.randn(1, 3, 32, 32)).sum().backward()
    assert [
        name for name, p in model.named_parameters() if not p.untyped_storage().resizable()
    ] == []


def test_a_run_resumes_in_the_form_that_it_began_with(photos, monkeypatch):
    def train(out, *hooks, **more):
        model = {"model": "vim_tiny", "model_args": MICRO, "weights": "none", "image_size": 32}
        settings = {"steps": 6, "batch_size": 8, "device": "cpu", **model, **more}
        foveal.train(data=photos, out=out, hooks=hooks, precision="fp32", **settings)

    with monkeypatch.context() as patch:
        patch.setattr("foveal.engine.loop.fused_kernels", lambda _: fused_kernels(False))
        train("unfused")
        train("older", StopAt(2))
    # As checkpoints were before there were fused kernels.
    folder = Path("older/checkpoints/step-00000002")
    state, sums = (folder / "state.json").read_bytes(), (folder / "SHA256SUMS").read_text()
    older = json.dumps({k: v for k, v in json.loads(state).items() if k != "fusion"}).encode()
    (folder / "state.json").write_bytes(older)
    digests = (hashlib.sha256(text).hexdigest() for text in (state, older))
    (folder / "SHA256SUMS").write_text(sums.replace(*digests))
    train("older", StopAt(4))
    train("older")
    assert_same_run("unfused", "older")

    train("fused")
    train("newer", StopAt(2))
    train("newer", activation_checkpointing=True)
    assert_same_run("fused", "newer")
    fused, unfused = weights_of("fused"), weights_of("unfused")
    assert_same_weights(fused, unfused, 1e-4)
    assert not all(torch.equal(fused[name], unfused[name]) for name in fused)
