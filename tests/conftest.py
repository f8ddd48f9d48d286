import json
import os
import time

import platformdirs
import pytest
import torch
from huggingface_hub.constants import HF_HOME

import stoker
from tests.support import GRANITE, SMOL


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "device" in item.fixturenames:
            item.add_marker("gpu")


def pytest_runtest_logreport(report):
    """A line for each result, in the file that `make test-gpu` names."""
    if (path := os.environ.get("GPU_RESULTS")) and (report.when == "call" or not report.passed):
        result = {"name": report.nodeid, "outcome": report.outcome, "seconds": round(report.duration, 1)}
        result |= {"time": round(time.time()), **dict(report.user_properties)}
        with open(path, "a") as results:
            print(json.dumps(result | ({} if report.passed else {"why": report.longreprtext[-2500:]})), file=results)


@pytest.fixture(scope="session", autouse=True)
def own_cache_folder(tmp_path_factory):
    """For this process and those that it starts. Other programs' folders, such as the hub's, stay the user's."""
    real, own = platformdirs.user_cache_path(), tmp_path_factory.mktemp("cache")
    for each in real.glob("*"):
        if each.name != "stoker":
            (own / each.name).symlink_to(each)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", HF_HOME)
        patch.setenv("XDG_CACHE_HOME", str(own))
        yield


@pytest.fixture(autouse=True)
def seeded_torch():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def device():
    """The card if there is one. `make test-gpu` runs every test that asks for this."""
    return "cuda:0" if torch.cuda.is_available() else "cpu"


@pytest.fixture(scope="session")
def llm():
    with stoker.LLM(SMOL) as model:
        yield model


@pytest.fixture(scope="session")
def granite_served(tmp_path_factory):
    """A server with a real model that calls tools, for slow tests. They share its prefix cache."""
    from tests.chat.templates import source_of
    from tests.server.harness import serving

    # Its template writes today's date, and so small a model's choices turn on that.
    template = tmp_path_factory.mktemp("granite") / "chat.jinja"
    template.write_text("{% macro strftime_now(_) %}December 25, 2026{% endmacro %}" + source_of(GRANITE))
    settings = {"quant": "q8_0", "max_model_len": 8192, "chat_template": str(template)}
    with stoker.LLM(GRANITE, **settings) as model, serving(model) as served:
        yield served


@pytest.fixture(scope="session")
def published(tmp_path_factory):
    """The repositories of `library_hub`, as folders."""
    from tests.library import write_repositories

    return write_repositories(tmp_path_factory.mktemp("published"))


@pytest.fixture
def library_hub(published, tmp_path, monkeypatch):
    """A hub on loopback, and a home in `tmp_path` whose library is empty."""
    from tests.library import own_home

    with own_home(published, tmp_path, monkeypatch) as hub:
        yield hub
