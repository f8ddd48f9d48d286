"""Reasoning and stop strings, with a template that knows nothing of reasoning."""

import pytest

from tests.scripted import scripted
from tests.server.test_tools import TOOLS, outcome


@pytest.fixture(scope="module")
def running():
    with scripted(small=True) as bot, bot.serving() as served:
        yield bot, served


@pytest.mark.parametrize("options", [{}, {"stop": "\n"}, {"tools": TOOLS}, {"reasoning_effort": "low"}])
def test_think_tags_are_reasoning(running, options):
    assert outcome(running, "<think>\nAdd\nthem.\n</think>\n\n7", **options) == ("Add\nthem.", "7", [], "stop")


def test_a_client_may_still_stop_at_a_think_tag(running):
    assert outcome(running, "<think>Add.</think>7", stop="</think>") == ("Add.", None, [], "stop")


def test_other_replies_are_left_alone(running):
    for text in (" <thing> <think>a</think>\n", "\n", "<thi"):
        assert outcome(running, text) == (None, text, [], "stop")
    assert running[0].requests[-1].reasoning is None
    tags = "<think>a</think>"
    assert outcome(running, tags, extra_body={"choices": [tags]}) == (None, tags, [], "stop")


@pytest.mark.parametrize(
    ("reply", "stop", "expected"),
    [
        ("Hi<|im_start|>user", "<|im_start|>", "Hi"),
        ("a<|im_start|>b\n<|im_start|>user c", ["\n<|im_start|>user", "<|im_start|>x"], "ab"),
        ("a<|im_start|>us", "<|im_start|>user", "aus"),
        ("a<|im_start|>b", "<|", "ab"),
        ("<think>a<|im_start|>b</think>c<|im_start|>d", "<|im_start|>", "c"),
    ],
)
def test_a_stop_string_can_spell_a_special_token_which_is_still_not_shown(running, reply, stop, expected):
    assert outcome(running, reply, stop=stop)[1:] == (expected, [], "stop")
