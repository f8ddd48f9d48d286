import pytest

from stoker.checkpoint.files import File
from stoker.checkpoint.gguf.header import read_header
from stoker.checkpoint.gguf.ollama import standardised
from stoker.checkpoint.gguf.pretokenizers import PRE_TOKENIZERS
from stoker.checkpoint.gguf.tokenizer import load_gguf_tokenizer
from stoker.checkpoint.open import open_checkpoint
from tests.checkpoint.builders import TOKENS, refusal, vocab_vectors, write_gguf


@pytest.fixture
def build(tmp_path):
    def load(template=None, **changes):
        keys = {f"tokenizer.ggml.{key}": value for key, value in changes.items()}
        path = write_gguf(tmp_path / "m.gguf", keys=keys | {"tokenizer.chat_template": template})
        return open_checkpoint(str(path)).load_tokenizer()

    return load


def from_keys(folder, keys):
    path = write_gguf(folder / "m.gguf", architecture=keys.pop("general.architecture"), keys=keys)
    return load_gguf_tokenizer(standardised(read_header(File(path))).metadata)


def pieces(tokenizer, text, add_special_tokens=False):
    return [TOKENS[token_id] for token_id in tokenizer.encode(text, add_special_tokens=add_special_tokens)]


@pytest.mark.parametrize("name", ["gpt-2", "llama-spm", "refact"])
def test_llama_cpp_vectors(name):
    tokenizer, vectors = vocab_vectors(name)
    assert len(vectors) > 40
    for text, ids in vectors:
        assert tokenizer.encode(text, add_special_tokens=False) == ids
        assert tokenizer.decode(ids) == text


def test_every_pre_tokenizer_keeps_all_of_the_text(build):
    text = "  We'LL pay $1234.50,\r\n\n\tfor ÉcoleNormale 我想 🦙 \x00 "
    for name in PRE_TOKENIZERS:
        tokenizer = build(pre=name)
        assert tokenizer.decode(tokenizer.encode(text, add_special_tokens=False)) == text


@pytest.mark.parametrize(
    ("pre", "expected"),
    [
        ("gpt-2", "ab c 123 123"),
        ("dbrx", "ab c 123 123"),
        ("llama-bpe", "<s> abc 123 123"),
        ("qwen2", "ab c 1 2 3 1 2 3"),
    ],
)
def test_the_pre_tokenizer_decides_digits_merges_and_bos(build, pre, expected):
    assert pieces(build(pre=pre), "abc123123", add_special_tokens=True) == expected.split()


def test_bos_and_eos_follow_the_file(build):
    tokenizer = build(add_bos_token=True, add_eos_token=True)
    assert pieces(tokenizer, "a", add_special_tokens=True) == ["<s>", "a", "</s>"]
    assert pieces(tokenizer, "a") == ["a"]
    assert pieces(build(pre="llama-bpe", add_bos_token=False), "a", add_special_tokens=True) == ["a"]


def test_token_types(build):
    tokenizer = build(template="{{ messages }}", eot_token_id=9)
    assert pieces(tokenizer, "a<|eot_id|><think>") == ["a", "<|eot_id|>", "<think>"]
    assert tokenizer.decode([0, 3, 4]) == "<s><think>"
    assert tokenizer.decode([0, 3, 4], skip_special_tokens=True) == "<think>"
    assert tokenizer.stop_ids == {1, 2, 9}
    assert tokenizer.special_tokens == {"bos_token": "<s>", "eos_token": "</s>"}
    assert (tokenizer.chat_template, tokenizer.vocab_size) == ("{{ messages }}", len(TOKENS))


@pytest.mark.parametrize(("prefix", "expected"), [(None, [1, 3, 4, 8, 9]), (False, [1, 4, 8, 9])])
def test_sentencepiece_merges_by_score_and_falls_back_to_bytes(build, prefix, expected):
    tokenizer = build(
        model="llama",
        tokens=["<unk>", "<s>", "</s>", "▁", "a", "b", "c", "ab", "bc", "<0x0A>"],
        scores=[0.0] * 7 + [-2.0, -1.0, 0.0],
        token_type=[2, 3, 3, 1, 1, 1, 1, 1, 1, 6],
        bos_token_id=1,
        add_space_prefix=prefix,
    )
    assert tokenizer.encode("abc\n", add_special_tokens=True) == expected
    assert tokenizer.decode([3, 4, 9]) == ("a\n" if prefix is None else " a\n")


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"pre": "novel"}, "unsupported pre-tokenizer novel; supported: default, gpt-2"),
        ({"model": "rwkv"}, "unsupported tokenizer rwkv; supported: gpt2, llama, gemma4, bert, t5"),
        ({"merges": None}, "lacks tokenizer.ggml.merges"),
        ({"merges": ["x y"]}, "not in the vocabulary"),
        ({"token_type": [1]}, f"must hold {len(TOKENS)} numbers"),
        ({"tokens": [*TOKENS[:-1], "a"]}, "'a' is in the vocabulary twice"),
        ({"eos_token_id": 9999}, "eos_token_id is 9999"),
    ],
)
def test_refusals(build, changes, expected):
    assert expected in refusal(build, **changes)


@pytest.mark.parametrize(
    ("pre", "text", "words"),
    [
        ("viking", "Hei, 12 maa", "Hei|,| |1|2| maa"),
        ("bloom", "it's 12.", "it's| 12|."),
        ("superbpe", "a b 12345", "a b |12|345"),
        ("tekken-num3", "a 1234", "a| |1|234"),
        ("kimi-k2", "aB漢字c", "a|B|漢字|c"),
        ("exaone-moe", "a b c, d", "a b c|,| d"),
        ("seed-coder", "a;\nb", "a|;|\n|b"),
        ("spark2_5", "a;\n\n12", "a|;|\n|\n|1|2"),
        ("zonos3", "a b, c?! 1234", "a b, c|?!| |123|4"),
    ],
)
def test_how_words_are_cut(pre, text, words):
    cuts = PRE_TOKENIZERS[pre].build().pre_tokenize_str(text)
    assert [text[start:end] for _, (start, end) in cuts] == words.split("|")


def test_markers_that_are_typed_as_normal(build):
    more = ["<|im_start|>", "<|im_end|>", "<|done|>", "<b>"]
    start, end, done, _ = range(len(TOKENS), len(TOKENS) + 4)
    types = [3, 3, 3, 4, 5] + [1] * (len(TOKENS) - 1)
    tokenizer = build("<|im_start|><b>", tokens=TOKENS + more, token_type=types, eot_token_id=done)
    assert tokenizer.encode("".join(more[:3]), add_special_tokens=False) == [start, end, done]
    assert tokenizer.stop_ids == {1, 2, end, done}
    assert pieces(tokenizer, "<b>") == ["<", "b", ">"]


def test_bpe_that_marks_spaces(build):
    tokens = ["<unk>", "<s>", "</s>", "▁", "a", "b", "▁a", "▁ab", "<0x21>"]
    tokenizer = build(pre="sarvam-moe", tokens=tokens, token_type=[2, 3, 3, 1, 1, 1, 1, 1, 6], merges=["▁ a", "▁a b"])
    assert tokenizer.encode("a ab!", add_special_tokens=True) == [4, 7, 8]
    assert tokenizer.decode([7, 8]) == " ab!"


@pytest.mark.parametrize(("kind", "stops"), [(3, True), (4, False), (1, False)])
def test_an_end_of_text_that_has_no_role(build, kind, stops):
    types = [3, 3, 3, 4, 5] + [1] * (len(TOKENS) - 5)
    tokenizer = build(tokens=[*TOKENS, "<eos>"], token_type=[*types, kind])
    assert (len(TOKENS) in tokenizer.stop_ids) == stops


def test_a_file_that_names_no_pre_tokenizer_gets_its_familys(build, tmp_path, caplog):
    llama_3 = build(pre=None, tokens=["<|begin_of_text|>", TOKENS[1], "<|start_header_id|>", *TOKENS[3:]])
    assert pieces(llama_3, "abc123123", add_special_tokens=True) == ["<s>", "abc", "123", "123"]
    qwen = write_gguf(tmp_path / "qwen.gguf", architecture="qwen2", keys={"tokenizer.ggml.pre": None})
    assert pieces(open_checkpoint(str(qwen)).load_tokenizer(), "123") == ["1", "2", "3"]
    assert "names no pre-tokenizer" not in caplog.text
    build(pre=None)
    assert "names no pre-tokenizer" in caplog.text


@pytest.mark.parametrize("kind", ["gemma4", "llama"])
def test_gemma_4_follows_its_merges_whatever_its_file_claims(tmp_path, kind):
    """Ollama calls it `llama`, whose scores would join `bc`. The first files also deny BOS, and mistype markers."""
    tokens = ["<bos>", "<turn|>", "<eos>", "<|tool_call>", "▁", "a", "b", "c", "ab", "bc", "▁ab", "<0x21>"]
    keys = {"model": kind, "pre": "gemma4", "tokens": tokens, "token_type": [3, 3, 1, 4, *[1] * 7, 6]}
    keys |= {"merges": ["a b", "▁ ab", "b c"], "scores": [float(token == "bc") for token in tokens]}
    keys |= {"bos_token_id": 0, "eos_token_id": 1, "add_bos_token": False}
    keys = {"general.architecture": "gemma4"} | {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    tokenizer = from_keys(tmp_path, keys)
    ids = tokenizer.encode("abc ab!", add_special_tokens=True)
    assert [tokens[each] for each in ids] == ["<bos>", "ab", "c", "▁ab", "<0x21>"]
    assert (tokenizer.stop_ids, tokenizer.special_ids["<|tool_call>"]) == ({1, 2}, 3)


@pytest.mark.parametrize(("architecture", "expected"), [("phi3", [3, 5, 6]), ("llama", [3, 5, 4, 6])])
def test_phi_3s_markers_swallow_the_spaces_after_them(tmp_path, architecture, expected):
    keys = {"model": "llama", "tokens": ["<unk>", "<s>", "</s>", "<|user|>", "\n", "▁", "a"], "scores": [0.0] * 7}
    keys = {f"tokenizer.ggml.{key}": value for key, value in (keys | {"token_type": [2, 3, 3, 3, 1, 1, 1]}).items()}
    tokenizer = from_keys(tmp_path, keys | {"general.architecture": architecture})
    assert tokenizer.encode("<|user|>\na", add_special_tokens=False) == expected
