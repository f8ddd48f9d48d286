"""A loaded model, and the ways from text and conversations to its token ids."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Self

from stoker.chat.conversation import Conversation
from stoker.chat.images.markers import READS_ONLY_TEXT, without_images
from stoker.chat.marks import find_marks
from stoker.chat.reply_plan import plan_reply
from stoker.chat.template import ChatTemplate, read_template
from stoker.checkpoint.tokenizer import Tokenizer
from stoker.config import Config
from stoker.engine.interface import AnyEngine
from stoker.engine.request import Request, SamplingParams
from stoker.errors import RequestError
from stoker.llm.best_of import BestOfJob, ranks
from stoker.llm.events import ChatJob
from stoker.llm.job import Prompt, TenantEngine
from stoker.llm.loading import load_model
from stoker.llm.readouts import DecisionHead
from stoker.llm.vision.images import PromptImages, Vision
from stoker.models.heads import Heads

if TYPE_CHECKING:
    from stoker.llm.reward import RewardModel

# Tokenising takes about a hundred times a text's size in memory, so a longer prompt is first judged by its start.
_SAMPLE_CHARACTERS = 2**20


@dataclass(frozen=True)
class Model:
    """`variants` has the adapter and template of each name that `--lora` gives."""

    name: str
    engine: AnyEngine
    tokenizer: Tokenizer
    template: ChatTemplate
    adapter: int = -1
    variants: Mapping[str, tuple[int, ChatTemplate]] = field(default_factory=dict)
    readout: DecisionHead = field(default_factory=DecisionHead)
    variant_readouts: Mapping[str, DecisionHead] = field(default_factory=dict)
    heads: Heads = field(default_factory=Heads)
    vision: Vision | None = None
    why_no_images: str = READS_ONLY_TEXT
    reward: "RewardModel | None" = None
    salt: bytes = b""

    @classmethod
    def load(cls, config: Config, *, progress: bool = False) -> Self:
        if not config.reward_model:
            return cls._load(config, progress)
        from stoker.llm.reward import RewardModel

        reward = RewardModel(config, progress)  # first, so that the model plans with the memory that is left
        try:
            return replace(cls._load(config, progress, reward.cache_bytes), reward=reward)
        except BaseException:
            reward.model.close()
            raise

    @classmethod
    def _load(cls, config: Config, progress: bool, promised_ram: int = 0) -> Self:
        override = read_template(Path(config.chat_template)) if config.chat_template else None
        loaded = load_model(config, progress=progress, promised_ram=promised_ram)
        tokenizer = loaded.tokenizer

        def variant(index: int = -1, *own: str | None) -> tuple[int, ChatTemplate]:
            return index, ChatTemplate.of(tokenizer, *((override,) if override else own))

        variants = {name: variant(*adapter) for name, adapter in loaded.adapters.items()}
        adapter, template = variants.pop(config.name, variant())
        readouts = dict(loaded.readouts)
        readout = readouts.pop(config.name)
        return cls(
            config.name,
            loaded.engine,
            tokenizer,
            template,
            adapter,
            variants,
            readout=readout,
            variant_readouts=readouts,
            heads=loaded.heads,
            vision=None if isinstance(loaded.tower, str) else Vision(loaded.tower),
            why_no_images=loaded.tower if isinstance(loaded.tower, str) else READS_ONLY_TEXT,
        )

    def close(self) -> None:
        self.engine.close()
        if self.vision:
            self.vision.unload()
        if self.reward:
            self.reward.model.close()

    @property
    def engines(self) -> list[AnyEngine]:
        return [self.engine, *(self.reward.model.engines if self.reward else ())]

    @property
    def names(self) -> list[str]:
        return [self.name, *self.variants]

    def named(self, name: str) -> Self:
        """The model that answers to one of `names`."""
        if name == self.name:
            return self
        adapter, template = self.variants[name]
        readout = self.variant_readouts.get(name, DecisionHead())
        return replace(self, name=name, adapter=adapter, template=template, variants={}, readout=readout)

    def salted(self, cache_salt: str) -> Self:
        """The same model, sharing cached prompts and images only with those who give the same text."""
        salt = hashlib.sha256(cache_salt.encode()).digest()
        reward = self.reward and self.reward.salted(cache_salt)
        return replace(self, engine=TenantEngine(self.engine, salt), reward=reward, salt=salt)

    def tokenize(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        bos = self.tokenizer.special_tokens.get("bos_token")
        spells_out_bos = bool(bos and text.startswith(bos))
        return self.tokenizer.encode(text, add_special_tokens=add_special_tokens and not spells_out_bos)

    def text_prompt(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        self.refuse_huge(text)
        return self.tokenize(text, add_special_tokens=add_special_tokens)

    def refuse_huge(self, text: str) -> None:
        if len(text) > _SAMPLE_CHARACTERS:
            count, limit = len(self.tokenize(text[:_SAMPLE_CHARACTERS])), self.engine.max_model_len
            if count > 2 * limit:
                message = f"prompt is too long: {count} tokens > {limit}, in its first {_SAMPLE_CHARACTERS} characters"
                raise RequestError(message, "prompt", "context_length_exceeded")

    def chat(self, conversation: Conversation, params: SamplingParams, *, add_special_tokens: bool = False) -> ChatJob:
        return self.job([self.chat_work(conversation, params, add_special_tokens=add_special_tokens)])

    def job(self, work: Iterable[tuple[Prompt, SamplingParams]]) -> ChatJob:
        """Checked and ready to run. Raises RequestError."""
        work = list(work)
        if not any(ranks(params) for _, params in work):
            return ChatJob(self.engine, work)
        return BestOfJob(self, work)

    def chat_work(
        self, conversation: Conversation, params: SamplingParams, *, add_special_tokens: bool = False
    ) -> tuple[Prompt, SamplingParams]:
        if not self.heads.generates:  # before the template is missed
            raise RequestError(f"{self.name} only embeds or scores text, and cannot chat", "model")
        text, prompt = self._marked(conversation, add_special_tokens)
        if conversation.tools:  # before the parameters are merged with what the tools ask for
            self.engine.check(Request("", prompt.tokens, params))
        plan = plan_reply(self.template, self.tokenizer, conversation, text, params)
        prompt = prompt._replace(source=conversation, check=plan.check)
        return prompt._replace(reasoning=plan.reasoning, shown_ids=plan.shown_ids, layout=plan.layout), plan.params

    def chat_prompt(self, conversation: Conversation, *, add_special_tokens: bool = False) -> Prompt:
        """A template writes its own BOS, so by default none is added."""
        return self._marked(conversation, add_special_tokens)[1]

    def render(self, conversation: Conversation) -> str:
        """The prompt's text, with a placeholder for each token of its images."""
        conversation, pictures = self._read_images(conversation)
        rendered = self.template.render(conversation)
        return pictures.spell(rendered) if pictures else rendered

    def _read_images(self, conversation: Conversation) -> tuple[Conversation, PromptImages | None]:
        if self.vision and any(message.images for message in conversation.messages):
            pictures = PromptImages(self.vision, conversation, self.salt)
            return pictures.conversation, pictures
        return without_images(conversation, self.why_no_images), None

    def _marked(self, conversation: Conversation, add_special_tokens: bool) -> tuple[str, Prompt]:
        conversation, pictures = self._read_images(conversation)
        rendered, spell = self.template.render(conversation), pictures.spell if pictures else str
        tokens = self.text_prompt(text := spell(rendered), add_special_tokens=add_special_tokens)
        submitting = pictures.submitting(rendered, tokens, self.tokenizer) if pictures else None
        prompt = Prompt(tokens, self.adapter, submitting=submitting)
        if not self.engine.uses_marks:
            return text, prompt
        tokenize = partial(self.tokenize, add_special_tokens=add_special_tokens)
        return text, prompt._replace(marks=find_marks(self.template, conversation, text, tokens, tokenize, spell))

    def plain_prompt(self, prompt: str | Sequence[int], *, add_special_tokens: bool = True) -> Prompt:
        tokens = self.text_prompt(prompt, add_special_tokens=add_special_tokens) if isinstance(prompt, str) else prompt
        return Prompt(tokens, self.adapter, source=prompt if isinstance(prompt, str) else "")

    def detokenize(self, token_ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        size = max(self.engine.vocab_size, self.tokenizer.vocab_size)
        for token_id in token_ids:
            if not 0 <= token_id < size:
                raise RequestError(f"token id {token_id} is outside the vocabulary of {size}", "tokens")
        return self.tokenizer.decode(token_ids, skip_special_tokens=skip_special_tokens)
