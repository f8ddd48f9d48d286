"""From a checkpoint to the ways in which its hidden states can be read."""

from stoker.checkpoint.checkpoint import Checkpoint
from stoker.checkpoint.files import model_error
from stoker.checkpoint.sentence import is_sentence_folder, read_pipeline, read_wording
from stoker.errors import ModelError
from stoker.graph.program import Program
from stoker.models import read_classifier, state_scale
from stoker.models.heads import Embedder, Heads, normalize


def read_heads(checkpoint: Checkpoint, program: Program) -> Heads:
    """A model that generates is served even if it cannot embed."""
    scale = state_scale(checkpoint)
    if classifier := read_classifier(checkpoint, program):
        if is_sentence_folder(checkpoint.path):
            wording = read_wording(checkpoint.path)
            if wording.as_chat or wording.prompts.get(wording.default_prompt or ""):
                raise model_error(checkpoint.name, "a cross-encoder with a prompt or a chat template is not supported")
        return Heads(False, "it is a classifier", classifier, scale)
    try:
        return Heads(bool(program.head), _embedder(checkpoint, program), scale=scale)
    except ModelError as error:
        if not program.head:
            raise
        return Heads(True, str(error).replace(str(checkpoint.path), checkpoint.name))


def _embedder(checkpoint: Checkpoint, program: Program) -> Embedder:
    folder, width = checkpoint.path, program.hidden.width
    if own := checkpoint.embedding:
        steps = (normalize,) if own.normalizes else ()
        return Embedder(width, (own.pooling,), steps, own.pools_prompt, own.wording, own.max_tokens)
    if not is_sentence_folder(folder):
        return Embedder(width, ("lasttoken" if program.causal else "mean",))
    return Embedder.declared(read_pipeline(folder), read_wording(folder), width, checkpoint.text_tokens)
