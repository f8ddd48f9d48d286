"""`--reward-model`, against the scores that transformers gives."""

import dataclasses
import threading

import pytest
import torch

import stoker
from stoker.config import Config, ServerConfig
from stoker.errors import EngineError, ModelError, RequestError
from stoker.llm.bundle import open_bundle
from stoker.llm.generation import generate
from stoker.planning.hardware import Hardware
from stoker.planning.sharing import share_out
from tests.encoders import CONTEXT, save_classifier
from tests.server.harness import HELLO, NAME, PATIENCE, WatchedEngine, serving
from tests.tiny import save_tiny

SETTINGS = {"threads": 1, "kv_cache_dtype": "f32", "kv_cache_memory": "64MiB"}
SAMPLING = {"seed": 3, "temperature": 1.0, "regex": "[a-d]{3,12}", "best_of": 5}
CHAT = [{"role": "system", "content": "Be brief."}, *HELLO]
TEMPLATE = "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}"


@pytest.fixture(scope="module")
def policy(tmp_path_factory):
    save_tiny(folder := tmp_path_factory.mktemp("policy"))
    return folder


@pytest.fixture(scope="module")
def by_encoder(policy, tmp_path_factory):
    oracle = save_classifier(folder := tmp_path_factory.mktemp("reward"))
    with stoker.LLM(policy, reward_model=folder, **SETTINGS) as llm:
        yield llm, oracle, folder


def assert_ranked(result, score_of, truncated=False):
    samples = [*result.choices, *result.discarded]
    expected = [float(score_of(each.text)) for each in samples]
    assert [each.score for each in samples] == pytest.approx(expected, abs=1e-4)
    assert expected == sorted(expected, reverse=True)
    assert len(set(expected)) == 5
    assert {each.score_truncated for each in samples} == {truncated}


def odds(logits):
    return logits[1] - logits[0]


def test_an_encoder_scores_the_prompt_and_the_reply_as_a_pair(by_encoder):
    llm, oracle, _ = by_encoder
    assert_ranked(llm.generate("The cat", n=2, **SAMPLING), lambda reply: odds(oracle.logits("The cat", reply)))
    assert_ranked(llm.generate(llm.tokenize("a b"), **SAMPLING), lambda reply: odds(oracle.logits("a b", reply)))
    assert_ranked(llm.chat(HELLO, **SAMPLING), lambda reply: odds(oracle.logits("Hello", reply)))
    assert_ranked(
        llm.chat(CHAT, **SAMPLING), lambda reply: odds(oracle.logits("system: Be brief.\nuser: Hello", reply))
    )
    begun = llm.chat([*HELLO, {"role": "assistant", "content": "so "}], continue_final_message=True, **SAMPLING)
    assert_ranked(begun, lambda reply: odds(oracle.logits("Hello", f"so {reply}")))


def test_a_long_prompt_loses_its_start_and_the_choice_says_so(by_encoder, caplog):
    llm, oracle, _ = by_encoder
    prompt, oracle.tokenizer.truncation_side = " ".join(map(str, range(100))), "left"
    result = llm.generate(prompt, **SAMPLING)
    assert_ranked(
        result, lambda reply: odds(oracle.logits(prompt, reply, truncation="only_first", max_length=CONTEXT)), True
    )
    assert f"at most {CONTEXT} tokens" in caplog.text


@pytest.mark.parametrize("templated", [True, False])
def test_a_decoder_scores_the_whole_text_and_reads_its_start_once(policy, tmp_path, templated):
    oracle = save_classifier(tmp_path, "llama", ["reward"], max_position_embeddings=80)
    template = tmp_path / "chat_template.jinja"
    template.write_text(TEMPLATE) if templated else template.unlink()
    form = "<s>system: Be brief.</s><s>user: {}</s><s>assistant: {}</s>"
    form = form if templated else "system: Be brief.\nuser: {}\nassistant: {}"

    def score_of_end(reply):
        tokens = oracle.tokenizer.encode(form.format("x" * 99, reply))
        with torch.no_grad():
            return oracle.model(torch.tensor([tokens[:1] + tokens[-79:] if templated else tokens[-80:]])).logits[0, 0]

    with stoker.LLM(policy, reward_model=tmp_path, **SETTINGS) as llm:
        assert_ranked(llm.chat(CHAT, **SAMPLING), lambda reply: oracle.logits(form.format("Hello", reply))[0])
        engine = llm._model.reward.engine
        assert engine.stats().cached_tokens >= 4 * len("system: Be brief.user: Helloassistant: ")
        assert_ranked(llm.chat([CHAT[0], {"role": "user", "content": "x" * 99}], **SAMPLING), score_of_end, True)
    assert not engine.healthy


def test_the_server_ranks_by_it_and_fails_with_it(by_encoder, policy):
    llm, _, folder = by_encoder
    body = {"model": NAME, "messages": HELLO, **SAMPLING}
    with stoker.LLM(policy, reward_model=folder, **SETTINGS) as own, serving(own) as served:
        (choice,), best = (
            served.http.post("/v1/chat/completions", json=body).json()["choices"],
            llm.chat(HELLO, **SAMPLING),
        )
        assert (choice["message"]["content"], choice["score"]) == (best.text, best.choices[0].score)
        own._model.reward.close()
        assert served.http.post("/v1/chat/completions", json=body).status_code == 503
        assert served.http.get("/health").status_code == 503


def test_leaving_aborts_the_scoring(by_encoder):
    model, ended = by_encoder[0]._model, threading.Event()
    stalled = WatchedEngine(model.reward.engine, stalled=True)
    model = dataclasses.replace(model, reward=dataclasses.replace(model.reward, engine=stalled))
    job = generate(model, model.plain_request("Hi", stoker.SamplingParams(**SAMPLING)))
    with job.running(ended.set, each_event=False):
        request, _ = stalled.submitted.get(timeout=PATIENCE)
    assert stalled.aborted.get(timeout=PATIENCE) == request.id
    assert ended.wait(PATIENCE)
    with pytest.raises(EngineError, match="given up"):
        job.completions()


def test_a_chat_that_it_cannot_read_is_refused_before_any_sampling(policy, tmp_path):
    save_classifier(tmp_path, "llama", ["reward"])
    (tmp_path / "chat_template.jinja").write_text("{{ raise_exception('no ' + messages[0].role) }}")
    with stoker.LLM(policy, reward_model=tmp_path, **SETTINGS) as llm:
        with pytest.raises(RequestError, match=r"the reward model refuses: .*no user"):
            llm.chat(HELLO, **SAMPLING)
        assert llm._model.engine.stats().prompt_tokens == 0


def test_only_a_classifier_of_one_label_or_two_is_taken(policy, tmp_path):
    save_classifier(tmp_path, labels=("a", "b", "c"))
    for given, message in ((tmp_path, "has 3 labels"), (policy, "generates text"), (tmp_path / "absent", "absent")):
        with pytest.raises(ModelError, match=f"--reward-model.*{message}"):
            stoker.LLM(policy, reward_model=given, **SETTINGS)


def test_its_memory_is_part_of_the_first_models_share(by_encoder, policy):
    folder, machine = by_encoder[2], Hardware(8 << 30, 8 << 30, 2)
    plain = Config(model=str(policy), kv_cache_memory=16 << 20)
    config = ServerConfig(
        model=plain.model, kv_cache_memory=16 << 20, reward_model=str(folder), extra_model=(f"b={policy}",)
    )
    first, second = share_out([open_bundle(each).outline for each in config.each_model()], machine, None)
    assert second.total == share_out([open_bundle(plain).outline], machine, None)[0].total
    assert first.total - second.total > (folder / "model.safetensors").stat().st_size
