"""The base in transformers, with a LoRA adapter and perhaps a pointer head."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import peft
import torch
import transformers
from peft.helpers import disable_input_dtype_casting
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from stoker.errors import ConfigError
from stoker.graph.ops.experts import Experts
from stoker.graph.ops.recurrent import SelectiveScan
from stoker.graph.ops.rowwise import Activate
from stoker.graph.program import Paged, Program, Recurrent
from stoker.tune.base import Base
from stoker.tune.settings import TuneSettings
from stoker.tune.terms import Encoded, OptionLoss, Pack, Term, pack

HEAD_DIM = 256
_TARGETS = {
    *("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"),
    *("in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj", "in_proj_qkvz", "in_proj_ba", "in_proj"),
    *("w1", "w2", "w3", "qkv_proj", "gate_up_proj", "input_linear", "output_linear"),
    *("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "linear"),
}
_TOWERS = re.compile(r".*(vision|visual|audio|projector|connector).*")
_LOGIT_ROWS = 256  # at 250,000 words, a quarter of a gigabyte


class Learner:
    """The base has the type `dtype`. What is trained is always float32."""

    def __init__(self, base: Base, settings: TuneSettings, device: torch.device, dtype: str) -> None:
        transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
        self.device, self.dtype = device, _dtype(dtype, device)
        model = _load(base, dtype=self.dtype, device_map=device)
        model.requires_grad_(False)
        self._backbone = model.model
        self._vocabulary: Tensor = model.get_output_embeddings().weight
        self._logit_scale = base.logit_scale
        self._soft_cap = next((op.limit for op in base.program.head if isinstance(op, Activate)), None)
        self.longest_in_tree = _longest_in_tree(base.program)

        pointer = settings.objective == "pointer"
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(settings.seed)
            self.adapted: Any = _adapt(self._backbone if pointer else model, base.program, settings, pointer)
            width = self._vocabulary.shape[1]
            self.head = nn.ModuleDict({name: nn.Linear(width, HEAD_DIM) for name in "qk" if pointer}).to(device)
        model.eval()  # no dropout, so a step depends on its lines alone
        named = (*self.adapted.named_parameters(), *self.head.named_parameters("head"))
        self.trained: dict[str, nn.Parameter] = {name: each for name, each in named if each.requires_grad}

        self._recompute_above = settings.recompute_above
        self._layers = [each for each in self._backbone.modules() if isinstance(each, GradientCheckpointingLayer)]
        self._backbone.activation_checkpointing_enable({"use_reentrant": False})
        self._backbone.disable_input_require_grads()

    def hidden_states(self, pack: Pack) -> Tensor:
        """After the final norm, with a row for each of the pack's tokens."""
        for layer in self._layers:
            layer.training = pack.tokens.size > self._recompute_above  # not its children's: this only recomputes
        tokens, positions = (torch.as_tensor(each, device=self.device) for each in (pack.tokens, pack.positions))
        mixed = torch.autocast(self.device.type, self.dtype) if self.dtype != torch.float32 else nullcontext()
        with mixed:
            result = self._backbone(tokens, attention_mask=self._mask(pack), position_ids=positions, use_cache=False)
        hidden: Tensor = result.last_hidden_state
        return hidden.flatten(0, 1)

    def without_casts(self) -> Any:
        """PEFT would keep a float32 copy of every layer's input, which autocast only converts back."""
        return disable_input_dtype_casting(self.adapted)

    def token_logits(self, hidden: Tensor) -> Tensor:
        return self._finished((hidden.to(self.dtype) @ self._vocabulary.T).float())

    def label_logits(self, hidden: Tensor, ids: Tensor) -> Tensor:
        return self._finished(self._vocabulary[ids].float() @ hidden[0].float())

    def _finished(self, products: Tensor) -> Tensor:
        logits = products * self._logit_scale
        return (logits / self._soft_cap).tanh() * self._soft_cap if self._soft_cap else logits

    def pointer_logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self.head["k"](hidden[:-1].float()) @ self.head["q"](hidden[-1].float())
        return logits / math.sqrt(HEAD_DIM)

    def weights(self) -> dict[str, Tensor]:
        return {name: each.detach().to("cpu", copy=True) for name, each in self.trained.items()}

    def load(self, weights: Mapping[str, Tensor]) -> None:
        for name, each in self.trained.items():
            each.detach().copy_(weights[name])

    def _mask(self, pack: Pack) -> Tensor | None:
        if pack.ends is None:
            return None
        ends = torch.as_tensor(pack.ends, device=self.device)
        seen = (torch.arange(len(ends), device=self.device)[:, None] < ends).tril()
        return torch.where(seen, 0, torch.finfo(self.dtype).min).to(self.dtype)[None, None]


def _load(base: Base, **options: Any) -> Any:
    config = transformers.AutoConfig.from_pretrained(base.folder, **base.corrections)
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope" and base.program.context > rope["original_max_position_embeddings"]:
        rope["short_factor"] = rope["long_factor"]  # as it will be served
    alone = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    kind = transformers.AutoModelForCausalLM if alone else transformers.AutoModelForImageTextToText
    return kind.from_pretrained(base.folder, config=config, **options)


def _adapt(model: Any, program: Program, settings: TuneSettings, bare: bool) -> Any:
    modules = [name for name, each in model.named_modules() if isinstance(each, nn.Linear)]
    has_mamba = any(isinstance(op, SelectiveScan) for op in program.body)
    targets = _TARGETS - {"out_proj"} if has_mamba else _TARGETS  # which PEFT refuses there
    paths = [name.split(".") for name in modules if not _TOWERS.fullmatch(name)]
    # PEFT would take a bare `down_proj` to mean the routed experts' too.
    parts = 2 if any(isinstance(op, Experts) for op in program.body) else 1
    config = peft.LoraConfig(
        task_type="FEATURE_EXTRACTION" if bare else "CAUSAL_LM",
        r=settings.rank,
        lora_alpha=settings.lora_alpha or 2 * settings.rank,
        target_modules=sorted({".".join(path[-parts:]) for path in paths if path[-1] in targets}),
        exclude_modules=_TOWERS.pattern if any(map(_TOWERS.fullmatch, modules)) else None,
    )
    return peft.get_peft_model(model, config)


def _dtype(name: str, device: torch.device) -> torch.dtype:
    if name == "float16":
        raise ConfigError("gradients underflow in float16; tune with --dtype bfloat16 or float32")
    fast = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if name == "bfloat16" or (name == "auto" and fast) else torch.float32


def _longest_in_tree(program: Program) -> float:
    """One mask serves all layers while no window is outgrown. A recurrent layer obeys no mask."""
    if any(isinstance(op, Recurrent) for op in program.body):
        return 0
    return min((op.reach.window or math.inf for op in program.body if isinstance(op, Paged)), default=math.inf)


@dataclass(frozen=True)
class Scored:
    """`loss` is not yet weighted, and is summed over `count` predictions. Only a readout has `logits`."""

    line: int
    term: Term
    loss: Tensor
    count: int
    logits: Tensor | None = None


def passes(learner: Learner, lines: Sequence[Encoded], budget: int) -> Iterator[tuple[list[Scored], int]]:
    """Each forward pass's terms, and how many tokens it computed."""
    terms = [(each.line, term) for each in lines for term in each.terms]
    for packed in pack((term.tokens for _, term in terms), budget, learner.longest_in_tree):
        held = [(line, term) for line, term in terms if term.tokens in packed.places]
        places = [packed.places[term.tokens][list(term.positions)] for _, term in held]
        wanted = torch.as_tensor(np.concatenate(places), device=learner.device)
        states = learner.hidden_states(packed).index_select(0, wanted).split([len(each) for each in places])
        yield [_score(learner, *each, hidden) for each, hidden in zip(held, states, strict=True)], packed.tokens.size


def _score(learner: Learner, line: int, term: Term, hidden: Tensor) -> Scored:
    if isinstance(term, OptionLoss):
        if term.label_ids is None:
            logits = learner.pointer_logits(hidden)
        else:
            logits = learner.label_logits(hidden, torch.tensor(term.label_ids, device=learner.device))
        return Scored(line, term, cross_entropy(logits, logits.new_tensor(term.target)), 1, logits)

    def loss(rows: Tensor, following: Tensor) -> Tensor:
        return cross_entropy(learner.token_logits(rows), following, reduction="sum")

    following = torch.tensor([term.tokens[each + 1] for each in term.positions], device=learner.device)
    if len(following) <= _LOGIT_ROWS:
        return Scored(line, term, loss(hidden, following), len(following))
    blocks = zip(hidden.split(_LOGIT_ROWS), following.split(_LOGIT_ROWS), strict=True)
    losses = [checkpoint(loss, *block, use_reentrant=False) for block in blocks]
    return Scored(line, term, torch.stack(losses).sum(), len(following))
