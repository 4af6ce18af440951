"""The page's scripts as modules, which needs no browser."""

import re
from graphlib import TopologicalSorter
from pathlib import Path

from sidecar.daemon.routes import PAGE_FOLDER


def test_the_scripts_import_each_other_without_a_circle():
    scripts = Path(PAGE_FOLDER).glob("*.js")
    imports = {script.name: re.findall(r'from "\./([\w.]+)"', script.read_text()) for script in scripts}
    order = list(TopologicalSorter(imports).static_order())  # raises CycleError
    assert sorted(order) == sorted(imports)
    assert order[-1] == "app.js"
