"""What runs the fleet's models: local processes, or a cluster."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from stoker.fleet.release import Artifact

Log = Callable[[str], None]


@dataclass(frozen=True)
class Address:
    """A server with the routes of `stoker serve`. Requests must name the submission's id as their model."""

    url: str  # with no /v1
    key: str | None = field(default=None, repr=False)

    @property
    def headers(self) -> dict[str, str]:
        return {"authorization": f"Bearer {self.key}"} if self.key else {}


@dataclass(frozen=True)
class Deployment:
    """All that a machine needs to serve a submission. It can be pickled."""

    name: str  # the submission's id
    artifact: Artifact
    settings: Mapping[str, Any]  # of ServerConfig

    def settings_in(self, folder: Path) -> dict[str, Any]:
        """With the model's own, once `Artifacts.fetch` has put its files in `folder`."""
        artifact = self.artifact
        own: dict[str, Any] = {"model": str(folder / artifact.model), "served_model_name": self.name}
        if artifact.adapter:
            own |= {"served_model_name": f"{self.name}.base", "lora": (f"{self.name}={folder / artifact.adapter}",)}
        paths = {"reward_model": artifact.reward, "chat_template": artifact.chat_template}
        own |= {name: str(folder / path) for name, path in paths.items() if path}
        return {**self.settings, **own}


class Deployer(Protocol):
    """Its methods are called from several threads. After a crash they are called again, so each is safe to repeat."""

    def deploy(self, deployment: Deployment, log: Log) -> None:
        """Starts it unless it runs, returns once it is ready, and from then on restarts it if it dies.

        Raises StokerError if it cannot start, or if `remove` or `close` is called meanwhile.
        """

    def address(self, name: str) -> Address | None:
        """None unless it is ready. Called on the event loop, so it must not block."""

    def outage(self, name: str) -> str | None:
        """Why it last ended or failed to restart, until it is ready again. It must not block either."""

    def names(self) -> set[str]:
        """Every deployment that holds resources, including any that outlived an earlier control process."""

    def remove(self, name: str) -> None:
        """Returns once its processes and its copies of files are gone. An unknown name is not an error."""

    def close(self) -> None:
        """The control process is stopping."""
