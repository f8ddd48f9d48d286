"""Small random models with vision towers, test images, and what transformers makes of the two."""

import base64
import copy
import io
import json
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from transformers.models.gemma3.image_processing_pil_gemma3 import Gemma3ImageProcessorPil
from transformers.models.gemma4.image_processing_pil_gemma4 import Gemma4ImageProcessorPil
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.llama4.processing_llama4 import Llama4Processor
from transformers.models.pixtral.image_processing_pil_pixtral import PixtralImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from stoker.checkpoint.open import open_checkpoint
from stoker.checkpoint.tower import stored_tower
from stoker.models.vision import tower_of
from tests.models.families import GEMMA4_MOE, SMALL
from tests.tiny import SHAPE, randomize, save_tokenizer

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
SETTINGS = {"kv_cache_dtype": "f32", "max_num_batched_tokens": 48, "kv_cache_memory": 256 << 20}
QWEN_TOKENS = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"]
GEMMA_TOKENS = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
SMOL_TOKENS = ["<fake_token_around_image>", "<image>", "<global-img>", "<end_of_utterance>"]
SMOL_TOKENS += [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
LLAMA4_TOKENS = [
    f"<|{name}|>" for name in ("image", "patch", "image_start", "image_end", "tile_x_separator", "tile_y_separator")
]
TOWER = {"num_hidden_layers": 2, "hidden_size": 32, "intermediate_size": 40, "num_attention_heads": 2, "patch_size": 4}
_GEMMA4_TOWER = TOWER | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 840}
GEMMA4_SIZES = {
    "e2b": ("gemma4", {}, _GEMMA4_TOWER | {"use_clipped_linears": True}),
    "26b": ("gemma4", GEMMA4_MOE | {"use_bidirectional_attention": "vision"}, _GEMMA4_TOWER | {"standardize": True}),
    "12b": (
        "gemma4_unified",
        {"sliding_window": 70},
        {"mm_embed_dim": 48, "output_proj_dims": 48, "mm_posemb_size": 80},
    ),
}


def template(image, *, takes_text=True):
    text = "{{ m.content }}" if takes_text else ""
    return (
        f"{{% for m in messages %}}<s>{{{{ m.role }}}}: {{% if m.content is string %}}{text}{{% else %}}"
        f"{{% for p in m.content %}}{{{{ '{image}' if p.type == 'image' else p.text }}}}{{% endfor %}}"
        "{% endif %}</s>{% endfor %}<s>assistant:"
    )


def picture(width, height, seed=0):
    """Smooth patches of colour under noise, so that both place and detail matter."""
    random = np.random.default_rng(seed)
    coarse = Image.fromarray(random.integers(0, 200, (5, 5, 3), np.uint8)).resize((width, height))
    return Image.fromarray(np.asarray(coarse) // 5 * 4 + random.integers(0, 50, (height, width, 3), np.uint8))


def file_of(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def encoded(image):
    return base64.b64encode(image if isinstance(image, bytes) else file_of(image)).decode()


def data_url(image):
    return f"data:image/png;base64,{encoded(image)}"


def question(*parts, role="user"):
    """In transformers' form, which `LLM.chat` takes too."""
    content = [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image", "image": p} for p in parts]
    return {"role": role, "content": content}


@dataclass
class Oracle:
    folder: Path
    model: object
    tokenizer: object
    processor: object

    def inputs(self, messages):
        text = self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        parts = [part for each in messages if not isinstance(each["content"], str) for part in each["content"]]
        images = [part["image"] for part in parts if part["type"] == "image"]
        if isinstance(self.processor, transformers.ProcessorMixin):
            inputs = self.processor(images=[images], text=text, return_tensors="pt", add_special_tokens=False)
            return {name: inputs[name] for name in ("input_ids", "pixel_values")}
        if not isinstance(self.processor, Qwen2VLImageProcessorPil):
            inputs, spelt = self.processor(images)
            first, *rest = re.split(r"<\|image\|>|\[IMG]", text)
            text = first + "".join(map(str.__add__, spelt, rest))
            return inputs | {"input_ids": self.tokenizer(text, return_tensors="pt", add_special_tokens=False).input_ids}
        # Qwen's whole processor needs torchvision, for video.
        inputs = dict(self.processor(images, return_tensors="pt"))
        counts = inputs["image_grid_thw"].prod(1) // self.processor.merge_size**2
        first, *rest = text.split("<|image_pad|>")
        text = first + "".join("<|image_pad|>" * int(n) + after for n, after in zip(counts, rest, strict=True))
        return inputs | {"input_ids": self.tokenizer(text, return_tensors="pt", add_special_tokens=False).input_ids}

    def worst_error(self, messages, result):
        """Over the logprobs of a reply, and of its prompt if it has them. The prompts must be the same."""
        inputs, choice = self.inputs(messages), result.choices[0]
        prompt = inputs["input_ids"][0].tolist()
        assert result.prompt_token_ids == prompt
        inputs["input_ids"] = ids = torch.tensor([prompt + choice.token_ids[:-1]])
        if "image_grid_thw" in inputs or "image_position_ids" in inputs:
            inputs["mm_token_type_ids"] = (ids == self.model.config.image_token_id).int()
        if isinstance(self.processor, transformers.Gemma3Processor):  # or it would mask images as it does text
            inputs["token_type_ids"] = (ids == self.model.config.image_token_id).long()
        with torch.no_grad():
            expected = self.model(**inputs).logits[0].float().log_softmax(-1).numpy()
        steps = [*enumerate(choice.logprobs, len(prompt) - 1), *enumerate((result.prompt_logprobs or ())[1:])]
        pairs = ((at, *pair) for at, step in steps for pair in ((step.token_id, step.logprob), *step.top))
        return max(abs(logprob - expected[at, token]) for at, token, logprob in pairs)


def save_qwen(folder, model_type="qwen3_5", sections=(4, 3, 1)):
    tokenizer = _tokenizer(folder, QWEN_TOKENS, template("".join(QWEN_TOKENS)))
    # Uneven sections, and a low theta, so that a frequency on the wrong axis would show.
    rope = {"rope_type": "default", "rope_theta": 30.0, "partial_rotary_factor": 0.5, "mrope_section": [*sections]}
    text = SHAPE | SMALL[f"{model_type}_text"] | {"head_dim": 32, "rope_parameters": rope}
    tower = {"depth": 2, "hidden_size": 48, "intermediate_size": 52, "num_heads": 2, "out_hidden_size": 96}
    tower |= {"patch_size": 4, "num_position_embeddings": 36}
    config = {"text_config": text, "vision_config": tower, "image_token_id": tokenizer.vocab["<|image_pad|>"]}
    processor = Qwen2VLImageProcessorPil(patch_size=4, size={"shortest_edge": 32 * 32, "longest_edge": 96 * 96})
    processor.save_pretrained(folder)
    return Oracle(folder, _save_model(folder, model_type, config), tokenizer, processor)


def save_smol(folder, model_type="idefics3", more_tokens=()):
    tokenizer = _tokenizer(folder, [*SMOL_TOKENS, *more_tokens], template("<image>", takes_text=False))
    tower = TOWER | {"image_size": 32}
    config = {"text_config": SHAPE | {"model_type": "llama"}, "vision_config": tower, "scale_factor": 2}
    config["image_token_id"] = tokenizer.vocab["<image>"]
    images = Idefics3ImageProcessorPil(size={"longest_edge": 96}, max_image_size={"longest_edge": 32})
    processor = transformers.Idefics3Processor(
        images, tokenizer, image_seq_len=16, chat_template=tokenizer.chat_template
    )
    processor.save_pretrained(folder)
    return Oracle(folder, _save_model(folder, model_type, config), tokenizer, processor)


def save_gemma(folder):
    """An image's 36 tokens are more than a page, and more than the sliding window."""
    tokens = ["<pad>", *GEMMA_TOKENS.values()]
    tokenizer = _tokenizer(folder, tokens, template("<start_of_image>"), extra_special_tokens=GEMMA_TOKENS)
    text = SHAPE | SMALL["gemma3_text"] | {"sliding_window": 24, "query_pre_attn_scalar": 32}
    tower = TOWER | {"image_size": 48}
    config = {"text_config": text, "vision_config": tower, "mm_tokens_per_image": 36}
    config["image_token_index"] = tokenizer.vocab["<image_soft_token>"]
    images = Gemma3ImageProcessorPil(size={"height": 48, "width": 48})
    processor = transformers.Gemma3Processor(images, tokenizer, tokenizer.chat_template, image_seq_length=36)
    processor.save_pretrained(folder)
    return Oracle(folder, _save_model(folder, "gemma3", config), tokenizer, processor)


def save_pixtral(folder, activation="silu", bias=False):
    tokenizer = _tokenizer(folder, ["[IMG]", "[IMG_BREAK]", "[IMG_END]"], template("[IMG]"))
    tower = TOWER | {"model_type": "pixtral", "image_size": 80, "hidden_act": activation}
    config = {
        "text_config": SHAPE | {"model_type": "mistral", "head_dim": 32, "sliding_window": None, "rms_norm_eps": 1e-3}
    }
    config |= {"vision_config": tower, "image_token_index": tokenizer.vocab["[IMG]"], "multimodal_projector_bias": bias}
    images = PixtralImageProcessorPil(size={"longest_edge": 80}, patch_size=4)
    images.save_pretrained(folder)

    def processor(pictures):  # the whole one needs torchvision
        inputs = dict(images(pictures, patch_size=8, return_tensors="pt"))
        grids = torch.as_tensor(inputs["image_sizes"]) // 8
        return inputs, [
            f"{'[IMG]' * columns}[IMG_BREAK]" * (rows - 1) + f"{'[IMG]' * columns}[IMG_END]"
            for rows, columns in grids.tolist()
        ]

    return Oracle(folder, _save_model(folder, "mistral3", config), tokenizer, processor)


def save_llama4(folder, **text):
    """Its image processor needs torchvision, so the tiles are our own, which another test compares with a record."""
    tokenizer = _tokenizer(folder, LLAMA4_TOKENS, template("<|image|>"))
    tower = TOWER | {"image_size": 24, "intermediate_size": 128, "vision_output_dim": 40}
    tower |= {"projector_input_dim": 40, "projector_output_dim": 40}
    config = {"text_config": SHAPE | SMALL["llama4_text"] | text, "vision_config": tower}
    model = _save_model(folder, "llama4", config | {"image_token_index": tokenizer.vocab["<|patch|>"]})
    (folder / "preprocessor_config.json").write_text(json.dumps({"size": {"height": 24, "width": 24}}))
    ours = tower_of(stored_tower(open_checkpoint(str(folder))))

    def processor(images):
        layouts = [ours.lay_out(*each.size, 1000) for each in images]
        tiles = np.stack([tile for pair in zip(images, layouts, strict=True) for tile in ours.pieces(*pair)])
        pixels = (torch.from_numpy(tiles).permute(0, 3, 1, 2).bfloat16() * (1 / 255) - 0.5) / 0.5
        canvases = ([side // 24 for side in each.sizes[1][::-1]] for each in layouts)
        return {"pixel_values": pixels.float()}, [
            Llama4Processor._prompt_split_image(None, each, 9) for each in canvases
        ]

    return Oracle(folder, model, tokenizer, processor)


def save_gemma4(folder, size):
    """An image's 70 tokens are more than a page and, but in the 12B, more than the sliding window."""
    tokenizer = _tokenizer(folder, ["<|image|>", "<|image>", "<image|>"], template("<|image|>"))
    model_type, text, tower = GEMMA4_SIZES[size]
    text = SHAPE | SMALL[f"{model_type}_text"] | text | {"pad_token_id": 5}
    config = {
        "text_config": text,
        "vision_config": tower | {"patch_size": 2},
        "image_token_id": tokenizer.vocab["<|image|>"],
    }
    model = _save_model(folder, model_type, config)
    for name, buffer in model.named_buffers():  # bounds that are often reached, and the pooled values' statistics
        if name.endswith(("_min", "_max", "std_bias", "std_scale")):
            buffer.uniform_(0.3, 1.5).mul_(-1 if name.endswith("_min") else 1)
    model.save_pretrained(folder)
    # The 12B's own processor needs torchvision. It gives these same patches.
    patch, pooling = (6, 1) if size == "12b" else (2, 3)
    images = Gemma4ImageProcessorPil(patch_size=patch, pooling_kernel_size=pooling, max_soft_tokens=70)
    images.save_pretrained(folder)

    def processor(pictures):
        inputs = dict(images(pictures, return_tensors="pt"))
        counts = inputs.pop("num_soft_tokens_per_image")
        return inputs, [f"<|image>{'<|image|>' * int(count)}<image|>" for count in counts]

    return Oracle(folder, model, tokenizer, processor)


def _tokenizer(folder, tokens, chat_template, **options):
    save_tokenizer(folder)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder, **options)
    tokenizer.add_tokens(tokens, special_tokens=True)
    tokenizer.chat_template = chat_template
    tokenizer.save_pretrained(folder)
    return tokenizer


def _save_model(folder, model_type, settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(settings))
    model = randomize(transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager"))
    model.save_pretrained(folder)
    return model
