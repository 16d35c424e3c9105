"""`make demo`: the same batch through Celery's `rate_limit` and through ours, against a vendor that allows 20/s.

Then the vendor halves its quota, and tells nobody.
"""

import argparse
import signal
import sys
import tempfile
import time
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress
from rich.table import Table

from lab import busy
from lab.deployment import Deployment, deployment
from lab.process import until

BATCH = 120
ROUNDS = [  # the vendor's share of its quota, who tries, and with which task
    (1, "Celery's rate_limit", "lab.demo_tasks.send_sms"),
    (1, "celery-governor", "worker.tasks.send_sms"),
    (0.5, "Celery's rate_limit", "lab.demo_tasks.send_sms"),
    (0.5, "adaptive=True", "lab.demo_tasks.send_sms_adaptively"),
]


def send_batch(site: Deployment, progress: Progress, name: str, task: str) -> tuple[float, float]:
    """Returns starts a second, and the number of 429s, both as the vendor saw them."""
    bar, before, marks = progress.add_task(name, total=BATCH, refused=0), site.stats("sms"), []
    for n in range(BATCH):
        site.app.send_task(task, [f"+1555{n:07}", "hello"], ignore_result=True)

    def finished() -> bool:
        stats = site.stats("sms")
        refused = stats["refused"] - before["refused"]
        calls = stats["served"] - before["served"] + refused
        progress.update(bar, completed=calls, refused=refused)
        if calls:
            marks.append((calls, stats["seconds"], refused))
        return calls >= BATCH

    until(finished, 50, "the batch")
    (first, began, _), (last, ended, refused) = marks[0], marks[-1]
    return (last - first) / (ended - began), refused


def main() -> None:
    console = Console(highlight=False)
    console.print("Starting Redis, three workers, and a vendor that allows 20 SMS a second, and later only 10.")
    table = Table("The vendor allows", "Limited to 20/s by", "Starts a second", "429s")
    with tempfile.TemporaryDirectory() as folder, deployment(Path(folder), "-I", "lab.demo_tasks") as site:
        columns = ("{task.description:20}", BarColumn(), MofNCompleteColumn(), "429s: {task.fields[refused]:.0f}")
        with Progress(*columns, console=console) as progress:
            for share, name, task in ROUNDS:
                time.sleep(1)  # the vendor's window empties
                site.vendor("/quota", share=share, grace=0.1 if share == 1 else 0)
                rate, refused = send_batch(site, progress, name, task)
                table.add_row("20/s" if share == 1 else "10/s, unannounced", name, f"{rate:.1f}", f"{refused:.0f}")
    console.print(table)


if __name__ == "__main__":
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # unwinding is what stops the processes
        signal.signal(number, lambda *_: sys.exit("Stopped."))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dashboard", action="store_true", help="instead, keep a busy fleet running to look at")
    (busy.main if parser.parse_args().dashboard else main)()
