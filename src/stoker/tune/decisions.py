"""Labelled questions as terms of the loss, by the code that builds prompts for serving."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from stoker.checkpoint.tokenizer import Tokenizer
from stoker.decisions.label_prompt import LabelPrompt, LabelPrompter
from stoker.decisions.labelled import Example, Gold
from stoker.decisions.pointer_prompt import KEV_DELIMITERS, PointerPrompter
from stoker.decisions.questions import Content, Question
from stoker.engine.cache.prefix_tree import common_length
from stoker.errors import RequestError
from stoker.tune.terms import Encoded, OptionLoss, Term, Text


@dataclass(frozen=True)
class DecisionEncoder:
    """The options of the choices named in `shuffled` move. Chains count only if `readout_weight` is under 1."""

    tokenizer: Tokenizer
    prompter: LabelPrompter | PointerPrompter
    shuffled: Collection[str] = ()
    readout_weight: float = 1.0

    def __call__(self, example: Example, random: np.random.Generator) -> Encoded:
        terms: list[Term] = []
        state, share = example.request.state, 1 / len(example.golds)
        for name, question in example.request.questions.items():
            gold = example.golds[name]
            reasons = self.readout_weight < 1 and gold.chains
            if reasons:  # a chain may name options by their letters, so its order stays
                terms += self._chains(state, name, question, gold, share * (1 - self.readout_weight))
            if name in self.shuffled and question.type == "choice":
                question, gold = _reordered(question, gold, random.permutation(len(question.keys)).tolist())
            terms.append(self._direct(state, name, question, gold, share * (self.readout_weight if reasons else 1)))
        return Encoded(example.line, terms, 1.0)

    def _direct(self, state: Content, name: str, question: Question, gold: Gold, weight: float) -> OptionLoss:
        prompt = self.prompter.prompt(state, question)
        positions, ids = _labels(prompt) if isinstance(prompt, LabelPrompt) else (prompt.positions, None)
        tokens = tuple(prompt.tokens)
        return OptionLoss("readout", tokens, positions, ids, weight, name, question.type, gold.label, gold.target)

    def _chains(self, state: Content, name: str, question: Question, gold: Gold, weight: float) -> Iterator[Term]:
        assert isinstance(self.prompter, LabelPrompter)
        thinking, weight = self.prompter.thinking_prompt(state, question), weight / len(gold.chains)
        one_hot = [float(place == gold.label) for place in range(len(question.keys))]
        for chain in gold.chains:
            prompt = self.prompter.after_chain(thinking, self._continuation(thinking, chain))
            tokens = tuple(prompt.tokens)
            written = range(len(thinking.tokens) - 1, len(tokens) - 1)  # with the closing, so that it learns to stop
            yield Text("chain", tokens, written, weight / len(written))
            yield OptionLoss("after_chain", tokens, *_labels(prompt), weight, name, question.type, gold.label, one_hot)

    def _continuation(self, thinking: LabelPrompt, chain: str) -> list[int]:
        """Spelt as the model would write it there, with the space that follows a heading."""
        last = self.tokenizer.decode(thinking.tokens[-1:])
        lead = ": " if last.endswith(":") else "\n"
        before, tokens = (self.tokenizer.encode(each, add_special_tokens=False) for each in (lead[0], lead + chain))
        return tokens[common_length(before, tokens) :]


def varying_questions(examples: Sequence[Example]) -> set[str]:
    """The ids that do not always stand for the same question, or that are asked only once."""
    first: dict[str, Question] = {}
    repeated, changed = set(), set()
    for example in examples:
        for name, question in example.request.questions.items():
            if name in first:
                repeated.add(name)
            if first.setdefault(name, question) != question:
                changed.add(name)
    return changed | (first.keys() - repeated)


def stand_in_delimiters(tokenizer: Tokenizer) -> list[int] | None:
    """For a tokenizer without kev's. A model has learnt something of punctuation, unlike its spare special tokens."""
    if all(each in tokenizer.added_tokens for each in KEV_DELIMITERS):
        return None
    texts = tokenizer.special_tokens.get("bos_token", "#"), "\n", "(", ")", ":"
    return [tokenizer.encode(text, add_special_tokens=False)[-1] for text in texts]


def _labels(prompt: LabelPrompt) -> tuple[list[int], list[int]]:
    if any(len(label) > 1 for label in prompt.labels):
        count = len(prompt.labels)
        raise RequestError(f"this tokenizer has no one-token labels for {count} options; use --objective pointer")
    return [len(prompt.tokens) - 1], [label[0] for label in prompt.labels]


def _reordered(question: Question, gold: Gold, order: list[int]) -> tuple[Question, Gold]:
    target = tuple(gold.target[each] for each in order)
    return question.reordered(order), replace(gold, label=order.index(gold.label), target=target)
