import asyncio
import random

import msgspec
import pytest

from stoker.chat.conversation import Conversation, Message
from stoker.chat.template import ChatTemplate
from stoker.errors import RequestError
from stoker.fleet.chat_form import ChatForm, Formatter, Line, truncate
from stoker.fleet.submission import parse_submission

FORM = ChatForm(
    memory="A calm sailor.",
    prompt="Ann: Ahoy.",
    chat_history=(Line("Ann", "Welcome aboard."), Line("You", "Where to?")),
    bot_name="Ann",
)
WHOLE = "Ann's Persona: A calm sailor.\n####\nAnn: Ahoy.\n<START>\nAnn: Welcome aboard.\nYou: Where to?\nAnn:"


def fitted(form, window, formatter=None, **fields):
    """A token is a character."""
    formatter = formatter or Formatter(**fields)

    async def count(chat):
        return len(chat.text(formatter))

    async def count_memory(chat):
        return len(chat.memory_text(formatter))

    cut = truncate(form, window, count, count_memory, by_message=formatter.truncate_by_message)
    return asyncio.run(cut).text(formatter)


def test_the_default_layout():
    assert FORM.text(Formatter()) == fitted(FORM, len(WHOLE)) == WHOLE


def test_empty_templates_omit_memory_and_prompt():
    formatter = Formatter(memory_template="", prompt_template="", response_template='{bot_name} <style="funny">:')
    assert fitted(FORM, 60, formatter) == 'Ann: Welcome aboard.\nYou: Where to?\nAnn <style="funny">:'


def test_the_prompt_loses_its_start_first():
    assert fitted(FORM, len(WHOLE) - 5) == WHOLE.replace("Ann: Ahoy.", "Ahoy.")


def test_memory_loses_its_end_at_half_the_window_and_keeps_its_markup():
    form = msgspec.structs.replace(FORM, memory="0123456789" * 500)
    assert fitted(form, 200) == WHOLE.replace("A calm sailor.", ("0123456789" * 8)[:79])


def test_old_messages_are_cut_or_dropped():
    start = "Ann's Persona: A calm sailor.\n####\n"
    assert fitted(FORM, 70) == f"{start}Ann: me aboard.\nYou: Where to?\nAnn:"
    assert fitted(FORM, 70, truncate_by_message=True) == f"{start}You: Where to?\nAnn:"


@pytest.mark.parametrize("by_message", [False, True])
def test_a_newest_message_that_is_too_long_keeps_its_end(by_message):
    form = ChatForm(chat_history=(Line("Bot", "Hi"), Line("You", "x" * 5000 + "the end")))
    assert fitted(form, 18, truncate_by_message=by_message) == "You: xthe end\nBot:"


def test_a_window_with_no_room_is_refused():
    with pytest.raises(RequestError, match="no room in max_input_tokens, 8"):
        fitted(FORM, 8)


def test_any_chat_fits_and_keeps_the_newest_words():
    rng = random.Random(0)

    def words():
        return "".join(rng.choices("ab {}\né", k=rng.choice([0, 3, 40, 2000])))

    for _ in range(100):
        lines = (*(Line(rng.choice(["Bot", "You"]), words()) for _ in range(rng.randrange(8))), Line("You", "Well?"))
        form, window = ChatForm(memory=words(), prompt=words(), chat_history=lines), rng.randrange(50, 3000)
        text = fitted(form, window, truncate_by_message=rng.random() < 0.5)
        assert len(text) <= window and text.endswith("You: Well?\nBot:")
        assert text.startswith("Bot's Persona: ") == bool(form.memory)


@pytest.mark.parametrize(
    "template", ["{message.__class__}", "{message[0]}", "{0}", "{}", "{memory}", "{message!r}", "{message:>9}", "a {"]
)
def test_a_template_may_name_only_its_fields(template):
    with pytest.raises(RequestError, match=r"bot_template has .*; it may use \{message\}"):
        parse_submission({"model_repo": "a/b", "formatter": {"bot_template": template}})


def test_braces_in_values_stay_and_doubled_ones_are_literal():
    form = ChatForm(chat_history=(Line("user", "{bot_name} {0.x}"),), memory="secret", user_name="{memory}")
    formatter = Formatter(memory_template="", user_template="{{{user_name}}} {message}|")
    assert form.text(formatter) == "{{memory}} {bot_name} {0.x}|Bot:"


@pytest.mark.parametrize("markup", ["", '{{{{ 7*7 }}}}{{% endfor %}}{{# "\\n\\', "é😀\r\n\t\u2028\x01'"])
def test_the_chat_template_gives_the_same_text(markup):
    formatter = Formatter(bot_template=markup + "{bot_name}: {message}\n", response_template="{bot_name}:" + markup)
    form = msgspec.structs.replace(FORM, prompt="")
    conversation = Conversation(tuple(Message(**each) for each in form.messages()), "new_turn", {"bot_name": "Ann"})
    assert ChatTemplate(formatter.chat_template(), {}).render(conversation) == form.text(formatter)


@pytest.mark.parametrize("adds_bos", [False, True])
def test_the_chat_template_opens_as_a_plain_prompt_would(adds_bos):
    from tokenizers.processors import TemplateProcessing

    from tests.scripted import tokenizer_for

    tokenizer = tokenizer_for("none", small=True)
    if adds_bos:
        bos = [("<s>", tokenizer.special_ids["<s>"])]
        tokenizer.backend.post_processor = TemplateProcessing(single="<s> $A", special_tokens=bos)
    text = ChatTemplate.of(tokenizer, Formatter().chat_template()).render(Conversation((Message("user", "Hi"),)))
    assert text == "<s>" * adds_bos + "You: Hi\nBot:"
