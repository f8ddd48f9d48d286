"""`--quant`, and the policy that it shares with `stoker quantize`."""

import numpy as np
import pytest
from typer.testing import CliRunner

from stoker.cli import app
from stoker.config import Config
from stoker.llm.bundle import open_program
from tests.tiny import oracle_logprobs, random_tokens, save_tiny
from tests.tools.quantize.samples import TARGETS, TEXT, convert, our_logits, relative_error, save_wide

TOKENS = random_tokens(40)
ERRORS = {"q8_0": 0.03, "q6_k": 0.07, "q5_k": 0.12, "q4_k": 0.22, "q4_0": 0.3, "nvfp4": 0.3}


def formats(model, quant=None):
    _, program = open_program(Config(model=str(model), quant=quant))
    return {each.name.removeprefix("model.layers."): each.weight.format.name for each in program.projections()}


@pytest.mark.parametrize("to", TARGETS)
def test_gives_the_model_that_the_command_writes(wide, tmp_path, to):
    folder, model = wide
    path = convert(folder, to, tmp_path / "out.gguf")
    assert formats(folder, to) == formats(path)
    logits = our_logits(folder, TOKENS, quant=to)
    assert np.array_equal(logits, our_logits(path, TOKENS))
    assert 0.005 < relative_error(logits, oracle_logprobs(model, TOKENS)) < ERRORS[to]


def test_policy_for_a_dense_model(wide):
    chosen = formats(wide[0], "q4k")
    finer = {name: format for name, format in chosen.items() if format != "Q4_K"}
    assert finer == {"lm_head": "Q6_K"} | {
        f"{i}.{name}_proj": "Q5_K" for i in (0, 1) for name in ("self_attn.v", "mlp.down")
    }
    assert set(formats(wide[0], "8").values()) == {"Q8_0"}


def test_policy_for_experts_and_a_tied_head(tmp_path):
    save_wide(tmp_path, "granitemoe", tie_word_embeddings=True)
    chosen = formats(tmp_path, "q4_k")
    assert chosen["0.block_sparse_moe.router.layer"] == "F32"
    assert chosen["0.block_sparse_moe.input_linear.weight"] == "Q4_K"
    assert {chosen[f"{i}.block_sparse_moe.output_linear.weight"] for i in (0, 1)} == {"Q4_K", "Q5_K"}
    assert chosen["0.self_attn.q_proj"] == chosen["lm_head"] == "Q6_K"
    projections = open_program(Config(model=str(tmp_path), quant="q4_k"))[1].projections()
    assert projections[0].weight is projections[-1].weight


def test_narrow_rows_fall_back_and_one_line_says_so(tmp_path, caplog):
    save_tiny(tmp_path, intermediate_size=80)
    chosen = formats(tmp_path, "q4_k")
    names = "0.self_attn.q_proj", "0.self_attn.v_proj", "lm_head", "0.mlp.down_proj"
    assert [chosen[name] for name in names] == ["Q4_0", "Q5_0", "Q8_0", "F32"]
    (line,) = caplog.messages
    assert line.endswith("11 from Q4_K to Q4_0, 2 from Q5_K to Q5_0, 2 from Q5_K to F32, 1 from Q6_K to Q8_0.")


def test_quantised_sources_are_reported(wide, tmp_path, caplog):
    path = convert(wide[0], "q5_k", tmp_path / "out.gguf")
    caplog.clear()
    assert formats(path, "q8_0") == formats(path)
    formats(path, "q4_0")
    nothing, again = caplog.messages
    assert "nothing was quantised" in nothing
    assert again.startswith("Quantising Q5_K, Q6_K again")


def test_isq_is_quant(wide, tmp_path):
    (tmp_path / "text").write_text(TEXT)
    command = ["bench", "quality", str(wide[0]), "--text", str(tmp_path / "text"), "--chunks", "1", "--threads", "1"]
    stored, quant, isq = (
        CliRunner().invoke(app, command + flag).stdout for flag in ([], ["--quant", "q5_k"], ["--isq", "5"])
    )
    assert stored != quant == isq != ""
