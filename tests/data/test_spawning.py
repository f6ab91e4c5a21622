"""Scripts work with or without a `__main__` guard where workers are spawned."""

import multiprocessing
import runpy
import sys
from pathlib import Path

import pytest

from tests.processes import ended, started
from tests.support import TINY

GUARD = 'if __name__ == "__main__":'
IMPORTS = """
import multiprocessing, torch
from torch.utils.data import Dataset, get_worker_info
from foveal.data.loading.loader import load_batches
from foveal.data.loading.dataset import UserDataset, in_order
"""
DATASET = """
class Own(Dataset):
    def __len__(self): return 4
    def __getitem__(self, index): return get_worker_info() is not None
"""
LOAD = """
source = UserDataset(dataset)
for _ in range(passes):
    batches = load_batches(source, in_order(4, 2), 1, torch.device("cpu"))
    print("in a worker:", [loaded.batch.tolist() for loaded in batches])
"""


def guarded(code):
    return GUARD + code.replace("\n", "\n    ")


def run_script(code):
    Path("script.py").write_text(code)
    with started(sys.executable, "script.py") as process:
        outcome = ended(process)
    assert outcome.status == 0, outcome.err
    return outcome.out


@pytest.mark.slow
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_training_and_predicting_need_no_guard(method, photos):
    if method not in multiprocessing.get_all_start_methods():
        pytest.skip(f"this system has no {method}")
    settings = TINY | {"data": str(photos), "steps": 2, "workers": 1}
    out = run_script(
        "import multiprocessing, foveal\n"
        "print('the script begins', flush=True)\n"
        f"multiprocessing.set_start_method('{method}', force=True)\n"
        f"run = foveal.train(**{settings})\n"
        f"print(len(foveal.load(run, workers=1).predict([{str(photos / 'val')!r}])))\n"
    )
    assert out.splitlines() == ["the script begins", "12"]


@pytest.mark.slow
def test_several_devices_need_a_guard_only_for_the_scripts_own_hooks(photos):
    settings = TINY | {"data": str(photos), "steps": 2, "devices": 2}
    out = run_script(
        "import foveal\n"
        f"print(foveal.train(**{settings}).status)\n"
        "class Mine(foveal.Hook): ...\n"
        f"try: foveal.train(**{settings}, hooks=[Mine()])\n"
        "except foveal.InputError as error: print(error)\n"
    )
    status, refusal = out.splitlines()
    assert (status, GUARD in refusal, "Mine" in refusal) == ("finished", True, True)


@pytest.mark.slow
def test_a_guarded_scripts_own_dataset_is_loaded_by_workers():
    setup = "\nmultiprocessing.set_start_method('spawn')\ndataset, passes = Own(), 1"
    assert "[[True, True], [True, True]]" in run_script(IMPORTS + DATASET + guarded(setup + LOAD))


USE = "\ndataset, passes = Own(), 2"


@pytest.mark.parametrize(
    ("name", "code", "advice"),
    [
        ("script.py", DATASET + USE + LOAD, f"add the line `{GUARD}`"),
        ("script.py", DATASET + USE + LOAD + GUARD + " pass", f"add the line `{GUARD}`"),
        ("script.py", guarded(DATASET + USE + LOAD), f"define that above `{GUARD}`"),
        ("script.py", DATASET + USE + "\ndataset.crop = lambda: 0" + LOAD, "cannot be pickled"),
        ("__main__.py", DATASET + guarded(USE + LOAD), "move that to a .py file"),
        ("notebook", DATASET + "\ndel __file__" + USE + LOAD, "move that to a .py file"),
    ],
    ids=["no guard", "guard elsewhere", "under the guard", "lambda", "package", "notebook"],
)
def test_a_dataset_that_workers_cannot_rebuild_is_loaded_without_them(
    name, code, advice, monkeypatch, capsys, caplog
):
    monkeypatch.setattr("foveal.data.loading.spawning.get_start_method", lambda: "spawn")
    Path(name).write_text(IMPORTS + code)
    runpy.run_path(str(Path(name).resolve()), run_name="__main__")
    assert capsys.readouterr().out.count("[[False, False], [False, False]]") == 2
    (notice,) = caplog.messages
    assert advice in notice
