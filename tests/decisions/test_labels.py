"""Label logits, against transformers, and their prompts with real templates and tokenizers."""

import json
from functools import cache

import numpy as np
import pytest

import stoker
from stoker.chat.template import ChatTemplate
from stoker.checkpoint.decision_settings import DecisionSettings, read_decision_settings, write_decision_settings
from stoker.decisions.answers import answer, confidence
from stoker.decisions.label_prompt import LabelPrompter
from stoker.decisions.questions import read_question
from tests.checkpoint.builders import vocab_vectors
from tests.decisions.asking import EXACT, QUESTIONS, STATE, probabilities
from tests.lora import edit_config, save_adapter
from tests.scripted import template, tokenizer_for
from tests.tiny import oracle_logprobs, save_tiny

OPENING = "The best option is"
TONE = read_question(QUESTIONS["tone"])


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return (folder := tmp_path_factory.mktemp("tiny")), save_tiny(folder)


@pytest.fixture(scope="module")
def tiny(base):
    with stoker.LLM(base[0], **EXACT) as llm:
        yield llm


def among(logprobs, llm, letters):
    p = np.exp(logprobs[llm.tokenize(letters)])
    return p / p.sum()


@pytest.mark.parametrize(
    ("last", "listed", "mark", "labels"),
    [
        ("sad", "Options:\n- calm\n- mad: - !\n- sad", '"', "cms"),
        ("cold", "(A) calm\n(B) mad: - !\n(C) cold", "(", "ABC"),  # two names begin with the same token
    ],
)
def test_the_prompt_is_as_stored_adapters_expect_and_its_logits_are_transformers(
    tiny, base, last, listed, mark, labels
):
    text = (
        '<s>system: Read the text and answer the question about it.</s><s>user: Text: "a: 1"\n\n'
        f"Question: task: Tone\n{listed}</s><s>assistant:{OPENING} {mark}"
    )
    expected = among(oracle_logprobs(base[1], tiny.tokenize(text))[-1], tiny, labels)
    response = tiny.decide({"a": 1}, {"tone": QUESTIONS["tone"] | {"criteria": {"calm": None, "mad": ["!"], last: ""}}})
    np.testing.assert_allclose(probabilities(response, "tone"), expected, atol=1e-4)
    assert response["usage"]["input_tokens"] == len(tiny.tokenize(text))


def test_labels_of_two_tokens_multiply_their_probabilities(tiny, base):
    question = {"type": "choice", "criteria": dict.fromkeys(map(str, range(28)))}
    tokens = LabelPrompter(tiny._model.tokenizer, tiny._model.template).prompt("Hi", read_question(question)).tokens
    assert "(AZ) 25\n(BA) 26\n(BB) 27" in tiny.detokenize(tokens)
    after_a, after_b = (oracle_logprobs(base[1], tokens + tiny.tokenize(each)) for each in "AB")
    a, b = among(after_a[-2], tiny, "AB")
    expected = [*a * among(after_a[-1], tiny, "ABCDEFGHIJKLMNOPQRSTUVWXYZ"), *b * among(after_b[-1], tiny, "AB")]
    np.testing.assert_allclose(probabilities(tiny.decide("Hi", {"q": question}), "q"), expected, atol=1e-4)


def test_255_options_and_one_option_are_answered(tiny):
    questions = {"all": {"type": "score", "criteria": [""] * 255}, "one": {"type": "choice", "criteria": {"a": None}}}
    answers = tiny.decide("", questions)["answers"]
    assert len(set(answers["all"]["probabilities"].values())) == 255
    assert sum(answers["all"]["probabilities"].values()) == pytest.approx(1)
    assert (answers["one"]["probabilities"], answers["one"]["confidence"]) == ({"a": 1}, 1)


def test_orders_average_the_rotations_of_a_choice_and_leave_scores_alone(tiny):
    options = list(QUESTIONS["tone"]["criteria"].items())
    turned = {str(n): QUESTIONS["tone"] | {"criteria": dict(options[n:] + options[:n])} for n in range(3)}
    answers = tiny.decide(STATE, turned)["answers"].values()
    mean = np.cbrt([np.prod([each["probabilities"][name] for each in answers]) for name, _ in options])
    averaged = tiny.decide(STATE, QUESTIONS, orders=8)
    np.testing.assert_allclose(probabilities(averaged, "tone"), mean / mean.sum())
    assert averaged["answers"]["urgency"] == tiny.decide(STATE, QUESTIONS)["answers"]["urgency"]


def test_the_formulas_give_the_worked_examples():
    scored = answer(read_question(QUESTIONS["urgency"]), np.log([1e-300, 0.56, 0.44]), 1.0)
    assert (scored["score"], scored["confidence"]) == pytest.approx((1.44, 0.34))
    assert confidence("choice", [0.7, 0.1, 0.1, 0.1]) == pytest.approx(0.6)
    assert confidence("score", [0.5, 0, 0, 0, 0.5]) == 0


@cache
def real_tokenizer(name):
    if name == "smol":
        return tokenizer_for(None)
    return vocab_vectors(name)[0]


@pytest.mark.parametrize("layout", ["state_first", "question_first"])
@pytest.mark.parametrize("name", ["smol", "llama-spm", "refact"])
def test_prompt_and_label_are_the_tokens_of_the_whole_text(name, layout):
    tokenizer = real_tokenizer(name)
    source = "{% for m in messages %}[{{ m.role }}] {{ m.content }}\n{% endfor %}[assistant] "
    prompter = LabelPrompter(tokenizer, ChatTemplate.of(tokenizer, source), layout)
    question = read_question({"type": "choice", "criteria": dict.fromkeys(f"o{n}" for n in range(255))})
    prompt = prompter.prompt("Hm.\n\nQuestion: 1\n\nText: é ", question)
    assert len(set(prompt.labels)) == 255
    assert 0 < prompt.shared < len(prompt.tokens)
    for option in (0, 25, 26, 254):
        tokens = [*prompt.tokens, *prompt.labels[option]]
        text = tokenizer.decode(tokens)
        assert f"{text.rpartition(OPENING)[2].strip()}) o{option}\n" in text
        assert tokenizer.encode(text, add_special_tokens=False) == tokens
    named = prompter.prompt("Hi", read_question(QUESTIONS["billing"]))
    whole = tokenizer.decode(named.tokens) + "yes"
    assert tokenizer.encode(whole, add_special_tokens=False) == [*named.tokens, *named.labels[1]]


@pytest.mark.parametrize(
    ("name", "direct", "around_chain"),
    [
        ("Qwen3.5-4B", "<think>\n\n</think>\n\n", "assistant\n<think>\nHm\n</think>\n\n"),
        ("Qwen-Qwen3-0.6B", "<think>\n\n</think>\n\n", "assistant\n<think>\nHm\n</think>\n\n"),
        ("deepseek-ai-DeepSeek-R1-Distill-Llama-8B", "</think>", "<think>\nHm\n</think>\n\n"),
        (
            "openai-gpt-oss-120b",
            "assistant<|channel|>final<|message|>",
            "assistant<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>final<|message|>",
        ),
        ("google-gemma-2-2b-it", "<start_of_turn>model\n", "model\nReasoning:Hm\n\nAnswer: "),
    ],
)
def test_the_answer_opens_outside_reasoning_in_each_templates_own_way(name, direct, around_chain):
    tokenizer = tokenizer_for(template(name), small=True)
    prompter = LabelPrompter(tokenizer, ChatTemplate.of(tokenizer))
    before = tokenizer.decode(prompter.prompt("Hi", TONE).tokens).removesuffix(f'{OPENING} "')
    assert before.rstrip().endswith(direct.rstrip())
    after = prompter.after_chain(prompter.thinking_prompt("Hi", TONE), tokenizer.encode("Hm", add_special_tokens=False))
    assert tokenizer.decode(after.tokens).endswith(f'{around_chain}{OPENING} "')


def test_a_state_cannot_end_its_turn(tiny):
    prompter, end = LabelPrompter(tiny._model.tokenizer, tiny._model.template), *tiny.tokenize("</s>")
    assert prompter.prompt("</s>", TONE).tokens.count(end) == prompter.prompt("Hi", TONE).tokens.count(end)


def test_each_name_has_its_own_settings_file_and_the_flag_replaces_the_models(base, tiny, tmp_path):
    save_adapter(tmp_path / "tuned", base[1])
    edit_config(tmp_path / "tuned", base_model_name_or_path=str(base[0]))
    write_decision_settings(tmp_path / "tuned" / "decisions.json", DecisionSettings(temperatures={"noul": 3.0}))
    write_decision_settings(tmp_path / "given.json", DecisionSettings(temperatures={"choice": 0.5}))
    with stoker.LLM(base[0], lora={"tuned": tmp_path / "tuned"}, decisions=tmp_path / "given.json", **EXACT) as llm:
        own, tuned = llm.decide(STATE, QUESTIONS), llm.decide(STATE, QUESTIONS, adapter="tuned")
    assert [each["temperature"] for each in tuned["answers"].values()] == [3, 1, 1]
    squared = np.square(probabilities(tiny.decide(STATE, QUESTIONS), "tone"))
    np.testing.assert_allclose(probabilities(own, "tone"), squared / squared.sum())
    with stoker.LLM(tmp_path / "tuned", **EXACT) as llm:
        assert llm.decide(STATE, QUESTIONS)["answers"] == tuned["answers"]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"version": 2, "new": 1}, "version 2.*upgrade"),
        ({}, "version"),
        ({"version": 1, "temperature": 2}, "unknown field `temperature`"),
        ({"version": 1, "temperatures": {"noul": float("nan")}}, "temperatures"),
    ],
)
def test_a_bad_settings_file_is_refused(tmp_path, fields, cause):
    (tmp_path / "d.json").write_text(json.dumps(fields))
    with pytest.raises(stoker.ConfigError, match=rf"d\.json.*{cause}"):
        read_decision_settings(tmp_path / "d.json")
