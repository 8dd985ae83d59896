"""Helpers that run the command, find programs and wait for conditions."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from kfp_finetune.core.processes import descendants, kill

ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-P", "-m", "kfp_finetune"]


def flags(**settings):
    return [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]


def run_command(*arguments, **options):
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=900, **options)


def read_jsonl(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def wait_until(condition, seconds=180, pause=0.05):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still waiting after {seconds} s"
        time.sleep(pause)
    return value


def alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@contextlib.contextmanager
def descendants_killed(process):
    """End a server that a test has started, with all that it has started itself."""
    try:
        yield process
    finally:
        kill(descendants(process.pid))
        process.kill()
        process.wait()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def program(*names):
    """Find a program on PATH or in .tools/. If it is missing, skip the test, or fail it in CI."""
    path = f"{os.environ['PATH']}{os.pathsep}{ROOT / '.tools' / 'bin'}"
    for name in names:
        if found := shutil.which(name, path=path):
            return found
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{names[0]} is not installed")
