"""What makes a vector or scores of final hidden states. It is small, so it runs on the host whatever the back end."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from stoker.checkpoint.files import model_error
from stoker.checkpoint.sentence import Pooling, SentenceModule, SentenceModules, Wording
from stoker.checkpoint.weight import Floats
from stoker.errors import ModelError
from stoker.models.module import Module
from stoker.models.settings import Settings

Step = Callable[[Floats], Floats]
_Activation = Literal["Identity", "Tanh", "ReLU"]
_ACTIVATIONS: Mapping[_Activation, Step] = {
    "Identity": lambda x: x,
    "Tanh": np.tanh,
    "ReLU": lambda x: np.maximum(x, 0),
}
# An encoder's classifier has a layer as wide as the model, and then one with a row for each label.
_ENCODER_CLASSIFIERS: Mapping[str, tuple[str, _Activation, str]] = {
    "bert": ("pooler.dense", "Tanh", "classifier"),
    "nomic_bert": ("pooler.dense", "Tanh", "classifier"),
    "distilbert": ("pre_classifier", "ReLU", "classifier"),
    "roberta": ("classifier.dense", "Tanh", "classifier.out_proj"),
    "xlm-roberta": ("classifier.dense", "Tanh", "classifier.out_proj"),
}
_Squashing = Literal["softmax", "sigmoid", "none"]
_PROBLEMS: Mapping[str, _Squashing] = {
    "single_label_classification": "softmax",
    "multi_label_classification": "sigmoid",
    "regression": "none",
}


@dataclass(frozen=True, eq=False)
class Dense:
    weight: Floats
    bias: Floats | None = None
    activation: _Activation = "Identity"

    @classmethod
    def of(cls, module: Module, rows: int, columns: int, bias: bool, activation: _Activation = "Identity") -> "Dense":
        return cls(module.floats("weight", rows, columns), module.floats("bias", rows) if bias else None, activation)

    def __call__(self, x: Floats) -> Floats:
        sums = np.einsum("ij,j->i", self.weight, x)  # BLAS would wake threads of its own, beside the engine's
        return _ACTIVATIONS[self.activation](sums if self.bias is None else sums + self.bias)


def normalize(x: Floats) -> Floats:
    return x / np.float32(max(float(np.square(x, dtype=np.float64).sum()) ** 0.5, 1e-12))


@dataclass(frozen=True, eq=False)
class Embedder:
    """The results of `pooling` are joined, and pass through `steps` to give `size` values."""

    size: int
    pooling: tuple[Pooling, ...]
    steps: tuple[Step, ...] = (normalize,)
    pools_prompt: bool = True
    wording: Wording = field(default_factory=Wording)
    max_tokens: int | None = None

    @classmethod
    def declared(cls, pipeline: SentenceModules, wording: Wording, width: int, max_tokens: int | None) -> "Embedder":
        size, steps = width * len(pipeline.pooling), []
        for stage in pipeline.stages:
            steps.append(step := normalize if stage.weights is None else _dense(stage, size))
            size = len(step.weight) if isinstance(step, Dense) else size
        return cls(size, pipeline.pooling, tuple(steps), pipeline.pools_prompt, wording, max_tokens)

    def finish(self, pooled: Floats) -> Floats:
        for step in self.steps:
            pooled = step(pooled)
        return pooled

    @property
    def normalizes(self) -> bool:
        return self.steps[-1:] == (normalize,)


def _dense(stage: SentenceModule, size: int) -> Dense:
    config, root = Settings(stage.config), Module(stage.weights or {})
    known = {
        f"torch.nn.modules.{'linear' if name == 'Identity' else 'activation'}.{name}": name for name in _ACTIVATIONS
    }
    try:
        config.refuse("use_residual")
        activation = config.choice("activation_function", known, "torch.nn.modules.activation.Tanh")
        dense = Dense.of(root / "linear", config.integer("out_features"), size, config.flag("bias", True), activation)
        root.refuse_unused()
    except ModelError as error:
        raise model_error(stage.folder, str(error)) from None
    return dense


def _gelu(x: Floats) -> Floats:
    return x * np.array([math.erfc(-each / math.sqrt(2)) / 2 for each in x.tolist()], np.float32)


def _silu(x: Floats) -> Floats:
    return np.asarray(x * np.exp(-np.logaddexp(0, -x)), np.float32)


def _modern_bert_head(config: Settings, module: Module, width: int) -> list[Step]:
    """All but its last layer."""
    weight, epsilon = module.floats("norm.weight", width), config.number("norm_eps")
    bias = module.floats("norm.bias", width) if config.flag("norm_bias", False) else 0

    def layer_norm(x: Floats) -> Floats:
        return np.asarray((x - x.mean()) / np.sqrt(x.var() + epsilon) * weight + bias, np.float32)

    activations: Mapping[str, Step] = {"gelu": _gelu, "silu": _silu, "swish": _silu}
    dense = Dense.of(module / "dense", width, width, config.flag("classifier_bias", False))
    return [dense, config.choice("classifier_activation", activations, "gelu"), layer_norm]


@dataclass(frozen=True, eq=False)
class Classifier:
    """An encoder's reads the first token or, if it `reads_mean`, the mean of all.

    A decoder's reads the last that is not `padding`, as in transformers.
    """

    layers: tuple[Step, ...]
    labels: tuple[str, ...]
    squashing: _Squashing
    of_encoder: bool
    padding: int = -1
    reads_mean: bool = False

    @classmethod
    def of(cls, config: Settings, root: Module, width: int) -> "Classifier":
        names = config.section("id2label").values
        count = len(names) or config.integer("num_labels", 2)
        model_type, mean = config.values["model_type"], False
        layers: list[Step]
        if model_type == "modernbert":
            layers = [
                *_modern_bert_head(config, root / "head", width),
                Dense.of(root / "classifier", count, width, True),
            ]
            mean = config.choice("classifier_pooling", {"cls": False, "mean": True}, "cls")
        elif inner := _ENCODER_CLASSIFIERS.get(model_type):
            first, activation, last = inner
            layers = [Dense.of(root / first, width, width, True, activation), Dense.of(root / last, count, width, True)]
        else:
            layers = [Dense.of(root / "score", count, width, "score.bias" in root)]
        labels = tuple(names.get(str(index)) if names else f"LABEL_{index}" for index in range(count))
        if any(label is None for label in labels) or len(set(map(str, labels))) < count:
            raise ModelError(f"the config's id2label must give each of 0 to {count - 1} a name of its own")
        squashing = config.choice("problem_type", _PROBLEMS, "single_label_classification")
        squashing = "sigmoid" if count == 1 and squashing == "softmax" else squashing
        padding = config.integer("pad_token_id", -1, least=-1)
        of_encoder = model_type in (*_ENCODER_CLASSIFIERS, "modernbert")
        return cls(tuple(layers), tuple(map(str, labels)), squashing, of_encoder, padding, mean)

    def logits(self, state: Floats) -> Floats:
        for layer in self.layers:
            state = layer(state)
        return state


@dataclass(frozen=True)
class Heads:
    """What a model can be asked for. In place of an `embedder`, there may be the reason why it has none.

    The engine's hidden states must be multiplied by `scale`.
    """

    generates: bool = True
    embedder: Embedder | str = "it has no pooling"
    classifier: Classifier | None = None
    scale: float = 1.0
