"""Runs a command under caps on time and memory, and measures it."""

import os
import resource
import subprocess
import sys
import tempfile
from dataclasses import dataclass

CPU_LIMIT_SECONDS = 30


@dataclass
class Run:
    status: int
    stdout: str
    stderr: str
    cpu_seconds: float
    peak_mib: float

    @property
    def succeeded(self) -> bool:
        return self.status == 0


def run(*command: object, cpu_seconds: int = CPU_LIMIT_SECONDS, mib: int | None = None) -> Run:
    """The peak is never below the caller's own size, since the process starts as its copy."""

    def cap() -> None:
        resource.setrlimit(resource.RLIMIT_CPU, (cpu_seconds, cpu_seconds))
        if mib is not None:
            resource.setrlimit(resource.RLIMIT_AS, (mib << 20, mib << 20))

    arguments = [str(part) for part in command]
    with (
        tempfile.TemporaryFile("w+") as stderr,
        subprocess.Popen(
            arguments, stdout=subprocess.PIPE, stderr=stderr, text=True, preexec_fn=cap
        ) as child,
    ):
        stdout = child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
        stderr.seek(0)
        return Run(
            os.waitstatus_to_exitcode(status),
            stdout,
            stderr.read(),
            usage.ru_utime + usage.ru_stime,
            usage.ru_maxrss / 2 ** (20 if sys.platform == "darwin" else 10),
        )
