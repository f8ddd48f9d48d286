"""What lm-eval's `local-completions` back end sends, and what it reads from the answer."""

import pytest

import stoker
from tests.server.harness import NAME, serving
from tests.tiny import oracle_logprobs, random_tokens, save_tiny

CONTEXT = 70


def test_continuations_score_as_in_transformers(tmp_path):
    oracle = save_tiny(tmp_path)
    context = random_tokens(CONTEXT)
    likeliest = int(oracle_logprobs(oracle, context)[-1].argmax())
    prompts = [[*context, likeliest], context + random_tokens(5, seed=1)]
    body = {"model": NAME, "prompt": prompts, "temperature": 0, "max_tokens": 1, "logprobs": 1, "seed": 1, "echo": True}
    with stoker.LLM(tmp_path, kv_cache_dtype="f32", kv_cache_memory=64 << 20) as llm, serving(llm) as served:
        cold, warm = (served.http.post("/v1/completions", json=body).json()["choices"] for _ in range(2))
    assert cold == warm
    for prompt, choice, greedy in zip(prompts, cold, (True, False), strict=True):
        # It drops the last entry, as that of the one generated token.
        scores, tops = (choice["logprobs"][name][CONTEXT:-1] for name in ("token_logprobs", "top_logprobs"))
        table = oracle_logprobs(oracle, prompt)
        assert scores == pytest.approx([table[at - 1, prompt[at]] for at in range(CONTEXT, len(prompt))], abs=1e-4)
        assert all(score == max(top.values()) for score, top in zip(scores, tops, strict=True)) == greedy


def test_the_generated_token_has_its_entry_even_if_it_ends_the_text(llm):
    prompt, end = llm.tokenize("One two"), min(llm._model.tokenizer.stop_ids)
    body = {"prompt": prompt, "temperature": 0, "max_tokens": 1, "logprobs": 1, "echo": True, "logit_bias": {end: 100}}
    with serving(llm) as served:
        (choice,) = served.http.post("/v1/completions", json=body).json()["choices"]
    assert (choice["finish_reason"], len(choice["logprobs"]["token_logprobs"])) == ("stop", len(prompt) + 1)
