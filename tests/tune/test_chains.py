from collections import Counter
from contextlib import nullcontext
from unittest.mock import Mock

import numpy as np
import pytest

from stoker.config import Config
from stoker.decisions.labelled import Gold, read_labelled
from stoker.decisions.thinking import Chain
from stoker.errors import ConfigError
from stoker.tune.chains import make_chains, sift
from stoker.tune.settings import ChainSettings
from tests.tune.tasks import colours, write_lines

GOLD = Gold(0, (1.0, 0.0, 0.0))


def chain(text, choice=0, end="end"):
    return Chain(list(text.encode()), text, end, len(text), np.log(np.where(np.arange(3) == choice, 0.8, 0.1)))


def test_each_dropped_chain_has_its_reason():
    unsound = [chain("so", 2, "loop"), chain("so", 2, "budget"), chain("it is red, " * 5, 2), chain("", 2)]
    sound = [chain("the longest of all"), chain("longer"), chain("short"), chain("short"), chain("blue?", 1)]
    sifted = sift(unsound + sound, GOLD, ChainSettings(keep=2, vote_weight=0.5))
    assert sifted.kept == ["short", "longer"]
    assert sifted.dropped == Counter(["loop", "budget", "repetition", "empty", "wrong", "duplicate", "surplus"])
    assert sifted.target == pytest.approx([0.9, 0.1, 0])


@pytest.mark.parametrize("chains", [[chain("yes")], [chain("so", 1, "loop")]])
def test_a_label_stays_hard_unless_a_sound_chain_differs(chains):
    assert sift(chains, GOLD, ChainSettings()).target is None


def test_a_file_is_made_by_the_engine_and_resumes_to_the_same(base, tmp_path):
    config = Config(model=str(base), threads=1, kv_cache_memory=64 << 20)
    source, settings = write_lines(tmp_path / "in.jsonl", colours(6)), ChainSettings(samples=6, budget=200)
    report = make_chains(config, source, tmp_path / "whole.jsonl", settings)
    golds = [each.golds["hue"] for each in read_labelled(tmp_path / "whole.jsonl")]
    assert [each.label for each in golds] == [0, 1, 2, 0, 1, 2]
    assert report.kept == sum(len(each.chains) for each in golds) == 36 - sum(report.dropped.values()) > 0
    assert report.softened == sum(max(each.target) < 1 for each in golds) > 0

    output, totals = tmp_path / "resumed.jsonl", []

    def progress(stage, total):
        totals.append(total)
        return nullcontext(Mock(side_effect=[None, None, KeyboardInterrupt] if len(totals) == 1 else None))

    with pytest.raises(KeyboardInterrupt):
        make_chains(config, source, output, settings, progress=progress)
    with (tmp_path / "resumed.jsonl.partial").open("a") as draft:
        draft.write('{"run": "ab')
    with pytest.raises(ConfigError, match="from another model, input or settings"):
        make_chains(config, source, output, ChainSettings())
    assert make_chains(config, source, output, settings, progress=progress) == report
    assert totals == [6, 3]
    assert output.read_text() == (tmp_path / "whole.jsonl").read_text()
    with pytest.raises(ConfigError, match="pass --overwrite"):
        make_chains(config, source, output, settings)
