"""Runs Python code in a new process, with a timeout."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
TIMEOUT = 120


def start_python(code, **variables):
    """Start `code` with these environment variables, and no forced engine."""
    path = os.pathsep.join([str(ROOT), str(ROOT / "backends")])
    environment = os.environ | {"PYTHONPATH": path, "ANCHORCORE_ENGINE": ""} | variables
    command = [sys.executable, "-c", code]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)


def read_output(process):
    """Wait for `process` to succeed, and return what it printed."""
    try:
        text, _ = process.communicate(timeout=TIMEOUT)
    finally:
        process.kill()
    assert process.returncode == 0
    return text.strip()


def run_python(code, **variables):
    return read_output(start_python(code, **variables))
