"""How each `tokenizer.ggml.pre` cuts text into words before byte-level BPE."""

from dataclasses import dataclass

from tokenizers import Regex, pre_tokenizers


@dataclass(frozen=True)
class PreTokenizer:
    """Each pattern further splits the pieces left by the one before.

    `ignore_merges`: a word that is in the vocabulary is taken whole. `add_bos` applies where the file does not say.
    `nfc`: the model was trained on composed Unicode, which GGUF has no key for.
    """

    patterns: tuple[str, ...]
    ignore_merges: bool = False
    add_bos: bool = False
    nfc: bool = False

    def build(self, *, add_prefix_space: bool = False) -> pre_tokenizers.PreTokenizer:
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in self.patterns]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space, use_regex=False)
        return pre_tokenizers.Sequence([*splits, to_bytes])


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGIT = r"\p{N}"
_THREE_DIGITS = r"\p{N}{1,3}"
_CJK = r"[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"


def _gpt4(digits: str, letters: str = r"\p{L}") -> str:
    return rf"{_CONTRACTION}|{_LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased(digits: str, ending: str = "") -> str:
    """As the models were trained. llama.cpp approximates this, and differs on marks and non-ASCII case."""
    words = rf"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_DEEPSEEK_LLM = (
    r"[\r\n]",
    # The model lists these range by range: the cased letters, less a few rare scripts and the mathematical ones.
    r"\s?[[\p{Lu}\p{Ll}\p{Lt}]&&[^\u2d00-\u2d2f\ua7c0-\ua7ff\uab30-\uab6f\x{16e40}-\x{1d7ff}]]+",
    r"\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+\z",
    _CJK,
    r"\p{N}+",
)
_DEEPSEEK_V3 = (
    _THREE_DIGITS,
    r"[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
)

_BY_NAMES = {
    "default": PreTokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    "gpt-2 phi-2 mpt olmo jais trillion granite-docling exaone4 mellum gigachat": PreTokenizer((_GPT2,)),
    "smollm refact starcoder command-r codeshell exaone minerva-7b": PreTokenizer((_DIGIT, _GPT2)),
    "falcon": PreTokenizer((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "llama-bpe llama3 llama-v3 falcon3 pixtral": PreTokenizer(
        (_gpt4(_THREE_DIGITS),), ignore_merges=True, add_bos=True
    ),
    "dbrx smaug-bpe glm4 chatglm-bpe": PreTokenizer((_gpt4(_THREE_DIGITS),)),
    "stablelm2": PreTokenizer((_gpt4(_DIGIT),)),
    "qwen2 deepseek-r1-qwen megrez": PreTokenizer((_gpt4(_DIGIT),), nfc=True),
    "qwen35": PreTokenizer((_gpt4(_DIGIT, r"\p{L}\p{M}"),), nfc=True),
    "tekken": PreTokenizer((_cased(_DIGIT),), ignore_merges=True, add_bos=True),
    "gpt-4o llama4": PreTokenizer((_cased(_THREE_DIGITS, f"{_CONTRACTION}?"),)),
    "deepseek-llm": PreTokenizer(_DEEPSEEK_LLM),
    "deepseek-coder": PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, _DIGIT)),
    "deepseek-v3": PreTokenizer(_DEEPSEEK_V3),
}
PRE_TOKENIZERS = {name: entry for names, entry in _BY_NAMES.items() for name in names.split()}
