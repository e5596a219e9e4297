"""Every public name is documented, and listed in the API reference."""

import inspect
from pathlib import Path

import pytest

from tests.public_api import INTEGRATION_NAMES, MODULE_NAMES, get_public_members

API_DIRECTORY = Path(__file__).parent.parent / "docs" / "api"


@pytest.mark.parametrize(
    "module_name",
    [pytest.param(x, marks=[pytest.mark.slow] * (x in INTEGRATION_NAMES)) for x in MODULE_NAMES],
)
def test_public_names_have_docstrings(module_name):
    members = get_public_members(module_name)
    assert members
    assert [name for name, member in members.items() if not has_docstring(member)] == []


def has_docstring(member):
    if inspect.isclass(member):  # dataclasses and named tuples default to their signature
        return bool(member.__doc__) and not member.__doc__.startswith(f"{member.__name__}(")
    return bool(inspect.getdoc(member))


@pytest.mark.parametrize("module_name", MODULE_NAMES)
def test_public_module_is_in_the_api_reference(module_name):
    pages = "".join(path.read_text("utf-8") for path in API_DIRECTORY.glob("*.md"))
    assert f"::: {module_name}" in pages.splitlines()
