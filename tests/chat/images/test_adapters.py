"""No adapter is applied to a vision tower, so one that changes a tower that runs is refused."""

import pytest

import stoker
from stoker.config import Config
from stoker.errors import ModelError
from stoker.tune.merge import merge
from tests.chat.images.towers import SETTINGS, picture, question
from tests.lora import edit_config, edit_tensors, save_adapter


def test_an_adapter_that_changes_the_tower(smol, tmp_path):
    save_adapter(lora := tmp_path / "lora", smol.model, target_modules=["q_proj"])
    edit_config(lora, base_model_name_or_path=str(smol.folder))
    with pytest.raises(ModelError, match=r"vision_model.*lora_B.weight changes the vision tower.*--text-only"):
        stoker.LLM(lora, **SETTINGS)
    with pytest.raises(ModelError, match="changes the vision tower"):
        merge(Config(model=str(lora)), tmp_path / "merged")
    with stoker.LLM(lora, text_only=True, **SETTINGS) as llm:
        assert llm.generate("a", max_tokens=1).choices[0].token_ids

    edit_tensors(lora, lambda all: {k: v * 0 if "vision" in k and "lora_B" in k else v for k, v in all.items()})
    with stoker.LLM(lora, **SETTINGS) as llm:
        assert llm.chat([question(picture(32, 32))], max_tokens=1).choices[0].token_ids
