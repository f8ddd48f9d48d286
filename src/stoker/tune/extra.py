"""Tuning needs packages that the base install leaves out."""

from importlib.util import find_spec

from stoker.errors import ConfigError


def require_extra() -> None:
    packages = ("torch", "transformers", "peft", "accelerate", "safetensors")
    if missing := [name for name in packages if not find_spec(name)]:
        raise ConfigError(f"this command needs {', '.join(missing)}. Run `pip install 'stoker[tune]'`")
