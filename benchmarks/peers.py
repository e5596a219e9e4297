"""Peers that have no build for every Python version."""

import ast
import importlib
import importlib.metadata
import importlib.util
import types

import torch

import anchorcore as ac

#: The peers that a suite asked for and that are not installed.
skipped_peers = set()


def import_peer(name):
    """Return a peer's module, or None if it is not installed, which the run then reports."""
    if importlib.util.find_spec(name.partition(".")[0]) is None:
        skipped_peers.add(name)
        return None
    return importlib.import_module(name)


def load_book():
    """Load only the functions of ``d2l.torch``, whose imports need a notebook's packages."""
    if importlib.util.find_spec("d2l") is None:
        skipped_peers.add("d2l")
        return None
    path = importlib.metadata.distribution("d2l").locate_file("d2l/torch.py")
    tree = ast.parse(path.read_text("utf-8"))
    tree.body = [node for node in tree.body if hasattr(ac.d2l, getattr(node, "name", ""))]
    book = types.ModuleType("d2l")
    aliases = {name: getattr(torch, name) for name in ("tensor", "stack", "concat", "log", "exp")}
    vars(book).update(aliases, d2l=book, torch=torch)
    exec(compile(tree, str(path), "exec"), vars(book))
    return book


def print_skipped_peers():
    if skipped_peers:
        print(f"\nSkipped peers, which are not installed: {', '.join(sorted(skipped_peers))}")
    skipped_peers.clear()
