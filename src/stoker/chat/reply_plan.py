"""What the engine must be told about a conversation's reply, and how that reply is to be read."""

from dataclasses import dataclass, replace

from stoker.chat.conversation import Conversation
from stoker.chat.formats.grammar import call_grammar
from stoker.chat.formats.pattern import ReasoningFormat, ReplyFormat, Start
from stoker.chat.formats.table import HERMES, REASONING_FORMATS, THINK
from stoker.chat.reply_check import ReplyCheck
from stoker.chat.template import ChatTemplate, wants_thinking
from stoker.checkpoint.tokenizer import TOKEN_BREAK, Tokenizer
from stoker.engine.grammar.json_grammar import COMPILE_SECONDS
from stoker.engine.grammar.schema_validator import time_limit
from stoker.engine.request import CONSTRAINTS, Reasoning, SamplingParams
from stoker.errors import RequestError

# Tokens of reasoning, for a model whose template has no setting for effort.
_BUDGETS = {"minimal": 512, "low": 2048, "medium": 8192}
_BANNED = -100.0


@dataclass(frozen=True)
class ReplyPlan:
    """`layout` is None for a reply that can only be text. `shown_ids` are the special tokens among its markers."""

    params: SamplingParams
    layout: ReplyFormat | None
    reasoning: Reasoning | None
    shown_ids: tuple[int, ...]
    check: ReplyCheck | None  # for the schemas that a grammar of calls has replaced


def plan_reply(
    template: ChatTemplate, tokenizer: Tokenizer, conversation: Conversation, prompt: str, params: SamplingParams
) -> ReplyPlan:
    """`prompt` is the rendered conversation. Any constraint in `params` must have been checked."""
    template, tools = template.chosen_for(conversation), conversation.callable_tools
    constrained = any(getattr(params, name) is not None for name in CONSTRAINTS)
    declared = template.abilities.reasoning
    thoughts = declared or (None if constrained else _undeclared_reasoning(tokenizer))
    form = template.tool_abilities.form if conversation.tools else HERMES
    start = start_of(thoughts, conversation, prompt)
    layout = ReplyFormat(form, tools, thoughts, start, conversation.parallel_calls, constrained)
    markers = _markers(layout)
    shown = {text: token for text, token in tokenizer.special_ids.items() if text in markers}
    if conversation.tools and not tools:  # they stay in the prompt, so that its cache does too
        openers = (tokenizer.added_tokens.get(each) for each in form.openers)
        banned = {token: _BANNED for token in openers if token is not None}
        params = replace(params, logit_bias={**banned, **(params.logit_bias or {})})

    required = conversation.tool_choice == "required"
    narrowed = len(tools) < len(conversation.tools)
    binds_calls = bool(tools) and (required or constrained or narrowed or any(tool.strict for tool in tools))
    check = None
    if binds_calls:
        named = required and len(conversation.allowed_tools or ()) == 1
        several = conversation.parallel_calls and template.tool_abilities.parallel_calls and not named
        try:
            with time_limit(COMPILE_SECONDS):
                grammar = call_grammar(replace(layout, parallel_calls=several), shown, params, required=required)
        except RequestError:
            raise
        except RecursionError:
            raise RequestError("tools are nested too deeply", "tools") from None
        except (ValueError, TimeoutError) as error:
            raise RequestError(f"tools cannot be enforced: {error}", "tools") from None
        check = ReplyCheck(params.json_schema, tools, must_call=required)
        params = replace(params, json_schema=None, regex=None, choices=None, grammar=grammar)

    reasoning = None
    tracked = declared or (thoughts and not binds_calls and _tracks(thoughts, tokenizer, conversation, params))
    if thoughts and tracked and start in ("before", "within"):
        answer = "" if binds_calls else thoughts.answer
        reasoning = Reasoning(thoughts.start, thoughts.end, layout.start == "within", answer)
        if params.thinking_budget is None:
            params = replace(params, thinking_budget=_budget(template, conversation))
    return ReplyPlan(params, layout if thoughts or tools else None, reasoning, tuple(shown.values()), check)


def _undeclared_reasoning(tokenizer: Tokenizer) -> ReasoningFormat:
    """A fine-tune may reason though its template says nothing of it."""
    known = (form for form in REASONING_FORMATS.values() if not form.channels and not form.wrappers)
    return next((form for form in known if form.end in tokenizer.added_tokens), THINK)


def _tracks(form: ReasoningFormat, tokenizer: Tokenizer, conversation: Conversation, params: SamplingParams) -> bool:
    """Whether the engine is to follow undeclared reasoning. That costs time at each token, and it is rare."""
    markers = form.start, form.end
    if any(marker in str(params.stop) for marker in markers):  # the client wants to stop at one
        return False
    asked = wants_thinking(conversation) is not None or params.thinking_budget is not None
    return bool(asked or params.stop or form.end in tokenizer.added_tokens) and all(
        each in tokenizer.decode(tokenizer.encode(each, add_special_tokens=False)) for each in markers
    )


def start_of(form: ReasoningFormat | None, conversation: Conversation, prompt: str) -> Start:
    """Read off the prompt's end, because templates differ in what a flag makes them write there."""
    begun = conversation.messages[-1].content if conversation.ending == "continue" else ""
    if form is None or form.channels:
        return "answer" if begun else "before"
    prompt = prompt.replace(TOKEN_BREAK, "").rstrip()
    if prompt.endswith((form.end, form.answer or form.end)):
        return "after"
    if not begun.strip():
        return "within" if prompt.endswith(form.start) else "before"
    return "within" if begun.rfind(form.start) > begun.rfind(form.end) else "answer"


def _budget(template: ChatTemplate, conversation: Conversation) -> int | None:
    if wants_thinking(conversation) is False:
        return 0  # for a template that cannot turn it off
    return None if template.efforts.graded else _BUDGETS.get(conversation.effort or "")


def _markers(layout: ReplyFormat) -> str:
    form, thoughts = layout.form, layout.reasoning
    found = [*form.markers] if layout.tools else []
    if thoughts:
        found += thoughts.start, thoughts.end, thoughts.answer, *thoughts.wrappers, "<|constrain|>" * thoughts.channels
        found += THINK.start, THINK.end
    return "\n".join(found)
