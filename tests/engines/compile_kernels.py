"""Compiles every GPU kernel for an A100 and an H100, with no GPU. As a script, it prints a report.

The engine runs as it would on a GPU, but on CPU tensors, and its launches do nothing.
"""

import contextlib
import json
import re
import sys
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

import anchorcore as ac
from anchorcore import formulas
from anchorcore_backends import dispatch, primitives
from anchorcore_backends.compiler.ops import OPS
from anchorcore_backends.engines.triton import runtime
from anchorcore_backends.frameworks import torch as framework
from anchorcore_backends.primitives import Range, Table
from anchorcore_backends.results import Lookup


def apply_every_op(xp, row, count, flag, scale):
    x, y = row[:2]
    functions = [name for name, op in OPS.items() if op.derivative and name != "where"]
    results = [getattr(xp, name)(*(x, y)[: OPS[name].arity]) for name in functions]
    condition = ~flag & xp.isfinite(x) | (count // 2 != 1)
    selected = xp.where(condition, -x / scale, xp.astype(count, x.dtype))
    return {"row": (*results, selected, 1.0), "count": xp.astype(x, xp.int64), "flag": x <= y}


def weigh_ciou(xp, a, b, entry, power):
    return formulas.ciou(xp, a, b) * entry**power


def weigh_score(xp, score, column, weights):
    return {"sum": score * weights[column], "count": xp.astype(score > 0, xp.int64)}


def run_every_kernel(dtype):
    """Launch the kernels whose arithmetic must be exact, then all others."""
    a, b, scores = (torch.zeros(x, dtype=dtype) for x in [(2000, 4), (2, 200, 4), (2, 200, 3)])
    keys = torch.zeros((2, 200), dtype=torch.int64)
    primitives.map_pairs(formulas.iou, a, b)
    primitives.find_best_pairs(formulas.iou, a, b, mark="all")
    primitives.suppress_rows(formulas.iou, a, a[:, 0], threshold=0.5, limit=2000, padded=True)
    primitives.map_rows(lambda xp, row: xp.sqrt(row[0]), a)
    yield "exact"
    primitives.map_rows(apply_every_op, b, values=[keys[0], keys > 0, 0.5])
    if dtype == torch.float32:
        primitives.find_top_k(weigh_ciou, b, b, 0.5, k=10, lookup=Lookup(scores, keys))
        points, labels = ac.anchors.points((80, 160), [8], like=b), keys[:, :9]
        for assign in (ac.assign.task_aligned, ac.assign.simota):
            assign(points, b[:, :9], labels, b, scores, valid=labels > 0)
        for assign in (ac.assign.fcos, ac.assign.atss, ac.assign.greedy):
            assign(points, b[:, :9])
        primitives.find_top_k(formulas.iou, torch.zeros((70_000, 4)), b, k=3)
        primitives.gather_values(keys > 0, keys, False)
        ac.detect(b, scores)
        primitives.mark_nth_true(keys > 0, keys)
        primitives.mark_largest(b[..., 0], keys[:, 0])
        for reduction in ("add", "max", "min"):
            primitives.scatter_reduce(keys, keys, 3, reduction, 0)
        logits = torch.zeros((4, 80, 8400), dtype=torch.bfloat16).mT
        for axis_count in (1, None):
            values = [logits, Range(80), Table(a[:80, 0], 1)]
            primitives.map_reduce(weigh_score, values=values, axis_count=axis_count)
        primitives.log_sum_exp(logits)
        primitives.solve_assignment(b, keys > 0)
    yield "other"


@contextlib.contextmanager
def stub_device(compile_kernel):
    """Send CPU tensors to the Triton engine, with this compiler and launches that do nothing."""
    with (
        mock.patch.object(triton, "compile", compile_kernel),
        mock.patch.multiple(runtime, load_kernel=lambda _: lambda *_: None),
        mock.patch.multiple(dispatch, _is_interpreted=lambda: True),
        mock.patch.multiple(
            framework,
            get_capability=lambda _: 90,
            get_stream=lambda _: 0,
            select_device=contextlib.nullcontext,
        ),
        ac.engine("triton"),
    ):
        yield


def main(capabilities):
    compiled, compile_for_target = [], triton.compile

    def compile_kernel(source, options):
        for capability in capabilities:
            kernel = compile_for_target(source, GPUTarget("cuda", capability, 32), options)
            instructions = set(
                re.findall(r"^\s+(?:@\S+ )?([a-z][\w.]+)\s", kernel.asm["ptx"], re.M)
            )
            compiled.append([kernel.name, len(kernel.asm["cubin"]), sorted(instructions)])

    report = {"exact": [], "other": []}
    with stub_device(compile_kernel):
        for dtype in (torch.float32, torch.float64):
            for group in run_every_kernel(dtype):
                report[group] += compiled
                compiled.clear()
    print(json.dumps(report))


if __name__ == "__main__":
    main([int(x) for x in sys.argv[1:]] or [80, 90])
