"""A submission's generation parameters, as defaults in each protocol's own words."""

from stoker.fleet.submission import GenerationParams
from stoker.server.bodies import Json

_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_STOPS = ("stop", "stop_sequences")
_FLAT = ("/v1/chat/completions", "/v1/completions", "/v1/messages", "/v1/responses")
_OLLAMA = ("/api/chat", "/api/generate")
_OWN_SPELLINGS = {"/v1/messages": {"stop": "stop_sequences"}, "/v1/responses": {"max_tokens": "max_output_tokens"}}


def with_defaults(path: str, body: Json, params: GenerationParams) -> Json:
    """What the request sets wins. A route that generates nothing is left alone."""
    defaults = params.request_fields()
    if path in _OLLAMA and isinstance(options := body.get("options") or {}, dict):
        defaults["num_predict"] = defaults.pop("max_tokens")
        return body | {"options": _filled(options, defaults)}
    if path not in _FLAT:
        return body
    for spellings in (_LIMITS, _STOPS):
        if any(body.get(name) is not None for name in spellings):
            del defaults[spellings[0]]
    # Several choices, or a scored prompt with no reply, are not a choice of one reply.
    if body.get("n") not in (None, 1) or body.get("max_tokens") == 0:
        del defaults["best_of"]
    for name, spelling in _OWN_SPELLINGS.get(path, {}).items():
        if name in defaults:
            defaults[spelling] = defaults.pop(name)
    return _filled(body, defaults)


def _filled(given: Json, defaults: Json) -> Json:
    return given | {name: value for name, value in defaults.items() if given.get(name) is None}
