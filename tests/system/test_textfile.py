import pytest

from stoker.errors import ConfigError
from stoker.system.textfile import json_lines, read_text

WESTERN = "id;text\n1;J\u2019ai été très déçu\n2;Grüße, £5 or €6\n"
UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        *((WESTERN, encoding) for encoding in UNICODE),
        *(("漢字,text\n1,hello 🙂\n", encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-32")),
        ("a+b-c +AGE- ~{ab~} \x1b[0m", "utf-8"),
        ('<meta charset="windows-1252">é', "utf-8"),
        pytest.param("plain\n" * 50_000 + "très déçu", "utf-8", id="late"),
        ("", "utf-8"),
    ],
)
def test_each_way_of_saving_gives_the_same_text(tmp_path, text, encoding):
    (path := tmp_path / "a.csv").write_text(text, encoding, newline="\r\n")
    assert read_text(path) == text


@pytest.mark.parametrize(("text", "encoding"), [("déçu", "cp1252"), ("Proszę", "cp1250"), ("カード", "cp932")])
def test_a_code_page_is_not_guessed(tmp_path, text, encoding):
    (path := tmp_path / "a.csv").write_text(f"text\n{text}\n", encoding)
    with pytest.raises(ConfigError, match="line 2: not valid UTF-8; save the file as UTF-8"):
        read_text(path)


def test_joined_files(tmp_path):
    (path := tmp_path / "a.jsonl").write_bytes('{"a": "é"}\r\n'.encode("utf-8-sig") * 2)
    assert json_lines(path, lambda _, line: line["a"]) == ["é", "é"]


def test_one_bad_byte_can_be_kept_without_changing_the_rest(tmp_path):
    (path := tmp_path / "a.jsonl").write_bytes("déçu\n".encode() + b"caf\xe9\n")
    assert read_text(path, keep_bad_bytes=True) == "déçu\ncaf\udce9\n"


def test_a_file_that_is_not_text(tmp_path):
    (path := tmp_path / "a.txt").write_bytes(b"\x89PNG\r\n\x1a\n" + bytes(range(256)))
    with pytest.raises(ConfigError, match="line 1: not valid UTF-8"):
        read_text(path)


def test_a_stray_byte_does_not_garble_the_rest(tmp_path):
    (path := tmp_path / "a.csv").write_bytes(WESTERN.encode() + b"3;caf\xe9\n")
    with pytest.raises(ConfigError, match="line 4: not valid UTF-8"):
        read_text(path)
