"""Each kernel against its reference, in the interpreter as `strict.py` alters it."""

import pytest
import torch
import triton
import triton.language as tl

from stoker.backends.torch import flash
from stoker.backends.torch.reference import ReferenceKernels
from stoker.backends.torch.triton import check, load_kernels
from stoker.backends.torch.triton.kernels import TritonKernels
from stoker.backends.torch.triton.samples import Samples
from stoker.graph import tiles
from stoker.graph.program import Reach
from stoker.graph.tiles import Card

CPU = torch.device("cpu")
slow = pytest.mark.slow


def errors(dtype, tensor_cores, prefix):
    return check.check_kernels(TritonKernels(dtype, Card(tensor_cores)), CPU, dtype, prefix)


def assert_within(found, dtype):
    assert found
    assert not {name: error for name, error in found.items() if not error <= check.TOLERANCES[dtype]}


QUICK = "embed", "linear NVFP4_PAIRS", "linear Q4_K, 1", "experts, 1 ", "route", "rope", "dense", "sampling"
# A row's own product is the same on every card.
UNPACKED = *(name for name in check.case_names() if "13 rows" in name or "long" in name), "gated", "experts, 258"


@pytest.mark.parametrize(
    ("dtype", "tensor_cores", "prefix"),
    [
        pytest.param(torch.float16, True, QUICK, id="quick"),
        pytest.param(torch.bfloat16, True, "", marks=slow, id="sm_80"),
        pytest.param(torch.float16, False, (*UNPACKED, "attention dec", "attention mixed, w"), marks=slow, id="sm_70"),
        pytest.param(torch.float32, False, ("causal", "delta", "rms", "attention drafts"), marks=slow, id="fp32"),
    ],
)
def test_kernels_match_their_references(interpreted, dtype, tensor_cores, prefix):
    assert_within(interpreted(errors, dtype, tensor_cores, prefix), dtype)


def errors_in_short_runs():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiles, "_UNPACKED_WEIGHTS", 7000)
        return errors(torch.float32, False, ("gated_linear gelu_tanh", "experts, 67"))


def test_weights_are_unpacked_a_run_at_a_time(interpreted):
    assert_within(interpreted(errors_in_short_runs), torch.float32)


def errors_in_short_spans():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(flash, "GATHERED_KEYS", 1)
        return errors(torch.float16, True, "attention long")


@slow
def test_flash_attention_joins_the_cache_a_span_at_a_time(interpreted):
    assert_within(interpreted(errors_in_short_spans), torch.float16)


class Blind(ReferenceKernels):
    def attention(self, batch, q, k, v, pages, scale, reach, sinks):
        return ReferenceKernels.attention(batch, q, k, v, pages, scale, Reach(reach.window - 1), sinks)


def test_the_check_notices_a_window_that_is_one_short():
    found = check.check_kernels(Blind(torch.float32), CPU, torch.float32, "attention mixed, window")
    assert min(found.values()) > max(check.TOLERANCES.values())


def routes(logits):
    return load_kernels(CPU, torch.float32).route(logits, 3, "softmax_of_chosen")[0].tolist()


def test_ties_go_to_the_lower_expert_and_nan_names_none_that_does_not_exist(interpreted):
    logits = torch.tensor([[1, 2, 1, 2, 1], [torch.nan] * 5, [torch.nan, 0, -torch.inf, 1, torch.nan]])
    assert interpreted(routes, logits) == [[1, 3, 0], [0, 1, 2], [3, 1, 0]]


def many_groups():
    from stoker.backends.torch.triton.routing import group

    slots = Samples(CPU, torch.float32).integers(-1, 3, 2500) * 700
    return [each.tolist() for each in group(slots, 3, 64)]


def test_groups_cover_each_use_once_over_several_passes(interpreted):
    slots, uses, starts = interpreted(many_groups)
    covered = [
        at for start in starts if start >= 0 for at in range(start, start + 64) if slots[at:][:1] == [slots[start]]
    ]
    assert covered == [at for at, slot in enumerate(slots) if slot >= 0]
    assert sorted(uses) == list(range(2500))


def hazard(source, target):
    @triton.jit
    def copy(x, source, target):
        tl.store(x + tl.program_id(0) * target, tl.load(x + tl.program_id(0) + source))

    try:
        copy[(2,)](torch.zeros(4), source, target)
    except Exception as error:
        return str(error)


@pytest.mark.parametrize(
    ("source", "target", "sign"), [(2, 1, "None"), (3, 1, "bounds"), (1, 1, "race"), (2, 0, "race")]
)
def test_the_interpreter_notices_what_a_card_would_punish(interpreted, source, target, sign):
    assert sign in str(interpreted(hazard, source, target))
