"""Where each token starts in a choice's text, for the legacy `text_offset` array."""

from collections.abc import Sequence

from stoker.checkpoint.tokenizer import Tokenizer
from stoker.engine.request import Logprob, Request
from stoker.server.protocols.openai.logprobs import PlacedToken


def place_prompt(
    tokenizer: Tokenizer, text: str, token_ids: Sequence[int], logprobs: Sequence[Logprob | None]
) -> list[PlacedToken]:
    stream = tokenizer.stream([], skip_special_tokens=False)
    placed, offset = [], 0
    for token_id, logprob in zip(token_ids, logprobs, strict=True):
        placed.append(PlacedToken(token_id, logprob, offset))
        piece = stream.push(token_id)
        # What the tokenizer put at the start, a BOS or a space, is not in the text.
        if offset == 0 and not text.startswith(piece):
            piece = piece.lstrip() if text.startswith(piece.lstrip()) else ""
        offset = min(offset + len(piece), len(text))
    return placed


class Cursor:
    """Follows one choice's generated tokens. The engine's own text lags while it holds back a possible stop."""

    def __init__(self, tokenizer: Tokenizer, request: Request, offset: int) -> None:
        self._stream = tokenizer.stream(request.prompt, skip_special_tokens=request.params.skip_special_tokens)
        self._offset = offset

    def place(self, logprob: Logprob) -> PlacedToken:
        placed = PlacedToken(logprob.token_id, logprob, self._offset)
        self._offset += len(self._stream.push(logprob.token_id))
        return placed
