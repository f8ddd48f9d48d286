"""What the tests of Responses and Messages share."""

import json

from tests.scripted import CHATML_WITH_THOUGHTS
from tests.server.harness import NAME

KEEPS_THOUGHTS = CHATML_WITH_THOUGHTS.replace(
    "{{ m.content }}", "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
)
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
# Claude Code has such a limit, and no grammar can hold a lookahead.
AWKWARD = {"type": "object", "properties": {"a": {"type": "string", "maxLength": 524288, "pattern": "^(?!x)"}}}
QUESTION = "What is the weather in Oslo?"
ASKED = [{"role": "user", "content": QUESTION}]
BODIES = {
    "/v1/responses": {"model": NAME, "input": QUESTION},
    "/v1/messages": {"model": NAME, "messages": ASKED, "max_tokens": 500},
}


def respond(client, streamed, **fields):
    """A stream's deltas must add up to its last event."""
    fields = BODIES["/v1/responses"] | fields
    if not streamed:
        return client.responses.create(**fields)
    with client.responses.stream(**fields) as stream:
        events = list(stream)
    assert [each.sequence_number for each in events] == list(range(len(events)))
    response = events[-1].response
    assert events[-1].type == f"response.{response.status}"
    assert [each.item.id for each in events if each.type == "response.output_item.done"] == [
        item.id for item in response.output
    ]
    for item in response.output:
        deltas = "".join(each.delta for each in events if each.type.endswith(".delta") and each.item_id == item.id)
        data = item.model_dump()
        parts = data.get("content") or data.get("summary")
        assert deltas == (parts[0]["text"] if parts else data.get("arguments", data.get("input")))
    return response


def message(client, streamed, **fields):
    fields = BODIES["/v1/messages"] | fields
    if not streamed:
        return client.messages.create(**fields)
    with client.messages.stream(**fields) as stream:
        return stream.get_final_message()


def events_of(reply):
    for line in reply.iter_lines():
        if line.startswith("event: "):
            name = line.removeprefix("event: ")
        elif line not in ("", "data: [DONE]"):
            event = json.loads(line.removeprefix("data: "))
            assert event["type"] == name
            yield event


DANGLING = {"type": "object", "properties": {"a": {"$ref": "#/$defs/nowhere"}}}
