import zipfile
from datetime import datetime, time

import openpyxl
import pytest

from stoker.decisions.evaluation.bulk import workbook as module
from stoker.decisions.tables import read_table
from stoker.errors import ConfigError
from tests.decisions.evaluation.samples import run
from tests.decisions.workbooks import workbook


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out.xlsx"


@pytest.fixture
def decide(other_server, table, output):
    def decide(*flags, source=table[0]):
        """Returns how many were asked."""
        other_server.seen.clear()
        run("decide", other_server.url, source, *table[1:], "-o", output, *flags)
        return len(other_server.seen)

    return decide


def columns(path):
    return {top.value: cells for top, *cells in openpyxl.load_workbook(path).active.columns}


def values(path):
    return {name: [each.value for each in cells] for name, cells in columns(path).items()}


def test_cells_keep_their_types_and_formats(decide, output, tmp_path):
    given = [7, "007", "12", 0.25, True, datetime(2024, 2, 1, 9, 30), time(8), None]
    source = workbook(tmp_path / "in.xlsx", a=[["id", "text"], *([each, "a"] for each in given), [9]])
    book = openpyxl.load_workbook(source)
    book["a"]["A5"].number_format = "0%"
    book.save(source)
    decide(source=source)
    found = values(output)
    assert found["id"] == [*given, 9] and found["id"][4] is True and columns(output)["id"][3].number_format == "0%"
    assert found["colour.answer"] == ["red"] * 8 + [None] and found["size.score"] == [1.3] * 8 + [None]
    assert found["size.answer"][0] == 2
    assert [each.name for each in tmp_path.glob("*out*")] == ["out.xlsx"]


def test_a_number_in_csv_becomes_one_only_if_it_loses_nothing(decide, table, output):
    given = ["12", "-1,50", "0,5", "007", "+44", "1.5", "1e5", "4111111111111111"]
    table[0].write_text("id;text\n" + "".join(f"{each};5\n" for each in given))
    decide()
    assert values(output)["id"] == [12, -1.5, 0.5, *given[3:]] and values(output)["text"] == ["5"] * 8
    assert columns(output)["id"][1].number_format == "0.00"


def test_any_text_stays_text(decide, other_server, table, output, caplog):
    texts = ["=1+1", "#N/A", "a\x00\x07\x1b\uffffb", "_x0041_ _x0041\x07", "<&>", "\x07a" * 9000, "\U0001f600" * 20_000]
    table[0].write_text("\n".join(["=id,text", *(f"1,{each}" for each in texts)]), "utf-8")
    decide()
    assert sorted(body["state"] for *_, body in other_server.seen) == sorted(texts)
    assert [row.state for row in read_table(output).rows] == [*texts[:-1], texts[-1][:16_383]]
    assert "1 cells were decided on whole" in caplog.text
    assert {each.data_type for each in columns(output)["text"]} == {"s"} and columns(output)["text"][0].quotePrefix
    with zipfile.ZipFile(output) as archive:
        assert b"<f>" not in archive.read("xl/worksheets/sheet1.xml")


def test_a_run_cut_at_any_point_resumes_to_the_same_workbook(decide, output, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(ConfigError, match="No space left"):
        patch.setattr(zipfile.ZipFile, "write", full)
        decide()
    whole = (journal := output.with_name("out.xlsx.journal")).read_bytes()
    assert not output.exists() and decide() == 0
    expected = values(output)
    for size in (3, len(whole) // 2, len(whole) - 3):
        output.unlink()
        journal.write_bytes(whole[:size])
        assert decide() == 5 - whole[:size].count(b"\n") and values(output) == expected
    journal.write_bytes(whole)  # as when it is killed between writing the one and removing the other
    assert decide() == 0 and values(output) == expected and not journal.exists()


def test_added_rows_are_answered_and_take_their_places(decide, table, output):
    table[0].write_text("id,text\n2,b\n3,\n")
    decide()
    table[0].write_text("id,text\n1,a\n2,b\n3,\n4,d\n")
    assert decide() == 2
    assert values(output)["id"] == [1, 2, 3, 4] and values(output)["odd.p.true"] == [0.9, 0.9, None, 0.9]


def test_a_workbook_with_other_answers_or_with_edits_is_left_alone(decide, output, tmp_path):
    decide()
    with pytest.raises(ConfigError, match="holds answers to another input, model or settings"):
        decide("--orders", 2)
    book = openpyxl.load_workbook(output)
    book.active["C2"] = "green"
    book.save(output)
    with pytest.raises(ConfigError, match="last saved by another program"):
        decide()
    assert values(output)["colour.answer"][0] == "green" and not list(tmp_path.glob("*.journal"))


def test_what_no_sheet_can_hold_is_refused_before_any_work(decide, other_server, data, monkeypatch):
    with pytest.raises(ConfigError, match="only a CSV or xlsx file is answered as a table"):
        run("decide", other_server.url, data, "-o", "out.xlsx")
    monkeypatch.setattr(module, "MOST_ROWS", 5)
    with pytest.raises(ConfigError, match="a sheet holds at most 5 rows"):
        decide()
    assert not other_server.seen
