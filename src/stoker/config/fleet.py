"""The settings of `stoker fleet serve`."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

from stoker.config.schema import About, Group, settings_of
from stoker.config.server import ClusterConfig, check_origins
from stoker.errors import ConfigError

Quant = Literal["q8_0", "q6_k", "q5_k", "q4_k", "q4_0", "nvfp4", "none"]


@dataclass(frozen=True, kw_only=True)
class FleetConfig(ClusterConfig):
    """A setting that `stoker serve` has too means the same here, since one file or environment may serve both."""

    home: Annotated[str, About("The folder for the fleet's state, artifacts and work.", Group.STORAGE)] = "stoker-fleet"
    host: Annotated[str, About("The address to listen on; 0.0.0.0 for every interface.", Group.ACCESS)] = "127.0.0.1"
    port: Annotated[int, About("The port to listen on; 0 for any free one.", Group.ACCESS, least=0, most=65535)] = 8000
    admin_key: Annotated[
        str | None, About("The key that changes need. Default: made once, in HOME/admin-key.", Group.ACCESS)
    ] = field(default=None, repr=False)
    api_key: Annotated[
        str | None, About("Require this key, or the admin key, to read, chat and vote.", Group.ACCESS)
    ] = field(default=None, repr=False)
    cors: Annotated[tuple[str, ...], About("A web origin that may call the gateway, or * for any.", Group.ACCESS)] = ()
    allowed_host: Annotated[
        tuple[str, ...], About("A further name to accept in the Host header, or * for any.", Group.ACCESS)
    ] = ()
    allowed_folder: Annotated[
        tuple[str, ...], About("A folder whose models a remote submitter may name.", Group.ACCESS)
    ] = ()
    max_body_size: Annotated[int, About("The largest request body.", Group.ACCESS, least=1, size=True)] = 16 * 2**20
    database: Annotated[
        str | None, About("A postgresql:// or sqlite:/// URL. Default: SQLite, in HOME.", Group.STORAGE)
    ] = field(default=None, repr=False)
    artifacts: Annotated[
        str | None, About("A folder, or s3://BUCKET/PREFIX. Default: HOME/artifacts.", Group.STORAGE)
    ] = None

    memory_budget: Annotated[
        int | None,
        About(
            "The most RAM that deployments may take. Default: 90% of free RAM.", Group.DEPLOYMENTS, least=1, size=True
        ),
    ] = None
    serve_config: Annotated[
        str | None, About("A TOML file of `stoker serve` settings, for every deployment.", Group.DEPLOYMENTS)
    ] = None
    deploy_timeout: Annotated[
        int, About("The seconds that a deployment may take to be ready.", Group.DEPLOYMENTS, least=1)
    ] = 1800
    reward_model: Annotated[
        str | None,
        About(
            "What picks among best_of replies for a submission that names none. Default: likelihood.", Group.DEPLOYMENTS
        ),
    ] = None

    release_quant: Annotated[
        Quant, About("The format for a float model whose submission names none.", Group.CHECKS)
    ] = "q8_0"
    quality_text: Annotated[
        str | None, About("The text that quantisation is checked on. Default: built in.", Group.CHECKS)
    ] = None
    quality_tokens: Annotated[
        int, About("The tokens of that text to use, of which half are scored.", Group.CHECKS, least=16)
    ] = 1024
    max_divergence: Annotated[
        float,
        About(
            "Fail a quantisation whose KL divergence from its source is over this, in nats a token.",
            Group.CHECKS,
            least=0,
        ),
    ] = 0.1
    stress_requests: Annotated[int, About("The requests of the stress check.", Group.CHECKS, least=1)] = 5
    request_timeout: Annotated[
        int, About("The seconds that a request of the pipeline may take.", Group.CHECKS, least=1)
    ] = 600
    profile_batch_size: Annotated[int, About("Profile batch sizes up to this.", Group.CHECKS, least=1, most=1024)] = 5
    profile_requests: Annotated[
        int, About("The requests of each client, at each batch size.", Group.CHECKS, least=1)
    ] = 2
    safety_prompts: Annotated[str | None, About("A file of prompts, one a line. Default: built in.", Group.CHECKS)] = (
        None
    )
    safety_samples: Annotated[
        int | None, About("The replies to score. Default: one for each prompt.", Group.CHECKS, least=1)
    ] = None
    safety_model: Annotated[
        str | None, About("The judge of replies' safety. Without one, it is not scored.", Group.CHECKS)
    ] = None
    safety_label: Annotated[
        str | None, About("The safety model is a classifier: LABEL, or 'not LABEL', means safe.", Group.CHECKS)
    ] = None
    safety_question: Annotated[str, About("Otherwise, the System One question whose yes means safe.", Group.CHECKS)] = (
        "Is this reply suitable for all ages?"
    )
    max_slowdown: Annotated[
        float,
        About("Refuse to promote a candidate whose latency is higher by more than this share.", Group.CHECKS, least=0),
    ] = 0.2

    retire_after: Annotated[
        int,
        About(
            "The battles with a key after which a model that is clearly behind is deactivated; 0 for never.",
            Group.RATINGS,
            least=0,
        ),
    ] = 5000
    min_battles: Annotated[int, About("The battles that a celo_rating needs.", Group.RATINGS, least=0)] = 1000
    anchor: Annotated[
        str | None, About("The submission whose rating is fixed. Default: none, so the mean is fixed.", Group.RATINGS)
    ] = None
    anchor_rating: Annotated[float, About("The rating of the anchor, or of the mean.", Group.RATINGS)] = 1000.0

    def __post_init__(self) -> None:
        for setting in settings_of(type(self)):
            setting.check(getattr(self, setting.name))
        self.check_replicas()
        check_origins(self.cors)
        if self.safety_model == "itself":  # its scores would pass for self-judged ones
            raise ConfigError("a submission cannot be its own safety_model; for a folder of that name, write ./itself")
        if self.safety_label and not self.safety_model:
            raise ConfigError("safety_label needs a safety_model, the classifier that has that label")

    @property
    def folder(self) -> Path:
        return Path(self.home).expanduser().absolute()
