import pytest

from tests.stress.soak import Soak

CHILDREN = {f"{verb} {child}" for verb in ("stopped", "killed") for child in ("renderer", "tower", "engine")}
OTHERS = {"stalled reader", "idle connections", "burst of CSV", "huge reply", "model swap", "shrunk cache"}


@pytest.mark.slow
def test_a_short_soak_with_every_kind_of_fault(tmp_path):
    findings = Soak(tmp_path, seconds=20, catalogue=60, scale=0.1).run()
    assert not findings.failures
    assert {each.kind for each in findings.injections} == CHILDREN | OTHERS | {"SIGTERM with children stopped"}
    assert {"compared", "left at once", "left after a while", "refused with 429"} <= set(findings.events)
    assert findings.stats["models"][0]["preemptions"]
