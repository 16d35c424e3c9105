"""The cost of one 429 that the vendor's quota does not explain, on a simulated clock."""

import tempfile
from functools import partial
from itertools import product
from pathlib import Path

from benchmarks.rig import Figures, Rows
from governor import LeakyBucket, Policy
from lab.servers import Redis
from lab.simulation import Scene, Simulation
from worker.quotas import Bucket, Quota, Window

RATES = [(20, 60), (2, 1), (20, 1)]  # (count, period in seconds)
STRAY_SECONDS = 10


def measure_loss(vendor: type[Quota], header_style: str) -> Figures:
    """Returns, for each rate, the percentage of the quota that is unused in the minute after the 429."""
    figures = {}
    with tempfile.TemporaryDirectory() as directory, Redis(Path(directory)) as redis:
        for count, period in RATES:
            policy = Policy("api", LeakyBucket(f"{count}/{period}s", name="requests"), adaptive=True)
            scene = Scene(
                vendor(count, period), header_style, share=1, replies=(0.05, 0.4), stray_times=(STRAY_SECONDS,), ends=75
            )
            run = Simulation(redis.port, policy, scene).run()
            throttled_at = next(call.at for call in run.calls if call.at >= STRAY_SECONDS and not call.served)
            figures[f"lost at {count}/{period}s, %"] = 100 * (1 - run.used(throttled_at, throttled_at + 60))
    return figures


def create_rows() -> Rows:
    return {
        f"{vendor.__name__.lower()}, {header_style or 'no'} headers": partial(measure_loss, vendor, header_style)
        for vendor, header_style in product([Bucket, Window], ["", "openai"])
    }
