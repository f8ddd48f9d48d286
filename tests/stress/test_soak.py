import pytest

from tests.stress.soak import soak


@pytest.mark.slow
def test_a_short_soak(tmp_path):
    findings = soak(tmp_path, seconds=45, catalogue=60)
    assert not findings.faults
    assert {"compared", "left at once", "left after a while", "refused with 429"} <= set(findings.events)
    assert findings.stats["models"][0]["preemptions"]
