"""Small random checkpoints that transformers writes, and the comparison with transformers."""

import copy

import numpy as np
import tokenizers
import torch
import transformers

import stoker
from stoker.backends.runner import Chunk
from stoker.backends.runners import load_runner
from stoker.config import Config
from stoker.llm.bundle import open_program

VOCAB = 300  # not a whole number of panels
SHAPE = {
    "vocab_size": VOCAB,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "bos_token_id": 256,
    "eos_token_id": 257,
    "pad_token_id": None,
}
TEMPLATE = "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}<s>assistant:"


def randomize(model, seed=0):
    """Norms and biases too, and large enough that attention is far from uniform."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in model.parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            parameter.copy_(parameter + 0.2 * noise if parameter.ndim == 1 else 0.1 * noise)
        for name, buffer in model.named_buffers():
            if name.endswith(("_bias", "layer_scalar")):  # routers' biases are no parameters
                buffer += 0.2 * torch.randn(buffer.shape, generator=generator)
    return model.eval()


def save_tokenizer(folder):
    """One token for each byte, then <s> and </s>."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({piece: i for i, piece in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "</s>"])
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    wrapped.chat_template = TEMPLATE
    wrapped.save_pretrained(folder)


def save_tiny(folder, model_type="llama", **settings):
    """Writes a random model to `folder`, and returns it as transformers holds it."""
    torch.manual_seed(0)  # some vectors, such as decay rates, are drawn at construction
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(SHAPE | settings))
    kind = transformers.AutoModelForCausalLM
    if model_type == "muse_glimmer_text":  # transformers has it only beside its tower
        tower = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
        sizes = {"out_hidden_size": 64, "projector_hidden_size": 16}
        config = transformers.AutoConfig.for_model("muse_glimmer", text_config=config, vision_config=tower, **sizes)
        kind = transformers.AutoModelForImageTextToText
    model = randomize(kind.from_config(config, attn_implementation="eager"))
    model.save_pretrained(folder)
    save_tokenizer(folder)
    return model


def random_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(0, 256, count).tolist()


def oracle_logprobs(model, tokens):
    """[position, vocabulary]: what follows each token."""
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].float().log_softmax(-1).numpy()


def open_runner(model, isa=None, **settings):
    """The runner alone, with its config and placement."""
    config = Config(model=str(model), **{"kv_cache_memory": 256 << 20} | settings)
    return config, *load_runner(config, open_program(config)[1], isa=isa)


def run_alone(runner, tokens, chunk_size=512):
    """Every position's logits, with no engine."""
    tables = [list(range(runner.layout.pages(len(tokens))))] * len(runner.layout.reaches)
    blocks = []
    for start in range(0, len(tokens), chunk_size):
        chunk = Chunk(tokens[start : start + chunk_size], start, tables, state=0)
        blocks += [block.copy() for block in runner.logits([chunk], range(len(chunk.tokens)))]
    return np.concatenate(blocks)


def assert_matches_transformers(path, model, *, length=150, tolerance=1e-4, **settings):
    """Through chunked prefill, decoding, and a second prompt that reuses the first from the cache."""
    prompt = random_tokens(length)
    options = {"kv_cache_dtype": "f32", "max_num_batched_tokens": 64, "kv_cache_memory": 256 << 20} | settings
    sampling = {"max_tokens": 12, "logprobs": 8, "seed": 0, "temperature": 1.0, "ignore_eos": True}
    with stoker.LLM(str(path), **options) as llm:
        first = llm.generate(prompt, prompt_logprobs=0, **sampling)
        longer = prompt + first.choices[0].token_ids + random_tokens(40, seed=1)
        second = llm.generate(longer, **sampling)
    assert second.cached_tokens == length + 11

    expected = oracle_logprobs(model, longer + second.choices[0].token_ids)
    ours = [each.logprob for each in first.prompt_logprobs if each]
    np.testing.assert_allclose(ours, expected[np.arange(length - 1), prompt[1:]], atol=tolerance, rtol=0)
    for start, result in ((length, first), (len(longer), second)):
        for position, step in enumerate(result.choices[0].logprobs, start - 1):
            tokens, logprobs = zip((step.token_id, step.logprob), *step.top, strict=True)
            np.testing.assert_allclose(logprobs, expected[position, list(tokens)], atol=tolerance, rtol=0)
