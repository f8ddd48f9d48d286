import pytest
from typer.testing import CliRunner

from stoker.cli import app
from stoker.tools.bench.report import Case, Metric, Report

STEADY = [100, 101, 99]


def report(rounds=STEADY, better="higher", failures=0, name="1 client", **fields):
    case = Case(name, {"figure": Metric("units", better, rounds)}, failures={"HTTP 500": failures})
    plain = {"kind": "load", "machine": {"cores": 2}, "workload": {"max_tokens": 64}, "subject": {}}
    return Report(cases=[case], **plain | fields).to_json()


@pytest.fixture
def compare(tmp_path):
    def run(before, after, *flags, encoding="utf-8"):
        for name, text in (("a", before), ("b", after)):
            (tmp_path / name).write_text(text, encoding)
        done = CliRunner().invoke(app, ["bench", "compare", str(tmp_path / "a"), str(tmp_path / "b"), *flags])
        assert isinstance(done.exception, SystemExit | None)
        return done.exit_code, done.output

    return run


@pytest.mark.parametrize(
    ("better", "rounds", "verdict"),
    [
        ("higher", [80, 81, 79], "regression"),
        ("higher", [50, 51, 120], "regression"),
        ("higher", [95, 96, 94], "within noise"),
        ("higher", [80, 60, 105], "within noise"),
        ("higher", [130, 131, 129], "improvement"),
        ("lower", [130, 131, 129], "regression"),
        ("lower", [80], "improvement"),
    ],
)
def test_verdicts(compare, better, rounds, verdict):
    status, printed = compare(report(better=better), report(rounds, better))
    assert (status, verdict in printed) == (int(verdict == "regression"), True)


def test_the_threshold_can_be_lowered(compare):
    assert compare(report(), report([90, 91, 92]), "--threshold", "2")[0] == 1


def test_failures_are_a_regression_however_fast_the_rest(compare):
    status, printed = compare(report(), report([500] * 3, failures=1))
    assert (status, "failed requests" in printed, "improvement" in printed) == (1, True, False)
    assert compare(report(failures=1), report())[0] == 2


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        (report(machine={"cores": 8}), "different machines: cores was 2 and is 8"),
        (report(workload={"max_tokens": 8}), "different workloads: max_tokens was 64 and is 8"),
        (report(name="2 clients"), "only one has the case '2 clients'"),
        (report(kind="speed"), "the other from `bench speed`"),
        (report(version=2), "format version 2"),
        (report([]), "must be positive"),
        (report()[:-20], "is not a report"),
        ("[]", "is not a report"),
    ],
)
def test_what_cannot_be_compared_is_refused(compare, other, cause):
    status, printed = compare(report(), other)
    assert (status, cause in printed) == (2, True), printed


def test_anyway_compares_across_machines_and_says_so(compare):
    status, printed = compare(report(), report([50] * 3, machine={"cores": 1}), "--anyway")
    assert (status, "Note: different machines" in printed) == (1, True)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-8-sig"])
def test_a_report_that_a_windows_shell_saved_is_read(compare, encoding):
    assert compare(report(), report(), encoding=encoding)[0] == 0
