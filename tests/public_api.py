"""The public modules and their members, found by walking ``__all__``."""

import functools
import importlib
import inspect
import pkgutil

import numpy as np

import anchorcore as ac
import anchorcore.integrations


def _walk_modules(module):
    yield module.__name__
    for name in getattr(module, "__all__", ()):
        if inspect.ismodule(member := getattr(module, name)):
            yield from _walk_modules(member)


#: Each imports its framework, so the package does not export them.
INTEGRATION_NAMES = [
    module.name
    for module in pkgutil.iter_modules(anchorcore.integrations.__path__, "anchorcore.integrations.")
    if not module.name.rpartition(".")[2].startswith("_")
]
MODULE_NAMES = [*_walk_modules(ac), *INTEGRATION_NAMES]


def get_public_members(module_name):
    """Return a module's functions and classes, and their methods and properties, by full name."""
    with np.printoptions():  # importing ultralytics changes them, and doctests depend on them
        module = importlib.import_module(module_name)
    names = getattr(module, "__all__", None) or [
        name
        for name, member in vars(module).items()
        if getattr(member, "__module__", None) == module_name and not name.startswith("_")
    ]
    members = {}
    for name in names:
        if callable(member := getattr(module, name)):
            members[f"{module_name}.{name}"] = member
        if inspect.isclass(member):
            members |= {
                f"{module_name}.{name}.{attribute}": getattr(member, attribute)
                for attribute, value in vars(member).items()
                if not attribute.startswith("_") and _is_method_or_property(value)
            }
    return members


def _is_method_or_property(value):
    descriptors = property, functools.cached_property, classmethod, staticmethod
    return inspect.isfunction(value) or isinstance(value, descriptors)
