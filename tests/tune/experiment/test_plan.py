import pytest

from stoker.errors import ConfigError
from stoker.tune.experiment.plan import Bounds, check_targets, read_plan
from tests.support import ROOT

DATA = 'data = { train = "a.jsonl", dev = "b.jsonl", test = "c.jsonl" }\n'


def plan_of(folder, text, start='models = ["org/base"]\n' + DATA):
    (folder / "plan.toml").write_text(start + text)
    return read_plan(folder / "plan.toml")


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("[train]\nlerning_rate = 1e-3", r"\[train\] unknown key 'lerning_rate'; did you mean 'learning_rate'\?"),
        ("[sweep]\nlr = [1e-3]", r"\[sweep\] unknown key 'lr'; did you mean 'learning_rate'\?"),
        ("[train]\nalpha = 8", "did you mean 'lora_alpha'"),
        ("[target]", "did you mean 'targets'"),
        ("[targets]\nacuracy = { at_least = 1 }", "did you mean 'accuracy'"),
        ("[targets]\nece = { atmost = 1 }", "ece: unknown key 'atmost'; did you mean 'at_most'"),
        ("[targets]\naccuracy = { at_least = 93 }", "accuracy: it is a share"),
        ("[targets]\nnll = { at_least = 2, at_most = 1 }", "at_least is over at_most"),
        ("[targets]\nece = 0.05", "ece needs a bound"),
        ("[targets]\nagreement = { at_least = 1 }", "needs thinking"),
        ("[engine]\nthread = 2", "did you mean 'threads'"),
        ("[probe]\nrank = 4", r"it belongs in \[train\]"),
        ("[smoke]\noutput = 'x'", "it belongs above the first table"),
        ("[train]\nrank = 0", r"\[train\] rank must be at least 1"),
        ("[sweep]\nlearning_rate = [1e-3, 'fast']", "learning_rate must be a number"),
        ("[sweep]\nsteps = 4", "needs lists of values"),
        ("[train]\nobjective = 'chat'", "cannot be chat"),
        ("train = 3", r"\[train\] must be a table"),
        ("version = 2\nnew_key = 1", "upgrade stoker"),
        ("output = '.'", "is inside the output"),
        ("[train", "not valid TOML"),
    ],
)
def test_a_bad_plan_is_explained(tmp_path, text, problem):
    with pytest.raises(ConfigError, match=f"plan.toml: .*{problem}"):
        plan_of(tmp_path, text)


def test_what_is_required(tmp_path):
    with pytest.raises(ConfigError, match="models is required"):
        plan_of(tmp_path, DATA, start="")
    with pytest.raises(ConfigError, match=r"\[data\] test is required"):
        plan_of(tmp_path, 'models = ["a/b"]\ndata.train = "a"', start="")


def test_a_sweep_tries_each_combination_at_its_own_length(tmp_path):
    plan = plan_of(tmp_path, "[train]\nepochs = 2\n[sweep]\nlearning-rate = [1e-4, 1e-3]\nrank = [4, 8]\nsteps = 5")
    assert [(each.full.learning_rate, each.full.rank) for each in plan.sweep] == [
        (1e-4, 4),
        (1e-4, 8),
        (1e-3, 4),
        (1e-3, 8),
    ]
    assert {(each.short.steps, each.short.epochs, each.full.steps, each.full.epochs) for each in plan.sweep} == {
        (5, None, None, 2)
    }
    assert (plan.data["dev"], plan.output) == (tmp_path / "b.jsonl", tmp_path / "plan.run")


def test_targets_are_met_or_missed():
    targets = {"accuracy_gain": Bounds(at_least=0.3), "ece": Bounds(at_most=0.05), "agreement": Bounds(at_least=0)}
    checked = check_targets(targets, {"accuracy": 0.4}, {"accuracy": 0.7, "ece": 0.06, "thinking": None})
    assert [each["met"] for each in checked] == [True, False, False]


def test_the_example_plan_reads():
    assert len(read_plan(ROOT / "examples/tickets/plan.toml").sweep) == 2
