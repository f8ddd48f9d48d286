"""What a model is and how much memory it takes, without loading its weights."""

from dataclasses import dataclass
from pathlib import Path

from stoker.backends.native.cache import CacheMap
from stoker.backends.native.lowering import activation_bytes
from stoker.backends.quantize import quantize_program
from stoker.backends.runner import CacheLayout
from stoker.chat.template import read_template
from stoker.checkpoint.open import open_model_or_adapter
from stoker.checkpoint.quantize import target_format
from stoker.checkpoint.tokenizer import Tokenizer
from stoker.config import Config
from stoker.models import trace
from stoker.placement.host import usable_cores


@dataclass(frozen=True, kw_only=True)
class Facts:
    """`weight_format` is the one that most of the weights have in memory. `generation` has the sampling defaults."""

    architecture: str
    container: str  # gguf or safetensors
    weight_format: str
    parameters: int
    weight_bytes: int
    activation_bytes: int
    own_context: int
    layout: CacheLayout
    generation: dict[str, float]
    chat_template: str | None
    special_tokens: dict[str, str]

    @property
    def parameters_text(self) -> str:
        return f"{self.parameters / 1e9:.1f}B" if self.parameters >= 1e9 else f"{self.parameters / 1e6:.0f}M"

    @property
    def takes_tools(self) -> bool:
        return "tools" in (self.chat_template or "")


def survey(config: Config, tokenizer: Tokenizer | None = None) -> Facts:
    """Downloads the model if need be. A `tokenizer` that is at hand saves reading it again."""
    checkpoint, adapter = open_model_or_adapter(
        config.model, revision=config.revision, token=config.hf_token, offline=config.offline
    )
    program = trace(checkpoint)
    if config.quant:
        program = quantize_program(program, target_format(config.quant), config.threads or usable_cores(), report=False)
    sizes, weights = program.weight_bytes(), {each.weight for each in program.projections()}
    tokenizer = tokenizer or checkpoint.load_tokenizer()
    given = read_template(Path(config.chat_template)) if config.chat_template else None
    return Facts(
        architecture=checkpoint.config["model_type"],
        container="safetensors" if checkpoint.path.is_dir() else "gguf",
        weight_format=sizes.most_common(1)[0][0],
        parameters=sum(weight.rows * weight.columns for weight in weights),
        weight_bytes=sizes.total(),
        activation_bytes=activation_bytes(program, config.step_tokens),
        own_context=program.context,
        layout=CacheMap(program, config.kv_cache_dtype).layout,
        generation=dict(checkpoint.generation),
        chat_template=given or (adapter.chat_template if adapter else None) or tokenizer.chat_template,
        special_tokens=dict(tokenizer.special_tokens),
    )
