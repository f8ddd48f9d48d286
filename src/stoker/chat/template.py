"""Renders a conversation as the prompt that a model was trained on."""

import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Self, cast

from stoker.chat.abilities import Abilities, Data, ToolAbilities, probe, probe_tools, prompt_of
from stoker.chat.conversation import MARKER, Conversation, Message
from stoker.chat.efforts import Efforts, probe_efforts
from stoker.chat.formats.table import reasoning_format_of, tool_format_of
from stoker.chat.formats.writing import to_json
from stoker.chat.images.markers import as_parts, without_images
from stoker.chat.normalise import arguments_of, normalise, tool_data, with_text_defaults
from stoker.chat.quoting import Quoter
from stoker.chat.renderer import Overrun, render
from stoker.checkpoint.tokenizer import Tokenizer
from stoker.errors import ConfigError, RequestError
from stoker.system.interpreter import lazy
from stoker.system.textfile import read_text

_RESERVED_VARIABLES = ("messages", "tools", "add_generation_prompt", "continue_final_message")
_UNPROBED_VARIABLES = (*_RESERVED_VARIABLES, "documents")  # data, which differs in each request
_THINKING_VARIABLES = ("enable_thinking", "thinking")
_MOST_KEPT = 4096  # characters of settings: longer ones are probed anew each time
_CALL_HEADER = 48  # characters: the most between a call's marker and its name


@dataclass(frozen=True)
class _Settings:
    """The request's variables that a template reads. Their text is the key, since they may be lists."""

    text: str
    values: Mapping[str, object] = field(compare=False)


def read_template(path: Path) -> str:
    """The source of a template file, once it is known to compile."""
    source = read_text(path)
    compiles, cause = render(source)
    if not compiles:
        raise ConfigError(f"{path} is not a valid chat template: {cause}")
    if "messages" not in source:
        raise ConfigError(f"{path} is not a chat template: it never reads `messages`")
    return source


class ChatTemplate:
    """`control_tokens` are those that only the template may write: in a client's text they stay text.

    `tool_source` is the template named tool_use, for conversations that offer tools.
    """

    def __init__(
        self,
        source: str | None,
        special_tokens: Mapping[str, str],
        control_tokens: frozenset[str] = frozenset(),
        tool_source: str | None = None,
    ) -> None:
        self.source, self._tool_source = source or "", tool_source
        self._special_tokens = special_tokens
        self._control_tokens = control_tokens
        self._settings: Mapping[str, object] = {}
        self._with_tools = False
        self._variant = lru_cache(32)(self._new_variant)

    @classmethod
    def of(cls, tokenizer: Tokenizer, source: str | None = None, tool_source: str | None = None) -> Self:
        """The tokenizer's own templates, unless `source` replaces them."""
        if not source:
            source, tool_source = tokenizer.chat_template or "", tool_source or tokenizer.tool_template
        sources = source + (tool_source or "")
        roles = (text for text in tokenizer.marker_tokens if text in sources)
        special = dict(tokenizer.special_tokens)
        if "added_bos_token" in sources and (bos := special.get("bos_token")):  # for templates that suit any model
            added = tokenizer.encode("", add_special_tokens=True)[:1] == [tokenizer.added_tokens.get(bos)]
            special["added_bos_token"] = bos if added else ""
        return cls(source, special, frozenset((*tokenizer.special_ids, *roles)), tool_source)

    def chosen_for(self, conversation: Conversation) -> "ChatTemplate":
        """The template as this conversation meets it: its probes have tools if that has, and the same settings."""
        given = dict(conversation.template_variables)
        if (thinking := wants_thinking(conversation)) is not None:
            given = dict.fromkeys(_THINKING_VARIABLES, thinking) | given
        sources = self.source + (self._tool_source or "")
        read = {name: value for name, value in given.items() if name in sources and name not in _UNPROBED_VARIABLES}
        try:
            settings = _Settings(repr(read), read)
        except RecursionError:
            raise RequestError("chat_template_kwargs is nested too deeply", "chat_template_kwargs") from None
        variant_of = self._variant if len(settings.text) <= _MOST_KEPT else self._new_variant
        for source in filter(None, (self._tool_source, self.source) if conversation.tools else ()):
            if (variant := variant_of(source, settings, True)).tool_abilities.lists_tools:
                return variant
        return variant_of(self.source, settings, False) if read else self

    def _new_variant(self, source: str, settings: _Settings, with_tools: bool) -> "ChatTemplate":
        variant = ChatTemplate(source, self._special_tokens, self._control_tokens, self._tool_source)
        variant._settings, variant._with_tools = settings.values, with_tools
        if source == self.source:
            variant._quoter = self._quoter
        if any(settings.values.get(name) is False for name in _THINKING_VARIABLES) and not variant._prompt():
            # It refuses to turn thinking off, so a budget of nothing must do that.
            variant._settings = {
                name: each for name, each in settings.values.items() if name not in _THINKING_VARIABLES
            }
        return variant

    @property
    def reasons(self) -> bool:
        return reasoning_format_of(self.source) is not None

    @lazy
    def abilities(self) -> Abilities:
        _ = self._checked_source
        return probe(self.source, self._run, with_tools=self._with_tools)

    @lazy
    def tool_abilities(self) -> ToolAbilities:
        return probe_tools(self.source, self._run, for_tools=self.source == self._tool_source)

    @lazy
    def efforts(self) -> Efforts:
        return probe_efforts(self.source, self._prompt)

    def _prompt(self, **variables: object) -> str:
        return prompt_of(self._run, variables, with_tools=self._with_tools)

    def render(self, conversation: Conversation) -> str:
        """Text for `Tokenizer.encode`, which alone understands how a client's special-token text is quoted in it."""
        try:
            return self._render_somehow(conversation)
        except Overrun as error:  # not a RequestError until here, or each probe and retry would wait as long
            raise RequestError(str(error), "messages") from None

    def _render_somehow(self, conversation: Conversation) -> str:
        for name in _RESERVED_VARIABLES:
            if name in conversation.template_variables:
                raise RequestError(f"chat_template_kwargs cannot set {name}", "chat_template_kwargs")
        chosen = self.chosen_for(conversation)
        uses_tools = conversation.tools or any(each.tool_calls or each.role == "tool" for each in conversation.messages)
        can = chosen.tool_abilities if uses_tools else ToolAbilities()
        conversation = chosen._quoter.conversation(without_images(conversation))
        try:
            return chosen._render(conversation, can)
        except RequestError:
            if not (conversation.tools and can.lists_tools):
                raise
        # Templates that walk a schema fail on some valid ones: gpt-oss's takes every default for text.
        tools = tuple(replace(tool, parameters=with_text_defaults(tool.parameters)) for tool in conversation.tools)
        with suppress(RequestError):
            return chosen._render(replace(conversation, tools=tools), can)
        plain = self.chosen_for(replace(conversation, tools=()))
        return plain._render(conversation, replace(plain.tool_abilities, form=can.form, lists_tools=False))

    def _render(self, conversation: Conversation, can: ToolAbilities) -> str:
        messages = list(conversation.messages)
        marker = uuid.uuid4().hex
        if conversation.ending == "continue":
            messages[-1] = replace(messages[-1], content=f"{messages[-1].content}{marker} ")
        messages = normalise(messages, conversation.tools, self.abilities, can)
        variables = self._variables(conversation, can)
        prompt = self._quoter.restore(self._run_with_calls(messages, variables, can))
        if conversation.ending != "continue":
            return prompt.removesuffix(self._models_opening)
        prompt, found, rest = prompt.rpartition(marker)
        if not found:
            raise RequestError(
                "the chat template leaves out the final message, so it cannot be continued", "continue_final_message"
            )
        # A template that trimmed the space after the marker would have trimmed the message too.
        return prompt if rest.startswith(" ") else prompt.rstrip()

    def _variables(self, conversation: Conversation, can: ToolAbilities) -> Data:
        variables: Data = {"add_generation_prompt": conversation.ending == "new_turn"}
        if conversation.tools and can.lists_tools:
            variables["tools"] = [tool_data(tool) for tool in conversation.tools]
        thinking = wants_thinking(conversation)
        if thinking is not None or conversation.effort:
            variables |= self.efforts.variables(thinking, conversation.effort)
        return variables | dict(conversation.template_variables)

    def _run_with_calls(self, messages: list[Message], variables: Data, can: ToolAbilities) -> str:
        """Where a template would drop or move the text before a call, that text is put in afterwards."""
        texts: dict[str, str] = {}
        for index, message in enumerate(messages):
            if message.tool_calls and message.content and not can.text_before_calls:
                texts[marker := uuid.uuid4().hex] = message.content.join(can.form.preamble)
                first, *others = message.tool_calls
                calls = replace(first, name=marker + first.name), *others
                messages[index] = replace(message, content="", tool_calls=calls)
        rest = self._run([_as_data(message, can) for message in messages], variables)
        openers = ("<|start|>",) if can.form.preamble[0] else can.form.openers
        pieces = []
        for marker, text in texts.items():
            before, _, rest = rest.partition(marker)
            turn = before[-_CALL_HEADER:]
            at = next((turn.rfind(each) for each in (*openers, can.form.bare) if each in turn), 0) - len(turn)
            pieces += [before[:at], text, before[at:]]
            rest = rest.replace(marker, "")  # a result may repeat the name
        return "".join(pieces) + rest

    def _run(self, messages: list[Data], variables: Mapping[str, object]) -> str:
        if (tools := variables.get("tools")) and self._tools_in_system:
            messages = _with_tools_in_system(messages, cast(list[Data], tools))
        if wants_parts := self._wants_parts:
            messages = [
                each | {"content": as_parts(text, self.source)}
                if (text := each["content"]) and wants_parts(text)
                else each
                for each in messages
            ]
        return self._run_as_given(messages, variables)

    @lazy
    def _tools_in_system(self) -> bool:
        return bool((form := tool_format_of(self.source)) and form.tools_in_system)

    @lazy
    def _models_opening(self) -> str:
        """The marker with which a model opens its own turn. Some copies of its template write that for it."""
        form = self.abilities.reasoning
        return form.frame.start if form and form.frame and form.start.startswith(form.frame.start) else ""

    @lazy
    def _wants_parts(self) -> Callable[[str], object] | None:
        """Which texts it is to get as lists of parts: those with images or, if it would drop plain text, all."""

        def shows(content: object) -> bool:
            text = prompt_of(self._run_as_given, {}, with_tools=self._with_tools, content=content)
            return "Zuser" in text and "'Zuser'" not in text

        if "image" not in self.source or not shows([{"type": "image"}, {"type": "text", "text": "Zuser"}]):
            return None
        return MARKER.search if shows("Zuser") else bool

    def _run_as_given(self, messages: list[Data], variables: Mapping[str, object]) -> str:
        given = {
            **self._special_tokens,
            "tools": None,
            "documents": None,
            **self._settings,
            **variables,
            "messages": messages,
        }
        rendered, text = render(self._checked_source, given)
        if not rendered:
            raise RequestError(f"the chat template cannot render these messages: {text}", "messages")
        return text

    @lazy
    def _quoter(self) -> Quoter:
        reasoning = reasoning_format_of(self.source)
        own = (reasoning.start, reasoning.end) if reasoning and not reasoning.channels else ()
        return Quoter(self._control_tokens, own)

    @lazy
    def _checked_source(self) -> str:
        # On first use, so that a model with a missing or broken template still completes text.
        problem = "this model has no chat template"
        if self.source:
            compiles, cause = render(self.source)
            if compiles:
                return self.source
            problem = f"this model's chat template is not valid ({cause})"
        raise RequestError(f"{problem}; give one with --chat-template, or send a plain prompt", "messages")


def wants_thinking(conversation: Conversation) -> bool | None:
    """A variable that the client gave the template says so too, whichever name this template reads."""
    given = (conversation.template_variables.get(name) for name in _THINKING_VARIABLES)
    return next((each for each in given if isinstance(each, bool)), conversation.thinking)


def _with_tools_in_system(messages: list[Data], tools: list[Data]) -> list[Data]:
    if messages[0]["role"] != "system":
        messages = [{"role": "system", "content": "You are a helpful assistant with some tools."}, *messages]
    return [messages[0] | {"tools": to_json([tool["function"] for tool in tools])}, *messages[1:]]


def _as_data(message: Message, can: ToolAbilities) -> Data:
    calls = [
        {
            "type": "function",
            "id": call.id,
            "function": {
                "name": call.name,
                "arguments": arguments_of(call) if can.object_arguments else to_json(arguments_of(call)),
            },
        }
        for call in message.tool_calls
    ]
    optional = {
        "name": message.name,
        "reasoning_content": message.reasoning,
        "thinking": message.reasoning,
        "tool_calls": calls,
        "tool_call_id": message.tool_call_id,
    }
    content = message.content or (can.no_content if calls else "")
    return {"role": message.role, "content": content} | {key: value for key, value in optional.items() if value}
