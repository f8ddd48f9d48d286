"""BERT's tokenizer, which older folders have only as vocab.txt."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers, processors

from stoker.checkpoint.files import File

BERT_TOKENS = {f"{role}_token": f"[{role.upper()}]" for role in ("unk", "pad", "sep", "cls", "mask")}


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
