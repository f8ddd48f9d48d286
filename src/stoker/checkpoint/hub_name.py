"""The ways to name a model on the hub: an id, with a revision and a tag, or a web address."""

import re
from dataclasses import dataclass
from urllib.parse import parse_qs, unquote

from stoker.checkpoint.files import model_error
from stoker.errors import ModelError

_SUFFIXES = r"(@(?P<before>[\w./+-]+))?(:(?!//)(?P<quant>[^@]+))?(@(?P<after>[\w./+-]+))?"
_ID = re.compile(rf"(?P<id>\w[\w.-]*(/[\w.-]+)?)(?<!\.gguf){_SUFFIXES}")
_SITE = r"(?i:(https?://)?(www\.)?(hf|huggingface)\.co)/(?!(datasets|spaces)/)(?P<id>\w[\w.-]*/[\w.-]+)"
_ID_ON_SITE = re.compile(_SITE + _SUFFIXES)
_PAGE = re.compile(
    _SITE + r"(/(?P<view>tree|blob|resolve|raw)/(?P<revision>refs/(pr|convert)/[^/?#]+|[^/?#]+)(/(?P<path>[^?#]*))?|/)?"
    r"(\?(?P<query>[^#]*))?(#.*)?"
)


class NoSuchModelError(ModelError):
    """The name leads nowhere, so it may be misspelt."""

    @classmethod
    def of(cls, name: str, cause: str) -> "NoSuchModelError":
        return cls(str(model_error(name, cause)))


@dataclass(frozen=True)
class HubName:
    """`quant` is a tag, or a GGUF file's name. A name may state a revision twice."""

    id: str
    revisions: frozenset[str]
    quant: str | None

    @property
    def revision(self) -> str:
        return min(self.revisions, default="main")


def parse_hub_name(model: str) -> HubName | None:
    if parts := _ID.fullmatch(model) or _ID_ON_SITE.fullmatch(model):
        untagged = parts.re is _ID_ON_SITE and parts["quant"] == "latest"  # as Ollama lists a name without a tag
        revisions = frozenset(filter(None, parts.group("before", "after")))
        return HubName(parts["id"], revisions, None if untagged else parts["quant"])
    if not (page := _PAGE.fullmatch(model)):
        return None
    shown = parse_qs(page["query"] or "").get("show_file_info", [""])[0]
    path = shown or unquote(page["path"] or "").strip("/")
    if page["view"] != "tree" and "/" not in path and not path.lower().endswith(".gguf"):
        path = ""  # config.json or a shard stands for the repository
    revision = unquote(page["revision"] or "")
    if not re.fullmatch(r"[\w./+-]*", revision):
        return None
    return HubName(page["id"], frozenset(filter(None, [revision])), path or None)
