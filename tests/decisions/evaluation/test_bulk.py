import csv
import dataclasses
import itertools
import json
import shutil
import tracemalloc

import pytest

import stoker
from stoker.config import Config
from stoker.decisions.evaluation.bulk.run import decide_file
from stoker.decisions.evaluation.card import Card
from stoker.decisions.evaluation.decider import Asking
from stoker.decisions.labelled import request_body
from stoker.decisions.labelled_table import Columns
from stoker.decisions.tables import read_table
from stoker.errors import ConfigError, StokerError
from stoker.system import progress
from tests.decisions.evaluation.samples import QUESTIONS, TEXTS, read_lines, records, run, write_lines
from tests.decisions.workbooks import save_as_excel_does
from tests.server.harness import NAME, serving


def test_answers_are_those_of_the_python_api_in_the_inputs_order(tiny, data, tmp_path):
    run("decide", tiny, data, "-o", tmp_path / "out.jsonl", "--orders", 2)
    with stoker.LLM(tiny) as llm:
        bodies = [request_body(each) for each in records(6)]
        expected = [llm.decide(each["state"], each["questions"], orders=2)["answers"] for each in bodies]
    results = read_lines(tmp_path / "out.jsonl")
    assert [(each["line"], each["id"]) for each in results] == [(i + 1, f"n{i}") for i in range(6)]
    assert [each["answers"] for each in results] == expected


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv"])
def test_a_run_cut_at_any_point_resumes_to_the_same_file(other_server, table, tmp_path, name):
    command = "decide", other_server.url, *table, "-o", (output := tmp_path / name)
    run(*command)
    whole = output.read_bytes()
    ends = [i + 1 for i in range(len(whole)) if whole[: i + 1].endswith(b"\r\n" if name == "out.csv" else b"\n")]
    for size in (3, ends[0], whole.index(b"left"), ends[2] - 1, ends[2] + 5, len(whole)):
        output.write_bytes(whole[:size])
        other_server.seen.clear()
        run(*command)
        assert output.read_bytes() == whole
        assert len(other_server.seen) <= sum(end > size for end in ends)


def test_csv_has_the_input_and_the_answers_and_no_formula(other_server, table, tmp_path):
    run("decide", other_server.url, *table, "-o", tmp_path / "out.csv")
    with (tmp_path / "out.csv").open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert [row["Text"] for row in rows] == [TEXTS[0], "'=1+1", "'@SUM(A1)", "-5.2", "'\uff1d2"]
    assert sorted(body["state"] for *_, body in other_server.seen) == sorted(each.strip() for each in TEXTS)
    expected = {"'+id": "0", "colour.answer": "red", "colour.p.red": "0.666667", "colour.confidence": "0.5"}
    assert rows[0].items() >= (expected | {"odd.answer": "true", "odd.p.true": "0.9", "size.score": "1.3"}).items()


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv"])
def test_an_output_of_something_else_is_left_alone(other_server, table, tmp_path, name):
    command = "decide", other_server.url, *table, "-o", (output := tmp_path / name)
    run(*command)
    with pytest.raises(ConfigError, match="is no answer to this input by this model, with these settings"):
        run(*command, "--orders", 2)
    output.write_text("my notes")
    with pytest.raises(ConfigError, match="choose another output file"):
        run(*command)
    assert output.read_text() == "my notes"
    with pytest.raises(ConfigError, match="is the input file"):
        run(*command[:-1], table[0])


def test_a_model_that_has_changed_does_not_inherit_answers(tiny, data, tmp_path):
    command = "decide", shutil.copytree(tiny, tmp_path / "model"), data, "-o", tmp_path / "model" / "out.jsonl"
    run(*command)
    run(*command)
    assert len(read_lines(command[-1])) == 6
    (tmp_path / "model" / "decisions.json").write_text('{"version": 1, "temperature": 2}')
    with pytest.raises(ConfigError, match="is no answer to this input by this model"):
        run(*command)


def test_a_copy_of_the_model_goes_on_with_its_answers(tiny, data, tmp_path):
    run("decide", tiny, data, "-o", output := tmp_path / "out.jsonl")
    output.write_bytes(first := output.read_bytes().splitlines(keepends=True)[0])
    run("decide", shutil.copytree(tiny, tmp_path / "copy", copy_function=shutil.copy), data, "-o", output)
    assert output.read_bytes().startswith(first)
    assert [each["line"] for each in read_lines(output)] == [1, 2, 3, 4, 5, 6]


def test_bad_lines_are_named_before_any_work(tiny, tmp_path):
    good, output = records(1)[0], tmp_path / "out.jsonl"
    with pytest.raises(ConfigError, match="line 2: questions is required"):
        run("decide", "no/model", write_lines(tmp_path / "a.jsonl", [good, {"state": ""}]), "-o", output)
    with pytest.raises(ConfigError, match=r"line 2: .* too long"):
        run("decide", tiny, write_lines(tmp_path / "a.jsonl", [good, good | {"state": "x" * 3000}]), "-o", output)
    assert not output.read_bytes()


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ('id,text\n1,"a, b"\n2,é;\n', "utf-8"),
        ('\r\nid;Text;\r\n\r\n1;a, b;\r\n;;\r\n2;"é;";', "utf-8-sig"),
        ("id\ttext\n1\ta, b\n2\té;\n", "utf-16"),
        ('sep=,\nExport of May,\n id , text\n1, "a, b"\n2 ,é; \n', "utf-8"),
        ("text\na, b\né;\n", "utf-8"),
    ],
)
def test_tables_as_people_save_them(tmp_path, text, encoding):
    (path := tmp_path / "a.csv").write_text(text, encoding, newline="")
    assert [row.state for row in read_table(path).rows] == ["a, b", "é;"]


def test_several_columns_make_an_object(tmp_path):
    (path := tmp_path / "a.csv").write_text("Subject,id,Body\nHello,1\n")
    assert next(read_table(path, ["subject", "body"]).rows).state == {"Subject": "Hello", "Body": ""}


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("id;message\n1;a\n", "no column named text or state; give --column one of: id, message"),
        ('id,text\n1,"a\nb"\n2,a,b\n3,,c\n', "line 4: 3 cells for 2 columns.*line 5: 3 cells"),
        ('id,text\n1,a\n2,"b\n3,c\n', "line 3: a quoted cell is not closed"),
        ("id,message,channel\n1,Late,text\n2,Broken,phone\n", "give --column one of: id, message, channel"),
        ("Export\nid;message\n1;a\n", "give --column one of: id, message"),
        ("id,text\n", "no rows"),
        ("", "is empty"),
    ],
)
def test_a_bad_table_is_explained(tmp_path, text, problem):
    (path := tmp_path / "a.csv").write_text(text)
    with pytest.raises(ConfigError, match=problem):
        list(read_table(path).rows)


def test_a_question_given_twice_is_refused(table, tmp_path):
    table[-1].write_text(
        '{"a": {"type": "noul", "instructions": "Wet?"}, "a": {"type": "noul", "instructions": "Dry?"}}'
    )
    with pytest.raises(ConfigError, match="has 'a' twice"):
        run("decide", "no/model", *table, "-o", tmp_path / "out.csv")


def test_nor_does_another_model_behind_the_same_url(tiny, data, tmp_path):
    other = shutil.copytree(tiny, tmp_path / "other")
    (other / "decisions.json").write_text('{"version": 1, "orders": 2}')
    with stoker.LLM(tiny) as first, stoker.LLM(other) as second, serving(first) as served:
        command = "decide", served.url, data, "-o", tmp_path / "out.jsonl"
        run(*command)
        run(*command)
        assert len(read_lines(command[-1])) == 6
        served.pool.entries[0].adopt(dataclasses.replace(second._model, name=NAME))
        with pytest.raises(ConfigError, match="is no answer to this input by this model"):
            run(*command)


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv"])
def test_nor_does_one_that_only_its_answers_name(other_server, table, tmp_path, name):
    command = "decide", other_server.url, *table, "-o", (output := tmp_path / name)
    other_server.models = itertools.chain(["old"] * 2, itertools.repeat("new"))
    with pytest.raises(StokerError, match="answered as 'old', and then as 'new'"):
        run(*command, "--concurrency", 1)
    kept = output.read_bytes()
    with pytest.raises(ConfigError, match="now answers as 'new'"):
        run(*command)
    assert output.read_bytes() == kept


def test_answers_follow_their_requests_when_the_input_is_edited(other_server, tmp_path):
    source, output, lines = tmp_path / "in.jsonl", tmp_path / "out.jsonl", records(4)
    run("decide", other_server.url, write_lines(source, lines[1::2]), "-o", output)
    output.chmod(0o600)
    run("decide", other_server.url, write_lines(source, lines), "-o", output)
    assert [(each["line"], each["id"]) for each in read_lines(output)] == [(i + 1, f"n{i}") for i in range(4)]
    assert (len(other_server.seen), output.stat().st_mode & 0o777) == (4, 0o600)


@pytest.mark.parametrize(
    ("text", "encoding", "lead", "cells"),
    [
        ("id;text\n1;a\n2;\n3;é\n", "utf-8-sig", "", ';"red";0,5;'),
        ("id;text\n1.5;a\n2;\n3;é\n", "utf-8", "", ';"red";0.5;'),
        ("id\ttext\n1,5\ta\n2\t\n3\té\n", "utf-16", "", '\t"red"\t0,5\t'),
        ('sep=,\nid,text\n"1,5",a\n2,\n3,é\n', "utf-8", "sep=,\n", ',"red","0,5",'),
    ],
)
def test_the_output_is_written_as_the_input_was_and_keeps_blank_rows(other_server, table, text, encoding, lead, cells):
    table[0].write_text(text, encoding)
    command = "decide", other_server.url, *table, "-o", (output := table[0].with_name("out.csv"))
    run(*command)
    whole, written = output.read_bytes(), output.read_text(encoding)
    assert whole.startswith("".encode(encoding)) and written.startswith(f'{lead}"id"')
    assert written.count(cells) == len(other_server.seen) == 2
    blank = list(csv.DictReader(written.removeprefix(lead).splitlines(), delimiter=cells[0]))[1]
    assert (blank["id"], blank["colour.answer"], blank["size.score"]) == ("2", "", "")
    for size in (1, len(whole) // 2, len(whole) - 3):
        output.write_bytes(whole[:size])
        run(*command)
        assert output.read_bytes() == whole


@pytest.mark.parametrize(("suffix", "slack"), [(".csv", 100_000), (".xlsx", 500_000)])  # the added texts are 4 MB
def test_memory_does_not_grow_with_the_file(table, monkeypatch, suffix, slack):
    class Constant:
        check = close = lambda *_: None

        def decide(self, body):
            return {"answers": {"odd": {"noul": 0.5}}}

    def peak(rows):
        texts, source = ["text", *(f"{row} {'word ' * 400}" for row in range(rows))], table[0].with_suffix(suffix)
        if suffix == ".csv":
            source.write_text("\n".join(texts))
        else:
            save_as_excel_does(source, texts)
        tracemalloc.start()
        decide_file(asking, source, source.with_stem(str(rows)), Columns(questions=table[-1]))
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    table[-1].write_text(json.dumps({"odd": QUESTIONS["odd"]}))
    monkeypatch.setattr(Asking, "open", lambda _: Constant())
    monkeypatch.setattr(Asking, "card", Card())
    asking = Asking(Config(model="http://127.0.0.1"), concurrency=1)
    peak(1)  # for the imports
    assert peak(3000) < peak(1000) + slack


@pytest.mark.parametrize("command", ["decide", "eval", "calibrate", "tune"])
@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
def test_reading_a_large_file_shows_progress(tiny, tmp_path, monkeypatch, caplog, command, name):
    monkeypatch.setattr(progress, "_MANY_BYTES", 1000)
    monkeypatch.setattr(Asking, "card", Card({"odd": QUESTIONS["odd"]}))
    caplog.set_level("INFO", "stoker")
    lines = map(json.dumps, records(200)) if name == "a.jsonl" else ["text,odd", *["a" * 500 + ",true"] * 199]
    (tmp_path / name).write_text("\n".join([*lines, "a,bad,line"]))
    with pytest.raises(ConfigError, match="line 201"):
        run(command, tiny, tmp_path / name, *["-o", tmp_path / "out"] * (command != "eval"))
    shown = [each for each in caplog.messages if each.startswith("Reading: ")]
    assert len(shown) > 5 and shown[-1] == "Reading: 100%"


def test_accents_stored_apart_are_joined_for_the_model_and_kept_in_the_output(other_server, table, tmp_path):
    table[0].write_text("text\nOu\u0300\n", "utf-8")
    run("decide", other_server.url, *table, "-o", output := tmp_path / "out.csv")
    assert other_server.seen[0][2]["state"] == "O\xf9" and "Ou\u0300" in output.read_text("utf-8")
