import pytest

import stoker
from tests.server.harness import serving
from tests.server.page.browsing import browser, opened  # noqa: F401
from tests.tiny import save_tiny

THINKING_TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}: {% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>"
    "{% endif %}{{ m.content }}</s>{% endfor %}{% if add_generation_prompt %}<s>assistant: {% endif %}"
)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    save_tiny(folder := tmp_path_factory.mktemp("tiny"))
    (template := folder / "thinking.jinja").write_text(THINKING_TEMPLATE)
    with stoker.LLM(str(folder), chat_template=template) as llm:
        yield llm


@pytest.fixture
def served(tiny):
    with serving(tiny, stalled=True) as running:
        yield running


@pytest.fixture
def page(browser, served):  # noqa: F811
    with opened(browser, served) as page:
        yield page
