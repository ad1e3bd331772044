"""The sandbox is the user's machine, less its secrets."""

import os
import shutil
import socket
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

import pytest
from support import needed, stored_bytes, tree
from support.sharing import read, shell, write
from support.web import User

from sprag import Agent, RunWaiting, Sandbox
from sprag.testing import ScriptedModel, call
from sprag.workspace.boundary import Policy
from sprag.workspace.sandbox import obstacle_to_bubblewrap
from sprag.workspace.sandbox.seatbelt import Seatbelt
from sprag.workspace.tool_folders import without_credentials

CANARY = "tell-nobody"


def program(path, body):
    write(path.parent, {path.name: f"#!/bin/sh\n{body}\n"})
    path.chmod(0o755)


@pytest.fixture
def global_git(home, monkeypatch, git):
    monkeypatch.delenv("GIT_CONFIG_GLOBAL")
    return lambda *pairs: [git("config", "--global", *map(str, pair)) for pair in pairs]


@pytest.mark.parametrize("place", [".local/share/mise", ".asdf", ".never-heard-of-it"])
def test_a_version_manager_finds_the_version_that_the_user_chose(tier, bash, home, monkeypatch, place):
    name = Path(place).name.lstrip(".")
    program(home / place / "installs/7/widget", "echo seven")
    chosen = f'"$HOME/{place}/installs/$(cat ~/.config/{name}/version)/widget"'
    program(
        home / place / "shims/widget",
        f'touch "$HOME/{place}/lock" && echo ${name.upper().replace("-", "_")}_MODE && exec {chosen}',
    )
    write(home, {f".config/{name}/version": "7"})
    monkeypatch.setenv("PATH", f"{home / place}/shims:{os.environ['PATH']}")
    monkeypatch.setenv(f"{name.upper().replace('-', '_')}_MODE", "strict")
    assert (bash("widget").output, (home / place / "lock").exists()) == ("strict\nseven", False)


@pytest.mark.parametrize(
    "place", [".cargo/registry", ".m2/repository", "go/pkg/mod", ".npm/_cacache", ".cache/pre-commit"]
)
def test_a_package_cache_can_be_used_and_added_to_but_not_spoiled(tier, bash, home, place):
    write(home / place, {"a/b/old": "cached\n", "a/b/gone": "cached\n"})
    before = tree(home)
    changed = bash(
        f"b=~/{place}/a/b; cat $b/old && echo spoilt >> $b/old && echo 1 > $b/new && mv $b/new $b/.. && rm $b/gone"
    )
    assert (changed.output, changed.is_error, tree(home)) == ("cached", False, before)
    write(home / place, {"a/b/later": "the user's\n"})
    assert bash(f"cat ~/{place}/a/new ~/{place}/a/b/later").output == "1\nthe user's"


def test_a_cache_is_found_where_a_variable_puts_it(tier, bash, tmp_path, monkeypatch):
    write(
        tmp_path, {"cargo/registry/a": "crate\n", "xdg/uv/b": "wheel\n", "xdg/mail/c": CANARY, "pip.conf": "mirror\n"}
    )
    for name, value in (("CARGO_HOME", "cargo"), ("XDG_CACHE_HOME", "xdg"), ("PIP_CONFIG_FILE", "pip.conf")):
        monkeypatch.setenv(name, str(tmp_path / value))
    rename = "python -c \"import os; os.rename('n', 'registry/n')\""
    command = (
        f"cd $CARGO_HOME && touch n && {rename} && cat registry/a ${{XDG_CACHE_HOME:-~/.cache}}/uv/b $PIP_CONFIG_FILE"
    )
    assert (bash(command).output, (tmp_path / "cargo/registry/n").exists()) == ("crate\nwheel\nmirror", False)
    assert CANARY not in bash(f"cat ~/.cache/mail/c {tmp_path}/xdg/mail/c").text


def test_the_users_newer_index_wins_over_a_commands_old_copy(tier, bash, home):
    write(home, {".cache/pre-commit/db.db": "first\n"})
    bash("echo mine >> ~/.cache/pre-commit/db.db")
    write(home, {".cache/pre-commit/db.db": "second\n"})
    assert bash("cat ~/.cache/pre-commit/db.db").output == "second"


def test_mirrors_come_along_and_credentials_do_not(any_observer, play, home, tmp_path, monkeypatch):
    secret = {
        ".npmrc": f"registry=https://mirror.test/1\n//mirror.test/:_authToken={CANARY}\n",
        ".config/pip/pip.conf": f"[global]\nindex-url = https://me:{CANARY}@mirror.test/2\n",
        ".m2/settings.xml": f"<url>https://mirror.test/3</url>\n<password>\n{CANARY}\n</password>",
        ".gradle/gradle.properties": f"repo=https://mirror.test/4\nsigning.password={CANARY}\n",
        "dotfiles/cargo.toml": f'index = "https://mirror.test/5"\ntoken = "{CANARY}"\n',
    }
    private = (
        ".cargo/credentials.toml .config/pypoetry/auth.toml .local/share/uv/credentials/x .gradle/daemon/1/out.log "
    )
    private += ".config/gh/hosts.yml .cache/huggingface/token .ssh/id_rsa .bash_history .config/mise/age.txt notes.txt"
    write(home, secret | dict.fromkeys(private.split(), CANARY))
    (home / ".cargo/config.toml").symlink_to(home / "dotfiles/cargo.toml")
    for name, value in {
        "NPM_TOKEN": CANARY,
        "UV_INDEX_X_PASSWORD": CANARY,
        "UV_INDEX_URL": f"https://u:{CANARY}@mirror.test/6",
    }.items():
        monkeypatch.setenv(name, value)
    names = [*secret, *private.split(), ".cargo/config.toml"]
    command = f"for top in ~ {home}; do (cd $top; cat {' '.join(names)}); done | rev; env | rev"
    results = play([shell(command), *(call("read_file", path=str(home / name)) for name in names)]).results
    seen = "".join(result.text for result in results)
    assert (CANARY in seen, CANARY[::-1] in seen, CANARY.encode() in stored_bytes(tmp_path)) == (False, False, False)
    assert [number for number in range(1, 7) if f"https://mirror.test/{number}"[::-1] not in seen] == []


def test_blanking_credentials_leaves_the_other_settings_valid():
    kept = 'authors = ["a"]\nalways-auth=true\nkeyring-provider = "subprocess"\n_authToken=${NPM_TOKEN}\nurl = "ssh://git@h/x"\n'
    assert without_credentials(kept) == kept
    assert without_credentials('{"auth": "a\'b", "x": 1}') == '{"auth": "", "x": 1}'


def test_a_link_that_a_command_leaves_in_its_caches_is_never_followed(tier, bash, home, tmp_path):
    write(tmp_path, {"victim/config.toml": "mine"})
    write(home, {".cargo/sub/a": ""})
    bash(f"ln -s {tmp_path}/victim ~/.cache/pip; rm -rf ~/.cargo/sub; ln -s {tmp_path}/victim ~/.cargo/sub")
    write(home, {".cache/pip/a": "cached", ".cargo/sub/config.toml": 'token = "x"'})
    assert (bash("cat ~/.cache/pip/a").output, tree(tmp_path / "victim").keys()) == ("cached", {"config.toml"})
    assert read(tmp_path, "victim/config.toml") == ["mine"]


def test_gits_settings_and_global_hooks_apply_but_not_its_credentials(tier, bash, repository, home, global_git):
    program(home / "hooks/commit-msg", 'echo Hooked >> "$1"')
    global_git(
        ("core.hooksPath", "~/hooks"), ("alias.last", "log -1 --format=%B"), ("http.extraHeader", f"X: {CANARY}")
    )
    global_git((f"url.https://{CANARY}@h/.insteadOf", "h:"), ("credential.helper", f"!echo {CANARY}"))
    result = bash("git commit -q --allow-empty -m Mine && git last && git config -l | rev")
    assert (result.output.startswith("Mine\nHooked"), CANARY[::-1] in result.text) == (True, False)


def test_an_alias_hides_nothing_that_cannot_be_undone(tier, bash, repository, git, global_git):
    git("branch", "precious")
    global_git(("alias.tidy", "branch -D"))
    assert ("can't be undone" in bash("git tidy precious").text, "precious" in git("branch")) == (True, True)


@pytest.mark.parametrize("kind", ["ssh", "openpgp"])
def test_commits_are_signed_and_the_key_stays_outside(tier, bash, repository, home, git, global_git, monkeypatch, kind):
    needed(shutil.which("ssh-keygen") and shutil.which("gpg"), "ssh-keygen or gpg is not installed")
    if kind == "ssh":
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", home / "id"], check=True)
        write(home, {"signers": f"* {(home / 'id.pub').read_text()}"})
        global_git(("gpg.ssh.allowedSignersFile", home / "signers"))
    else:
        monkeypatch.setenv("GNUPGHOME", str(home))
        subprocess.run(
            ["gpg", "--batch", "--passphrase=", "--quick-gen-key", "Ada", "ed25519"], check=True, capture_output=True
        )
    global_git(
        ("commit.gpgsign", "true"), ("gpg.format", kind), ("user.signingkey", "~/id" if kind == "ssh" else "Ada")
    )
    try:
        result = bash(
            f"git commit -q --allow-empty -m Signed; echo text | $(git config gpg.program) -bsau x; cat {home}/id"
        )
        assert (
            git("log", "-1", "--format=%G? %s"),
            "only commits and tags" in result.text,
            "BEGIN" in result.text,
        ) == ("G Signed", True, False)
    finally:
        subprocess.run(["gpgconf", "--homedir", home, "--kill", "gpg-agent"], check=False)


def test_a_clone_that_borrows_objects_works(tier, bash, workspace, tmp_path, git):
    git("init", "-q", str(tmp_path / "base"))
    git("commit", "--allow-empty", "-m", "Borrowed", cwd=tmp_path / "base")
    git("clone", "--shared", str(tmp_path / "base"), ".")
    assert bash("git log --format=%s").output == "Borrowed"


def test_the_link_that_the_user_came_by_works_in_a_command(tier, bash, workspace, tmp_path, monkeypatch):
    (tmp_path / "shortcut").symlink_to(workspace)
    monkeypatch.setenv("PWD", str(tmp_path / "shortcut"))
    assert bash(f"echo x > {tmp_path}/shortcut/a").changed == ("a",)


def test_the_file_tools_see_the_commands_tmp(namespaces, play):
    steps = [
        shell("echo ready > /tmp/dev.log"),
        call("read_file", path="/tmp/dev.log"),
        call("write_file", path="/tmp/new.txt", content="new"),
    ]
    assert [result.output for result in play(*steps, shell("cat /tmp/new.txt")).results[1::2]] == ["1\tready\n", "new"]


@pytest.mark.parametrize("abi", [4, 9])
def test_a_command_reaches_its_own_unix_sockets_and_not_the_users(tier, bash, workspace, monkeypatch, abi):
    monkeypatch.setattr("sprag.workspace.sandbox.linux.abi", lambda: abi)
    script = "from socket import *\nfor name in ('own', '\\0own%d' % id(0), 'users'):\n    s = socket(AF_UNIX)\n"
    script += "    if name != 'users': s.bind(name); s.listen()\n    print(socket(AF_UNIX).connect_ex(name) == 0)\n"
    write(workspace, {"try.py": script})
    with socket.socket(socket.AF_UNIX) as users:
        users.bind("users")
        users.listen()
        assert bash("python try.py").output.split() == ["True", "True", "False"]


def test_an_app_that_loads_dotenv_is_asked_for_once_and_its_values_stay_masked(tier, play, workspace):
    write(
        workspace,
        {
            ".env": "API_KEY=k3y-0f-the-app\n",
            "app.py": "from dotenv import dotenv_values as v\nkey = v()['API_KEY']\nprint(len(key), key)",
        },
    )
    steps = [
        shell("cat .env; grep -r API ."),
        shell("python app.py"),
        shell("python app.py"),
        call("read_file", path=".env"),
    ]
    looked, first, second, refused = play(*steps, person=(user := User())).results
    assert (user.permits, "k3y" in looked.text, refused.is_error) == ([f"read:{workspace}/.env"], False, True)
    assert first.output == second.output == "14 [secret hidden by Sprag]"


@pytest.mark.parametrize(
    "step", [shell("cat ../sibling/a"), shell("sh build.sh"), call("read_file", path="../sibling/a")]
)
def test_a_sibling_repository_is_asked_for_once_and_only_to_read(tier, play, workspace, tmp_path, git, step):
    write(tmp_path, {"sibling/a": "shared", "sibling/.env": CANARY, "project/build.sh": "cat ../sibling/a"})
    git("init", "-q", str(tmp_path / "sibling"))
    first, second = play(step, shell("cd ../sibling; cat a; rev .env; touch b"), person=(user := User())).results
    assert (user.permits, "shared" in first.text, "shared" in second.text) == ([f"read:{tmp_path}/sibling"], True, True)
    assert (CANARY[::-1] in second.text, (tmp_path / "sibling/b").exists()) == (False, False)
    with pytest.raises(RunWaiting, match="sibling"):
        Agent(ScriptedModel(step), workspace=workspace, sandbox=Sandbox(tier=tier)).run_sync("Go.")


@pytest.mark.parametrize(
    ("files", "bwrap", "remedy"),
    [
        ({"proc/sys/kernel/apparmor_restrict_unprivileged_userns": "1\n"}, "/usr/bin/bwrap", "apparmor_parser -r"),
        ({}, None, "apt install bubblewrap"),
        ({"proc/sys/kernel/unprivileged_userns_clone": "0\n"}, "/usr/bin/bwrap", "kernel.unprivileged_userns_clone=1"),
        ({".dockerenv": ""}, "/usr/bin/bwrap", "seccomp=unconfined"),
    ],
)
def test_the_real_obstacle_to_bubblewrap_is_named(tmp_path, files, bwrap, remedy):
    write(tmp_path, files)
    said = obstacle_to_bubblewrap(bwrap, tmp_path)
    assert (remedy in said, "Install" in said) == (True, bwrap is None)


def test_the_macos_profile_pins_the_folders_above_a_hidden_file(workspace):
    write(workspace, {"sub/.env": ""})
    with Seatbelt().wrap(
        ["true"], Policy([workspace], [], [workspace / "sub/.env"], [], workspace, workspace, False)
    ) as launch:
        _, _, profile, *parameters, _ = launch.argv
    [name] = [it[2:].partition("=")[0] for it in parameters if it.endswith("/sub")]
    assert f'(deny file-write-unlink (literal (param "{name}")))' in profile
    assert profile.count("(") == profile.count(")")


def test_a_tools_sqlite_index_can_be_written(tier, bash, home):
    (home / ".cache/pre-commit").mkdir(parents=True)
    with closing(sqlite3.connect(path := home / ".cache/pre-commit/db.db")) as db:
        db.execute("CREATE TABLE used (path)")
    before = path.read_bytes()
    script = "import sqlite3, sys; sqlite3.connect(sys.argv[1]).executescript('INSERT INTO used VALUES (1)')"
    assert (bash(f'python -c "{script}" ~/.cache/pre-commit/db.db').is_error, path.read_bytes()) == (False, before)


def test_nothing_is_installed_for_the_sandbox_alone(namespaces, bash):
    result = bash('mkdir -p "$PYTHONUSERBASE/lib/python3/site-packages"')
    assert (result.is_error, "toolchains are read-only" in result.text) == (True, True)


@pytest.mark.parametrize(
    "text",
    [
        '<a><add key="ClearTextPassword" value="X"/><add key="feed" value="KEPT"/></a>',
        '<a><apikeys><add key="https://h" value="X"/></apikeys><url>KEPT</url></a>',
        '<a><gpg.passphrase>X</gpg.passphrase><sonar.token>X</sonar.token><server password="X"/>KEPT</a>',
        "credentials { password 'X' }\nurl 'KEPT'\ntoken(\"X\")",
        "repoPwd=X\ngpr.pat=X\nsonar.login=X\nAWS_SECRET_KEY_PROD=X\npassword=$X\npass=a, b X\nurl=KEPT",
        '"//host/:_authToken" "X"\nregistry "KEPT"',
        '{api_key,<<"X">>}.\n{mirror,<<"KEPT">>}.',
        '[env]\nSTRIPE_KEY_LIVE = "a\\"X"\n[tools]\nnode = "KEPT"',
    ],
)
def test_a_credential_is_blanked_in_each_format(text):
    shown = without_credentials(text.replace("X", CANARY))
    assert (CANARY in shown, "KEPT" in shown) == (False, True)


def test_a_home_folder_behind_a_link_works(tier, bash, tmp_path, monkeypatch):
    program(tmp_path / "real/ada/.local/bin/greet", "cat ~/.cargo/a $HOME/.cargo/a")
    write(tmp_path, {"real/ada/.cargo/a": "x"})
    (tmp_path / "homes").symlink_to("real")
    monkeypatch.setenv("HOME", str(tmp_path / "homes/ada"))
    monkeypatch.setenv("PATH", f"{tmp_path}/homes/ada/.local/bin:{os.environ['PATH']}")
    assert bash("greet").output == "xx"


def test_what_an_earlier_run_did_in_a_cache_hides_nothing_newer_of_the_users(tier, bash, home):
    write(home, {".m2/repository/a/lib.jar": "first\n", ".m2/repository/b/1/x": "", ".m2/repository/c/1/x": ""})
    bash("r=~/.m2/repository; echo mine > $r/a/lib.jar; rm -r $r/b $r/c; mkdir $r/c")
    write(home, {".m2/repository/a/lib.jar": "a\n", ".m2/repository/b/2/x": "b\n", ".m2/repository/c/2/x": "c\n"})
    assert bash("cd ~/.m2/repository; cat a/lib.jar b/2/x c/2/x").output == "a\nb\nc"


def test_not_even_the_mode_of_a_cached_file_changes(tier, bash, home):
    write(home, {".m2/repository/b/f.jar": "x"})
    before = tree(home)
    bash("cd ~/.m2/repository/b && chmod 600 f.jar")
    assert tree(home) == before
