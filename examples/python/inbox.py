"""Runs a handler in the transaction that claims its message, so that a repeat has no effect."""

import asyncio
from contextlib import asynccontextmanager

import psycopg


class HandlerFailed(Exception):
    """The message or its handler is to blame. The database's own trouble is a psycopg.Error."""


class Inbox:
    def __init__(self, database_url, consumer, connections):
        self._database_url = database_url
        self._consumer = consumer
        self._permits = asyncio.Semaphore(connections)
        self._idle = []
        self._last_run_alone = None

    async def check(self):
        """Fails unless the database can be reached, and has an inbox that this role may use."""
        async with self._connection() as database:
            await _try_a_claim(database)

    async def handle_once(self, message, handler):
        async with self._connection() as database:
            try:
                async with database.transaction():
                    if await _claim(database, self._consumer, message.app_id, message.message_id):
                        await handler(database, message)
                        # If the handler ignored an SQL error, COMMIT would roll back silently.
                        await database.execute("SELECT")
            except (Exception, asyncio.CancelledError) as error:
                # A handler can also meet a cancellation of its own, which is a failure like any other.
                if asyncio.current_task().cancelling():
                    raise asyncio.CancelledError from error
                # If a claim still works, the database is well.
                await _try_a_claim(database)
                raise HandlerFailed(f"{type(error).__name__}: {error}") from error

    async def may_run_alone(self, message, returns):
        """Notes that a message is about to run alone. False if its last two such runs ended the process."""
        source, message_id = message.app_id, message.message_id
        # A note is a claim under another consumer's name, so it needs no table of its own.
        notes = f"{self._consumer} (alone)"
        async with self._connection() as database:
            # Claiming is the only way to read the inbox, so these claims are rolled back.
            async with database.transaction(force_rollback=True):
                has_crashed_twice = (
                    await _claim(database, self._consumer, source, message_id)
                    and not await _claim(database, notes, source, f"{returns - 1}:{message_id}")
                    and not await _claim(database, notes, source, f"{returns - 2}:{message_id}")
                )
            # If this process ran it last, then that run ended only a connection.
            if has_crashed_twice and self._last_run_alone != (source, message_id):
                return False
            self._last_run_alone = (source, message_id)
            await _claim(database, notes, source, f"{returns}:{message_id}")
            return True

    @asynccontextmanager
    async def _connection(self):
        """Lends a connection. One that has seen any error is closed."""
        async with self._permits:
            if self._idle:
                database = self._idle.pop()
            else:
                database = await psycopg.AsyncConnection.connect(self._database_url, autocommit=True)
            try:
                yield database
            except BaseException:
                await database.close()
                raise
            self._idle.append(database)


async def _claim(database, consumer, source, message_id):
    """True the first time."""
    rows = await database.execute("SELECT postrider.inbox_claim(%s, %s, %s)", [consumer, source, message_id])
    [is_first] = await rows.fetchone()
    return is_first


async def _try_a_claim(database):
    await database.execute("BEGIN; SELECT postrider.inbox_claim('', '', gen_random_uuid()::text); ROLLBACK")
