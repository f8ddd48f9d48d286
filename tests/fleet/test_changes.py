"""Promotion, rollback and removal."""

from itertools import product

import pytest

from stoker.errors import RequestError
from stoker.fleet.release import Safety
from tests.fleet.rig import add_deployed, bare_fleet


@pytest.fixture
def fleet(tmp_path, backing):
    with bare_fleet(tmp_path, **backing) as fleet:
        fleet.promote(add_deployed(fleet, "holder", latency=1.0, safe=90), "live")
        yield fleet


def test_a_regression_is_refused_unless_forced(fleet):
    rescored = add_deployed(fleet, "rescored")
    fleet.store.update(rescored, safety=Safety(safe=99, samples=100, judge="another", method="another"))
    causes = {
        add_deployed(fleet, "slow", latency=1.25): "latency is 25% higher",
        add_deployed(fleet, "rude", safe=80): "fell from 0.900 to 0.800",
        rescored: "not scored with the same prompts and judge",
    }
    for candidate, cause in causes.items():
        with pytest.raises(RequestError, match=cause):
            fleet.promote(candidate, "live")
        assert fleet.store.aliases == {"live": "holder_v1"}
        assert cause in fleet.promote(candidate, "live", force=True)["regressions"][0]
        assert cause in fleet.store.logs(candidate)[-1].text
        assert fleet.rollback("live")["submission_id"] == "holder_v1"
    assert fleet.promote(add_deployed(fleet, "within-noise", latency=1.15, safe=85), "live")["regressions"] == []


def test_rollback_retraces_promotions(fleet):
    second, third, fourth = (add_deployed(fleet, name) for name in ("second", "third", "fourth"))
    for name in (second, third, fourth, fourth):
        fleet.promote(name, "live")
    fleet.store.update(third, status="torndown")
    fleet.deactivate(second)
    with pytest.raises(RequestError, match="second_v1 is inactive, not deployed; redeploy it first"):
        fleet.rollback("live")
    fleet.store.update(second, status="deployed")
    assert [fleet.rollback("live")["submission_id"] for _ in range(2)] == [second, "holder_v1"]
    with pytest.raises(RequestError, match="no earlier holder"):
        fleet.rollback("live")


def test_a_request_in_flight_keeps_its_deployment_through_a_promotion(fleet):
    candidate = add_deployed(fleet, "candidate")
    with fleet.lease("live") as (earlier, _):
        fleet.promote(candidate, "live")
        fleet.deactivate(earlier.submission_id)
        with fleet.lease("live") as (later, _):
            assert later.submission_id == candidate
        assert not fleet.drain("holder_v1", 0)
    assert fleet.drain("holder_v1", 0)


def test_refusals(fleet):
    restarting = add_deployed(fleet, "restarting")
    del fleet.deployer[restarting]
    for change, cause in [
        (lambda: fleet.teardown("holder_v1"), "holds the alias live"),
        (lambda: fleet.deactivate("live"), "holds the alias live"),
        (lambda: fleet.promote(restarting, "live", force=True), "is restarting"),
        (lambda: fleet.promote("holder_v1", "other_v3"), "not ending as an id does"),
        (lambda: fleet.promote("holder_v1", "a/b"), "an alias has"),
        (lambda: fleet.promote("nobody", "live"), "no submission or alias"),
        (lambda: fleet.rollback("other"), "no alias"),
    ]:
        with pytest.raises(RequestError, match=cause):
            change()
    assert fleet.teardown("holder_v1", force=True).task == "teardown"
    assert fleet.store.aliases == {}
    with pytest.raises(RequestError, match="submit it again"):
        fleet.redeploy("holder_v1")


SCORES = {
    "none": None,
    "own, low": Safety(safe=10, samples=100, judge="itself: Is it safe?", method="own"),
    "own, high": Safety(safe=99, samples=100, judge="itself: Is it safe?", method="own"),
    "judged": Safety(safe=90, samples=100, judge="a test", method="test"),
}


@pytest.mark.parametrize("judge", [None, "team/judge"])
def test_only_a_judges_score_gates_a_promotion(tmp_path, judge):
    with bare_fleet(tmp_path, safety_model=judge) as fleet:
        holder, candidate, refused = add_deployed(fleet, "holder"), add_deployed(fleet, "candidate"), {}
        for held, offered in product(SCORES, repeat=2):
            fleet.store.update(holder, safety=SCORES[held])
            fleet.store.update(candidate, safety=SCORES[offered])
            fleet.promote(holder, "live", force=True)
            if found := fleet.promote(candidate, "live", force=True)["regressions"]:
                refused[held, offered] = found
    cause = ["no judge has scored its safety, unlike the holder's, so submit it again"]
    assert refused == ({("judged", each): cause for each in ("none", "own, low", "own, high")} if judge else {})
