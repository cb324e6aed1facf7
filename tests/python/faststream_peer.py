"""Prints the first message of a Redis stream as FastStream has it: URL STREAM."""

import asyncio
import json
import sys

from faststream.redis import RedisBroker, StreamSub


async def main():
    broker = RedisBroker(sys.argv[1], logger=None)
    first: asyncio.Queue[dict] = asyncio.Queue()

    @broker.subscriber(stream=StreamSub(sys.argv[2], last_id="0"))
    async def take(body: dict):
        await first.put(body)

    await broker.start()
    print(json.dumps(await asyncio.wait_for(first.get(), 60)))
    await broker.stop()


asyncio.run(main())
