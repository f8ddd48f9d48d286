"""The fields in which a response repeats its request's settings."""

from collections.abc import Mapping

from stoker.engine.request import SamplingParams
from stoker.server.http.bodies import Json
from stoker.server.protocols.responses.request import ResponsesRequest, Turn

_AS_SENT = (
    "instructions",
    "max_output_tokens",
    "max_tool_calls",
    "metadata",
    "parallel_tool_calls",
    "previous_response_id",
    "prompt_cache_key",
    "safety_identifier",
    "store",
    "tool_choice",
    "top_logprobs",
)


def echo(turn: Turn, params: SamplingParams, defaults: Mapping[str, float]) -> Json:
    """What was done, where that differs from what was asked: nothing is truncated, and hosted tools are left out."""
    request = turn.request
    summary = request.reasoning.summary or request.reasoning.generate_summary
    return {name: getattr(request, name) for name in _AS_SENT} | {
        "temperature": defaults.get("temperature", 1.0) if params.temperature is None else params.temperature,
        "top_p": defaults.get("top_p", 1.0) if params.top_p is None else params.top_p,
        "presence_penalty": params.presence_penalty,
        "frequency_penalty": params.frequency_penalty,
        "reasoning": {"effort": request.reasoning.effort, "summary": None if summary == "none" else summary},
        "text": {"format": _format(request), "verbosity": "medium"},
        "tools": turn.toolbox.echo,
        "truncation": "disabled",
        "background": False,
        "service_tier": "default",
    }


def _format(request: ResponsesRequest) -> Json:
    form = request.text.format
    if form is None or form.type != "json_schema":
        return {"type": form.type if form else "text"}
    named = {"name": form.name or "response", "description": form.description}
    return {"type": form.type, **named, "schema": form.schema, "strict": True}
