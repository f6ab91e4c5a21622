import pytest

from tests.models.mock_hub import serving_hub


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with serving_hub(monkeypatch, tmp_path / "hub-cache") as hub:
        yield hub
