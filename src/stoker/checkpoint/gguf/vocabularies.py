"""The two kinds of GGUF vocabulary, rebuilt as `tokenizers` pipelines."""

import logging
from collections.abc import Callable

import tokenizers
from tokenizers import decoders, models, normalizers

from stoker.checkpoint.gguf.metadata import Metadata
from stoker.checkpoint.gguf.pretokenizers import PRE_TOKENIZERS
from stoker.checkpoint.pieces import SPACE_MARK, sentencepiece_decoder

logger = logging.getLogger(__name__)

_LONGEST_MERGED_PIECE = 512  # SentencePiece's own limit; finding a piece's merges is quadratic in its length

# A pipeline, and whether it starts text with BOS where the file does not say.
Pipeline = tuple[tokenizers.Tokenizer, bool]


def _byte_level(metadata: Metadata, vocab: dict[str, int]) -> Pipeline:
    name = metadata.get("tokenizer.ggml.pre", str)
    if not name:
        logger.warning("%s names no pre-tokenizer; using the default, which may not suit it", metadata.file.path)
    pre = PRE_TOKENIZERS.get(name or "default")
    if pre is None:
        raise metadata.file.error(f"has unsupported pre-tokenizer {name}; supported: {', '.join(PRE_TOKENIZERS)}")
    merges = []
    for merge in metadata.strings("tokenizer.ggml.merges"):
        left, _, right = merge.partition(" ")
        if left + right not in vocab:  # the library would panic
            raise metadata.file.error(f"the merge {merge!r} makes a token that is not in the vocabulary")
        merges.append((left, right))
    backend = tokenizers.Tokenizer(models.BPE(vocab, merges, ignore_merges=pre.ignore_merges))
    if metadata.get_or("tokenizer.ggml.normalizer.nfc", pre.nfc):
        backend.normalizer = normalizers.NFC()
    backend.pre_tokenizer = pre.build()
    backend.decoder = decoders.ByteLevel()
    return backend, pre.add_bos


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
    unknown = "<unk>" if "<unk>" in vocab else None
    backend = tokenizers.Tokenizer(models.BPE(vocab, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    encoding: list[normalizers.Normalizer] = [normalizers.Replace(" ", SPACE_MARK)]
    if prefixed := metadata.get_or("tokenizer.ggml.add_space_prefix", True):
        encoding.append(normalizers.Prepend(SPACE_MARK))
    backend.normalizer = normalizers.Sequence(encoding)
    backend.decoder = sentencepiece_decoder(space_prefix=prefixed)
    return backend, True


VOCABULARIES: dict[str, Callable[[Metadata, dict[str, int]], Pipeline]] = {"gpt2": _byte_level, "llama": _sentencepiece}
