"""In real Chromium. With SCREENSHOTS set to a folder, the pictures for the docs are saved there."""

import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor

from playwright.sync_api import expect
from support import ROOT, picture
from support.pictures import image, pdf
from support.routing import BAD, LINE
from support.served import TOKEN
from support.server import Turn, use

from sprag import Agent, events
from sprag.testing import ScriptedModel, call

HOSTILE = '<img src="http://127.0.0.2:1/x" onerror="throw 1"> ![x](http://127.0.0.2:1/y) <script>throw 1</script>'


def test_submit_watch_approve_reconnect_apply_and_learn(page, serve, server, repository):
    (repository / "sprag.toml").write_text(
        '[approvals]\nask = ["make deploy*"]\n'
        '[[hooks]]\nname = "syntax"\non = "after_edit"\nrun = "python -m ast optimizer.py"'
    )
    code = f"{BAD}\n\ndef best_order(stops):\n    return legacy_route_math.shortest(stops)\n"
    draft = {
        "step": 1,
        "id": "no-legacy",
        "incident": "Old library.",
        "rule": LINE,
        "files": "*.py",
        "adds": "legacy_route_math",
    }
    released = threading.Event()
    server.script(
        Turn("I'll write `optimizer.py` first.", [use("write_file", path="optimizer.py", content=code)]),
        lambda body: (
            released.wait(30) and Turn("It parses, so I'll deploy it.", [use("run_bash", command="make deploy")])
        ),
        "The optimizer is written. There is **no** deploy target.",
        json.dumps(draft),
    )
    api = serve()
    page.goto(api.url)
    page.get_by_label("Token").fill("wrong")
    page.keyboard.press("Enter")
    expect(page.get_by_text("was not accepted")).to_be_visible()
    page.goto(f"{api.url}/#token={TOKEN}")
    expect(page.get_by_text("No runs yet")).to_be_visible()
    page.keyboard.press("n")
    page.keyboard.type("Write the route optimizer, and deploy it")
    page.keyboard.press("Control+Enter")

    expect(page.locator(".diff .added").first).to_have_text("+import legacy_route_math")
    expect(page.locator(".badge.running")).to_be_visible()
    released.set()
    expect(page.get_by_text("run_bash needs your approval")).to_be_visible()
    picture(page, "dashboard")
    api.process.kill()
    expect(page.get_by_text("Reconnecting")).to_be_visible()
    api.start()
    expect(page.get_by_text("Reconnecting")).to_be_hidden()
    page.get_by_role("button", name="Approve").click()
    expect(page.get_by_text("Completed, unchecked:")).to_be_visible()
    expect(page.locator(".step")).to_have_count(4)
    page.get_by_role("button", name="Review and apply").click()
    page.get_by_role("button", name="Apply 1 file").click()
    expect(page.get_by_text("Applied 1 file to the project.").first).to_be_visible()
    assert (repository / "optimizer.py").read_text() == code

    page.keyboard.press("j")
    page.keyboard.press("l")
    page.get_by_label("What went wrong?").fill("It used the deprecated routing library.")
    page.get_by_role("button", name="Draft and prove").click()
    expect(page.get_by_text("The guard fires on the incident")).to_be_visible()
    assert not (repository / ".sprag").exists()
    picture(page, "learning")
    page.get_by_role("button", name="Save rule").click()
    expect(page.get_by_text("Saved no-legacy")).to_be_visible()

    server.script(use("write_file", path="planner.py", content=BAD), "I was stopped.")
    api.until(api.submit("Write the planner"))
    page.emulate_media(color_scheme="dark")
    for key, text, name in (
        ("2", "1 firing, last", "rules"),
        ("3", "Last 30 days: $", "spending"),
        ("1", "Write the planner", "runs"),
    ):
        page.keyboard.press(key)
        expect(page.get_by_text(text)).to_be_visible()
        picture(page, name)
    page.keyboard.press("/")
    page.keyboard.type("optimizer")
    expect(page.locator(".runs a")).to_have_count(1)
    page.set_viewport_size({"width": 360, "height": 700})
    picture(page, "narrow-runs")
    page.locator(".runs a").click()
    expect(page.locator(".step")).to_have_count(4)
    picture(page, "narrow")
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_what_models_and_tools_write_is_inert(page, serve, server):
    server.script(
        Turn(HOSTILE, [use("write_file", path="<img src=x>", content=HOSTILE), use(HOSTILE)]),
        use("ask_user", question=HOSTILE),
    )
    api = serve()
    page.goto(f"{api.url}/#token={TOKEN}")
    page.goto(f"{api.url}/#/runs/{api.submit(HOSTILE)}")
    expect(page.locator(".question")).to_contain_text(HOSTILE)
    expect(page.locator(".diff")).to_contain_text(HOSTILE)
    expect(page.locator("main img, main script")).to_have_count(0)


def test_a_run_of_5000_events_is_shown_whole_with_little_built_for_each_step(page, serve, workspace):
    def work(n: int):
        """Work."""
        return "a line\n" * 200

    agent = Agent(ScriptedModel(*(call("work", n=n) for n in range(1250)), "Done."), tools=[work], layers=[])
    # Playwright keeps an event loop running on this thread.
    with ThreadPoolExecutor() as pool:
        pool.submit(agent.run_sync, "A long run", id="long").result()
    assert len(list(agent.journal.read("long", only=[events.Event]))) > 5000
    api = serve()
    page.goto(f"{api.url}/#token={TOKEN}")
    page.get_by_text("A long run").click()
    expect(page.locator(".step")).to_have_count(1251)
    assert page.locator("main *").count() < 12 * 1251
    page.locator(".step summary").last.click()
    expect(page.locator("details[open]")).to_contain_text("n: 1249")


def test_a_workflow_is_shown_as_a_tree(page, serve, server):
    server.otherwise = lambda body: (
        '{"accepted": true}' if "You review" in body["instructions"] else "1. Copy the data."
    )
    api = serve("--agent", "examples.review_workflow:reviewed_plan", env={"PYTHONPATH": str(ROOT)})
    api.until(id := api.submit("Move the database"))
    page.goto(f"{api.url}/#token={TOKEN}")
    page.goto(f"{api.url}/#/runs/{id}")
    expect(page.locator("details.child > summary b")).to_have_text(["plan", "safety", "cost", "simplicity", "merge"])
    page.locator("details.child > summary").first.click()
    expect(page.locator("details.child .step")).to_contain_text(re.compile("Step 1.*Copy the data"))
    picture(page, "workflow")


def test_pictures_the_to_do_list_and_a_plan(page, serve, server, sprag, repository):
    (repository / "shot.png").write_bytes(image((640, 200)))
    (repository / "spec.pdf").write_bytes(pdf("Total"))
    server.script([use("read_file", path="shot.png"), use("todo", items=["[x] Look", "[ ] Mend"])], "A plan.", "Built.")
    sprag("run", "Match @spec.pdf", "--plan", "--id", "r")
    api = serve()
    page.goto(f"{api.url}/#token={TOKEN}")
    page.get_by_text("Match @spec.pdf").click()
    expect(page.get_by_alt_text("shot.png")).to_have_js_property("naturalWidth", 640)
    expect(page.get_by_text("[ ] Mend", exact=False).last).to_be_visible()
    with page.expect_download() as download:
        page.get_by_role("link", name="spec.pdf: a PDF of 1 page").click()
    assert download.value.path().read_bytes().startswith(b"%PDF")
    picture(page, "pictures")
    page.get_by_role("button", name="Carry out the plan").click()
    expect(page.get_by_text("Built.")).to_be_visible()
    assert api.http.get(f"/api/runs/r/media/{'0' * 64}").status_code == 404
