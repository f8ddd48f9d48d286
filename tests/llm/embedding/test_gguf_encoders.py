"""Encoders in GGUF: files laid out as llama.cpp's converter does it, and those that `stoker quantize` writes."""

import json
import re
import subprocess

import gguf
import numpy as np
import pytest
import transformers
from safetensors.numpy import load_file
from tokenizers import Regex, normalizers, pre_tokenizers

import stoker
from stoker.checkpoint.open import open_checkpoint
from stoker.models import ignored_keys, trace
from tests.checkpoint.builders import refusal
from tests.encoders import CONTEXT, TEXTS, declare, save_classifier, save_embedder
from tests.support import llama_cpp
from tests.tools.quantize.samples import convert

ARCHITECTURES = {"nomic_bert": "nomic-bert", "modernbert": "modern-bert"}
EMBEDDERS = ["bert", "distilbert", "roberta", "xlm-roberta", "nomic_bert", "modernbert"]
CLASSIFIERS = ["bert", "distilbert", "roberta", "modernbert"]
PAIRS = [("the cat?", text) for text in TEXTS]
_HEADS = {"pooler.dense": "classifier.dense", "classifier": "classifier.out_proj"}


def write(folder, edit=lambda keys, tensors: None):
    """In F32, under the names that the gguf package gives. Keys are as in the oldest published files."""
    config = transformers.AutoConfig.from_pretrained(folder)
    name = ARCHITECTURES.get(config.model_type, "bert")
    names = gguf.get_tensor_name_map({text: code for code, text in gguf.MODEL_ARCH_NAMES.items()}[name], 8)
    classifies, tensors = "Classification" in config.architectures[0], {}
    for tensor, values in load_file(folder / "model.safetensors").items():
        module, _, role = re.sub(r"^(bert|distilbert|roberta|model)\.", "", tensor).rpartition(".")
        if classifies or module != "pooler.dense":
            values = values[-CONTEXT:] if "position_embeddings" in module else values
            tensors[f"{names.get_name(_HEADS.get(module, module))}.{role}"] = (
                values[0] if values.shape[:-1] == (1,) else values
            )
    settings = {
        "block_count": config.num_hidden_layers,
        "context_length": CONTEXT,
        "embedding_length": 64,
        "feed_forward_length": 96,
        "attention.head_count": 4,
        "attention.layer_norm_epsilon": getattr(config, "layer_norm_eps", getattr(config, "norm_eps", 1e-12)),
        "attention.causal": False,
    }
    if name == "nomic-bert":
        settings["rope.freq_base"] = 1000.0
    if name == "modern-bert":
        settings |= {"rope.freq_base": 160000.0, "attention.sliding_window": config.local_attention}
    if classifies:
        settings["classifier.output_labels"] = list(config.id2label.values())
    keys = {f"{name}.{key}": value for key, value in settings.items()}
    keys["tokenizer.ggml.token_type_count"] = getattr(config, "type_vocab_size", 1)
    keys |= {f"tokenizer.ggml.{key}": value for key, value in _vocabulary(folder, config.vocab_size).items()}
    edit(keys, tensors)
    writer = gguf.GGUFWriter(folder / "model.gguf", name)
    for key, value in keys.items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind)
    for tensor, values in tensors.items():
        writer.add_tensor(tensor, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return folder / "model.gguf"


def _vocabulary(folder, size):
    spec = json.loads((folder / "tokenizer.json").read_text())
    model, special = spec["model"], {each["content"] for each in spec["added_tokens"]}
    tokens = [each[0] if model["type"] == "Unigram" else each for each in model["vocab"]]
    padding = [f"[PAD{index}]" for index in range(len(tokens), size)]
    keys = {"token_type": [3 if each in special else 1 for each in tokens] + [5] * len(padding)}
    keys |= {"bos_token_id": 0, "eos_token_id": 2, "seperator_token_id": 2, "unknown_token_id": 3}
    keys |= {"add_bos_token": True, "add_eos_token": True, "add_sep_token": "<s>" in tokens}
    if model["type"] == "WordPiece":
        tokens = [each if each in special else each[2:] if each[:2] == "##" else f"▁{each}" for each in tokens]
        keys["model"] = "bert"
    elif model["type"] == "Unigram":
        scores = [score for _, score in model["vocab"]] + [-1e4] * len(padding)
        keys |= {"model": "t5", "scores": scores, "add_space_prefix": True, "remove_extra_whitespaces": True}
    else:
        keys |= {"model": "gpt2", "pre": "roberta-bpe", "merges": [" ".join(each) for each in model["merges"]]}
    return keys | {"tokens": tokens + padding}


def save(folder, model_type, classifier=False, **settings):
    """With what the converter's files imply, and a vocabulary of the kind that the family's published models have."""
    settings |= {"xlm-roberta": {"hidden_act": "gelu"}, "modernbert": {"classifier_pooling": "mean"}}.get(
        model_type, {}
    )
    oracle = (
        save_classifier(folder, model_type, **settings) if classifier else save_embedder(folder, model_type, **settings)
    )
    special = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    pieces = [*"abcdefghijklmnopqrstuvwxyzT.,:?", "at"]
    if model_type == "xlm-roberta":
        scored = [(piece, -1 - index / 64) for index, piece in enumerate(["▁", "▁c", "▁cat", *pieces])]
        oracle.tokenizer = transformers.XLMRobertaTokenizer([(each, 0.0) for each in special] + scored)
        backend = oracle.tokenizer.backend_tokenizer  # it has no rules that make other white space plain
        backend.normalizer = normalizers.Sequence([normalizers.Strip(), normalizers.Replace(Regex(" +"), " ")])
        backend.pre_tokenizer = pre_tokenizers.Metaspace()
    elif model_type == "roberta":
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        numbered = {piece: index for index, piece in enumerate([*special, *alphabet, "at"])}
        oracle.tokenizer = transformers.RobertaTokenizer(numbered, [("a", "t")])
    oracle.tokenizer.save_pretrained(folder)
    return oracle


def unit(rows):
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)


def embed(model, texts=TEXTS):
    with stoker.LLM(model, threads=1) as llm:
        return llm.embed(texts)


def logits(model):
    with stoker.LLM(model, threads=1) as llm:
        return np.array([list(each.logits.values()) for each in llm.classify(PAIRS)])


@pytest.mark.parametrize("model_type", EMBEDDERS)
def test_vectors_are_transformers(tmp_path, model_type):
    oracle = save(tmp_path, model_type)
    path = write(tmp_path)
    assert ignored_keys(open_checkpoint(str(path))) == []
    np.testing.assert_allclose(embed(path), unit(np.array([oracle.states(text).mean(0) for text in TEXTS])), atol=2e-5)


@pytest.mark.parametrize("model_type", CLASSIFIERS)
def test_scores_of_pairs_are_transformers(tmp_path, model_type):
    oracle = save(tmp_path, model_type, True, labels=["relevant"])
    path = write(tmp_path)
    assert ignored_keys(open_checkpoint(str(path))) == []
    np.testing.assert_allclose(logits(path), [oracle.logits(*pair) for pair in PAIRS], atol=2e-5)


def test_the_pooling_type_is_followed(tmp_path):
    oracle = save(tmp_path, "bert")
    path = write(tmp_path, lambda keys, _: keys.update({"bert.pooling_type": 2}))
    np.testing.assert_allclose(embed(path), unit(np.array([oracle.states(text)[0] for text in TEXTS])), atol=2e-5)


@pytest.mark.parametrize(
    ("capital", "said", "expected"),
    [(False, None, "a e"), (True, None, "A [UNK]"), (True, True, "a e"), (False, False, "[UNK] [UNK]")],
)
def test_case_is_kept_if_the_file_says_so_or_else_if_it_has_capitals(tmp_path, capital, said, expected):
    def edit(keys, _):
        keys["tokenizer.ggml.tokens"][5] = "▁A" if capital else "[unused0]"
        keys.update({} if said is None else {"tokenizer.ggml.normalizer.lowercase": said})

    save(tmp_path, "bert")
    tokenizer = open_checkpoint(str(write(tmp_path, edit))).load_tokenizer()
    assert tokenizer.decode(tokenizer.encode("A é", add_special_tokens=True)) == f"[CLS] {expected} [SEP]"


@pytest.mark.parametrize(
    ("model_type", "key", "value", "message"),
    [
        ("bert", "bert.attention.causal", True, "sets bert.attention.causal"),
        ("bert", "bert.pooling_type", 4, "has no classification head"),
        ("bert", "bert.attention.max_alibi_bias", 8.0, "max_alibi_bias"),
        ("modernbert", "modern-bert.decision.type", "laya", "is a decision model of the kind 'laya'"),
        ("modernbert", "modern-bert.hidden_activation", "relu", "hidden_activation 'relu' is not supported"),
        ("modernbert", "modern-bert.classifier.pooling_type", 3, "classifier.pooling_type to 3"),
        ("modernbert", "modern-bert.rope.scaling.factor", 2.0, "rope.scaling.factor"),
    ],
)
def test_variants_are_refused_by_name(tmp_path, model_type, key, value, message):
    save(tmp_path, model_type)
    path = write(tmp_path, lambda keys, _: keys.update({key: value}))
    assert message in refusal(lambda: trace(open_checkpoint(str(path))))


def test_a_head_that_lost_its_pooler_is_refused(tmp_path):
    save(tmp_path, "bert", True)
    path = write(tmp_path, lambda _, tensors: [tensors.pop(f"cls.{role}") for role in ("weight", "bias")])
    assert "drops BERT's pooler" in refusal(open_checkpoint, str(path))


@pytest.mark.parametrize("model_type", EMBEDDERS)
def test_a_quantised_embedder_keeps_its_pipeline(tmp_path, model_type):
    save(tmp_path, model_type)
    declare(tmp_path, {"pooling_mode": "cls"}, "Normalize", length=90, prompts={"q": "a "}, default_prompt_name="q")
    first = convert(tmp_path, "q8_0", tmp_path / "first.gguf")
    assert (embed(first) * embed(tmp_path)).sum(1).min() > 0.999
    assert np.array_equal(embed(convert(first, "q8_0", tmp_path / "second.gguf")), embed(first))


@pytest.mark.parametrize("model_type", CLASSIFIERS)
def test_a_quantised_classifier_keeps_its_head(tmp_path, model_type):
    save(tmp_path, model_type, True, labels=["low", "middle", "high"])
    first = convert(tmp_path, "q8_0", tmp_path / "first.gguf")
    with stoker.LLM(tmp_path, quant="q8_0") as folder, stoker.LLM(convert(first, "q8_0", tmp_path / "2.gguf")) as file:
        assert file.classify(PAIRS) == folder.classify(PAIRS)


@pytest.mark.parametrize(
    ("model_type", "settings", "message"),
    [
        ("bert", {"hidden_act": "relu"}, "the activation of"),
        ("bert", {"problem_type": "multi_label_classification"}, "problem_type"),
        ("nomic_bert", {}, "no classification head"),
        ("modernbert", {"norm_bias": True}, "norm_bias"),
        ("modernbert", {"layer_types": ["sliding_attention"] * 3 + ["full_attention"]}, "no way to state"),
    ],
)
def test_what_gguf_cannot_state_is_not_written(tmp_path, model_type, settings, message):
    save(tmp_path, model_type, True, **settings)
    assert message in refusal(convert, tmp_path, "q8_0", tmp_path / "m.gguf")
    assert not (tmp_path / "m.gguf").exists()


def test_an_encoder_is_not_calibrated(tmp_path):
    save(tmp_path, "bert")
    with pytest.raises(stoker.ConfigError, match="cannot be calibrated"):
        convert(tmp_path, "q4_0", tmp_path / "m.gguf", calibration=tmp_path / "config.json")


def llama_cpp_vector(path, text, pooling):
    """Its files are whole when it ends, unlike what it prints."""
    command = [llama_cpp("llama-debug"), "-m", path, "-p", text, "-t", "1", "--embedding", "--pooling", pooling]
    command += ["--embd-normalize", "-1", "--save-logits", "--logits-output-dir", path.parent / path.stem]
    subprocess.run(command, check=True, capture_output=True)
    return np.fromfile(next((path.parent / path.stem).glob("*-embeddings.bin")), np.float32)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", EMBEDDERS)
def test_llama_cpp_gives_the_same_vectors(tmp_path, model_type):
    """It takes tanh's approximation of GELU, in F16."""
    save(tmp_path, model_type)
    for path, least in ((write(tmp_path), 0.99999), (convert(tmp_path, "q8_0", tmp_path / "q.gguf"), 0.999)):
        assert unit(llama_cpp_vector(path, TEXTS[3].strip(), "mean")) @ embed(path, TEXTS[3].strip()) > least


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["bert", "roberta", "modernbert"])
def test_llama_cpp_gives_the_same_scores(tmp_path, model_type):
    oracle, text = save(tmp_path, model_type, True, labels=["relevant"]), TEXTS[3].strip()
    for path, error in ((write(tmp_path), 2e-3), (convert(tmp_path, "q8_0", tmp_path / "q.gguf"), 0.05)):
        assert abs(llama_cpp_vector(path, text, "rank")[0] - oracle.logits(text)[0]) < error
