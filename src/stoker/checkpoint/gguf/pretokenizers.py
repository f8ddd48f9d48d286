"""How each `tokenizer.ggml.pre` cuts text into words before byte-level BPE."""

from dataclasses import dataclass

from tokenizers import Regex, pre_tokenizers


@dataclass(frozen=True)
class PreTokenizer:
    """Each pattern further splits the pieces left by the one before.

    `ignore_merges`: a word that is in the vocabulary is taken whole. `add_bos` applies where the file does not say.
    `nfc`: the model was trained on composed Unicode, which few files say.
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


def _cased_words(ending: str, upper: str = _UPPER, lower: str = _LOWER) -> str:
    return rf"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"


def _cased(digits: str, ending: str = "") -> str:
    """As the models were trained. llama.cpp approximates this, and differs on marks and non-ASCII case."""
    return rf"{_cased_words(ending)}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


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

_GPT4O = _cased(_THREE_DIGITS, f"{_CONTRACTION}?")
_THOUSANDS = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))"  # digits in threes, counted from the right
_BLOOM = r" ?[^(\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_WORDS = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+"
_SINGLE_BREAKS = r"|[\r\n]|\s+(?!\S)|\s+"
_NOT_HAN = r"&&[^\p{Han}]]"
_KIMI = (
    r"\p{Han}+|"
    + _cased_words(f"{_CONTRACTION}?", _UPPER[:-1] + _NOT_HAN, _LOWER[:-1] + _NOT_HAN)
    + rf"|{_THREE_DIGITS}|{_SYMBOLS}[\r\n]*|{_SPACES}"
)
_JAIS2_SPACES = "|".join(rf"\s{{{count}}}(?!\S)" for count in (512, 256, 128, 64, 32, 16, 8, 4, "1,2"))
_YOUTU_SCRIPTS = (
    r"[\uac00-\ud7a3\u3131-\u318e]+|[\uff01\u2026\u201c\u201d\u2018\u2019\u2014\uff1a\uff1b\uff0c\u3001-\u303f"
    rf"\ufe30-\ufe4f]+|[\u3105-\u312f]+|{_DEEPSEEK_V3[1]}"
)
_AFMOE_SCRIPTS = (
    r"[\u4e00-\u9fff\u3400-\u4dbf\uf900-\ufaff\u3040-\u30ff\uff65-\uff9f\u2f00-\u2fdf\u0e40-\u0eff\u1780-\u17ff"
    r"\u1000-\u109f\uaa60-\uaa7f\ua9e0-\ua9ff\uac00-\ud7af\u1100-\u11ff]+"
)
_CHAMELEON = ("<sentinel:[0-9]+>", "IMGIMG[A-I]{1,4}Z", r"[\t\n]|    |  ", _DIGIT, r"[\p{P}!-/:-@\[-`{-~]", _GPT2)

# A file that stoker writes has the first name that fits.
_BY_NAMES = {
    "default": PreTokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    "gpt-2 phi-2 mpt olmo jais trillion granite-docling exaone4 mellum gigachat a.x-4.0": PreTokenizer((_GPT2,)),
    "jina-es jina-de jina-v1-en jina-v2-es jina-v2-de jina-v2-code roberta-bpe": PreTokenizer((_GPT2,)),
    "modern-bert": PreTokenizer((_GPT2,), nfc=True),
    "smollm refact starcoder command-r codeshell exaone minerva-7b mellum2": PreTokenizer((_DIGIT, _GPT2)),
    "falcon": PreTokenizer((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2 jina-v5-nano": PreTokenizer(
        (_gpt4(_THREE_DIGITS),), ignore_merges=True, add_bos=True
    ),
    "dbrx smaug-bpe chatglm-bpe": PreTokenizer((_gpt4(_THREE_DIGITS),)),
    "glm4 glm5": PreTokenizer((_gpt4(_THREE_DIGITS),), ignore_merges=True),
    "stablelm2 hunyuan solar-open grok-2": PreTokenizer((_gpt4(_DIGIT),)),
    "qwen2 deepseek-r1-qwen megrez kormo f2llmv2 domyn-edge": PreTokenizer((_gpt4(_DIGIT),), nfc=True),
    "qwen35": PreTokenizer((_gpt4(_DIGIT, r"\p{L}\p{M}"),), nfc=True),
    "tekken pixtral nemotron-3.5-embed": PreTokenizer((_cased(_DIGIT),), ignore_merges=True, add_bos=True),
    "gpt-4o llama4 kanana2 talkie minimax-m2": PreTokenizer((_GPT4O,)),
    "granite-embed-multi-97m inkling2": PreTokenizer((_GPT4O,), ignore_merges=True),
    "deepseek-llm": PreTokenizer(_DEEPSEEK_LLM),
    "deepseek-coder": PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, _DIGIT)),
    "deepseek-v3 hunyuan-dense joyai-llm hy_v4": PreTokenizer(_DEEPSEEK_V3),
    "spark2_5": PreTokenizer(
        (*_DEEPSEEK_V3[:2], _DEEPSEEK_V3[2].replace(rf"[\r\n]*|{_SPACES}", _SINGLE_BREAKS), _DIGIT)
    ),
    "flint": PreTokenizer(
        (*_DEEPSEEK_V3[:2], rf"{_cased_words(f'{_CONTRACTION}?')}| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}")
    ),
    "k2-horizon": PreTokenizer(
        (rf"{_CONTRACTION}|{_LEAD}[\p{{L}}\p{{M}}\u200c\u200d]+|{_THREE_DIGITS}|{_SYMBOLS}[\r\n]*|{_SPACES}",)
    ),
    "zonos3": PreTokenizer((r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]{2,}[\r\n/]*| +(?!\S)",)),
    "bloom poro-chat gpt3-finnish": PreTokenizer((_BLOOM,)),
    "viking": PreTokenizer((_BLOOM, _DIGIT)),
    "chameleon": PreTokenizer(_CHAMELEON, add_bos=True),
    "superbpe": PreTokenizer((r"\p{N}+", _THOUSANDS)),
    "tiny_aya cohere2moe": PreTokenizer((r"\d{1,3}(?=(?:\d{3})*\b)", _GPT4O)),
    "tekken-num3": PreTokenizer((_cased(_THOUSANDS),), ignore_merges=True, add_bos=True),
    "afmoe": PreTokenizer((_THOUSANDS, _AFMOE_SCRIPTS, _DEEPSEEK_V3[2])),
    "youtu": PreTokenizer((_YOUTU_SCRIPTS, _cased(_DIGIT, f"{_CONTRACTION}?")), ignore_merges=True),
    "kimi-k2": PreTokenizer((_KIMI,)),
    "bailingmoe bailingmoe2 llada-moe": PreTokenizer((_gpt4(_DIGIT),)),
    "seed-coder": PreTokenizer((rf"{_WORDS}|{_DIGIT}|{_SYMBOLS}|{_SPACES}",)),
    "ufakzeka": PreTokenizer((_gpt4(_DIGIT).removeprefix(f"{_CONTRACTION}|"),)),
    "laguna": PreTokenizer((r"[^\n]+|\n+", _gpt4(_DIGIT))),
    "minicpm5": PreTokenizer((_THREE_DIGITS, _gpt4(r"\p{N}+")), ignore_merges=True),
    "jais-2": PreTokenizer((rf"{_WORDS}|{_THREE_DIGITS}|{_SYMBOLS}[\r\n]*|\s*[\r\n]+|{_JAIS2_SPACES}|\s",)),
    "exaone-moe": PreTokenizer(
        (rf"{_CONTRACTION}|{_LEAD}\p{{L}}\p{{M}}*(?: ?\p{{L}}\p{{M}}*)*|{_DIGIT}|{_SYMBOLS}[\r\n/]?|{_SPACES}",)
    ),
}
PRE_TOKENIZERS = {name: entry for names, entry in _BY_NAMES.items() for name in names.split()}
# These are not byte-level: they spell text as SentencePiece does, and do not cut it into words. With each, `add_bos`.
SPACE_MARKING = {"gemma4": True, "granite-embed-multi-311m": True, "sarvam-moe": False, "domyn-small": False}
