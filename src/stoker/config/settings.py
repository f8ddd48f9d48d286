"""A model's settings, declared once. Each field is also a flag, a `STOKER_*` variable and a TOML key."""

import math
import re
from dataclasses import dataclass, field
from typing import Annotated, Literal

from stoker.config.schema import About, Group, settings_of
from stoker.errors import ConfigError

_DEVICE = re.compile(r"auto|cpu|mps|cuda(:[0-9]{1,3})?")
_HOST = re.compile(r"([A-Za-z0-9._-]+|\[[0-9A-Fa-f:.]+\])(:[0-9]{1,5})?")
_CPU_SEQUENCES, _CPU_STEP_TOKENS = 64, 512
MODEL = About(
    "A hub id, a folder of safetensors, a GGUF file, or REPO:QUANT.",
    Group.MODEL,
    other_flags=("-m", "-hf", "--hf-repo"),
)
SAMPLING = {"top_k": int, "max_tokens": int} | dict.fromkeys(
    ("temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty"), float
)
_DRAFT_METHODS = ("auto", "ngram", "none")


@dataclass(frozen=True, kw_only=True)
class Config:
    """The settings of one loaded model."""

    model: Annotated[str, MODEL]
    revision: Annotated[str | None, About("The hub branch, tag or commit. Default: main.", Group.MODEL)] = None
    hf_token: Annotated[
        str | None, About("A hub token, for gated and private models. Default: the hub client's own.", Group.MODEL)
    ] = field(default=None, repr=False)
    offline: Annotated[bool, About("Use only files that are already downloaded.", Group.MODEL)] = False
    quant: Annotated[
        str | None,
        About(
            "Quantise while loading: q8_0, q6_k, q5_k, q4_k, q4_0, nvfp4, or a llama.cpp name. Default: as stored.",
            Group.MODEL,
            other_flags=("--isq",),
        ),
    ] = None
    lora: Annotated[
        tuple[str, ...],
        About("A PEFT adapter's folder or hub id, for requests that ask for NAME.", Group.MODEL, pairs=True),
    ] = ()
    chat_template: Annotated[
        str | None, About("A Jinja file to use in place of the model's chat template.", Group.MODEL)
    ] = None
    threads: Annotated[
        int | None,
        About("Compute threads. Default: the physical cores allowed, but for very slow ones.", Group.DEVICES, least=1),
    ] = None
    max_model_len: Annotated[
        int | None,
        About(
            "The context, in tokens. Default: the model's own, as far as memory allows.",
            Group.CACHE,
            least=2,
            other_flags=("--ctx-size", "-c", "--max-seq-len-override"),
        ),
    ] = None
    max_num_seqs: Annotated[
        int | None,
        About(
            f"The most sequences that run at once. Default: {_CPU_SEQUENCES}; on a GPU, from its memory.",
            Group.CACHE,
            least=1,
            other_flags=("--max-running-requests",),
        ),
    ] = None
    max_num_batched_tokens: Annotated[
        int | None,
        About(
            f"The most tokens in one step. Default: {_CPU_STEP_TOKENS}; on a GPU, from its memory.",
            Group.CACHE,
            least=1,
            other_flags=("--max-prefill-length",),
        ),
    ] = None
    kv_cache_dtype: Annotated[
        Literal["f16", "f32", "q8"],
        About(
            "The type of cached keys and values. q8 is for the native back end.",
            Group.CACHE,
            synonyms=(("auto", "f16"),),
        ),
    ] = "f16"
    kv_cache_memory: Annotated[
        int | None,
        About(
            "The most the KV cache may take, such as 2GiB. Default: from free memory.", Group.CACHE, least=1, size=True
        ),
    ] = None
    kv_reserve_tokens: Annotated[
        int | None,
        About("The KV cache must hold this many tokens, before experts get a GPU's memory.", Group.CACHE, least=1),
    ] = None
    prefix_cache: Annotated[
        bool,
        About(
            "Reuse the work done for earlier prompts that begin alike.",
            Group.CACHE,
            other_flags=("--enable-prefix-caching",),
        ),
    ] = True
    prefix_cache_n: Annotated[
        int | None,
        About("The most snapshots of a recurrent model's state to keep; 0 turns all reuse off.", Group.CACHE, least=0),
    ] = None
    prefix_cache_memory: Annotated[
        int | None,
        About(
            "The budget for idle prefixes. Default: whatever running requests leave of the KV cache.",
            Group.CACHE,
            least=0,
            size=True,
        ),
    ] = None
    disk_cache: Annotated[
        int | None,
        About(
            "The most disk space for long prefixes, which then outlive a restart. "
            "Default: 4GiB for a server on loopback with no key or replicas, and otherwise 0.",
            Group.CACHE,
            least=0,
            size=True,
        ),
    ] = None
    system_prompt: Annotated[
        str | None, About("The system prompt of a chat that does not start with one.", Group.SAMPLING)
    ] = None
    sampling: Annotated[
        tuple[str, ...],
        About(
            f"What a request gets that leaves it out, for {', '.join(SAMPLING)}.",
            Group.SAMPLING,
            pairs=True,
            metavar="NAME=NUMBER",
        ),
    ] = ()
    logprobs_mode: Annotated[
        Literal["raw_logprobs", "processed_logprobs"],
        About("Report logprobs before or after penalties, temperature and truncation.", Group.SAMPLING),
    ] = "raw_logprobs"
    max_logprobs: Annotated[
        int,
        About(
            "The most alternatives a request may ask for at each token; -1 for any number.", Group.SAMPLING, least=-1
        ),
    ] = 128
    seed: Annotated[
        int | None, About("Derive the seeds of requests that have none from this one.", Group.SAMPLING, least=0)
    ] = None
    device: Annotated[
        str, About("Where to compute: auto, cpu, cuda (any of the GPUs), cuda:N or mps.", Group.DEVICES)
    ] = "auto"
    backend: Annotated[
        Literal["auto", "native", "torch"], About("What computes on the CPU. A GPU always uses torch.", Group.DEVICES)
    ] = "auto"
    dtype: Annotated[
        Literal["auto", "float16", "bfloat16", "float32"],
        About(
            "The type of activations on the torch back end.",
            Group.DEVICES,
            synonyms=(("half", "float16"), ("float", "float32"), ("f16", "float16"), ("bf16", "bfloat16")),
        ),
    ] = "auto"
    triton: Annotated[
        bool, About("Use Triton's kernels on a GPU, rather than their slower references.", Group.DEVICES)
    ] = True
    cuda_graphs: Annotated[bool, About("Replay short steps on a GPU as CUDA graphs.", Group.DEVICES)] = True
    overlap: Annotated[
        bool, About("On the torch back end, prepare each step while the one before it runs.", Group.DEVICES)
    ] = True
    device_map: Annotated[
        str | None,
        About(
            'How many layers each device takes, such as "0:20;1:22;cpu:4". Default: as they fit.',
            Group.DEVICES,
            other_flags=("--num-device-layers",),
        ),
    ] = None
    gpu_memory_utilization: Annotated[
        float | None,
        About(
            "The share of a GPU's free memory to take. Default: all but a margin.",
            Group.DEVICES,
            other_flags=("--memory-ratio",),
        ),
    ] = None
    tensor_parallel_size: Annotated[
        int, About("Processes that share each layer.", Group.RANKS, least=1, other_flags=("-tp",))
    ] = 1
    nnodes: Annotated[int, About("Hosts that those processes are spread over.", Group.RANKS, least=1)] = 1
    node_rank: Annotated[int, About("This host's number. Host 0 takes the requests.", Group.RANKS, least=0)] = 0
    master_addr: Annotated[str, About("The address at which host 0 listens for the others.", Group.RANKS)] = "127.0.0.1"
    master_port: Annotated[int | None, About("The port at which the hosts meet.", Group.RANKS, least=1, most=65535)] = (
        None
    )
    moe_strategy: Annotated[
        Literal["auto", "resident", "offload", "cpu", "hybrid"],
        About("Where routed experts are kept and computed.", Group.EXPERTS, synonyms=(("fused", "resident"),)),
    ] = "auto"
    moe_cpu_layers: Annotated[
        Literal["auto"] | None,
        About("As FreeToken's. The CPU's share of each layer is always chosen as it runs.", Group.EXPERTS),
    ] = None
    expert_memory: Annotated[
        int | None,
        About(
            "The most RAM for experts; the others are read from disk. Default: all that fit.",
            Group.EXPERTS,
            least=1,
            size=True,
        ),
    ] = None
    pinned_memory: Annotated[
        int | None,
        About(
            "The most RAM to pin for copies to a GPU. Default: 80% of RAM; under WSL2, 40%.",
            Group.EXPERTS,
            least=0,
            size=True,
        ),
    ] = None
    draft: Annotated[
        str | None,
        About(
            "Speculate with `auto` (lookup, and the model's own drafter), `ngram` (lookup alone), a drafter's file, "
            "a smaller model, or `none`. Default: auto on the native back end, and otherwise none.",
            Group.SAMPLING,
        ),
    ] = None
    draft_tokens: Annotated[int, About("The most tokens guessed at once.", Group.SAMPLING, least=1, most=32)] = 8
    decisions: Annotated[
        str | None,
        About("A file of settings for typed decisions. Default: the model's own decisions.json.", Group.MODEL),
    ] = None
    text_only: Annotated[
        bool,
        About(
            "Refuse images, and set no memory aside for a vision tower.",
            Group.IMAGES,
            other_flags=("--language-model-only",),
        ),
    ] = False
    vision_device: Annotated[str, About("Where the vision tower runs: cpu, cuda, cuda:N or mps.", Group.IMAGES)] = "cpu"
    max_image_tokens: Annotated[
        int, About("An image is scaled down until it takes at most this many tokens.", Group.IMAGES, least=1)
    ] = 2048
    max_images: Annotated[int, About("The most images in one conversation.", Group.IMAGES, least=1)] = 64
    max_image_size: Annotated[int, About("The largest image file.", Group.IMAGES, least=1, size=True)] = 20 * 2**20
    max_image_pixels: Annotated[
        int, About("The most pixels that an image may have as it is sent.", Group.IMAGES, least=1)
    ] = 2**26
    image_cache_memory: Annotated[
        int, About("The memory for encoded images, so that each is encoded once.", Group.IMAGES, least=0, size=True)
    ] = 256 * 2**20
    allowed_image_host: Annotated[
        tuple[str, ...], About("A HOST or HOST:PORT from which a request's images may be downloaded.", Group.IMAGES)
    ] = ()
    allowed_image_folder: Annotated[
        tuple[str, ...], About("A folder from which a request's images may be read.", Group.IMAGES)
    ] = ()
    image_fetch_timeout: Annotated[float, About("The most seconds for all of a request's downloads.", Group.IMAGES)] = (
        10.0
    )
    reward_model: Annotated[
        str | None,
        About("A sequence classifier that ranks the replies of best_of. Default: likelihood.", Group.SAMPLING),
    ] = None

    def __post_init__(self) -> None:
        for setting in settings_of(type(self)):
            setting.check(getattr(self, setting.name))
        self._check_devices()
        self._check_ranks()
        self._check_images()
        _ = self.sampling_defaults
        taken = {self.name}
        for pair in self.lora:
            name, _, source = pair.partition("=")
            if not name or not source:
                raise ConfigError(f"lora must be NAME=PATH, not {pair!r}")
            if name in taken:
                raise ConfigError(f"lora: the name {name!r} is taken, by the model or by another adapter")
            taken.add(name)

    def _check_devices(self) -> None:
        if not _DEVICE.fullmatch(self.device):
            raise ConfigError(f"device must be auto, cpu, cuda, cuda:N or mps, not {self.device!r}")
        if self.backend == "native" and self.device not in ("auto", "cpu"):
            raise ConfigError(f"device is {self.device}, but the native back end runs only on the CPU")
        if self.gpu_memory_utilization is not None and not 0 < self.gpu_memory_utilization <= 1:
            raise ConfigError(f"gpu_memory_utilization must be over 0 and at most 1, not {self.gpu_memory_utilization}")

    def _check_images(self) -> None:
        if self.vision_device == "auto" or not _DEVICE.fullmatch(self.vision_device):
            raise ConfigError(f"vision_device must be cpu, cuda, cuda:N or mps, not {self.vision_device!r}")
        if not 0 < self.image_fetch_timeout <= 3600:
            raise ConfigError(f"image_fetch_timeout must be over 0 and at most 3600, not {self.image_fetch_timeout}")
        for host in self.allowed_image_host:
            if not _HOST.fullmatch(host):
                raise ConfigError(f"allowed_image_host must be HOST or HOST:PORT, such as example.com, not {host!r}")

    def _check_ranks(self) -> None:
        if self.tensor_parallel_size % self.nnodes:
            raise ConfigError(f"tensor_parallel_size must be a multiple of nnodes, which is {self.nnodes}")
        if self.node_rank >= self.nnodes:
            raise ConfigError(f"node_rank must be less than nnodes, which is {self.nnodes}")
        if self.nnodes > 1 and self.master_port is None:
            raise ConfigError("several hosts need a master_port at which to meet")
        conflicts = {
            "device_map": self.device_map,
            "backend native": self.backend == "native",
            "device mps": self.device == "mps",
            "expert_memory": self.expert_memory,
            f"moe_strategy {self.moe_strategy}": self.moe_strategy not in ("auto", "resident"),
        }
        for conflict, given in conflicts.items():
            if given and self.tensor_parallel_size > 1:
                raise ConfigError(f"tensor_parallel_size cannot be combined with {conflict}")

    @property
    def local_ranks(self) -> int:
        return self.tensor_parallel_size // self.nnodes

    @property
    def name(self) -> str:
        """What requests call the model."""
        return self.model

    @property
    def sequences(self) -> int:
        """`max_num_seqs`, or its default on the CPU. A loaded model's config has what its plan chose."""
        return self.max_num_seqs or _CPU_SEQUENCES

    @property
    def step_tokens(self) -> int:
        """`max_num_batched_tokens`, in the same way."""
        return self.max_num_batched_tokens or _CPU_STEP_TOKENS

    @property
    def reuses_prefixes(self) -> bool:
        return self.prefix_cache and self.prefix_cache_n != 0

    @property
    def sampling_defaults(self) -> dict[str, float]:
        """Their ranges are the engine's to check."""
        defaults = {}
        for name, _, text in (pair.partition("=") for pair in self.sampling):
            if (name := name.strip()) not in SAMPLING:
                raise ConfigError(f"sampling takes {', '.join(SAMPLING)}, not {name!r}")
            try:
                defaults[name] = SAMPLING[name](text)
            except ValueError:
                defaults[name] = math.nan
            if math.isnan(defaults[name]):
                kind = "a whole number" if SAMPLING[name] is int else "a number"
                raise ConfigError(f"sampling: {name} must be {kind}, not {text!r}")
        return defaults

    @property
    def draft_model(self) -> str | None:
        """`draft`, where it names a model and not a method."""
        return None if self.draft in _DRAFT_METHODS else self.draft

    @property
    def asks_for_drafts(self) -> bool:
        return self.draft not in (None, "none")

    def guesses(self, *, native: bool) -> int:
        """The most for a sequence in a step. Unless asked for, there are some only where no result can change."""
        return self.draft_tokens if self.asks_for_drafts or (native and self.draft is None) else 0

    @property
    def adapters(self) -> dict[str, str]:
        """Each `lora`'s folder or hub id, by name."""
        return dict(pair.split("=", 1) for pair in self.lora)
