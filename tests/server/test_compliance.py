"""llm-comply checks answers and stream events against each API's published schema."""

import json
import subprocess
import sys

import pytest

from tests.scripted import CHATML_WITH_THOUGHTS, scripted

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
KNOWN = {
    "openai-chat": {"chat-image-input"},
    "open-responses": {"image-input"},
    "anthropic": {"anth-image-input"},
}


@pytest.fixture(scope="module")
def url():
    def respond(prompt):
        thought = "" if prompt.endswith("</think>") else "<think>Hm.</think>"
        return thought + (bot.calls(("get_weather", {"location": "Oslo"})) if "get_weather" in prompt else "Hello.")

    with scripted(CHATML_WITH_THOUGHTS, respond=respond) as bot, bot.serving(api_key="key", alias=("*",)) as served:
        yield served.url


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMATS)
def test_llm_comply(url, name):
    command = [sys.executable, "-c", "from llm_comply.cli import main; main()", "--json", "--format", name]
    done = subprocess.run([*command, "-u", f"{url}/v1", "-k", "key", *FORMATS[name]], capture_output=True, text=True)
    results = json.loads(done.stdout)["results"]
    failed = {each["id"]: each.get("errors") for each in results if each["status"] != "passed"}
    print(name, len(results) - len(failed), "of", len(results), failed)
    assert len(results) >= 9 and set(failed) == KNOWN[name], failed
