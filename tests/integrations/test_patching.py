"""Patching and restoring attributes of one instance."""

import copy
import functools
import pickle
from types import SimpleNamespace

import pytest

from anchorcore.integrations import _patching as patching


class Model:
    def __init__(self):
        self.head = SimpleNamespace(threshold=0.5)

    def compute_loss(self):
        return "original"


def get_owner(model):
    return model


def patch_model(model):
    method = patching.Replacement(model, "compute_loss", functools.partial(get_owner, model))
    patching.apply_patch(model, [method, patching.Replacement(model.head, "threshold", 0.9)])
    return model


def test_patch_changes_only_its_instance():
    model = patch_model(Model())
    assert (model.compute_loss(), model.head.threshold) == (model, 0.9)
    assert Model().compute_loss() == "original"


def test_remove_patch_restores_attributes_after_repeated_patches():
    model = patch_model(patch_model(Model()))
    assert patching.is_patched(model)
    patching.remove_patch(model)
    patching.remove_patch(model)
    assert vars(model) == vars(Model())


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copy_of_patched_model_has_independent_patch(clone):
    model = patch_model(Model())
    duplicate = clone(model)
    assert duplicate.compute_loss() is duplicate
    patching.remove_patch(duplicate)
    assert (duplicate.head.threshold, model.head.threshold) == (0.5, 0.9)


def test_error_while_building_replacements_leaves_model_unchanged():
    def generate_replacements():
        yield patching.Replacement(model.head, "threshold", 0.9)
        raise ValueError("unsupported head")

    model = Model()
    with pytest.raises(ValueError, match="unsupported head"):
        patching.apply_patch(model, generate_replacements())
    assert vars(model) == vars(Model())


@pytest.mark.parametrize("version", ["5.9.0", "6.0.0.dev0", "4.57.1+cpu"])
def test_unsupported_version_error_lists_supported_range(version):
    package = SimpleNamespace(__name__="package", __version__=version)
    with pytest.raises(RuntimeError, match=r"supports package>=5\.17,<6\.0, got package \d"):
        patching.validate_version(package, minimum=(5, 17), below=(6, 0))


def test_unsupported_model_error_lists_supported_types():
    assert patching.select_by_model_type(type("Subclass", (Model,), {})(), {Model: 1}) == 1
    with pytest.raises(TypeError, match="one of Model, dict, got int"):
        patching.select_by_model_type(3, {Model: 1, dict: 2})
