"""Machines and models to plan for."""

from functools import cache

from stoker.config import Config
from stoker.planning.hardware import Gpu, Hardware
from stoker.planning.plan import ModelOutline
from stoker.planning.planner import plan_model
from stoker.tools.bench.invented import QWEN_2B, QWEN_35B, Shape

MIB, GIB = 1 << 20, 1 << 30
_DENSE = {"vocab_size": 152064, "hidden_size": 5120, "intermediate_size": 27648, "max_position_embeddings": 131072}
_HEADS = {"num_attention_heads": 40, "num_key_value_heads": 8, "head_dim": 128}
SHAPES = {
    "2b": QWEN_2B,
    "32b": Shape("32b", _DENSE | _HEADS | {"model_type": "qwen3", "num_hidden_layers": 64}),
    "32b-q4": Shape("32b", _DENSE | _HEADS | {"model_type": "qwen3", "num_hidden_layers": 64}, lambda _: "Q4_K"),
    "moe": QWEN_35B.having(num_local_experts=32, moe_intermediate_size=4096),
    "windowed": Shape(
        "windowed", _DENSE | _HEADS | {"model_type": "gemma3_text", "num_hidden_layers": 12, "sliding_window": 1024}
    ),
}


@cache
def program(name):
    return SHAPES[name].program()


def machine(*vram, ram=64, capability=(8, 9), **fields):
    gpus = tuple(Gpu(f"cuda:{n}", int(size * GIB), int(size * GIB), "card", capability) for n, size in enumerate(vram))
    return Hardware(int(ram * GIB), int(ram * GIB), 6, gpus, **fields)


def plan(name, hardware, draft=None, **settings):
    config = Config(model=name, draft=draft, **settings)
    return plan_model(ModelOutline(config, program(name), draft and program(draft)), hardware)


def layers(result):
    return {stage.device: len(stage.layers) for stage in result.placement.stages}
