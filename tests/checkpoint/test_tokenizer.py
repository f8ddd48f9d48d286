import random
import sys
import threading
import time

import pytest
import tokenizers

from stoker.checkpoint.open import open_checkpoint
from stoker.checkpoint.tokenizer import Tokenizer
from stoker.errors import RequestError
from tests.checkpoint.builders import byte_level_backend, vocab_vectors, write_folder, write_json


@pytest.fixture(scope="module")
def sentencepiece():
    return vocab_vectors("llama-spm")[0]


@pytest.fixture
def load(tmp_path):
    write_folder(tmp_path, config={"eos_token_id": 5, "text_config": {"eos_token_id": 6}})
    return lambda: open_checkpoint(str(tmp_path)).load_tokenizer()


def test_stop_ids_are_the_union_of_every_source(tmp_path, load):
    write_json(tmp_path / "generation_config.json", {"eos_token_id": [7, 8]})
    write_json(tmp_path / "tokenizer_config.json", {"eos_token": {"content": "</s>"}, "pad_token": None})
    write_json(tmp_path / "special_tokens_map.json", {"bos_token": "<s>"})
    tokenizer = load()
    assert tokenizer.stop_ids == {5, 6, 7, 8, 257, 258}
    assert tokenizer.special_tokens == {"bos_token": "<s>", "eos_token": "</s>"}


def test_chat_template_sources_in_rising_priority(tmp_path, load):
    assert load().chat_template is None
    write_json(tmp_path / "chat_template.json", {"chat_template": "processor"})
    assert load().chat_template == "processor"
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "named"}]
    for written, expected in (("plain", "plain"), (named, "named")):
        write_json(tmp_path / "tokenizer_config.json", {"chat_template": written})
        assert load().chat_template == expected
    assert load().tool_template == "tools"
    for written, default in (({"default": "named", "tool_use": "tools"}, "named"), (named[:1], None)):
        write_json(tmp_path / "tokenizer_config.json", {"chat_template": written})
        assert (load().chat_template, load().tool_template) == (default, "tools")
    (tmp_path / "chat_template.jinja").write_text("jinja")
    assert (load().chat_template, load().tool_template) == ("jinja", None)
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates/tool_use.jinja").write_text("file")
    assert load().tool_template == "file"


def test_tokens_listed_only_in_the_configuration_are_added(tmp_path, load):
    added = {"260": {"content": "<é>", "special": True}, "259": {"content": "<think>", "special": False}}
    write_json(tmp_path / "tokenizer_config.json", {"added_tokens_decoder": added})
    tokenizer = load()
    assert tokenizer.encode("<think><é>", add_special_tokens=False) == [259, 260]
    assert tokenizer.decode([259, 260], skip_special_tokens=True) == "<think>"
    assert tokenizer.token_bytes(260) == "<é>".encode()


def test_encoding_never_truncates_or_pads():
    backend = byte_level_backend()
    backend.enable_truncation(4)
    backend.enable_padding(length=8)
    tokenizer = Tokenizer(backend)
    assert [len(tokenizer.encode("x" * n, add_special_tokens=True)) for n in (0, 6, 5000)] == [0, 6, 5000]


def test_a_lone_surrogate_is_a_bad_request():
    with pytest.raises(RequestError, match="character 1 is a lone surrogate"):
        Tokenizer(byte_level_backend()).encode("a\ud83d", add_special_tokens=False)


def test_long_text_releases_the_gil():
    tokenizer, text, encoded = Tokenizer(byte_level_backend()), "word " * 100_000, []
    worker = threading.Thread(target=lambda: encoded.append(tokenizer.encode(text, add_special_tokens=False)))
    interval, turns = sys.getswitchinterval(), 0
    sys.setswitchinterval(100)  # this thread now runs only when the worker lets go
    try:
        worker.start()
        while not encoded:
            turns += 1
            time.sleep(0.001)
    finally:
        sys.setswitchinterval(interval)
    assert turns > 2


def test_token_bytes_are_exact_and_empty_past_the_vocabulary():
    tokenizer = Tokenizer(byte_level_backend())
    assert sorted(map(tokenizer.token_bytes, range(256))) == [bytes([byte]) for byte in range(256)]
    assert [tokenizer.token_bytes(token_id) for token_id in (258, 259, 2**40, -1)] == [b"<|im_end|>", b"", b"", b""]


def test_a_stream_holds_back_a_partial_character():
    tokenizer = Tokenizer(byte_level_backend())
    ids = tokenizer.encode("🦙", add_special_tokens=False)
    stream = tokenizer.stream([], skip_special_tokens=True)
    assert [stream.push(token_id) for token_id in ids + ids[:2]] == ["", "", "", "🦙", "", ""]
    assert [stream.flush(), stream.flush()] == ["\ufffd", ""]


@pytest.mark.parametrize("skip", [False, True])
def test_random_bytes_stream_as_the_library_decodes_them(skip):
    backend, rng = byte_level_backend(), random.Random(0)
    tokenizer = Tokenizer(backend)
    for _ in range(500):
        ids = rng.choices(range(262), k=20)
        stream = tokenizer.stream([1], skip_special_tokens=skip)
        assert "".join(map(stream.push, ids)) + stream.flush() == backend.decode(ids, skip_special_tokens=skip)


@pytest.mark.parametrize("skip", [False, True])
def test_a_sentencepiece_stream_continues_its_prompt(sentencepiece, skip):
    ids = sentencepiece.encode("Hello wide  world</s> again\n yes", add_special_tokens=True)
    whole = sentencepiece.decode(ids, skip_special_tokens=skip)
    assert whole.startswith("Hello wide" if skip else "<s> Hello wide")
    for cut in range(len(ids)):
        stream = sentencepiece.stream(ids[:cut], skip_special_tokens=skip)
        assert sentencepiece.decode(ids[:cut], skip_special_tokens=skip) + "".join(map(stream.push, ids[cut:])) == whole


@pytest.mark.parametrize("scheme", ["always", "never"])
def test_a_metaspace_decoder_matches_the_library(scheme):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({"▁a": 0, "b": 1}, []))
    backend.decoder = tokenizers.decoders.Metaspace(prepend_scheme=scheme)
    for ids in ([0, 1, 0], [1, 0]):
        assert Tokenizer(backend).decode(ids) == backend.decode(ids)
