"""llm-comply checks answers and stream events against each API's published schema."""

import json
import subprocess
import sys

import pytest

import stoker
from tests.chat.images.towers import SMOLVLM
from tests.scripted import CHATML_WITH_THOUGHTS, scripted
from tests.server.harness import serving

# The suite runs its reasoning cases only for certain names.
FORMATS = {
    "openai-chat": ["-m", "gpt-5"],
    # Its schema says response.reasoning.delta where OpenAI's SDKs and Codex say response.reasoning_text.delta.
    "open-responses": ["-m", "gpt-5", "--ignore", "unknown SSE event type: response.reasoning_text."],
    "anthropic": [
        "-m",
        "claude-opus",
        "--auth-header",
        "x-api-key",
        "--no-bearer",
        "-H",
        "anthropic-version:2023-06-01",
    ],
}
# A scripted model has no vision tower, so these run on a real one. They send their image as data.
IMAGE_CASES = {"openai-chat": "chat-image-input", "open-responses": "image-input", "anthropic": "anth-image-input"}


@pytest.fixture(scope="module")
def url():
    def respond(prompt):
        thought = "" if prompt.endswith("</think>") else "<think>Hm.</think>"
        return thought + (bot.calls(("get_weather", {"location": "Oslo"})) if "get_weather" in prompt else "Hello.")

    with scripted(CHATML_WITH_THOUGHTS, respond=respond) as bot, bot.serving(api_key="key", alias=("*",)) as served:
        yield served.url


@pytest.fixture(scope="module")
def seeing_url():
    with stoker.LLM(SMOLVLM, max_image_tokens=64) as llm, serving(llm, api_key="key", alias=("*",)) as served:
        yield served.url


def comply(url, name, *options):
    """The number of cases, and the errors of those that failed."""
    command = [sys.executable, "-c", "from llm_comply.cli import main; main()", "--json", "--format", name]
    command += ["-u", f"{url}/v1", "-k", "key", *FORMATS[name], *options]
    done = subprocess.run(command, capture_output=True, text=True)
    results = json.loads(done.stdout)["results"]
    failed = {each["id"]: each.get("errors") for each in results if each["status"] != "passed"}
    print(name, len(results) - len(failed), "of", len(results), failed)
    return len(results), failed


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMATS)
def test_llm_comply(url, name):
    count, failed = comply(url, name)
    assert count >= 9 and set(failed) == {IMAGE_CASES[name]}, failed


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMATS)
def test_llm_comply_with_an_image(seeing_url, name):
    assert comply(seeing_url, name, "-f", IMAGE_CASES[name]) == (1, {})
