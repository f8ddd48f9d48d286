"""The tokenizer of a Hugging Face folder: tokenizer.json, completed by the files beside it."""

import logging
import os
import re
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers, processors

from stoker.checkpoint.files import File, model_error, read_optional_json
from stoker.checkpoint.gguf.pretokenizers import PRE_TOKENIZERS
from stoker.checkpoint.selection import TOOL_TEMPLATE
from stoker.checkpoint.tokenizer import SPACE_MARK, Tokenizer, library_errors, sentencepiece_decoder

BERT_TOKENS = {f"{role}_token": f"[{role.upper()}]" for role in ("unk", "pad", "sep", "cls", "mask")}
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
_ROLES = ("bos_token", "eos_token", "unk_token", "pad_token", "sep_token", "cls_token", "mask_token")
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def is_bert_tokenizer(model_config: Mapping[str, Any], config: Mapping[str, Any]) -> bool:
    """Others have a vocab.txt too, but split words in their own ways."""
    declared = config.get("tokenizer_class") or model_config.get("tokenizer_class")
    if declared:
        return str(declared).removesuffix("Fast") in ("BertTokenizer", "DistilBertTokenizer")
    return model_config.get("model_type") in ("bert", "distilbert")


def bert_normalizer(config: Mapping[str, Any]) -> normalizers.Normalizer:
    return normalizers.BertNormalizer(
        handle_chinese_chars=config.get("tokenize_chinese_chars", True),
        strip_accents=config.get("strip_accents"),
        lowercase=config.get("do_lower_case", True),
    )


def read_wordpiece(path: Path, config: Mapping[str, Any], special_tokens: Mapping[str, str]) -> tokenizers.Tokenizer:
    file = File(path)
    # Not splitlines, which would also break at pieces such as U+2028.
    pieces = file.text().replace("\r\n", "\n").replace("\r", "\n").removesuffix("\n").split("\n")
    ids = {piece: index for index, piece in enumerate(pieces)}
    unknown, first, last = needed = [special_tokens[role] for role in ("unk_token", "cls_token", "sep_token")]
    if missing := [token for token in needed if token not in ids]:
        raise file.error(f"has no line for {missing[0]}")
    backend = tokenizers.Tokenizer(tokenizers.models.WordPiece(ids, unk_token=unknown))
    backend.normalizer, backend.pre_tokenizer = bert_normalizer(config), pre_tokenizers.BertPreTokenizer()
    backend.post_processor = processors.BertProcessing((last, ids[last]), (first, ids[first]))
    backend.decoder = decoders.WordPiece()
    return backend


# Where transformers departs from tokenizer.json. Models are trained with what it builds, not with the file.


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


def load_folder_tokenizer(folder: Path, eos_ids: Iterable[int] = (), suppressed_ids: Iterable[int] = ()) -> Tokenizer:
    path, config_path = folder / "tokenizer.json", folder / "tokenizer_config.json"
    config, model_config = read_optional_json(config_path), read_optional_json(folder / "config.json")
    special_tokens = _special_tokens(folder / "special_tokens_map.json") | _special_tokens(config_path)
    if bert := is_bert_tokenizer(model_config, config):
        special_tokens = BERT_TOKENS | special_tokens
    if os.path.lexists(path):
        with library_errors(path):
            backend = tokenizers.Tokenizer.from_str(File(path).text())
    elif bert and os.path.lexists(path := folder / "vocab.txt"):
        with library_errors(path):
            backend = read_wordpiece(path, config, special_tokens)
    else:
        raise model_error(folder, "has no tokenizer.json; transformers' tokenizer.save_pretrained() writes one")
    with library_errors(config_path):
        follow_transformers(backend, model_config, config)
        _add_configured_tokens(backend, config, [*special_tokens.values(), *_extra_special_tokens(config)])
    template, tool_template = read_chat_templates(folder)
    with library_errors(path):
        return Tokenizer(
            backend,
            eos_ids=eos_ids,
            chat_template=template,
            tool_template=tool_template,
            special_tokens=special_tokens,
            suppressed_ids=suppressed_ids,
        )


def _special_tokens(path: Path) -> dict[str, str]:
    settings = read_optional_json(path)
    tokens = {}
    for role in _ROLES:
        match settings.get(role):
            case None | "":
                pass
            case str(text) | {"content": str(text)}:
                tokens[role] = text
            case other:
                raise model_error(path, f"{role} must be a string, not {other!r}")
    return tokens


def _extra_special_tokens(config: dict[str, Any]) -> list[str]:
    extra = config.get("extra_special_tokens") or config.get("additional_special_tokens") or []
    tokens = extra.values() if isinstance(extra, dict) else extra
    return [token if isinstance(token, str) else token["content"] for token in tokens]


def _add_configured_tokens(backend: tokenizers.Tokenizer, config: dict[str, Any], named: Iterable[str]) -> None:
    """transformers adds the tokens that only the configuration lists, and takes its flags over the file's."""
    present = {token.content: token for token in backend.get_added_tokens_decoder().values()}
    missing = {}
    for _, token in sorted((config.get("added_tokens_decoder") or {}).items(), key=lambda item: int(item[0])):
        text, flags = token["content"], {flag: token[flag] for flag in _TOKEN_FLAGS if flag in token}
        if text not in present or any(getattr(present[text], flag) != value for flag, value in flags.items()):
            missing[text] = flags
    for text in named:
        if text not in present and backend.token_to_id(text) is not None:
            missing.setdefault(text, {"special": True, "normalized": False})
    backend.add_tokens([tokenizers.AddedToken(text, **flags) for text, flags in missing.items()])


def read_chat_templates(folder: Path) -> tuple[str | None, str | None]:
    """The default template, and the one named tool_use. As in transformers, files come before the configuration."""
    for_tools = File(path).text() if os.path.lexists(path := folder / TOOL_TEMPLATE) else None
    if os.path.lexists(path := folder / "chat_template.jinja"):
        return File(path).text(), for_tools
    path = folder / "tokenizer_config.json"
    template = read_optional_json(path).get("chat_template")
    if template is None:
        path = folder / "chat_template.json"
        template = read_optional_json(path).get("chat_template")
    if template is None or isinstance(template, str):
        return template, for_tools
    if isinstance(template, list):
        template = {str(each.get("name")): each.get("template") for each in template if isinstance(each, dict)}
    if isinstance(template, dict):
        default, named = template.get("default"), template.get("tool_use")
        if (default or named) and isinstance(default, str | None) and isinstance(named, str | None):
            return default, for_tools or named
    raise model_error(path, "chat_template must be a string, or a list of named templates with one called default")
