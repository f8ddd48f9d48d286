import numpy as np
import pytest
from sklearn import calibration as their_calibration
from sklearn import metrics as theirs

from stoker.decisions import fitting, metrics
from stoker.decisions.fitting import Pair
from stoker.decisions.metrics import Prediction


def sample(count=400, options=5, sharpness=1.0, kind="choice", seed=0):
    """Labels drawn from true probabilities, and answers whose logits are `sharpness` times the true ones."""
    rng = np.random.default_rng(seed)
    weights = np.exp(1.5 * rng.normal(size=(count, options)))
    labels = [int(rng.choice(options, p=row / row.sum())) for row in weights]
    return [Prediction(kind, row / row.sum(), label) for row, label in zip(weights**sharpness, labels, strict=True)]


def test_accuracy_losses_and_ece_match_scikit_learn():
    answers = sample(sharpness=2)
    labels, probabilities = [each.label for each in answers], np.array([each.probabilities for each in answers])
    ours = metrics.summarize(answers)
    assert ours["accuracy"] == theirs.accuracy_score(labels, probabilities.argmax(1))
    assert ours["nll"] == pytest.approx(theirs.log_loss(labels, probabilities))
    assert ours["brier"] == pytest.approx(theirs.brier_score_loss(labels, probabilities))

    top = probabilities.max(1)
    observed, forecast = their_calibration.calibration_curve(probabilities.argmax(1) == labels, top, n_bins=15)
    counts = np.histogram(top, 15, (0, 1))[0]
    assert ours["ece"] == pytest.approx(np.average(abs(observed - forecast), weights=counts[counts > 0]))


def test_the_interval_is_wilsons():
    from scipy.stats import binomtest

    for right, count in ((0, 7), (81, 263), (20, 20)):
        expected = binomtest(right, count).proportion_ci(method="wilson")
        assert metrics.wilson_interval(right, count) == pytest.approx(tuple(expected), abs=1e-9)


def test_auroc_matches_scikit_learn_with_ties():
    rng = np.random.default_rng(0)
    scores = rng.integers(0, 6, 200)
    positives = rng.random(200) < scores / 6
    assert metrics.auroc(scores, positives) == pytest.approx(theirs.roc_auc_score(positives, scores))
    assert metrics.auroc([1, 2], [True, True]) is None


def test_losses_use_a_soft_target_and_stay_finite():
    soft = [Prediction("noul", (0.2, 0.8), 1, target=(0.25, 0.75))]
    assert metrics.nll(soft) == pytest.approx(-0.25 * np.log(0.2) - 0.75 * np.log(0.8))
    assert metrics.brier(soft) == pytest.approx(2 * 0.05**2)
    certain_and_wrong = metrics.summarize([Prediction("noul", (1.0, 0.0), 1)])
    assert certain_and_wrong["nll"] == pytest.approx(34.54, abs=0.01)
    assert certain_and_wrong["ece"] == 1


def test_opendecisions_scores_of_a_worked_example():
    items = [
        (Prediction("choice", (0.75, 0.25), 0, names=("a", "b")), "easy"),
        (Prediction("choice", (0.5, 0.5), 1, names=("z", "a")), "hard"),  # the tie goes to "a", which is right
        (Prediction("choice", (0.05, 0.85, 0.05, 0.05), 0, names=tuple("abcd")), "hard"),
        (Prediction("noul", (0.5, 0.5), 1), "judge"),  # counts as yes
        (Prediction("noul", (0.75, 0.25), 0), "judge"),
        (Prediction("score", (0.0, 0.25, 0.75), 2), "standard"),
    ]
    choice = (0.1 * 100 + 0.4 * 100 * (0.5 - 0.375) / (1 - 0.375)) / 0.5
    intelligence = (choice + 100 + 100 * (1 - 0.125 / 0.5)) / 3
    calibration = (0 + 100 * (1 - 2 * 0.375) + (100 * (1 - 2 * 0.25) + 100 * (1 - 0.25**2 / 2)) / 2) / 3
    assert metrics.scores(*zip(*items, strict=True)) == pytest.approx(
        {"intelligence": intelligence, "calibration": calibration, "capability": (intelligence + calibration) / 2}
    )


def test_opendecisions_edge_rules():
    worse_than_chance = Prediction("choice", (0.9, 0.1), 1)
    scores = metrics.scores([worse_than_chance], ["easy"])
    assert scores == {"intelligence": 0, "calibration": None, "capability": None}
    at_mid_scale = Prediction("score", (0.0, 0.8, 0.2), 1)
    assert metrics.scores([at_mid_scale], [None])["intelligence"] == pytest.approx(100 * (1 - 0.1 / (1 / 3)))


def test_a_temperature_is_recovered_for_each_type():
    answers = sample(1500, sharpness=3) + sample(1500, 2, sharpness=0.5, kind="noul") + sample(5, kind="score")
    fitted = fitting.fit_temperatures(answers)
    assert fitted["choice"] == pytest.approx(3, rel=0.1)
    assert fitted["noul"] == pytest.approx(0.5, rel=0.1)
    assert fitted["score"] == fitting.fit_temperature(answers)
    cooled = [fitting.tempered(each, fitted["choice"]) for each in answers[:1500]]
    assert metrics.ece(cooled) < 0.05 < 0.2 < metrics.ece(answers[:1500])


def test_answers_that_are_all_right_are_not_made_certain():
    answers = [Prediction("noul", (0.3, 0.7), 1)] * 48
    assert fitting.tempered(answers[0], fitting.fit_temperature(answers)).top == pytest.approx(49 / 50, abs=1e-4)
    assert fitting.fit_temperature([Prediction("noul", (0.001, 0.999), 1)] * 48) == 1
    assert fitting.fit_temperature([Prediction("choice", (1.0,), 0), Prediction("noul", (0.5, 0.5), 1)]) == 1


def test_escalation_of_a_worked_example():
    right, wrong = Prediction("noul", (0.2, 0.8), 1), Prediction("noul", (0.8, 0.2), 1)
    pairs = [Pair(wrong, 0.1, right), Pair(wrong, 0.3, right), Pair(right, 0.3, right), Pair(right, 0.9, wrong)]
    curve = fitting.escalation_curve(pairs)
    assert curve.shares.tolist() == [0, 0.25, 0.75, 1]
    assert curve.accuracies.tolist() == [0.5, 0.75, 1, 0.75]
    assert curve.accuracy_at(0.5) == 0.875
    assert fitting.agreement(pairs) == 0.25
    assert fitting.disagreement_auroc(pairs) == 0.5
    assert fitting.fit_threshold(curve) == pytest.approx(0.6)
    assert fitting.fit_threshold(curve, most_escalated=0.5) == pytest.approx(0.2)
    assert fitting.fit_threshold(fitting.escalation_curve(pairs[2:])) == 0


def test_the_temperature_is_the_one_that_scipy_finds():
    from scipy.optimize import minimize_scalar

    answers = sample(60, sharpness=2) + sample(20, 3)
    best = minimize_scalar(lambda t: metrics.nll([fitting.tempered(each, t) for each in answers]), bounds=(0.3, 9))
    assert fitting.fit_temperature(answers) == pytest.approx(best.x, abs=1e-3)
