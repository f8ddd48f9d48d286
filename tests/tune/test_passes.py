"""However lines are packed, the loss and its gradient are those of PEFT on each sequence alone."""

import math
import random

import numpy as np
import pytest
import torch

from stoker.config import Config
from stoker.tune.base import Base
from stoker.tune.learner import Learner
from stoker.tune.settings import TuneSettings
from stoker.tune.team import Team
from stoker.tune.terms import Encoded, OptionLoss, Text, pack
from stoker.tune.trainer import Optimizer
from tests.tiny import random_tokens, save_tiny

HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
WINDOW = {"sliding_window": 32, "layer_types": ["sliding_attention", "full_attention"], "head_dim": 16}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}


@pytest.mark.parametrize("seed", range(20))
def test_each_token_of_a_pack_sees_its_own_sequence_only(seed):
    rng = random.Random(seed)
    sequences = [tuple(rng.choices(range(1, 3), k=rng.randint(1, 9))) for _ in range(12)]
    budget = rng.randint(4, 40)
    packs = pack(sequences, budget, rng.choice([0, 5, math.inf]))
    assert sorted(each for packed in packs for each in packed.places) == sorted(set(sequences))
    for packed in packs:
        assert packed.tokens.size <= budget or len(packed.places) == 1 or packed.ends is None
        tokens, width = packed.tokens.ravel(), packed.tokens.shape[1]
        for sequence, places in packed.places.items():
            assert packed.positions.ravel()[places].tolist() == list(range(len(sequence)))
            for count, place in enumerate(places, 1):
                earlier = range(place - place % width, place + 1)
                seen = [j for j in earlier if packed.ends is None or place < packed.ends[j]]
                assert tuple(tokens[seen]) == sequence[:count]


def test_a_shared_prefix_is_computed_once():
    (packed,) = pack([(1, 2, 3, 4), (1, 2, 5), (1, 2, 3, 6), (1, 2, 5)], 100, math.inf)
    assert packed.tokens.tolist() == [[1, 2, 3, 4, 6, 5]]


def lines():
    shared, result = random_tokens(12), []
    for index, length in enumerate((5, 9, 14, 30, 290)):
        tokens = (*shared, *random_tokens(length, seed=index + 1))
        readout = OptionLoss("readout", tokens, [len(tokens) - 1], [7, 3, 9], 0.6, "q", "choice", 0, [0.7, 0.2, 0.1])
        result.append(Encoded(index, [readout, Text("chain", tokens, range(11, len(tokens) - 1), 0.4 / length)], 1.0))
    return result


def plain_loss(model):
    total = 0
    for line in lines():
        readout, text = line.terms
        tokens = torch.tensor(readout.tokens)
        logits = model(tokens[None], use_cache=False).logits[0]
        total += -0.6 * logits[-1, readout.label_ids].log_softmax(-1) @ torch.tensor(readout.target)
        total += 0.4 * torch.nn.functional.cross_entropy(logits[11:-1], tokens[12:])
        assert len(text.positions) == len(tokens[12:])
    return total / len(lines())


def opened(folder, dtype="auto", **options):
    settings, team = TuneSettings(objective="joint", rank=4, **options), Team("cpu", None)
    learner = Learner(Base.open(Config(model=str(folder))), settings, team.device, dtype)
    generator = torch.Generator().manual_seed(0)
    learner.load({name: 0.05 * torch.randn(each.shape, generator=generator) for name, each in learner.trained.items()})
    return learner, Optimizer(learner, settings, team, settings.batch_tokens or 1024)


def assert_as_plain(folder, **options):
    learner, optimizer = opened(folder, **options)
    loss = plain_loss(learner.adapted)
    expected = torch.cat([each.ravel() for each in torch.autograd.grad(loss, list(learner.trained.values()))])
    gradient = optimizer.gradient(lines())
    ours = torch.cat([each.grad.ravel() for each in learner.trained.values()])
    assert gradient.loss == pytest.approx(loss.item(), abs=1e-4)
    assert (ours - expected).norm() < 1e-4 * expected.norm()
    return gradient


def test_a_tree_gives_the_gradient_of_separate_sequences(base):
    gradient = assert_as_plain(base)
    assert gradient.tokens - gradient.computed == 4 * 12


def test_small_passes_accumulate_to_the_same_gradient(base):
    assert_as_plain(base, batch_tokens=40, recompute_above=30)


def test_a_long_pass_keeps_far_fewer_activations(base):
    def kept(**options):
        learner, sizes = opened(base, **options)[0], []
        with torch.autograd.graph.saved_tensors_hooks(lambda each: sizes.append(each.numel()) or each, lambda x: x):
            learner.hidden_states(pack([tuple(random_tokens(300))], 1024, math.inf)[0])
        return sum(sizes)

    assert kept(recompute_above=299) < kept(recompute_above=300) / 5


@pytest.mark.slow
def test_bfloat16_gives_nearly_the_same_gradient(base):
    exact, mixed = (opened(base, dtype)[1].gradient(lines()) for dtype in ("float32", "bfloat16"))
    np.testing.assert_allclose([mixed.loss, mixed.norm], [exact.loss, exact.norm], rtol=0.05)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "shape"),
    [
        ("qwen3_5_text", HYBRID),
        ("qwen3_5_moe_text", HYBRID | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}),
        ("gemma3_text", WINDOW),
        ("gpt_oss", WINDOW | EXPERTS),
        ("granitemoe", EXPERTS | {"logits_scaling": 3.0, "attention_dropout": 0.1}),
        ("llama4_text", EXPERTS | {"attention_chunk_size": 32, "head_dim": 16, "intermediate_size_mlp": 64}),
        ("mixtral", EXPERTS),
        ("ministral3", {"head_dim": 16}),
        ("qwen3", {"head_dim": 16}),
    ],
)
def test_other_families(tmp_path, family, shape):
    save_tiny(tmp_path, family, **shape)
    assert_as_plain(tmp_path, recompute_above=200)
