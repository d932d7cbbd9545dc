"""Connects to RabbitMQ, and copies a message to its queue's dead-letter queue."""

import asyncio
import copy
import logging
from contextlib import asynccontextmanager

import aio_pika
from yarl import URL

log = logging.getLogger(__name__)


@asynccontextmanager
async def connect(amqp_url):
    # With this heartbeat, the broker lets go of a broken connection within about 30 seconds.
    url = URL(amqp_url).update_query(heartbeat=10)
    try:
        async with await aio_pika.connect(url, timeout=10) as connection:
            yield connection
    except asyncio.CancelledError as error:
        if asyncio.current_task().cancelling():
            raise
        # Nobody has cancelled this task. The library can end a call so when its connection closes.
        raise ConnectionError("the connection has closed") from error


async def dead_letter(amqp_url, queue, message, error):
    """Returns once `<queue>.dlq` has a copy for `postrider dlq import`. Until then the key waits."""
    letter = copy.copy(message)
    letter.headers = {
        "postrider-routing-key": message.routing_key,
        **message.headers,
        "postrider-rejected-by": queue,
        "postrider-error": error[:2000].encode(errors="replace").decode(),
    }
    # These would send the copy to further queues, let it expire, and have the broker refuse it.
    letter.headers.pop("CC", None)
    letter.expiration = None
    letter.user_id = None
    letter.delivery_mode = aio_pika.DeliveryMode.PERSISTENT
    while True:
        try:
            await _publish(amqp_url, f"{queue}.dlq", letter)
            break
        except Exception as failure:
            # The exception's text can hold the message's body.
            log.warning("can't send a message to %s.dlq, and its key waits: %s", queue, type(failure).__name__)
            await asyncio.sleep(1)
    log.warning("gave up on message %r, and sent it to %s.dlq", message.message_id, queue)


async def _publish(amqp_url, queue, letter):
    # An alarm blocks each connection that publishes, so this must not be the one that acknowledges.
    async with connect(amqp_url) as connection:
        channel = await connection.channel(publisher_confirms=True, on_return_raises=True)
        await channel.default_exchange.publish(letter, routing_key=queue, mandatory=True)
