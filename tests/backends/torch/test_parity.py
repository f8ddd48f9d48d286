"""The families' parity tests on the torch back end, and formats and adapters, against transformers."""

import numpy as np
import pytest
import torch

import stoker
from stoker.backends.adapters import adapt_program
from stoker.backends.program import Experts
from stoker.checkpoint.open import open_adapter
from stoker.loader import staged
from tests.backends.torch.staging import mixed_traffic, open_native, open_staged
from tests.backends.torch.tape import use_tapes
from tests.checkpoint.quantized import mixed_qwen
from tests.checkpoint.quantized.schemes import SCHEMES
from tests.lora import save_adapter
from tests.models.families import SMALL
from tests.models.test_families import CASES
from tests.support import SMOL
from tests.tiny import assert_matches_transformers, save_tiny


@pytest.mark.parametrize("case", [pytest.param(case, marks=[] if case in SMALL else pytest.mark.slow) for case in CASES])
def test_a_family_matches_transformers(tmp_path, case):
    model_type, changes = CASES[case]
    model = save_tiny(tmp_path, model_type, **SMALL[model_type] | changes)
    assert_matches_transformers(tmp_path, model, backend="torch")
