import shutil
from types import SimpleNamespace

import pytest

from tests.lora import save_adapter
from tests.tiny import save_tiny

PROJECTIONS = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]


@pytest.fixture(scope="package")
def tiny(tmp_path_factory):
    """A Llama, an adapter on all its layers, and another on a few."""
    root = tmp_path_factory.mktemp("adapters")
    model = save_tiny(root / "base")
    model.name_or_path = str(root / "base")
    oracles = {
        None: model,
        "wide": save_adapter(root / "wide", model, lora_alpha=16, target_modules=PROJECTIONS),
        "narrow": save_adapter(root / "narrow", model, 1, r=19, lora_alpha=30, target_modules=["v_proj", "up_proj"]),
    }
    return SimpleNamespace(
        base=root / "base", model=model, oracles=oracles, lora={name: root / name for name in ("wide", "narrow")}
    )


@pytest.fixture
def folder(tiny, tmp_path):
    """A copy of the adapter on all layers, to be changed."""
    return shutil.copytree(tiny.lora["wide"], tmp_path / "copy")
