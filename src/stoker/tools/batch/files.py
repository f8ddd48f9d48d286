"""One input file and its output file."""

from collections.abc import Callable
from pathlib import Path

from stoker.config import Config
from stoker.llm.model import Model
from stoker.system.journal import check_distinct
from stoker.tools.batch.lines import read_lines
from stoker.tools.batch.results import Results
from stoker.tools.batch.runner import Runner


class BatchFiles:
    """Both files are checked on opening, before any time goes into loading a model."""

    def __init__(self, config: Config, source: Path, output: Path) -> None:
        self._config = config
        self.lines = read_lines(source)
        check_distinct(output, source)
        self.results = Results(output, {line.id for line in self.lines}, [config.model, *config.adapters])
        self.pending = [line for line in self.lines if line.id not in self.results.done]

    def run(self, model: Model, on_result: Callable[[], None]) -> None:
        # Twice what can run, so that the engine always has a request waiting.
        Runner(model, self.results, on_result).run(self.pending, at_once=2 * self._config.sequences)

    def close(self) -> None:
        self.results.close()
