from contextlib import nullcontext

import pytest

from tests.pretend_gpu import pretend_gpu


@pytest.fixture(params=["pretend", pytest.param("real", marks=pytest.mark.gpu)])
def gpu(request):
    """A context in which there is a GPU."""
    return pretend_gpu if request.param == "pretend" else nullcontext
