"""Compiling Numba loops: the disk cache, the child process, `fork` and Ctrl-C."""

import os
import shutil
import sys

import numpy as np
import pytest

from tests.engines.subprocesses import ROOT, read_output, run_python, start_python

numba = pytest.importorskip("numba")

from anchorcore_backends.engines.numba import cache, precompile, runtime  # noqa: E402
from anchorcore_backends.engines.numba.fingerprint import compute_fingerprint  # noqa: E402

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs fork and permission bits")

FLOAT32 = np.dtype(np.float32)

# Defines a call of the smallest loop, and counts what this process compiles.
GATHER = """
import os, sys, time, threading, numpy as np, anchorcore as ac
from anchorcore_backends import primitives
def gather():
    return primitives.gather_rows(np.float32([[1, 2], [3, 4]]), np.int64([1])).tolist()
def gather_compiled():
    with ac.engine("numba"):
        return gather()
def call_on_event(kind, callback):
    from numba.core import event
    class Listener(event.Listener):
        on_start = staticmethod(callback)
        def on_end(self, _): pass
    event.register(kind, Listener())
"""


def double_value(value: runtime.Real) -> float:
    return 2 * value


def call_new_loop():
    """Return whether a new `Loop` of `double_value` had to be compiled."""
    with numba.core.event.install_recorder("numba:compile") as recorder:
        assert runtime.Loop(double_value)[FLOAT32](4.0) == 8
    return bool(recorder.buffer)


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "list_cache_directories", lambda: (tmp_path / "loops",))
    monkeypatch.setattr(cache, "_temporary_directories", [])
    cache.find_output_directory.cache_clear()
    yield tmp_path / "loops"
    cache.find_output_directory.cache_clear()


@pytest.fixture
def cache_file(cache_directory):
    assert call_new_loop()
    (path,) = cache_directory.iterdir()
    return path


def test_cached_loop_is_not_compiled_again(cache_file):
    assert not call_new_loop()


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda content: b"",
        lambda content: content[:40],
        lambda content: content[:-1],
        lambda content: content[:1000] + bytes(2000) + content[3000:],
    ],
    ids=["empty", "truncated", "last byte missing", "partly zeroed"],
)
def test_corrupt_file_is_rebuilt(cache_file, corrupt):
    cache_file.write_bytes(corrupt(cache_file.read_bytes()))
    assert call_new_loop()
    assert not call_new_loop()


def test_file_of_another_loop_is_rejected(cache_file):
    shutil.copy(cache_file, cache_file.with_name("other.loop"))
    assert cache.CacheEntry(cache_file.name).read_payload() is not None
    assert cache.CacheEntry("other.loop").read_payload() is None


@posix_only
@pytest.mark.parametrize(
    ("target", "mode"), [("file", 0o666), ("parent", 0o777), ("parent", 0o775)]
)
def test_cache_that_other_users_can_modify_is_ignored(cache_file, target, mode):
    (cache_file if target == "file" else cache_file.parent).chmod(mode)
    with pytest.warns(UserWarning, match="other users can modify"):
        assert call_new_loop()


@posix_only
def test_file_of_another_user_is_not_trusted(cache_file):
    fields = list(cache_file.stat())
    assert cache._is_trusted(os.stat_result(fields))
    fields[4] = 54321  # st_uid
    assert not cache._is_trusted(os.stat_result(fields))


def deny_writing(monkeypatch):
    """Simulate a read-only file system, since permission bits do not restrict root."""

    def raise_error(*args, **kwargs):
        raise OSError("Read-only file system")

    for name in ("TemporaryFile", "TemporaryDirectory", "mkstemp"):
        monkeypatch.setattr(cache.tempfile, name, raise_error)


def test_read_only_cache_is_loaded(cache_file, monkeypatch):
    deny_writing(monkeypatch)
    cache.find_output_directory.cache_clear()
    assert not call_new_loop()


def test_loop_runs_without_writable_directory(cache_directory, monkeypatch):
    deny_writing(monkeypatch)
    assert call_new_loop()
    assert not list(cache_directory.iterdir())


def test_loop_runs_if_saving_fails(cache_directory, monkeypatch):
    assert cache.find_output_directory() == cache_directory
    deny_writing(monkeypatch)
    assert call_new_loop()


def fingerprint_source(source):
    namespace = {"__name__": "anchorcore_backends.example", "jit": runtime.jit_helper}
    exec(source, namespace)
    return compute_fingerprint(namespace["loop"])


SOURCE = """
SCALE, UNUSED = 2, 5
@jit
def helper(x):
    "Docstring."
    return x * SCALE + 1
def unrelated(x):
    return x - 7
def loop(x):
    return helper(x)  # Comment.
"""


@pytest.mark.parametrize(("old", "new"), [("2,", "3,"), ("+ 1", "+ 4"), ("x *", "x /")])
def test_fingerprint_covers_helpers_and_constants(old, new):
    assert fingerprint_source(SOURCE.replace(old, new)) != fingerprint_source(SOURCE)


@pytest.mark.parametrize(
    ("old", "new"), [("5", "6"), ("7", "8"), ("Docstring", "Other"), ("Comment.", "\n\n")]
)
def test_fingerprint_ignores_unrelated_code(old, new):
    assert fingerprint_source(SOURCE.replace(old, new)) == fingerprint_source(SOURCE)


def test_engine_has_no_overloads_that_fingerprints_would_miss():
    sources = [x.read_text() for x in cache.PACKAGE_DIRECTORY.parents[1].glob("*.py")]
    assert len(sources) > 10
    assert not any("\n@extending.overload" in x or "\n@overload(" in x for x in sources)


@pytest.mark.slow
def test_fingerprints_are_equal_in_a_copy_of_the_package(tmp_path):
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(ROOT / "backends", tmp_path / "copy", ignore=ignore, copy_function=shutil.copy)
    code = """
import numpy as np
from anchorcore_backends.engines.numba import precompile
print(precompile.__file__)
for loop in precompile.list_loops().values():
    print(loop._get_entry(np.dtype("f")).file_name)
"""
    path, *names = run_python(code, PYTHONPATH=str(tmp_path / "copy")).splitlines()
    assert path.startswith(str(tmp_path))
    assert len(names) > 5
    assert {*names} == {x._get_entry(FLOAT32).file_name for x in precompile.list_loops().values()}


@pytest.mark.slow
def test_concurrent_processes_write_one_intact_file(tmp_path):
    code, variables = GATHER + "print(gather_compiled())", {"NUMBA_CACHE_DIR": str(tmp_path)}
    processes = [start_python(code, **variables) for _ in range(2)]
    assert [read_output(process) for process in processes] == ["[[3.0, 4.0]]"] * 2
    assert len(list((tmp_path / "anchorcore").iterdir())) == 1
    code = GATHER + "call_on_event('numba:compile', sys.exit); gather_compiled()"
    run_python(code, **variables)


@pytest.mark.slow
def test_first_detect_call_compiles_no_loop_in_the_caller(tmp_path):
    code = """
call_on_event("numba:compile", sys.exit)
output = np.float32([[[20, 20, 10, 10, 0.9, 0.1], [21, 20, 10, 10, 0.8, 0.1]]]).mT
print(ac.yolo.detect(output, version="v8", num_classes=2)[0].boxes.tolist())
from anchorcore_backends.engines.numba import background
(process,) = set(background._requests.values())
process.kill()
"""
    assert run_python(GATHER + code, NUMBA_CACHE_DIR=str(tmp_path)) == "[[15.0, 15.0, 25.0, 25.0]]"


WAIT_FOR_LOOP = """
from anchorcore_backends.engines.numba import background, precompile
compiled = []
call_on_event("numba:compile", compiled.append)
while not any(precompile.list_loops().values()):
    assert gather() == [[3, 4]]
    {}
    time.sleep(0.05)
print(bool(compiled))
"""


@pytest.mark.slow
def test_loop_from_child_process_replaces_fallback(tmp_path):
    code = GATHER + WAIT_FOR_LOOP.format("pass")
    assert run_python(code, NUMBA_CACHE_DIR=str(tmp_path)) == "False"


@pytest.mark.slow
def test_caller_compiles_if_child_process_fails(tmp_path):
    code = GATHER + WAIT_FOR_LOOP.format("[x.kill() for x in background._requests.values()]")
    assert run_python(code, NUMBA_CACHE_DIR=str(tmp_path)) == "True"


@pytest.mark.slow
@posix_only
@pytest.mark.parametrize(
    "condition", ["'numba' in sys.modules", "compiling.is_set()"], ids=["importing", "compiling"]
)
def test_fork_during_first_call_of_another_thread(condition, tmp_path):
    code = f"""
import signal, warnings
warnings.simplefilter("ignore", DeprecationWarning)
compiling = threading.Event()
if "compiling" in {condition!r}:
    call_on_event("numba:run_pass", lambda _: compiling.set())
thread = threading.Thread(target=gather_compiled)
thread.start()
while not ({condition}):
    time.sleep(0.001)
if (pid := os.fork()) == 0:
    signal.alarm(100)
    os._exit(gather_compiled() != [[3, 4]])
print(os.waitpid(pid, 0)[1])
"""
    assert run_python(GATHER + code, NUMBA_CACHE_DIR=str(tmp_path)) == "0"


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_interrupt_inside_llvm_callback_is_raised(tmp_path):
    code = """
import signal
from numba.core.codegen import CPUCodeLibrary
signal.signal(signal.SIGINT, signal.default_int_handler)
original, pending = CPUCodeLibrary._object_compiled_hook, []
def interrupt(cls, *args):
    if pending:
        signal.raise_signal(pending.pop())
    original(*args)
CPUCodeLibrary._object_compiled_hook = classmethod(interrupt)
pending.append(signal.SIGINT)
try:
    gather_compiled()
except KeyboardInterrupt:
    print(gather_compiled(), signal.getsignal(signal.SIGINT) is signal.default_int_handler)
"""
    assert run_python(GATHER + code, NUMBA_CACHE_DIR=str(tmp_path)) == "[[3.0, 4.0]] True"


@pytest.fixture
def run_compile_command(monkeypatch, cache_directory):
    pytest.importorskip("typer")
    from anchorcore.cli import main

    monkeypatch.setattr(cache, "PACKAGE_DIRECTORY", cache_directory)
    monkeypatch.setattr(precompile, "list_loops", lambda: {"double": runtime.Loop(double_value)})

    def run_command(*args):
        with pytest.raises(SystemExit) as exit_info:
            main(["compile", *args])
        return exit_info.value.code

    return run_command


@pytest.mark.parametrize(("args", "file_count"), [([], 1), (["--float64"], 2)])
def test_compile_command_fills_the_cache(run_compile_command, cache_directory, args, file_count):
    assert run_compile_command(*args) == 0
    assert len(list(cache_directory.iterdir())) == file_count
    assert not call_new_loop()


def test_compile_command_reports_unwritable_directory(run_compile_command, monkeypatch, capsys):
    deny_writing(monkeypatch)
    assert run_compile_command() == 2
    assert "NUMBA_CACHE_DIR" in capsys.readouterr().err


def test_compile_command_reports_disabled_compiler(run_compile_command, monkeypatch, capsys):
    monkeypatch.setattr(numba.config, "DISABLE_JIT", 1)
    assert run_compile_command() == 2
    assert "NUMBA_DISABLE_JIT" in capsys.readouterr().err
