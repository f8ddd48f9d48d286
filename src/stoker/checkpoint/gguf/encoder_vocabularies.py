"""Encoders' vocabularies in GGUF: WordPiece, which it calls `bert`, and SentencePiece's unigram model, `t5`."""

from collections.abc import Mapping

import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, processors

from stoker.checkpoint.gguf.header import Array, Metadata
from stoker.checkpoint.tokenizer import SPACE_MARK

CONTINUATION = "##"
_WORDPIECE_ROLES = {"unknown": "[UNK]", "bos": "[CLS]", "eos": "[SEP]", "padding": "[PAD]", "mask": "[MASK]"}


def wordpiece_spelling(stored: str, special: bool) -> str:
    """GGUF marks the pieces that start a word, where WordPiece marks the others. Older files leave `[unused0]` bare."""
    if stored.startswith(SPACE_MARK) and len(stored) > 1:
        return stored[1:]
    return stored if special or (stored[0], stored[-1]) == ("[", "]") else CONTINUATION + stored


def wordpiece_roles(tokens: list[str]) -> dict[str, int]:
    """By their text, since converters have left the ids out, or copied ones that the model never used."""
    return {role: tokens.index(token) for role, token in _WORDPIECE_ROLES.items() if token in tokens}


def masks(tokens: list[str]) -> frozenset[int]:
    """The tokens that stand for a word, and so take the space before them."""
    return frozenset(tokens.index(token) for token in ("[MASK]", "<mask>") if token in tokens)


def wordpiece(metadata: Metadata, vocab: dict[str, int]) -> tuple[tokenizers.Tokenizer, bool]:
    backend = tokenizers.Tokenizer(models.WordPiece(vocab, unk_token=list(vocab)[_unknown_id(metadata, vocab)]))
    # Few files say. llama.cpp then lowers the case of any text, but only a cased vocabulary has capitals.
    lowercase = metadata.get_or("tokenizer.ggml.normalizer.lowercase", "A" not in vocab)
    strip_accents = metadata.get_or("tokenizer.ggml.normalizer.strip_accents", lowercase)
    backend.normalizer = normalizers.BertNormalizer(lowercase=lowercase, strip_accents=strip_accents)
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    return backend, True


def unigram(metadata: Metadata, vocab: dict[str, int]) -> tuple[tokenizers.Tokenizer, bool]:
    scores = metadata.numbers("tokenizer.ggml.scores", len(vocab)).tolist()
    backend = tokenizers.Tokenizer(models.Unigram(list(zip(vocab, scores, strict=True)), _unknown_id(metadata, vocab)))
    steps: list[normalizers.Normalizer] = []
    if (rules := metadata.get(key := "tokenizer.ggml.precompiled_charsmap", Array)) and rules.count:
        steps.append(normalizers.Precompiled(metadata.numbers(key, rules.count).tobytes()))
    if metadata.get_or("tokenizer.ggml.remove_extra_whitespaces", False):
        steps += [normalizers.Strip(), normalizers.Replace(Regex(" {2,}"), " ")]
    backend.normalizer = normalizers.Sequence(steps)
    scheme = "always" if metadata.get_or("tokenizer.ggml.add_space_prefix", False) else "never"
    backend.pre_tokenizer = pre_tokenizers.Metaspace(SPACE_MARK, prepend_scheme=scheme)
    backend.decoder = decoders.Metaspace(SPACE_MARK, prepend_scheme=scheme)
    return backend, False


def _unknown_id(metadata: Metadata, vocab: Mapping[str, int]) -> int:
    named = [vocab[token] for token in ("[UNK]", "<unk>") if token in vocab]
    return named[0] if named else metadata.require("tokenizer.ggml.unknown_token_id", int)


def encoder_frame(metadata: Metadata, ids: Mapping[str, int]) -> processors.TemplateProcessing:
    """The special tokens around a text or a pair, as BERT, RoBERTa or ModernBERT was trained. Few files say."""
    if missing := [role for role in ("bos", "eos") if role not in ids]:
        raise metadata.file.error(f"lacks tokenizer.ggml.{missing[0]}_token_id")
    if metadata.get("tokenizer.ggml.model", str) == "bert":
        first, last, second = ["bos"], ["eos"], ["$B:1", "eos:1"]
    else:
        first, last = ([role] * metadata.get_or(f"tokenizer.ggml.add_{role}_token", True) for role in ("bos", "eos"))
        between = [] if metadata.get("general.architecture", str) == "modern-bert" else ["eos"]
        second = [*between, "$B:0", *last]
    single = [*first, "$A", *last]
    return processors.TemplateProcessing(single, single + second, [(role, ids[role]) for role in ("bos", "eos")])
