"""Each loss against its formula in NumPy, and mixing against timm."""

import numpy as np
import pytest
import timm
import torch
from packaging.version import Version
from scipy import special, stats
from timm.data import Mixup
from torch import nn

from foveal.config.labels import DistillConfig, LabelConfig, MixConfig
from foveal.data.config import Preprocessing
from foveal.data.transforms import mixing
from foveal.data.transforms.normalize import Normalizer
from foveal.inference.predictor import LoadedModel
from foveal.tasks.classification.teacher import ClassTeacher, MultiLabelTeacher
from foveal.tasks.classification.training import ClassifierTraining

RNG = np.random.default_rng(0)
FIRST, SECOND, TEACHER = RNG.normal(0, 2, (3, 6, 4))
with_exact_boxes = pytest.mark.skipif(
    Version(timm.__version__) < Version("1.0.30"), reason="timm's CutMix cut odd boxes short"
)
LABELS = np.array([0, 1, 2, 3, 1, 1])
ONE_HOT = np.eye(4)[LABELS]
WEIGHTS = np.array([1.0, 0.5, 3.0, 0.0])


def tensor(array):
    return torch.tensor(array, dtype=torch.float32)


def teacher_of(config, kind=ClassTeacher):
    """It answers TEACHER, whatever it is shown."""
    model, view = nn.Identity(), Preprocessing(image_size=8)
    model.register_forward_hook(lambda *_: tensor(TEACHER))
    return kind(LoadedModel(model, view, classes=(*"abcd",)), view, "abcd", config)


def loss_of(outputs, class_weights=None, step=0, **fields):
    config = LabelConfig.parse({"label_smoothing": 0, **fields})
    teacher = teacher_of(config.distill) if config.distill.teacher else None
    task = ClassifierTraining(Normalizer(Preprocessing(), True), config, 4, class_weights, teacher)
    task.start_step(step, 10)
    batch = {"image": torch.zeros(6, 8, 8, 3, dtype=torch.uint8), "label": torch.tensor(LABELS)}
    return task.loss(lambda _: outputs, batch)["loss"]


def ce(logits, targets):
    return -(targets * special.log_softmax(logits, 1)).sum(1).mean()


def bce(logits, targets, weights=1):
    return -(
        weights * targets * special.log_expit(logits) + (1 - targets) * special.log_expit(-logits)
    ).mean()


def kl(student, temperature):
    ours, theirs = (special.softmax(logits / temperature, 1) for logits in (student, TEACHER))
    return temperature**2 * special.rel_entr(theirs, ours).sum() / 6


def cosub(targets):
    crossed = bce(FIRST, special.expit(SECOND)) + bce(SECOND, special.expit(FIRST))
    return (bce(FIRST, targets) + bce(SECOND, targets) + crossed) / 4


def test_smoothing_and_class_weights():
    smooth = 0.8 * ONE_HOT + 0.05
    assert loss_of(tensor(FIRST), label_smoothing=0.2) == pytest.approx(ce(FIRST, smooth))
    assert loss_of(tensor(FIRST), tensor(WEIGHTS)) == pytest.approx(ce(FIRST, ONE_HOT * WEIGHTS))
    assert loss_of(tensor(FIRST), tensor(WEIGHTS), loss="bce") == pytest.approx(
        bce(FIRST, ONE_HOT, WEIGHTS)
    )


def test_mixed_targets_are_soft_for_ce_binary_for_bce_and_plain_once_mixing_is_off(monkeypatch):
    monkeypatch.setattr(mixing, "draw_blend", lambda *_: mixing.Blend(amount=0.3))
    mixed, mix = 0.7 * ONE_HOT + 0.3 * ONE_HOT[::-1], {"mixup": 1, "until": 0.5}
    assert loss_of(tensor(FIRST), mix=mix, step=4) == pytest.approx(ce(FIRST, mixed))
    assert loss_of(tensor(FIRST), mix=mix, loss="bce") == pytest.approx(bce(FIRST, mixed > 0))
    assert loss_of(tensor(FIRST), mix=mix, step=5) == pytest.approx(ce(FIRST, ONE_HOT))


def test_cosub_passes_no_gradient_through_its_targets():
    outputs = tensor(np.concatenate([FIRST, SECOND])).requires_grad_()
    loss = loss_of(outputs, cosub=True)
    loss.backward()
    assert loss.item() == pytest.approx(cosub(ONE_HOT))
    expected = (2 * special.expit(FIRST) - ONE_HOT - special.expit(SECOND)) / (4 * FIRST.size)
    np.testing.assert_allclose(outputs.grad[:6], expected, atol=1e-7)


@pytest.mark.parametrize("has_head", [False, True])
@pytest.mark.parametrize("kind", ["kl", "soft", "hard"])
def test_distillation(kind, has_head):
    taught = SECOND if has_head else FIRST
    hard = ce(taught, np.eye(4)[TEACHER.argmax(1)])
    term = {"kl": kl(taught, 3), "soft": kl(taught, 3) / 4, "hard": hard}[kind]
    distill = {
        "teacher": "t",
        "kind": kind,
        "alpha": 0.3,
        "temperature": 1 if kind == "hard" else 3,
    }
    outputs = (tensor(FIRST), tensor(SECOND)) if has_head else tensor(FIRST)
    assert loss_of(outputs, distill=distill) == pytest.approx(0.7 * ce(FIRST, ONE_HOT) + 0.3 * term)


def test_several_labels_are_each_a_choice_between_yes_and_no():
    teacher = teacher_of(DistillConfig(teacher="t", temperature=2), MultiLabelTeacher)
    ours, theirs = special.expit(FIRST / 2), special.expit(TEACHER / 2)
    expected = 4 * (special.rel_entr(theirs, ours) + special.rel_entr(1 - theirs, 1 - ours)).mean()
    assert teacher.divergence(tensor(FIRST), tensor(TEACHER)) == pytest.approx(expected, rel=1e-5)


def test_cosub_keeps_its_teacher():
    loss = loss_of(tensor(np.concatenate([FIRST, SECOND])), cosub=True, distill={"teacher": "t"})
    assert loss == pytest.approx(cosub(ONE_HOT) / 2 + (kl(FIRST, 1) + kl(SECOND, 1)) / 4)


def test_the_teacher_gets_its_own_preprocessing_and_answers_in_the_students_order():
    own = Preprocessing(image_size=6, mean=(0.1, 0.2, 0.3), std=(0.5, 0.4, 0.9))
    student, seen = Preprocessing(image_size=4), []
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
    model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape))
    pixels = torch.tensor([255, 51, 0], dtype=torch.uint8).expand(1, 4, 4, 3)
    loaded = LoadedModel(model, own, classes=(*"rgb",))
    answers = ClassTeacher(loaded, student, "br", DistillConfig())(
        Normalizer(student, True)(pixels)
    )
    assert seen == [(1, 3, 6, 6)]
    assert answers[0].tolist() == pytest.approx([(0 - 0.3) / 0.9, (1 - 0.1) / 0.5], abs=1e-5)


@pytest.mark.parametrize("seed", range(8))
@with_exact_boxes
def test_a_batch_mixes_exactly_as_in_timm(seed):
    images, labels = torch.randn(6, 3, 10, 14), torch.tensor(LABELS)
    np.random.seed(seed)
    theirs = Mixup(0.8, 1.0, prob=0.8, label_smoothing=0, num_classes=4)(images.clone(), labels)
    np.random.seed(seed)
    torch.testing.assert_close(
        mixing.mix(images, tensor(ONE_HOT), MixConfig(mixup=0.8, cutmix=1, chance=0.8)), theirs
    )


@pytest.mark.parametrize(("mode", "timms"), [("pair", "pair"), ("element", "elem")])
@pytest.mark.parametrize("sides", [None, (0.25, 0.75)])
@with_exact_boxes
def test_draws_for_pairs_and_elements_are_distributed_as_timms(mode, timms, sides):
    np.random.seed(0)
    labels = torch.arange(1200) // 600
    images = labels.float()[:, None, None, None].repeat(1, 1, 16, 16)
    config = MixConfig(
        mixup=0.4, cutmix=0 if sides else 2, cutmix_sides=sides, cutmix_chance=0.7, mode=mode
    )
    mixed, targets = mixing.mix(images, torch.eye(2)[labels], config)
    peer = Mixup(0.4, 2, sides, switch_prob=0.7, mode=timms, label_smoothing=0, num_classes=2)
    theirs = peer(images.clone(), labels)[1]
    assert stats.ks_2samp(targets[:600, 0], theirs[:600, 0]).pvalue > 0.001
    torch.testing.assert_close(mixed.mean((1, 2, 3)), targets[:, 1])
    assert torch.allclose(targets[:, 0], targets.flip(0)[:, 1]) == (mode == "pair")


@pytest.mark.parametrize("mode", ["batch", "pair", "element"])
def test_an_odd_batch_keeps_its_middle_image(mode):
    images, targets = torch.randn(5, 3, 8, 8), torch.eye(5)
    mixed, mixed_targets = mixing.mix(images, targets, MixConfig(mixup=9, mode=mode))
    torch.testing.assert_close((mixed[2], mixed_targets[2]), (images[2], targets[2]))
    torch.testing.assert_close(mixed, torch.einsum("ij,jchw->ichw", mixed_targets, images))
