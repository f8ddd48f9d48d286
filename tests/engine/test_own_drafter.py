"""A model's own drafter guesses as its reference does, whatever the cache has been through, and changes no reply."""

import random
import shutil
from queue import SimpleQueue

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

import stoker
from stoker.config import Config
from stoker.engine.request import Media, Request, SamplingParams
from stoker.engine.speculation import own_drafter
from stoker.engine.speculation.own_drafter import BlockDrafter, OwnDrafter
from stoker.engine.task import ChoiceState
from stoker.errors import ModelError
from stoker.graph.cache import CacheMap
from stoker.llm import assembly
from stoker.llm.bundle import open_bundle
from stoker.models import mtp
from stoker.planning.hardware import Gpu, Hardware
from stoker.planning.planner import plan_model
from tests.engine.fake import Eager
from tests.models.drafters import Assistant, DFlash, save_mtp, side_file
from tests.models.gguf_files import save_gguf
from tests.tiny import random_tokens

PROMPT = random_tokens(90)
SETTINGS = {"threads": 1, "kv_cache_dtype": "f32", "kv_cache_memory": 64 << 20, "max_num_batched_tokens": 40}
SAMPLING = {"max_tokens": 10, "seed": 0, "logprobs": 2, "ignore_eos": True}


@pytest.fixture
def guesses(monkeypatch, caplog):
    """Every guess that is made, eagerly: the tokens before the draft, its earlier guesses, and the likeliest next."""
    seen, fitted = [], own_drafter.fitted
    monkeypatch.setattr(own_drafter, "fitted", lambda *given: replace(fitted(*given), top=6))
    monkeypatch.setattr(assembly, "Speculator", lambda drafters, _: Eager(drafters[-1:], 3, random.Random(0)))

    def watched(runner, cache):
        def guess(batch, states, depth, guess=runner.guess):
            readings = guess(batch, states, depth)
            for chunk, reading in zip(batch.chunks, readings, strict=True):
                choice = next(each for each in drafting if each.block_table.tables is chunk.tables)
                seen.append((list(choice.tokens), list(choice.guesses), reading.top))
            return readings

        drafter, drafting, runner.guess = OwnDrafter(runner, cache), [], guess
        drafter.draft = lambda counts, draft=drafter.draft: drafting.__setitem__(slice(None), counts) or draft(counts)
        return drafter

    monkeypatch.setattr(assembly, "OwnDrafter", watched)
    yield seen
    assert not [each for each in caplog.get_records("call") if "failed" in each.message]


def converse(path, **settings):
    """A prompt in chunks, forks of it, and prompts that leave it at the end of a page and within one."""
    with stoker.LLM(str(path), **SETTINGS | settings) as llm:
        results = [llm.generate(PROMPT, n=2, **SAMPLING)]
        for shared in (64, 64, 64, 75, 75):
            results.append(llm.generate(PROMPT[:shared] + random_tokens(3, len(results)), **SAMPLING))
        results.append(llm.generate(PROMPT[:1], **SAMPLING))
    assert [each.cached_tokens for each in results[3::2]] == [64, 75]
    return [[(each.token_ids, each.logprobs) for each in result.choices] for result in results]


def assert_as_reference(guesses, reference):
    assert len(guesses) > 60 and max(len(earlier) for _, earlier, _ in guesses) == 2
    for tokens, earlier, top in guesses[::7]:
        ids, logprobs = zip(*top, strict=True)
        np.testing.assert_allclose(logprobs, reference.logprobs(tokens, earlier)[-1][list(ids)], atol=2e-4, rtol=0)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


FAMILIES = [("qwen3_5_text", "native"), ("glm4_moe", "native"), ("nemotron_h", "native"), ("qwen3_5_text", "torch")]
FAMILIES += [slow(each, "native") for each in ("qwen3_5_moe_text", "qwen3_next", "glm4_moe_lite", "deepseek_v3")]
FAMILIES += [slow(each, "torch") for each in ("glm4_moe_lite", "qwen3_5_moe_text")]
FAMILIES += [("qwen4_exp_text", "native"), slow("qwen4_exp_text", "torch")]


@pytest.mark.parametrize(("model_type", "backend"), FAMILIES)
def test_an_mtp_head(tmp_path, guesses, model_type, backend):
    reference = save_mtp(tmp_path, model_type)
    replies = converse(tmp_path, backend=backend, draft=None if backend == "native" else "auto")
    assert_as_reference(guesses, reference)
    assert backend == "torch" or replies == converse(tmp_path, draft="none")


@pytest.mark.parametrize(
    ("model_type", "backend"),
    [("gemma4_text", "native"), slow("gemma4_unified_text", "native"), slow("gemma4_text", "torch")],
)
def test_an_assistant(tmp_path, guesses, model_type, backend):
    reference = Assistant(tmp_path, model_type)
    replies = converse(tmp_path, backend=backend, draft=str(tmp_path / "assistant"))
    assert_as_reference(guesses, reference)
    plain = converse(tmp_path, backend=backend, draft="none")
    assert replies == plain or (
        backend == "torch" and [each[0][0] for each in replies] == [each[0][0] for each in plain]
    )


@pytest.mark.parametrize(
    ("model_type", "backend"),
    [("qwen3_5_text", "native"), slow("muse_glimmer_text", "native"), slow("qwen3_5_text", "torch")],
)
def test_a_dflash_drafter(tmp_path, guesses, monkeypatch, model_type, backend):
    def watched(runner, cache):
        def guess_blocks(batch, guess_blocks=runner.guess_blocks):
            readings = guess_blocks(batch)
            for readout, reading in zip(batch.readouts, readings, strict=True):
                index, row = divmod(readout.row, 5)
                guesses.append((list(drafting[index].tokens), row - 1, reading.top))
            return readings

        drafter, drafting, runner.guess_blocks = BlockDrafter(runner, cache), [], guess_blocks
        drafter.draft = lambda counts, draft=drafter.draft: drafting.__setitem__(slice(None), counts) or draft(counts)
        return drafter

    monkeypatch.setattr(assembly, "BlockDrafter", watched)
    reference = DFlash(tmp_path, model_type, makers=model_type != "muse_glimmer_text")
    replies = converse(tmp_path, backend=backend, draft=str(tmp_path / "dflash"))
    assert len(guesses) > 60 and max(place for _, place, _ in guesses) == 2
    for tokens, place, top in guesses[::7]:
        ids, logprobs = zip(*top, strict=True)
        np.testing.assert_allclose(logprobs, reference.logprobs(tokens)[place, list(ids)], atol=2e-4, rtol=0)
    assert backend == "torch" or replies == converse(tmp_path, draft="none")


@pytest.mark.parametrize("kind", ["gemma4-assistant", "dflash"])
def test_their_side_files_guess_as_their_folders_do(tmp_path, guesses, monkeypatch, kind):
    def drafts(draft):
        made = []
        with monkeypatch.context() as patch:
            patch.setattr(
                ChoiceState,
                "retract",
                lambda choice, retract=ChoiceState.retract: made.append(retract(choice)) or made[-1],
            )
            with stoker.LLM(tmp_path, draft=str(draft), quant="Q5_K_M", **SETTINGS) as llm:
                llm.generate(PROMPT, **SAMPLING)
        return made

    DFlash(tmp_path, "qwen3_5_text", makers=False) if kind == "dflash" else Assistant(tmp_path, "gemma4_text")
    side = side_file(folder := tmp_path / kind.removeprefix("gemma4-"), kind)
    assert sum(map(len, expected := drafts(folder))) > 20 and drafts(side) == expected
    with pytest.raises(ModelError, match="holds only a drafter"):
        stoker.LLM(side)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen")
    return folder, save_mtp(folder, "qwen3_5_text")


@pytest.fixture(scope="module")
def flash_next(tmp_path_factory):
    folder = tmp_path_factory.mktemp("flash_next")
    return folder, save_mtp(folder, "qwen4_exp_text")


@pytest.fixture(params=["qwen", slow("flash_next")])
def either(request):
    """A head that reads the hidden state, or one that reads several streams."""
    return request.getfixturevalue(request.param)


def as_gguf(reference, folder, *, layers=True, head=True):
    """As llama.cpp's converter writes the head: as one more block, with what the family adds to its norms."""
    own, model_type = {}, reference.model.config.model_type
    save_gguf(folder / "layer", model_type, edit=lambda _, tensors: own.update(tensors), model=reference.layer)

    def edit(keys, tensors):
        for name in [name for name in tensors if name.startswith("blk.") and not layers]:
            del tensors[name]
        if head:
            block, offset = f"blk.{keys['block_count']}.", "qwen" in model_type
            for key, value in keys.items():
                by_layer = isinstance(value, list) and "sections" not in key and not key.startswith("ple.")
                keys[key] = [*value, max(value)] if by_layer else value
            keys |= {"block_count": keys["block_count"] + 1, "nextn_predict_layers": 1}
            for name, values in own.items():
                if name.startswith("blk."):
                    tensors[block + name.replace("1.attn_norm", "1.post_attention_norm")[6:]] = values
                elif name.startswith("output_"):
                    name = name.replace("output_norm", "shared_head_norm").replace("output_hc", "hc_head")
                    tensors[f"{block}nextn.{name}"] = values
            tensors[f"{block}nextn.eh_proj.weight"] = reference.fc.weight.detach().numpy()
            for name, norm in zip(("enorm", "hnorm"), reference.norms, strict=True):
                tensors[f"{block}nextn.{name}.weight"] = norm.weight.detach().numpy() + offset

    return save_gguf(folder, model_type, edit=edit, model=reference.model)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["glm4_moe", "glm4_moe_lite", "nemotron_h"])
def test_other_families_heads_from_gguf(tmp_path, guesses, model_type):
    reference = save_mtp(tmp_path, model_type)
    converse(as_gguf(reference, tmp_path / "gguf")[0])
    assert_as_reference(guesses, reference)


@pytest.mark.parametrize("where", ["inside", "beside", "named"])
def test_from_gguf(either, tmp_path, guesses, where):
    path, _ = as_gguf(either[1], tmp_path / "a", head=where == "inside")
    path, side = path.rename(tmp_path / "Tiny-1B-F32.gguf"), None
    if where != "inside":
        side = as_gguf(either[1], tmp_path / "b", layers=False)[0]
        side = side.rename(tmp_path / "mtp-Tiny-1B-Q8_0.gguf") if where == "beside" else side
    converse(path, draft=str(side) if where == "named" else None)
    assert_as_reference(guesses, either[1])


def test_its_entries_come_back_from_the_disk(either, guesses):
    prompt, drafts = random_tokens(1100), []
    for cached in (0, 1024):
        with stoker.LLM(either[0], disk_cache="1GiB", **SETTINGS) as llm:
            assert llm.generate(prompt, **SAMPLING).cached_tokens == cached
        drafts.append(guesses[:])
        guesses.clear()
    assert drafts[0] and drafts[0] == drafts[1]


@pytest.mark.parametrize("quant", ["q8_0", "Q4_K_M"])
def test_a_cut_head_with_quantised_weights_a_grammar_and_penalties(either, guesses, monkeypatch, quant):
    monkeypatch.setattr(mtp, "_LEAST_VOCABULARY", 80)
    asked = {"regex": "[a-z]{6}[0-9]{6}é", "presence_penalty": 1, "logit_bias": {70: 2, 280: 1}, "max_tokens": 20}
    replies = []
    for draft in (None, "none"):
        with stoker.LLM(either[0], quant=quant, draft=draft, **SETTINGS) as llm:
            replies.append(llm.generate(PROMPT, **SAMPLING | asked).choices[0].logprobs)
    assert replies[0] == replies[1]
    assert guesses and all(token < 80 for _, _, top in guesses for token, _ in top)


def test_an_image_in_the_prompt(either, guesses):
    image, replies = Media(3, np.random.default_rng(0).normal(size=(48, 96)).astype(np.float32), b"a", (6, 8)), []
    for draft in (None, "none"):
        with stoker.LLM(either[0], draft=draft, **SETTINGS) as llm:
            events = SimpleQueue()
            llm._model.engine.submit(Request("r", PROMPT, SamplingParams(**SAMPLING), media=[image]), events.put)
            replies.append([event.logprob for event in [events.get(timeout=60) for _ in range(11)][1:]])
    assert guesses and replies[0] == replies[1]


def test_it_learns_how_often_the_head_is_right(qwen, monkeypatch):
    monkeypatch.setattr(
        assembly, "Speculator", lambda drafters, _: made.append(drafters[-1]) or Eager(made, 3, random.Random(0))
    )
    made = []
    with stoker.LLM(qwen[0], **SETTINGS) as llm:
        for bias, least, most in (({7: 100}, 0.9, 1), ({}, 0, 0.3)):
            llm.generate(PROMPT, logit_bias=bias, **SAMPLING | {"max_tokens": 100, "temperature": 0})
            assert least < made[0].chances(None, 1)[0] < most


def states_of(path, **settings):
    with stoker.LLM(path, **SETTINGS | settings) as llm:
        return np.asarray(llm.embed(["some words"])).tolist()


BREAKS = {
    "a missing tensor": lambda tensors: tensors.pop("mtp.layers.0.self_attn.k_proj.weight"),
    "another shape": lambda tensors: tensors.update({"mtp.pre_fc_norm_hidden.weight": torch.ones(3)}),
    "not finite": lambda tensors: tensors["mtp.layers.0.self_attn.k_proj.weight"].fill_(torch.nan),
}


@pytest.mark.parametrize("fault", BREAKS)
def test_a_model_starts_without_a_head_that_is_broken(either, tmp_path, caplog, fault):
    shutil.copytree(either[0], tmp_path, dirs_exist_ok=True)
    BREAKS[fault](tensors := load_file(either[0] / "model.safetensors"))
    save_file(tensors, tmp_path / "model.safetensors")
    assert converse(tmp_path) == converse(either[0], draft="none")
    assert "own drafter is not used" in caplog.text
    assert states_of(tmp_path) == states_of(either[0]) == states_of(either[0], draft="none")


def test_a_damaged_side_file_stops_only_a_start_that_names_it(qwen, tmp_path, caplog):
    path = as_gguf(qwen[1], tmp_path, head=False)[0].rename(tmp_path / "Tiny-F32.gguf")
    (side := tmp_path / "mtp-Tiny.gguf").write_bytes(b"GGUF")
    assert open_bundle(Config(model=str(path))).draft is None and "mtp-Tiny.gguf" in caplog.text
    with pytest.raises(ModelError, match="mtp-Tiny"):
        open_bundle(Config(model=str(path), draft=str(side)))


def test_replies_go_on_when_the_models_file_is_overwritten(qwen, tmp_path, guesses, caplog):
    shutil.copytree(qwen[0], tmp_path, dirs_exist_ok=True)
    with stoker.LLM(tmp_path, **SETTINGS) as llm:
        expected = llm.generate(PROMPT, **SAMPLING).choices[0].logprobs
        (tmp_path / "model.safetensors").write_bytes(b"")
        assert llm.generate(PROMPT, **SAMPLING).choices[0].logprobs == expected
    assert caplog.text.count("will guess badly") == 1


def test_the_plan_gives_nothing_up_for_a_drafter_that_was_not_named(either):
    def planned(ram=32 << 30, gpus=(), **settings):
        outline = open_bundle(Config(model=str(either[0]), max_model_len=2048, **settings)).outline
        return plan_model(outline, Hardware(ram, ram, 2, gpus))

    card = (Gpu("cuda:0", 8 << 30, 8 << 30),)
    assert planned().draft and planned(gpus=card, draft="auto").draft
    assert not any(each.draft for each in (planned(gpus=card), planned(backend="torch"), planned(draft="ngram")))
    least = CacheMap(open_bundle(Config(model=str(either[0]))).sized).layout.peak_bytes(2048, 512)
    assert not planned(kv_cache_memory=least).draft
    assert planned(gpus=card).budgets == planned(gpus=card, draft="none").budgets
    assert planned(kv_cache_memory=3 * least).placement.memory.cache_bytes == 3 * least
