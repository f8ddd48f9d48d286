"""Checkpoints in kev's layout, and its documented formula in plain transformers."""

import copy
import math

import tokenizers
import torch

from tests.lora import save_adapter

DELIMITERS = ["<|fim_prefix|>", "<|fim_middle|>", "<|box_start|>", "<|box_end|>", "<|fim_suffix|>"]
TARGETS = [
    *("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"),
    *("in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj"),
]
HEAD_DIM = 16


def head_file(base, /, **changes):
    generator = torch.Generator().manual_seed(1)
    head = torch.nn.ModuleDict({name: torch.nn.Linear(96, HEAD_DIM) for name in "qk"})
    for parameter in head.parameters():
        parameter.data = 0.25 * torch.randn(parameter.shape, generator=generator)
    provenance = {"args": {"lr": 5e-5, "holdout": ["a"], "seed": 2**40, "init": None}}
    known = {"base": str(base), "head": head.state_dict(), "head_dim": HEAD_DIM, "temperature": 2.3, "lora": 4}
    return known | provenance | changes


def save_kev(folder, base_folder, base, **changes):
    """Returns the adapted backbone. Only this folder's tokenizer has the delimiters."""
    adapted = save_adapter(folder, base.model, task_type="FEATURE_EXTRACTION", target_modules=TARGETS)
    tokenizer = tokenizers.Tokenizer.from_file(str(base_folder / "tokenizer.json"))
    tokenizer.add_special_tokens(DELIMITERS)
    tokenizer.save(str(folder / "tokenizer.json"))
    torch.save(head_file(base_folder, **changes), folder / "head.pt")
    return adapted


def save_full(folder, kev_folder, adapted):
    copy.deepcopy(adapted).merge_and_unload().save_pretrained(folder)
    (folder / "tokenizer.json").write_bytes((kev_folder / "tokenizer.json").read_bytes())
    torch.save(head_file("acme/absent", weights="full"), folder / "head.pt")


def oracle(backbone, folder, state, instructions, options):
    """From texts that are already rendered."""
    saved = torch.load(folder / "head.pt", weights_only=True)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    start, question, opening, closing, end = saved.get("delimiters") or map(tokenizer.token_to_id, DELIMITERS)
    ids, closes = [start, *tokenizer.encode(state).ids, question, *tokenizer.encode(instructions).ids], []
    for option in options:
        ids += [opening, *tokenizer.encode(option).ids, closing]
        closes.append(len(ids) - 1)
    with torch.no_grad():
        hidden, head = backbone(input_ids=torch.tensor([[*ids, end]])).last_hidden_state[0], saved["head"]
    query = head["q.weight"] @ hidden[-1] + head["q.bias"]
    keys = hidden[closes] @ head["k.weight"].T + head["k.bias"]
    return (keys @ query / math.sqrt(HEAD_DIM) / saved["temperature"]).softmax(-1).tolist()
