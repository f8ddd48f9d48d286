"""The two kinds of GGUF vocabulary, rebuilt as `tokenizers` pipelines."""

import logging
from collections.abc import Callable

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from stoker.checkpoint.gguf.metadata import Metadata
from stoker.checkpoint.gguf.pretokenizers import PRE_TOKENIZERS, SPACE_MARKING
from stoker.checkpoint.pieces import SPACE_MARK, sentencepiece_decoder

logger = logging.getLogger(__name__)

_LONGEST_MERGED_PIECE = 512  # SentencePiece's own limit; finding a piece's merges is quadratic in its length

# A pipeline, and whether it starts text with BOS where the file does not say.
Pipeline = tuple[tokenizers.Tokenizer, bool]
Merges = list[tuple[str, str]]


def _bpe(metadata: Metadata, vocab: dict[str, int]) -> Pipeline:
    name = metadata.get("tokenizer.ggml.pre", str)
    if not name:
        logger.warning("%s names no pre-tokenizer; using the default, which may not suit it", metadata.file.path)
    if name in SPACE_MARKING:
        return _space_marking(metadata, vocab, _merges(metadata, vocab), prefixed=False), SPACE_MARKING[name]
    pre = PRE_TOKENIZERS.get(name or "default")
    if pre is None:
        supported = ", ".join((*PRE_TOKENIZERS, *SPACE_MARKING))
        raise metadata.file.error(f"has unsupported pre-tokenizer {name}; supported: {supported}")
    backend = tokenizers.Tokenizer(models.BPE(vocab, _merges(metadata, vocab), ignore_merges=pre.ignore_merges))
    if metadata.get_or("tokenizer.ggml.normalizer.nfc", pre.nfc):
        backend.normalizer = normalizers.NFC()
    backend.pre_tokenizer = pre.build()
    backend.decoder = decoders.ByteLevel()
    return backend, pre.add_bos


def _merges(metadata: Metadata, vocab: dict[str, int]) -> Merges:
    merges = []
    for merge in metadata.strings("tokenizer.ggml.merges"):
        left, _, right = merge.partition(" ")
        if left + right not in vocab:  # the library would panic
            raise metadata.file.error(f"the merge {merge!r} makes a token that is not in the vocabulary")
        merges.append((left, right))
    return merges


def _sentencepiece(metadata: Metadata, vocab: dict[str, int]) -> Pipeline:
    # SentencePiece joins the neighbours that make the best-scoring piece: BPE with every split of a piece as a merge.
    scores = metadata.numbers("tokenizer.ggml.scores", len(vocab)).tolist()
    merges = [
        (piece[:cut], piece[cut:])
        for piece in sorted(vocab, key=lambda piece: -scores[vocab[piece]])
        if len(piece) <= _LONGEST_MERGED_PIECE
        for cut in range(len(piece) - 1, 0, -1)
        if piece[:cut] in vocab and piece[cut:] in vocab
    ]
    return _space_marking(metadata, vocab, merges, metadata.get_or("tokenizer.ggml.add_space_prefix", True)), True


def _space_marking(metadata: Metadata, vocab: dict[str, int], merges: Merges, prefixed: bool) -> tokenizers.Tokenizer:
    unknown = "<unk>" if "<unk>" in vocab else None
    backend = tokenizers.Tokenizer(models.BPE(vocab, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    # This key also says whether a space follows each special token.
    if scheme := metadata.get("tokenizer.ggml.metaspace.prepend_scheme", str):
        backend.pre_tokenizer = pre_tokenizers.Metaspace(SPACE_MARK, prepend_scheme=scheme, split=False)
        prefixed = scheme != "never"
    else:
        prefix = [normalizers.Prepend(SPACE_MARK)] if prefixed else []
        backend.normalizer = normalizers.Sequence([normalizers.Replace(" ", SPACE_MARK), *prefix])
    backend.decoder = sentencepiece_decoder(space_prefix=prefixed)
    return backend


VOCABULARIES: dict[str, Callable[[Metadata, dict[str, int]], Pipeline]] = {"gpt2": _bpe, "llama": _sentencepiece}
