"""The ways from text and conversations to one model's requests."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from stoker.chat.conversation import Conversation
from stoker.chat.defaults import with_defaults, with_opening
from stoker.chat.images.markers import READS_ONLY_TEXT, without_images
from stoker.chat.images.vision import PromptImages, Vision
from stoker.chat.infill import Gap, Infiller, markers_of
from stoker.chat.marks import find_marks
from stoker.chat.reply_plan import plan_reply
from stoker.chat.request import ChatRequest
from stoker.chat.template import ChatTemplate
from stoker.checkpoint.preset import Preset
from stoker.checkpoint.tokenizer import Tokenizer
from stoker.engine.interface import AnyEngine
from stoker.engine.request import Request, SamplingParams
from stoker.errors import RequestError

# Tokenising this much takes up to a second, so a longer text is first judged by its start.
SAMPLE_CHARACTERS = 2**20


@dataclass(frozen=True)
class Prompter:
    """The side of a model that faces text. `adapter` is an index, or -1 for the base."""

    name: str
    engine: AnyEngine
    tokenizer: Tokenizer
    template: ChatTemplate
    adapter: int = -1
    generates: bool = True
    vision: Vision | None = None
    why_no_images: str = READS_ONLY_TEXT
    salt: bytes = b""
    preset: Preset | None = None

    def chat_request(
        self, conversation: Conversation, params: SamplingParams, *, add_special_tokens: bool = False
    ) -> ChatRequest:
        """A template writes its own BOS, so by default none is added. Raises RequestError."""
        if not self.generates:  # before the template is missed
            raise RequestError(f"{self.name} only embeds or scores text, and cannot chat", "model")
        conversation = with_opening(conversation, self.preset)
        params = with_defaults(params, self.preset, self.tokenizer)
        wordy, images = self._read_images(conversation)
        rendered, spell = self.template.render(wordy), images.spell if images else str
        tokens = self.text_prompt(text := spell(rendered), add_special_tokens=add_special_tokens)
        submitting = images.submitting(rendered, tokens) if images else None
        tokenize = partial(self.tokenize, add_special_tokens=add_special_tokens)
        marks = find_marks(self.template, wordy, text, tokens, tokenize, spell) if self.engine.uses_marks else ()
        if conversation.tools:  # before the parameters are merged with what the tools ask for
            self.engine.check(Request("", tokens, params))
        reply = plan_reply(self.template, self.tokenizer, conversation, text, params)
        return ChatRequest(
            "",
            tokens,
            reply.params,
            self.adapter,
            marks,
            reply.reasoning,
            reply.shown_ids,
            source=conversation,
            reply_format=reply.layout,
            check=reply.check,
            submitting=submitting,
        )

    def plain_request(
        self, prompt: str | Sequence[int], params: SamplingParams, *, add_special_tokens: bool = True
    ) -> ChatRequest:
        """To continue a text or token ids, with no template."""
        params = with_defaults(params, self.preset, self.tokenizer)
        if not isinstance(prompt, str):
            return ChatRequest("", prompt, params, self.adapter)
        tokens = self.text_prompt(prompt, add_special_tokens=add_special_tokens)
        return ChatRequest("", tokens, params, self.adapter, source=prompt)

    def infill_request(self, gap: Gap, params: SamplingParams, *, add_special_tokens: bool = True) -> ChatRequest:
        """To write what belongs in the gap. Raises RequestError."""
        if not (markers := markers_of(self.tokenizer)):
            cause = "it has no token to mark a suffix. Use a code model, such as Qwen2.5-Coder"
            raise RequestError(f"{self.name} cannot fill in the middle: {cause}", "suffix", "unsupported_parameter")
        self.refuse_huge("".join((gap.prefix, gap.suffix, gap.begun, *(name + text for name, text in gap.files))))
        infiller, params = Infiller(self.tokenizer, markers), with_defaults(params, self.preset, self.tokenizer)
        tokens, marks = infiller.prompt(gap, add_special_tokens=add_special_tokens)
        if not params.ignore_eos:
            params = replace(params, stop_token_ids=[*params.stop_token_ids, *infiller.stop_ids])
        return ChatRequest("", tokens, params, self.adapter, marks, source=gap.prefix + gap.begun)

    def render(self, conversation: Conversation) -> str:
        """The prompt's text, with a placeholder for each token of its images."""
        conversation, images = self._read_images(with_opening(conversation, self.preset))
        rendered = self.template.render(conversation)
        return images.spell(rendered) if images else rendered

    def tokenize(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        bos = self.tokenizer.special_tokens.get("bos_token")
        spells_out_bos = bool(bos and text.startswith(bos))
        return self.tokenizer.encode(text, add_special_tokens=add_special_tokens and not spells_out_bos)

    def text_prompt(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        self.refuse_huge(text)
        return self.tokenize(text, add_special_tokens=add_special_tokens)

    def refuse_huge(self, text: str) -> None:
        if len(text) > SAMPLE_CHARACTERS:
            count, limit = self.tokenizer.count(text[:SAMPLE_CHARACTERS]), self.engine.max_model_len
            if count > 2 * limit:
                message = f"prompt is too long: {count} tokens > {limit}, in its first {SAMPLE_CHARACTERS} characters"
                raise RequestError(message, "prompt", "context_length_exceeded")

    def detokenize(self, token_ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        size = max(self.engine.vocab_size, self.tokenizer.vocab_size)
        for token_id in token_ids:
            if not 0 <= token_id < size:
                raise RequestError(f"token id {token_id} is outside the vocabulary of {size}", "tokens")
        return self.tokenizer.decode(token_ids, skip_special_tokens=skip_special_tokens)

    def _read_images(self, conversation: Conversation) -> tuple[Conversation, PromptImages | None]:
        """The conversation with only words, and markers where its images go."""
        if self.vision and any(message.images for message in conversation.messages):
            images = PromptImages(self.vision, conversation, self.tokenizer, self.salt)
            return images.conversation, images
        return without_images(conversation, self.why_no_images), None
