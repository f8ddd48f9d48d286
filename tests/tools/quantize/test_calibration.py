import numpy as np
import torch

from stoker.checkpoint.open import open_checkpoint
from stoker.config import Config
from stoker.llm.bundle import open_program
from stoker.system.progress import no_progress
from stoker.tools.quantize.calibration import calibrate
from tests.tiny import random_tokens, save_tiny
from tests.tools.quantize.samples import TEXT, convert, save_wide


def importance_of(folder, runs):
    config = Config(model=str(folder), kv_cache_dtype="f32", threads=2, max_num_batched_tokens=100)
    return calibrate(config, open_program(config)[1], runs, no_progress)


def inputs_of(model, runs):
    """What each module is called with, in transformers."""
    seen = {}
    for name, module in model.named_modules():
        module.register_forward_pre_hook(lambda _, given, name=name: seen.update({name: given}))
    with torch.no_grad():
        model(torch.tensor(runs))
    return seen


def assert_follows(importance, rows, tolerance):
    squares = rows.flatten(0, -2).square().mean(0).numpy()
    np.testing.assert_allclose(importance, squares / squares.mean(), rtol=tolerance, atol=tolerance)


def test_importance_is_the_mean_square_of_the_inputs(tmp_path):
    model, runs = save_tiny(tmp_path), [random_tokens(128, seed) for seed in range(2)]
    importance, seen = importance_of(tmp_path, runs), inputs_of(model, runs)
    assert len(importance) == 15
    for (name, _), values in importance.items():
        assert_follows(values, seen[name][0], 0.025)


def test_each_expert_has_its_own(tmp_path):
    model = save_tiny(tmp_path, "qwen3_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=64)
    runs = [random_tokens(512, seed) for seed in range(4)]
    importance, seen = importance_of(tmp_path, runs), inputs_of(model, runs)
    rows, chosen, _ = seen["model.layers.1.mlp.experts"]
    for expert in range(4):
        name, own = f"model.layers.1.mlp.experts.{expert}", rows[(chosen == expert).any(-1)]
        gates, ups = (own @ model.model.layers[1].mlp.experts.gate_up_proj[expert].detach().T).chunk(2, -1)
        assert_follows(importance[f"{name}.up_proj", expert], own, 0.05)
        assert_follows(importance[f"{name}.down_proj", expert], torch.nn.functional.silu(gates) * ups, 0.07)


def test_an_expert_that_is_never_routed_falls_back(tmp_path):
    model = save_tiny(tmp_path, "qwen3_moe", num_experts=16, num_experts_per_tok=1, moe_intermediate_size=64)
    runs = [random_tokens(8)]
    importance = importance_of(tmp_path, runs)
    rows, chosen, _ = inputs_of(model, runs)["model.layers.0.mlp.experts"]
    idle = min(set(range(16)) - set(chosen.flatten().tolist()))
    assert_follows(importance[f"model.layers.0.mlp.experts.{idle}.gate_proj", idle], rows, 0.025)
    assert (importance[f"model.layers.0.mlp.experts.{idle}.down_proj", idle] == 1).all()


def test_importance_follows_columns_that_gguf_reorders(tmp_path):
    model = save_wide(tmp_path, "qwen3_5_text")
    weights = model.state_dict()
    quiet = np.random.default_rng(0).random(256) < 0.92  # DeltaNet's gate all but silences these columns
    weights["model.layers.0.linear_attn.in_proj_z.weight"][quiet] *= 0.01
    model.save_pretrained(tmp_path)
    (tmp_path / "text").write_text(TEXT)
    name, errors = "model.layers.0.linear_attn.out_proj.weight", []
    for calibration in (None, tmp_path / "text"):
        path = convert(tmp_path, "q4_k", tmp_path / "out.gguf", calibration=calibration)
        errors.append(
            np.square(open_checkpoint(str(path)).weights[name].floats() - weights[name].numpy())[:, ~quiet].sum()
        )
    assert errors[1] < 0.7 * errors[0]
