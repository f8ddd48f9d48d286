"""What a model is, without loading its weights."""

from dataclasses import dataclass
from pathlib import Path

from stoker.chat.formats.table import reasoning_format_of, tool_format_of
from stoker.chat.template import read_template
from stoker.checkpoint.open import open_model_or_adapter
from stoker.checkpoint.quantize import target_format
from stoker.checkpoint.tokenizer import Tokenizer
from stoker.config import Config
from stoker.graph.quantize import quantize_program
from stoker.llm.vision.outline import outline_tower
from stoker.models import trace
from stoker.models.wrappers import is_classifier


@dataclass(frozen=True, kw_only=True)
class Facts:
    """`weight_format` is the one that most of the weights have in memory. `generation` has the sampling defaults."""

    architecture: str
    container: str  # gguf or safetensors
    modified: float  # Unix time
    weight_format: str
    parameters: int
    weight_bytes: int
    own_context: int
    generation: dict[str, float]
    chat_template: str | None
    special_tokens: dict[str, str]
    generates: bool = True
    classifies: bool = False
    reads_images: bool = False
    tool_template: str | None = None

    @property
    def parameters_text(self) -> str:
        return f"{self.parameters / 1e9:.1f}B" if self.parameters >= 1e9 else f"{self.parameters / 1e6:.0f}M"

    @property
    def takes_tools(self) -> bool:
        return any(tool_format_of(each or "") for each in (self.tool_template, self.chat_template))

    @property
    def reasons(self) -> bool:
        return reasoning_format_of(self.chat_template or "") is not None


def survey(config: Config, tokenizer: Tokenizer | None = None) -> Facts:
    """A `tokenizer` that is at hand saves reading it again."""
    checkpoint, adapter = open_model_or_adapter(
        config.model, revision=config.revision, token=config.hf_token, offline=config.offline
    )
    program = trace(checkpoint)
    if config.quant:
        program = quantize_program(program, target_format(config.quant), 1, report=False, sizes_only=True)
    sizes, weights = program.weight_bytes(), {each.weight for each in program.projections()}
    tokenizer = tokenizer or checkpoint.load_tokenizer()
    given = read_template(Path(config.chat_template)) if config.chat_template else None
    templates = adapter if adapter and adapter.chat_template else tokenizer
    return Facts(
        architecture=checkpoint.config["model_type"],
        container="safetensors" if checkpoint.path.is_dir() else "gguf",
        modified=checkpoint.path.stat().st_mtime,
        weight_format=sizes.most_common(1)[0][0],
        parameters=sum(weight.rows * weight.columns for weight in weights),
        weight_bytes=sizes.total(),
        own_context=program.context,
        generation=dict(checkpoint.generation),
        chat_template=given or templates.chat_template,
        tool_template=None if given else templates.tool_template,
        special_tokens=dict(tokenizer.special_tokens),
        generates=bool(program.head),
        classifies=is_classifier(checkpoint.config),
        reads_images=not isinstance(outline_tower(config, checkpoint), str),
    )
