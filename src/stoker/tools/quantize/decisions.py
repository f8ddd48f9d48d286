"""A model's decision heads as GGUF's keys and tensors. A pointer head is written as llama-server reads kev's."""

import numpy as np

from stoker.checkpoint.checkpoint import Checkpoint
from stoker.checkpoint.decision_settings import QUESTION_TYPES
from stoker.checkpoint.declared_decisions import DeclaredDecisions
from stoker.checkpoint.gguf.decisions import DELIMITERS_KEY, HEAD_BIAS, HEAD_WEIGHT, TEMPLATE_KEY
from stoker.checkpoint.gguf.model import QUESTION_HEADS_KEY, TRAINED_ON_KEY
from stoker.checkpoint.pointer_head import read_pointer_head
from stoker.checkpoint.weight import Weight
from stoker.decisions.pointer_prompt import KEV_DELIMITERS
from stoker.decisions.trained_on import trained_on_text
from stoker.llm.decision_heads import question_heads_text
from stoker.tools.quantize.container import Keys
from stoker.tools.quantize.tensors import Part, Tensors

# What `PointerPrompter` writes.
_KEV_TEMPLATE = (
    "{0}{{{{ state }}}}{1}{{{{ instructions }}}}{{% for option in options %}}{2}{option}{3}{{% endfor %}}{4}"
).format(
    *KEV_DELIMITERS,
    option="{% if type == 'noul' %}{{ 'yes' if option.key == 'true' else 'no' }}"
    "{% elif type == 'choice' %}{{ option.key }}{% endif %}"
    "{% if option.description %}{{ '' if type == 'score' else ': ' }}{{ option.description }}{% endif %}",
)


def decision_entries(checkpoint: Checkpoint, prefix: str) -> tuple[Keys, Tensors]:
    carried = {
        QUESTION_HEADS_KEY: question_heads_text(checkpoint),
        TRAINED_ON_KEY: trained_on_text(checkpoint.path, checkpoint.trained_on),
    }
    keys: Keys = {key: text for key, text in carried.items() if text}
    declared = checkpoint.declared_decisions
    if head := read_pointer_head(checkpoint.path):
        temperatures = dict.fromkeys(map(str, QUESTION_TYPES), head.temperature)
        declared = DeclaredDecisions("kev", None if head.delimiters else _KEV_TEMPLATE, temperatures, head=head)
    if not declared:
        return keys, {}
    keys[f"{prefix}.decision.type"] = declared.kind
    keys |= {f"{prefix}.decision.temperature.{name}": each for name, each in declared.temperatures.items()}
    keys |= {f"{prefix}.decision.score_bias.{name}": each for name, each in declared.score_bias.items()}
    keys |= {TEMPLATE_KEY: declared.template} if declared.template else {}
    if not (head := declared.head):
        return keys, {}
    keys[f"{prefix}.embedding_length_out"] = 2 * len(head.query)
    keys |= {DELIMITERS_KEY: np.array(head.delimiters, np.int32)} if head.delimiters else {}
    halves = {HEAD_WEIGHT: (head.query, head.key), HEAD_BIAS: (head.query_bias, head.key_bias)}
    weights = (Weight.from_floats(name, np.concatenate(each)) for name, each in halves.items())
    return keys, {each.name: [Part(each.name, each, slice(None))] for each in weights}
