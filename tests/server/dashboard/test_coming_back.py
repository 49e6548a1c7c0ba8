"""Finding a run later, and reading its whole story."""

import re
import subprocess

from playwright.sync_api import expect

from tests.server.dashboard.pages import (
    IN_CHROMIUM,
    MARKUP,
    click,
    ended,
    open_tab,
    press,
    rows,
    spawn,
    visit,
)
from tests.server.site import site_in_thread

pytestmark = IN_CHROMIUM

REPORT = "# Findings\n\n" + "\n\n".join(f"**Point {n}** " + "word " * 90 for n in range(100))


def test_a_killed_runs_partial_work_and_unread_steer_are_there_later(page, site):
    ended(site, "say other")
    run = spawn(site, "hold a")
    visit(page, site, f"run={run.run_id}")
    expect(page.get_by_role("log")).to_contain_text("hold a")
    site.do(site.puppet.speak, "a", "half an answer")
    page.get_by_role("textbox", name="Steer").fill("be brief")
    click(page, "Steer")
    expect(page.locator("#unread")).to_have_text("Steer, not read yetbe brief")
    expect(page.locator("#notice")).to_be_empty()
    click(page, "Kill")
    click(page, "Kill it")
    expect(page.locator("#state")).to_have_text("killed")
    rows(page).last.click()
    expect(page.locator("#outcome")).to_contain_text("other")
    rows(page).first.click()
    expect(page.locator("#outcome h3")).to_have_text("Partial work")
    expect(page.locator("#outcome .markdown")).to_have_text("half an answer")
    expect(page.locator("#outcome")).to_contain_text("be brief")
    expect(page.locator("#unread")).to_be_empty()


def test_a_fallback_a_timeout_and_an_erased_run_explain_themselves(page, site):
    erased = ended(site, "say gone", cleanup="delete")
    site.do(site.me.acknowledge, erased.run_id)
    for run, words in [
        (ended(site, "say hi", model="lab/limited"), "Fell back to lab/puppet"),
        (ended(site, "hold a", run_timeout_seconds=0.2), "Timed out after 0.2s"),
        (erased, "Its transcript was erased"),
    ]:
        page.goto("about:blank")
        visit(page, site, f"run={run.run_id}")
        expect(page.locator("#outcome")).to_contain_text(words)
    expect(page.locator("#composer")).to_be_hidden()


def test_a_run_has_an_address_that_outlasts_a_reload_and_signing_in(page, site):
    run = ended(site, "say hi", label="mine")
    visit(page, site)
    rows(page).click()
    assert page.url == f"{site.address.url}/#run={run.run_id}"
    page.reload()
    expect(page.locator("#name")).to_have_text("mine")
    click(page, "Sign out")
    page.get_by_label("Token").fill(site.address.token)
    click(page, "Open the dashboard")
    expect(page.locator("#name")).to_have_text("mine")
    page.goto(f"{site.address.url}/#run=../nothing")
    expect(page.locator("#name")).to_contain_text("can't be shown")
    expect(page.get_by_role("log")).to_have_text("")


def test_history_searches_and_pages_through_archived_runs(page):
    with site_in_thread(archiveAfterMinutes=1e-9) as site:
        first = ended(site, "say oldest", label="Été")
        ended(site, "fail badly", label="broken")
        for number in range(55):
            ended(site, f"say {number}")
        visit(page, site)
        page.get_by_label("Filter").fill(first.run_id[:8])
        click(page, "Search all stored runs")
        found, text = page.locator("#found .name"), page.get_by_label("Id, label or task")
        expect(found).to_have_text(["Été"])
        found.click()
        expect(page.locator("#outcome")).to_contain_text("oldest")

        text.fill("")
        expect(found).to_have_count(50)
        click(page, "Older")
        expect(found).to_have_count(7)
        expect(page.get_by_role("button", name="Older")).to_be_disabled()
        page.get_by_label("Reason", exact=True).select_option("model error")
        expect(found).to_have_text(["broken"])
        page.reload()
        expect(found).to_have_text(["broken"])
        page.get_by_label("Reason", exact=True).select_option("")
        page.get_by_label("Status").select_option("success")
        text.fill("ÉTÉ")
        expect(found).to_have_text(["Été"])


def test_failed_leaves_out_kills(page, site):
    site.do(spawn(site, "hold a").kill)
    ended(site, "fail")
    visit(page, site)
    expect(page.locator("#views button").nth(5)).to_have_text("Failed1")
    press(page, "7")
    expect(rows(page).locator(".state")).to_have_text(["killed"])


def test_a_long_result_opens_at_its_start_rendered_and_can_be_copied(page, site):
    assert len(REPORT) > 45_000
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    run = spawn(site, "hold a")
    site.do(site.puppet.speak, "a", REPORT, None)
    result = site.do(run.wait).result
    visit(page, site, f"run={run.run_id}")
    expect(page.get_by_role("heading", name="Findings")).to_be_in_viewport()
    expect(page.get_by_role("log").locator("strong")).to_have_count(100)
    narrow = page.get_by_role("log").bounding_box()["width"]
    click(page, "Wide")
    assert page.get_by_role("log").bounding_box()["width"] > 1.5 * narrow
    click(page, "Copy")
    expect(page.get_by_role("button", name="Copied")).to_be_visible()
    assert page.evaluate("navigator.clipboard.readText()") == result


def test_markdown_makes_no_html_no_image_and_no_script_link(page, site):
    text = f"{MARKUP}\n\n![pic]({site.address.url}/pic.png) [a](javascript:alert(1)) [b](runs)"
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    run = ended(site, f"say {text}\n\n| x |\n|--:|\n| 1 |\n\n```html\n<hr>\n```")
    visit(page, site, f"run={run.run_id}")
    shown = page.locator("#outcome .markdown")
    expect(shown.locator("td")).to_have_css("text-align", "right")
    expect(shown).to_contain_text("<img src=x onerror=")
    expect(shown.locator("pre")).to_have_text("<hr>")
    expect(shown.get_by_role("link")).to_have_text(["[image: pic]"])
    assert shown.locator("img, b, hr").count() == 0
    assert not [url for url in asked if url.endswith(".png")]


def test_leaving_the_tab_keeps_the_place_and_the_streamed_text(page, site):
    def set_hidden(hidden):
        page.evaluate(
            """(value) => {
                Object.defineProperty(document, "hidden", { value, configurable: true });
                document.dispatchEvent(new Event("visibilitychange"));
            }""",
            hidden,
        )

    run, log = spawn(site, "hold a"), page.get_by_role("log")
    visit(page, site, f"run={run.run_id}")
    expect(log).to_contain_text("hold a")
    site.do(site.puppet.speak, "a", "first\n" + "line\n" * 300)
    expect(log).not_to_have_js_property("scrollTop", 0)
    log.evaluate("log => new Promise(done => { log.scrollTop = 500; log.onscrollend = done; })")
    set_hidden(True)
    site.do(site.puppet.speak, "a", "while away ")
    set_hidden(False)
    site.do(site.puppet.speak, "a", "and back")
    expect(log.locator(".draft .words")).to_have_text(re.compile(r"^first[^…]*while away and back"))
    expect(log).to_have_js_property("scrollTop", 500)


def test_an_ended_run_can_be_continued(page, site):
    run = ended(site, "fail")
    visit(page, site, f"run={run.run_id}")
    page.get_by_role("textbox", name="Continue").fill("say better now")
    press(page, "Enter")
    expect(page.locator("#outcome .markdown")).to_have_text("better now")
    expect(page.locator("#turns .user .speaker")).to_have_text(["Task", "Message"])
    assert run.run_id not in page.url
    page.go_back()
    expect(page.locator("#outcome h3")).to_have_text("No result")
    expect(page.locator("#turns .words, #turns .markdown")).to_have_text(["fail"])


def test_a_run_is_found_by_the_start_of_its_id(page, site):
    ids = [ended(site, f"say {n}").run_id for n in range(17)]
    visit(page, site, f"run={ids[3][:8].upper()}")
    expect(page.locator("#name")).to_have_text("say 3")
    assert ids[3] in page.url
    shared = max((run_id[0] for run_id in ids), key=[run_id[0] for run_id in ids].count)
    for start, words in [(shared, "more than one id starts"), ("none", "there is no run")]:
        page.goto(f"{site.address.url}/#run={start}")
        expect(page.locator("#name")).to_contain_text(words)


def test_no_link_holds_the_token_and_a_tabs_link_keeps_the_selected_run(page, site):
    run = ended(site, "say hi")
    visit(page, site)
    assert site.address.token not in page.content()
    rows(page).click()
    for tab in page.get_by_role("navigation").get_by_role("link").all():
        expect(tab).to_have_attribute("href", re.compile(f"run={run.run_id}"))


def test_a_summary_can_be_read(page):
    with site_in_thread(more_models={"lab/small": {"contextWindow": 8000}}) as site:
        run = ended(site, "big 3000", model="lab/small", mode="session")
        for _ in range(12):
            site.do((run := site.do(run.send, "big 3000")).wait)
        visit(page, site, f"run={run.run_id}")
        summary = page.locator("details", has_text=re.compile(r"Summary of \d+ turns")).first
        summary.click()
        expect(summary.locator(".words")).to_be_visible()


def test_a_branch_and_its_files_are_named(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for command in ("init -q", "-c user.name=t -c user.email=t@t commit -qm First --allow-empty"):
        subprocess.run(["git", *command.split()], check=True)
    with site_in_thread(tools={"profile": "coding"}) as site:
        run = ended(site, 'call write {"path": "new.txt", "content": "x"}', worktree=True)
        visit(page, site)
        open_tab(page, "History")
        page.locator("#found a").click()
        expect(page.locator("#outcome code").first).to_have_text(site.do(run.wait).branch)
        page.get_by_text("Changed files: 1").click()
        expect(page.locator("#outcome details pre")).to_have_text("new.txt")
