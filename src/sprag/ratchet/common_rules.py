"""Guards for the commonest lines that have only one reading, drafted with no model. In doubt, a line gets none."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import PurePath
from typing import Any

from sprag.ratchet.instructions import Line

_CODE = r"`[^`]+`"
_CODES = rf"(?P<codes>{_CODE}(?:(?:,? (?:and then|and|or|then)|,| ?/) ?{_CODE})*)"
_NEVER = r"(?:you )?(?:never(?: ever)?|do not|don't|(?:must|should) (?:not|never))"
_UNASKED = (
    r"(?P<unasked>,? (?:unless|without|until) (?:\w+ ){0,4}?"
    r"(?:ask|request|instruct|told|prompt|approv|permission|direct|confirm|consent)[\w ']{0,25})"
)
_END = (
    r"(?:$|,? ?(?:[-\u2013—] |—|\(|; |, |: )?"
    r"(?:because|since|as (?:it|they|this)|it|they|this|these|use|instead|always|prefer)\b)"
)
_INSTEAD = r"(?=(?: ?[\u2013—]| -|;) .* instead$)"
_FOLDER = r"`(?P<folder>\w[\w./-]*/)`"
_TAKES_BACK = re.compile(
    r"(?i)\b(except|exempt|unless|however|allowed|may\b|okay|fine|best effort|skip|if (\w+ ){1,3}(fail|can))"
)
_HEDGE = re.compile(
    r"\b(if(?! you skip)|when|whenever|unless|except|only|optional(ly)?|consider|prefer(ably|red)?|ideally|where"
    r"|possible|relevant|affected|touched|appropriate|applicable|needed|necessary|such as|like|either|may|might|can"
    r"|could|recommended|encouraged|welcome|automatically|major|large|significant|releas\w+|hooks?|not required"
    r"|(?<!you )skip|generally|mostly|best effort|emojis?|gitmoji|tickets?)\b|e\.g\.",
    re.IGNORECASE,
)
_NARROWING_CONTEXT = re.compile(
    r"(?i)\b(if|when(?! (writing |making )?commit)|optional|releas\w+|examples?|migrat\w+|troubleshoot\w*|humans?|only"
    r"|old|obsolete|deprecated|legacy|no longer|previous\w*|histor\w+)\b"
)
_NEGATING_CONTEXT = re.compile(
    r"(?i)\b(not|don.?ts?|never|avoid|anti-?patterns?|bad|wrong|mistakes|pitfalls|forbidden)\b"
)
_SCRIPTS = ["*.js", "*.jsx", "*.mjs", "*.cjs", "*.ts", "*.tsx", "*.vue", "*.svelte"]
_NOT_PROSE = ["*", "!*.md", "!*.mdx", "!*.rst", "!*.txt"]
_SOURCES = {
    r"npm|pnpm|yarn|bun|deno|tsc|eslint|prettier|vitest|jest|biome": _SCRIPTS,
    r"cargo": ["*.rs"],
    r"go|gofmt|golangci-lint": ["*.go"],
    r"pytest|ruff|mypy|pyright|black|isort|flake8|pylint|tox|nox|poe|hatch": ["*.py"],
    r"mvnw?|gradlew?": ["*.java", "*.kt", "*.scala", "*.groovy"],
    r"dotnet": ["*.cs", "*.fs"],
    r"composer|phpunit": ["*.php"],
    r"rake|rspec|rubocop": ["*.rb"],
    r"mix": ["*.ex", "*.exs"],
    r"swift|swiftlint": ["*.swift"],
    r"dart|flutter": ["*.dart"],
    r"terraform": ["*.tf"],
    r"make|just|task|mise|pre-commit|.*\.sh": _NOT_PROSE,
}
_TAKE_A_VERB = (
    r"npm|pnpm|yarn|bun|deno|cargo|go|poe|hatch|mvnw?|gradlew?|dotnet|composer|rake|mix|swift|dart|flutter|terraform"
    r"|make|just|task|mise|ruff"
)
_LAUNCHER = r"^(?:(?:uv|poetry|pdm|pipenv) run |python3? -m |[nb]u?[pn]x |uvx |(?:bundle|pnpm) exec |bash |sh )+"
_WORK = r"(?: (?:any |your |the )?(?:changes|code|work))?"
_COMMIT, _PUSH, _STOP = ("commit", r"^git commit\b"), ("push", r"^git push\b"), ("stop", "stop")
_PR = ("pr", r"^gh pr create\b")
_MOMENTS = {
    rf"before (?:every |each |any |a |you |making a |creating a )?commit(?:s|ting)?{_WORK}": _COMMIT,
    rf"before (?:every |each |any |a |you )?push(?:es|ing)?{_WORK}": _PUSH,
    r"before (?:(?:open|creat|mak|submitt|rais|send)ing )?(?:an? |the |any |your )?(?:PR|pull request)s?": _PR,
    rf"before (?:submitting{_WORK}|requesting (?:a )?review)": _PR,
    r"before (?:you )?(?:finish|complet)(?:e|ing)?(?: (?:an? |the |any |your )?(?:task|work|turn))?": _STOP,
    r"after (?:making |every |each |any |all )+(?:code )?(?:changes?|edits?|modifications?)": _STOP,
}
_MANAGERS = [("npm", "pnpm", "yarn", "bun"), ("pip", "uv", "poetry", "pipenv")]
# All of a line up to a place that is in no comment or string.
_IN_A_SCRIPT = r"""^(?!\s*/?\*)([^"'`/]|/(?!/)|"[^"]*"|'[^']*'|`[^`]*`)*?"""
_IN_PYTHON = r"""^(?!\s*(>>>|\.\.\.|def print))([^"'#]|"[^"]*"|'[^']*')*?"""
_SHORT_FORMS = {"--force": "-f", "--all": "-A"}
_IN_CODE = {
    "console.log": (_IN_A_SCRIPT + r"(?<![\w.])console\.log\(", _SCRIPTS, "console.log(total)", "logger.info(total)"),
    "any": (
        _IN_A_SCRIPT + r"(:|\bas|<) ?any\b(?![\w ]*\w)",
        ["*.ts", "*.tsx"],
        "let total: any = 0",
        "let total: unknown = 0",
    ),
    "as any": (_IN_A_SCRIPT + r"\bas any\b(?! \w)", ["*.ts", "*.tsx"], "send(total as any)", "send(total)"),
    "@ts-ignore": (r"@ts-ignore\b", ["*.ts", "*.tsx"], "// @ts-ignore", "// Checked above."),
    "print": (_IN_PYTHON + r"(?<![\w.])print\(", ["*.py"], "print(total)", "pprint(total)"),
    "bare except": (r"^\s*except\s*:", ["*.py"], "except:", "except OSError:"),
    "wildcard imports": (r"^\s*from \S+ import \*", ["*.py"], "from os import *", "from os import path"),
    "noqa": (r"# ?noqa\b", ["*.py"], "import os  # noqa", "import os"),
    "type: ignore": (r"# ?type: ?ignore\b", ["*.py"], "total = x  # type: ignore", "total = x"),
    "from __future__ import annotations": (
        r"^from __future__ import annotations",
        ["*.py"],
        "from __future__ import annotations",
        "import os",
    ),
}
# A generated file may be written by any program, or cleared away. What is left is a hand's work.
_NOT_BY_HAND = (
    r"^(?!(cat|cd|cp|echo|git|grep|head|ls|mv|patch|perl|printf|sed|tail|tee|touch|truncate)( |$)"
    r"|(python[\d.]*|node|ruby)($| -[ce]?( |$)))\w"
)
_A_PATH = r"/|\.[a-z]{1,8}$|^(LICEN[CS]E|COPYING|NOTICE|CODEOWNERS|Makefile|Dockerfile)$"
_A_PACKAGE = r"(?!pip( |$))[A-Za-z@][\w@/.=<>^~,\[\]-]*"
# Up to the first package, past the options. What follows one that takes a value is no package.
_TAKES_A_VALUE = r"(-\w*[rceift]|--(requirement|constraint|editable|target|prefix|python|find-links|\S*url))"
_PIP_INSTALL = rf"(uv |python\S* -m )?pip([\d.]*|env) install( {_TAKES_A_VALUE} \S+| (?!{_TAKES_A_VALUE} )[-.]\S*)*"
_CHANGELOGS = ["CHANGELOG*", "ChangeLog*", "Changelog*", "changelog*", "CHANGES*", "HISTORY*", "NEWS*"]
# Another way to run the same check.
_ALSO = {r"gofmt": r"|^go fmt\b", r"ruff|mypy|black|isort|flake8|pylint": r"|^(pre-commit|prek) run\b"}


@dataclass(frozen=True)
class Suggestion:
    id: str
    guard: dict[str, Any]
    block: Sequence[str] = field(default_factory=list)
    allow: Sequence[str] = field(default_factory=list)


def sentences(text: str) -> list[str]:
    """Each sentence without its emphasis. Code spans stay as they are."""
    parts = re.split(f"({_CODE})", text.replace("\u2019", "'"))
    for index in range(0, len(parts), 2):
        plain = re.sub(r"\*+|(?<!\w)_+|_+(?!\w)|^\[[ x]\]", "", re.sub(r"\[([^]]*)\]\([^)]*\)", r"\1", parts[index]))
        parts[index] = re.sub(
            r"(?<!e\.g)(?<!i\.e)[.!](?: +|$(?!.))" if index == len(parts) - 1 else r"(?<!e\.g)(?<!i\.e)[.!] +",
            "\0",
            plain,
        )
    return [it for sentence in "".join(parts).split("\0") if (it := re.sub(r"^[^\w`]+", "", sentence).strip())]


def suggestions(line: Line) -> list[Suggestion]:
    if any(map(_NARROWING_CONTEXT.search, line.context[-2:])):
        return []
    said = sentences(line.advice)
    # Under a heading such as "Don't", a line that reads as an order may be the very thing that is banned.
    is_negated = any(map(_NEGATING_CONTEXT.search, line.context[-1:]))
    if is_negated and not (said and re.match(rf"(?i){_NEVER}", said[0])):
        return []
    found = list(_checklist(line))
    for index, sentence in enumerate(said):
        # A later sentence can take back or narrow an earlier one.
        if not _TAKES_BACK.search(re.sub("`except:?`", "", " ".join(said[index + 1 :]))):
            label, _, rest = sentence.partition(": ")
            is_labelled = rest and re.fullmatch(r"[\w &/-]{1,30}", label) and not _NARROWING_CONTEXT.search(label)
            is_labelled = is_labelled and not re.match(rf"(?i){_NEVER}|before|run|use", label)
            found += [it for pattern in _PATTERNS for it in pattern(rest if is_labelled else sentence)]
    return [it for each in found if (it := _within(each, line.scope))]


def _within(suggestion: Suggestion, scope: Sequence[str]) -> Suggestion | None:
    """A folder's own instructions hold for its files. Where a command is meant to apply can't be told."""
    if not scope:
        return suggestion
    files = suggestion.guard.get("files")
    if not (files and len(scope) == 1 and scope[0].endswith("/**")):
        return None
    guard = suggestion.guard | {"files": _below(scope[0].removesuffix("**"), files)}
    return replace(suggestion, id=f"{_slug(scope[0])}-{suggestion.id}"[-64:], guard=guard)


def _below(folder: str | None, globs: Sequence[str]) -> list[str]:
    """The globs for one folder, whose name ends with a slash."""
    if not folder:
        return list(globs)
    return [f"!{folder}**/{glob[1:]}" if glob.startswith("!") else f"{folder}**/{glob}" for glob in globs]


def _slug(text: str) -> str:
    return "-".join(re.findall(r"[a-z0-9]+", text.lower()))[:40].strip("-")


def _spans(text: str) -> list[str]:
    return [span.strip("` ") for span in re.findall(_CODE, text)]


def _prose(text: str) -> str:
    return re.sub(_CODE, "`code`", text)


def _as_pattern(command: str) -> tuple[str, str, Sequence[str]] | None:
    """A name, a pattern for the ways to write a known tool's command, and the files that it is about."""
    words = re.sub(_LAUNCHER, "", command.strip()).split()
    program = PurePath(words[0]).name if words else ""
    files = next((globs for tools, globs in _SOURCES.items() if re.fullmatch(tools, program)), None)
    if files is None or re.search(r"[<>{}\[\]|$…]", command):
        return None
    also = "".join(way for tools, way in _ALSO.items() if re.fullmatch(tools, program))
    if not re.fullmatch(_TAKE_A_VERB, program):
        return _slug(program), rf"\b{re.escape(program)}\b{also}", files
    verb = next((word for word in words[1:] if word not in ("run", "task")), "")
    if not re.fullmatch(r"\w[\w:-]*", verb):
        return None
    runner = f"({'|'.join(_MANAGERS[0])})" if program in _MANAGERS[0] else program
    return _slug(verb), rf"\b{runner}\b.* {verb}\b{also}", files


def _required(lines: Sequence[str], moment: tuple[str, str]) -> Iterator[Suggestion]:
    for command in (part.strip() for line in lines for part in line.split("&&")):
        if (known := _as_pattern(command)) and known[0] not in ("install", "i", "dev", "start", "clean"):
            name, pattern, files = known
            guard = {"requires": pattern, "before": moment[1], "files": files}
            yield Suggestion(f"{name}-before-{moment[0]}", guard, ["git status"], [command])


def _moment_in(text: str) -> tuple[tuple[str, str], str] | None:
    """The moment that a text names, and the rest of the text."""
    tail = (
        r"(?=$|[,:;.]| ?[-\u2013—(]| to (?:ensure|catch|verify|make sure|keep|avoid)"
        r"| (?:and|or) (?:push|open|creat|PR)|,? (?:always )?run)"
    )
    for words, moment in _MOMENTS.items():
        if found := re.search(rf"(?i)\b{words}{tail}", text):
            return moment, f"{text[: found.start()]} {text[found.end() :]}".strip(" ,:")
    return None


def _run_before(sentence: str) -> Iterator[Suggestion]:
    opening = r"(?:(?:you|please|always|must|should|make sure to|be sure to|remember to|don't forget to) )*"
    verb = (
        r"(?:run|execute|ensure|make sure|(?:format|lint|test|verify|validate)(?: \w+){0,2} with"
        r"|(?:all )?(?:changes|code) must pass|(?:run|ensure)(?: \w+){1,3}(?: ?:| with| using| by running))(?: ?:)?"
    )
    tail = r"(?: (?:locally|pass(?:es)?|succeeds?))*\s*(?:$|[-\u2013—(;]|to |and (?:ensure|fix|make))"
    if _HEDGE.search(_prose(sentence)):
        return
    for moment, rest in filter(None, map(_moment_in, sentence.split("; "))):
        found = re.match(rf"(?i){opening}{verb} +{_CODES}{tail}", rest) or re.fullmatch(rf"{_CODES} must pass", rest)
        if found and not re.search(r"\bor\b|/", _prose(found["codes"])):
            yield from _required(_spans(found["codes"]), moment)


def _checklist(line: Line) -> Iterator[Suggestion]:
    """Commands in a block or a list, under words such as "Before every commit"."""
    own, above = " ".join(sentences(line.advice)), " ".join(sentences(line.context[-1] if line.context else ""))
    lead = own if line.code and _moment_in(own) else above
    if not (named := _moment_in(lead)) or _HEDGE.search(_prose(f"{lead} {own}")) or len(named[1].split()) > 8:
        return
    if re.search(r"(?i)\b(or|for|in|never|not|don't)\b", _prose(named[1])):
        return
    if line.code and (lead is own or own.endswith(":")):
        comments = " ".join(re.findall(r"#(.*)", line.code + "\n" + f"#{_prose(own)}"))
        is_a_choice = re.search(r"(?i)\b(or|for|specific|single|individual\w*|alternative\w*)\b", comments)
        if not (is_a_choice or _HEDGE.search(comments)):
            yield from _required([row.partition("#")[0] for row in line.code.splitlines()], named[0])
    elif found := re.fullmatch(rf"(?i)(?:run:? )?{_CODES}(?: pass(?:es)?| succeeds)?", own):
        yield from () if re.search(r"\bor\b", _prose(own)) else _required(_spans(found["codes"]), named[0])


def _package_manager(sentence: str) -> Iterator[Suggestion]:
    for managers in _MANAGERS:
        own, wrong = _chosen_among(managers, sentence.replace("`", "").lower())
        if wrong and own not in wrong:
            programs = "|".join(r"(python[\d.]* -m )?pip[\d.]*" if it == "pip" else it for it in wrong)
            bare = "|^yarn$" if "yarn" in wrong else ""
            guard = {
                "command": rf"^({programs}) (install|i|add|ci|remove|uninstall|update)( |$){bare}",
                # The right one may itself have to be installed with the wrong one.
                "unless": rf" (-g|--global)\b|install (-U |--upgrade |--user )*({'|'.join(managers)})$",
            }
            allow = [f"{own} add left-pad"] if own else []
            yield Suggestion(f"use-{own}" if own else f"no-{wrong[0]}", guard, [f"{wrong[0]} install left-pad"], allow)


def _chosen_among(managers: Sequence[str], words: str) -> tuple[str, list[str]]:
    """The package manager that a sentence asks for, if any, and those that it bans."""
    name = rf"(?:{'|'.join(managers)})\b"
    use = r"(?:always |only |we |this (?:project|repo|repository) )*(?:exclusively )?uses? "
    purpose = r"(?: v?\d+)?(?: (?:as the )?package manager| for (?:\w+ ){0,2}(?:package|dependenc|script)[\w ]{0,25}?)?"
    wanted = rf"{use}(?P<own>{name}){purpose}(?: only| exclusively)?\W{{1,3}}(?:and )?"
    ban = rf"(?:{_NEVER} (?:use|run|introduce)|not|never|instead of|rather than)"
    others = rf"(?P<others>{name}(?:(?:,? (?:or|and|nor)|,| ?/) ?{name})*)"
    things = r"(?:things|packages|dependencies)"
    end = rf"(?:\)|{_END}| directly| commands| for (?:all )?(?:package|dependenc)|,? to install {things}$)"
    if found := re.match(rf"(?:{wanted}|(?={_NEVER})){ban} {others}{end}", words):
        return found["own"] or "", re.findall(name, found["others"])
    only = rf"(?:always )?(?:use (?={name} (?:only|exclusively))|only use |use only )(?P<own>{name})"
    named = rf"{use}(?P<own>{name}) (?:as (?:the|its) package manager|for (?:all )?(?:package|dependency) management)$"
    if found := re.match(rf"{only}(?: only| exclusively)?{purpose}{_END}", words) or re.match(named, words):
        return found["own"], [it for it in managers if it != found["own"]]
    return "", []


def _ban(sentence: str, what: str, end: str = _END) -> re.Match[str] | None:
    found = re.match(rf"(?i){_NEVER} (?:{what}){_UNASKED}?{end}", sentence)
    return None if found and _HEDGE.search(_prose(re.sub(r"(?i)\bprefer\b", "", sentence[found.end() :]))) else found


def _action(found: re.Match[str]) -> dict[str, str]:
    return {"action": "ask"} if found["unasked"] else {}


def _never_run(sentence: str) -> Iterator[Suggestion]:
    if not (found := _ban(sentence, rf"(?:run|use|execute) {_CODES}(?: yourself)?")):
        return
    for command in _spans(found["codes"]):
        words = command.split()
        is_a_command = _as_pattern(command) or re.match(r"(git|docker|rm|pip|gh|kubectl) \S", command)
        # "Don't run `go test`; use `go test -race`" bans only the bare form, and so may a line that names one script.
        if is_a_command and len(words) > 1 and not re.search(r"[<>{}\[\]|$…&*]", command):
            pattern = " ".join(re.escape(word).replace(r"\-", "-") for word in words)
            pattern = re.sub(r"^(npm|pnpm|yarn|bun) (run )?", r"\1 (run )?", pattern)
            pattern = _git_pattern(words) if words[0] == "git" else pattern
            yield Suggestion(
                f"no-{_slug(command)}", {"command": f"^{pattern}( |$)"} | _action(found), [command], ["git status"]
            )


def _git_pattern(words: Sequence[str]) -> str:
    """Its options may come anywhere, in their long or short form."""
    forms = {it: f"({long}|{short})" for long, short in _SHORT_FORMS.items() for it in (long, short)}
    parts = [forms.get(word) or re.escape(word).replace(r"\-", "-") for word in words[2:]]
    gaps = ["( .*)?" if word.startswith("-") else "( --)?" for word in words[2:]]
    return f"git {re.escape(words[1])}" + "".join(f"{gap} {part}" for gap, part in zip(gaps, parts, strict=True))


def _never_edit(sentence: str) -> Iterator[Suggestion]:
    verb = r"(?:edit|modify|change|touch)(?: or (?:edit|modify|delete|commit))?"
    place = r"(?:(?:any |the )?(?:generated )?(?:files?|anything|code) (?:in|under|inside) )?(?:the )?"
    how = r"(?: (?:files?|folder|directory))?(?P<by_hand> (?:directly|manually|by hand))?"
    # "`dist/`: build output; do not edit" says the same, with the path first.
    if turned := re.fullmatch(
        rf"(?i)({_CODE})[^`]{{0,80}}[;,(.:—\u2013-] ?({_NEVER} {verb})(?: it| them)?( [\w ]{{1,9}})?\)?", sentence
    ):
        sentence = f"{turned[2]} {turned[1]}{turned[3] or ''} (it is generated)"
    if not (found := _ban(sentence, rf"(?P<hand>(?:manually|directly) |hand-)?{verb} {place}{_CODES}{how}")):
        return
    paths = [span.removeprefix("./") for span in _spans(found["codes"])]
    in_doubt = [path for path in paths if not (re.fullmatch(r"[\w.*@/-]+", path) and re.search(_A_PATH, path))]
    # Beside a path, a name in capitals is a file too.
    if in_doubt != paths and all(re.fullmatch(r"[A-Z-]+", name) for name in in_doubt):
        is_generated = (
            found["hand"] or found["by_hand"] or re.search(r"(?i)generat|lock|\b(dist|build|vendor)\b", sentence)
        )
        guard = {
            "protects": [f"**/{path}" if "/" in path.rstrip("/") and path[0] not in "/*" else path for path in paths]
        }
        sample = re.sub(r"\*+|(?<=/)$", "x", paths[0]).lstrip("/")
        yield Suggestion(
            f"leave-{_slug(paths[0])}",
            guard | ({"unless": _NOT_BY_HAND} if is_generated else {}) | _action(found),
            [sample],
        )


def _never_write(sentence: str) -> Iterator[Suggestion]:
    sentence = re.sub(r"(?i)^no (?=`|bare |wildcard )", "Never use ", sentence)
    sentence = re.sub(r"(?i)bare `?except:?`?|wildcard imports", lambda it: f"`{re.sub('[`:]', '', it[0])}`", sentence)
    kind = r"(?: (?:types?|comments?|statements?|casts?|calls?|clauses?))?(?: \(`[^`]*import \*`\))?"
    place = rf"(?:(?: in library code)? (?:in|under) {_FOLDER})?"
    what = rf"(?:use|add|write|introduce) (?:the )?{_CODES}{kind}{place}"
    if found := _ban(sentence, what, rf"(?:{_END}|{_INSTEAD}| to (?:ignore|silence|suppress))"):
        for name in (span.strip("#/ ").removesuffix("()") for span in _spans(found["codes"])):
            if name in _IN_CODE:
                pattern, files, wrong, right = _IN_CODE[name]
                guard = {"adds": pattern, "files": _below(found["folder"], files)} | _action(found)
                yield Suggestion(f"no-{_slug(name)}", guard, [wrong], [right])


def _git_manners(sentence: str) -> Iterator[Suggestion]:
    using = r"(?:use|pass|commit with|(?:bypass|skip) [\w -]{1,25} (?:with|using))"
    if found := _ban(sentence, rf"{using} `?(?:git commit )?--no-verify`?(?: flag)?"):
        guard = {"command": r"^git (commit|push)( .*)? --no-verify\b|^git commit( .*)? -[aqsv]*n[a-z]*( |$)"} | _action(
            found
        )
        yield Suggestion(
            "no-skipping-hooks", guard, ["git commit --no-verify -m Fix"], ["git commit -m 'Ban --no-verify'"]
        )
    if found := _ban(sentence, r"force[ -]push"):
        guard = {"command": r"^git push( .*)? (-f|--force|\+\S+)( |$)"} | _action(found)
        yield Suggestion("no-force-push", guard, ["git push -f origin main"], ["git push origin main"])
    if found := _ban(sentence, r"push (?:directly )?to (?:the )?`?(?P<branch>main|master)`?(?: branch)?(?: directly)?"):
        branch = found["branch"].lower()
        guard = {"command": rf"^git push .* (\S+:)?{branch}( |$)"} | _action(found)
        yield Suggestion(f"no-push-to-{branch}", guard, [f"git push origin {branch}"], ["git push origin fix"])
    if _ban(
        sentence, r"(?:add|include) `?Co-Authored-By:?`?(?: lines?| trailers?)?(?: (?:to|in) commits?(?: messages?)?)?"
    ):
        guard = {"commit_message": r"(?is)^(?!.*\nCo-Authored-By:)"}
        yield Suggestion("no-co-authors", guard, ["Fix it\n\nCo-Authored-By: A <a@example.com>"], ["Fix it"])
    verb = r"(?:stage|commit|push)"
    verbs = rf"(?P<verbs>{verb}(?:(?:,? or|,|/) ?{verb})*|(?:create|make) (?:any )?(?:git )?commits)"
    found = _ban(sentence, verbs + _WORK)
    if found and found["unasked"] and (named := re.findall("commit|push", found["verbs"].lower())):
        guard = {"command": rf"^git ({'|'.join(named)})( |$)", "action": "ask"}
        yield Suggestion(f"ask-before-{named[0]}", guard, [f"git {named[0]}"], ["git status"])


def _new_dependency(sentence: str) -> Iterator[Suggestion]:
    what = r"(?:any )?(?:new )?(?:dependencies|packages|libraries)"
    found = _ban(sentence, rf"(?:add|install|introduce) {what}")
    if (found and found["unasked"]) or re.fullmatch(
        rf"(?i)(?:always )?ask before (?:adding|installing) {what}", sentence
    ):
        adding = r"(npm|pnpm|yarn|bun) (add|install|i)|(uv|poetry|cargo|bundle) add|go get|composer require"
        guard = {"command": rf"^(({adding})( -\S+)*|{_PIP_INSTALL}) {_A_PACKAGE}( |$)", "action": "ask"}
        block, allow = ["uv add requests", "pip install requests"], ["npm install", "pip install -r requirements.txt"]
        yield Suggestion("ask-before-dependency", guard, block, allow)


def _conventional_commits(sentence: str) -> Iterator[Suggestion]:
    subject = r"(?:always )?(?:(?:all )?commits?(?: messages?)? (?:must |should )?)?"
    opening = rf"{subject}(?:use|follow|adhere to|(?:write commit messages|commit) using)"
    is_stated = re.match(rf"(?i){opening} (?:the )?conventional commits?\b", sentence)
    is_about_titles = re.search(r"(?i)\b(PR|pull request)", sentence) and "commit message" not in sentence.lower()
    if is_stated and not (is_about_titles or _HEDGE.search(re.sub(r"(?i)e\.g\.|such as|like", "", _prose(sentence)))):
        guard = {"commit_message": r"^[a-zA-Z]+(\([^)\n]+\))?!?: \S"}
        yield Suggestion("conventional-commits", guard, ["Fixed the parser"], ["fix(parser): accept tabs"])


def _changelog(sentence: str) -> Iterator[Suggestion]:
    stem = r"(?:changelog|CHANGES|(?-i:HISTORY|NEWS))"
    name = rf"(?:the )?`?{stem}(?:\.\w+)?`?"
    update = rf"(?:update|add an entry to) {name}"
    change = r"(?:every|each|any|all) (?:code )?(?:change|PR|commit|task)s?"
    each = rf"(?:for|with|after|on|in) {change}"
    needs = rf"{change}(?: (?:in|to|under) {_FOLDER})? (?:needs?|requires?) an entry in {name}"
    if found := re.fullmatch(rf"(?i)always {update}(?: {each})?|{update} {each}|{needs}", sentence):
        named = re.findall(rf"(?i)\b{stem}\.\w+", sentence)
        guard = {"changes_with": named or _CHANGELOGS, "files": _below(found["folder"], _NOT_PROSE)}
        source = f"{found['folder'] or ''}main.c"
        yield Suggestion("update-changelog", guard, [source], [f"{source} {named[0] if named else 'CHANGELOG.md'}"])


_PATTERNS: list[Callable[[str], Iterator[Suggestion]]] = [
    _run_before,
    _package_manager,
    _never_run,
    _never_edit,
    _never_write,
    _git_manners,
    _new_dependency,
    _conventional_commits,
    _changelog,
]


def recommended(advice: str) -> list[str]:
    """The code that a line tells the reader to use."""
    found = []
    turn = r"(?:^|[,;:(\u2013—-] ?|\b(?:but|instead|always|just|and) )(use|prefer|run|call|import|edit|modify|with)\b"
    for sentence in sentences(advice):
        is_wanted = False
        for part in re.finditer(
            rf"(?i){_CODE}|{turn}|\b(never|not|no|avoid|instead of|rather than|over|for|in|replaces?)\b|n't", sentence
        ):
            if part[0].startswith("`"):
                found += _spans(part[0]) if is_wanted else []
            else:
                is_wanted = bool(part[1])
    return found
