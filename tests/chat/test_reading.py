import pytest

from stoker.chat.conversation import Message
from stoker.chat.reading import read_conversation
from stoker.errors import RequestError


def test_client_forms_are_normalised():
    conversation = read_conversation(
        [
            {"role": "developer", "content": "Be brief."},
            {"role": "user", "name": "Ada", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]},
            {"role": "assistant", "content": None, "reasoning": "hm", "tool_calls": [], "annotations": []},
        ]
    )
    assert conversation.messages == (
        Message("system", "Be brief."),
        Message("user", "a\nb", name="Ada"),
        Message("assistant", "", reasoning="hm"),
    )


@pytest.mark.parametrize(
    ("messages", "param"),
    [
        ([], "messages"),
        ("hello", "messages"),
        (["hello"], "messages[0]"),
        ([{"content": "a"}], "messages[0].role"),
        ([{"role": ["user"], "content": "a"}], "messages[0].role"),
        ([{"role": "robot", "content": "a"}], "messages[0].role"),
        ([{"role": "user"}], "messages[0].content"),
        ([{"role": "user", "content": 5}], "messages[0].content"),
        ([{"role": "user", "content": "a", "name": 5}], "messages[0].name"),
        ([{"role": "user", "content": [{"type": "text"}]}], "messages[0].content[0].text"),
        ([{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}], "messages[0].content[0].type"),
        ([{"role": "assistant", "tool_calls": [{"id": "1"}]}], "messages[0].tool_calls[0].function"),
    ],
)
def test_a_bad_message_is_refused_by_name(messages, param):
    with pytest.raises(RequestError) as caught:
        read_conversation(messages)
    assert caught.value.param == param


def test_a_prompt_cannot_end_two_ways():
    with pytest.raises(RequestError, match="cannot both be true"):
        read_conversation([{"role": "user", "content": "a"}], add_generation_prompt=True, continue_final_message=True)
