"""How smooth the dashboard is with many runs: `python -m benchmarks.dashboard`."""

import os
import statistics
import tempfile
import time

import trio

from tests.server.browser import open_browser
from tests.server.site import site_in_thread

RUNS, SECONDS, ENDINGS_A_SECOND = 1000, 10, 20
SCROLL = """async (seconds) => {
    const list = document.getElementById("runs"), gaps = [];
    let last = await new Promise(requestAnimationFrame);
    for (const end = last + seconds * 1000; last < end; ) {
        list.scrollTop = (list.scrollTop + 60) % (list.scrollHeight - list.clientHeight);
        const now = await new Promise(requestAnimationFrame);
        gaps.push(now - last);
        last = now;
    }
    return gaps;
}"""


async def fill(site):
    for number in range(RUNS):
        await site.me.spawn("hold all", label=f"job {number}")


async def end_runs(site):
    for _ in range(SECONDS * ENDINGS_A_SECOND):
        site.puppet.speak("all", None)
        await trio.sleep(1 / ENDINGS_A_SECOND)


def main():
    with (
        tempfile.TemporaryDirectory() as folder,
        site_in_thread(state_dir=folder, maxChildrenPerAgent=RUNS) as site,
        open_browser() as browser,
    ):
        site.do(fill, site)
        page = browser.new_page(viewport={"width": 1440, "height": 900})
        began = time.perf_counter()
        page.goto(f"{site.address.url}/#token={site.address.token}")
        page.wait_for_selector(".row")
        print(f"first rows after {time.perf_counter() - began:.2f} s")

        session = page.context.new_cdp_session(page)
        session.send("Performance.enable", {"timeDomain": "threadTicks"})
        site.do(trio.lowlevel.spawn_system_task, end_runs, site)
        gaps = page.evaluate(SCROLL, SECONDS)
        used = {m["name"]: m["value"] for m in session.send("Performance.getMetrics")["metrics"]}
        cuts = statistics.quantiles(gaps, n=100)
        print(f"{len(gaps) / SECONDS:.0f} frames a second; median {cuts[49]:.1f} ms, ", end="")
        print(f"99th percentile {cuts[98]:.1f} ms")
        print(f"{1000 * used['TaskDuration'] / len(gaps):.1f} ms of the page's CPU time a frame")
        print(f"{os.cpu_count()} cores, load average {os.getloadavg()[0]:.1f}")


if __name__ == "__main__":
    main()
