import json
import logging

import pytest

from stoker.decisions.labelled_table import Columns, read_examples
from stoker.decisions.tables import read_table
from stoker.errors import ConfigError
from tests.decisions.evaluation.samples import QUESTIONS
from tests.decisions.workbooks import save_as_excel_does, workbook


def labelled(path, columns=None, known=dict):
    return [
        (each.request.state, {id: each.request.questions[id].keys[gold.label] for id, gold in each.golds.items()})
        for each in read_examples(path, columns or Columns(), known)
    ]


@pytest.fixture
def table(tmp_path):
    def write(text):
        (path := tmp_path / "a.csv").write_text(text)
        return path

    return write


def test_a_column_is_a_choice_among_its_values_however_they_are_typed(table, caplog):
    caplog.set_level(logging.INFO)
    path = table(
        "text;Team\nLate;Delivery\nTwice;billing\n;billing\nLost; delivery\nHm;\ntext;Team\nFee;BILLING\nTax;billing\n"
    )
    assert [each["Team"] for _, each in labelled(path)] == ["Delivery", "billing", "Delivery", "billing", "billing"]
    assert "2 of 7 rows have no text or no label, and are skipped (the first is on line 4)" in caplog.text
    assert "one label: 'billing' = 'BILLING'; 'Delivery' = 'delivery'" in caplog.text
    assert read_examples(path, Columns())[0].request.questions["Team"].keys == ("billing", "Delivery")


def test_columns_answer_the_questions_that_have_their_names(table, tmp_path):
    (questions := tmp_path / "questions.json").write_text(json.dumps(QUESTIONS))
    path = table("id,message,Colour,odd,size\n1,a, RED ,Yes,Large\n2,b,green,,small\n3,c,,0.0,\n")
    assert labelled(path, Columns(["message"], (), questions)) == [
        ("a", {"colour": "red", "odd": "true", "size": "2"}),
        ("b", {"colour": "green", "size": "0"}),
        ("c", {"odd": "false"}),
    ]
    with pytest.raises(ConfigError, match="has no question named 'id'"):
        labelled(path, Columns(["message"], ["id"], questions))


def test_a_tuned_models_options_are_all_offered_though_the_file_has_few(table):
    [example] = read_examples(table("text,label\na,Green\n"), Columns(), lambda: {"colour": QUESTIONS["colour"]})
    assert (example.request.questions["colour"].keys, example.golds["colour"].label) == (("red", "green", "=blue"), 1)
    with pytest.raises(ConfigError, match=r"line 2: .* 'gren' \(did you mean 'green'"):
        labelled(table("text,label\na,gren\n"), known=lambda: {"colour": QUESTIONS["colour"]})


def test_levels_that_are_named_by_numbers_are_not_guessed(table):
    stars = {"stars": {"type": "score", "criteria": ["1", "2", "3"]}}
    assert labelled(table("text,stars\na,1\nb,3\n"), known=lambda: stars) == [
        ("a", {"stars": "0"}),
        ("b", {"stars": "2"}),
    ]
    with pytest.raises(ConfigError, match="a level's text"):
        labelled(table("text,stars\na,1\nb,2\n"), known=lambda: stars)


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("text,team,mood\na,b,c\n", "give --label-column one of: team, mood"),
        ("text\na\n", "it has only texts"),
        ("text,label,Label\na,b,c\n", "plainly the labels"),
        ("text,Text,label\na,b,c\n", "two columns named 'text'"),
        ("text,label\na,\n,b\n", "no row with both"),
        ("text,label\n" + "".join(f"a,{n}\n" for n in range(256)), "256 different labels under 'label'"),
    ],
)
def test_unclear_labels_are_explained(table, text, problem):
    with pytest.raises(ConfigError, match=problem):
        labelled(table(text))


def test_a_workbook_reads_as_it_is_shown(tmp_path):
    rows = [["Export"], [], [None, "text", "label"], [None, "a_x000D_\nb", 2.0], [None, 12, 2], [None, "c", True]]
    path = workbook(tmp_path / "a.xlsx", notes=[["Read me"]], tickets=rows)
    assert labelled(path) == [("a\nb", {"label": "2"}), ("12", {"label": "2"}), ("c", {"label": "TRUE"})]
    assert [each.line for each in read_examples(path, Columns())] == [4, 5, 6]


def test_a_workbooks_escapes_are_undone_once(tmp_path):
    path = save_as_excel_does(tmp_path / "a.xlsx", ["text", "a_x005F_x0041_", "_xD83D__xDE00_ _x0007_"])
    assert [row.state for row in read_table(path).rows] == ["a_x0041_", "\U0001f600 \a"]


def test_one_of_several_sheets_must_be_named(tmp_path):
    path = workbook(tmp_path / "a.xlsx", may=[["text", "label"], ["a", "x"]], june=[["text", "label"], ["b", "y"]])
    with pytest.raises(ConfigError, match=r"sheets may, june; name one, as in .*a.xlsx:june"):
        labelled(path)
    assert labelled(tmp_path / "a.xlsx:june") == [("b", {"label": "y"})]
    with pytest.raises(ConfigError, match="no sheet named 'july'"):
        labelled(tmp_path / "a.xlsx:july")
    path.write_text("text,label")
    with pytest.raises(ConfigError, match="is not xlsx"):
        labelled(path)


def test_a_full_stop_or_another_way_to_write_a_number_makes_no_new_label(table):
    path = table("text,label\na,fee\nb,fee.\nc,2\nd,2.0\ne,2e+00\nf,#N/A\ng,n/a\nh,1.1\ni,1.10\n")
    assert [each["label"] for _, each in labelled(path)] == ["fee", "fee", "2", "2", "2", "n/a", "1.1", "1.10"]


def test_accents_stored_apart_and_a_label_in_capitals_change_nothing(table):
    path = table("text,label\nOu\u0300,cafe\u0301\nb,caf\xe9\nc,FEE\nd,fee\n")
    expected = [("O\xf9", "caf\xe9"), ("b", "caf\xe9"), ("c", "fee"), ("d", "fee")]
    assert [(text, each["label"]) for text, each in labelled(path)] == expected
