import json
import random
import re
import string

import pytest
from support import stored_bytes
from support.sharing import read, shell, write

from sprag.agent import default_layers
from sprag.checks.claude.settings import ClaudeSettings
from sprag.project import Project, load_agent
from sprag.testing import ScriptedModel, call
from sprag.util.text import MASK, Secrets


def noise(length, alphabet=string.ascii_letters + string.digits):
    return "".join(random.Random(length).choices(alphabet, k=length))


BODY = noise(64)
PRIVATE_KEY = f"-----BEGIN PRIVATE KEY-----\n{BODY}\n{noise(63)}A\nQUJD\n-----END PRIVATE KEY-----\n"


@pytest.mark.parametrize(
    ("secret", "text"),
    [
        (noise(36), "token: ghp_{}"),
        (noise(20), "see glpat-{} there"),
        (noise(24), "stripe.key = 'sk_live_{}'"),
        (noise(35), "?key=AIza{}"),
        (noise(14), "postgres://app:{}@db/x"),
        (noise(30), "https://{}@git.example.com/a.git"),
        (noise(40), "extraheader = AUTHORIZATION: basic {}"),
        (noise(32), "GET /a?page=2&access_token={} 200"),
        (noise(33), "{'Authorization': 'Bearer {}'}"),
        (noise(34), "x-api-key: {}"),
        ("CorrectHorseBattery", "postgres://app:{}@db/x"),
        (BODY, PRIVATE_KEY),
        (BODY, "".join(f"  12\t+{line}\n" for line in PRIVATE_KEY.splitlines())),
        (BODY, PRIVATE_KEY.partition("\n")[2]),
        (BODY, json.dumps({"private_key": PRIVATE_KEY})),
    ],
)
def test_a_credential_is_masked_by_its_shape(secret, text):
    masked = Secrets().mask(text.replace("{}", secret))
    assert (secret in masked, MASK in masked) == (False, True)


def test_ordinary_code_is_left_alone(play, workspace, monkeypatch):
    monkeypatch.setenv("SESSION_KEY_PREFIX", "request")
    settings = "CACHE_KEY_PREFIX=session\nTOKEN_LOCATION=headers\nDB_NAME=shop2024\n"
    settings += "DB_PASSWORD=bookshop\nSORT_KEY=created_at\n"
    code = (
        "from bookshop import shop2024\nuser = session.get(request.headers['id']).created_at\n"
        "url = f'postgres://{user}:{password1}@db'\nif text.startswith('-----BEGIN PRIVATE KEY-----'):\n"
        f"    api_key = load_key_for_version2_of_the_service(sha='{noise(40, string.hexdigits.lower())}')\n"
    )
    settings += "BUCKET=myapp2024uploads\nKEY_BACKEND=cache.backends.LocMemCache2\n"
    code += "myapp2024uploads, cache.backends.LocMemCache2, docker://alpine:3.18.4-r0@sha256:ab\n"
    code += "http://localhost:3000?email=bob@example.com, AbstractSingletonProxyFactoryBean\n"
    write(workspace, {".env": settings, "app.py": code})
    assert re.sub(r"(?m)^\d\t", "", play(call("read_file", path="app.py")).results[0].text) == code


def test_keys_credential_files_and_remotes_stay_in(play, repository, git, tier, tmp_path):
    files = {".env": f"A={noise(31)}\n", "certs/deploy.pem": PRIVATE_KEY, ".aws/credentials": f"secret = {noise(32)}\n"}
    write(repository, files | {"certs/public.pem": "-----BEGIN CERTIFICATE-----\n"})
    git("remote", "add", "origin", "https://me:opensesame@git.example.com/a.git")
    reading = [f"{program} {' '.join(files)}" for program in ("cat", "cut -c1-20", "rev", "base64")]
    results = play(
        [*map(shell, reading), shell("git remote -v; git add -A; git status -s; cat certs/public.pem")]
    ).results
    seen = "".join(result.text for result in results).encode() + stored_bytes(tmp_path)
    leaks = [part for text in (noise(31), BODY, noise(32), "opensesame") for part in (text[:9], text[:9][::-1])]
    assert [leak for leak in leaks if leak.encode() in seen] == []
    assert ("CERTIFICATE" in results[-1].text, git("ls-files").split()) == (True, ["README.md", "certs/public.pem"])


def under(workspace, file=".claude/settings.json", **permissions):
    write(workspace, {file: json.dumps({"permissions": permissions})})
    return {"layers": default_layers(claude=ClaudeSettings.load(workspace))}


@pytest.mark.parametrize("is_tracked", [False, True])
@pytest.mark.parametrize("rule", ["./private/**", "/private", "private/**", "*.txt", "/{root}/private/*"])
def test_a_denied_read_is_denied_to_file_tools_and_the_shell(play, repository, git, commit, tier, rule, is_tracked):
    files = {"private/k.txt": "CANARY"}
    commit("Private", **files) if is_tracked else write(repository, files)
    (repository / "link").symlink_to("private/k.txt")
    steps = [
        call("read_file", path="link"),
        shell("git show HEAD:private/k.txt; cat ./p*/k.txt"),
        shell("grep -r CAN . ; cat p*/*; git grep CAN; git log -p"),
    ]
    results = play(
        [*steps, shell("git status -s")], **under(repository, deny=[f"Read({rule.format(root=repository)})"])
    ).results
    assert ["CANARY" in result.text for result in results] == [False] * 4
    assert ("permissions.deny" in results[0].text, " D " in results[-1].text) == (True, False)


def test_denied_commands_and_edits_are_denied(play, workspace, any_observer):
    write(workspace, {"keep": "x", "db/schema.sql": "x"})
    lines = ["rm keep", "cd . && env /bin/rm -f keep", "kubectl -n a get pods", "find db -type f | xargs sed -i s/x/y/"]
    steps = [*map(shell, lines), call("write_file", path="db/new.sql", content="y"), shell("rmdir --version; cat db/*")]
    results = play(steps, **under(workspace, deny=["Bash(rm:*)", "Bash(kubectl get *)", "Edit(/db/**)"])).results
    assert [result.is_error for result in results] == [True] * 5 + [False]
    assert read(workspace, "keep", "db/schema.sql", "db/new.sql") == ["x", "x", None]


@pytest.mark.parametrize("approve", [False, True])
def test_the_users_own_ask_rules_ask(play, workspace, tmp_path, tier, approve):
    write(workspace, {"notes/a": "CANARY"})
    options = under(
        workspace, tmp_path / "nobody-home/.claude/settings.json", ask=["Read(notes/**)", "Bash(make *)", "Edit(out)"]
    )
    steps = [call("read_file", path="notes/a"), shell("cat notes/a"), shell("make -v; true"), shell("echo x > out")]
    results = play(steps, person=lambda asked: approve, **options).results
    assert ([result.denied for result in results], read(workspace, "out")) == (
        [not approve] * 4,
        ["x\n" if approve else None],
    )
    assert ["CANARY" in result.text for result in results[:2]] == [approve] * 2


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("config/master.key", "{}"),
        (".streamlit/secrets.toml", 'password = "{}"'),
        (".dev.vars", "API_TOKEN={}"),
        ("terraform.tfvars", 'db_password = "{}"'),
        (".yarnrc.yml", "npmAuthToken: {}"),
        ("accessKeys.csv", "Access key ID,Secret access key\nA,{}"),
    ],
)
def test_a_credential_file_is_known_by_its_name_and_content(play, workspace, name, text):
    write(workspace, {name: text.format(f"a1{noise(18)}")})
    results = play(call("read_file", path=name), shell(f"cat {name}")).results
    assert [result.is_error for result in results] == [True, True]


def test_rules_of_a_subfolder_and_without_a_path_hold_and_refuse_nothing_harmless(workspace, repository, tier):
    write(workspace, {"pkg/data/a.csv": "CANARY", "pkg/build/x": ""})
    under(workspace, "pkg/.claude/settings.json", deny=["Read(./data/*.{csv,json})", "Read(./build)", "Edit"])
    model = ScriptedModel([shell("cat data/*"), shell("touch new"), shell("echo build; test -n build")], "Done.")
    load_agent(Project.find(workspace / "pkg"), model=model).run_sync("Go.")
    assert ([result.is_error for result in model.results], read(workspace, "pkg/new")) == ([True, True, False], [None])
