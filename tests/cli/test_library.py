"""The library's commands, and the terminal chat."""

import json
import os
import pty
import re
import shutil
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

import stoker
from stoker.checkpoint.library import list_library
from stoker.cli import app
from stoker.cli.terminal import printable
from stoker.errors import StokerError
from tests import process
from tests.checkpoint.stores.builders import manifest_of, publish
from tests.fleet.services import wait_for
from tests.library import CHAT, EMBED, GGUF, RANK, pull, served_library

pytestmark = pytest.mark.usefixtures("library_hub")
STOKER = [sys.executable, "-m", "stoker"]
GREEDY = "--temperature", "0", "--max-tokens", "6"


def run(*words, stdin=None):
    return CliRunner().invoke(app, list(map(str, words)), stdin, catch_exceptions=False).stdout


def cells(table):
    return [re.split(r"  +", line) for line in table.splitlines()]


def answer(path, *turns):
    messages = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(turns)]
    with stoker.LLM(path, threads=1) as llm:
        return printable(llm.chat(messages, temperature=0, max_tokens=6).text)


def test_pull_list_and_show(tmp_path, published):
    run("pull", CHAT, f"{GGUF}:Q4_0", EMBED, RANK)
    publish(tmp_path / "ollama", "library/broken/latest", "{")
    assert [(row[0], *row[2:]) for row in cells(run("list"))] == [
        ("NAME", "FORMAT", "ABILITIES", "FITS", "STORE"),
        (CHAT, "safetensors F32", "chat, tools", "yes", "hub"),
        (f"{GGUF}:Q4_0", "gguf Q4_0", "chat, tools", "yes", "hub"),
        (EMBED, "safetensors F32", "embed", "yes", "hub"),
        (RANK, "safetensors F32", "rerank or classify", "yes", "hub"),
    ]
    assert re.search(r"broken:latest .* is damaged", run("list", "--all"))
    assert ["Context", "2048"] in cells(run("show", GGUF))
    (small := tmp_path / "small.toml").write_text('memory_budget = "100KB"')
    shown = json.loads(run("show", CHAT, "--json", "--config", small))
    assert (shown["fits"], shown["size"]) == (False, (published / CHAT / "model.safetensors").stat().st_size)
    with pytest.raises(StokerError, match="did you mean acme/chat"):
        run("show", "acme/chta")


def test_rm_asks_first_and_guesses_nothing(tmp_path, published, monkeypatch):
    pull(f"{GGUF}:Q4_0", f"{GGUF}:Q8_0")
    weights = published / GGUF / "chat-Q8_0.gguf"
    publish(tmp_path / "ollama", "library/theirs/latest", manifest_of(tmp_path / "ollama", weights))
    for words, cause in {
        (f"{GGUF}:Q4_0",): "--yes",
        (GGUF, "-y"): "several files",
        ("theirs", "-y"): "Ollama's",
    }.items():
        with pytest.raises(StokerError, match=cause):
            run("rm", *words)
    monkeypatch.setattr("stoker.cli.library.sys", SimpleNamespace(stdin=SimpleNamespace(isatty=lambda: True)))
    for reply, left in (("\n", 3), ("y\n", 2)):
        run("rm", f"{GGUF}:Q4_0", stdin=reply)
        assert len(list_library()) == left


def test_a_killed_pull_resumes(library_hub, published, tmp_path):
    whole, starts, killed = (published / CHAT / "model.safetensors").read_bytes(), [], threading.Event()

    def stall(name, first, data):
        if len(data) > 100_000:
            starts.append(first)
            if len(starts) == 2:
                killed.wait(60)
        return data[:300_000] if len(starts) == 1 else data

    library_hub.alter = stall
    with subprocess.Popen([*STOKER, "pull", CHAT]) as child:
        wait_for(lambda: len(starts) == 2 or child.poll() is not None, "the second part to be asked for")
        child.kill()
    killed.set()
    assert list_library() == []
    assert (pull(CHAT) / "model.safetensors").read_bytes() == whole
    assert starts == [0, 300_000, 300_000]
    assert list((tmp_path / "cache").rglob("*.incomplete")) == []


def test_rm_discards_an_unfinished_pull(library_hub, tmp_path):
    library_hub.alter = lambda name, first, data: data[: 1000 * (not first)] if len(data) > 100_000 else data
    with pytest.raises(StokerError, match="the download failed"):
        run("pull", CHAT)
    assert [each.stat().st_size for each in (tmp_path / "cache").rglob("*.incomplete")] == [1000]
    run("rm", CHAT, "-y")
    assert list((tmp_path / "cache").rglob("*.incomplete")) == []


def test_run_pulls_and_then_uses_the_server_from_which_rm_unloads(published, monkeypatch):
    with served_library() as served:
        monkeypatch.setenv("STOKER_URL", served.url)
        expected = answer(published / CHAT, "Line 1\nLíne 2\n\nSum up")
        for encoding in ("utf-8", "utf-16"):
            assert (
                run("run", CHAT, "Sum", "up", *GREEDY, stdin="Line 1\r\nLíne 2\r\n".encode(encoding)) == f"{expected}\n"
            )
        assert run("run", "hf.co/ACME/chat", *GREEDY, stdin="Line 1\nLíne 2\n\nSum up") == f"{expected}\n"
        assert run("run", CHAT, "--threads", "1", *GREEDY, stdin="Line 1\nLíne 2\n\nSum up") == f"{expected}\n"
        assert served.http.get("/v1/stats").json()["requests"] == 3
        assert [(*row[:3], *row[4:]) for row in cells(run("ps"))[1:]] == [
            (CHAT, "loaded", "2048", "0", "in 5 min, if idle")
        ]
        with pytest.raises(StokerError, match="prompt is too long"):
            run("run", CHAT, "a" * 3000)
        with pytest.raises(StokerError, match="choose one with --model: acme/chat"):
            run("launch", "codex", "--dry-run")
        run("rm", CHAT, "--yes")
        assert (list_library(), len(cells(run("ps")))) == ([], 1)


def test_a_server_that_was_given_a_model_keeps_it_and_answers_for_no_other(published, monkeypatch):
    pull(CHAT)
    with served_library(model=CHAT, alias="*") as served:
        monkeypatch.setenv("STOKER_URL", served.url)
        with pytest.raises(StokerError, match="is in use"):
            run("rm", CHAT, "--yes")
        with pytest.raises(StokerError, match="no such file"):
            run("chat", "./other", "Hi")
        monkeypatch.chdir(published)
        assert run("ctl", "load", f"./{EMBED}") == f"Loaded ./{EMBED}\n"
        assert served.pool.entries[1].config.model == str(published / EMBED)


def test_typing_with_history(published, tmp_path):
    def session(*lines):
        ours, theirs = pty.openpty()
        command = [*STOKER, "chat", published / CHAT, "--threads", "1", *GREEDY]
        with subprocess.Popen(
            command, stdin=theirs, stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm"}
        ) as child:
            os.close(theirs)
            seen = []
            for line in lines:
                text = b""
                while not re.search(rb"\n(\x1b\[\?\d+h)*[>.] $", text):
                    text += os.read(ours, 4096)
                seen.append(text.decode())
                os.write(ours, line.encode() + b"\r")
            assert child.wait(60) == 0
        os.close(ours)
        return seen[1:]

    typed = "/help", "/nope", "/set system a", "ello\x01H", "/clear", '"""a', 'b"""', "/bye"
    helped, unknown, ollamas, edited, _, _, block = session(*typed)
    assert ("/clear" in helped, "is no command" in unknown, "/set is no command" in ollamas) == (True, True, True)
    assert (answer(published / CHAT, "Hello") in edited, answer(published / CHAT, "a\nb") in block) == (True, True)
    assert (tmp_path / "STATE/stoker/chat").stat().st_mode & 0o077 == 0
    assert answer(published / CHAT, "Hello") in session("\x1b[A" * 5, "/bye")[0]


def test_the_shell_completes_commands_flags_and_models():
    pull(CHAT, EMBED)

    def completions(line):
        asking = {"_STOKER_COMPLETE": "complete_bash", "COMP_WORDS": line, "COMP_CWORD": str(line.count(" "))}
        return CliRunner().invoke(app, env=asking, prog_name="stoker").stdout.split()

    assert completions("stoker pu") == ["pull"]
    assert completions("stoker serve --keep") == ["--keep-alive"]
    assert completions("stoker run acme/") == completions("stoker rm a") == [CHAT, EMBED]


def test_no_unit_is_made_for_a_server_that_could_not_start(tmp_path):
    for flag, cause in (("--prot", "No such option: --prot"), ("-ngl", "--device-map")):
        done = CliRunner().invoke(app, ["service", flag, "3"])
        assert (done.exit_code, done.stdout, cause in done.stderr) == (2, "", True)
    for words in (("--port", "abc"), ("--config", tmp_path / "absent.toml")):
        with pytest.raises(StokerError, match=r"abc|absent\.toml"):
            run("service", *words)


def test_run_suggests_a_model_for_a_misspelt_name():
    pull(CHAT)
    with pytest.raises(StokerError, match=f"did you mean '{CHAT}'"):
        run("run", "acme/chatt", "Hi", "--threads", "1")


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd")
def test_systemd_accepts_the_unit(tmp_path, monkeypatch):
    (folder := tmp_path / "100% mine").mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path))
    (unit := tmp_path / "stoker.service").write_text(
        run("service", "--port", "11434", "--system-prompt", 'A "$B" 5%\n')
    )
    done = subprocess.run(["systemd-analyze", "--user", "verify", unit], capture_output=True, text=True)
    assert (done.returncode, "stoker.service" in done.stderr) == (0, False), done.stderr
    assert r'"serve" "--port" "11434" "--system-prompt" "A \"$$B\" 5%%\n"' in unit.read_text()
    with pytest.raises(StokerError, match="STOKER_API_KEY"):
        run("service", "--api-key=secret")


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("ollama"), reason="needs ollama on PATH")
def test_ollamas_own_program(published, tmp_path):
    (tmp_path / "Modelfile").write_text(f"FROM {CHAT}\nPARAMETER temperature 0\nPARAMETER num_predict 6\n")
    with process.serving("--threads=1") as (url, _):

        def ollama(*words):
            env = os.environ | {"OLLAMA_HOST": url}
            done = subprocess.run(["ollama", *words], env=env, cwd=tmp_path, input="", capture_output=True, text=True)
            assert done.returncode == 0, done.stderr
            return done.stdout

        ollama("pull", f"hf.co/{CHAT}")
        assert len(json.loads(ollama("run", EMBED, "Hello"))) > 1  # which pulls it first
        ollama("create", "short")
        ollama("cp", "short", "copied")
        assert [row[0] for row in cells(ollama("list"))] == ["NAME", CHAT, EMBED, "copied", "short"]
        assert re.search(r"(?s)architecture +llama.*context length +2048.*num_predict +6", ollama("show", "copied"))
        assert printable(ollama("run", "copied", "Hello")).strip() == answer(published / CHAT, "Hello").strip()
        assert re.search(r"copied .* minutes from now", ollama("ps"))
        ollama("rm", "copied", "short", EMBED)
        assert [row[0] for row in cells(ollama("list"))] == ["NAME", CHAT]
