// Takes each message of a queue into effect exactly once, and each key's messages in order.

import { EventEmitter, on } from "node:events";
import { setTimeout as sleep } from "node:timers/promises";

import { deadLetter, withChannel } from "./broker.mjs";
import { HandlerFailed, Inbox } from "./inbox.mjs";

const PREFETCH_PER_HANDLER = 32;
const LONGEST_RETRY_SECONDS = 60;
const LOST_CONNECTION_SECONDS = 45;
const WATCH_SECONDS = 5;
// One return is what any restart causes. A message with two may be what ends the process.
const RETURNS_OF_A_SUSPECT = 2;

export class Consumer {
  #settings;
  #inbox;
  #hasSubscribed = false;

  constructor({ amqpUrl, databaseUrl, queue, handler, concurrency = 8, maxAttempts = 5, retrySeconds = 1 }) {
    const prefetch = concurrency * PREFETCH_PER_HANDLER;
    this.#settings = { amqpUrl, queue, handler, prefetch, maxAttempts, retrySeconds };
    this.#inbox = new Inbox(databaseUrl, queue, concurrency);
  }

  // Fails if it can't start, and from then on outlasts any outage. It is safe to stop at any moment.
  async run() {
    await this.#inbox.check();
    for (;;) {
      try {
        await withChannel(this.#settings.amqpUrl, (channel) => this.#consume(channel));
      } catch (error) {
        if (!this.#hasSubscribed) throw error;
        console.warn(`can't use RabbitMQ: ${error.cause ?? error}`);
      }
      await sleep(1000);
    }
  }

  // Consumes until the channel fails. A handler that runs then may finish, but no other starts.
  async #consume(channel) {
    const { queue, prefetch } = this.#settings;
    if (this.#hasSubscribed) await this.#waitForLostConnection(channel);
    const subscription = new AbortController();
    const { signal } = subscription;
    const end = () => subscription.abort(new Error("the subscription has ended"));
    channel.on("close", end);
    const arrivals = new EventEmitter();
    const deliveries = on(arrivals, "message", { signal });
    await channel.prefetch(prefetch);
    await channel.consume(queue, (message) => (message ? arrivals.emit("message", message) : end()));
    this.#hasSubscribed = true;
    console.info(`consuming ${queue}`);
    this.#watch(channel, signal).catch((error) => subscription.abort(error));

    const lastOfKey = new Map();
    for await (const [message] of deliveries) {
      signal.throwIfAborted();
      const headers = message.properties.headers ?? {};
      const returns = message.fields.redelivered ? headers["x-delivery-count"] : 0;
      if (returns >= RETURNS_OF_A_SUSPECT) {
        await Promise.all(lastOfKey.values());
        await this.#settleSuspect(channel, message, returns, signal);
        // A crash could still lose the acknowledgement. Any answer shows that the broker has it.
        await channel.prefetch(prefetch);
      } else {
        // A message without a key waits for no other.
        const key = headers["event-key"]?.toString() ?? Symbol();
        const turn = Promise.resolve(lastOfKey.get(key))
          .then(() => this.#settle(channel, message, signal))
          .catch((error) => subscription.abort(error))
          .then(() => {
            if (lastOfKey.get(key) === turn) lastOfKey.delete(key);
          });
        lastOfKey.set(key, turn);
      }
    }
  }

  // RabbitMQ 3.10 may tell no consumer when its queue is deleted and made again.
  async #watch(channel, signal) {
    for (;;) {
      await sleep(WATCH_SECONDS * 1000, null, { signal });
      const { consumerCount } = await channel.checkQueue(this.#settings.queue);
      if (consumerCount === 0) throw new Error("the queue has lost this consumer");
    }
  }

  // The broker may still hold messages for the lost connection, and later ones would overtake them.
  async #waitForLostConnection(channel) {
    const deadline = performance.now() + LOST_CONNECTION_SECONDS * 1000;
    while (performance.now() < deadline) {
      const { consumerCount } = await channel.checkQueue(this.#settings.queue);
      if (consumerCount === 0) return;
      console.info("waiting for the broker to let go of the lost connection");
      await sleep(1000);
    }
  }

  // Returns once the message has taken effect or is a dead letter, and is acknowledged.
  async #settle(channel, message, signal) {
    const { amqpUrl, queue, handler, maxAttempts, retrySeconds } = this.#settings;
    let failures = 0;
    for (;;) {
      signal.throwIfAborted();
      try {
        await this.#inbox.handleOnce(message, handler);
        break;
      } catch (error) {
        if (!(error instanceof HandlerFailed)) {
          // An outage spends no attempt.
          console.warn(`can't use the database: ${error}`);
          await sleep(1000);
          continue;
        }
        failures += 1;
        if (failures >= maxAttempts) {
          await deadLetter(amqpUrl, queue, message, error.message, signal);
          break;
        }
        await sleep(1000 * Math.min(retrySeconds * 2 ** (failures - 1), LONGEST_RETRY_SECONDS));
      }
    }
    channel.ack(message);
  }

  // A quorum queue counts a crash against every message that we hold, so a suspect runs alone.
  async #settleSuspect(channel, message, returns, signal) {
    signal.throwIfAborted();
    // If it can't be judged, it runs. An outage or a missing id is then handled as for any message.
    const mayRun = await this.#inbox.mayRunAlone(message, returns).catch(() => true);
    if (mayRun) {
      await this.#settle(channel, message, signal);
    } else {
      const error = "the consumer's process ended twice while it handled this message alone";
      await deadLetter(this.#settings.amqpUrl, this.#settings.queue, message, error, signal);
      channel.ack(message);
    }
  }
}
