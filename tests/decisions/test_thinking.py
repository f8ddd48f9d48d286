"""Chains from a real engine on a tiny model, and from a script where their words matter."""

import numpy as np
import pytest

import stoker
from stoker.decisions.answers import confidence
from stoker.decisions.deliberation import Deliberation, sample_chains
from stoker.decisions.label_prompt import LabelPrompter
from stoker.decisions.questions import read_question, read_request
from stoker.decisions.thinking import chain_params, ending, reasoning_tokens
from tests.decisions.asking import EXACT, QUESTIONS, STATE, probabilities
from tests.models.families import HYBRID
from tests.scripted import CHATML_WITH_THOUGHTS, scripted
from tests.tiny import oracle_logprobs, save_tiny

VOTING = {"thinking": "always", "thinking_votes": 3, "thinking_budget": 12}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return (folder := tmp_path_factory.mktemp("hybrid")), save_tiny(folder, "qwen3_5_text", **HYBRID)


@pytest.fixture(scope="module")
def tiny(base):
    with stoker.LLM(base[0], max_model_len=512, **EXACT) as llm:
        yield llm


def test_the_answer_is_the_mean_of_the_readouts_after_each_chain(tiny, base):
    asked, model = {"tone": QUESTIONS["tone"]}, tiny._model
    chains = sample_chains(model, read_request({"state": "Hi", "questions": asked} | VOTING))["tone"]
    prompter = LabelPrompter(model.tokenizer, model.template)
    opened = prompter.thinking_prompt("Hi", read_question(asked["tone"]))
    after = [oracle_logprobs(base[1], prompter.after_chain(opened, each.tokens).tokens)[-1] for each in chains]
    each = np.exp(np.array(after)[:, tiny.tokenize("cms")])
    response = tiny.decide("Hi", asked, **VOTING)
    np.testing.assert_allclose(probabilities(response, "tone"), (each.T / each.sum(1)).mean(1), atol=1e-4)

    thought = response["answers"]["tone"]["thinking"]
    assert len({tuple(each.tokens) for each in chains}) == 3
    assert list(thought["votes"].values()) == np.bincount(each.argmax(1), minlength=3).tolist()
    assert thought["tokens"] == response["usage"]["output_tokens"] == 3 * 12
    assert {each["end"] for each in thought["chains"]} == {"budget"}
    assert thought["direct"] == tiny.decide("Hi", asked)["answers"]["tone"]
    assert tiny.decide("Hi", asked, seed=1, **VOTING)["answers"] != response["answers"]


def test_auto_thinks_only_under_the_threshold_and_as_always_would(tiny):
    never, always = (tiny.decide(STATE, QUESTIONS, **VOTING | {"thinking": mode}) for mode in ("never", "always"))
    sure = {name: confidence(QUESTIONS[name]["type"], probabilities(never, name)) for name in QUESTIONS}
    least, middle, _ = sorted(sure, key=sure.get)
    auto = tiny.decide(STATE, QUESTIONS, **VOTING | {"thinking": "auto", "thinking_threshold": sure[middle]})
    assert auto["answers"] == never["answers"] | {least: always["answers"][least]}


def test_the_state_is_computed_once_and_a_later_request_finds_it(tiny):
    def computed(questions):
        done = Deliberation(tiny._model, read_request({"state": "once " * 40, "questions": questions})).run()
        prompts = zip(done.job.requests, done.job.probed(), strict=True)
        return sum(len(request.prompt) - result.cached_tokens for request, result in prompts), done.response()

    tokens, response = computed(QUESTIONS)
    assert tokens <= response["usage"]["input_tokens"]
    assert computed({"new": {"type": "noul", "instructions": "New?"}})[0] < 100


def test_a_chain_stops_where_the_context_must_hold_its_readout(tiny):
    asked = {"q": QUESTIONS["billing"]}
    (chain,) = tiny.decide("x" * 160, asked, thinking="always")["answers"]["q"]["thinking"]["chains"]
    opened = LabelPrompter(tiny._model.tokenizer, tiny._model.template).thinking_prompt(
        "x" * 160, read_question(asked["q"])
    )
    assert (chain["end"], len(opened.tokens) + chain["tokens"] + len(opened.closing)) == ("budget", 511)
    assert tiny.decide("x" * 290, asked)
    with pytest.raises(stoker.RequestError, match="too long"):
        tiny.decide("x" * 290, asked, thinking="auto")


@pytest.mark.parametrize(
    ("source", "said", "kept", "end"),
    [
        (CHATML_WITH_THOUGHTS, "It is calm.\n</think>\n\nA", "It is calm.", "end"),
        (None, " It is calm.\n\nAnswer: (A)", " It is calm.", "end"),
        (None, " It is calm.", " It is calm.", "end"),
        (None, " again" * 400, " again" * 192, "loop"),
    ],
)
def test_a_chain_ends_at_its_marker_its_turns_end_or_a_loop(source, said, kept, end):
    with scripted(source) as bot:
        prompter = LabelPrompter(bot.tokenizer, bot.model.template)
        bot.say(said)
        (sample,) = bot.llm.generate("Hi", chain_params(bot.model.decisions.settings, prompter.chain_end, 500)).choices
    assert (bot.tokenizer.decode(reasoning_tokens(bot.tokenizer, sample)), ending(sample)) == (kept, end)
