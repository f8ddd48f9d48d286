"""The tokenizers of real models, against transformers."""

import random
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from stoker.checkpoint.folder_tokenizer import load_folder_tokenizer

SMOL, GRANITE = "HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"
FRAGMENTS = [
    *(
        "Hello",
        " world",
        "'ll",
        " ",
        "  ",
        "\n",
        "\r\n",
        "\t",
        "1",
        "2024",
        "½",
        " .",
        "?!",
        "é",
        "e\u0301",
        "我想",
        "🦙",
    ),
    *("<|im_start|>", "<|im_end|>", "<|start_of_role|>", "<|end_of_text|>"),
]


def tokenizer_files(model):
    return Path(snapshot_download(model, allow_patterns=["*.json"]))


# For SmolLM2, AutoTokenizer rebuilds GPT-2's pipeline and drops the digit splitting in tokenizer.json, so the two
# differ where spaces or line breaks run into a number. The generic class keeps it, as llama.cpp does.
@pytest.mark.parametrize(
    ("model", "oracle", "numbers"),
    [(GRANITE, AutoTokenizer, True), (SMOL, AutoTokenizer, False), (SMOL, PreTrainedTokenizerFast, True)],
)
def test_agreement_with_transformers(model, oracle, numbers):
    folder = tokenizer_files(model)
    ours, theirs = load_folder_tokenizer(folder), oracle.from_pretrained(folder)
    assert (ours.vocab_size, ours.chat_template) == (len(theirs), theirs.chat_template)
    assert ours.special_tokens.items() >= {"bos_token": theirs.bos_token, "eos_token": theirs.eos_token}.items()
    assert theirs.eos_token_id in ours.stop_ids
    rng, fragments = random.Random(0), [text for text in FRAGMENTS if numbers or not text.isnumeric()]
    for trial in range(300):
        text, flag = "".join(rng.choices(fragments, k=rng.choice([1, 10, 400]))), bool(trial % 2)
        ids = ours.encode(text, add_special_tokens=flag)
        assert ids == theirs.encode(text, add_special_tokens=flag)
        ids += rng.choices(range(ours.vocab_size), k=30)
        expected = theirs.decode(ids, skip_special_tokens=flag, clean_up_tokenization_spaces=False)
        assert ours.decode(ids, skip_special_tokens=flag) == expected
