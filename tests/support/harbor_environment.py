"""An environment for Harbor that needs no container: this machine, read-only, with the task's own folders on top."""

import asyncio
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from harbor.environments.base import BaseEnvironment, ExecResult
from harbor.environments.capabilities import EnvironmentCapabilities

OWN = ("app", "logs", "tests", "solution", "installed-agent")


class Bubblewrap(BaseEnvironment):
    capabilities = EnvironmentCapabilities()

    @staticmethod
    def type():
        return "bubblewrap"

    def _validate_definition(self):
        """The task's Dockerfile is not used."""

    async def start(self, force_build):
        self.root = Path(tempfile.mkdtemp())
        for name in (*OWN, "logs/agent", "logs/verifier", "logs/artifacts"):
            (self.root / name).mkdir()

    async def stop(self, delete):
        shutil.rmtree(self.root)

    def _inside(self, path):
        return self.root / str(path).lstrip("/")

    async def upload_file(self, source_path, target_path):
        shutil.copy(source_path, self._inside(target_path))

    async def upload_dir(self, source_dir, target_dir):
        shutil.copytree(source_dir, self._inside(target_dir), dirs_exist_ok=True)

    async def download_file(self, source_path, target_path):
        shutil.copy(self._inside(source_path), target_path)

    async def download_dir(self, source_dir, target_dir):
        shutil.copytree(self._inside(source_dir), target_dir, dirs_exist_ok=True)

    async def exec(self, command, cwd=None, env=None, timeout_sec=None, user=None):
        words = ["bwrap", "--die-with-parent", "--dev", "/dev", "--chdir", cwd or "/app"]
        for name in set(os.listdir("/")) - {*OWN, "dev"}:
            words += ["--ro-bind-try", f"/{name}", f"/{name}"]
        for name in OWN:
            words += ["--bind", self.root / name, f"/{name}"]
        words += ["--tmpfs", "/tmp", "bash", "-c", command]
        options = {"env": os.environ | (env or {}), "timeout": timeout_sec, "stdin": subprocess.DEVNULL}
        done = await asyncio.to_thread(subprocess.run, words, capture_output=True, text=True, **options)
        return ExecResult(stdout=done.stdout, stderr=done.stderr, return_code=done.returncode)
