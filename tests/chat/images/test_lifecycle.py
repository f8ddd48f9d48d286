"""Caches, memory, and the tower's life."""

import os
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import safetensors.numpy
import transformers

import stoker
from stoker.chat.images.encoder import Encoder
from stoker.chat.reading import read_conversation
from stoker.config import Config
from stoker.errors import ConfigError, EngineError, RequestError
from stoker.llm.bundle import open_bundle
from stoker.llm.generation import generate
from stoker.models.vision import TOWERS
from stoker.planning.hardware import Gpu, Hardware
from stoker.planning.planner import plan_model, warnings_of
from tests.chat.images.towers import SETTINGS, file_of, picture, question
from tests.models.families import SMALL
from tests.models.test_layouts import WRAPPED
from tests.server.harness import PATIENCE
from tests.tiny import SHAPE, save_tokenizer

GREEDY = {"max_tokens": 3, "logprobs": 2, "temperature": 0, "ignore_eos": True}
GIB = 1 << 30


def ask(llm, *parts, **options):
    return llm.chat([question(*parts)], **GREEDY | options)


@pytest.mark.parametrize("family", ["qwen", "smol"])
def test_two_images_share_nothing_and_a_follow_up_encodes_nothing(request, family, encodings):
    folder, first = request.getfixturevalue(family).folder, picture(64, 64)
    (second := first.copy()).putpixel((63, 63), (255, 255, 255))  # the last pixel, of the last piece
    with stoker.LLM(folder, prefix_cache=False, **SETTINGS) as llm:
        cold = ask(llm, second, "What?")
    with stoker.LLM(folder, **SETTINGS) as llm:
        assert llm._model.vision._encoder is None
        one, two = ask(llm, first, "What?"), ask(llm, second, "What?")
        start = one.prompt_token_ids.index(llm.tokenize(llm._model.vision.tower.token)[0])
        assert one.prompt_token_ids == two.prompt_token_ids and two.cached_tokens <= start
        assert one.choices != two.choices == cold.choices

        encodings.clear()
        later = llm.chat([question(first, "What?"), one.choices[0].message, question("Why?")], **GREEDY)
        assert later.cached_tokens >= len(one.prompt_token_ids) - 1
        assert ask(llm, "Elsewhere", first, first).cached_tokens <= start and not encodings


def test_the_cache_of_encoded_images_is_bounded(qwen, encodings):
    images = [picture(32, 32, seed) for seed in range(3)]
    with stoker.LLM(qwen.folder, image_cache_memory=2 * 16 * 96 * 4, **SETTINGS) as llm:
        counts = []
        for index in (0, 1, 0, 2, 0, 1):
            ask(llm, images[index])
            counts.append(len(encodings))
        assert counts == [1, 2, 2, 3, 3, 4]
        assert ask(llm, picture(96, 96), *images).choices and len(encodings) == 6  # one too large to keep, and one gone


def test_the_cost_of_an_image_can_be_bounded(qwen, seeing):
    def image_tokens(llm):
        return ask(llm, picture(400, 200)).prompt_token_ids.count(qwen.model.config.image_token_id)

    with stoker.LLM(qwen.folder, max_image_tokens=20, max_images=2, max_model_len=64) as llm:
        assert (image_tokens(llm), image_tokens(seeing)) == (18, 128)
        with pytest.raises(RequestError, match=r"content\[2\]: the conversation has over 2 images"):
            ask(llm, *[picture(8, 8)] * 3)
        with pytest.raises(RequestError, match="prompt is too long"):
            ask(llm, picture(400, 200, 1), picture(400, 200, 2), "More words")


def test_python_takes_paths_bytes_and_pillow_images(seeing, tmp_path):
    (image := picture(20, 30)).save(path := tmp_path / "a.png")
    assert ask(seeing, image).choices == ask(seeing, path).choices == ask(seeing, file_of(image)).choices
    with pytest.raises(RequestError, match="--allowed-image-folder"):
        seeing.chat([{"role": "user", "content": [{"type": "image", "image": str(path)}]}])


def test_best_of_encodes_once(seeing, encodings):
    result = ask(seeing, picture(21, 21), best_of=3, temperature=1.0, seed=0)
    samples = ask(seeing, picture(21, 21), n=3, temperature=1.0, seed=0).choices
    assert len(encodings) == 1 and result.choices[0].token_ids in [each.token_ids for each in samples]


def test_only_an_image_can_make_image_tokens(qwen, seeing):
    tokens = ask(seeing, "<|image_pad|>", picture(32, 32), "<|image_pad|>").prompt_token_ids
    assert tokens.count(qwen.model.config.image_token_id) == 16


def test_text_only(qwen):
    with stoker.LLM(qwen.folder, text_only=True) as llm:
        assert ask(llm, "Hello").choices
        with pytest.raises(RequestError, match="because it was loaded with --text-only"):
            ask(llm, picture(8, 8))


@pytest.mark.parametrize(
    ("wrapper", "why"), [("mistral3", "not run the vision tower of mistral3"), ("gemma3", "no preprocessor_config")]
)
def test_a_tower_that_cannot_be_run(tmp_path, monkeypatch, wrapper, why):
    monkeypatch.delitem(TOWERS, "mistral3")
    model_type, tower = WRAPPED[wrapper]
    text = {"model_type": model_type} | SHAPE | SMALL[model_type]
    config = transformers.AutoConfig.for_model(wrapper, text_config=text, vision_config=dict(tower))
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path)
    save_tokenizer(tmp_path)
    with stoker.LLM(tmp_path) as llm, pytest.raises(RequestError, match=why):
        ask(llm, picture(8, 8))


def test_a_broken_or_replaced_tower_fails_only_requests_with_images(qwen, tmp_path):
    path = shutil.copytree(qwen.folder, tmp_path / "model") / "model.safetensors"
    tensors = safetensors.numpy.load_file(path)
    with stoker.LLM(path.parent) as llm:
        os.utime(path, (0, 0))
        with pytest.raises(EngineError, match="files have changed since it was loaded"):
            ask(llm, picture(8, 8))
    del tensors["model.visual.merger.norm.bias"]
    safetensors.numpy.save_file(tensors, path)
    with stoker.LLM(path.parent) as llm:
        with pytest.raises(EngineError, match=r"visual\.merger\.norm\.bias is missing"):
            ask(llm, picture(8, 8))
        assert ask(llm, "Hello").choices


def test_other_work_goes_on_during_encoding_and_closing_ends_it(qwen, monkeypatch):
    begun, go, encode = threading.Event(), threading.Event(), Encoder.encode

    def held(self, piece, check):
        begun.set()
        go.wait(PATIENCE)
        return encode(self, piece, check)

    with ThreadPoolExecutor(1) as background, stoker.LLM(qwen.folder) as llm:
        ask(llm, known := picture(8, 8))
        monkeypatch.setattr(Encoder, "encode", held)
        waiting = background.submit(ask, llm, picture(9, 9))
        assert begun.wait(PATIENCE) and ask(llm, "Hello").choices and ask(llm, known, "Again").choices
        llm.close()
        go.set()
        assert isinstance(waiting.exception(PATIENCE), EngineError)


def test_memory_is_set_aside(qwen):
    config = Config(model=str(qwen.folder), max_model_len=2048)

    def plan(hardware, **settings):
        return plan_model(open_bundle(replace(config, **settings)).outline, hardware)

    host = Hardware(GIB, GIB, 2)
    seeing, blind = plan(host), plan(host, text_only=True)
    assert seeing.budgets[0].items["vision"] > config.image_cache_memory and seeing.budgets[0].free == GIB
    assert seeing.placement.memory.cache_bytes < blind.placement.memory.cache_bytes and not blind.images

    with_gpu = Hardware(16 * GIB, 16 * GIB, 2, (Gpu("cuda:0", 8 * GIB, 8 * GIB),))
    on_host, on_gpu = (plan(with_gpu, vision_device=device).budgets[0] for device in ("cpu", "cuda"))
    assert on_host.device == "cuda:0" and on_host.items["vision"] == 0 < on_gpu.items["vision"]

    cramped = plan(Hardware(GIB // 5, GIB, 2))
    assert seeing.images and not cramped.images
    assert "images are refused, for want of" in warnings_of(config, cramped)[0]


def test_a_missing_device_is_reported_at_the_start(qwen):
    with pytest.raises(ConfigError, match=r"vision_device: .*cuda:99"):
        stoker.LLM(qwen.folder, vision_device="cuda:99")


@pytest.mark.slow
def test_a_tower_whose_process_dies_is_started_again(qwen):
    with stoker.LLM(qwen.folder, backend="torch", device="cpu") as llm:
        ask(llm, picture(8, 8))
        service = llm._model.vision._encoder._service
        os.kill((first := service.children[-1]).pid, signal.SIGKILL)
        assert ask(llm, picture(9, 9)).choices
        second = service.children[-1]
        del service
    assert first is not second
    assert second.ended.is_set()


@pytest.mark.slow
def test_images_need_no_torch_and_text_needs_no_pillow(qwen, tmp_path):
    picture(8, 8).save(tmp_path / "a.png")
    script = f"""
import sys, pathlib, stoker, stoker.server.web
llm = stoker.LLM({str(qwen.folder)!r})
llm.chat([{{"role": "user", "content": "Hello"}}], max_tokens=1)
assert "PIL" not in sys.modules
llm.chat([{{"role": "user", "content": [{{"type": "image", "image": pathlib.Path("a.png")}}]}}], max_tokens=1)
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_tenants_share_no_encoded_image(seeing, encodings):
    conversation = read_conversation([question(picture(23, 23))], images=True)
    counts = []
    for salt in ("one", "two", "one"):
        model = seeing._model.salted(salt)
        generate(model, model.chat_request(conversation, stoker.SamplingParams(max_tokens=1))).run()
        counts.append(len(encodings))
    assert counts == [1, 2, 2]
