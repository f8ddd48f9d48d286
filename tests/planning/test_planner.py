import random
import re

import pytest

from stoker.config import Config
from stoker.errors import ConfigError
from stoker.graph.cache import DeviceCacheMap
from stoker.graph.packing import matrix_of
from stoker.graph.pipeline import split
from stoker.planning.experts import ExpertSizes
from stoker.planning.planner import warnings_of
from tests.planning.machines import GIB, MIB, SHAPES, layers, machine, plan, program


def test_a_small_model_takes_one_gpu_and_its_own_context():
    result = plan("2b", machine(24, 80))
    placement = result.placement
    assert layers(result) == {"cuda:1": 24}
    assert (placement.memory.context, placement.sequences, placement.step_tokens) == (262144, 256, 8192)
    assert (placement.dtype, placement.experts.strategy, placement.embed_on_host) == ("bfloat16", "resident", False)
    assert not result.notices


def test_the_cpu_keeps_its_defaults():
    placement = plan("2b", machine()).placement
    assert placement.native
    assert (placement.step_tokens, placement.sequences, placement.memory.pool_slots) == (512, 64, None)


def test_three_old_cards_share_a_32b_in_float16():
    cards = machine(31, 31, 31, capability=(7, 0))
    result = plan("32b", cards)
    assert list(layers(result)) == ["cuda:0", "cuda:1", "cuda:2"]
    assert max(layers(result).values()) - min(layers(result).values()) <= 3
    assert result.placement.dtype == "float16"
    assert list(layers(plan("32b", cards, device_map="0:20;1:22;2:22")).values()) == [20, 22, 22]
    with pytest.raises(ConfigError, match="has no bfloat16"):
        plan("32b", cards, dtype="bfloat16", device="cuda")


def test_unequal_cards_take_layers_by_their_size():
    counts = layers(plan("32b-q4", machine(8, 24)))
    assert 10 <= counts["cuda:0"] <= 17


def test_layers_that_fit_no_gpu_go_to_the_cpu_with_a_notice():
    result = plan("32b-q4", machine(12))
    assert [(stage.device, stage.backend) for stage in result.placement.stages] == [
        ("cpu", "native"),
        ("cuda:0", "torch"),
    ]
    assert result.notices == (f"{layers(result)['cpu']} of 64 layers do not fit on a GPU, and run on the CPU",)


def test_layers_that_a_map_leaves_over_go_to_the_cpu():
    stages = plan("32b-q4", machine(12), device_map="20").placement.stages
    assert [(stage.device, stage.layers) for stage in stages] == [("cuda:0", range(20)), ("cpu", range(20, 64))]


def test_a_useless_gpu_is_passed_over_unless_it_was_asked_for():
    assert "running on the CPU alone, because" in plan("2b", machine(0.5)).notices[0]
    with pytest.raises(ConfigError, match=r"cuda:0 is .* short"):
        plan("2b", machine(0.5), device="cuda")


def test_experts_stay_resident_if_they_fit_and_are_cached_if_not():
    assert plan("moe", machine(32)).placement.experts.strategy == "resident"
    placement = plan("moe", machine(8, wsl=True, ram=32)).placement
    assert (placement.experts.strategy, placement.experts.adaptive, placement.embed_on_host) == ("offload", True, True)
    assert placement.experts.pinned_bytes == int(0.4 * 32 * GIB)
    asked = plan("moe", machine(32), moe_strategy="offload", pinned_memory=GIB).placement.experts
    assert (asked.strategy, asked.adaptive, asked.pinned_bytes) == ("offload", False, GIB)


@pytest.mark.parametrize("vram", [(), (8,)])
def test_experts_that_ram_cannot_hold_are_left_on_disk(vram):
    result = plan("moe", machine(*vram, ram=12))
    assert 4 * GIB < result.placement.experts.host_bytes < 10 * GIB
    assert len(result.notices) == 1
    assert "read from disk" in result.notices[0]
    asked = plan("moe", machine(*vram), expert_memory=2 * GIB)
    assert (asked.placement.experts.host_bytes, asked.notices) == (2 * GIB, ())
    with pytest.raises(ConfigError, match="one step may need all 32 experts"):
        plan("moe", machine(*vram), expert_memory=MIB)


def test_the_margin_is_wider_on_wsl_and_can_be_set():
    def spare(**settings):
        return plan("moe", machine(8, wsl=settings.pop("wsl", False)), **settings).budgets[0].spare / GIB

    assert 0.25 <= spare() < 0.3
    assert 0.75 <= spare(wsl=True) < 0.8
    assert 1.6 <= spare(gpu_memory_utilization=0.8) < 1.65


def test_reserved_tokens_come_before_expert_slots():
    plain, reserved = (plan("moe", machine(8), max_model_len=8192, kv_reserve_tokens=n) for n in (None, 65536))
    assert reserved.placement.memory.pool_slots[0] * 32 >= 65536 > plain.placement.memory.pool_slots[0] * 32
    assert reserved.expert_slots < plain.expert_slots


@pytest.mark.parametrize("vram", [(), (40,)])
def test_a_draft_model_takes_its_memory_from_the_cache(vram):
    alone, drafted = (plan("32b-q4", machine(*vram, ram=40), draft) for draft in (None, "2b"))
    assert alone.placement.memory.cache_bytes - drafted.placement.memory.cache_bytes > 3.5 * GIB
    assert drafted.draft.memory.context == drafted.placement.memory.context
    assert drafted.budgets[0].spare >= 0


def test_a_refusal_gives_the_shortfall_and_a_context_that_fits():
    cards, settings = machine(23, 23, 31), {"device_map": "0:20;1:20;2:24"}
    with pytest.raises(ConfigError, match=r"cuda:\d is \d+\.\d GiB short") as refusal:
        plan("32b", cards, max_model_len=131072, **settings)
    longest = int(re.search(r"--max-model-len (\d+)", str(refusal.value))[1])
    assert plan("32b", cards, max_model_len=longest, **settings).placement.memory.context == longest
    with pytest.raises(ConfigError):
        plan("32b", cards, max_model_len=longest + 256, **settings)


def test_a_refusal_names_the_setting_in_the_way():
    with pytest.raises(ConfigError, match=r"cuda:0 is .* short.* would fit without --device-map"):
        plan("32b", machine(31, 31, 31), device_map="0:60;1:2;2:2")
    with pytest.raises(ConfigError, match="use a quantised file"):
        plan("32b", machine(8, ram=16))


def test_ranks_get_one_placement_that_fits_the_smallest_card():
    def placed(*vram):
        return plan("32b", machine(*vram), tensor_parallel_size=2)

    unequal, small = placed(80, 40), placed(40, 40)
    assert layers(unequal) == {"cuda:0": 64}
    assert small.placement.memory.context <= unequal.placement.memory.context < placed(80, 80).placement.memory.context
    with pytest.raises(ConfigError, match="needs 2 GPUs"):
        placed(80)


def test_too_few_heads_for_the_ranks_fall_back_to_whole_layers():
    result = plan("2b", machine(24, 24), tensor_parallel_size=16)
    assert (result.placement.ranks, layers(result)) == (1, {"cuda:0": 24})
    assert "without tensor parallelism" in result.notices[0]


def random_case(seed):
    draw = random.Random(seed)
    hardware = machine(
        *(draw.uniform(2, 48) for _ in range(draw.choice([1, 1, 2, 3]))),
        ram=draw.uniform(6, 96),
        wsl=draw.random() < 0.3,
    )
    options = {
        "max_model_len": [1000, 16384, 131072],
        "max_num_seqs": [1, 7, 128],
        "max_num_batched_tokens": [256, 3000],
        "kv_cache_memory": [GIB, 5 * GIB],
        "gpu_memory_utilization": [0.6, 1.0],
        "moe_strategy": ["resident", "offload", "cpu", "hybrid"],
        "prefix_cache": [False],
    }
    settings = {name: draw.choice(values) for name, values in options.items() if draw.random() < 0.25}
    return draw.choice(list(SHAPES)), hardware, settings | {"device": "cuda"}


@pytest.mark.parametrize("seed", range(60))
def test_every_plan_fits_and_keeps_its_settings(seed):
    name, hardware, settings = random_case(seed)
    try:
        result = plan(name, hardware, **settings)
    except ConfigError as error:
        assert re.search(r"short.*It would fit|kv_cache_memory's .* holds", str(error))
        return
    placement, memory, whole = result.placement, result.placement.memory, program(name)
    assert [index for stage in placement.stages for index in stage.layers] == list(range(len(whole.layers())))
    assert all(budget.spare >= budget.margin for budget in result.budgets)
    chosen = {
        "max_model_len": memory.context,
        "max_num_seqs": placement.sequences,
        "max_num_batched_tokens": placement.step_tokens,
    }
    assert all(settings.get(setting, value) == value for setting, value in chosen.items())
    assert memory.cache_bytes <= settings.get("kv_cache_memory", memory.cache_bytes)
    assert bool(memory.idle_bytes) == settings.get("prefix_cache", True)

    layout = DeviceCacheMap(whole, "f16").layout
    assert layout.peak_bytes(memory.context, placement.step_tokens) <= memory.cache_bytes
    for reach, slots in zip(layout.reaches, memory.pool_slots, strict=False):
        assert slots > layout.peak_pages(reach, memory.context, placement.step_tokens)
    assert not layout.state_bytes or memory.pool_slots[-1] > placement.sequences

    # What the loader will put on each device, counted from the stages' own programs.
    parts = split(whole, [stage.layers for stage in placement.stages], placement.embed_on_host)[
        placement.embed_on_host :
    ]
    for stage, part, budget in zip(
        placement.stages, parts, [None] * ("cpu" in layers(result)) + list(result.budgets), strict=False
    ):
        if stage.device == "cpu":
            continue
        experts, own = ExpertSizes.of(part.body), DeviceCacheMap(part, "f16").layout
        slots = dict(zip((*layout.reaches, None), memory.pool_slots, strict=False))
        cache = sum(slots[pool] * size for pool, size in zip((*own.reaches, None), own.slot_bytes, strict=False))
        dense = {each.weight: matrix_of(each).nbytes for each in part.projections() if ".experts." not in each.name}
        tiers = placement.experts.device_bytes.get(stage.device, experts.total_bytes)
        allowances = budget.items["activations"] + budget.items["runtime"]
        assert sum(dense.values()) + cache + tiers + allowances == pytest.approx(budget.free - budget.spare, abs=MIB)
        if placement.experts.strategy in ("offload", "hybrid"):
            assert tiers >= experts.least_device_bytes


@pytest.mark.parametrize("name", SHAPES)
def test_more_memory_never_puts_more_layers_on_the_cpu(name):
    on_cpu = [layers(plan(name, machine(size, ram=128))).get("cpu", 0) for size in (3, 5, 8, 12, 24, 48, 96)]
    assert on_cpu == sorted(on_cpu, reverse=True)
    assert on_cpu[-1] == 0


def test_a_flag_that_does_nothing_says_so():
    config = Config(model="moe", moe_cpu_layers="auto")
    assert ["--moe-cpu-layers" in each for each in warnings_of(config, plan("2b", machine(24)))] == [True]
