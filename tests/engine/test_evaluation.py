from functools import partial

import pytest
import torch
from torch import nn

import foveal
from foveal.data.loading.dataset import BatchDataset, Loaded
from foveal.engine.dist_init import RankInfo, init_distributed
from foveal.engine.evaluation import Evaluator
from foveal.engine.launch import launch
from foveal.engine.parallel import SingleDevice
from tests.support import (
    Regression,
    StopAt,
    assert_same_weights,
    fit,
    lines_of,
    mlp,
    points,
    weights_of,
)


def test_a_last_short_batch_weighs_no_more_than_its_samples():
    val = points(11, seed=1)
    run = fit(mlp(), val=val)
    best = mlp()
    best.load_state_dict(weights_of(run, "best"))
    assert run.metrics["count"] == 11
    expected = nn.functional.mse_loss(best(val.tensors[0]), val.tensors[1])
    assert run.metrics["loss"] == pytest.approx(expected.item())


def test_best_holds_the_weights_that_scored_best_and_last_the_final_ones():
    class Scripted(Regression, foveal.Hook):
        monitor, maximize = "merit", True
        merits = iter([1.0, 3.0, float("nan"), 2.0])

        def summarize(self, totals, count):
            return {"merit": next(self.merits)}

        def on_step(self, progress):
            if progress.step == 6:
                self.at_six = {k: v.clone() for k, v in progress.model.state_dict().items()}

    model, task = mlp(), Scripted()
    run = fit(model, task, val=points(4), eval_every=3, hooks=[task])
    assert [line["val_merit"] for line in lines_of(run, "val_merit")] == [1, 3, None, 2]
    assert run.metrics["merit"] == 3
    assert_same_weights(weights_of(run, "best"), task.at_six)
    assert_same_weights(weights_of(run, "last"), dict(model.state_dict()))


def test_scores_need_one_row_per_sample():
    class Wrong(Regression):
        def score(self, model, batch):
            return {"loss": torch.zeros(3)}

    with pytest.raises(foveal.InputError, match="3 rows of 'loss' for 8 samples"):
        fit(mlp(), Wrong(), val=points(8))


def test_a_list_of_numbers_as_scores_is_refused_by_name():
    class Wrong(Regression):
        def score(self, model, batch):
            return {"loss": [0.0] * 8}

    with pytest.raises(foveal.InputError, match="gave a list for 'loss'"):
        fit(mlp(), Wrong(), val=points(8))


def test_early_stopping_finishes_survives_a_resume_and_can_be_extended():
    class Plateau(Regression):
        def start_step(self, step, steps):
            self.step = step + 1

        def summarize(self, totals, count):
            return {"loss": max(1.0, 5.0 - self.step)}

    def train(**settings):
        return fit(mlp(), Plateau(), val=points(4), eval_every=2, patience=3, out="run", **settings)

    train(steps=40, hooks=[StopAt(7)])
    assert [(run.status, run.steps) for run in (train(steps=40), train(steps=40))] == [
        ("finished", 10)
    ] * 2
    assert train(steps=50, extend=True).steps == 16


class Ragged(foveal.Task):
    """Sample n has n % 3 boxes, filled with n. Batches above `fits` run out of memory."""

    unsummed = ("boxes",)

    def __init__(self, fits=4):
        self.fits = fits

    def loss(self, model, batch):
        return batch.sum()

    def score(self, model, batch):
        if len(batch) > self.fits:
            raise torch.OutOfMemoryError
        return {"loss": batch, "boxes": [n.expand(int(n) % 3, 4) for n in batch]}

    def summarize(self, totals, count):
        return super().summarize(totals, count) | {"boxes": sum(map(len, totals["boxes"]))}


class Numbers(BatchDataset):
    """Sample 5 is unreadable."""

    def __len__(self):
        return 11

    def load(self, request):
        unreadable = {5: "it is cut"} if 5 in request.indices else {}
        return Loaded(torch.from_numpy(request.indices), unreadable)


def score_numbers(task, rank_info):
    with init_distributed(rank_info, "cpu", 60) as group:
        scores = Evaluator(task, Numbers(), 4)(SingleDevice(nn.Identity(), group))
    boxes = [row.tolist() for row in scores.rows["boxes"]]
    totals = {name: total.item() for name, total in scores.totals.items()}
    return scores.metrics, boxes, scores.rows["index"].tolist(), totals


def assert_in_order_without_the_unreadable(metrics, boxes, indices, totals):
    assert indices == [0, 1, 2, 3, 4, 6, 7, 8, 9, 10]
    assert boxes == [[[n] * 4] * (n % 3) for n in indices]
    assert metrics == {"count": 10, "skipped": 1, "loss": 5, "boxes": 8}
    assert totals == {"loss": 50}


@pytest.mark.parametrize("fits", [4, 1])
def test_rows_of_varying_length_stay_in_order_when_memory_runs_out(fits):
    assert_in_order_without_the_unreadable(*score_numbers(Ragged(fits), RankInfo()))


@pytest.mark.slow
def test_rows_of_varying_length_are_gathered_from_all_ranks():
    assert_in_order_without_the_unreadable(*launch(partial(score_numbers, Ragged(2)), 2))


def test_rows_of_varying_length_cannot_be_summed():
    task = Ragged()
    task.unsummed = ()
    with pytest.raises(foveal.InputError, match="a list for 'boxes'"):
        score_numbers(task, RankInfo())
