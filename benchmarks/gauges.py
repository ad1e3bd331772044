"""What a process has used, read from outside so that no measured program holds code for it. Linux only."""

import os
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple


def cpu_seconds(pid):
    return time.clock_gettime(~pid << 3 | 2)  # Linux's id for a process's CPU clock


def family_cpu_seconds(pid):
    """With its children, living and dead, since PostgreSQL has a process for each connection."""
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:15]
    return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK") + sum(map(family_cpu_seconds, children))


def peak_megabytes(pid):
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


class Finished(NamedTuple):
    cpu_seconds: float
    peak_megabytes: float
    output: bytes


def finished(*command, stdin=b"", **options):
    """Run a command to its end."""
    with tempfile.TemporaryFile() as given, tempfile.TemporaryFile() as printed:
        given.write(stdin)
        given.seek(0)
        process = subprocess.Popen(command, stdin=given, stdout=printed, **options)
        _, status, used = os.wait4(process.pid, 0)
        assert status == 0, command
        printed.seek(0)
        return Finished(used.ru_utime + used.ru_stime, used.ru_maxrss / 1024, printed.read())
