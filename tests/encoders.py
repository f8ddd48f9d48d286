"""Small random encoders and classifiers that transformers writes, and what transformers makes of texts."""

import json
import string

import torch
import transformers

from tests.tiny import SHAPE, randomize, save_tokenizer

CONTEXT = 96
TEXTS = ["The cat sat.", "a", "Ünïcode, and CAPITALS: 12 of them?", "many little words " * 4]
_SPECIAL = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]"]
_PIECES = [*_SPECIAL, "the", "cat", *string.punctuation, *(p + c for p in ("", "##") for c in string.printable[:36])]
_BERT = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
_ENCODERS = {
    "bert": _BERT | {"max_position_embeddings": CONTEXT},
    "roberta": _BERT | {"max_position_embeddings": CONTEXT + 2, "type_vocab_size": 1, "layer_norm_eps": 1e-2},
    "xlm-roberta": _BERT | {"max_position_embeddings": CONTEXT + 2, "hidden_act": "gelu_new"},
    "nomic_bert": _BERT | {"max_position_embeddings": CONTEXT},
    "modernbert": _BERT
    | {"max_position_embeddings": CONTEXT, "num_hidden_layers": 4, "local_attention": 8}
    | {"bos_token_id": 0, "cls_token_id": 0, "eos_token_id": 2, "sep_token_id": 2},
    "distilbert": {"dim": 64, "hidden_dim": 96, "n_layers": 2, "n_heads": 4, "max_position_embeddings": CONTEXT},
}


def _save(folder, model_type, auto, settings):
    torch.manual_seed(0)
    shape = SHAPE
    if model_type in _ENCODERS:
        shape = _ENCODERS[model_type] | {"vocab_size": 300, "pad_token_id": 1}
    config = transformers.AutoConfig.for_model(model_type, **shape | settings)
    model = randomize(auto.from_config(config, attn_implementation="eager"))
    model.save_pretrained(folder)
    if "roberta" in model_type:
        pieces = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", "Ġ", *string.printable[:94]]
        transformers.RobertaTokenizer(_numbered(pieces), []).save_pretrained(folder)
    elif model_type in _ENCODERS:
        transformers.BertTokenizer(_numbered(_PIECES)).save_pretrained(folder)
    else:
        save_tokenizer(folder)
    return Oracle(model, transformers.AutoTokenizer.from_pretrained(folder))


def _numbered(pieces):
    return {piece: index for index, piece in enumerate(pieces)}


def save_embedder(folder, model_type="bert", auto=transformers.AutoModel, **settings):
    return _save(folder, model_type, auto, settings)


def save_classifier(folder, model_type="bert", labels=("no", "yes"), **settings):
    """`model_type` may be a decoder's, which gets the tokenizer and chat template of tests/tiny.py."""
    named = {"id2label": dict(enumerate(labels)), "label2id": _numbered(labels)}
    return _save(folder, model_type, transformers.AutoModelForSequenceClassification, named | settings)


def keep_only_vocabulary(folder):
    (folder / "tokenizer.json").unlink()
    (folder / "vocab.txt").write_text("\n".join(_PIECES) + "\n")


def declare(folder, pooling, *stages, length=None, **model):
    """Makes it a sentence-transformers folder, as their older versions wrote them."""
    kinds = ["Transformer", "Pooling", *stages]
    modules = [
        {"idx": i, "name": str(i), "path": f"{i}_{kind}" if i else "", "type": f"sentence_transformers.models.{kind}"}
        for i, kind in enumerate(kinds)
    ]
    files = {"modules.json": modules, "1_Pooling/config.json": pooling, "config_sentence_transformers.json": model}
    (folder / "1_Pooling").mkdir(exist_ok=True)
    for name, value in (files | {"sentence_bert_config.json": {"max_seq_length": length}}).items():
        (folder / name).write_text(json.dumps(value))


class Oracle:
    def __init__(self, model, tokenizer):
        self.model, self.tokenizer = model, tokenizer

    def inputs(self, *texts, **options):
        inputs = self.tokenizer(*([text] for text in texts), return_tensors="pt", **options)
        if self.model.config.model_type not in ("bert", "nomic_bert"):
            inputs.pop("token_type_ids", None)
        return inputs

    @torch.no_grad()
    def states(self, text, **options):
        return self.model.base_model(**self.inputs(text, **options)).last_hidden_state[0].numpy()

    @torch.no_grad()
    def logits(self, *texts, **options):
        return self.model(**self.inputs(*texts, **options)).logits[0].numpy()
