"""Fails if modules import each other in a circle. import-linter compares siblings, and not a package with its own."""

import sys
from graphlib import CycleError, TopologicalSorter

import grimp

graph = grimp.build_graph("stoker", cache_dir=None)
# The root only re-exports the public names, lazily.
imports = {each: graph.find_modules_directly_imported_by(each) for each in graph.modules if each != "stoker"}
try:
    TopologicalSorter(imports).prepare()
except CycleError as error:
    sys.exit("An import circle: " + " -> ".join(reversed(error.args[1])))
