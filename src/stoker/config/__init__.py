"""Settings: what they are, and where their values come from."""

from stoker.config.fleet import FleetConfig
from stoker.config.schema import Group, Setting, settings_of
from stoker.config.server import ServerConfig
from stoker.config.settings import Config
from stoker.config.sources import resolve

__all__ = ["Config", "FleetConfig", "Group", "ServerConfig", "Setting", "resolve", "settings_of"]
