"""Submissions and their records, against a public one."""

import json
from datetime import datetime

import msgspec
import pytest

from stoker.cli.fleet import read_submission
from stoker.errors import ConfigError, RequestError
from stoker.fleet.fleet import record_of
from stoker.fleet.release import Latency, ModelFacts, Release, Safety, summarise_stress, throughput_at
from stoker.fleet.submission import parse_submission
from tests.fleet.chaiverse import RECORD, STRESS_LATENCIES, STRESS_MEAN, STRESS_PERCENTILES

PROFILE = msgspec.convert(RECORD["latencies"], tuple[Latency, ...])


def test_the_public_record_is_accepted_and_its_figures_are_reproduced():
    release = Release(
        submission_id=RECORD["submission_id"],
        submission=parse_submission(RECORD)[0],
        created=datetime.fromisoformat(RECORD["timestamp"]).timestamp(),
        artifact_prefix="",
        status="torndown",
        model=ModelFacts(architecture="MistralForCausalLM", parameters=24096691200),
        latencies=PROFILE,
        safety=Safety(safe=2112, samples=5000, judge="", method=""),
    )
    ours = json.loads(json.dumps(record_of(release)))
    of_the_arena = {"num_wins", "num_battles", "win_ratio", "celo_rating", "ineligible_reason"}
    compared = RECORD.keys() - of_the_arena - {"latencies", "us_pacific_date"}
    assert {name: ours[name] for name in compared} == {name: RECORD[name] for name in compared}
    assert ours["us_pacific_date"] == "2026-01-17"  # the record's own is not that of its timestamp
    assert parse_submission(ours)[0] == release.submission


def test_the_stress_check_has_every_digit_of_the_public_one():
    found = summarise_stress(STRESS_LATENCIES)
    assert (found.requests, found.failed, found.mean, found.percentiles) == (5, 0, STRESS_MEAN, STRESS_PERCENTILES)


def test_throughput_is_not_extrapolated():
    assert [throughput_at(each) for each in (PROFILE[1:], PROFILE[:1], ())] == [None] * 3
    assert throughput_at(PROFILE, 7.0) is None


def test_defaults_and_older_names():
    given = {"stopping_words": ["a", "b", "a"], "top_k": 5.0, "min_p": None}
    body = {"model_repo": "a/b", "reward_repo": "c/d", "best_of": 4, "generation_params": given}
    submission, token = parse_submission(body | {"hf_token": "hf_something"})
    params = submission.generation_params
    assert (params.stopping_words, params.top_k, params.best_of, params.max_output_tokens) == (("a", "b"), 5, 4, 64)
    assert (submission.reward_model, submission.formatter, token) == ("c/d", None, "hf_something")
    assert b"hf_something" not in msgspec.json.encode(submission)


BAD_PARAMS = [
    *[("temperature", -1), ("top_p", 0), ("min_p", 1.1), ("top_k", 0), ("presence_penalty", 2.5), ("best_of", 17)],
    *[("best_of", True), ("max_output_tokens", 0), ("stopping_words", "\n"), ("stopping_words", [""]), ("beam", 2)],
]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        *(({"generation_params": {name: value}}, f"generation_params.{name}") for name, value in BAD_PARAMS),
        ({"model_repo": None}, "model_repo is required"),
        ({"model_repo": "a\0b"}, "control character"),
        ({"quant": "Q4_K_M"}, "it must be one of .*q4_k"),
        ({"formater": {}}, "did you mean formatter"),
        ({"formatter": {"bot_template": "{message.__class__}"}}, "bot_template has the unknown field"),
        ({"generation_params": [], "best_of": 2}, "generation_params"),
        ({"best_of": 2, "generation_params": {"best_of": 3}}, "given twice"),
        ({"submission_type": "blend"}, "must be basic"),
        ({"quant": "q1"}, "quant"),
        ({"hf_token": "two\nlines of it"}, "^hf_token is not a hub token$"),
        ({"validate_params": True, "generation_params": {"max_output_tokens": 96}}, "from 1 to 64"),
    ],
)
def test_a_bad_submission_is_refused_by_name(fields, cause):
    with pytest.raises(RequestError, match=cause):
        parse_submission({"model_repo": "a/b"} | fields)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_is_overridden_by_the_model_and_flags(tmp_path, monkeypatch, encoding):
    monkeypatch.chdir(tmp_path)
    (file := tmp_path / "record.json").write_text(
        json.dumps(RECORD | {"best_of": 8}, indent=1), encoding, newline="\r\n"
    )
    (tmp_path / "tuned").mkdir()
    assert parse_submission(read_submission("record.json", None, {}, {})) == parse_submission(RECORD)
    submission, _ = parse_submission(read_submission("tuned", file, {"quant": None}, {"best_of": 2}))
    assert (submission.model_repo, submission.generation_params.best_of) == (str(tmp_path / "tuned"), 2)
    assert submission.generation_params.top_k == 60


@pytest.mark.parametrize(("text", "cause"), [("{", "not valid JSON"), ("[]", "JSON object"), ("{}", "no model_repo")])
def test_a_bad_file(tmp_path, text, cause):
    (file := tmp_path / "submission.json").write_text(text)
    with pytest.raises(ConfigError, match=cause):
        read_submission(None, file, {}, {})
