"""A plugin for `.ci/gpu`, which installs nothing: skips tests that need a missing package."""

import contextlib

import pytest


@contextlib.contextmanager
def skip_if_module_is_missing():
    try:
        yield
    except (ModuleNotFoundError, pytest.Collector.CollectError) as error:
        cause = error if isinstance(error, ModuleNotFoundError) else error.__cause__
        name = cause.name if isinstance(cause, ModuleNotFoundError) else None
        if not name or name.startswith(("anchorcore", "tests", "torch", "cupy", "triton")):
            raise
        pytest.skip(f"needs {name}", allow_module_level=True)


class Module(pytest.Module):
    def collect(self):
        with skip_if_module_is_missing():
            return super().collect()


def pytest_pycollect_makemodule(module_path, parent):
    return Module.from_parent(parent, path=module_path)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    with skip_if_module_is_missing():
        return (yield)


pytest_runtest_setup = pytest_runtest_call
