"""Images from GGUF: projectors as llama.cpp's converter writes them, and as `stoker quantize` does."""

import json
import os
import re
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np
import pytest
import safetensors.numpy
from huggingface_hub import snapshot_download

import stoker
from stoker.chat.images.encoder import Encoder
from stoker.chat.images.outline import outline_tower
from stoker.checkpoint.gguf.model import open_gguf
from stoker.checkpoint.identity import Identity, find_identity
from stoker.checkpoint.open import open_checkpoint
from stoker.checkpoint.selection import files_of, find_projector
from stoker.checkpoint.tower import stored_tower
from stoker.config import Config
from stoker.errors import ConfigError, RequestError
from stoker.fleet.pipeline.preparing import validate
from stoker.models.vision.gemma4 import Gemma4Images
from stoker.tools.quantize.projector import plan_projector
from tests.chat.images.towers import (
    GEMMA4_SIZES,
    SETTINGS,
    SMOLVLM,
    picture,
    question,
    save_llama4,
    save_qwen,
    save_smol,
)
from tests.checkpoint.stores.test_real_ollama import ollama
from tests.support import llama_cpp
from tests.tools.quantize.samples import convert

FAMILIES = ["qwen", "smol", "gemma", "pixtral", "llama4"]
SAMPLING = {"max_tokens": 4, "logprobs": 5, "temperature": 0, "ignore_eos": True}
_SIGLIP = {"embedding_length": 32, "feed_forward_length": 40}
# By hand, after llama.cpp's converter.
PUBLISHED = {
    "qwen": ("qwen3vl_merger", {"embedding_length": 48, "image_size": 24, "spatial_merge_size": 2}),
    "smol": ("idefics3", _SIGLIP | {"image_size": 32, "projector.scale_factor": 2, "preproc_image_size": 96}),
    "gemma": ("gemma3", _SIGLIP | {"image_size": 48, "projector.scale_factor": 2}),
    "pixtral": ("pixtral", _SIGLIP | {"image_size": 80, "spatial_merge_size": 2}),
    "llama4": ("llama4", _SIGLIP | {"image_size": 24, "projector.scale_factor": 2}),
}
_UNIFIED = {"patch_ln1": "v.patch_norm.1", "patch_ln2": "v.patch_norm.2", "pos_norm": "v.patch_norm.3"}
_UNIFIED |= {"patch_dense": "v.patch_embd", "pos_embedding": "v.position_embd"}
_MERGER = {
    "mm.model.fc": "mm.model.fc",
    "visual.merger.norm": "v.post_ln",
    "visual.merger.linear_fc1": "mm.0",
    "visual.merger.linear_fc2": "mm.2",
}


@pytest.fixture(scope="module")
def pairs(tmp_path_factory, smol, gemma, pixtral):
    """Each family's oracle, and its GGUF file. llama.cpp can only have rope's axes take turns."""
    qwen = save_qwen(tmp_path_factory.mktemp("even"), sections=(3, 3, 2))
    llama4 = save_llama4(tmp_path_factory.mktemp("usual"), attention_chunk_size=8192, floor_scale=8192)
    return {
        name: (oracle, convert(oracle.folder, "q8_0", tmp_path_factory.mktemp("pair") / "model.gguf"))
        for name, oracle in zip(FAMILIES, (qwen, smol, gemma, pixtral, llama4), strict=True)
    }


def alone(model, folder, name="model.gguf"):
    folder.mkdir(exist_ok=True)
    return Path(shutil.copy(model, folder / name))


def nested(name):
    return re.sub(r"_tower\.(vision_model\.)?", "_tower.vision_model.", name)


def published_tensors(oracle):
    """Named by the `gguf` package's own table."""
    table, tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 3), {}
    stored, family = safetensors.numpy.load_file(oracle.folder / "model.safetensors"), oracle.model.config.model_type
    for name, values in stored.items():
        if family == "mistral3" and re.match(r"vision_tower.*[qk]_proj", name):
            values = values.reshape(2, 2, 8, 32).swapaxes(1, 2).reshape(32, 32)
        if family == "mistral3" and "embed_tokens" in name:
            tensors["v.token_embd.img_break"] = values[oracle.tokenizer.vocab["[IMG_BREAK]"]]
        if family == "llama4":
            name = name.replace("_vlm", "_vlm.weight").replace("multi_modal_projector.linear_1", "mm.model.fc")
        name = name.replace("model.visual.", "visual.").replace("projection_weight", "projection.weight")
        if family == "gemma3":
            name = nested(name)
        if name == "vision_model.class_embedding":
            tensors[table.get_name(name)] = values
        module, _, role = name.rpartition(".")
        if module := _MERGER.get(module) or table.get_name(module):
            tensors[f"{module}.{role}"] = values + 1 if module == "mm.soft_emb_norm" else values
    if (kernel := tensors["v.patch_embd.weight"]).ndim == 5:
        tensors["v.patch_embd.weight"], tensors["v.patch_embd.weight.1"] = kernel[:, :, 0], kernel[:, :, 1]
    return tensors


def publish(path, family, oracle, tensors=None, **changes):
    (kind, sizes), writer = PUBLISHED[family], gguf.GGUFWriter(path, changes.pop("architecture", "clip"))
    writer.add_clip_projector_type(changes.pop("kind", kind))
    (writer.add_vision_use_silu if family == "pixtral" else writer.add_vision_use_gelu)(changes.pop("gelu", True))
    writer.add_vision_attention_layernorm_eps(1e-6)
    images = stored_tower(open_checkpoint(str(oracle.folder))).processor
    writer.add_vision_image_mean(images.get("image_mean", [0.5] * 3))
    writer.add_vision_image_std(images.get("image_std", [0.5] * 3))
    for key, value in (sizes | {"block_count": 2, "attention.head_count": 2, "patch_size": 4} | changes).items():
        writer.add_uint32(f"clip.vision.{key}", value)
    for name, values in (tensors or published_tensors(oracle)).items():
        writer.add_tensor(name, np.ascontiguousarray(values))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def embeddings(checkpoint):
    """The image is within the sizes that Qwen takes as they are, by its own settings and by the usual ones."""
    outline = outline_tower(Config(model="m", max_image_tokens=112), checkpoint)
    assert not isinstance(outline, str), outline
    image, encoder = picture(64, 112), Encoder(outline)
    layout = outline.tower.lay_out(*image.size, 70 if isinstance(outline.tower, Gemma4Images) else 112)
    return np.concatenate([encoder.encode(piece, lambda: None) for piece in outline.tower.pieces(image, layout)])


def assert_same_tower(checkpoint, oracle):
    expected = embeddings(open_checkpoint(str(oracle.folder)))
    np.testing.assert_allclose(embeddings(checkpoint), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_published_projector_is_the_same_tower(pairs, tmp_path, family):
    oracle, model = pairs[family]
    tensors = published_tensors(oracle) | {"a.conv1d.1.weight": np.ones(4, np.float32)}  # audio may share the file
    publish(tmp_path / "mmproj-F16.gguf", family, oracle, tensors)
    assert_same_tower(open_checkpoint(str(alone(model, tmp_path, "Tiny-Q8_0.gguf"))), oracle)


@pytest.mark.parametrize("family", ["smol", "gemma"])
def test_older_files_have_up_and_down_swapped(pairs, tmp_path, family):
    oracle, model = pairs[family]
    tensors = {
        name.replace("ffn_up", "ffn_down") if "ffn_up" in name else name.replace("ffn_down", "ffn_up"): values
        for name, values in published_tensors(oracle).items()
    }
    assert_same_tower(open_gguf(model, "m", projector=publish(tmp_path / "blob", family, oracle, tensors)), oracle)


@pytest.mark.parametrize("family", FAMILIES)
def test_quantize_writes_the_tensors_that_the_converter_does(pairs, family):
    oracle, model = pairs[family]
    written = {each.name: each.data for each in gguf.GGUFReader(model.with_name("mmproj-model.gguf")).tensors}
    expected = published_tensors(oracle)
    if family == "llama4":  # as llama.cpp reads it
        expected = {name.replace("attn_post_norm", "ln2"): values for name, values in expected.items()}
    assert written.keys() == expected.keys()
    assert all(np.array_equal(written[name], expected[name]) for name in expected)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_pair_answers_as_its_folder_does_at_the_same_quantisation(pairs, family):
    oracle, model = pairs[family]
    messages = [question(picture(70, 41), "And", picture(300, 170, 1), "these?")]
    with stoker.LLM(model, **SETTINGS) as ours, stoker.LLM(oracle.folder, quant="q8_0", **SETTINGS) as source:
        got, expected = ours.chat(messages, **SAMPLING), source.chat(messages, **SAMPLING)
    assert (got.prompt_token_ids, got.choices[0].token_ids) == (
        expected.prompt_token_ids,
        expected.choices[0].token_ids,
    )
    logprobs = [[step.logprob for step in each.choices[0].logprobs] for each in (got, expected)]
    np.testing.assert_allclose(*logprobs, atol=0.05)


def with_projector(oracle, path):
    """Its text model, with only the settings that a GGUF file could have."""
    source = open_checkpoint(str(oracle.folder))
    text = {name: value for name, value in source.config["text_config"].items() if "bidirectional" not in name}
    return replace(source, config=text, projector=path)


def gemma4_tensors(oracle):
    """As llama.cpp's converter changes them, and named by the `gguf` package's table where it has them."""
    table, tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 4), {}
    for name, values in safetensors.numpy.load_file(oracle.folder / "model.safetensors").items():
        name = name.replace("model.vision_tower.encoder.", "vision_model.model.").replace(".linear.", ".")
        if name.endswith(("pos_embedding", "_table")):
            name, values = f"{name}.weight", values.swapaxes(0, 1) if "pos_" in name else values
        if "input_proj" in name:
            values = values.reshape(-1, 2, 2, 3).transpose(0, 3, 1, 2)
        if "patch_ln1" in name or "patch_dense.weight" in name:
            values = values[..., np.arange(108).reshape(36, 3).T.ravel()]
        roles = (".weight", ".bias", ".input_min", ".input_max", ".output_min", ".output_max")
        if found := re.fullmatch(r"model\.vision_embedder\.(\w+)(.*)", name):
            tensors[_UNIFIED[found[1]] + found[2]] = values
        elif "language_model" not in name and "lm_head" not in name:
            tensors[table.get_name(name, roles)] = np.atleast_1d(values)
    return tensors


@pytest.mark.parametrize("size", GEMMA4_SIZES)
def test_gemma4s_projectors(request, tmp_path, size):
    oracle = request.getfixturevalue(f"gemma4_{size}")
    source, expected = open_checkpoint(str(oracle.folder)), gemma4_tensors(oracle)
    plan_projector(source).write(path := tmp_path / "mmproj.gguf")
    written = {each.name: each.data for each in gguf.GGUFReader(path).tensors}
    assert written.keys() == expected.keys()
    assert all(np.array_equal(written[name], expected[name]) for name in expected)
    assert_same_tower(pair := with_projector(oracle, path), oracle)
    assert outline_tower(Config(model="m"), pair).tower.bidirectional == (size != "e2b")


def test_a_pair_is_quantised_again_with_its_projector(pairs, tmp_path):
    oracle, model = pairs["qwen"]
    assert_same_tower(open_checkpoint(str(convert(model, "q4_0", tmp_path / "less.gguf"))), oracle)
    with pytest.raises(ConfigError, match="is one of the inputs"):
        convert(model, "q4_0", model.with_name("mmproj-model.gguf"))


def test_gemmas_vocabulary_need_not_have_the_image_token(pairs, tmp_path):
    model = pairs["gemma"][1]
    (without := tmp_path / "model.gguf").write_bytes(model.read_bytes().replace(b"<image_soft_", b"<other_soft_"))
    shutil.copy(model.with_name("mmproj-model.gguf"), tmp_path)
    messages = [question("<pad>", picture(20, 30))]
    with stoker.LLM(model, **SETTINGS) as whole, stoker.LLM(without, **SETTINGS) as cut:
        assert cut.chat(messages, **SAMPLING).choices == whole.chat(messages, **SAMPLING).choices


def test_a_projector_of_the_wrong_width_leaves_a_text_model(pairs, tmp_path, caplog):
    oracle, model = pairs["smol"]
    tensors = published_tensors(oracle)
    tensors["mm.model.fc.weight"] = tensors["mm.model.fc.weight"][:64]
    publish(tmp_path / "mmproj-model.gguf", "smol", oracle, tensors)
    why = "mmproj-model.gguf: is another model's projector: its width is 64, and the model's 96"
    with caplog.at_level("INFO", "stoker"), stoker.LLM(alone(model, tmp_path), **SETTINGS) as llm:
        assert caplog.text.count(why) == 1 and llm.chat([question("Hello")], max_tokens=1).choices
        with pytest.raises(RequestError, match=why):
            llm.chat([question(picture(8, 8))])


@pytest.mark.parametrize(
    ("changes", "why"),
    [
        ({"kind": "resampler"}, "unsupported kind resampler; supported: gemma3, "),
        ({"architecture": "llama"}, "is not a projector"),
        ({"gelu": False}, "does not set clip.use_gelu"),
        ({"patch_size": 0}, "clip.vision.patch_size has an impossible value, 0"),
        ({"added": "v.pre_ln.weight"}, "tensor v.pre_ln.weight has no place"),
        ({"dropped": "mm.model.fc.weight"}, "lacks tensor mm.model.fc.weight"),
        ({"model": "gemma"}, "it is of the kind idefics3, and the model is gemma3_text"),
        ({"cut": 100}, "is truncated"),
    ],
)
def test_a_bad_projector_gets_one_line(pairs, tmp_path, changes, why):
    changes, oracle = dict(changes), pairs["smol"][0]
    model, cut, tensors = pairs[changes.pop("model", "smol")][1], changes.pop("cut", 0), published_tensors(oracle)
    tensors.pop(changes.pop("dropped", None), None)
    if added := changes.pop("added", None):
        tensors[added] = np.ones(32, np.float32)
    path = publish(tmp_path / "blob", "smol", oracle, tensors, **changes)
    path.write_bytes(path.read_bytes()[: -cut or None])
    said = outline_tower(Config(model="m"), open_gguf(model, "m", projector=path))
    assert f"{path}: " in said and why in said and "\n" not in said


def test_a_projector_is_found_beside_the_model_or_above_its_quantisations_folder(tmp_path):
    for name in ("mmproj-F16.gguf", "Q8_0/Tiny-Q8_0.gguf", "Tiny-Q4_0.gguf", "old/Tiny-Q5_0.gguf", "notes.jinja"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    found = [find_projector(tmp_path / name) for name in ("Q8_0/Tiny-Q8_0.gguf", "Tiny-Q4_0.gguf")]
    assert found == [tmp_path / "mmproj-F16.gguf"] * 2
    assert not find_projector(tmp_path / "old/Tiny-Q5_0.gguf") and not find_projector(tmp_path / "notes.jinja")


def test_the_identity_covers_the_projector(pairs, tmp_path):
    oracle, model = pairs["smol"]
    config = Config(model=str(model := alone(model, tmp_path)))
    blob = publish(tmp_path / "blob", "smol", oracle)
    without, given = find_identity(config), Identity(config, model, {}, projector=blob).digest
    shutil.copy(blob, beside := tmp_path / "mmproj-model.gguf")
    assert without != given == find_identity(config)
    publish(beside, "smol", oracle, preproc_image_size=64)
    assert find_identity(config) not in (without, given)


def test_the_fleet_quantises_a_vision_model_unless_its_tower_would_be_lost(pairs, tmp_path, caplog):
    def quant_of(folder):
        unset = dict.fromkeys(("reward", "allowed", "token", "quant"))
        given = {"own_reward": False, "default_quant": "q4_k", "tokens": 64, "has_formatter": False}
        return validate(model=str(folder), **unset, **given).quant

    oracle, model = pairs["smol"]
    assert quant_of(oracle.folder) == "q4_k" and [*files_of(model)] == ["model.gguf", "mmproj-model.gguf"]
    path = shutil.copytree(oracle.folder, tmp_path / "exact") / "config.json"
    (config := json.loads(path.read_text()))["vision_config"]["hidden_act"] = "gelu"
    path.write_text(json.dumps(config))
    assert quant_of(path.parent) is None
    assert [*files_of(convert(path.parent, "q8_0", tmp_path / "text.gguf"))] == ["text.gguf"]
    assert "The vision tower is left out, because GGUF has no way to state its vision tower's hidden_act" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "edge"), [("qwen", 24), ("smol", 96), ("gemma", 48), ("pixtral", 24), ("llama4", 24)]
)
def test_llama_cpp_runs_the_pair_and_encodes_as_we_do(pairs, tmp_path, family, edge):
    """Neither the image nor the grid of places is resized, which llama.cpp does in its own way."""
    program, model, image = llama_cpp("llama-mtmd-cli"), pairs[family][1], picture(edge, edge)
    if family == "smol":  # llama.cpp needs a token for a blank line
        folder = save_smol(tmp_path / "source", more_tokens=["\n\n"]).folder
        model = convert(folder, "q8_0", tmp_path / "model.gguf")
    image.save(path := tmp_path / "image.png")
    command = [program, "-m", model, "--mmproj", find_projector(model), "--image", path, "-p", "What?", "-n", "2"]
    command += ["-t", "1", "-c", "1024", "-fa", "off", "--no-warmup", "--chat-template", "chatml", "-lv", "4"]
    variables = os.environ | {"MTMD_DEBUG_EMBEDDINGS": "1"}
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=100, env=variables)
    assert done.returncode == 0, done.stderr[-2000:]

    outline = outline_tower(Config(model="m"), open_checkpoint(str(model)))
    piece = np.asarray(image)[:32, :32] if family == "smol" else np.asarray(image)  # its first tile
    ours = Encoder(outline).encode(piece, lambda: None)
    if family == "pixtral":  # it counts the ends of rows among the image's embeddings
        ours = np.insert(ours, [3, 6], published_tensors(pairs[family][0])["v.token_embd.img_break"], 0)
    printed = " ".join(re.findall(r"(?:Token 0|Stats).*", done.stderr)[:3])
    theirs = [float(each) for each in re.findall(r"-?\d+\.\d{6}", printed)][:-1]
    expected = [*ours[0, :16], *ours[0, -16:], ours.mean(), ours.std(), ours.min(), ours.max()]
    print(family, "worst error", np.abs(np.subtract(theirs, expected)).max())
    np.testing.assert_allclose(theirs, expected, atol=0.01)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("ollama"), reason="needs ollama on PATH")
def test_the_tower_inside_a_file_that_ollama_converted_is_the_same_tower(request, pairs, tmp_path):
    """It rounds the weights to F16. It knows some text models by their size, so ours stand in."""
    with ollama(tmp_path) as run:
        for family in ("qwen", "gemma", "pixtral", "llama4", "gemma4_e2b", "gemma4_26b"):
            oracle = pairs[family][0] if family in pairs else request.getfixturevalue(family)
            folder = shutil.copytree(oracle.folder, tmp_path / family)
            if family == "gemma":  # as it is published
                stored = safetensors.numpy.load_file(path := folder / "model.safetensors")
                safetensors.numpy.save_file(
                    {nested(name): values for name, values in stored.items() if ".head." not in name}, path
                )
            (tmp_path / "Modelfile").write_text(f"FROM {folder}")
            created = run("create", family)
            assert created.returncode == 0, (family, created.stderr[-300:])
            layers = json.loads(next(tmp_path.glob(f"models/manifests/*/*/{family}/*")).read_text())["layers"]
            blob = tmp_path / "models/blobs" / max(layers, key=lambda each: each["size"])["digest"].replace(":", "-")
            checkpoint = (
                open_gguf(pairs[family][1], "m", projector=blob) if family in pairs else with_projector(oracle, blob)
            )
            expected = embeddings(open_checkpoint(str(oracle.folder)))
            np.testing.assert_allclose(embeddings(checkpoint), expected, atol=0.01 * expected.std(), err_msg=family)


@pytest.mark.slow
def test_smolvlm_answers_from_a_pair_as_from_its_folder(tmp_path):
    folder = snapshot_download(SMOLVLM, allow_patterns=["*.json", "*.safetensors"])
    model, image = convert(folder, "q8_0", tmp_path / "smolvlm.gguf"), picture(300, 280)
    image.paste("white", (0, 0, 300, 280))
    image.paste("red", (70, 60, 230, 220))
    replies = []
    for source in (folder, model):
        with stoker.LLM(source, max_image_tokens=64) as llm:
            replies.append(llm.chat([question(image, "What colour is the square?")], max_tokens=8, temperature=0))
    print([each.text for each in replies])
    assert replies[0].prompt_token_ids == replies[1].prompt_token_ids
    assert replies[0].text == replies[1].text and "red" in replies[1].text.lower()
