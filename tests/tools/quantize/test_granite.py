"""On real weights, against llama.cpp's own tools."""

import subprocess

import pytest

from stoker.config import Config
from stoker.tools.bench.quality import measure_quality
from tests.support import GRANITE, llama_cpp, llama_perplexity, shared
from tests.tools.quantize.samples import convert

pytestmark = pytest.mark.release


def test_q4_k_is_closer_than_llama_quantizes_and_closer_still_with_calibration(tmp_path):
    text, quantize = shared("data/wikitext-2/wiki.test.raw"), llama_cpp("llama-quantize")
    other = tmp_path / "calibration.txt"
    other.write_text(text.read_text()[-300_000:])
    base, theirs = convert(GRANITE, "q8_0", tmp_path / "base.gguf"), tmp_path / "theirs.gguf"
    subprocess.run([quantize, "--allow-requantize", base, theirs, "Q4_K_M"], check=True, capture_output=True)
    plain = convert(base, "q4_k", tmp_path / "plain.gguf")
    calibrated = convert(base, "q4_k", tmp_path / "calibrated.gguf", calibration=other, chunks=8)
    assert calibrated.stat().st_size == plain.stat().st_size <= theirs.stat().st_size

    results = [
        measure_quality(Config(model=str(path)), text, against=str(base), context=512, chunks=3)
        for path in (calibrated, plain, theirs)
    ]
    assert results[0].kl_divergence.value < results[1].kl_divergence.value < results[2].kl_divergence.value

    assert results[0].perplexity.value == pytest.approx(llama_perplexity(calibrated, text, chunks=3), rel=0.01)
    for path in (base, theirs, plain, calibrated):
        path.unlink()
