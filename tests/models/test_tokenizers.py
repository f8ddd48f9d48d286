"""Each family's tokenizer files, read by us and by AutoTokenizer."""

import functools
import json

import pytest
import tokenizers
import transformers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from stoker.checkpoint.folder_tokenizer import load_folder_tokenizer

TEXTS = [
    "'The' camelCaseWord isn't IT'S 1234567 a/b/\n/c",
    "cafe\u0301 café नमस्ते दुनिया ภาษาไทยที่นี่ 你好 🦙",
    " two  spaces\n\n\tand a tab ",
    "<s>[INST] hello[/INST]hello</s> hello <extra>hello",
]
SPECIAL = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]"]
LLAMA_3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def trained(backend, **options):
    """Merges are learnt on whole texts, so they cross word boundaries and show where a pattern cuts."""
    plain = [text for text in TEXTS if "<s>" not in text] + ["hello hello hello"]
    backend.train_from_iterator(plain, trainers.BpeTrainer(show_progress=False, **options))
    return backend


@functools.cache
def byte_level(size=0):
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    trained(backend, special_tokens=SPECIAL, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    split = pre_tokenizers.Split(tokenizers.Regex(LLAMA_3_PATTERN), "isolated")
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence([split, to_bytes]), decoders.ByteLevel()
    return finished(backend, ["<extra>", *(f"filler{i}" for i in range(size))])


@functools.cache
def sentencepiece():
    backend = tokenizers.Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True, fuse_unk=True))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    backend.decoder = decoders.Sequence(steps)
    return finished(trained(backend, special_tokens=SPECIAL), ["<extra>", *(f"<0x{i:02X}>" for i in range(256))])


def finished(backend, more_tokens):
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    file = json.loads(backend.to_str())
    file["model"]["vocab"] |= {token: i for i, token in enumerate(more_tokens, backend.get_vocab_size())}
    return json.dumps(file)


def write(folder, file, model_config, config):
    (folder / "tokenizer.json").write_text(file)
    (folder / "config.json").write_text(json.dumps(model_config))
    roles = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<unk>", "mask_token": "<unk>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(roles | config))


def assert_agrees(folder, **options):
    ours, theirs = load_folder_tokenizer(folder), transformers.AutoTokenizer.from_pretrained(folder, **options)
    for text in TEXTS:
        for special in (True, False):
            ids = theirs.encode(text, add_special_tokens=special)
            assert ours.encode(text, add_special_tokens=special) == ids
            assert ours.decode(ids) == theirs.decode(ids)


QWEN_TYPES = ["qwen2", "qwen3", "qwen3_moe", "qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"]
OTHER_TYPES = ["gpt_oss", "llama", "llama4", "llama4_text", "mistral", "mistral3", "ministral3", "granite"]


@pytest.mark.parametrize("declared", [None, "Qwen2Tokenizer", "Qwen3_5Tokenizer", "TokenizersBackend"])
@pytest.mark.parametrize("model_type", QWEN_TYPES)
def test_qwen(tmp_path, model_type, declared):
    write(tmp_path, byte_level(), {"model_type": model_type}, {"tokenizer_class": declared})
    assert_agrees(tmp_path)


@pytest.mark.parametrize("declared", ["PreTrainedTokenizerFast", "LlamaTokenizerFast"])
@pytest.mark.parametrize("model_type", OTHER_TYPES)
def test_other_byte_level_families(tmp_path, model_type, declared):
    write(tmp_path, byte_level(), {"model_type": model_type}, {"tokenizer_class": declared})
    assert_agrees(tmp_path)


@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        *((model_type, {"tokenizer_class": "LlamaTokenizer"}) for model_type in ("llama", "mistral", "mixtral")),
        ("llama", {"tokenizer_class": "LlamaTokenizer", "legacy": True}),
        ("llama", {"tokenizer_class": "LlamaTokenizerFast", "add_prefix_space": False}),
        ("llama", {"tokenizer_class": "LlamaTokenizer", "add_bos_token": False, "add_eos_token": True}),
        ("llama", {"tokenizer_class": "PreTrainedTokenizerFast"}),
        ("gemma3", {"tokenizer_class": "GemmaTokenizer", "add_bos_token": True}),
        ("gemma3_text", {}),
    ],
)
def test_sentencepiece_families(tmp_path, model_type, config):
    write(tmp_path, sentencepiece(), {"model_type": model_type}, config)
    assert_agrees(tmp_path)


@pytest.mark.parametrize(
    "config",
    [
        {"additional_special_tokens": ["<extra>"]},
        {"extra_special_tokens": ["<extra>"]},
        {"extra_special_tokens": {"image_token": "<extra>"}},
        {"added_tokens_decoder": {"3": {"content": "[INST]", "special": True, "rstrip": True, "normalized": False}}},
    ],
)
def test_tokens_that_only_the_config_describes(tmp_path, config):
    write(tmp_path, byte_level(), {"model_type": "llama"}, {"tokenizer_class": "PreTrainedTokenizerFast"} | config)
    assert_agrees(tmp_path)


@pytest.mark.parametrize(
    ("model_type", "version", "corrected"),
    [("mistral3", "4.50.0.dev0", True), ("mistral", None, True), ("mistral", "5.1.0", False), ("llama", "4.50", False)],
)
def test_mistrals_pattern_is_corrected(tmp_path, caplog, model_type, version, corrected):
    file, model_config = byte_level(100_000), {"model_type": model_type, "transformers_version": version}
    write(tmp_path, file, model_config, {"tokenizer_class": "LlamaTokenizerFast"})
    assert_agrees(tmp_path, fix_mistral_regex=True)
    as_written = tokenizers.Tokenizer.from_str(file).encode(TEXTS[0]).ids
    assert (load_folder_tokenizer(tmp_path).encode(TEXTS[0], add_special_tokens=True) != as_written) == corrected
    assert ("Mistral's own pre-tokenizer" in caplog.text) == corrected
