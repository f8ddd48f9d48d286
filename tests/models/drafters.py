"""Tiny models with drafters of their own, and references for those made of transformers' blocks."""

import copy
import json
import re
from functools import reduce

import gguf
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.models.families import SMALL
from tests.models.gguf_files import AS_IN_GGUF
from tests.tiny import SHAPE, randomize, save_tiny

ONE_LAYER = {
    "qwen": {"num_hidden_layers": 1, "layer_types": ["full_attention"]},
    "glm4": {"num_hidden_layers": 1, "first_k_dense_replace": 0},
    "deep": {"num_hidden_layers": 1, "first_k_dense_replace": 0},
    "nemo": {"num_hidden_layers": 2, "hybrid_override_pattern": "*E"},
}
# The published names of the layers, the final norm, the norms of the embedding and of the state, and the projection.
_QWEN = "mtp.layers.{}", "mtp.norm", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc"
_GLM = "model.layers.2", *(f"model.layers.2.{each}" for each in ("shared_head.norm", "enorm", "hnorm", "eh_proj"))
_NEMOTRON = (
    "mtp.layers.{}",
    *(f"mtp.layers.{each}" for each in ("1.final_layernorm", "0.enorm", "0.hnorm", "0.eh_proj")),
)
NAMES = {"qwen": _QWEN, "glm4": _GLM, "deep": _GLM, "nemo": _NEMOTRON}


class Mtp:
    """As vLLM runs it: entry t pairs the state at t with token t + 1, and a further guess takes its own last state."""

    def __init__(self, folder, model_type):
        """Saves a model with such a head in `folder`."""
        self.model = save_tiny(folder, model_type, **SMALL[model_type] | AS_IN_GGUF.get(model_type, {}))
        own = ONE_LAYER[model_type[:4]] | ({"mlp_layer_types": ["sparse"]} if model_type == "glm4_moe_lite" else {})
        self.layer = randomize(save_tiny(folder / "layer", model_type, **SMALL[model_type] | own), seed=1)
        self.layer.save_pretrained(folder / "layer")
        final = next(each for name, each in self.layer.base_model.named_children() if name.startswith("norm"))
        self.norms = [randomize(copy.deepcopy(final), seed) for seed in (2, 3)]
        self.fc = randomize(torch.nn.Linear(2 * SHAPE["hidden_size"], SHAPE["hidden_size"], bias=False))
        layers, *others = NAMES[model_type[:4]]
        parts = zip(others, (final, *self.norms, self.fc), strict=True)
        self.tensors = {f"{name}.weight": part.weight.data for name, part in parts}
        for name, tensor in load_file(folder / "layer/model.safetensors").items():
            if found := re.fullmatch(r"\w+\.layers\.(\d)(.*)", name):
                self.tensors[layers.format(found[1]) + found[2]] = tensor
        save_file(load_file(folder / "model.safetensors") | self.tensors, folder / "model.safetensors")

    @torch.no_grad()
    def logprobs(self, tokens, guesses):
        """Of the token after `tokens`, and after each of `guesses`."""
        states, results = self.model.base_model(torch.tensor([tokens[:-1]]), use_cache=False).last_hidden_state, []
        for count in range(len(guesses) + 1):
            embedded = self.model.get_input_embeddings()(torch.tensor([tokens[1:] + guesses[:count]]))
            mixed = self.fc(torch.cat([self.norms[0](embedded), self.norms[1](states)], -1))
            last = self.layer.base_model(inputs_embeds=mixed, use_cache=False).last_hidden_state[:, -1:]
            states = torch.cat([states, last], 1)
            results.append(self.model.lm_head(last)[0, 0].log_softmax(-1).numpy())
        return results


class StreamsMtp:
    """Flash-Next's, as llama.cpp runs it where the head has no block size: a norm for each stream, and no indexer."""

    def __init__(self, folder, model_type):
        own = {"num_hidden_layers": 1, "layer_types": ["indexed_attention"], "ple_layer_ids": [], "indexer_budget": 256}
        self.model, width = save_tiny(folder, model_type, **SMALL[model_type]), SHAPE["hidden_size"]
        self.layer = randomize(save_tiny(folder / "layer", model_type, **SMALL[model_type] | own), seed=1)
        self.layer.save_pretrained(folder / "layer")
        norm = type(self.model.base_model.hyper_connection_mixer.hc_norm)
        self.norms = [randomize(norm(width), 2), randomize(norm(4 * width, group_size=width), 3)]
        self.fc = randomize(torch.nn.Linear(2 * width, width, bias=False))
        tensors = load_file(folder / "model.safetensors")
        for name, norm, half in zip(("embedding", "hidden"), self.norms, self.fc.weight.data.chunk(2, 1), strict=True):
            tensors |= {f"mtp.pre_fc_norm_{name}.weight": norm.weight.data, f"mtp.fc_{name}.weight": half.contiguous()}
        for name, tensor in load_file(folder / "layer/model.safetensors").items():
            if found := re.search(r"(layers\.0|hyper_connection_mixer)\..*", name):
                tensors[f"mtp.{found[0]}"] = tensor
        save_file(tensors, folder / "model.safetensors")

    @torch.no_grad()
    def logprobs(self, tokens, guesses):
        """Of the token after `tokens`, and after each of `guesses`."""
        states, results = self._run(self.model, input_ids=torch.tensor([tokens[:-1]]))[0], []
        for count in range(len(guesses) + 1):
            embedded = self.model.get_input_embeddings()(torch.tensor([tokens[1:] + guesses[:count]]))
            each = (torch.cat([self.norms[0](embedded), stream], -1) for stream in self.norms[1](states).chunk(4, -1))
            mixed = torch.cat([*map(self.fc, each)], -1)
            with self.layer.base_model.layers[0].register_forward_pre_hook(lambda *_, mixed=mixed: mixed):
                streams, last = self._run(self.layer, inputs_embeds=embedded)
            states = torch.cat([states, streams[:, -1:]], 1)
            results.append(self.model.lm_head(last)[0, -1].log_softmax(-1).numpy())
        return results

    @staticmethod
    def _run(model, **given):
        """What its last mixer takes, and gives."""
        seen = []
        with model.base_model.hyper_connection_mixer.register_forward_hook(lambda _, x, y: seen.extend((*x, y))):
            model.base_model(**given, use_cache=False)
        return seen


def save_mtp(folder, model_type):
    return (StreamsMtp if model_type == "qwen4_exp_text" else Mtp)(folder, model_type)


class Assistant:
    """Saves a Gemma 4 in `folder`, and its assistant in `folder / "assistant"`."""

    def __init__(self, folder, model_type):
        self.model = save_tiny(folder, model_type, **SMALL[model_type])
        own = {"hidden_size": 64, "num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
        own |= {"num_kv_shared_layers": 2, "use_double_wide_mlp": False, "final_logit_softcapping": None}
        own |= (
            {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0} if model_type == "gemma4_text" else {}
        )
        text = transformers.AutoConfig.for_model(model_type, **SHAPE | SMALL[model_type] | own)
        kind = model_type.replace("text", "assistant")
        config = transformers.AutoConfig.for_model(kind, text_config=text, backbone_hidden_size=SHAPE["hidden_size"])
        self.assistant = randomize(transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager"))
        self.assistant.save_pretrained(folder / "assistant")

    @torch.no_grad()
    def logprobs(self, tokens, guesses):
        output = self.model.base_model(torch.tensor([tokens[:-1]]), use_cache=False, return_shared_kv_states=True)
        state, shared, results = output.last_hidden_state[:, -1:], dict(output.shared_kv_states), []
        seen = self.model.config.sliding_window - 1  # what a token at the newest position sees of the others
        shared["sliding_attention"] = tuple(each[:, :, -seen:] for each in shared["sliding_attention"])
        for token in [tokens[-1], *guesses]:
            joined = torch.cat([self.model.get_input_embeddings()(torch.tensor([[token]])), state], -1)
            position = torch.tensor([[len(tokens) - 1]])
            output = self.assistant(inputs_embeds=joined, position_ids=position, shared_kv_states=shared)
            state = output.last_hidden_state
            results.append(output.logits[0, 0].log_softmax(-1).numpy())
        return results


class DFlash:
    """Saves a model in `folder`, and its drafter in `folder / "dflash"`, in Muse Glimmer's form or its makers'."""

    def __init__(self, folder, model_type, *, makers):
        self.model, self.makers = save_tiny(folder, model_type, **SMALL[model_type]), makers
        own = {"block_size": 5, "mask_token_id": 290, "target_layer_ids": [0, 2]}
        layers = {"head_dim": 16, "layer_types": ["sliding_attention", "full_attention"], "sliding_window": 40}
        config = transformers.AutoConfig.for_model("muse_glimmer_assistant", **SHAPE | own | layers)
        self.drafter = randomize(transformers.AutoModel.from_config(config, attn_implementation="eager"))
        self.drafter.save_pretrained(saved := folder / "dflash")
        if makers:
            tensors, stored = load_file(saved / "model.safetensors"), json.loads((saved / "config.json").read_text())
            tensors["fc.weight"] = tensors.pop("encoder.fc.weight")
            tensors["hidden_norm.weight"] = tensors.pop("encoder.output_norm_enc.weight")
            save_file(tensors, saved / "model.safetensors")
            stored |= {"model_type": "qwen3", "architectures": ["DFlashDraftModel"]}
            stored["dflash_config"] = {name: stored.pop(name) for name in ("mask_token_id", "target_layer_ids")}
            (saved / "config.json").write_text(json.dumps(stored))

    @torch.no_grad()
    def logprobs(self, tokens):
        """Of each of the four tokens after them."""
        states = self.model(torch.tensor([tokens[:-1]]), use_cache=False, output_hidden_states=True).hidden_states
        block = self.model.get_input_embeddings().weight[None, [tokens[-1], *[290] * 4]]
        behind = torch.arange(len(tokens) - 1, len(tokens) + 4)[:, None] - torch.arange(len(tokens) + 4)
        hidden = (behind >= 40) | ((behind < 0) & self.makers)
        masks = {"full_attention": None, "sliding_attention": torch.where(hidden, -torch.inf, 0)[None, None]}
        last = self.drafter(block, torch.cat([states[1], states[3]], -1), masks).last_hidden_state[0, 1:]
        scale = getattr(self.model.config.get_text_config(), "output_multiplier", 1)
        return (self.model.lm_head(last) * scale).log_softmax(-1).numpy()


def side_file(folder, kind):
    """The assistant or DFlash drafter in `folder`, as llama.cpp's converter writes it."""
    keys = {"block_count": 2, "feed_forward_length": 160, "attention.head_count": 6, "attention.sliding_window": 40}
    keys |= {"attention.sliding_window_pattern": [True, False]}
    names = {
        "self_attn.o_proj": "attn_output",
        "input_layernorm": "attn_norm",
        "layer_scalar": "layer_output_scale.weight",
    }
    names |= {r"self_attn.(\w)_proj": r"attn_\1", r"self_attn.(\w_norm)": r"attn_\1", r"mlp.(\w+)_proj": r"ffn_\1"}
    names |= {r"^(model.)?layers": "blk", r"^(model.)?norm": "output_norm", "model.embed_tokens": "token_embd"}
    writer = gguf.GGUFWriter(path := folder / "side.gguf", kind)
    if kind == "dflash":
        keys |= {"embedding_length": 96, "attention.key_length": 16, "attention.head_count_kv": 2, "block_size": 5}
        keys |= {"attention.layer_norm_rms_epsilon": 1e-5, "rope.freq_base": 5e5, "target_layers": [1, 3]}
        names |= {
            "post_attention_layernorm": "ffn_norm",
            "encoder.fc": "fc",
            "encoder.output_norm_enc": "enc.output_norm",
        }
        writer.add_mask_token_id(290)
    else:
        keys |= {"embedding_length": 64, "attention.key_length": 32, "attention.key_length_swa": 16}
        keys |= {"attention.layer_norm_rms_epsilon": 1e-6, "rope.freq_base": 1e6, "rope.freq_base_swa": 1e4}
        keys |= {"attention.head_count_kv": [2, 2], "nextn_predict_layers": 2, "embedding_length_out": 96}
        names |= {"post_attention_layernorm": "post_attention_norm", "pre_feedforward_layernorm": "ffn_norm"}
        names |= {"post_feedforward_layernorm": "post_ffw_norm", r"^(p\w+_projection)": r"nextn.\1"}
        writer.add_tensor("rope_freqs.weight", torch.tensor([1.0] * 4 + [1e30] * 12).numpy())
    for key, value in keys.items():
        writer.add_key_value(f"{kind}.{key}", value, gguf.GGUFValueType.get_type(value))
    for name, tensor in load_file(folder / "model.safetensors").items():
        writer.add_tensor(reduce(lambda name, pair: re.sub(*pair, name), names.items(), name), tensor.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
