"""A checkpoint's count of parameters, against transformers'."""

import pytest
from safetensors.torch import save_file

from stoker.checkpoint.open import open_checkpoint
from stoker.config import Config
from stoker.tools.quantize.run import quantize_model
from tests.tiny import save_tiny


@pytest.mark.parametrize("tied", [True, False])
def test_norms_and_biases_count_and_a_tied_head_counts_once(tmp_path, tied):
    model = save_tiny(folder := tmp_path / "tiny", "qwen2", tie_word_embeddings=tied)
    quantize_model(Config(model=str(folder), threads=1), "q8_0", packed := tmp_path / "tiny.gguf")
    counts = [open_checkpoint(str(each)).parameters for each in (folder, packed)]
    save_file({name: each.clone() for name, each in model.state_dict().items()}, folder / "model.safetensors")
    assert [*counts, open_checkpoint(str(folder)).parameters] == [model.num_parameters()] * 3
