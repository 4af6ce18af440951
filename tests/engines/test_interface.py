import ast
import re
from pathlib import Path
from typing import get_args

import sidecar
from sidecar.core.launches import EngineName
from sidecar.engines.registry import ENGINES, engine_for

ROOT = Path(sidecar.__file__).parent
NAMES = {engine.name for engine in ENGINES}
FOLDERS = tuple(type(engine).__module__.rpartition(".")[0] for engine in ENGINES)


def engines_named_in(source):
    """The engines' names that stand as whole strings outside a type, and the imports from their folders."""
    nodes = list(ast.walk(ast.parse(source)))
    types = [node for node in nodes if isinstance(node, ast.Subscript) and ast.unparse(node.value) == "Literal"]
    in_types = {inner for node in types for inner in ast.walk(node)}
    strings = [node.value for node in nodes if isinstance(node, ast.Constant) and node not in in_types]
    imports = [
        f"{node.module}.{each.name}" for node in nodes if isinstance(node, ast.ImportFrom) for each in node.names
    ]
    return sorted(NAMES.intersection(strings)) + [name for name in imports if name.startswith(FOLDERS)]


def test_the_check_sees_comparisons_tables_and_imports():
    assert engines_named_in('a = e in ("vllm", "other"); b = {"llama.cpp": 1}') == ["llama.cpp", "vllm"]
    assert engines_named_in("from sidecar.engines import sglang") == ["sidecar.engines.sglang"]


def files_outside(*packages, ending="py"):
    files = [path for path in ROOT.rglob(f"*.{ending}") if path.relative_to(ROOT).parts[0] not in packages]
    assert len(files) > 10
    return files


def test_no_other_package_names_an_engine():
    # The guard runs inside vLLM, and looks at vLLM's own modules.
    files = files_outside("engines", "sim", "guard")
    assert {str(path): found for path in files if (found := engines_named_in(path.read_text()))} == {}


def test_the_page_names_no_engine():
    named = re.compile("|".join(map(re.escape, NAMES)))
    assert [path.name for path in files_outside(ending="js") if named.search(path.read_text())] == []


def test_no_other_package_spells_an_engines_flag():
    kinds = ("value_flag", "length_flag", "tp_flag", "sequences_flag", "sleep_flag", "fit_flag")
    flags = {getattr(engine, kind) for engine in ENGINES for kind in kinds} - {None}
    spelled = []
    for path in files_outside("engines", "sim", "guard", "cli"):  # the help and the demo have whole commands
        nodes = list(ast.walk(ast.parse(path.read_text())))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        texts = [str(node.value) for node in nodes if isinstance(node, ast.Constant) and node not in docstrings]
        spelled += [(path.name, flag) for flag in flags for text in texts if flag in text]
    assert spelled == []


def test_every_name_that_a_record_can_hold_has_an_engine():
    assert [engine_for(name).name for name in get_args(EngineName)] == list(get_args(EngineName))
