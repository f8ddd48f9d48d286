import dataclasses
from contextlib import closing

import pytest

from stoker.config import Config
from stoker.engine.request import Failed
from stoker.errors import ConfigError, EngineError
from stoker.tools.batch import BatchFiles
from tests.server.harness import HELLO, WatchedEngine
from tests.tools.batch.samples import read_results, request_line

LINES = [request_line(name) for name in "abc"]


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def run(llm, tmp_path, output):
    def run(lines, *, output=output, engine=llm._model.engine, on_result=lambda: None, **settings):
        source = tmp_path / "in.jsonl"
        source.write_bytes(lines if isinstance(lines, bytes) else "\n".join(lines).encode(errors="surrogateescape"))
        with closing(BatchFiles(Config(**{"model": llm._model.name, **settings}), source, output)) as files:
            files.run(dataclasses.replace(llm._model, engine=engine), on_result)
        return read_results(output)

    return run


def test_chat_and_text_requests(run, llm, caplog):
    chat = request_line("chat", "/v1/chat/completions", model="gpt", messages=HELLO, max_tokens=3, temperature=0)
    results = {result["custom_id"]: result for result in run([chat, LINES[0]])}
    assert {(each["response"]["status_code"], each["error"]) for each in results.values()} == {(200, None)}
    choices = {name: result["response"]["body"]["choices"][0] for name, result in results.items()}
    assert choices["chat"]["message"]["content"] == llm.chat(HELLO, max_tokens=3, temperature=0).text
    assert choices["a"]["text"] == llm.generate("Café a is", max_tokens=2, temperature=0).text
    assert "line 1 asks for the model 'gpt'" in caplog.text


def test_a_bad_line_gets_an_error_line_once(run):
    bad = {
        "{oops": "not valid JSON",
        "[]": "must be a JSON object",
        '{"custom_id": "caf\udce9"}': "UTF-8",
        '{"url": "/v1/completions"}': "custom_id",
        request_line("url", "/v1/images"): "url must be",
        request_line("field", prompt="a", top_p=5): "top_p",
        request_line("stream", prompt="a", stream=True): "stream",
    }
    lines = [*bad, "{oops", LINES[0]]
    *failures, success = results = run(lines)
    for number, (failure, cause) in enumerate(zip(failures, [*bad.values(), "JSON"], strict=True), 1):
        assert failure["error"]["message"].startswith(f"line {number}: ")
        assert cause in failure["error"]["message"]
    assert success["error"] is None
    assert run(lines) == results


@pytest.mark.parametrize("kept", [1, 12, 100, -1])
def test_a_torn_last_line(run, output, kept):
    before = run(LINES)
    first, second, _ = output.read_bytes().splitlines(keepends=True)
    output.write_bytes(first + second[:kept])
    after = run(LINES)
    assert sorted(result["custom_id"] for result in after) == ["a", "b", "c"]
    assert (after[0], after[1] == before[1]) == (before[0], kept == -1)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_an_input_saved_again_is_the_same_input(run, encoding):
    before = run(LINES)
    assert run("\r\n\r\n".join(reversed(LINES)).encode(encoding)) == before


def test_refused_inputs(run, tmp_path):
    with pytest.raises(ConfigError, match="lines 1 and 4 have the same custom_id 'a'"):
        run([*LINES, LINES[0]])
    with pytest.raises(ConfigError, match="holds no requests"):
        run(["custom_id,prompt", "a,Hello"])
    with pytest.raises(ConfigError, match="line 1 is not valid UTF-8"):
        run('{"custom_id": "café"}'.encode("cp1252"))
    with pytest.raises(ConfigError, match="is the input file"):
        run(LINES, output=tmp_path / "in.jsonl")
    with pytest.raises(ConfigError, match="cannot write"):
        run(LINES, output=tmp_path / "absent/out.jsonl")


def test_a_foreign_output_is_left_alone(run, output, llm):
    before = run(LINES[:1])
    with pytest.raises(ConfigError, match="answers no request in this input"):
        run([request_line("a", prompt="Another")])
    with pytest.raises(ConfigError, match="another model"):
        run(LINES, model="other")
    assert run(LINES[:1], model=f"./{llm._model.name}/") == before
    assert read_results(output) == before
    output.write_text("my notes")
    with pytest.raises(ConfigError, match="is not a batch result"):
        run(LINES)
    assert output.read_text() == "my notes"


def test_results_of_another_quantisation_are_not_built_on(run, output):
    before = run(LINES[:1])
    for lines in (LINES, LINES[:1]):
        with pytest.raises(ConfigError, match="line 1 was answered by another model, quantisation"):
            run(lines, quant="q8_0")
    assert read_results(output) == before


def test_two_runs_cannot_share_an_output(run):
    with pytest.raises(ConfigError, match="another batch is writing"):
        run(LINES[:1], on_result=lambda: run(LINES))


@pytest.mark.parametrize("best_of", [1, 2])
def test_a_grammar_that_leads_nowhere_is_the_lines_own_fault(run, best_of):
    grammar = 'start: /[ab]/ endless\nendless: endless "c"'
    (result,) = run([request_line("stuck", prompt="a", max_tokens=4, grammar=grammar, best_of=best_of)])
    assert result["response"]["status_code"] == 503
    assert "the grammar could not be followed" in result["error"]["message"]


def test_requests_in_flight_are_bounded(run, llm):
    engine, started = WatchedEngine(llm._model.engine), []
    run(LINES, engine=engine, max_num_seqs=1, on_result=lambda: started.append(engine.submitted.qsize()))
    assert (started[0], started[-1]) in {(1, 3), (2, 3)}


def test_lines_that_a_dead_engine_dropped_are_left_for_the_next_run(run, llm, output):
    engine = WatchedEngine(llm._model.engine)
    engine.healthy, engine.submit = False, lambda request, sink: sink(Failed("the engine died"))
    with pytest.raises(EngineError, match="the engine died"):
        run(LINES, engine=engine)
    assert read_results(output) == []


@pytest.mark.parametrize("faults", [1, 99])
def test_a_passing_fault_is_tried_again_and_never_recorded(run, llm, output, faults):
    engine, left = WatchedEngine(llm._model.engine), iter(range(faults))

    def submit(request, sink):
        if request.params.seed == 7 and next(left, None) is not None:
            sink(Failed("an image could not be encoded"))
        else:
            llm._model.engine.submit(request, sink)

    engine.submit, lines = submit, [LINES[0], request_line("unlucky", seed=7, prompt="a", max_tokens=1)]
    if faults > 1:
        with pytest.raises(EngineError, match="line 2: an image could not be encoded; 1 are left"):
            run(lines, engine=engine)
        assert [each["custom_id"] for each in read_results(output)] == ["a"]
    results = run(lines, engine=engine if faults == 1 else llm._model.engine)
    assert [(each["custom_id"], each["error"]) for each in results] == [("a", None), ("unlucky", None)]
