"""Rules for the source that no run without a GPU could check."""

import ast
from pathlib import Path

ROOT = Path(__file__).parents[2]
FRAMEWORK_NAMES = {"torch", "cupy", "numba", "triton", "jax", "is_torch"}


def find_nodes(directory, predicate):
    """Return ``path:line`` of each syntax node under `directory` that satisfies `predicate`."""
    paths = sorted((ROOT / directory).rglob("*.py"))
    assert paths
    return [
        f"{path.relative_to(ROOT).as_posix()}:{node.lineno}"
        for path in paths
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if predicate(node)
    ]


def is_array_api_clip(node):
    if not (isinstance(node, ast.Attribute) and node.attr == "clip"):
        return False
    return ast.unparse(node.value).rpartition(".")[2].startswith(("xp", "_xp", "get_namespace("))


def is_framework_reference(node):
    match node:
        case ast.Name(id=name) | ast.alias(name=name) | ast.ImportFrom(module=str(name)):
            return not FRAMEWORK_NAMES.isdisjoint(name.split("."))
        case ast.Constant(value=str(name)):  # as in sys.modules["torch"]
            return name in FRAMEWORK_NAMES
    return False


def test_array_api_clip_is_not_used():
    """On CuPy it copies its argument, and synchronizes the device twice for each bound."""
    assert find_nodes("anchorcore", is_array_api_clip) == []
    assert find_nodes("backends", is_array_api_clip) == []


def test_only_backends_and_integrations_name_a_framework():
    locations = find_nodes("anchorcore", is_framework_reference)
    assert [x for x in locations if not x.startswith("anchorcore/integrations/")] == []
