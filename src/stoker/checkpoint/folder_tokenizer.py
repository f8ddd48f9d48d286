"""The tokenizer of a Hugging Face folder: tokenizer.json, completed by the files beside it."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import tokenizers

from stoker.checkpoint.files import File, model_error, read_optional_json
from stoker.checkpoint.selection import TOOL_TEMPLATE
from stoker.checkpoint.tokenizer import Tokenizer, library_errors
from stoker.checkpoint.tokenizer_classes import follow_transformers
from stoker.checkpoint.wordpiece import BERT_TOKENS, is_bert_tokenizer, read_wordpiece

_ROLES = ("bos_token", "eos_token", "unk_token", "pad_token", "sep_token", "cls_token", "mask_token")
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def load_folder_tokenizer(folder: Path, eos_ids: Iterable[int] = ()) -> Tokenizer:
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
            backend, eos_ids=eos_ids, chat_template=template, tool_template=tool_template, special_tokens=special_tokens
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
