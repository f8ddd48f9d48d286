import json

import numpy as np
import pytest
import transformers
from safetensors.numpy import load_file, save_file

import stoker
from stoker.checkpoint.open import open_checkpoint
from stoker.llm.heads import read_heads
from stoker.models import trace
from tests.checkpoint.test_hub import hub  # noqa: F401
from tests.encoders import CONTEXT, TEXTS, declare, keep_only_vocabulary, save_embedder
from tests.lora import save_adapter
from tests.tiny import save_tiny

EXACT = {"kv_cache_dtype": "f32", "threads": 2}
MEAN = {"pooling_mode_mean_tokens": True}


def unit(rows):
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)


def close(found, expected):
    np.testing.assert_allclose(found, expected, atol=2e-5, rtol=1e-4)


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    oracle = save_embedder(folder)
    with stoker.LLM(folder, **EXACT) as llm:
        yield llm, oracle, folder


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("model_type", ["bert", "roberta", "xlm-roberta", "distilbert", "nomic_bert", "modernbert"])
def test_an_encoder_that_declares_nothing_gives_the_unit_mean(tmp_path, model_type, backend):
    oracle = save_embedder(tmp_path, model_type, transformers.AutoModelForMaskedLM)
    with stoker.LLM(tmp_path, backend=backend, **EXACT) as llm:
        assert llm.max_model_len == CONTEXT
        close(llm.embed(TEXTS), unit(np.array([oracle.states(text).mean(0) for text in TEXTS])))


@pytest.mark.parametrize("auto", [transformers.AutoModel, transformers.AutoModelForCausalLM])
def test_a_decoder_gives_its_last_token(tmp_path, auto):
    oracle = save_embedder(tmp_path, "qwen3", auto)
    with stoker.LLM(tmp_path, max_num_batched_tokens=32, **EXACT) as llm:
        for _ in range(2):  # the second time, from the cache
            close(llm.embed(TEXTS), unit(np.array([oracle.states(text)[-1] for text in TEXTS])))
        with pytest.raises(stoker.RequestError, match=r"texts\[1\] is empty"):
            llm.embed(["a", ""])


def test_granites_logit_scale_stays_out_of_its_vectors(tmp_path):
    oracle = save_embedder(tmp_path, "granite", logits_scaling=8.0)
    declare(tmp_path, MEAN)
    with stoker.LLM(tmp_path, **EXACT) as llm:
        close(llm.embed(TEXTS[0]), oracle.states(TEXTS[0]).mean(0))


def test_an_adapter_changes_the_vector(tmp_path):
    base = save_tiny(tmp_path)
    save_adapter(tmp_path / "a", base)
    with stoker.LLM(tmp_path, lora=[f"a={tmp_path / 'a'}"], **EXACT) as llm:
        assert llm.embed("text") @ llm.embed("text", adapter="a") < 0.9999


def test_a_vector_does_not_depend_on_company_or_threads(bert):
    llm, _, folder = bert
    texts = ["cat " * count for count in np.random.default_rng(0).integers(0, CONTEXT - 1, 60)]
    with stoker.LLM(folder, threads=1) as other:
        assert np.array_equal(llm.embed(texts), [other.embed(text) for text in texts])


def test_the_forms_of_input(bert):
    llm, oracle, _ = bert
    ids, vector = oracle.tokenizer(TEXTS[0]).input_ids, llm.embed(TEXTS[0])
    assert (vector.shape, vector.dtype, llm.embed([]).shape) == ((64,), np.float32, (0, 64))
    assert np.array_equal(llm.embed(ids), vector)
    assert np.array_equal(llm.embed((np.array(ids), TEXTS[0])), [vector, vector])
    close(llm.embed(TEXTS[0], dimensions=10), unit(vector[:10]))
    close(llm.embed(""), unit(oracle.states("").mean(0)))
    assert llm.detokenize(llm.tokenize("the cats sat"), skip_special_tokens=True) == "the cats sat"


def test_a_long_text_is_refused_unless_it_may_be_cut(bert):
    llm, oracle, _ = bert
    fits, long = "cat " * (CONTEXT - 2), "the " + "cat " * (CONTEXT - 2)
    llm.embed(fits)
    with pytest.raises(stoker.RequestError, match=rf"texts\[1\] is too long: {CONTEXT + 1} tokens > {CONTEXT}"):
        llm.embed([fits, long])
    close(llm.embed(long, truncate=True), unit(oracle.states(long, truncation=True, max_length=CONTEXT).mean(0)))


def test_quantised_weights_give_nearly_the_same(bert):
    llm, _, folder = bert
    with stoker.LLM(folder, quant="q8_0") as small:
        assert 0.999 < (small.embed(TEXTS) * llm.embed(TEXTS)).sum(1).min() < 1


def test_an_old_checkpoint_with_only_a_vocabulary(tmp_path):
    oracle = save_embedder(tmp_path)
    keep_only_vocabulary(tmp_path)
    (tmp_path / "tokenizer_config.json").unlink()
    tensors = load_file(tmp_path / "model.safetensors")
    old = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensors[name] for name in tensors
    }
    save_file(old | {"embeddings.position_ids": np.arange(CONTEXT)[None]}, tmp_path / "model.safetensors")
    texts = [*TEXTS, "猫 [MASK] naïve\tx\0y"]
    with stoker.LLM(tmp_path) as llm:
        close(llm.embed(texts), unit(np.array([oracle.states(text).mean(0) for text in texts])))


def add_dense(folder, columns, **config):
    weight, bias = (np.random.default_rng(0).standard_normal(shape, np.float32) / 8 for shape in ((20, columns), 20))
    (folder / "2_Dense").mkdir()
    (folder / "2_Dense/config.json").write_text(json.dumps({"in_features": columns, "out_features": 20} | config))
    save_file({"linear.weight": weight, "linear.bias": bias}, folder / "2_Dense/model.safetensors")
    return weight, bias


def test_a_hub_model_brings_its_modules_prompts_and_length(hub, tmp_path):  # noqa: F811
    oracle = save_embedder(folder := tmp_path / "model")
    pooling = {"pooling_mode_max_tokens": True, "pooling_mode_cls_token": True}
    prompts = {"query": "the q: ", "document": ""}
    declare(folder, pooling, "Dense", "Normalize", length=30, prompts=prompts, default_prompt_name="query")
    weight, bias = add_dense(folder, 128)
    keep_only_vocabulary(folder)
    hub.publish("acme/embedder", folder)

    def expected(text):
        states = oracle.states(text)
        return unit(np.tanh(weight @ np.concatenate([states[0], states.max(0)]) + bias))

    with stoker.LLM("acme/embedder") as llm:
        assert llm.max_model_len == 30
        close(llm.embed("cat"), expected("the q: cat"))
        close(llm.embed("cat", prompt_name="document"), expected("cat"))
        with pytest.raises(stoker.RequestError, match="declares 'query', 'document'"):
            llm.embed("cat", prompt_name="passage")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("modules.json", "{", "not valid JSON"),
        ("modules.json", [{"path": "../x", "type": "Pooling"}], "not inside the model's folder"),
        ("modules.json", [{"path": "", "type": "custom.Transformer"}], "lists custom.Transformer; stoker runs"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "median"),
        ("2_Dense/config.json", {"out_features": 21}, r"2_Dense: the tensor linear.weight has shape \[20, 64\]"),
        ("2_Dense/config.json", {"out_features": 20, "activation_function": "os.system"}, "is not supported"),
        ("2_Dense/config.json", {"out_features": 20, "use_residual": True}, "use_residual"),
        ("sentence_bert_config.json", {"max_seq_length": "long"}, "max_seq_length"),
        ("config_sentence_transformers.json", {"default_prompt_name": "query"}, "not among its prompts"),
    ],
)
def test_what_cannot_be_followed_is_refused_at_load(bert, tmp_path, name, content, message):
    for path in bert[2].iterdir():
        (tmp_path / path.name).symlink_to(path)
    declare(tmp_path, MEAN, "Dense")
    add_dense(tmp_path, 64)
    (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
    with pytest.raises(stoker.ModelError, match=message):
        read_heads(checkpoint := open_checkpoint(str(tmp_path)), trace(checkpoint))


def test_a_chat_model_with_a_strange_module_still_chats(tmp_path):
    save_tiny(tmp_path)
    declare(tmp_path, MEAN, "LSTM")
    with stoker.LLM(tmp_path) as llm:
        assert llm.generate("a", max_tokens=1).choices
        with pytest.raises(stoker.RequestError, match=r"cannot embed text.*LSTM"):
            llm.embed("a")
