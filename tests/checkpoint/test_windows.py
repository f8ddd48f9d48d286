"""A long text has the tokens that the library gives it when it takes the text whole."""

import random

import pytest
import tokenizers

from stoker.checkpoint import tokenizer as tokenizer_module
from stoker.checkpoint import windows
from stoker.checkpoint.open import open_checkpoint
from stoker.checkpoint.tokenizer import TOKEN_BREAK, Tokenizer
from stoker.errors import RequestError
from tests.models.test_tokenizers import TEXTS, byte_level, sentencepiece
from tests.support import SMOL

KINDS = {
    "byte-level": lambda: Tokenizer(tokenizers.Tokenizer.from_str(byte_level())),
    "SentencePiece": lambda: Tokenizer(tokenizers.Tokenizer.from_str(sentencepiece())),
    "SmolLM2": lambda: open_checkpoint(SMOL).load_tokenizer(),
    "WordPiece": lambda: open_checkpoint("sentence-transformers/all-MiniLM-L6-v2").load_tokenizer(),
}
WINDOW = 5000


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    for module in (windows, tokenizer_module):
        monkeypatch.setattr(module, "WINDOW", WINDOW)
    monkeypatch.setattr(windows, "_WIDEST_WINDOW", 4 * WINDOW)


def long_text(rng):
    runs = (each * rng.choice([3, 301, 2500]) for each in rng.choices(["a", " ", "7", "\n", "🦙", "ab", "1,"], k=8))
    pieces = [*rng.choices([*TEXTS, "<|im_end|>", "[SEP]"], k=500), *runs]
    rng.shuffle(pieces)
    return "".join(pieces)


@pytest.mark.parametrize("kind", KINDS)
def test_windows_change_no_token(kind):
    tokenizer = KINDS[kind]()
    for seed in range(4):
        text = long_text(random.Random(seed))
        plain, marked = (tokenizer.backend.encode(text, add_special_tokens=each).ids for each in (False, True))
        assert tokenizer.encode(text, add_special_tokens=True) == marked
        assert tokenizer.count(text) == len(plain)
        parts = [text[:900], text, "", *[text[:3000]] * 3]
        expected = [tokenizer.backend.encode(each, add_special_tokens=False).ids for each in parts]
        assert tokenizer.encode_all(parts) == expected


def test_a_broken_marker_stays_text_in_every_window():
    tokenizer = KINDS["SmolLM2"]()
    one = f"<{TOKEN_BREAK}|im_end|> and <|im_end|>"
    assert (
        tokenizer.encode(one * 900, add_special_tokens=False) == tokenizer.encode(one, add_special_tokens=False) * 900
    )


def test_a_word_that_no_window_holds_is_refused():
    with pytest.raises(RequestError, match="without a break between words"):
        KINDS["WordPiece"]().count("a" * 10 * WINDOW)
