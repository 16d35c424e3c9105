"""What a process remembers of its writes to Redis, so that it can restore them after a rollback.

`lua/lib/epochs.lua` detects the rollback, and `lua/lib/journal.lua` makes the records, which are opaque here.
"""

import mmap
from collections.abc import Sequence
from struct import Struct
from typing import Any
from zlib import crc32

SLOT_COUNT, SLOT_BYTES = 8192, 256
_SLOT_HEADER = Struct("<qIH")  # the record's sequence, checksum and length
_MAX_RECORD_BYTES = SLOT_BYTES - _SLOT_HEADER.size
_SEQUENCE, _EPOCH, _NEXT_SLOT = range(3)


class Journal:
    """The latest charges are in a ring buffer that forked processes share, since a pool process makes no heartbeat.

    Writers take no lock. A charge that is overwritten, or too long for a slot, still counts in its limit's total.
    """

    def __init__(self) -> None:
        self._ring = mmap.mmap(-1, SLOT_COUNT * SLOT_BYTES)
        self._shared = memoryview(mmap.mmap(-1, mmap.PAGESIZE)).cast("q")
        self._epoch = self._controls_version = 0
        self._controls: dict[bytes, tuple[int, bytes]] = {}
        self._totals: dict[bytes, bytes] = {}

    @property
    def epoch(self) -> int:
        """The epoch of which Redis has every write that this process knows, or 0 before the first reply."""
        return self._epoch or self._shared[_EPOCH]

    def format_position(self) -> str:
        return f"{self._shared[_SEQUENCE]} {self._epoch or self._shared[_EPOCH]} {self._controls_version}"

    def record_reply(self, reply: Sequence[Any]) -> Any:
        """Keeps the records in `reply`, and returns the script's own result."""
        result, sequence, epoch, *records = reply
        shared = self._shared
        if not self._epoch:
            self._epoch = shared[_EPOCH] = shared[_EPOCH] or epoch
        if sequence > shared[_SEQUENCE]:
            shared[_SEQUENCE] = sequence
        for record in records:
            if type(record) is not bytes:
                self._store_named_record(*record)
            elif len(record) <= _MAX_RECORD_BYTES:
                index = shared[_NEXT_SLOT]
                shared[_NEXT_SLOT] = (index + 1) % SLOT_COUNT
                slot = _SLOT_HEADER.pack(sequence, crc32(record), len(record)) + record
                self._ring[index * SLOT_BYTES : index * SLOT_BYTES + len(slot)] = slot
        return result

    def get_controls(self) -> list[bytes]:
        return [record for _, record in self._controls.copy().values()]

    def get_charges(self, epoch: int, lost_after: int) -> list[bytes]:
        """The charges to replay in `epoch`: those after the sequence `lost_after`, in order, and then the totals."""
        charges = []
        is_replayed = self._shared[_EPOCH] == epoch  # by another process
        for offset in range(0, len(self._ring), SLOT_BYTES) if not is_replayed else ():
            sequence, checksum, length = _SLOT_HEADER.unpack_from(self._ring, offset)
            if sequence > lost_after:
                record = self._ring[offset + _SLOT_HEADER.size : offset + _SLOT_HEADER.size + length]
                if crc32(record) == checksum:
                    charges.append((sequence, record))
        return [record for _, record in sorted(charges)] + list(self._totals.copy().values())

    def enter_epoch(self, epoch: int) -> None:
        self._epoch = self._shared[_EPOCH] = epoch

    def _store_named_record(self, name: bytes, version: int, record: bytes) -> None:
        if not version:
            self._totals[name] = record
        elif version > self._controls.get(name, (0,))[0]:
            self._controls[name] = version, record
            self._controls_version = max(self._controls_version, version)
