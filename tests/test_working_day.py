"""Two whole tasks with default settings and a scripted model, offline.

The package hosts are names behind the user's own proxy, and the git remote is on loopback.
"""

import hashlib
import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
import zipfile

from cluster import free_port
from PIL import Image
from support import needed
from support.sharing import shell, write
from support.web import User, git_remote, web_server

from sprag.journal import SqliteJournal
from sprag.project import load_agent
from sprag.testing import ScriptedModel, call

WHEEL = "shout-1.0-py3-none-any.whl"
# Like pre-commit, the hook finds its environment through an index in the user's cache, which it locks.
PRE_COMMIT = """#!/bin/sh
store=${XDG_CACHE_HOME:-$HOME/.cache}/pre-commit
touch "$store/.lock" && exec "$(cat "$store/db.db")"
"""
DEV_SERVER = """const fs = require("fs");
require("http").createServer((_, response) => response.end(fs.readFileSync("index.html")))
  .listen(process.argv[2], "localhost", () => console.log("Local: ready"));
"""


def work(*steps):
    model, user = ScriptedModel(*steps, "Done."), User()
    load_agent(model=model, person=user).run_sync("Do the day's work.")
    assert [result.text for result in model.results if result.is_error] == []
    return model, user


def wheel():
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("shout.py", "def shout(text): return text.upper()")
        archive.writestr("shout-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: shout\nVersion: 1.0\n")
        archive.writestr("shout-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr("shout-1.0.dist-info/RECORD", "")
    return file.getvalue()


def tarball():
    files = {"package.json": '{"name": "serve-it", "version": "1.0.0", "bin": {"serve-it": "cli.js"}}'}
    files["cli.js"] = f"#!/usr/bin/env node\n{DEV_SERVER}"
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w:gz") as archive:
        for name, text in files.items():
            (entry := tarfile.TarInfo(f"package/{name}")).size = len(text)
            archive.addfile(entry, io.BytesIO(text.encode()))
    return file.getvalue()


def test_a_python_package_gets_a_dependency_and_is_tested_committed_and_pushed(
    internet, repository, commit, git, home, tmp_path, monkeypatch
):
    listing = (200, {"Content-Type": "text/html"}, f'<a href="http://files.test/{WHEEL}">{WHEEL}</a>'.encode())
    internet.answer = lambda request, _: (200, {}, wheel()) if request.path.endswith(WHEEL) else listing
    settings = "[global]\nindex-url = http://index.test/simple\ntrusted-host = index.test files.test\n"
    settings += "disable-pip-version-check = 1"
    write(home, {".config/pip/pip.conf": settings, ".cache/pre-commit/db.db": f"{home}/.cache/pre-commit/repo1/check"})
    write(home, {".cache/pre-commit/repo1/check": "#!/bin/sh\necho Hook passed"})
    tests = '[[hooks]]\nname = "tests"\non = "before_stop"\nrun = ".venv/bin/python -m tests.test_greet"'
    commit(
        "Code",
        **{
            "src/greet/__init__.py": "def greet():\n    return 'hi'\n",
            "pyproject.toml": "[project]\ndependencies = []\n",
        },
    )
    commit(
        "Tests",
        **{
            "tests/test_greet.py": "import greet\nassert greet.greet() == 'hi'\n",
            "sprag.toml": tests,
            ".gitignore": ".venv",
        },
    )
    write(repository, {".git/hooks/pre-commit": PRE_COMMIT})
    for path in (repository / ".git/hooks/pre-commit", home / ".cache/pre-commit/repo1/check"):
        path.chmod(0o755)
    subprocess.run([sys.executable, "-m", "venv", ".venv"], check=True)
    write(next(repository.glob(".venv/lib/*/site-packages")), {"greet.pth": f"{repository}/src"})
    git("init", "-q", "--bare", str(tmp_path / "remote.git"))

    with web_server(git_remote(tmp_path, "ada:a-long-password")) as remote:
        write(home, {".git-credentials": f"http://ada:a-long-password@127.0.0.1%3a{remote.port}\n"})
        monkeypatch.delenv("GIT_CONFIG_GLOBAL")
        git("config", "--global", "credential.helper", "store")
        git("remote", "add", "origin", f"http://127.0.0.1:{remote.port}/remote.git")
        model, user = work(
            shell(".venv/bin/pip install shout"),
            [
                call("edit_file", path="pyproject.toml", old="[]", new='["shout"]'),
                call(
                    "write_file",
                    path="src/greet/__init__.py",
                    content="from shout import *\ngreet = lambda: shout('hi')\n",
                ),
                call("edit_file", path="tests/test_greet.py", old="'hi'", new="'HI'"),
            ],
            shell(".venv/bin/python tests/test_greet.py"),
            shell("git commit -am Shout"),
            call("run_bash", command="git push -u origin main", outside=True),
        )
    assert [asked.permits or asked.input["command"] for asked in user.asked] == [
        ("host:index.test",),
        ("host:files.test",),
        "git push -u origin main",
    ]
    assert ("Hook passed" in model.results[-2].text, git("status", "-sb")) == (True, "## main...origin/main")
    assert git("log", "-1", "--format=%s", "main", cwd=tmp_path / "remote.git") == "Shout"


def test_a_web_app_is_installed_served_seen_and_edited(internet, repository, commit, home):
    chromium = needed(shutil.which("npm") and shutil.which("chromium"), "npm or Chromium is not installed")
    package, port = tarball(), free_port()
    version = {"name": "serve-it", "version": "1.0.0", "bin": {"serve-it": "cli.js"}}
    version["dist"] = {"tarball": "http://registry.test/a.tgz", "shasum": hashlib.sha1(package).hexdigest()}
    listing = json.dumps(
        {"name": "serve-it", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": version}}
    ).encode()
    internet.answer = lambda request, _: (200, {}, package if request.path.endswith(".tgz") else listing)
    write(home, {".npmrc": "registry=http://registry.test/\naudit=false\nupdate-notifier=false\n"})
    manifest = {"scripts": {"dev": f"serve-it {port}"}, "devDependencies": {"serve-it": "1.0.0"}}
    page = '<!doctype html><body style="background: red">'
    commit("App", **{"package.json": json.dumps(manifest), "index.html": page, ".gitignore": "node_modules"})

    options = "--headless --disable-gpu --no-first-run --disable-background-networking --window-size=400,300"
    as_root = "--no-sandbox" if os.geteuid() == 0 else ""
    look = [
        shell(f"{chromium} {options} {as_root} --screenshot=/tmp/page.png http://localhost:{port}"),
        call("read_file", path="/tmp/page.png"),
    ]
    model, user = work(
        shell("npm install"),
        [call("run_bash", command="npm run dev", background=True), call("job", id=1, until="ready")],
        look,
        call("edit_file", path="index.html", old="red", new="blue"),
        look,
    )
    blobs = [part.blob for result in model.results for part in result.media]
    colours = [Image.open(io.BytesIO(SqliteJournal().load(blobs)[blob])).getpixel((50, 50))[:3] for blob in blobs]
    assert (colours, len(user.asked), user.permits) == ([(255, 0, 0), (0, 0, 255)], 1, ["host:registry.test"])
