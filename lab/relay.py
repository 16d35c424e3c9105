"""`python relay.py PORT TARGET_PORT SECONDS`: relays TCP on loopback, and adds so much to each round trip."""

import asyncio
import sys
from contextlib import closing, suppress


async def carry(source: asyncio.StreamReader, sink: asyncio.StreamWriter, delay: float) -> None:
    """Reads on while earlier bytes are on their way, as a long wire does, so the delay costs no throughput."""
    loop, wire = asyncio.get_running_loop(), asyncio.Queue[bytes]()
    with suppress(OSError):
        while data := await source.read(2**16):
            wire.put_nowait(data)
            # Timers that fall due together may fire in any order, so each takes the oldest bytes.
            loop.call_later(delay, lambda: sink.write(wire.get_nowait()))
    await asyncio.sleep(delay + 0.001)
    sink.close()


async def main(port: int, target: int, round_trip: float) -> None:
    async def relay(from_client: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
        with closing(to_client), suppress(OSError):
            from_server, to_server = await asyncio.open_connection("127.0.0.1", target)
            one_way = round_trip / 2
            await asyncio.gather(carry(from_client, to_server, one_way), carry(from_server, to_client, one_way))

    server = await asyncio.start_server(relay, "127.0.0.1", port, backlog=1024)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3])))
