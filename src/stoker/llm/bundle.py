"""What a model is, before it is loaded: the first step of `open_bundle`, `plan_model`, `build`."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from stoker.chat.images.outline import TowerOutline, outline_tower, reserved_for
from stoker.chat.template import read_template
from stoker.checkpoint.adapter import Adapter
from stoker.checkpoint.checkpoint import Checkpoint
from stoker.checkpoint.files import model_error
from stoker.checkpoint.identity import Identity
from stoker.checkpoint.open import (
    Pins,
    open_adapter,
    open_checkpoint,
    open_headers,
    open_model_or_adapter,
    pinned,
    with_settings,
)
from stoker.checkpoint.quantize import target_format
from stoker.checkpoint.tokenizer import Tokenizer
from stoker.config import Config
from stoker.errors import ConfigError, ModelError
from stoker.graph.adapters import adapt_program
from stoker.graph.program import Program
from stoker.graph.quantize import quantize_program
from stoker.llm.decision_heads import DecisionHead, read_decision_heads
from stoker.llm.heads import read_heads
from stoker.models import ignored_keys, trace
from stoker.models.dflash import trace_dflash
from stoker.models.gemma4_assistant import trace_assistant
from stoker.models.heads import Heads
from stoker.models.mtp import trace_mtp
from stoker.planning.plan import ModelOutline
from stoker.system.interpreter import lazy, starting_up
from stoker.system.resources import usable_cores

log = logging.getLogger("stoker")

# What a draft model and a reward model take from the settings of the model that they serve.
_SHARED = ("hf_token", "offline", "threads", "device", "backend", "dtype", "kv_cache_dtype")


@dataclass(frozen=True)
class Bundle:
    """Opening one reads headers and small tensors. What costs more is read when it is first asked for.

    A model that is itself an adapter is among `adapters`, under the model's name.
    """

    config: Config
    checkpoint: Checkpoint
    adapters: Mapping[str, Adapter]
    stored: Program  # with the adapters, and before `--quant`
    sized: Program  # after it, but fit only for planning
    identity: Identity  # the key for all that is resumed or cached on disk
    pins: Pins = field(default_factory=dict)
    template: str | None = None  # that `--chat-template` gives
    draft: "Bundle | None" = None
    reward: "Bundle | None" = None

    @property
    def outline(self) -> ModelOutline:
        draft, reward = self.draft.sized if self.draft else None, self.reward.outline if self.reward else None
        return ModelOutline(self.config, self.sized, draft, reserved_for(self.tower), reward)

    @property
    def paths(self) -> list[Path]:
        """Its folder or GGUF file, and those of its adapters and its draft."""
        own = [self.checkpoint.path, *(adapter.folder for adapter in self.adapters.values())]
        return own + (self.draft.paths if self.draft else [])

    @lazy
    def program(self) -> Program:
        """To be run. Only NVFP4 must read the weights for that, to find each tensor's scale."""
        if not self.config.quant or (target := target_format(self.config.quant)).name != "NVFP4":
            return self.sized
        return quantize_program(self.stored, target, self.config.threads or usable_cores(), report=False)

    @lazy
    def tokenizer(self) -> Tokenizer:
        return self.checkpoint.load_tokenizer()

    @lazy
    def tower(self) -> TowerOutline | str:
        """Or why images are refused."""
        return outline_tower(self.config, self.checkpoint)

    @lazy
    def heads(self) -> Heads:
        return read_heads(self.checkpoint, self.sized)

    @lazy
    def decision_heads(self) -> dict[str, DecisionHead]:
        """By name, the model's own too."""
        return read_decision_heads(self.config, self.checkpoint, self.sized, self.adapters)

    def templates(self, name: str) -> tuple[str | None, str | None]:
        """The sources, for chats and for chats with tools, that one of its names has in place of the tokenizer's."""
        if self.template:
            return self.template, None
        adapter = self.adapters.get(name)
        return (adapter.chat_template, adapter.tool_template) if adapter else (None, None)


@starting_up()
def open_bundle(config: Config, pins: Pins | None = None, *, headers_only: bool = False, quiet: bool = False) -> Bundle:
    """A second opening gives the `pins` of the first, and may be `quiet`.

    With `headers_only` nothing is downloaded, and it can only be planned.
    """
    # A wrong path must not wait for a download.
    template = read_template(Path(config.chat_template)) if config.chat_template and not headers_only else None
    with pinned(pins := {} if pins is None else pins):
        reward = open_reward(config, headers_only=headers_only, quiet=quiet) if config.reward_model else None
        bundle = _open(config, headers_only=headers_only, quiet=quiet)
        draft = _open_draft(bundle, headers_only, quiet) if config.draft_model else _find_drafter(bundle, quiet)
    reward = replace(reward, pins=pins) if reward else None
    return replace(bundle, pins=pins, template=template, draft=draft, reward=reward)


@starting_up()
def open_program(config: Config, *, or_encoder: bool = False) -> tuple[Checkpoint, Program]:
    """A model that generates, and no more, for a tool that makes its own batches."""
    if config.lora:
        raise ConfigError("this command does not apply adapters; leave out --lora")
    bundle = _open(config, may_adapt=False)
    if bundle.sized.causal or not or_encoder:
        require_head(bundle.checkpoint, bundle.sized)
    return bundle.checkpoint, bundle.program


def open_reward(config: Config, *, headers_only: bool = False, quiet: bool = False) -> Bundle:
    """`config` is that of the model that it judges. It runs as stored."""
    try:
        reward = _open(_companion(config, config.reward_model), headers_only=headers_only, quiet=quiet)
    except ModelError as error:
        raise ModelError(f"--reward-model: {error}") from None
    if reward.sized.head:
        raise ModelError(f"--reward-model needs a sequence classifier, and {reward.config.model} generates text")
    return reward


def require_head(checkpoint: Checkpoint, program: Program) -> None:
    if not program.head:
        raise model_error(checkpoint.name, "only embeds or scores text, and this needs a model that generates it")


def _open_draft(target: Bundle, headers_only: bool, quiet: bool) -> Bundle:
    """It computes as the main model does, but whole and on one device."""
    config = target.config
    own, opener = _draft_config(config, config.draft), open_headers if headers_only else open_checkpoint
    try:
        checkpoint = opener(own.model, token=own.hf_token, offline=own.offline)
        if checkpoint.only_drafts:
            if not (draft := _own_drafter(target, checkpoint)):
                raise model_error(checkpoint.name, f"is no drafter for {config.model}")
            return draft
        draft = _traced(own, checkpoint, {}, headers_only=headers_only, quiet=quiet)
        require_head(draft.checkpoint, draft.sized)
    except ModelError as error:
        raise ModelError(f"--draft takes `auto`, `ngram`, `none` or a model: {error}") from None
    return draft


def _find_drafter(target: Bundle, quiet: bool) -> Bundle | None:
    """The one in its own files, or else in its side file. The model is whole without."""
    if target.config.draft not in (None, "auto") or not target.sized.head:
        return None
    try:
        if (inner := _own_drafter(target, None)) or not (side := target.checkpoint.drafter):
            return inner
        if isinstance(side, str):
            raise ModelError(side)
        return _own_drafter(target, side)
    except ModelError as error:
        log.log(logging.DEBUG if quiet else logging.WARNING, "The model's own drafter is not used: %s", error)
        return None


def _own_drafter(target: Bundle, side: Checkpoint | None) -> Bundle | None:
    model = target.checkpoint, target.stored
    apart = side and (trace_assistant(side, *model) or trace_dflash(side, *model))
    if not (stored := apart or trace_mtp(*model, side)):
        return None
    config, quant = _draft_config(target.config, side.name if side else target.config.model), target.config.quant
    sized = quantize_program(stored, target_format(quant), 1, report=False, sizes_only=True) if quant else stored
    identity = Identity(config, side.path, {}) if side else target.identity
    return Bundle(config, side or target.checkpoint, {}, stored, sized, identity)


def _draft_config(config: Config, model: str | None) -> Config:
    return replace(_companion(config, model), quant=config.quant)


def _companion(config: Config, model: str | None) -> Config:
    assert model
    return Config(model=model, **{name: getattr(config, name) for name in _SHARED})


def _open(config: Config, *, headers_only: bool = False, quiet: bool = False, may_adapt: bool = True) -> Bundle:
    if config.quant:
        target_format(config.quant)  # a typing error must not wait for a download
    revision, token, offline = config.revision, config.hf_token, config.offline
    adapters = {name: open_adapter(source, token=token, offline=offline) for name, source in config.adapters.items()}
    if may_adapt and not headers_only:
        checkpoint, own = open_model_or_adapter(config.model, revision=revision, token=token, offline=offline)
        adapters = {config.name: own, **adapters} if own else adapters
    else:
        opener = open_headers if headers_only else open_checkpoint
        checkpoint = opener(config.model, revision=revision, token=token, offline=offline)
    if checkpoint.only_drafts:
        raise model_error(checkpoint.name, "holds only a drafter; name its model, and pass this with --draft")
    return _traced(config, checkpoint, adapters, headers_only=headers_only, quiet=quiet)


def _traced(
    config: Config, checkpoint: Checkpoint, adapters: Mapping[str, Adapter], *, headers_only: bool, quiet: bool
) -> Bundle:
    checkpoint, target = with_settings(checkpoint, config), target_format(config.quant) if config.quant else None
    stored = adapt_program(trace(checkpoint, config.max_model_len), list(adapters.values()))
    if not (quiet or headers_only) and (ignored := ignored_keys(checkpoint)):
        log.warning("%s: stoker does not apply these settings: %.500r", checkpoint.name, ignored)
    sized = quantize_program(stored, target, 1, report=not quiet, sizes_only=True) if target else stored
    folders = {name: adapter.folder for name, adapter in adapters.items()}
    identity = Identity(config, checkpoint.path, folders, checkpoint.preset, checkpoint.projector)
    return Bundle(config, checkpoint, adapters, stored, sized, identity)
