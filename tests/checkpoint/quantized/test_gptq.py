import importlib

import pytest
import torch

from stoker.checkpoint.open import open_checkpoint
from tests.checkpoint.quantized.schemes import SCHEMES, assert_same_values, save, under


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in SCHEMES if name.startswith("gptq")])
def test_autoround_reads_the_same_tensors_alike(tmp_path, name):
    pytest.importorskip("auto_round", reason="needs `pip install auto-round`")
    settings = SCHEMES[name].settings
    version = "qlinear_torch" if "checkpoint_format" in settings else "qlinear_torch_zp"
    layer = importlib.import_module(f"auto_round_extension.torch.{version}").QuantLinear(
        4, settings["group_size"], 512, 96, bias=False, g_idx=True
    )
    tensors = SCHEMES[name].module(96, 512)[0]
    layer.load_state_dict(tensors)
    ours = open_checkpoint(save(tmp_path, under("m", tensors), settings)).weights["m.weight"]
    assert_same_values(ours.floats(), layer.float()(torch.eye(512)).T)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["auto-round-gptq", "auto-round-own", "auto-round-int8"])
def test_autoround_reads_its_own_exports_alike(tmp_path, name):
    pytest.importorskip("auto_round", reason="needs `pip install auto-round`")
    from auto_round.export.export_to_autoround.export import dynamic_import_quant_linear_for_packing

    settings = SCHEMES[name].settings
    own = settings | settings["extra_config"][".*"]
    kind = dynamic_import_quant_linear_for_packing(own["packing_format"], own["bits"], own["group_size"], True)
    layer = kind(own["bits"], own["group_size"], 512, 96, bias=False)
    tensors = SCHEMES[name].module(96, 512)[0]
    layer.load_state_dict(tensors)
    ours = open_checkpoint(save(tmp_path, under("m", tensors), settings)).weights["m.weight"]
    assert_same_values(ours.floats(), layer.float()(torch.eye(512)).T)
