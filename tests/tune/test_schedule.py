import itertools

import pytest
import torch
import transformers

from stoker.errors import ConfigError
from stoker.tune import trainer
from stoker.tune.schedule import Clock, lines_of_step, planned_steps, rate_factor
from stoker.tune.settings import TuneSettings
from tests.tune.tasks import events, run


def test_the_rate_follows_transformers_cosine_schedule():
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1)
    theirs = transformers.get_cosine_schedule_with_warmup(optimizer, 20, 200).lr_lambdas[0]
    assert [rate_factor(step / 200, 0.1) for step in range(200)] == pytest.approx(list(map(theirs, range(200))))


@pytest.mark.parametrize(("lines", "steps"), [(16, 20), (800, 300), (80_000, 20_000)])
def test_small_data_gets_more_epochs(lines, steps):
    assert planned_steps(TuneSettings(), lines) == steps


def test_each_epoch_takes_every_line_once_in_a_new_order():
    batches = [lines_of_step(TuneSettings(), 17, step) for step in range(6)]
    first, second = ([line for its, lines in batches if its == epoch for line in lines] for epoch in (0, 1))
    assert sorted(first) == sorted(second) == list(range(17))
    assert first != second
    assert {len(lines) for _, lines in batches} == {5, 6}


def test_the_schedule_is_fitted_to_a_time_budget(base, files, tmp_path, monkeypatch):
    class Time:
        monotonic = itertools.count(step=5).__next__  # every step and dev pass takes five seconds

    monkeypatch.setattr(trainer, "time", Time)
    tuned = run(base, files[0], tmp_path, files[1], steps=1000, minutes=1.25, dev_passes=9, learning_rate=1e-3)
    rates = [each["learning_rate"] for each in events(tmp_path)]
    assert (tuned.seconds, tuned.steps, len(events(tmp_path, "dev"))) == (75, 11, 4)
    assert max(rates) > 9e-4
    assert rates[-1] < 2e-5


def test_a_budget_that_dev_alone_would_spend_is_refused():
    with pytest.raises(ConfigError, match="takes 80 s"):
        Clock(100, 4, dev_seconds=40).fit_to(1)
