import tempfile
from contextlib import contextmanager
from pathlib import Path

import openai
import pytest
import torch
import transformers

from tests.checkpoint.quantized import mixed_qwen
from tests.checkpoint.quantized.test_models import logprob_errors
from tests.cli.test_commands import started
from tests.process import memory
from tests.server.harness import HELLO

MIB = 1 << 20
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write(folder, sizes, *, decode=False):
    mixed_qwen.write_tokenizer(folder, sizes["vocab_size"], CHATML)
    return mixed_qwen.write_settings(folder, sizes), mixed_qwen.write_weights(folder, sizes, decode=decode)


@contextmanager
def chatting(folder):
    """The process of a server that has answered two turns."""
    with (
        started("serve", str(folder), "--port", "0", until=r"Ready.*(http://\S+)") as (process, ready),
        openai.OpenAI(base_url=ready[1], api_key="none", max_retries=0) as client,
    ):
        for messages in (
            HELLO,
            [*HELLO, {"role": "assistant", "content": "Hi"}, {"role": "user", "content": "Go " * 600}],
        ):
            reply = client.chat.completions.create(
                model=str(folder), messages=messages, max_tokens=16, seed=0, extra_body={"ignore_eos": True}
            )
            assert (reply.usage.completion_tokens, bool(reply.choices[0].message.content)) == (16, True)
        assert reply.usage.prompt_tokens_details.cached_tokens > 0
        yield process


def test_a_small_one_matches_transformers_and_serves_chat(tmp_path):
    text, decoded = write(tmp_path, mixed_qwen.SMALL, decode=True)
    weights = {name.replace("language_model.", ""): values for name, values in decoded.items()}
    model, found = transformers.Qwen3_5MoeForCausalLM.from_pretrained(
        None,
        config=transformers.AutoConfig.for_model(**text),
        state_dict=weights,
        dtype=torch.float32,
        output_loading_info=True,
    )
    assert not found["missing_keys"]
    assert logprob_errors(tmp_path, model).mean() < 0.04
    with chatting(tmp_path) as process:
        assert process.poll() is None


@pytest.mark.slow
def test_one_of_the_real_widths_is_served_in_little_more_than_its_size():
    with tempfile.TemporaryDirectory() as name:  # pytest would keep its 3 GB
        write(folder := Path(name), mixed_qwen.REAL)
        size = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
        with chatting(folder) as process:
            peak = memory(process, "VmHWM")
    print(f"files {size / MIB:.0f} MiB, peak resident {peak / MIB:.0f} MiB")
    assert peak <= 1.15 * size + 250 * MIB
