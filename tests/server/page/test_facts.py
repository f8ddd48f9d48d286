"""What the page asks of the server: formulas as MathML, and the reasons for refusals."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

import stoker
from stoker.server.page.mathematics import as_mathml
from tests.server.harness import error_of, serving
from tests.tiny import save_tiny


@pytest.fixture(scope="module")
def http(tmp_path_factory):
    save_tiny(folder := tmp_path_factory.mktemp("tiny"))
    with stoker.LLM(str(folder)) as llm, serving(llm) as served:
        yield served.http


def test_formulas_are_trees(http):
    formulas = [{"latex": r"\frac12", "display": True}, {"latex": r"\text{<b>}"}, {"latex": r"\nothing"}]
    assert http.post("/page/formulas", json={"formulas": formulas}).json()["formulas"] == [
        ["math", {"display": "block"}, [["mfrac", {}, [["mn", {}, ["1"]], ["mn", {}, ["2"]]]]]],
        ["math", {}, [["mtext", {}, ["<b>"]]]],
        None,
    ]
    assert error_of(http.post("/page/formulas", json={"formulas": formulas * 30}), 400)["param"] == "formulas"


def test_what_models_write_is_drawn():
    usual = r"""\boxed{42} a\iff{}b\implies{}c a\pmod{n} \binom{n}{k} \mathbb{R}^n \operatorname{tr}A \dfrac{a}{b}
        \begin{aligned}a&=b\\c&=d\end{aligned} \begin{pmatrix}1&0\\0&1\end{pmatrix} \lim_{x\to0}\int_0^1x\,dx
        \left\langle{}a\right\rangle 1,\dots,n \xrightarrow{a} \underbrace{a}_{b} \bra{a} a\bmod{}b 5\,\%"""
    assert [each for each in usual.split() if not as_mathml(each, True)] == []


def test_a_formula_past_the_limits_is_left_as_it_is():
    doubling = r"\newcommand{\a}[1]{#1#1}" + r"\a{" * 40 + "x" + "}" * 40
    nested = ["{" * 4000, "x^{" * 900 + "}" * 900, r"\bar" * 999 + " x", r"\left(" * 600, "x" + "^{" * 1999]
    with ThreadPoolExecutor(1) as thread:  # whose stack is what a request has
        assert not any(thread.map(lambda each: as_mathml(each, True), [doubling, *nested, "x" * 4001, "\\text{\0}"]))


def test_refusals_are_counted_with_their_cause_and_without_their_text(http):
    before = http.get("/v1/stats").json()["refusals"]
    http.post("/v1/completions", json={"prompt": "a", "model": "private"})
    http.post("/v1/systemone", json={"state": "a", "questions": {"private": {"type": "private"}}})
    http.post("/v1/completions", json={"prompt": "private" * 1000})
    stats = http.get("/v1/stats").json()
    assert (stats["refusals"] - before, stats["failures"]) == (3, 0)
    causes = [
        (each["error_code"], each["error_param"]) for each in [*stats["recent"], stats["recent_without_model"][0]]
    ]
    assert causes == [
        ("context_length_exceeded", "prompt"),
        ("api_usage_error", "questions"),
        ("model_not_found", "model"),
    ]
    assert "private" not in json.dumps(stats)
