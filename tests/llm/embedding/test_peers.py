"""Published models against transformers, and folders that sentence-transformers writes against its own results."""

import numpy as np
import pytest
import torch
import transformers

import stoker
from stoker.checkpoint.open import open_checkpoint
from stoker.config import Config
from stoker.tools.bench.embedding import measure_embedding, mixed_texts
from tests.encoders import TEXTS, Oracle, save_embedder
from tests.tools.quantize.samples import convert

pytestmark = pytest.mark.slow

SAMPLE = [*mixed_texts(12), *TEXTS, "東京タワー 🙂 naïve café", "long " * 600]


def published(name, auto):
    return Oracle(auto.from_pretrained(name).eval(), transformers.AutoTokenizer.from_pretrained(name))


def test_minilm_embeddings(tmp_path):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    oracle = published(name, transformers.AutoModel)
    expected = np.array([oracle.states(text, truncation=True, max_length=256).mean(0) for text in SAMPLE])
    expected /= np.linalg.norm(expected, axis=1, keepdims=True)
    for settings, least in (({}, 0.99999), ({"backend": "torch"}, 0.99999), ({"quant": "q8_0"}, 0.999)):
        with stoker.LLM(name, **settings) as llm:
            cosine = (llm.embed(SAMPLE, truncate=True).astype(float) * expected).sum(1).min()
        print(settings, "lowest cosine", cosine)
        assert least <= cosine < 1.00001
    with stoker.LLM(convert(name, "q8_0", tmp_path / "m.gguf")) as llm:
        cosine = (llm.embed(SAMPLE, truncate=True).astype(float) * expected).sum(1).min()
    print("as GGUF, lowest cosine", cosine)
    assert 0.999 <= cosine < 1.00001


def test_modernbert_embeddings_past_its_window():
    name, texts = "answerdotai/ModernBERT-base", [*TEXTS, " ".join(mixed_texts(12))[:1600]]
    oracle = published(name, transformers.AutoModel)
    assert len(oracle.tokenizer(texts[-1]).input_ids) > 256
    expected = np.array([oracle.states(text).mean(0) for text in texts])
    expected /= np.linalg.norm(expected, axis=1, keepdims=True)
    for backend in ("native", "torch"):
        with stoker.LLM(name, backend=backend) as llm:
            error = np.abs(llm.embed(texts) - expected).max()
        print(backend, "largest error", error)
        assert error < 1e-4


@pytest.mark.parametrize(
    ("model_type", "name"),
    [("xlm-roberta", "FacebookAI/xlm-roberta-base"), ("bert", "google-bert/bert-base-multilingual-cased")],
)
def test_published_vocabularies_survive_gguf(tmp_path, model_type, name):
    theirs = transformers.AutoTokenizer.from_pretrained(name)
    save_embedder(tmp_path, model_type, vocab_size=len(theirs), hidden_act="gelu", hidden_size=32)
    theirs.save_pretrained(tmp_path)
    ours = open_checkpoint(str(convert(tmp_path, "q8_0", tmp_path / "m.gguf"))).load_tokenizer()
    texts = [*SAMPLE, " e\u0301  \u2460\ufb01\n\tx "]
    assert [ours.encode(text, add_special_tokens=True) for text in texts] == theirs(texts).input_ids


def test_ms_marco_scores():
    name, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "How is an exception raised?"
    oracle = published(name, transformers.AutoModelForSequenceClassification)
    expected = [oracle.logits(query, text, truncation=True)[0] for text in SAMPLE]
    with stoker.LLM(name) as llm:
        ranking = llm.rerank(query, SAMPLE, truncate=True)
    error = max(abs(each.logit - expected[each.index]) for each in ranking)
    print("largest logit error", error)
    assert error < 1e-4


def test_sst2_scores():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    oracle = published(name, transformers.AutoModelForSequenceClassification)
    with stoker.LLM(name) as llm:
        found = [list(each.logits.values()) for each in llm.classify(SAMPLE, truncate=True)]
        assert [each.label for each in llm.classify(["I love it", "Awful"])] == ["POSITIVE", "NEGATIVE"]
    error = np.abs(np.array(found) - [oracle.logits(text, truncation=True) for text in SAMPLE]).max()
    print("largest logit error", error)
    assert error < 1e-4


@pytest.mark.parametrize(
    ("model_type", "modes", "include_prompt"),
    [
        ("bert", ["cls"], True),
        ("bert", ["mean", "mean_sqrt_len_tokens"], False),
        ("roberta", ["weightedmean", "max", "lasttoken", "mean"], False),
        ("llama", ["lasttoken"], True),  # its tokenizer has a chat template, which is then used
    ],
)
def test_folders_that_sentence_transformers_writes(tmp_path, model_type, modes, include_prompt):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    oracle = save_embedder(tmp_path / "base", model_type)
    if model_type == "llama":
        oracle.tokenizer.pad_token = "</s>"
        oracle.tokenizer.save_pretrained(tmp_path / "base")
    width = oracle.model.config.hidden_size
    stack = [
        modules.Transformer(str(tmp_path / "base"), max_seq_length=60),
        modules.Pooling(width, modes, include_prompt),
        modules.Dense(width * len(modes), 40),
        modules.Dense(40, 24, bias=False, activation_function=torch.nn.Identity()),
        modules.Normalize(),
    ]
    SentenceTransformer(modules=stack, prompts={"query": "q: "}).save(str(tmp_path / "st"), create_model_card=False)
    peer, texts = SentenceTransformer(str(tmp_path / "st")), [*TEXTS, "cat " * 80]
    with stoker.LLM(tmp_path / "st", kv_cache_dtype="f32") as llm:
        assert llm.max_model_len == 60
        for name in (None, "query"):
            expected = peer.encode(texts, prompt_name=name, batch_size=1)
            np.testing.assert_allclose(llm.embed(texts, prompt_name=name, truncate=True), expected, atol=2e-5)


def test_the_benchmark_compares_like_with_like(tmp_path):
    save_embedder(tmp_path)
    tokens, speeds = measure_embedding(Config(model=str(tmp_path), threads=torch.get_num_threads()), 20, 1)
    assert tokens > 200
    assert [each.cosine > 0.999 for each in speeds] == [True] * 3
