"""`make cluster`: PostgreSQL, Temporal's dev server, a server and two workers, on loopback, until Ctrl-C.

Arguments are passed to the server and the workers, as in `--agent module:name`. The tests use these classes too.
"""

import glob
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

TEMPORAL_HOME = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "sprag-temporal"
REMEDIES = {
    "pg_ctl": "PostgreSQL is missing. On Debian or Ubuntu: sudo apt-get install postgresql",
    "temporal": f"Temporal is missing. Run: micromamba create -p {TEMPORAL_HOME} -c conda-forge temporalio-cli",
}


def program(name):
    folders = [
        os.environ["PATH"],
        *sorted(glob.glob("/usr/lib/postgresql/*/bin"), reverse=True),
        f"{TEMPORAL_HOME}/bin",
    ]
    return shutil.which(name, path=os.pathsep.join(folders))


def missing():
    return [remedy for name, remedy in REMEDIES.items() if not program(name)]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def stop(process):
    process.send_signal(signal.SIGCONT)
    process.terminate()
    try:
        process.wait(40)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


class Postgres:
    """A throwaway server. PostgreSQL refuses to run as root, so root runs it as nobody."""

    def __enter__(self):
        self.folder, self.port, password = (
            Path(tempfile.mkdtemp(prefix="sprag-postgres-")),
            free_port(),
            secrets.token_hex(12),
        )
        self.url = f"postgresql://sprag:{password}@127.0.0.1:{self.port}/postgres"
        self._user = {"user": "nobody", "extra_groups": []} if os.geteuid() == 0 else {}
        (self.folder / "password").write_text(password)
        if self._user:
            shutil.chown(self.folder, "nobody")
        self._control("init", "-o", f"-U sprag -A scram-sha-256 --pwfile={self.folder}/password -E UTF8 --no-sync")
        self.start()
        return self

    def _control(self, *args):
        command = [program("pg_ctl"), "-D", self.folder / "data", "-w", *args]
        subprocess.run(command, cwd=self.folder, check=True, stdout=subprocess.DEVNULL, **self._user)

    def start(self):
        self._control("start", "-l", self.folder / "log", "-o", f"-h 127.0.0.1 -p {self.port} -k {self.folder}")

    def crash(self):
        """End it with no checkpoint, so that it must recover when it starts."""
        self._control("stop", "-m", "immediate")

    def __exit__(self, *_):
        self.crash()
        shutil.rmtree(self.folder)


class Temporal:
    def __enter__(self):
        port = free_port()
        self.address = f"127.0.0.1:{port}"
        command = [program("temporal"), "server", "start-dev", "--headless", "--ip", "127.0.0.1", "--port", str(port)]
        self.process = subprocess.Popen(
            [*command, "--log-level", "never"], stdout=subprocess.DEVNULL, start_new_session=True
        )
        ready = [program("temporal"), "operator", "namespace", "describe", "-n", "default", "--address", self.address]
        deadline = time.monotonic() + 60
        while subprocess.run(ready, capture_output=True).returncode:
            if time.monotonic() > deadline or self.process.poll() is not None:
                stop(self.process)
                sys.exit("Temporal's dev server didn't start.")
            time.sleep(0.2)
        return self

    def __exit__(self, *_):
        stop(self.process)


def main():
    if remedies := missing():
        sys.exit("\n".join(remedies))
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), ExitStack() as running:
        postgres, temporal = running.enter_context(Postgres()), running.enter_context(Temporal())
        homes = running.enter_context(tempfile.TemporaryDirectory(prefix="sprag-cluster-"))
        print(f"PostgreSQL is on port {postgres.port}, Temporal on {temporal.address}. Ctrl-C deletes their data.")
        processes = []
        for number, command in enumerate([["worker"], ["worker"], ["serve", "--port", os.environ.get("PORT", "8765")]]):
            environment = os.environ | {"SPRAG_JOURNAL": postgres.url, "SPRAG_HOME": f"{homes}/{number}"}
            argv = [sys.executable, "-m", "sprag", *command, "--temporal", temporal.address, *sys.argv[1:]]
            processes.append(subprocess.Popen(argv, env=environment, start_new_session=True))
            running.callback(stop, processes[-1])
        while all(process.poll() is None for process in processes):
            time.sleep(0.5)
        sys.exit("A server or a worker has ended, so the cluster stops.")


if __name__ == "__main__":
    main()
