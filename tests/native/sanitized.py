"""A pytest plugin that puts the extension at SANITIZED_EXTENSION in place of the installed one."""

import os
import sys
from importlib.util import module_from_spec, spec_from_file_location

import stoker

spec = spec_from_file_location("stoker._native", os.environ["SANITIZED_EXTENSION"])
stoker._native = sys.modules[spec.name] = module_from_spec(spec)
spec.loader.exec_module(stoker._native)
