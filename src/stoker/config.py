"""The settings of one loaded model."""

from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class Config:
    model: str
    revision: str | None = None
    hf_token: str | None = field(default=None, repr=False)
    offline: bool = False
    quant: str | None = None
    chat_template: str | None = None
    threads: int | None = None
    max_model_len: int | None = None
    max_num_seqs: int = 64
    max_num_batched_tokens: int = 512
    kv_cache_dtype: Literal["f16", "f32"] = "f16"
    kv_cache_memory: int | None = None
    prefix_cache: bool = True
    prefix_cache_memory: int | None = None
    logprobs_mode: Literal["raw_logprobs", "processed_logprobs"] = "raw_logprobs"
    max_logprobs: int = 128
