"""How the report of a large training graph loads and responds, in Chromium's CPU time."""

import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from playwright.sync_api import Page, sync_playwright
from synthetic_graphs import MIB, transformer

LAYERS_FOR_50_000_TENSORS = 834
HOVERS = 50


def measure(page: Page, path: Path) -> None:
    tools = page.context.new_cdp_session(page)
    tools.send("Performance.enable", {"timeDomain": "threadTicks"})

    def busy_seconds() -> float:
        page.evaluate("new Promise((done) => requestAnimationFrame(() => setTimeout(done)))")
        metrics = tools.send("Performance.getMetrics")["metrics"]
        return next(metric["value"] for metric in metrics if metric["name"] == "TaskDuration")

    def timed(what: str, action: Callable[[], object], count: int = 1) -> None:
        before = busy_seconds()
        action()
        print(f"{what:<24}{1000 * (busy_seconds() - before) / count:>8.1f} ms")

    timed("load", lambda: page.goto(path.as_uri()))
    for section in ("timeline", "arena"):
        canvas = page.locator(f"#{section} canvas")
        canvas.hover(position={"x": 200, "y": 100})
        top = canvas.bounding_box()["y"]

        def drag(y: float = top) -> None:
            page.mouse.down()
            page.mouse.move(400, y + 100)
            page.mouse.up()

        timed(
            f"{section}: hover", lambda y=top: page.mouse.move(900, y + 250, steps=HOVERS), HOVERS
        )
        timed(f"{section}: click", lambda y=top: page.mouse.click(900, y + 250))
        timed(f"{section}: zoom", drag)


def main() -> None:
    text = transformer(LAYERS_FOR_50_000_TENSORS)
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        graph, path = Path(folder, "graph.json"), Path(folder, "page.html")
        graph.write_text(text)
        line = [sys.executable, "-m", "lowwater", "plan", graph, "--budget", "25%"]
        subprocess.run([*line, "--report", path], check=True)
        count = len(json.loads(text)["tensors"])
        print(f"{count:,} tensors, in a page of {path.stat().st_size / MIB:.1f} MiB")
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        measure(browser.new_page(viewport={"width": 1100, "height": 800}), path)


if __name__ == "__main__":
    main()
