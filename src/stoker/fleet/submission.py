"""What is submitted, with Chaiverse's field names and defaults."""

import difflib
import re
import sys
import unicodedata
from collections.abc import Iterable
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from stoker.config.fleet import Quant
from stoker.errors import RequestError
from stoker.fleet.chat_form import Formatter
from stoker.server.http.bodies import Json, convert, whole

_Name = Annotated[str, Meta(min_length=1, max_length=1024)]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_Tokens = Annotated[int, Meta(ge=1, le=2**24)]

# A record, ours or Chaiverse's, may be submitted again. What it says of the earlier run has no bearing on the new.
_OUTCOMES = frozenset(
    """submission_id status reason timestamp us_pacific_date ready task aliases stages model_group model_architecture
    model_num_parameters model_size language_model display_name developer_uid is_internal_developer ranking_group
    gpu_counts platform cluster_name quality artifact stress_check latencies throughput_3p7s family_friendly_score
    family_friendly_standard_error safety num_wins num_battles win_ratio celo_rating ineligible_reason num_ties rating
    rating_low rating_high length_controlled_rating length_controlled_rating_low length_controlled_rating_high rank_best
    stages_to_come outage rank_worst rating_group source self_judged""".split()  # noqa: SIM905
)
_REPEATED = ("best_of", "max_input_tokens", "max_output_tokens")  # at a record's top level
_CHAIVERSE_LIMITS = {"max_input_tokens": (256, 4096), "max_output_tokens": (1, 64)}


class GenerationParams(Struct, frozen=True, kw_only=True):
    temperature: Annotated[float, Meta(ge=0, le=sys.float_info.max)] = 1.0
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0
    top_k: _Tokens = 40
    presence_penalty: _Penalty = 0.0
    frequency_penalty: _Penalty = 0.0
    stopping_words: tuple[_Name, ...] = ("\n",)
    max_input_tokens: _Tokens = 1024
    best_of: Annotated[int, Meta(ge=1, le=16)] = 8
    max_output_tokens: _Tokens = 64

    def __post_init__(self) -> None:
        msgspec.structs.force_setattr(self, "stopping_words", tuple(dict.fromkeys(self.stopping_words)))

    def request_fields(self) -> Json:
        """As /v1/completions and /v1/chat/completions take them."""
        names = ("temperature", "top_p", "min_p", "top_k", "presence_penalty", "frequency_penalty", "best_of")
        fields = {name: getattr(self, name) for name in names}
        return fields | {"stop": list(self.stopping_words), "max_tokens": self.max_output_tokens}


class Submission(Struct, frozen=True, kw_only=True):
    """With no `formatter`, the model's chat template is used. `reward_model` may be `default` or `likelihood`."""

    model_repo: _Name
    model_name: Annotated[str, Meta(min_length=1, max_length=100)] | None = None
    generation_params: GenerationParams = GenerationParams()
    formatter: Formatter | None = None
    reward_model: _Name = "default"
    quant: Quant | None = None

    @property
    def own_reward_model(self) -> str | None:
        return None if self.reward_model in ("default", "likelihood", "none") else self.reward_model


def parse_submission(body: Json) -> tuple[Submission, str | None]:
    """The submission, and apart from it the hub token, so that no record or log can hold that."""
    given = {name: value for name, value in body.items() if value is not None and name not in _OUTCOMES}
    token = given.pop("hf_token", None)
    if token is not None and not (isinstance(token, str) and re.fullmatch(r"[!-~]{8,1024}", token)):
        raise RequestError("hf_token is not a hub token", "hf_token")
    if (kind := given.pop("submission_type", "basic")) != "basic":
        raise RequestError(f"submission_type must be basic, not {kind!r:.40}", "submission_type")
    strict = given.pop("validate_params", False)
    if "reward_repo" in given:
        _move(given, "reward_repo", given, "reward_model")
    for name, schema in (("generation_params", GenerationParams), ("formatter", Formatter)):
        if isinstance(part := given.get(name), dict):
            _refuse_unknown(part, schema.__struct_fields__, f"{name}.")
            given[name] = {key: whole(value) for key, value in part.items() if value is not None}
    for name in given.keys() & _REPEATED:
        if isinstance(params := given.setdefault("generation_params", {}), dict):
            _move(given, name, params, name)
    _refuse_unknown(given.keys() - _REPEATED, (*Submission.__struct_fields__, "hf_token"))
    submission = convert(given, Submission)
    for name in ("model_repo", "model_name", "reward_model"):
        if any(unicodedata.category(each) in ("Cc", "Cs", "Zl", "Zp") for each in getattr(submission, name) or ""):
            raise RequestError(f"{name} has a control character", name)
    if strict:
        _require_chaiverse_limits(submission.generation_params)
    return submission, token


def _move(source: Json, name: str, target: Json, new_name: str) -> None:
    value: Any = whole(source.pop(name))
    if target.setdefault(new_name, value) != value:
        raise RequestError(f"{new_name} is given twice, with different values", name)


def _refuse_unknown(names: Iterable[str], known: tuple[str, ...], prefix: str = "") -> None:
    for name in sorted(set(names).difference(known)):
        meant = difflib.get_close_matches(name, known, n=1)
        hint = f"did you mean {meant[0]}?" if meant else f"the fields are {', '.join(known)}"
        raise RequestError(f"unknown field {prefix}{name:.80}; {hint}", f"{prefix}{name:.80}")


def _require_chaiverse_limits(params: GenerationParams) -> None:
    for name, (least, most) in _CHAIVERSE_LIMITS.items():
        if not least <= getattr(params, name) <= most:
            raise RequestError(f"with validate_params, {name} must be from {least} to {most}", name)
