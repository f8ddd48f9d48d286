import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

from stoker.checkpoint.folder_tokenizer import read_chat_templates
from stoker.config import Config
from stoker.decisions.labelled import read_example
from stoker.decisions.trained_on import unseen, write_trained_on
from stoker.errors import ConfigError, ModelError
from stoker.tune.merge import merge
from tests.checkpoint.mock_hub import mock_hub
from tests.decisions.evaluation.samples import records
from tests.lora import edit_config, save_adapter
from tests.tiny import assert_matches_transformers, oracle_logprobs, random_tokens, save_tiny


def adapter_for(model, folder, **options):
    adapted = save_adapter(folder / "adapter", model, **options)
    edit_config(folder / "adapter", base_model_name_or_path=str(folder / "base"))
    return Config(model=str(folder / "adapter")), adapted


@pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|save_embedding_layers)")
def test_a_sharded_model_with_a_tied_head_merges_to_what_peft_computes(tmp_path):
    model = save_tiny(tmp_path / "base", tie_word_embeddings=True)
    (tmp_path / "base/model.safetensors").unlink()
    model.save_pretrained(tmp_path / "base", max_shard_size="300KB")
    config, adapted = adapter_for(model, tmp_path, target_modules=["q_proj", "down_proj", "lm_head"], use_rslora=True)
    merge(config, tmp_path / "merged")

    assert len(list((tmp_path / "merged").glob("*.safetensors"))) > 1
    loaded, tokens = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged"), random_tokens(20)
    np.testing.assert_allclose(oracle_logprobs(loaded, tokens), oracle_logprobs(adapted, tokens), atol=1e-4, rtol=0)
    assert_matches_transformers(tmp_path / "merged", adapted, length=40, threads=1)


def test_what_an_adapter_and_its_base_have_learnt_from_is_known_on_the_hub_and_once_merged(tmp_path, monkeypatch):
    config, _ = adapter_for(save_tiny(tmp_path / "base"), tmp_path)
    examples = [read_example(*each) for each in enumerate(records(3))]
    write_trained_on(tmp_path / "base", examples[:1])
    write_trained_on(tmp_path / "adapter", examples[1:2])
    merge(config, tmp_path / "merged")
    with mock_hub(tmp_path / "cache", monkeypatch) as hub:
        hub.publish("org/adapter", tmp_path / "adapter")
        beside = Config(model=str(tmp_path / "base"), lora=("a=org/adapter",))
        for each in (config, Config(model="org/adapter"), beside, Config(model=str(tmp_path / "merged"))):
            assert unseen(each, examples) == examples[2:]
    (tmp_path / "adapter/trained_on.json").write_text('{"version": 2, "digests": []}')
    with pytest.raises(ModelError, match="upgrade stoker"):
        unseen(config, examples)


def test_the_templates_are_the_adapters_or_else_the_bases(tmp_path):
    config, _ = adapter_for(save_tiny(tmp_path / "base"), tmp_path)
    for name, text, expected in (
        ("base/chat_template.jinja", "a", ("a", None)),
        ("base/additional_chat_templates/tool_use.jinja", "b", ("a", "b")),
        ("adapter/chat_template.jinja", "c", ("c", None)),
        ("adapter/additional_chat_templates/tool_use.jinja", "d", ("c", "d")),
    ):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
        merge(config, tmp_path / "merged", overwrite=True)
        assert read_chat_templates(tmp_path / "merged") == expected


def test_the_type_is_chosen_and_nothing_is_replaced_by_accident(tmp_path):
    config, adapted = adapter_for(save_tiny(tmp_path / "base"), tmp_path)
    merge(config, output := tmp_path / "merged")
    with pytest.raises(ConfigError, match="pass --overwrite"):
        merge(config, output)
    with pytest.raises(ConfigError, match="did not write it"):
        merge(config, tmp_path / "base", overwrite=True)
    with pytest.raises(ModelError, match="is not an adapter"):
        merge(Config(model=str(output)), tmp_path / "again")

    merge(config, output, dtype="bf16", overwrite=True)
    expected = adapted.merge_and_unload().to(torch.bfloat16).state_dict()
    torch.testing.assert_close(safetensors.torch.load_file(output / "model.safetensors"), expected)
    assert transformers.AutoConfig.from_pretrained(output).dtype == torch.bfloat16
    assert sorted(each.name for each in tmp_path.iterdir()) == ["adapter", "base", "merged"]
    assert len({each.stat().st_mode for each in output.iterdir()}) == 1
