"""What a stream says while its model loads, before there is an exchange."""

from stoker.server.http.bodies import Json
from stoker.server.http.errors import Problem, openai_error
from stoker.server.http.framing import SSE_COMMENT, sse


class Prelude:
    """In the words of OpenAI's protocols. Others override them."""

    streams_by_default = False

    def __init__(self, model_name: str) -> None:
        self.model_name = model_name

    @classmethod
    def is_wanted(cls, body: Json) -> bool:
        return (cls.streams_by_default if body.get("stream") is None else body["stream"]) is True

    def heartbeat(self) -> bytes:
        return SSE_COMMENT

    def failure(self, problem: Problem) -> bytes:
        """Ends the stream, since its status has been sent."""
        return sse(openai_error(problem))

    def whole(self, answer: Json) -> bytes:
        """Ends the stream with an answer that needed no job."""
        return sse(answer)
