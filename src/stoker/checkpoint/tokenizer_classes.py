"""Where transformers departs from tokenizer.json. Models are trained with what it builds, not with the file."""

import logging
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers

from stoker.checkpoint.gguf.pretokenizers import PRE_TOKENIZERS
from stoker.checkpoint.pieces import SPACE_MARK, sentencepiece_decoder
from stoker.checkpoint.wordpiece import bert_normalizer, is_bert_tokenizer

logger = logging.getLogger(__name__)

Json = Mapping[str, Any]

_MISTRAL_TYPES = ("mistral", "mistral3", "ministral")
# The class that a model type gets whatever tokenizer_config.json declares; "" takes the file as it is.
_FORCED_CLASSES = {
    "qwen2": "Qwen2Tokenizer",
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text"), "Qwen3_5Tokenizer"),
    **dict.fromkeys((*_MISTRAL_TYPES, "ministral3", "mixtral", "granite", "granitemoe"), ""),
}
_DEFAULT_CLASSES = {
    **dict.fromkeys(("qwen3", "qwen3_moe"), "Qwen2Tokenizer"),
    **dict.fromkeys(("gemma3", "gemma3_text"), "GemmaTokenizer"),
    "qwen3_5_text": "Qwen3_5Tokenizer",
}
_TEKKEN_SMALLEST_VOCABULARY = 100_000


def follow_transformers(backend: tokenizers.Tokenizer, model_config: Json, config: Json) -> None:
    """`config` is tokenizer_config.json. No class is applied to a kind of vocabulary that it would ruin."""
    model_type = str(model_config.get("model_type"))
    declared = config.get("tokenizer_class") or model_config.get("tokenizer_class") or _DEFAULT_CLASSES.get(model_type)
    name = _FORCED_CLASSES.get(model_type, str(declared).removesuffix("Fast"))
    byte_level = isinstance(backend.decoder, decoders.ByteLevel)
    rebuild = (_BYTE_LEVEL_CLASSES if byte_level else _SENTENCEPIECE_CLASSES).get(name)
    if rebuild and isinstance(backend.model, tokenizers.models.BPE):
        rebuild(backend, config)
    wordpiece = isinstance(backend.model, tokenizers.models.WordPiece)
    if wordpiece and is_bert_tokenizer(model_config, config) and "do_lower_case" in config:
        backend.normalizer = bert_normalizer(config)
    if model_type in _MISTRAL_TYPES and _is_uncorrected_tekken(backend, model_config, config):
        _correct_tekken(backend)


def _qwen(pattern: str, backend: tokenizers.Tokenizer, config: Json) -> None:
    backend.normalizer = normalizers.NFC()
    backend.pre_tokenizer = PRE_TOKENIZERS[pattern].build(add_prefix_space=bool(config.get("add_prefix_space")))
    backend.model.ignore_merges = False


def _gemma(backend: tokenizers.Tokenizer, _: Json) -> None:
    backend.normalizer = normalizers.Replace(" ", SPACE_MARK)
    backend.pre_tokenizer = None
    backend.decoder = sentencepiece_decoder(space_prefix=False)


def _llama(backend: tokenizers.Tokenizer, config: Json) -> None:
    """Unless `legacy`, no space is put after a special token."""
    prefixed = config.get("add_prefix_space") is not False
    scheme = ("always" if config.get("legacy") else "first") if prefixed else "never"
    backend.normalizer = None
    backend.pre_tokenizer = pre_tokenizers.Metaspace(SPACE_MARK, prepend_scheme=scheme, split=False)
    backend.decoder = sentencepiece_decoder(space_prefix=prefixed)


def _is_uncorrected_tekken(backend: tokenizers.Tokenizer, model_config: Json, config: Json) -> bool:
    """Mistral's Tekken tokenizers were published with another model's pattern, and fine-tunes have inherited it."""
    major = re.match(r"[0-9]{1,4}", str(model_config.get("transformers_version")))
    return (
        (not major or int(major[0]) < 5)
        and config.get("fix_mistral_regex") is not False
        and isinstance(backend.decoder, decoders.ByteLevel)
        and backend.get_vocab_size(with_added_tokens=False) > _TEKKEN_SMALLEST_VOCABULARY
        and backend.token_to_id("[INST]") is not None
    )


def _correct_tekken(backend: tokenizers.Tokenizer) -> None:
    correct, sample = PRE_TOKENIZERS["tekken"].build(), "'The' camelCase 123"
    if not backend.pre_tokenizer or backend.pre_tokenizer.pre_tokenize_str(sample) != correct.pre_tokenize_str(sample):
        logger.warning("Using Mistral's own pre-tokenizer pattern in place of the faulty one in tokenizer.json.")
    backend.pre_tokenizer = correct


_Rebuild = Callable[[tokenizers.Tokenizer, Json], None]
_BYTE_LEVEL_CLASSES: dict[str, _Rebuild] = {
    "Qwen2Tokenizer": partial(_qwen, "qwen2"),
    "Qwen3_5Tokenizer": partial(_qwen, "qwen35"),
}
_SENTENCEPIECE_CLASSES: dict[str, _Rebuild] = {"GemmaTokenizer": _gemma, "LlamaTokenizer": _llama}
