import numpy as np
import pytest
import torch

import stoker
from tests.encoders import CONTEXT, TEXTS, save_classifier

EXACT = {"kv_cache_dtype": "f32", "threads": 2}
PAIRS = [(TEXTS[0], TEXTS[2]), ("the [SEP] cat", "a"), ("a", "")]


def logits_of(results):
    return [list(each.logits.values()) for each in results]


def close(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("model_type", ["bert", "roberta", "distilbert", "nomic_bert", "modernbert", "llama"])
def test_texts_and_pairs_get_transformers_logits(tmp_path, model_type, backend):
    oracle = save_classifier(tmp_path, model_type, ["low", "middle", "high"])
    expected = torch.tensor(np.array([*map(oracle.logits, TEXTS), *(oracle.logits(*pair) for pair in PAIRS)]))
    with stoker.LLM(tmp_path, backend=backend, **EXACT) as llm:
        results = llm.classify([*TEXTS, *PAIRS])
        with pytest.raises(stoker.RequestError, match="has 3 labels"):
            llm.rerank("a", ["b"])
    close(logits_of(results), expected)
    close([list(each.probs.values()) for each in results], expected.softmax(1))
    assert [each.label for each in results] == [oracle.model.config.id2label[i] for i in expected.argmax(1).tolist()]


@pytest.mark.parametrize(
    ("labels", "problem", "squash"),
    [
        (["a"], None, torch.sigmoid),
        (["a", "b"], "multi_label_classification", torch.sigmoid),
        (["a"], "regression", torch.clone),
    ],
)
def test_the_kind_of_problem_chooses_the_probabilities(tmp_path, labels, problem, squash):
    oracle = save_classifier(tmp_path, labels=labels, problem_type=problem)
    with stoker.LLM(tmp_path) as llm:
        close(list(llm.classify("cat").probs.values()), squash(torch.from_numpy(oracle.logits("cat"))))


@pytest.mark.parametrize("labels", [["score"], ["no", "yes"]])
def test_reranking_sorts_by_the_log_odds_and_cuts_pairs_as_transformers_does(tmp_path, labels):
    oracle = save_classifier(tmp_path, labels=labels)
    rng = np.random.default_rng(0)

    def words(count):
        return " ".join(rng.choice(list("abcdefgh"), count))

    with stoker.LLM(tmp_path) as llm:
        for query in map(words, (5, 47, 60, 200)):
            documents = [*map(words, (1, 46, 47, 60, 150))]
            logits = np.array([oracle.logits(query, each, truncation=True, max_length=CONTEXT) for each in documents])
            odds = logits[:, -1] - logits[:, :-1].sum(1)
            ranking = llm.rerank(query, documents, truncate=True, top_n=4)
            assert [each.index for each in ranking] == np.argsort(-odds)[:4].tolist()
            close([each.logit for each in ranking], np.sort(odds)[:0:-1])
            close([each.score for each in ranking], 1 / (1 + np.exp(-np.sort(odds)[:0:-1])))
        with pytest.raises(stoker.RequestError, match=r"documents\[4\] is too long: 154 tokens > 96"):
            llm.rerank("a", documents)
        assert llm.rerank("a", []) == []


def test_a_decoder_scores_a_chat_at_its_last_token_that_is_not_padding(tmp_path):
    oracle = save_classifier(tmp_path, "llama", ["reward"], pad_token_id=257)
    template = "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    (tmp_path / "chat_template.jinja").write_text(template + "{% if add_generation_prompt %}<s>assistant:{% endif %}")
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    with stoker.LLM(tmp_path, **EXACT) as llm:
        close(logits_of([llm.classify(chat)]), [oracle.logits("<s>user: Hi</s><s>assistant: Hello</s>")])
        assert llm.classify([chat, chat[:1]])[0] == llm.classify(chat)
        with pytest.raises(stoker.RequestError, match="cannot chat"):
            llm.chat(chat[:1])
