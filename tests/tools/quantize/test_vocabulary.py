"""The tokenizer, chat template and sampling defaults that a file carries."""

import json
from dataclasses import replace

import pytest
import tokenizers

from stoker.checkpoint.files import File
from stoker.checkpoint.folder_tokenizer import load_folder_tokenizer
from stoker.checkpoint.gguf.header import read_header
from stoker.checkpoint.gguf.pretokenizers import PRE_TOKENIZERS
from stoker.checkpoint.gguf.tokenizer import load_gguf_tokenizer
from stoker.checkpoint.open import open_checkpoint
from stoker.checkpoint.tokenizer import Tokenizer
from stoker.errors import ModelError
from stoker.tools.quantize.container import lay_out
from stoker.tools.quantize.metadata import tokenizer_keys
from stoker.tools.quantize.run import require_same_tokenizer
from tests.checkpoint.builders import byte_level_backend, vocab_vectors
from tests.models.test_tokenizers import byte_level, sentencepiece, write
from tests.support import SMOL
from tests.tiny import TEMPLATE
from tests.tools.quantize.samples import convert, save_wide


def rewritten(tokenizer, folder, prefix=""):
    (folder / "vocab.gguf").write_bytes(lay_out(tokenizer_keys(tokenizer, tokenizer.vocab_size + 3, prefix), {}).header)
    return load_gguf_tokenizer(read_header(File(folder / "vocab.gguf")).metadata)


@pytest.mark.parametrize("name", ["gpt-2", "llama-spm"])
def test_llama_cpps_vectors_survive(tmp_path, name):
    source, vectors = vocab_vectors(name)
    written = rewritten(source, tmp_path)
    require_same_tokenizer(source, written)
    assert [written.encode(text, add_special_tokens=False) for text, _ in vectors] == [ids for _, ids in vectors]


@pytest.mark.parametrize(
    ("model_type", "declared", "file", "pre"),
    [
        ("llama", "PreTrainedTokenizerFast", byte_level, "dbrx"),
        ("qwen2", "Qwen2Tokenizer", byte_level, "qwen2"),
        ("qwen3_5", "Qwen3_5Tokenizer", byte_level, "qwen35"),
        ("mistral", "LlamaTokenizer", sentencepiece, "default"),
        ("gemma3", "GemmaTokenizer", sentencepiece, "default"),
    ],
)
def test_the_tokenizer_classes(tmp_path, model_type, declared, file, pre):
    write(tmp_path, file(), {"model_type": model_type}, {"tokenizer_class": declared})
    source = load_folder_tokenizer(tmp_path)
    require_same_tokenizer(source, rewritten(source, tmp_path))
    assert tokenizer_keys(source, source.vocab_size)["tokenizer.ggml.pre"] == pre


def test_gemma_4_keeps_its_merges(tmp_path):
    write(tmp_path, sentencepiece(), {"model_type": "gemma4"}, {"tokenizer_class": "GemmaTokenizer"})
    source = load_folder_tokenizer(tmp_path)
    require_same_tokenizer(source, rewritten(source, tmp_path, "gemma4"))
    assert read_header(File(tmp_path / "vocab.gguf")).metadata.values["tokenizer.ggml.model"] == "gemma4"


def test_the_template_for_tools_survives(tmp_path):
    source = open_checkpoint(SMOL).load_tokenizer()
    source.tool_template = "{{ tools }}"
    assert rewritten(source, tmp_path).tool_template == "{{ tools }}"


@pytest.mark.parametrize("legacy", [False, True])
def test_the_spaces_around_special_tokens(tmp_path, legacy):
    flags = {"2": {"content": "</s>", "special": True, "rstrip": True, "normalized": False}}
    config = {"tokenizer_class": "LlamaTokenizer", "legacy": legacy, "added_tokens_decoder": flags}
    write(tmp_path, sentencepiece(), {"model_type": "llama"}, config)
    source = load_folder_tokenizer(tmp_path)
    written = rewritten(source, tmp_path)
    for text in ("<s>the", " the", "the</s>\n the"):
        assert written.encode(text, add_special_tokens=False) == source.encode(text, add_special_tokens=False)


def test_a_real_tokenizer(tmp_path):
    source = open_checkpoint(SMOL).load_tokenizer()
    written, text = rewritten(source, tmp_path), "<|im_start|>user\n  It's 2024!<|im_end|>\n"
    require_same_tokenizer(source, written)
    assert written.encode(text, add_special_tokens=True) == source.encode(text, add_special_tokens=True)
    assert (written.stop_ids, written.chat_template) == (source.stop_ids, source.chat_template)


@pytest.mark.parametrize("pre", dict.fromkeys(PRE_TOKENIZERS.values()))
def test_each_pre_tokenizer_is_recognised(pre):
    backend = byte_level_backend()
    backend.pre_tokenizer, backend.model.ignore_merges = pre.build(), pre.ignore_merges
    if pre.nfc:
        backend.normalizer = tokenizers.normalizers.NFC()
    found = PRE_TOKENIZERS[tokenizer_keys(Tokenizer(backend), 300)["tokenizer.ggml.pre"]]
    assert replace(found, add_bos=pre.add_bos) == pre  # which has a key of its own


def test_tokenizers_that_gguf_cannot_hold_are_refused(tmp_path):
    backend = byte_level_backend()
    backend.normalizer = tokenizers.normalizers.Lowercase()
    with pytest.raises(ModelError, match="how its tokenizer cuts text"):
        require_same_tokenizer(Tokenizer(backend), rewritten(Tokenizer(backend), tmp_path))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    with pytest.raises(ModelError, match="its pre-tokenizer is none of those"):
        rewritten(Tokenizer(backend), tmp_path)


def test_template_stop_tokens_and_sampling_defaults(tmp_path):
    save_wide(tmp_path)
    sampling = {"temperature": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 0.05, "repetition_penalty": 1.1}
    (tmp_path / "generation_config.json").write_text(json.dumps(sampling | {"eos_token_id": [257, 256, 7]}))
    first = convert(tmp_path, "q8_0", tmp_path / "first.gguf")
    for path in (first, convert(first, "q4_0", tmp_path / "second.gguf")):
        checkpoint = open_checkpoint(str(path))
        tokenizer = checkpoint.load_tokenizer()
        assert (checkpoint.generation, tokenizer.chat_template, tokenizer.stop_ids) == (
            sampling,
            TEMPLATE,
            {7, 256, 257},
        )
