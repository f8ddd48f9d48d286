"""What `--reward-model` reads of a reply and of what came before it, and the score that it gives."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from weakref import WeakSet

from stoker.chat.conversation import Conversation, Message
from stoker.chat.images.markers import without_images
from stoker.checkpoint.tokenizer import Tokenizer
from stoker.errors import RequestError
from stoker.llm.job import Job
from stoker.llm.model import Model
from stoker.llm.results import Choice
from stoker.llm.scoring import classifier_of, reward, scoring_request
from stoker.llm.texts import Fitter, Text

log = logging.getLogger("stoker")

Source = Conversation | str
_warned: WeakSet[Tokenizer] = WeakSet()  # once for each load of a model, whatever its tenant


class Scoring(Job):
    """A decoder reads what comes before the replies once."""

    def __init__(self, model: Model, texts: Sequence[Text], choices: Sequence[Choice]) -> None:
        super().__init__(model.engine, [scoring_request(model, text) for text in texts], fork=True)
        self._model, self._texts, self._choices = model, texts, choices

    def scored(self) -> list[Choice]:
        """Once it has ended. Raises EngineError if it failed."""
        results = zip(self._choices, self.probed(), self._texts, strict=True)
        return [
            replace(each, score=reward(self._model, read), score_truncated=text.truncated)
            for each, read, text in results
        ]


class Judge:
    """Scores replies with a model that has a sequence-classification head."""

    def __init__(self, model: Model) -> None:
        self.model, self._reads_pairs = model, classifier_of(model).of_encoder
        self._fitter = Fitter(model.tokenizer, model.engine.max_model_len, True, "reward", keep_ends=True)

    def check(self, source: Source) -> None:
        """Raises RequestError if it could score no reply to this, so that none is sampled in vain."""
        try:
            self._text(source, Message("assistant", "."))
        except RequestError as error:
            raise RequestError(f"best_of cannot be used, as the reward model refuses: {error}", "best_of") from None

    def scoring(self, source: Source, choices: Sequence[Choice]) -> Scoring:
        texts = [self._text(source, Message("assistant", each.text, tool_calls=each.tool_calls)) for each in choices]
        if any(text.truncated for text in texts) and self.model.tokenizer not in _warned:
            _warned.add(self.model.tokenizer)
            limit = self.model.engine.max_model_len
            log.warning("The reward model reads at most %d tokens, so it scores only the end of a longer text.", limit)
        return Scoring(self.model, texts, choices)

    def _text(self, source: Source, reply: Message) -> Text:
        chat = (
            Conversation((Message("user", source),))
            if isinstance(source, str)
            else without_images(source, "it reads only text")
        )
        before = chat.messages
        if chat.ending == "continue":
            before, reply = before[:-1], replace(reply, content=before[-1].content + reply.content)
        if self.model.template.source:
            whole = self.model.template.render(Conversation((*before, reply), "closed", tools=chat.tools))
            tokens = self.model.tokenize(whole, add_special_tokens=False)
            return self._fitter.fit_tokens(tokens, 0, ending=self.model.engine.max_model_len - 1)
        if isinstance(source, str):
            context, joint = source, ""
        elif len(before) == 1:
            context, joint = before[0].content, "\n"
        else:
            context, joint = "\n".join(f"{each.role}: {_words(each)}" for each in before), "\nassistant: "
        return self._fitter.fit([(context, _words(reply)) if self._reads_pairs else context + joint + _words(reply)])[0]


def _words(message: Message) -> str:
    calls = (f"{call.name}({call.arguments})" for call in message.tool_calls)
    return "\n".join(filter(None, (message.content, *calls)))
