"""Prompts, pixels and logprobs against transformers."""

import copy
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.pixtral.image_processing_pil_pixtral import (
    PixtralImageProcessorPil,
    get_resize_output_image_size,
)
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil, smart_resize

import stoker
from stoker.chat.images.encoder import Encoder, ProcessEncoder
from stoker.chat.images.outline import outline_tower
from stoker.checkpoint.open import open_checkpoint
from stoker.checkpoint.tower import stored_tower
from stoker.config import Config
from stoker.errors import RequestError
from stoker.models.settings import Settings
from stoker.models.vision import TOWERS, tower_of
from tests.chat.images.towers import (
    SETTINGS,
    SMOLVLM,
    Oracle,
    picture,
    question,
    save_pixtral,
    save_qwen,
    save_smol,
    template,
)
from tests.support import shared
from tests.tiny import TEMPLATE

SAMPLING = {"max_tokens": 6, "logprobs": 5, "seed": 0, "temperature": 1.0, "ignore_eos": True}
SAMPLING["logit_bias"] = dict.fromkeys(range(256, 300), -100)  # transformers would want an image for its token
UNLIMITED = 1 << 20
FAMILIES = ["qwen", "smol", "gemma", "pixtral", "llama4", "gemma4_e2b", "gemma4_26b", "gemma4_12b"]


def conversations():
    first = [question(picture(70, 41), "What is this?")]
    yield first
    yield [*first, question("A", role="assistant"), question("And", picture(9, 200, 1), picture(33, 33, 2), "these?")]
    yield [question("Only", picture(300, 170, 3))]


def assert_matches(oracle, **settings):
    if oracle.model.config.model_type.startswith("gemma4"):
        settings["max_num_batched_tokens"] = 70
    with stoker.LLM(oracle.folder, **SETTINGS | settings) as llm:
        errors = [oracle.worst_error(each, llm.chat(each, prompt_logprobs=0, **SAMPLING)) for each in conversations()]
        # Again in one batch, from the prefix cache.
        results = llm.chat(list(conversations()), **SAMPLING)
    assert all(result.cached_tokens for result in results)
    errors += map(oracle.worst_error, conversations(), results)
    print("worst error", max(errors))
    assert max(errors) < 1e-4


@pytest.mark.parametrize("family", FAMILIES)
def test_logprobs_match(request, family):
    assert_matches(request.getfixturevalue(family))


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_logprobs_match_on_the_torch_back_end(device, request, family):
    settings = {"backend": "torch", "device": device, "dtype": "float32", "vision_device": device}
    assert_matches(request.getfixturevalue(family), **settings)


@pytest.mark.slow
@pytest.mark.parametrize(("save", "model_type"), [(save_qwen, "qwen3_5_moe"), (save_smol, "smolvlm")])
def test_related_families_match_with_speculation(tmp_path, save, model_type):
    assert_matches(save(tmp_path, model_type), draft="ngram")


@pytest.mark.slow
def test_logprobs_match_across_two_ranks(qwen):
    assert_matches(qwen, tensor_parallel_size=2, device="cpu")


@pytest.mark.slow
@pytest.mark.parametrize(("triton", "dtype", "tolerance"), [("1", "float16", 2e-3), ("0", "bfloat16", 2e-2)])
def test_the_tower_with_a_gpus_kernels_and_types(qwen, monkeypatch, triton, dtype, tolerance):
    """Triton's run in its interpreter. No width of this tower is a power of two."""
    monkeypatch.setenv("TRITON_INTERPRET", triton)
    checkpoint, piece = open_checkpoint(str(qwen.folder)), np.asarray(picture(40, 24))
    expected = Encoder(outline_tower(Config(model="m"), checkpoint)).encode(piece, lambda: None)
    on_torch = ProcessEncoder(outline_tower(Config(model="m", backend="torch", dtype=dtype), checkpoint))
    error = np.linalg.norm(on_torch.encode(piece, lambda: None) - expected) / np.linalg.norm(expected)
    print(dtype, "relative error", error)
    assert error < tolerance


def test_gemmas_results_do_not_depend_on_company_or_the_size_of_a_step(gemma):
    with stoker.LLM(gemma.folder, **SETTINGS | {"max_num_batched_tokens": 512}) as llm:
        alone = [llm.chat(each, **SAMPLING).choices for each in conversations()]
    with stoker.LLM(gemma.folder, draft="ngram", **SETTINGS | {"max_num_batched_tokens": 36}) as llm:
        assert [each.choices for each in llm.chat(list(conversations()), **SAMPLING)] == alone


def test_gemma_refuses_images_that_do_not_fit_in_a_step(gemma):
    with stoker.LLM(gemma.folder, **SETTINGS | {"max_num_batched_tokens": 35}) as llm:
        assert llm.chat([question("Hello")], max_tokens=1).choices
        with pytest.raises(RequestError, match="--max-num-batched-tokens must be at least 36"):
            llm.chat(next(conversations()))


def test_a_template_that_knows_no_images_gives_the_same_prompt(qwen, seeing, tmp_path):
    (plain := tmp_path / "plain.jinja").write_text(TEMPLATE)
    messages = list(conversations())[1]
    with stoker.LLM(qwen.folder, chat_template=plain, **SETTINGS) as llm:
        assert llm.chat(messages, **SAMPLING).choices == seeing.chat(messages, **SAMPLING).choices


def test_a_template_that_reads_only_parts_keeps_plain_text(smol):
    assert "m.content }}" not in template("<image>", takes_text=False) == smol.tokenizer.chat_template
    with stoker.LLM(smol.folder, **SETTINGS) as llm:
        result = llm.chat([{"role": "user", "content": "Hello"}], max_tokens=1)
        assert llm.detokenize(result.prompt_token_ids) == "<s>user: Hello</s><s>assistant:"


def test_qwens_own_template(qwen):
    path, call = shared("data/templates/Qwen3.5-4B.jinja"), {"function": {"name": "look", "arguments": {}}, "id": "a"}
    messages = [
        question(picture(40, 40), "What is this?"),
        {"role": "assistant", "content": "", "tool_calls": [call]},
        question("Seen:", picture(50, 30, 1), role="tool") | {"tool_call_id": "a"},
    ]
    oracle = Oracle(qwen.folder, qwen.model, type(qwen.tokenizer).from_pretrained(qwen.folder), qwen.processor)
    oracle.tokenizer.chat_template = path.read_text()
    with stoker.LLM(qwen.folder, chat_template=path, **SETTINGS) as llm:
        assert oracle.worst_error(messages, llm.chat(messages, **SAMPLING)) < 1e-4


@pytest.mark.parametrize("name", ["Mistral-Small-3.2-24B-Instruct-2506", "mistralai-Ministral-3-14B-Reasoning-2512"])
def test_mistrals_own_templates(tmp_path, name):
    """The second puts an image before the text that it follows."""
    path, oracle = shared(f"data/templates/{name}.jinja"), save_pixtral(tmp_path, "gelu", bias=True)
    oracle.tokenizer.chat_template, oracle.tokenizer.bos_token = path.read_text(), "<s>"
    with stoker.LLM(tmp_path, chat_template=path, **SETTINGS) as llm:
        for parts in (("What?", picture(40, 30)), (picture(9, 9), "And?"), ("A", picture(20, 9), picture(9, 20))):
            messages = [{"role": "system", "content": "Look."}, question(*parts)]
            assert oracle.worst_error(messages, llm.chat(messages, **SAMPLING)) < 1e-4


def test_gemma4s_own_template(gemma4_e2b):
    path, tokenizer = shared("data/templates/google-gemma-4-31B-it.jinja"), copy.deepcopy(gemma4_e2b.tokenizer)
    tokenizer.chat_template, tokenizer.bos_token = path.read_text(), "<s>"
    oracle, messages = replace(gemma4_e2b, tokenizer=tokenizer), [question("What is", picture(40, 30), "here?")]
    with stoker.LLM(oracle.folder, chat_template=path, **SETTINGS) as llm:
        assert oracle.worst_error(messages, llm.chat(messages, **SAMPLING)) < 1e-4


def tower_like(model_type, vision, processor, **config):
    config |= {"vision_config": vision, "text_config": {"hidden_size": 8}}
    return TOWERS[model_type](
        Settings(config), Settings(processor if isinstance(processor, dict) else json.loads(processor.to_json_string()))
    )


def random_sizes():
    sizes = np.exp(np.random.default_rng(0).uniform(0, 8.5, (600, 2))).astype(int).tolist()
    return [size for size in sizes if max(size) <= 200 * min(size)]


def test_qwen_sizes_match_and_keep_within_a_limit():
    limits = {"shortest_edge": 65536, "longest_edge": 4194304}
    tower = tower_like("qwen3_5", {}, Qwen2VLImageProcessorPil(patch_size=16, size=limits))
    for width, height in random_sizes():
        assert tower.lay_out(width, height, UNLIMITED).sizes[0][::-1] == smart_resize(
            height, width, 32, *limits.values()
        )
        assert all(1 <= tower.lay_out(width, height, most).piece_tokens <= most for most in (1, 7, 64, 300))


def test_smolvlm_tile_counts_match_and_keep_within_a_limit():
    processor = Idefics3ImageProcessorPil(size={"longest_edge": 2048}, max_image_size={"longest_edge": 512})
    tower = tower_like("idefics3", {"image_size": 512, "patch_size": 16}, processor, scale_factor=4)
    for width, height in random_sizes():
        assert tower.lay_out(width, height, UNLIMITED).pieces == processor.get_number_of_image_patches(height, width)[0]
        assert all(tower.lay_out(width, height, most).pieces <= max(1, most // 64) for most in (1, 64, 200, 700))
    assert [tower.lay_out(800, 600, most).pieces for most in (64, 320, 640, 1088)] == [1, 5, 10, 13]


@pytest.mark.parametrize("model_type", ["gemma4", "gemma4_unified"])
def test_gemma4_sizes_match_and_keep_within_a_limit(model_type):
    tower = tower_like(model_type, {}, {})
    for width, height in [*random_sizes(), (3000, 7), (1, 290), (48, 48)]:
        for most, budget in ((UNLIMITED, 280), (70, 70)):
            expected = get_aspect_ratio_preserving_size(height, width, 16, 9 * budget, 3)
            assert tower.lay_out(width, height, most).sizes[0][::-1] == expected
        assert all(1 <= tower.lay_out(width, height, most).piece_tokens <= most for most in (1, 7, 64))


def test_pixtral_sizes_match_and_keep_within_a_limit():
    tower = tower_like("mistral3", {"patch_size": 14}, PixtralImageProcessorPil(size={"longest_edge": 1540}))
    for width, height in random_sizes():
        expected = get_resize_output_image_size(np.empty((3, height, width), bool), 1540, 28, "channels_first")
        assert tower.lay_out(width, height, UNLIMITED).sizes[0][::-1] == expected
        assert all(1 <= tower.lay_out(width, height, most).piece_tokens <= most for most in (1, 7, 64, 300))


# From transformers 5.27's Llama4ImageProcessor, with torchvision: the rows and columns, and each tile's mean.
LLAMA4_TILES = {
    (100, 37): (1, 1, [-0.6875]),
    (640, 480): (2, 2, [-0.1552, -0.3217, -0.5975, -0.6243, -0.1539]),
    (337, 900): (3, 2, [-0.1876, -0.9975, -0.1989, -0.9977, -0.3489, -0.9975, -0.1543]),
    (3000, 410): (
        2,
        8,
        [
            -0.0706,
            -0.0773,
            -0.1156,
            -0.2232,
            -0.276,
            -0.251,
            -0.1827,
            -0.1317,
            -0.9313,
            -0.9232,
            -0.9117,
            -0.9054,
            -0.9115,
            -0.9221,
            -0.8984,
            -0.8771,
            -0.1541,
        ],
    ),
}


@pytest.mark.parametrize("size", LLAMA4_TILES)
def test_llama4_tiles_match_the_record_and_keep_within_a_limit(size):
    tower, (rows, columns, means) = tower_like("llama4", {"image_size": 336}, {}), LLAMA4_TILES[size]
    layout = tower.lay_out(*size, UNLIMITED)
    assert layout.sizes[1] == (336 * columns, 336 * rows)
    ours = [tower.patches(tile)[0].mean() for tile in tower.pieces(picture(*size), layout)]
    np.testing.assert_allclose(ours, means, atol=5e-4)
    assert all(tower.lay_out(*size, most).pieces <= max(1, most // 144) for most in (1, 300, 432, 2048))


@pytest.fixture(scope="module")
def real():
    folder = Path(snapshot_download(SMOLVLM, allow_patterns=["*.json", "*.safetensors"]))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    images = Idefics3ImageProcessorPil.from_pretrained(folder)
    return Oracle(folder, None, tokenizer, transformers.Idefics3Processor(images, tokenizer, image_seq_len=64))


@pytest.mark.slow
@pytest.mark.parametrize("size", [(640, 480), (333, 1001), (2500, 2500), (3000, 17), (1, 1)])
def test_smolvlm_gets_the_same_pixels_and_text_at_full_size(real, size):
    tower, image = tower_of(stored_tower(open_checkpoint(str(real.folder)))), picture(*size)
    layout = tower.lay_out(*size, UNLIMITED)
    expected = real.processor(images=[[image]], text="<image>", return_tensors="pt")
    assert layout.text == real.tokenizer.decode(expected["input_ids"][0])
    for piece, pixels in zip(tower.pieces(image, layout), expected["pixel_values"][0], strict=True):
        patches, (rows, columns) = tower.patches(piece)
        theirs = pixels.unfold(1, 16, 16).unfold(2, 16, 16).permute(1, 2, 0, 3, 4).flatten(2).numpy()
        assert np.array_equal(patches, theirs[rows, columns])


@pytest.mark.slow
def test_smolvlm_matches_with_its_real_weights(real):
    real.model = transformers.AutoModelForImageTextToText.from_pretrained(real.folder, dtype=torch.float32)
    # A tile costs 200 GFLOP. Within 192 tokens a square image has one, and a long one has two and the whole.
    with stoker.LLM(SMOLVLM, max_image_tokens=192, kv_cache_dtype="f32") as llm:
        for size, edge in (((300, 280), 512), ((900, 350), 1024), ((120, 500), 1024)):
            messages = [question(picture(*size), "Describe this image.")]
            result = llm.chat(messages, max_tokens=8, logprobs=5, temperature=0)
            real.processor.image_processor.size["longest_edge"] = edge
            print(size, "worst error", error := real.worst_error(messages, result), repr(result.text))
            assert error < 2e-4
