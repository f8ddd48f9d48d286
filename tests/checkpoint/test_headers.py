"""Opening a model for its sizes alone."""

import json
import os

import pytest
import torch

from stoker.checkpoint.files import File
from stoker.checkpoint.open import open_checkpoint, open_headers
from stoker.config import Config
from stoker.llm.bundle import open_bundle, open_program
from stoker.models import trace
from tests.checkpoint.builders import refusal
from tests.checkpoint.quantized.schemes import SCHEMES, save, under
from tests.checkpoint.test_hub import hub  # noqa: F401
from tests.models.gguf_files import save_gguf
from tests.tiny import save_tiny

SHAPE = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "head_dim": 64, "num_hidden_layers": 1}


def outline(program):
    return [(each.name, each.weight.format, each.weight.shape, each.bias is None) for each in program.projections()]


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    return folder, save_tiny(folder, "qwen3", **SHAPE)


def save_in_scheme(folder, plain, name):
    tensors = plain[1].state_dict()
    for module, layer in plain[1].model.named_modules(prefix="model"):
        if isinstance(layer, torch.nn.Linear):
            del tensors[f"{module}.weight"]
            tensors |= under(module, SCHEMES[name].module(*layer.weight.shape)[0])
    folder.mkdir()
    save(folder, tensors, SCHEMES[name].settings, json.loads((plain[0] / "config.json").read_text()))
    return folder


def size_of(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


@pytest.mark.parametrize("name", SCHEMES)
def test_every_scheme_has_the_same_outline_from_the_hubs_headers(hub, tmp_path, plain, name):  # noqa: F811
    folder = save_in_scheme(tmp_path / "model", plain, name)
    hub.publish("acme/model", folder)
    assert outline(trace(open_headers("acme/model"))) == outline(trace(open_checkpoint(str(folder))))
    assert hub.bytes_sent < size_of(folder) // 25
    assert not list(tmp_path.glob("cache/**/*.json"))


@pytest.mark.parametrize("ranges", [True, False])
def test_a_gguf_file_on_the_hub(hub, tmp_path, ranges):  # noqa: F811
    (folder := tmp_path / "model").mkdir()
    save_gguf(folder, "qwen3_5_moe_text")
    path, hub.ranges = next(folder.glob("*.gguf")), ranges
    (only := tmp_path / "only").mkdir()
    os.link(path, only / "m-Q8_0.gguf")
    hub.publish("acme/model", only)
    assert outline(trace(open_headers("acme/model:Q8_0"))) == outline(trace(open_checkpoint(str(path))))
    assert not ranges or hub.bytes_sent < path.stat().st_size // 4


def test_a_cached_model_is_not_fetched_again_and_a_gated_one_is_explained(hub, plain):  # noqa: F811
    hub.publish("acme/model", plain[0])
    hub.gated["acme/model"] = "token"
    assert "is gated" in refusal(open_headers, "acme/model")
    assert open_headers("acme/model", token="token").weights
    open_checkpoint("acme/model", token="token")
    hub.downloads.clear()
    assert open_headers("acme/model", token="token").weights
    assert not hub.downloads


def test_no_local_weight_is_read_even_to_quantise(plain, monkeypatch):
    config = Config(model=str(plain[0]), quant="nvfp4")
    expected, ends, read = outline(open_program(config)[1]), [], File.read

    def spy(file, offset, size):
        ends.extend([offset + size] * (file.path.suffix == ".safetensors"))
        return read(file, offset, size)

    monkeypatch.setattr(File, "read", spy)
    assert outline(open_bundle(config, headers_only=True).sized) == expected
    assert max(ends) == 8 + int.from_bytes((plain[0] / "model.safetensors").read_bytes()[:8], "little")
