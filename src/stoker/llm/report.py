"""The lines that say what was loaded and what was chosen, each a label and its text."""

from collections.abc import Iterator

from stoker import _native
from stoker.chat.images.outline import TowerOutline
from stoker.config import Config
from stoker.config.schema import human
from stoker.graph.ops.lookup import Lookup
from stoker.llm.bundle import Bundle
from stoker.planning.experts import ExpertSizes
from stoker.planning.plan import Plan

Lines = Iterator[tuple[str, str]]


def describe_loaded(bundle: Bundle, plan: Plan, tower: TowerOutline | str, disk: str | None, seconds: float) -> Lines:
    config, checkpoint = bundle.config, bundle.checkpoint
    yield "Model", f"{describe_model(bundle)}, loaded in {seconds:.1f} s"
    yield from describe_plan(bundle, plan)
    if disk:
        yield "Disk", disk
    if checkpoint.has_tower:
        yield "Images", tower if isinstance(tower, str) else tower.describe()
    if config.guesses(native=plan.placement.native) and bundle.sized.head:
        yield "Draft", _describe_draft(bundle, plan)
    if defaults := ", ".join(f"{name} {value:g}" for name, value in checkpoint.generation.items()):
        yield "Defaults", defaults + ", from the model" * (not config.sampling)
    if preset := checkpoint.preset:
        added = {"a system prompt": preset.system, "opening messages": preset.messages, "stops": preset.stops}
        params = (f"{name} {value}" for name, value in preset.params.items() if name not in checkpoint.generation)
        parts = [*(what for what, given in added.items() if given), *params]
        if checkpoint.path.parent.name == "blobs":
            yield "Store", f"Ollama's, at {checkpoint.path.parents[1]}" + f"; it adds {', '.join(parts)}" * bool(parts)
        elif parts:
            yield "Preset", ", ".join(parts)
    for name, adapter in bundle.adapters.items():
        size = human(sum(each.down.nbytes + each.up.nbytes for each in adapter.updates.values()))
        template = ", and has its own chat template" if adapter.chat_template else ""
        yield "Adapter", f"{name} ({size}) changes {len(adapter.updates)} modules of {checkpoint.name}{template}"


def describe_model(bundle: Bundle) -> str:
    config, checkpoint, sizes = bundle.config, bundle.checkpoint, bundle.sized.weight_bytes()
    formats = ", ".join(f"{name} {human(size)}" for name, size in sizes.most_common() if size * 200 > sizes.total())
    converted = f", with --quant {config.quant}" if config.quant else ""
    return f"{config.model} ({checkpoint.config['model_type']}): {formats}{converted}"


def describe_plan(bundle: Bundle, plan: Plan) -> Lines:
    config, program = bundle.config, bundle.sized
    placement, memory = plan.placement, plan.placement.memory
    yield from _compute(config, plan)
    if tables := sum(shard.nbytes for op in program.body if isinstance(op, Lookup) for shard in op.shards):
        yield "Tables", f"{human(tables)} stay on disk, and a few rows are read for each token"
    experts, count = placement.experts, sum(ExpertSizes.of(program.body).counts)
    if experts.strategy != "resident":
        strategy = f"{experts.strategy} at first, then as steps measure" if experts.adaptive else experts.strategy
        slots = f"{plan.expert_slots} of {count} in slots on the device" if plan.expert_slots else f"all {count} in RAM"
        yield "Experts", f"{strategy}; {slots}; up to {human(experts.pinned_bytes)} of RAM pinned"

    why = "the model's own" if memory.context == program.context else "as set"
    if memory.context < program.context and not config.max_model_len:
        why = f"all that memory allows of the model's {program.context}"
        if plan.expert_slots:
            why = f"of the model's {program.context}; --max-model-len trades expert slots for more"
    yield "Context", f"{memory.context} tokens, {why}"
    reuse = f"{human(memory.idle_bytes)} of it for idle prefixes" if memory.idle_bytes else "no prefix reuse"
    if memory.idle_bytes == memory.cache_bytes:
        reuse = "idle prefixes use what is left"
    if not program.causal:
        yield "Steps", f"whole texts, up to {placement.step_tokens} tokens at a time; an encoder has no cache"
    elif placement.on_cpu:
        yield "Cache", f"up to {human(memory.cache_bytes)} of {config.kv_cache_dtype} KV, taken as needed; {reuse}"
    else:
        yield "Cache", f"{human(memory.cache_bytes)} of {config.kv_cache_dtype} KV and state; {reuse}"
        yield "Steps", f"up to {placement.step_tokens} tokens and {placement.sequences} sequences"


def _describe_draft(bundle: Bundle, plan: Plan) -> str:
    text = f"up to {bundle.config.draft_tokens} tokens, by n-gram lookup"
    if (draft := bundle.draft) and not plan.draft:
        text += "; the model's own drafter is not used"
    elif draft:
        source = "the model's own drafter" if draft.checkpoint is bundle.checkpoint else draft.checkpoint.name
        text += f" or from {source} ({human(draft.sized.weight_bytes().total())})"
        if draft.sized.context < plan.placement.memory.context:
            text += f", which guesses only within its own context of {draft.sized.context}"
    return text


def _compute(config: Config, plan: Plan) -> Lines:
    placement, threads = plan.placement, config.threads or plan.hardware.cores
    names = {gpu.device: gpu.name for gpu in plan.hardware.gpus}
    spare = {budget.device: budget.spare for budget in plan.budgets}
    for stage in placement.stages:
        text = (
            f"{_native.instruction_sets()[0]} kernels" if stage.backend == "native" else f"torch in {placement.dtype}"
        )
        if stage.device == "cpu":
            text += f" on {threads} thread{'s' * (threads > 1)}"
        else:
            text += f" on {stage.device} ({names[stage.device]}), with {human(spare[stage.device])} to spare"
        if len(placement.stages) > 1:
            text += f", for layers {stage.layers[0]} to {stage.layers[-1]}"
        if placement.ranks > 1:
            text += f", as one of {placement.ranks} ranks"
        yield "Compute", text + "; the embedding is in RAM" * (placement.embed_on_host and stage.layers[0] == 0)
