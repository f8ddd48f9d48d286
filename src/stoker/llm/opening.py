"""From settings to a program, with its adapters and quantisation applied."""

import logging
from collections.abc import Sequence

from stoker.checkpoint.adapter import Adapter
from stoker.checkpoint.checkpoint import Checkpoint
from stoker.checkpoint.files import model_error
from stoker.checkpoint.open import open_adapter, open_checkpoint, open_headers, open_model_or_adapter
from stoker.checkpoint.quantize import target_format
from stoker.config import Config
from stoker.errors import ConfigError
from stoker.graph.adapters import adapt_program
from stoker.graph.program import Program
from stoker.graph.quantize import quantize_program
from stoker.models import ignored_keys, trace
from stoker.system.interpreter import starting_up
from stoker.system.resources import usable_cores

log = logging.getLogger("stoker")


@starting_up()
def open_program(config: Config) -> tuple[Checkpoint, Program]:
    """Reads headers and small tensors only."""
    if config.lora:
        raise ConfigError("this command does not apply adapters; leave out --lora")
    checkpoint = open_checkpoint(config.model, revision=config.revision, token=config.hf_token, offline=config.offline)
    program = _program(config, checkpoint)
    require_head(checkpoint, program)
    return checkpoint, program


def require_head(checkpoint: Checkpoint, program: Program) -> None:
    if not program.head:
        raise model_error(checkpoint.name, "only embeds or scores text, and this needs a model that generates it")


@starting_up()
def open_adapted(config: Config) -> tuple[Checkpoint, Program, dict[str, Adapter]]:
    """A model that is itself an adapter is among the adapters, under the model's name."""
    adapters = _adapters(config)
    checkpoint, own = open_model_or_adapter(
        config.model, revision=config.revision, token=config.hf_token, offline=config.offline
    )
    adapters = {config.name: own, **adapters} if own else adapters
    return checkpoint, _program(config, checkpoint, list(adapters.values())), adapters


@starting_up()
def open_outline(config: Config) -> tuple[Checkpoint, Program]:
    """Of the right shapes and formats, but not to be run: no weight of the model is read or downloaded."""
    adapters = list(_adapters(config).values())
    checkpoint = open_headers(config.model, revision=config.revision, token=config.hf_token, offline=config.offline)
    return checkpoint, _program(config, checkpoint, adapters, sizes_only=True)


def _adapters(config: Config) -> dict[str, Adapter]:
    if config.quant:
        target_format(config.quant)  # a typing error must not wait for a download
    token, offline = config.hf_token, config.offline
    return {name: open_adapter(source, token=token, offline=offline) for name, source in config.adapters.items()}


def _program(
    config: Config, checkpoint: Checkpoint, adapters: Sequence[Adapter] = (), sizes_only: bool = False
) -> Program:
    program = adapt_program(trace(checkpoint), adapters)
    if not sizes_only and (ignored := ignored_keys(checkpoint)):
        log.warning("%s: stoker does not apply these settings: %.500r", checkpoint.name, ignored)
    if not config.quant:
        return program
    return quantize_program(
        program, target_format(config.quant), config.threads or usable_cores(), sizes_only=sizes_only
    )
