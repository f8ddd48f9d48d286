import functools

import pytest

from stoker.backends.torch import first_start
from tests.backends.torch.staging import mixed_traffic, open_native
from tests.backends.torch.tape import use_tapes
from tests.models.families import SMALL
from tests.tiny import save_tiny


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """From a family's name, a folder and the native back end's logits for `mixed_traffic`."""

    @functools.cache
    def build(model_type):
        folder = tmp_path_factory.mktemp(model_type)
        save_tiny(folder, model_type, **SMALL[model_type])
        return folder, mixed_traffic(open_native(folder))

    return build


@pytest.fixture
def card(device, monkeypatch, tmp_path):
    """A device with graphs, on which no model has started. On the CPU, tapes and references stand for a card's."""
    monkeypatch.setattr(first_start, "verdicts_folder", lambda: tmp_path / "verdicts")
    if device == "cpu":
        use_tapes(monkeypatch)
        monkeypatch.setattr(first_start, "describe_card", lambda _: "a stand-in")
    return device
