"""The settings of replicas on Ray, which `stoker serve` and the fleet share."""

from dataclasses import dataclass
from typing import Annotated

from stoker.config.schema import About
from stoker.errors import ConfigError


@dataclass(frozen=True, kw_only=True)
class ClusterConfig:
    replicas: Annotated[int | None, About("Serve from this many copies of the model, on Ray.", least=1)] = None
    max_replicas: Annotated[int | None, About("Add replicas under load, up to this many.", least=1)] = None
    replica_load: Annotated[int, About("The requests in flight for each replica that scaling aims at.", least=1)] = 8
    ray_address: Annotated[
        str | None, About("The Ray cluster for replicas: HOST:PORT, or auto. Default: a private one on this machine.")
    ] = None

    @property
    def uses_ray(self) -> bool:
        return bool(self.replicas or self.max_replicas or self.ray_address)

    @property
    def replica_range(self) -> tuple[int, int]:
        fewest = self.replicas or 1
        return fewest, self.max_replicas or fewest

    def check_replicas(self) -> None:
        fewest, most = self.replica_range
        if most < fewest:
            raise ConfigError(f"max_replicas is {most}, which is fewer than the {fewest} replicas asked for")
