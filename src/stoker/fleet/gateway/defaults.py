"""A submission's generation parameters, as defaults in each protocol's own words."""

from stoker.fleet.submission import GenerationParams
from stoker.server.http.bodies import Json

_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_STOPS = ("stop", "stop_sequences")
_FLAT = ("/v1/chat/completions", "/v1/completions", "/v1/messages", "/v1/responses")
_OLLAMA = ("/api/chat", "/api/generate")
_IMAGE_PARTS = ("image_url", "input_image", "image")
_HOLDERS = ("messages", "input", "content", "output")
_OWN_SPELLINGS = {"/v1/messages": {"stop": "stop_sequences"}, "/v1/responses": {"max_tokens": "max_output_tokens"}}


def with_defaults(path: str, body: Json, params: GenerationParams) -> Json:
    """What the request sets wins. A route that generates nothing is left alone."""
    defaults = params.request_fields()
    if _has_images(body):  # which a reward model cannot read
        del defaults["best_of"]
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
        defaults.pop("best_of", None)
    for name, spelling in _OWN_SPELLINGS.get(path, {}).items():
        if name in defaults:
            defaults[spelling] = defaults.pop(name)
    return _filled(body, defaults)


def _filled(given: Json, defaults: Json) -> Json:
    return given | {name: value for name, value in defaults.items() if given.get(name) is None}


def _has_images(value: object) -> bool:
    if isinstance(value, dict):
        if value.get("images") or value.get("type") in _IMAGE_PARTS:
            return True
        value = [value.get(name) for name in _HOLDERS]
    return isinstance(value, list) and any(map(_has_images, value))
