"""Decision models in GGUF, against llama-server's rules worked out with transformers."""

import gguf
import numpy as np
import pytest
import tokenizers
import torch

import stoker
from tests.decisions.asking import EXACT, QUESTIONS, STATE, probabilities
from tests.decisions.evaluation.samples import run
from tests.decisions.kev import DELIMITERS, head_file
from tests.models import gguf_files
from tests.tiny import VOCAB, oracle_logprobs, save_tiny

MERGES = [("n", "o"), ("N", "o"), ("y", "e"), ("ye", "s"), ("Ġ", "A")]
PIECES = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "<s>", "</s>", *map("".join, MERGES), *DELIMITERS]
SPECIAL = ["<s>", "</s>", *DELIMITERS]
LISTING = "{{ state | tojson }}|{% for o in options %}{{ o.label }}={{ o.key }};{% endfor %}<|fim_suffix|>"
POINTING = "{{ state }}{% for o in options %}{{ o.key }}{{ o.description or '' }}<|box_end|>{% endfor %}<|fim_suffix|>"
ASKED = {
    "which": {"type": "choice", "instructions": "?", "criteria": {"xa": None, "xb": ["!"], "xc": None}},
    "true": {"type": "noul", "instructions": "?"},
    "level": {"type": "score", "instructions": "?", "criteria": ["a", "b"]},
}
TOKENIZER = tokenizers.Tokenizer(tokenizers.models.BPE({piece: i for i, piece in enumerate(PIECES)}, MERGES))
TOKENIZER.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
TOKENIZER.add_special_tokens(SPECIAL)


@pytest.fixture
def publish(tmp_path, monkeypatch):
    def save(kind, template=LISTING, numbers=None, tensors=None):
        def add_tokenizer(writer):
            writer.add_tokenizer_model("gpt2")
            writer.add_tokenizer_pre("gpt-2")
            writer.add_token_list([*PIECES, *(f"[PAD{i}]" for i in range(len(PIECES), VOCAB))])
            kinds = [gguf.TokenType.CONTROL if each in SPECIAL else gguf.TokenType.NORMAL for each in PIECES]
            writer.add_token_types(kinds + [gguf.TokenType.UNUSED] * (VOCAB - len(PIECES)))
            writer.add_token_merges([" ".join(each) for each in MERGES])
            writer.add_chat_template([{"name": "systemone", "template": template}])

        def edit(keys, stored):
            keys |= {f"decision.{name}": each for name, each in {"type": kind, **(numbers or {})}.items()}
            stored |= tensors or {}

        monkeypatch.setattr(gguf_files, "_add_tokenizer", add_tokenizer)
        return gguf_files.save_gguf(tmp_path, "lfm2" if kind == "lfm2-d1" else "qwen3_5_text", edit=edit)

    return save


def scores(model, options, *labels):
    """Each label is a list of spellings, of which the largest counts."""
    logits = oracle_logprobs(model, TOKENIZER.encode(f'{{"a": 2, "b": 1}}|{options}<|fim_suffix|>').ids)[-1]
    return np.array([max(logits[PIECES.index(each)] for each in spellings) for spellings in labels])


def softmax(logits, temperature=1.0):
    return torch.tensor(logits / temperature).softmax(0).numpy()


def assert_answers(path, state, **expected):
    with stoker.LLM(path, **EXACT) as llm:
        response = llm.decide(state, ASKED)
    for name, each in expected.items():
        np.testing.assert_allclose(probabilities(response, name), each, atol=1e-4, rtol=0)


def test_openjev_reads_letters_with_true_first_at_its_buckets_temperature(publish, caplog):
    numbers = {"temperature.choice": 9.0, "temperature.choice.3_5": 0.5, "temperature.noul": 2.0, "score_bias.2.1": 1.5}
    path, model = publish("openjev", numbers=numbers)
    assert_answers(
        path,
        {"a": 2, "b": 1},
        which=softmax(scores(model, "=xa;=xb;=xc;", *"ABC"), 0.5),
        true=softmax(scores(model, "=true;=false;", *"BA"), 2),
        level=softmax(scores(model, "=0;=1;", *"AB") + np.array([0, 1.5])),
    )
    assert "does not apply" not in caplog.text
    with stoker.LLM(path, **EXACT) as llm:
        with pytest.raises(stoker.RequestError, match="at most 52 options"):
            llm.decide("a", {"q": {"type": "choice", "criteria": dict.fromkeys(map(str, range(53)))}})
        counts = [llm.decide(each, {"q": ASKED["true"]})["usage"]["input_tokens"] for each in ("</s>", "</x>")]
        assert counts[0] >= counts[1]  # it stays text


def test_lev_sorts_keys_averages_two_orders_and_rates_a_noul(publish):
    path, model = publish("lev", numbers={"temperature.choice.small": 0.5, "temperature.noul": 2.0})
    forward, backward = (softmax(scores(model, each, *"ABC"), 0.5) for each in ("A=xa;B=xb;C=xc;", "A=xc;B=xb;C=xa;"))
    yes = softmax(scores(model, "A=false;B=true;", *"ABCDEFGHI"), 2) @ np.arange(9) / 8
    level = softmax(scores(model, "A=0;B=1;", *"AB"))
    assert_answers(path, {"b": 1, "a": 2}, which=(forward + backward[::-1]) / 2, true=[1 - yes, yes], level=level)


def test_d1_takes_the_best_spelling_of_each_label(publish):
    path, model = publish("lfm2-d1")
    assert_answers(
        path,
        {"a": 2, "b": 1},
        which=softmax(scores(model, "A=xa;B=xb;C=xc;", ["A", "ĠA"], "B", "C")),
        true=softmax(scores(model, "true=true;false=false;", ["no", "No"], ["yes"])),
        level=softmax(scores(model, "0=0;1=1;", *"01")),
    )


def test_kev_points_from_the_last_token_and_survives_quantize(publish, tmp_path):
    head = {name: each.numpy() for name, each in head_file("")["head"].items()}
    tensors = {
        f"cls.output.{part}": np.concatenate([head[f"q.{part}"], head[f"k.{part}"]]) for part in ("weight", "bias")
    }
    path, model = publish("kev", POINTING, {"temperature.choice": 2.3}, tensors)
    tokens = TOKENIZER.encode("a: <¦box_end¦>xa<|box_end|>xb- !<|box_end|>xc<|box_end|><|fim_suffix|>").ids
    outputs = model.model(torch.tensor([tokens])).last_hidden_state[0].detach().numpy() @ tensors["cls.output.weight"].T
    query, key = np.split(outputs + tensors["cls.output.bias"], 2, 1)
    expected = softmax(key[np.equal(tokens, PIECES.index("<|box_end|>"))] @ query[-1] / 4, 2.3)
    run("quantize", path, "--to", "f32", "-o", tmp_path / "again.gguf")
    for each in (path, tmp_path / "again.gguf"):
        assert_answers(each, {"a": "<|box_end|>"}, which=expected)


@pytest.mark.parametrize(
    ("kind", "numbers", "problem"),
    [
        ("clef", {}, "of the kind 'clef'; supported: kev, lev, openjev, lfm2-d1"),
        ("kev", {}, "needs a pointer head"),
        ("lev", {"temperature.noul": 0.0}, "temperature.noul cannot be 0"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(publish, kind, numbers, problem):
    with pytest.raises(stoker.ModelError, match=problem):
        stoker.LLM(publish(kind, numbers=numbers)[0])


@pytest.mark.parametrize("delimiters", [None, [1, 2, 3, 4, 5]])
def test_a_folders_pointer_head_survives_quantize(tmp_path, delimiters):
    save_tiny(folder := tmp_path / "model")
    TOKENIZER.save(str(folder / "tokenizer.json"))
    torch.save(head_file(folder, weights="full", delimiters=delimiters), folder / "head.pt")
    (folder / "decisions.json").write_text('{"version": 1, "temperatures": {"score": 0.7}}')
    run("quantize", folder, "--to", "f32", "-o", tmp_path / "model.gguf")
    with stoker.LLM(folder, **EXACT) as source, stoker.LLM(tmp_path / "model.gguf", **EXACT) as written:
        expected, found = source.decide(STATE, QUESTIONS), written.decide(STATE, QUESTIONS)
    for name in QUESTIONS:
        np.testing.assert_allclose(probabilities(found, name), probabilities(expected, name), atol=1e-5, rtol=0)
