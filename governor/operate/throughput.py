"""Start rates, from the count of admissions in each of the last seconds. It does no I/O."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

HISTORY = 60  # seconds
MIN_UTILIZATION = 0.6  # with a backlog, a limit that is used less than this is not what tasks wait for
_MIN_STARTS = 3  # fewer give no rate; as many in one second, with too few after them, are a burst


def parse_history(fields: Mapping[str, str], second: int) -> list[int]:
    """Admissions in each whole second before `second`, oldest first. `fields` has the total at the start of each."""
    marks = sorted(tuple(map(int, value.split())) for field, value in fields.items() if field.startswith("at:"))
    counts = {
        at: after - before for (at, before), (_, after) in pairwise([*marks, (0, int(fields.get("admitted", 0)))])
    }
    return [max(0, counts.get(at, 0)) for at in range(second - HISTORY, second)]


def get_current_rate(history: Sequence[int]) -> float:
    """Starts in a second: over three seconds, or as many more since the last burst as it takes to see a few."""
    if sum(history[-3:]) >= _MIN_STARTS:
        return sum(history[-3:]) / 3
    bursts = [index for index, count in enumerate(history) if count >= _MIN_STARTS]
    # The second after a burst may hold the end of it.
    recent = history[bursts[-1] + 2 :] if bursts else history
    if not any(recent):
        return _get_periodic_rate(history) if bursts else 0.0
    span = next((seconds for seconds in (10, 30) if sum(recent[-seconds:]) >= _MIN_STARTS), HISTORY)
    window = recent[-span:]
    first = next(index for index, count in enumerate(window) if count)
    if not bursts and _MIN_STARTS <= sum(window) == sum(recent) and first > len(window) / sum(window):
        return sum(window[first + 1 :]) / max(3, len(window) - first - 1)  # the starts began within the window
    return sum(window) / len(window)


def _get_periodic_rate(history: Sequence[int]) -> float:
    """The mean over one cycle, where a window releases a burst in each period. It is 0 once a burst is overdue."""
    onsets = [index for index in range(1, len(history)) if history[index] and not history[index - 1]]
    if len(onsets) < 2 or len(history) - onsets[-1] > onsets[-1] - onsets[-2] + 1:
        return 0.0
    return sum(history[onsets[-1] :]) / (onsets[-1] - onsets[-2])


def get_sustained_rate(history: Sequence[int], backlog_seconds: float) -> float | None:
    """The mean rate while a backlog has stood, if that is long enough to tell and the rate has not just risen."""
    counts = history[len(history) - max(0, min(30, int(backlog_seconds))) :]
    # Idle seconds at the start, or three in a row, were a pause or an outage. The second after them is incomplete.
    idle = [index for index in range(len(counts)) if not any(counts[max(0, index - 2) : index + 1])]
    counts = counts[idle[-1] + 2 :] if idle else counts
    if len(counts) < 7 or sum(counts) < 20:
        return None
    rate = sum(counts) / len(counts)
    return rate if sum(counts[-3:]) / 3 <= 1.5 * rate else None


def get_backlog_rate(history: Sequence[int], oldest_wait: float) -> float:
    """Starts in a second, since tasks began to wait; 0 until that can be told. Slots may free in bursts, far apart."""
    since = history[-int(oldest_wait) - 1 :]
    for span, min_busy_seconds in ((10, 8), (HISTORY, 2)):
        counts = since[-span:]
        if len(busy := [second for second, count in enumerate(counts) if count]) >= min_busy_seconds:
            return sum(counts[busy[0] + 1 :]) / (busy[-1] - busy[0])
    return 0.0
