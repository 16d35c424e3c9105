"""`make pictures`: draws docs/img from real runs. `python -m benchmarks.pictures dashboard` draws only that one."""

import io
import re
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import matplotlib.pyplot as plt
from rich.console import Console

from benchmarks.contenders import ALGORITHMS, by_base, plain
from benchmarks.rig import rig
from benchmarks.shapes import serve
from governor import Governor
from governor.operate.view import render
from lab.browser import Browser
from lab.busy import busy
from lab.deployment import ROOT, deployment
from lab.fleet import peak
from lab.process import free_port

IMAGES = ROOT / "docs/img"
OURS, THEIRS, GREY = "#1a6fb5", "#d9541e", "#777777"


def starts() -> None:
    figure, axes = plt.subplots(figsize=(8, 2.9), layout="constrained")
    contestants = [
        ("Celery's rate_limit", plain("rate_limit='20/s'"), THEIRS),
        ("celery-governor", by_base("LeakyBucket('20/s')"), OURS),
    ]
    for name, source, colour in contestants:
        with rig(source) as r:
            r.stage([n] for n in range(400))()
            time.sleep(15)
            times = r.fleet.times()
        counts = Counter(int(at - times[0]) for at in times)
        heights = [counts[second] for second in range(14)]
        axes.stairs(heights, baseline=None, color=colour, linewidth=2.2)
        axes.text(7 * (colour == OURS), max(heights) + 2, name, color=colour)
    axes.axhline(20, color=GREY, linestyle=":")
    axes.text(14, 22, "the limit", color=GREY, ha="right")
    axes.set(xlabel="seconds", ylabel="starts a second", xlim=(-0.2, 14), ylim=(0, 72))
    axes.set_title('A backlog on three workers, with rate_limit="20/s"', loc="left")
    figure.savefig(IMAGES / "starts.png", dpi=110)


def algorithms() -> None:
    arrivals = [0.8] * 25 + [4 + n / 4 for n in range(8)] + [7.5] * 15
    rows = {"Calls arrive": arrivals} | {name: serve(name, 10, arrivals)[0] for name in ALGORITHMS}
    figure, all_axes = plt.subplots(len(rows), figsize=(8, 6.2), sharex=True, layout="constrained")
    for axes, (name, times) in zip(all_axes, rows.items(), strict=True):
        counts = Counter(int(at * 20 + 1e-6) for at in times)
        axes.bar(
            [n / 20 for n in counts],
            list(counts.values()),
            0.045,
            align="edge",
            color=GREY if times is arrivals else OURS,
        )
        axes.set(ylim=(0, 27 if times is arrivals else 12), xticks=range(11), xlim=(0, 10))
        axes.set_title(
            name if times is arrivals else f"{name}: at most {peak(times, 1 - 1e-7)} in a second", loc="left", size=10
        )
        axes.grid(axis="x", alpha=0.25)
    figure.supxlabel("seconds, under a limit of 10/s", size=10)
    figure.supylabel("calls in each 50 ms", size=10)
    figure.savefig(IMAGES / "algorithms.png", dpi=110)


def status() -> None:
    with tempfile.TemporaryDirectory() as folder, deployment(Path(folder)) as site:
        site.summarise(900)
        for n in range(2400):
            site.app.send_task("worker.tasks.send_mail", [f"{n}@example.com", "hello"], queue="mail")
        site.app.main = "worker"
        limiter = Governor(site.app)
        limiter.set("mail", "40/s", limit="rate")
        limiter.pause("llm", key="tenant-3", duration="5m")
        time.sleep(5)
        console = Console(width=80, record=True, file=io.StringIO(), force_terminal=True)
        console.print(render(limiter.status()["policies"]))
    picture = console.export_svg(title="celery governor status")
    (IMAGES / "status.svg").write_text(re.sub(r"@font-face \{.*?\}", "", picture, flags=re.DOTALL))  # no web fonts


def dashboard() -> None:
    with Browser() as browser, busy(free_port()) as site:
        site.run(62)  # the plots show a minute
        browser.screen(1180, 720)
        browser.get(site.url)
        browser.save_screenshot(IMAGES / "dashboard.png")


if __name__ == "__main__":
    plt.rcParams.update({"axes.spines.top": False, "axes.spines.right": False})
    IMAGES.mkdir(exist_ok=True)
    pictures = {draw.__name__: draw for draw in (starts, algorithms, status, dashboard)}
    for name in sys.argv[1:] or pictures:
        pictures[name]()
