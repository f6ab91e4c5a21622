import pytest
import timm
import torch
from torch.nn import functional

import foveal
from foveal.models.cgformer import upsampled_conv
from foveal.models.cgformer.fusion import Words
from foveal.models.weights import load_weights
from foveal.tasks.referring.task import _dice, mask_losses
from tests.models.golden import Golden

BERT = {
    "model_type": "bert",
    "vocab_size": 50,
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 16,
}
SWIN = {"embed_dim": 8, "depths": (2, 2, 2, 2), "num_heads": (1, 2, 4, 8), "window_size": 4}
IDS = torch.tensor([[2, 7, 9, 3, 0], [2, 8, 3, 0, 0]])
MASK = (IDS > 0).long()


def tiny(name="cgformer_swin_t", weights=None, **overrides):
    torch.manual_seed(0)
    options = {"text_encoder": BERT, "token_dim": 8, "img_size": 64, **overrides}
    return foveal.create_model(name, weights, **(SWIN if "swin" in name else {}) | options).eval()


@pytest.mark.slow
def test_the_golden_matches_in_logits_loss_and_gradients():
    golden = Golden("cgformer_swin_b")
    model = golden.load(foveal.create_model("cgformer_swin_b"))
    assert sum(p.numel() for p in model.parameters()) == golden.manifest["parameter_count"]
    stage, decoder, seen = model.backbone.layers[0], model.decoder, golden.seen
    golden.watch("text", model.text_encoder, lambda _, output: output.last_hidden_state)
    golden.watch("patch_embed", model.backbone.patch_embed, lambda _, x: x.permute(0, 3, 1, 2))
    golden.watch("stage0_block1", stage.blocks[1])
    golden.watch("stage0_pwam", stage.pwam_fusion)
    golden.watch("stage0_merged", stage.downsample)
    golden.watch("head_raw", decoder.proj)
    for number in range(4):
        golden.watch(f"feature{number}", model.backbone, lambda _, maps, n=number: maps[n])
    for number, fuse in enumerate(decoder.fuses):
        golden.watch(f"fused{number}", fuse)

    def watch_grouping(module, inputs, output):
        step = sum(name.startswith("tokens") for name in seen)
        seen[f"cosine{step}"] = module.cosines(inputs[0], module.norm_v(inputs[1]))
        seen[f"tokens{step}"], seen[f"assign{step}"] = output[0], output[1][:, 1]

    decoder.cgattention1.register_forward_hook(watch_grouping)
    decoder.cgattention2.register_forward_hook(watch_grouping)
    given, box = golden.manifest["input"], golden.manifest["loss"]
    words = (torch.tensor(given[name]) for name in ("token_ids", "attention_mask"))
    logits, groups = model(golden.input, *words)
    target = torch.zeros(1, 480, 480)
    target[:, slice(*box["target_rows"]), slice(*box["target_columns"])] = 1
    terms = [_dice(g, target[:, ::s, ::s]) for g, s in zip(groups, (16, 8, 4), strict=True)]
    entropy = functional.binary_cross_entropy_with_logits(logits, target)
    seen["loss_terms"] = torch.cat([*terms, _dice(logits, target), entropy[None]])
    seen["logits"], seen["logits_last_rows"] = logits, logits[:, 478:]
    seen["loss"] = mask_losses(logits, groups, target).mean()
    golden.check(model, 1e-3, 5e-3)


@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize(
    ("old", "new"), [((1, 1), (1, 2)), ((2, 5), (4, 9)), ((7, 3), (13, 6)), ((9, 8), (18, 16))]
)
def test_mixing_before_upsampling_gives_the_convolution_after_it(old, new, aligned, monkeypatch):
    monkeypatch.setattr(upsampled_conv, "_TILE", 4)
    pixels, weight = torch.randn(2, 5, *old).double(), torch.randn(6, 5, 3, 3).double()
    resized = functional.interpolate(pixels, new, mode="bilinear", align_corners=aligned)
    torch.testing.assert_close(
        upsampled_conv.upsampled_conv(pixels, weight, new, aligned, torch.relu),
        functional.conv2d(resized, weight, padding=1).relu(),
    )


@pytest.mark.parametrize("training", [False, True])
def test_the_fast_decoder_has_the_direct_forms_outputs_gradients_and_statistics(training):
    results = []
    for is_fast in (True, False):
        model = tiny(fast_decoder=is_fast).train(training)
        logits = model(torch.randn(2, 3, 70, 64), IDS, MASK).logits
        logits.square().mean().backward()
        results.append([logits, model.decoder.fuses[1].fusion[0].weight.grad, [*model.buffers()]])
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-5)


def test_swin_equals_timms_when_it_ignores_the_words(tmp_path):
    theirs = timm.create_model("swin_tiny_patch4_window7_224", img_size=256, **SWIN).eval()
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    ours = tiny().backbone
    load_weights(ours, theirs.state_dict(), "timm")
    for stage in ours.layers:
        torch.nn.init.zeros_(stage.pwam_gate[2].weight)
    seen = []
    ours.layers[3].blocks.register_forward_hook(lambda *passed: seen.append(passed[2]))
    images = torch.randn(2, 3, 256, 256)
    ours(images, Words(torch.randn(2, 5, 16), MASK > 0))
    expected = theirs.layers(theirs.patch_embed(images))
    torch.testing.assert_close(seen[0], expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["cgformer_swin_t", "cgformer_small"])
def test_any_size_goes_and_only_real_words_count(name):
    model = tiny(name)
    images = torch.randn(2, 3, 70, 101)
    logits = model(images, IDS, MASK).logits
    assert logits.shape == (2, 70, 101)
    torch.testing.assert_close(model(images, IDS + 5 * (1 - MASK), MASK).logits, logits)
    assert not torch.allclose(model(images, IDS + 5 * MASK, MASK).logits, logits)


def test_evaluation_is_deterministic_unless_the_noise_is_asked_for():
    images = torch.randn(2, 3, 64, 64)
    for is_noisy in (False, True):
        model = tiny(eval_noise=is_noisy)
        assert torch.equal(*(model(images, IDS, MASK).logits for _ in range(2))) != is_noisy


def test_every_trained_parameter_gets_a_gradient():
    model = tiny().train()
    mask_losses(
        *model(torch.randn(2, 3, 64, 64), IDS, MASK), torch.ones(2, 64, 64)
    ).sum().backward()
    assert [n for n, p in model.named_parameters() if p.requires_grad and p.grad is None] == []


def test_the_authors_checkpoint_loads_at_any_size():
    trained = tiny()
    for parameter in trained.parameters():
        torch.nn.init.normal_(parameter, std=0.1)
    torch.save({"epoch": 3, "best_iou": 0.7, "model_state_dict": trained.state_dict()}, "best.pth")
    images = torch.randn(2, 3, 96, 96)
    expected = trained(images, IDS, MASK).logits
    for size in (64, 96):
        loaded = tiny(weights="best.pth", img_size=size)
        torch.testing.assert_close(loaded(images, IDS, MASK).logits, expected)


@pytest.mark.parametrize(("letter", "width"), [("t", 96), ("s", 96), ("b", 128), ("l", 192)])
def test_every_swin_fits_the_decoder(letter, width):
    with torch.device("meta"):
        model = foveal.create_model(f"cgformer_swin_{letter}", text_encoder=BERT)
        words = Words(torch.zeros(1, 5, 16), torch.ones(1, 5) > 0)
        features = model.backbone(torch.zeros(1, 3, 100, 120), words)
        assert features[3].shape == (1, 8 * width, 4, 4)
        assert model.decoder(features, words, False)[0].shape == (1, 1, 102, 122)


def test_a_stored_config_cannot_name_code_to_fetch():
    config = BERT | {"_attn_implementation_internal": "a/kernel", "attn_implementation": "a/kernel"}
    assert tiny(text_encoder=config).text_encoder.config._attn_implementation == "sdpa"
