"""Renders a conversation as the prompt that a model was trained on."""

import uuid
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

import jinja2

from stoker.chat.conversation import Conversation, Message
from stoker.chat.sandbox import compile_template
from stoker.errors import ConfigError, RequestError
from stoker.textfile import read_text

_RESERVED_VARIABLES = ("messages", "tools", "add_generation_prompt", "continue_final_message")


def read_template(path: Path) -> str:
    """The source of a template file, once it is known to compile."""
    source = read_text(path)
    try:
        compile_template(source)
    except jinja2.TemplateSyntaxError as error:
        raise ConfigError(f"{path}, line {error.lineno}: not a valid chat template: {error.message}") from None
    if "messages" not in source:
        raise ConfigError(f"{path} is not a chat template: it never reads `messages`")
    return source


class ChatTemplate:
    def __init__(self, source: str | None, special_tokens: Mapping[str, str]) -> None:
        self._source = source
        self._special_tokens = special_tokens

    def render(self, conversation: Conversation) -> str:
        for name in _RESERVED_VARIABLES:
            if name in conversation.template_variables:
                raise RequestError(f"chat_template_kwargs cannot set {name}", "chat_template_kwargs")
        messages = [_as_template_data(message) for message in conversation.messages]
        if conversation.ending == "continue":
            return self._render_open_ended(messages, conversation)
        return self._run(messages, conversation)

    def _render_open_ended(self, messages: list[dict[str, str]], conversation: Conversation) -> str:
        """Cut the prompt at a marker that follows the last message's text."""
        marker = uuid.uuid4().hex
        messages[-1]["content"] += f"{marker} "
        prompt, found, rest = self._run(messages, conversation).rpartition(marker)
        if not found:
            raise RequestError(
                "the chat template leaves out the final message, so it cannot be continued", "continue_final_message"
            )
        # A template that trimmed the space after the marker would have trimmed the message too.
        return prompt if rest.startswith(" ") else prompt.rstrip()

    def _run(self, messages: list[dict[str, str]], conversation: Conversation) -> str:
        template = self._compiled
        variables = {
            **self._special_tokens,
            "tools": None,
            "documents": None,
            **conversation.template_variables,
            "messages": messages,
            "add_generation_prompt": conversation.ending == "new_turn",
        }
        try:
            return template.render(variables)
        except Exception as error:  # A template can raise anything that Python's operators can.
            raise RequestError(f"the chat template cannot render these messages: {error}", "messages") from None

    @cached_property
    def _compiled(self) -> jinja2.Template:
        # On first use, so that a model with a missing or broken template still completes text.
        problem = "this model has no chat template"
        if self._source:
            try:
                return compile_template(self._source)
            except jinja2.TemplateSyntaxError as error:
                problem = f"this model's chat template is not valid (line {error.lineno}: {error.message})"
        raise RequestError(f"{problem}; give one with --chat-template, or send a plain prompt", "messages")


def _as_template_data(message: Message) -> dict[str, str]:
    optional = {"name": message.name, "reasoning_content": message.reasoning, "thinking": message.reasoning}
    return {"role": message.role, "content": message.content} | {key: text for key, text in optional.items() if text}
