"""Tells the threads that work for the running task from those that an earlier task left behind.

A thread carries no mark of whom it works for, so this goes by what each was in the midst of when the task began.
"""

import sys
import threading
from types import FrameType

# The loop of each standard pool's threads, and its name for the queue that it serves.
_POOLS = {("concurrent.futures.thread", "_worker"): "work_queue", ("multiprocessing.pool", "worker"): "inqueue"}


def work_under_way() -> set[FrameType]:
    """For each other thread, the call that it will be inside until its present work is done."""
    tops = sys._current_frames()
    tops.pop(threading.get_ident(), None)
    return {frame for top in tops.values() if (frame := _work(_stack(top)))}


def is_inside(work: set[FrameType]) -> bool:
    return bool(work) and not work.isdisjoint(_stack(sys._getframe(1)))


def _work(stack: list[FrameType]) -> FrameType | None:
    for depth, frame in enumerate(stack):
        if name := _POOLS.get((frame.f_globals.get("__name__", ""), frame.f_code.co_name)):
            if (queue := frame.f_locals.get(name)) and not queue.empty():
                return frame  # with a backlog, the next job is old too
            return stack[depth + 1] if depth + 1 < len(stack) else None
    return stack[0]


def _stack(frame: FrameType | None) -> list[FrameType]:
    """Outermost first."""
    frames = []
    while frame:
        frames.append(frame)
        frame = frame.f_back
    return frames[::-1]
