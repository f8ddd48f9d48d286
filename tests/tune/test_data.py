import re
from collections import Counter

import numpy as np
import pytest

from stoker.chat.template import ChatTemplate
from stoker.decisions.label_prompt import LabelPrompter
from stoker.decisions.labelled import overlap, read_example
from stoker.decisions.labelled_table import Columns
from stoker.errors import RequestError
from stoker.tune.chats import ChatEncoder, read_chat
from stoker.tune.data import DataFile, fitted_to, hold_out, shuffled_questions
from stoker.tune.decisions import DecisionEncoder
from stoker.tune.settings import TuneSettings
from tests.scripted import template, tokenizer_for
from tests.tune.tasks import chat_line, colour_line, colours, write_lines

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def learnt(source, line):
    """The text that has a loss, for each sequence."""
    tokenizer = tokenizer_for(source, small=True)
    encoded = ChatEncoder(tokenizer, ChatTemplate.of(tokenizer))(read_chat(1, line), None)
    return [tokenizer.decode(term.tokens[each + 1] for each in term.positions) for term in encoded.terms]


def test_only_assistant_turns_have_a_loss():
    line = chat_line("hi", "hello", "and?", "skip me", "well?", "bye", "unanswered")
    line["messages"][3]["weight"] = 0
    assert learnt(CHATML, line) == ["hello<|im_end|>bye<|im_end|>"]


def test_reasoning_is_learnt_though_the_template_drops_it_from_history():
    line = chat_line("hi", "hello", "and?", "bye")
    line["messages"][1]["reasoning_content"] = "a greeting"
    first, second = learnt(template("Qwen-Qwen3-0.6B"), line)
    assert first == "<think>\na greeting\n</think>\n\nhello<|im_end|>"
    assert second == "<think>\n\n</think>\n\nbye<|im_end|>"


def test_a_template_that_would_put_the_users_text_in_the_loss_is_refused():
    with pytest.raises(RequestError, match=r"does not put messages\[1\] after"):
        learnt("{{ messages | length }}" + CHATML, chat_line("hi", "hello"))


def test_shuffling_moves_the_label_and_target_with_the_options():
    tokenizer = tokenizer_for(CHATML, small=True)
    encoder = DecisionEncoder(tokenizer, LabelPrompter(tokenizer, ChatTemplate.of(tokenizer)), {"hue"}, 0.5)
    example = read_example(1, colour_line(1, target={"green": 3, "blue": 1}, chains=["It is the second."]))
    places = set()
    for seed in range(12):
        chain, after, direct = encoder(example, np.random.default_rng(seed)).terms
        initials = [tokenizer.decode([each]) for each in direct.label_ids]
        assert dict(zip(initials, direct.target, strict=True)) == {"r": 0, "g": 0.75, "b": 0.25}
        assert re.findall("\n- (.)", tokenizer.decode(direct.tokens)) == initials
        assert initials[direct.label] == "g"
        assert re.findall("\n- (.)", tokenizer.decode(after.tokens)) == ["r", "g", "b"]
        assert tokenizer.decode(chain.tokens[each + 1] for each in chain.positions).startswith(" It is the second.\n\n")
        places.add(direct.label)
    assert places == {0, 1, 2}


@pytest.mark.parametrize(
    ("extra", "options", "shuffled", "layout"),
    [
        ([], {}, set(), "question_first"),
        ([], {"shuffle_options": True}, {"hue"}, "state_first"),
        ([], {"objective": "pointer"}, set(), "state_first"),
        ([colour_line(0, instructions="Shade?")], {}, {"hue"}, "state_first"),
        ([colour_line(0, instructions="Shade?")], {"shuffle_options": False}, set(), "state_first"),
    ],
)
def test_options_are_shuffled_only_where_questions_vary(tmp_path, extra, options, shuffled, layout):
    train = DataFile.read(write_lines(tmp_path / "train.jsonl", colours(3) + extra), "auto")
    settings = fitted_to(train, TuneSettings(**options))
    assert (shuffled_questions(train, settings), settings.layout) == (shuffled, layout)


def test_a_part_is_held_out_by_label_with_copies_together(tmp_path):
    rows = [f"text {i},{'ab'[i % 4 == 0]}" for i in range(200)] + ["TEXT  7,a"] * 3 + ["odd,rare"]
    (path := tmp_path / "a.csv").write_text("\n".join(["text,label", *rows]))
    for seed in range(10):
        train, dev = hold_out(DataFile.read(path, "auto", Columns()), TuneSettings(seed=seed))
        counts = Counter(each.record["questions"]["label"]["label"] for each in dev.items)
        assert abs(counts["a"] - 15) <= 1 and abs(counts["b"] - 5) <= 1 and not counts["rare"]
        assert len(train.items) + len(dev.items) == 204 and not overlap(train.items, dev.items)
