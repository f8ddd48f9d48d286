"""The flags of vLLM and llama-server that stoker lacks: what to use in place of each, or why nothing is needed."""

import logging
import re
from collections.abc import Callable, Mapping
from difflib import get_close_matches
from itertools import islice
from typing import NoReturn

_TOOLS = "tool calls and reasoning are always read, in the format that the model's template shows"
# These ask for what stoker does anyway, so a command line that has them runs. With each, whether it takes a value.
_NEEDLESS = {
    "--enable-auto-tool-choice": (False, _TOOLS),
    "--tool-call-parser": (True, _TOOLS),
    "--reasoning-parser": (True, _TOOLS),
    "--jinja": (False, "the model's own chat template is always used"),
}
_MISSPELT = 0.92  # so like a flag of ours that the parser should suggest that
_OWN_CONTEXT = ("0", "-1", "auto")  # as their values for the context

# By a pattern for the flag without its dashes or a leading `no-`. The first that matches answers.
_ADVICE = {
    r"spec-draft-n-(max|min)|draft-(n|max|min|n-min)|spec-tokens|num-speculative-tokens": "use --draft-tokens",
    r"spec-(draft-(model|hf)|model|method|type|default)|speculative-.*|sc|md|hfr?d|(model|hf-repo)-draft": (
        "use --draft, with a model or a method"
    ),
    r"spec-.*|draft-.*|.*-draft|(ct[kv]|t|tb|C[rb]?|ot|n?cmoe|dev|ngl)d|lc[sd]|lookup-cache-.*": (
        "stoker tunes speculation as it runs, and places a draft with its model; see --draft"
    ),
    r"a": "use --served-model-name",
    r"t|tb|threads-batch": "use --threads",
    r"s": "use --seed",
    r"hft": "use --hf-token",
    r"hfr|hff|hf-file|mu|model-url|dr|docker-repo|model-weights": "give the model as MODEL, such as owner/name:Q4_K_M",
    r"hf(r?v|fv)|hf-(repo|file)-v|mv|model-vocoder|tts-.*|video-.*": "stoker has no audio or video",
    r"(embd|fim|gpt-oss|vision)-.*-(default|spec|qat)": "stoker has no built-in models; `stoker pull` downloads one",
    r"cl|cache-list": "use `stoker list`",
    r"models-(dir|autoload)": "`stoker serve` with no model serves the library, and --extra-model adds to named ones",
    r"models-preset": "use [models.NAME] tables in the file of --config",
    r"models-max": "use --memory-budget",
    r"sleep-.*|enable-sleep-mode": "use --keep-alive",
    r"download-dir": "set HF_HUB_CACHE",
    r"np|parallel|max-num-active-seqs": "use --max-num-seqs; sequences share one cache, and each has the whole context",
    r"max-num-queued-.*": "use --max-requests",
    r"u?b|u?batch-size|max-num-scheduled-tokens|long-prefill-.*": "use --max-num-batched-tokens",
    r"n|(n-)?predict": "use --sampling max_tokens=N",
    r"temp|temperature": "use --sampling temperature=NUMBER",
    r"top-[kp]|min-p|(presence|frequency)-penalty": "use --sampling {name}=NUMBER",
    r"repeat-penalty": "use --sampling repetition_penalty=NUMBER",
    r"(override-)?generation-config": "the model's own defaults apply, and --sampling overrides them",
    r"repeat-last-n|ignore-eos|l|logit-bias|grammar.*|jf?|json-schema.*|r|reverse-prompt|sp|special|rea|reasoning"
    r"|reasoning-(budget.*|config)|(default-)?chat-template-kwargs|enable-force-include-usage|return-.*"
    r"|embd-normalize": "that is for each request to say",
    r"sampl.*|top-n-?sigma|xtc-.*|typical.*|dry-.*|adaptive-.*|dynatemp-.*|mirostat.*|logits-processors|watermark-config"
    r"|bs|backend-sampling|use-fp64-gumbel": "stoker has one sampler, whose defaults --sampling sets",
    r"q|.*quantization.*": "a quantised model is recognised by itself, and --quant quantises one as it loads",
    r"ct[kv]|cache-type-[kv]|kv-cache-dtype-.*": "use --kv-cache-dtype, which is for both keys and values",
    r"kv-cache-memory-bytes|num-gpu-blocks-override": "use --kv-cache-memory",
    r"cram|cache-ram": "use --prefix-cache-memory",
    r"cache-prompt": "use --prefix-cache or --no-prefix-cache",
    r"ctxcp|(ctx|swa)-checkpoints|cpent|checkpoint-every-n-tokens": "use --prefix-cache-n",
    r"slot-save-path|kv-offloading-.*|swap-space": "use --disk-cache",
    r"keep|context-shift": "a prompt is never cut: one that is too long is refused",
    r"cache-.*|n?kv[ou]|kv-(unified|offload|sharing-.*)|sps|slot-.*|swa-.*|dt|defrag-thold|block-size|prefix-.*"
    r"|watermark|.*mamba-.*|.*replayssm.*|.*kv-cache(-manager)?": "the cache is paged and reused by itself",
    r"ngl|(n-)?gpu-layers|ts|tensor-split|pp|pipeline-parallel-size|ot|override-tensor|(cpu-|op-)?offload.*": (
        "layers are spread over the GPUs and the CPU as they fit, unless --device-map says how"
    ),
    r"n?cmoe|(n-)?cpu-moe": "experts go where they fit; see --moe-strategy",
    r"fit[tc]?|fit-.*": "a model is always fitted to the memory; see --gpu-memory-utilization and `stoker plan`",
    r"dev|mg|main-gpu|device-ids": "use --device",
    r"list-devices": "use `stoker doctor`",
    r"sm|split-mode|distributed-executor-backend|ep|.*expert-(parallel|placement-.*)|.*context-parallel-size|[dp]cp.*"
    r"|cp-.*|.*eplb.*|.*-ep(-.*)?|all2all-.*|.*dbo.*|.*all-reduce|.*distributed-timeout-.*": (
        "stoker splits a model by layers, or with --tensor-parallel-size"
    ),
    r"dp[a-z]?|(data-parallel|dp)-.*|api-server-count|headless|ray-.*": "use --replicas",
    r"enforce-eager": "use --no-cuda-graphs",
    r"async-scheduling": "use --overlap or --no-overlap",
    r"lora-modules|enable-lora|lora-(scaled|init-without-apply)": "use --lora NAME=PATH",
    r".*loras?(-.*)?": "adapters of any rank and number are served; see --lora",
    r"control-vector.*": "stoker has no control vectors",
    r"mmu?|mmproj.*": "the projector beside the model's file is used, unless you pass --text-only",
    r"image-(min|max)-tokens|mm-processor-kwargs": "use --max-image-tokens",
    r"limit-mm-per-prompt": "use --max-images",
    r"mm-processor-cache-.*": "use --image-cache-memory",
    r"media-path|allowed-local-media-path": "use --allowed-image-folder",
    r"allowed-media-domains": "use --allowed-image-host",
    r"(.*-)?mm-.*|media-.*": "the settings for images are under Images in --help",
    r"chat-template-file": "use --chat-template",
    r"reasoning-format": "reasoning is always set apart; --reasoning-field names its field",
    r"tool-parser-plugin|reasoning-parser-plugin|enable-reasoning|skip-chat-parsing|prefill-assistant|response-role"
    r"|exclude-tools-.*|chat-template-content-format|cohere-.*|spm-infill|jinja": ("the model's template decides that"),
    r"structured-outputs-config|guided-decoding-.*": "structured output is always on, with llguidance",
    r"embeddings?|rerank(ing)?|pooling|pooler-config|runner|convert|task": (
        "the model's own files say whether it chats, embeds or reranks, and how it pools"
    ),
    r"trust-.*|code-revision|model-(impl|class-overrides)|worker-.*|scheduler-cls|middleware|.*-plugin|tools|tool-server"
    r"|(web)?ui-mcp-proxy": "stoker runs no code from a model, a plugin or a request",
    r"rope-.*|yarn-.*|override-kv|hf-(overrides|config-path)|disable-sliding-window|(skip-)?tokenizer.*": (
        "the model's own config and tokenizer are used, so edit a copy of those"
    ),
    r"(load|config)-format|mmap|mlock|n?dio|direct-io|nr|repack|host|check-tensors|warmup|safetensors-.*|ignore-patterns"
    r"|model-loader-.*|.*-loading-workers|pt-load-.*|use-tqdm-on-load": "stoker chooses how to load a model",
    r"C[rb]*|cpu-(mask|range|strict).*|prio.*|poll.*|numa.*": "use --threads, and taskset, nice or numactl",
    r"(no)?cb|cont-batching|(en|dis)able-chunked-prefill|schedul.*|prefill-schedule-.*|stream-interval|threads-http"
    r"|renderer-.*": "requests are always batched continuously, with prefill in chunks",
    r"fa|flash-attn|.*-backend|(attention|compilation|kernel)-config|cc|O[0-3]?|optimization-level|performance-mode"
    r"|.*cudagraph.*|.*flashinfer.*|disable-cascade-attn": "stoker chooses its own kernels",
    r"allowed-origins|allow(ed)?-(credentials|methods|headers)": "use --cors",
    r"api-key-file": "set STOKER_API_KEY, or api_key in the file of --config",
    r"(enable-)?ssl-.*|uds|root-path|api-prefix|path|reuse-port|h11-.*|to|timeout": (
        "put a reverse proxy in front, and name it with --allowed-host"
    ),
    r"(web)?ui.*|slots|props|.*metrics.*|enable-(prompt-tokens-details|server-load-tracking|tokenizer-info-endpoint)"
    r"|perf": "the page, /metrics, /props, /v1/stats and the details of usage are always there",
    r"v|lv|verbos.*|(.*-)?log(ging)?(-.*)?": "logs go to stderr; see --log-format and --no-log-requests",
    r"completion-bash": "use `stoker --install-completion`",
    r"version|license|usage": "use `stoker --version` or --help",
    r"e|escape|tags|.*-docs|fingerprint-.*|otlp-.*|.*-config|enable-(prompt-embeds|request-id-headers)"
    r"|tokens-only|shutdown-timeout|.*(nccl|shm-tensor|-trac|cumem|fault-tolerance|routed-experts|late-interaction).*"
    r"|ir-op-priority|enable-(hc-sp|batch-sharded-sampling)|custom-histogram-buckets|jit-monitor-.*|monokernel"
    r"|checkpoint-prepare-on-startup|fail-on-environ-validation": "stoker has nothing like it",
}


def advice(flag: str) -> str | None:
    name = re.sub(r"(?<=config)\..*", "", flag.lstrip("-").replace("_", "-"))  # as in --speculative-config.model
    found = (text for pattern, text in _ADVICE.items() if re.fullmatch(f"(no-)?({pattern})", name))
    text = next(found, None)
    return text and text.replace("{name}", name.replace("-", "_"))


def without_their_flags(words: list[str], own: Mapping[str, bool], fail: Callable[[str], NoReturn]) -> list[str]:
    """`own` has a command's flags, and whether each takes a value. One that nobody has is left for the parser."""
    kept, refused, rest = [], [], iter(words)
    needless: dict[str, list[str]] = {}
    for word in rest:
        flag, equals, value = word.partition("=")
        if word == "--":
            kept += [word, *rest]
        elif flag in own:
            given = [word, *islice(rest, own[flag] and not equals)]
            if flag not in ("--ctx-size", "-c", "--max-model-len") or (value or given[-1]) not in _OWN_CONTEXT:
                kept += given
        elif flag in _NEEDLESS:
            takes_value, why = _NEEDLESS[flag]
            needless.setdefault(why, []).append(flag)
            if takes_value and not equals:
                next(rest, None)
        elif flag.startswith("--") and (ours := flag.replace("_", "-")) in own:
            refused.append(f"{flag}: use {ours}")
        elif flag.startswith("-") and (text := advice(flag)) and not get_close_matches(flag, own, 1, _MISSPELT):
            refused.append(f"{flag}: {text}")
        else:
            kept.append(word)
    if refused:
        fail("\n  ".join(["stoker lacks these flags of vLLM or llama-server:", *refused]))
    for why, flags in needless.items():
        logging.getLogger("stoker").info("%s: not needed, since %s", ", ".join(flags), why)
    return kept
