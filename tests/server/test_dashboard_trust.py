"""In real Chromium: what the page shows is what happens, whatever the run or the network does meanwhile."""

import json
import re

import pytest
from playwright.sync_api import expect
from support import HeldRequests, picture, wait_until
from support.routing import BAD, LINE
from support.served import TOKEN
from support.server import Turn, by_position, held, use
from support.sharing import write

from sprag.ratchet.records import remember

ASKS = '[approvals]\nask = ["touch *"]\n'


def shell(command):
    return use("run_bash", command=command)


def press(page, name):
    page.get_by_role("button", name=name).click()


def sees(page, text):
    expect(page.get_by_text(text).first).to_be_visible()


@pytest.fixture
def watch(page, serve, repository):
    """Start the server with these settings, submit a task, and open its run."""

    def start(settings="", task="Work."):
        (repository / "sprag.toml").write_text(settings)
        api = serve()
        page.goto(f"{api.url}/#token={TOKEN}")
        sees(page, "No runs yet")
        page.goto(f"{api.url}/#/runs/{(id := api.submit(task))}")
        return api, id

    return start


@pytest.mark.parametrize("field", ["If you deny it", "Message"])
def test_a_denial_carries_its_reason_from_either_field(page, watch, server, field):
    server.script(shell("touch a"), "Left alone.")
    watch(ASKS)
    sees(page, "needs your approval")
    page.get_by_label(field).fill("Use the staging copy.")
    press(page, "Deny")
    sees(page, "Left alone.")
    sees(page, "You denied: Use the staging copy.")
    expect(page.get_by_label("Message")).to_have_value("")
    assert server.last.count("Use the staging copy.") == 1


def test_what_is_typed_while_a_denial_is_on_its_way_is_kept(page, watch, server):
    server.script(shell("touch a"), "Left alone.")
    watch(ASKS)
    slow = HeldRequests(page, "**/approvals")
    page.get_by_label("Message").fill("Not that file.")
    press(page, "Deny")
    page.get_by_label("Message").fill("Not that file.Next, the docs.")
    slow.release()
    sees(page, "Left alone.")
    expect(page.get_by_label("Message")).to_have_value("Next, the docs.")


@pytest.mark.parametrize("is_a_question", [False, True])
def test_a_message_typed_as_a_question_appears_steers_and_answers_nothing(page, watch, server, is_a_question):
    server.script(step := held(use("ask_user", question="Which?") if is_a_question else shell("touch a")), "Done.")
    api, id = watch(ASKS)
    page.get_by_label("Message").press_sequentially("Also be ")
    step.release()
    expect(page.locator(".question")).to_be_visible()
    page.keyboard.type("brief.")
    page.keyboard.press("Control+Enter")
    sees(page, "once you have answered: Also be brief.")
    assert (api.get(id)["status"], len(server.requests)) == ("waiting", 1)
    if is_a_question:
        page.get_by_label("Your answer").fill("The blue one.")
    press(page, "Answer" if is_a_question else "Approve")
    sees(page, "Completed")
    *_, result, steering = server.requests[-1]["input"]
    assert steering["content"] == "Also be brief."
    assert "The blue one." in result["output"] if is_a_question else api.get(id)["can_apply"]


def test_each_answer_stands_beside_its_call_and_a_double_click_gives_one(page, watch, server):
    server.script([shell("touch zeroth"), shell("touch first"), shell("touch second")], "Done.")
    api, id = watch(ASKS)
    expect(page.get_by_role("button", name="Approve")).to_be_enabled()
    page.get_by_role("button", name="Approve").press("Enter")
    expect(page.locator(".question")).to_contain_text("touch first")
    expect(page.locator(".question")).to_be_focused()
    page.get_by_role("button", name="Approve").dblclick(delay=100)
    expect(page.locator(".question")).to_contain_text("touch second")
    expect(page.locator(".step > div", has_text="You approved.")).to_contain_text(["touch zeroth", "touch first"])
    assert api.get(id)["question"]["input"] == {"command": "touch second"}
    picture(page, "two-calls")


def test_what_is_applied_is_what_was_shown(page, watch, server, repository):
    def shows(pattern):
        """`expect` would describe all 40,000 lines at each try that fails, which takes many seconds."""
        wait_until(lambda: re.search(pattern, page.locator("dialog.review").text_content()))

    many = "for n in $(seq 229); do echo line $n > f$n; done; seq 40000 > long; chmod +x README.md"
    server.script(shell("echo early > f1"), step := held(shell(many)), "Done.", shell("echo later > f7"), "Done.")
    api, id = watch()
    sees(page, "+early")
    press(page, "Changes")
    sees(page, "Changes to 1 file")
    step.release()
    api.until(id)
    sees(page, "out of date")
    expect(page.get_by_role("button", name="Apply")).to_have_count(1)  # only the page's own, behind the dialog
    press(page, "Show the latest changes")
    expect(page.locator("dialog .file")).to_have_count(231)
    for text in ("+line 99", "+20000+20001", "It is now an executable file."):
        shows(re.escape(text))
    picture(page, "changes")

    # The page hears nothing of a further change.
    page.route("**/api/**", lambda route: route.continue_() if route.request.method == "POST" else route.abort())
    api.post(id, "messages", text="More.")
    wait_until(lambda: api.get(id)["steps"] == 5 and api.get(id)["status"] == "completed")
    page.evaluate("[...document.querySelectorAll('dialog button')].find(it => /^Apply/.test(it.textContent)).click()")
    shows("no longer those shown|out of date")
    assert not (repository / "f1").exists()
    page.unroute("**/api/**")
    press(page, "Show the latest changes")
    shows(r"\+later")
    press(page, "Apply 231 files")
    page.locator("dialog.review").wait_for(state="detached", timeout=60_000)
    sees(page, "Applied 231 files")
    assert (repository / "f7").read_text() == "later\n"


def test_a_conflict_and_what_is_left_out_stay_in_the_trace_with_the_next_step(page, watch, server, repository):
    (repository / ".gitignore").write_text("dist/\n")
    server.script(shell("echo agent > README.md; mkdir dist; echo x > dist/app"), "Done.")
    api, id = watch()
    api.until(id)
    (repository / "README.md").write_text("Mine.\n")
    press(page, "Review and apply")
    sees(page, "would not be applied")
    press(page, "Apply 1 file")
    expect(page.locator("dialog.review")).to_contain_text("Nothing was applied")
    (repository / "README.md").write_text("A project.\n")
    press(page, "Apply 1 file")
    sees(page, "Applied 1 file")
    page.reload()
    sees(page, re.compile("changed in the project .*README.md. Set your own changes"))
    sees(page, re.compile("were not applied.*: dist. Make them again"))


def test_seven_tabs_stay_live(page, serve, server, repository):
    (repository / "sprag.toml").write_text(ASKS)
    server.otherwise = by_position(lambda task: [shell("touch a"), f"Finished {task}"])
    api, context = serve(), page.context.browser.new_context()
    tabs = [context.new_page() for _ in range(7)]
    tabs[0].goto(f"{api.url}/#token={TOKEN}")
    for number, tab in enumerate(tabs):
        tab.goto(f"{api.url}/#/runs/{api.submit(f'task {number}')}")
        sees(tab, "needs your approval")
    for number, tab in reversed(list(enumerate(tabs))):
        press(tab, "Approve")
        sees(tab, f"Finished task {number}")


def losing_one_answer(page, pattern):
    def lose(route):
        if route.request.method != "POST":
            return route.continue_()
        route.fetch()
        route.abort()
        return page.unroute(pattern)

    page.route(pattern, lose)


@pytest.mark.parametrize("edited", [False, True])
def test_pressing_again_after_a_lost_answer_doubles_nothing(page, serve, server, edited):
    server.otherwise = step = held("Done.")
    api = serve()
    page.goto(f"{api.url}/#token={TOKEN}")
    for pattern, label, button in (("**/api/runs", "What should", "Start run"), ("**/messages", "Message", "Send")):
        losing_one_answer(page, pattern)
        page.get_by_label(label).fill(f"{button} red")
        press(page, button)
        sees(page, "may or may not have arrived")
        page.reload()
        expect(page.get_by_label(label)).to_have_value(f"{button} red")
        if edited:
            page.get_by_label(label).fill(f"{button} tan")
        press(page, button)
        expect(page.get_by_label("Message")).to_have_value("")
    step.release()
    runs = api.http.get("/api/runs").json()["runs"]
    ended = [(run["task"], api.until(run["id"])["status"]) for run in runs]
    assert ended == (
        [("Start run tan", "completed"), ("Start run red", "cancelled")] if edited else [("Start run red", "completed")]
    )
    wait_until(lambda: "Send red" in server.last)
    assert (server.last.count("Send red"), server.last.count("Send tan")) == (1, edited)


def test_a_run_that_its_limit_stopped_goes_on_with_the_one_that_is_typed(page, watch, server):
    server.script(step := held(shell("echo 1")), *(shell(f"echo {number}") for number in range(2, 9)))
    api, id = watch("[limits]\nmax_steps = 2\n")
    wait_until(lambda: server.requests)
    api.post(id, "messages", text="Steering adds no steps.")
    step.release()
    sees(page, "Stopped at its limit of 2 steps")
    sees(page, "fresh allowance of 2 steps and $5.00")
    assert len(server.requests) == 2
    picture(page, "limit")
    page.get_by_label("New limit in steps").fill("5")
    press(page, "Resume")
    sees(page, "Stopped at its limit of 5 steps")
    assert (len(server.requests), "--" in page.locator("main").inner_text()) == (5, False)


def draft(id, **guard):
    return json.dumps({"step": 1, "id": id, "incident": "Old.", "rule": LINE, **guard})


def test_learning_from_a_subagents_step_drafts_again_and_warns_and_is_counted_as_spending(page, watch, server):
    writes = [use("write_file", path=f"m{number}.py", content="import os\n") for number in range(12)]
    server.script(
        use("delegate", task="Write."), writes, use("write_file", path="bad.py", content=BAD), "Yes.", "Done."
    )
    server.script(draft("broad", files="*.py", adds="import"), draft("narrow", files="*.py", adds="legacy_route"))
    api, id = watch()
    api.until(id)
    page.goto(f"{api.url}/#/runs/{id}?step=3")
    expect(page.locator(".child .step.wanted")).to_contain_text("bad.py")
    page.keyboard.press("l")
    page.get_by_label("What went wrong?").fill("It imports.")
    slow = HeldRequests(page, "**/lessons")
    press(page, "Draft and prove")
    for label in ("What went wrong?", "The line for AGENTS.md"):
        expect(page.get_by_label(label)).not_to_be_editable()
    slow.release()
    sees(page, "fires on 13 of 14 past calls")
    page.get_by_label("What went wrong?").fill("It used the old library.")
    press(page, "Draft and prove")
    expect(page.locator("dialog[open]")).to_contain_text("sprag:narrow")
    expect(page.get_by_text("past calls")).to_have_count(0)
    assert "It used the old library. The mistake is at step 3." in server.last
    press(page, "Cancel")

    page.get_by_role("link", name="Spending").click()
    page.get_by_role("link", name="openai:gpt-6.2-sol").click()
    expect(page.locator(".runs .task")).to_have_text(["Work.", "Drafting a rule", "Drafting a rule"])
    page.locator(".runs a").last.click()
    sees(page, "Old.")
    expect(page.get_by_label("Message")).to_be_hidden()


def test_spending_includes_trials_and_a_day_opens_its_runs(page, serve, server, sprag, repository):
    write(repository, {".sprag/cases/greet/case.toml": 'task = "Greet."\ncheck = "true"\n'})
    server.otherwise = "Done."
    api = serve()
    assert sprag("eval", "--trials", "2").returncode == 0
    trial_steps = len(server.requests) + len(server.verdicts_asked)
    api.until(api.submit("A long task. " * 500))
    page.goto(f"{api.url}/#token={TOKEN}")
    page.get_by_role("link", name="Spending").click()
    expect(page.locator("tr", has_text="Trials").locator("td").nth(1)).to_have_text(str(trial_steps))
    picture(page, "spending")
    page.locator(".bars a[href]").click()
    expect(page.locator(".runs .task")).to_contain_text(["A long task", "Trial: Greet.", "Trial: Greet."])


def test_a_rules_card_the_audit_and_a_broken_rule_file(page, watch, server, repository, commit):
    rule = 'incident = "It used the old library."\n[guard]\nmessage = "No."\nfiles = "*.py"\nadds = "legacy_route"\n'
    lines = f"- {LINE} <!-- sprag:old -->\n- Never run `git push --force`.\n- Run `scripts/gone.sh` first.\n"
    commit("Rules", **{".sprag/rules/old.toml": rule, "AGENTS.md": lines, "scripts/build.sh": ""})
    server.script(shell("true"), use("write_file", path="a.py", content=BAD), "Stopped.")
    api, id = watch()
    api.until(id)
    remember(repository, "verdicts", {"rule": "old", "model": "m", "verdict": "obsolete", "reason": "Use --full."})
    write(repository, {".sprag/rules/broken.toml": "[guard"})
    page.get_by_role("link", name="Rules").click()
    sees(page, ".sprag/rules/broken.toml")
    for text in ("blocks added lines that match legacy_route in the files *.py", "old library.", "The line can go"):
        expect(page.locator(".rule")).to_contain_text(text)
    expect(page.locator(".audit")).to_contain_text(
        re.compile("tokens on every turn.*git push --force.*scripts/gone.sh")
    )
    page.get_by_text("1 firing, last").click()
    picture(page, "rules")
    page.get_by_role("link", name="step 2").first.click()
    expect(page.locator(".step.wanted")).to_contain_text("Guard old: blocked")


def test_a_long_live_run_is_followed_to_its_end_and_its_steps_can_be_found(page, watch, server):
    steps = [Turn("Next.\n\n" * (number % 7), [shell(f"echo item{number}x > f")]) for number in range(1, 90)]
    server.script(*steps, last := held("The end."))
    watch()
    expect(page.locator(".step")).to_have_count(89, timeout=120_000)
    expect(page.locator(".step").last).to_be_in_viewport()
    for control in (
        page.locator(".bar .badge.running"),
        page.locator(".bar b"),
        page.get_by_role("button", name="Cancel"),
    ):
        expect(control).to_be_in_viewport()
    picture(page, "following")
    page.mouse.wheel(0, -3000)
    press(page, "Follow")
    last.release()
    expect(page.get_by_text("Completed, unchecked")).to_be_in_viewport()

    page.get_by_label("Find a step").fill("ITEM42x echo")
    expect(page.locator(".step:visible")).to_have_count(1)
    page.get_by_role("link", name="Step 42").click()
    page.reload()
    expect(page.locator(".step", has_text="item42x")).to_be_in_viewport()
    for section in ("Rules", "Spending", "Runs"):
        page.locator("nav").get_by_role("link", name=section).click()
        expect(page.locator("h1").first).to_have_text(section)
        page.route("**/api/**", lambda route: route.abort())
        expect(page.get_by_text("Reconnecting")).to_be_in_viewport()
        page.unroute("**/api/**")
        expect(page.get_by_text("Reconnecting")).to_be_hidden()


def test_runs_are_found_by_words_in_any_order_and_sorted_and_filters_and_drafts_are_kept(page, serve, server):
    server.otherwise = by_position(lambda task: [*[shell(f"echo {n}") for n in range(task.count("!"))], "Done."])
    api, tasks = serve(), ["Apply the discount to the cart!!", "Empty the cart", "Cart: 100% discount"]
    for task in tasks:
        api.until(api.submit(task))
    page.goto(f"{api.url}/#token={TOKEN}")
    page.get_by_label("What should").fill("A draft")
    page.get_by_label("Search").fill("cart discount")
    expect(page.locator(".runs .task")).to_have_text([tasks[2], tasks[0]])
    page.get_by_label("Order").select_option("dearest")
    expect(page.locator(".runs .task")).to_have_text([tasks[0], tasks[2]])
    page.locator(".runs a").first.click()
    sees(page, "Step 3")
    page.go_back()
    expect(page.locator(".runs .task")).to_have_text([tasks[0], tasks[2]])
    expect(page.get_by_label("What should")).to_have_value("A draft")
    first = api.http.get("/api/runs", params={"sort": "oldest", "limit": 2}).json()
    rest = api.http.get("/api/runs", params={"sort": "oldest", "cursor": first["next"]}).json()
    assert [run["task"] for run in first["runs"] + rest["runs"]] == tasks


def test_markdown_is_rendered_and_inert_and_nothing_is_wider_than_a_small_phone(page, watch, server):
    wide = "| Name | " + "Column | " * 12 + "\n|" + "---|" * 13 + "\n| [x](javascript:throw(1)) |" + " 1 |" * 12
    answer = f"# Result\n\n{wide}\n\n3. <b>third</b> ![x](http://127.0.0.2:1/y)\n\n```\n{'x' * 300}\n```"
    server.script(Turn(answer, [shell(f"touch {'y' * 200}\u202e")]), "Done.")
    page.set_viewport_size({"width": 320, "height": 640})
    watch(ASKS, task="z" * 300)
    expect(page.get_by_role("heading", name="Result")).to_be_visible()
    expect(page.locator(".prose th")).to_have_count(13)
    expect(page.locator("ol[start='3']")).to_contain_text("<b>third</b> ![x]")
    expect(page.locator(".prose :is(a, img, b)")).to_have_count(0)
    expect(page.locator(".question pre")).to_contain_text("U+202E")

    def fits():
        return page.evaluate("document.documentElement.scrollWidth") <= 320

    picture(page, "phone")
    assert fits()
    page.get_by_role("button", name="Approve").focus()
    press(page, "Approve")
    sees(page, "Completed")
    assert page.evaluate("document.activeElement.tagName") != "BODY"
    assert not re.search("undefined|null|Ahead of the task|Note from", page.locator("main").inner_text())
    for section in ("Rules", "Spending", "Runs"):
        page.locator("nav").get_by_role("link", name=section).click()
        expect(page.locator("h1").first).to_have_text(section)
        assert fits()
