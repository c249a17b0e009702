"""Fail if modules of stampflow import each other in a cycle, and name that cycle.

Imports inside functions and under TYPE_CHECKING count. scripts/check runs this in the folder of an
installed copy.
"""

import graphlib
import sys

import grimp

sys.path.insert(0, ".")
graph = grimp.build_graph("stampflow", cache_dir=None)
importers = {name: graph.find_modules_that_directly_import(name) for name in sorted(graph.modules)}
try:
    graphlib.TopologicalSorter(importers).prepare()
except graphlib.CycleError as error:
    sys.exit("These modules form an import cycle:\n  " + "\n  imports ".join(error.args[1]))
print(f"No import cycle among {len(importers)} modules.")
