"""Each family that has operations of its own, under the features that every model should have."""

import numpy as np
import pytest

import stoker
from stoker import _native
from stoker.backends import staged
from stoker.backends.cpu.chosen_logits import ChosenLogits
from stoker.backends.runner import Batch, Chunk
from stoker.config import Config
from stoker.graph.cache import CacheMap
from stoker.graph.ops.experts import Experts
from stoker.llm.bundle import open_program
from stoker.planning.experts import ExpertSizes
from tests.backends.experts.test_disk import assert_identical_to_resident
from tests.backends.experts.test_strategies import assert_strategies_match
from tests.backends.torch.staging import NATIVE, TORCH, mixed_traffic, open_native, open_staged
from tests.backends.torch.tape import use_tapes
from tests.engine.test_speculation import draft_model, serve
from tests.llm.adapters.test_results import assert_matches_peft
from tests.lora import save_adapter
from tests.models.families import SMALL
from tests.tiny import open_runner, oracle_logprobs, random_tokens, run_alone, save_tiny

QUICK = ["gemma4_text", "nemotron_h", "qwen4_exp_text", "deepseek_v3", "inkling2_loop_text"]
OTHERS = ["lfm2_moe", "lfm3", "granitemoehybrid", "qwen3_next", "glm4_moe", "minimax_m2", "phi3", "muse_glimmer_text"]
FAMILIES = [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in OTHERS)]
PROMPT = random_tokens(600)  # into a third span of attention


class Saved:
    def __init__(self, name, folder):
        self.name, self.folder, self.model = name, folder, save_tiny(folder, name, **SMALL[name])
        self.program = open_program(Config(model=str(folder)))[1]


@pytest.fixture(scope="module", params=FAMILIES)
def saved(request, tmp_path_factory):
    return Saved(request.param, tmp_path_factory.mktemp(request.param))


def test_a_long_prompt_matches_transformers(saved):
    logits = run_alone(open_native(saved.folder), PROMPT)
    logprobs = logits - np.logaddexp.reduce(logits, 1, keepdims=True)
    np.testing.assert_allclose(logprobs, oracle_logprobs(saved.model, PROMPT), atol=1e-4, rtol=0)


def test_bits_depend_on_no_chunk_thread_instruction_set_or_wanted_row(saved):
    def runner(**settings):
        return open_runner(saved.folder, quant="q8_0", **{"threads": 1} | settings)[1]

    expected = run_alone(first := runner(), PROMPT)
    assert np.array_equal(run_alone(runner(threads=3), PROMPT, 100), expected)
    assert np.array_equal(run_alone(first, PROMPT, 7), expected)
    for isa in _native.instruction_sets()[1:]:
        assert np.array_equal(run_alone(runner(isa=isa), PROMPT[:70]), expected[:70])
    chunk, rows = Chunk(PROMPT[:500], 0, [range(16)] * len(first.layout.reaches), state=0), [499, 3, 300, 301]
    assert np.array_equal(next(first.logits([chunk], rows)), expected[rows])


def test_chosen_logits_are_the_whole_heads(saved):
    runner = open_native(saved.folder)
    batch = Batch([Chunk(PROMPT[:9], 0, [[0]] * len(runner.layout.reaches), state=0)], [], probed=[8])
    runner.step(batch)
    chosen = ChosenLogits(saved.program)(batch.states[0], (5, 280, 17), -1)
    assert np.array_equal(chosen, run_alone(runner, PROMPT[:9])[-1, [5, 280, 17]])


def test_a_stage_for_each_layer_with_graphs(saved, monkeypatch):
    monkeypatch.setattr(staged, "make_ready", lambda *_: None)
    use_tapes(monkeypatch)
    expected, layers = mixed_traffic(open_native(saved.folder)), len(saved.program.layers())
    by_layer = [(*(NATIVE if index % 2 else TORCH), 1) for index in range(layers)]
    for stages, on_host in (([(*TORCH, layers)], False), (by_layer, True)):
        found = mixed_traffic(open_staged(saved.folder, stages, embed_on_host=on_host))
        np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.slow
def test_speculation_changes_nothing(saved):
    plain, _ = serve(str(saved.folder), [])
    guessed, stats = serve(str(saved.folder), [draft_model(str(saved.folder))])
    assert guessed == plain
    assert stats.drafted_tokens > 150 and stats.drafted_tokens - stats.accepted_tokens < 10


@pytest.mark.slow
def test_experts_on_disk_and_offloaded(saved):
    if len(ExpertSizes.of(saved.program.body).counts) < 2:
        pytest.skip("it has no two layers of experts")
    assert_identical_to_resident(saved.folder)
    assert_strategies_match(saved.folder, random_tokens(80), 4, max_num_batched_tokens=64)


def test_an_adapter_matches_peft(saved, tmp_path):
    if saved.name == "inkling2_loop_text":
        pytest.skip("transformers renames its modules, so test_published.py has it")
    products = (op for op in saved.program.body if not isinstance(op, Experts))
    names = {each.name for op in products for each in getattr(op, "projections", ()) if not each.sensitive}
    kinds = {name.rpartition(".")[2] for name in names} - {"embed_tokens", "k_b_proj", "v_b_proj"}
    if saved.name in ("nemotron_h", "granitemoehybrid"):
        kinds.remove("out_proj")  # PEFT refuses it
    modules = [name for name, module in saved.model.named_modules() if type(module).__name__ == "Linear"]
    targets = [name for name in modules if name.rpartition(".")[2] in kinds and "vision" not in name]
    assert_matches_peft(
        saved.folder, tmp_path, saved.model, save_adapter(tmp_path, saved.model, target_modules=targets)
    )


def test_layers_that_share_keys_have_no_cache_and_only_the_wanted_rows(tmp_path):
    program = Saved("gemma4_text", tmp_path).program
    assert len(CacheMap(program).keepers) == 3
    for index, ops in enumerate(program.layers()):
        assert all(value.wanted for op in ops for value in op.outputs) == (index >= 3)


@pytest.mark.parametrize(("name", "layers", "matrices"), [("nemotron_h", 2, 2), ("inkling2_loop_text", 7, 3)])
def test_experts_are_held_once(tmp_path, name, layers, matrices):
    sizes = ExpertSizes.of(Saved(name, tmp_path).program.body)
    assert sizes.total_bytes == layers * 8 * matrices * 64 * 96 * 4


def test_a_table_on_disk_that_is_overwritten_fails_the_request(tmp_path):
    Saved("gemma4_text", tmp_path)
    with stoker.LLM(tmp_path, threads=1) as llm:
        path = tmp_path / "model.safetensors"
        path.write_bytes(path.read_bytes()[:-4] + bytes(4))
        with pytest.raises(stoker.StokerError, match="has changed since the model was loaded"):
            llm.generate([1, 2, 3], max_tokens=1)
