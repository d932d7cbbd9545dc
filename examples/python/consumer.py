"""Takes each message of a queue into effect exactly once, and each key's messages in order."""

import asyncio
import logging
import time

import psycopg

import broker
from inbox import HandlerFailed, Inbox

log = logging.getLogger(__name__)

PREFETCH_PER_HANDLER = 32
LONGEST_RETRY_SECONDS = 60
LOST_CONNECTION_SECONDS = 45
WATCH_SECONDS = 5
# One return is what any restart causes. A message with two may be what ends the process.
RETURNS_OF_A_SUSPECT = 2


class Consumer:
    def __init__(self, *, amqp_url, database_url, queue, handler, concurrency=8, max_attempts=5, retry_seconds=1):
        self._amqp_url = amqp_url
        self._queue = queue
        self._handler = handler
        self._prefetch = concurrency * PREFETCH_PER_HANDLER
        self._max_attempts = max_attempts
        self._retry_seconds = retry_seconds
        self._inbox = Inbox(database_url, queue, concurrency)
        self._has_subscribed = False

    async def run(self):
        """Fails if it can't start, and from then on outlasts any outage. It is safe to stop at any moment."""
        await self._inbox.check()
        while True:
            try:
                async with broker.connect(self._amqp_url) as connection:
                    await self._consume(await connection.channel())
            except Exception as error:
                if not self._has_subscribed:
                    raise
                cause = error.exceptions[0] if isinstance(error, ExceptionGroup) else error
                log.warning("can't use RabbitMQ: %r", cause)
            await asyncio.sleep(1)

    async def _consume(self, channel):
        """Consumes until the channel fails, which cancels all that runs."""
        if self._has_subscribed:
            await self._wait_for_lost_connection(channel)
        queue = await channel.get_queue(self._queue)
        await channel.set_qos(prefetch_count=self._prefetch)
        deliveries = asyncio.Queue()
        ended = asyncio.Event()
        channel.close_callbacks.add(lambda *_: ended.set())
        (await channel.get_underlay_channel()).on_consumer_cancel_callbacks.add(lambda _: ended.set())
        await queue.consume(deliveries.put)
        self._has_subscribed = True
        log.info("consuming %s", self._queue)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._dispatch(channel, deliveries, tasks))
            tasks.create_task(self._watch(channel))
            await ended.wait()
            raise ConnectionError("the subscription has ended")

    async def _count_consumers(self, channel):
        queue = await channel.get_queue(self._queue)
        return queue.declaration_result.consumer_count

    async def _watch(self, channel):
        """RabbitMQ 3.10 may tell no consumer when its queue is deleted and made again."""
        while True:
            await asyncio.sleep(WATCH_SECONDS)
            if await self._count_consumers(channel) == 0:
                raise ConnectionError("the queue has lost this consumer")

    async def _wait_for_lost_connection(self, channel):
        """The broker may still hold messages for the lost connection, and later ones would overtake them."""
        deadline = time.monotonic() + LOST_CONNECTION_SECONDS
        while time.monotonic() < deadline:
            if await self._count_consumers(channel) == 0:
                return
            log.info("waiting for the broker to let go of the lost connection")
            await asyncio.sleep(1)

    async def _dispatch(self, channel, deliveries, tasks):
        last_of_key = {}

        async def settle_in_turn(key, previous, message):
            if previous:
                await previous
            await self._settle(message)
            if last_of_key[key] is asyncio.current_task():
                del last_of_key[key]

        while True:
            message = await deliveries.get()
            returns = message.headers.get("x-delivery-count", 0) if message.redelivered else 0
            if isinstance(returns, int) and returns >= RETURNS_OF_A_SUSPECT:
                await asyncio.gather(*last_of_key.values())
                await self._settle_suspect(message, returns)
                # A crash could still lose the acknowledgement. Any answer shows that the broker has it.
                await channel.set_qos(prefetch_count=self._prefetch)
            else:
                # A message without a key waits for no other.
                key = str(message.headers["event-key"]) if "event-key" in message.headers else object()
                last_of_key[key] = tasks.create_task(settle_in_turn(key, last_of_key.get(key), message))

    async def _settle(self, message):
        """Returns once the message has taken effect or is a dead letter, and is acknowledged."""
        failures = 0
        while True:
            try:
                await self._inbox.handle_once(message, self._handler)
                break
            except HandlerFailed as failure:
                failures += 1
                if failures >= self._max_attempts:
                    await broker.dead_letter(self._amqp_url, self._queue, message, str(failure))
                    break
                await asyncio.sleep(min(self._retry_seconds * 2 ** (failures - 1), LONGEST_RETRY_SECONDS))
            except psycopg.Error as error:
                # An outage spends no attempt.
                log.warning("can't use the database: %r", error)
                await asyncio.sleep(1)
        await message.ack()

    async def _settle_suspect(self, message, returns):
        """A quorum queue counts a crash against every message that we hold, so a suspect runs alone."""
        try:
            may_run = await self._inbox.may_run_alone(message, returns)
        except psycopg.Error:
            # An outage or a missing id is then handled as for any message.
            may_run = True
        if may_run:
            await self._settle(message)
        else:
            error = "the consumer's process ended twice while it handled this message alone"
            await broker.dead_letter(self._amqp_url, self._queue, message, error)
            await message.ack()
