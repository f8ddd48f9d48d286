"""Why tuning cannot go on."""

from importlib.util import find_spec

from stoker.errors import ConfigError, StokerError


class NotFiniteError(StokerError):
    """Training diverged."""


def require_extra() -> None:
    packages = ("torch", "transformers", "peft", "accelerate", "safetensors")
    if missing := [name for name in packages if not find_spec(name)]:
        raise ConfigError(f"this command needs {', '.join(missing)}. Run `pip install 'stoker[tune]'`")
