// Connects to RabbitMQ, and copies a message to its queue's dead-letter queue.

import { setTimeout as sleep } from "node:timers/promises";

import amqp from "amqplib";

// Gives `work` a new channel, on a connection of its own that is closed afterwards.
export async function withChannel(amqpUrl, work) {
  // URL's own error would show the password.
  if (!URL.canParse(amqpUrl)) throw new Error("the broker's URL is malformed: percent-encode its password");
  const url = new URL(amqpUrl);
  // With this heartbeat, the broker lets go of a broken connection within about 30 seconds.
  url.searchParams.set("heartbeat", "10");
  const connection = await amqp.connect(url.href, { timeout: 10_000, noDelay: true });
  // An error closes the channel and fails its calls. Without these listeners, it would also end the process.
  connection.on("error", () => {});
  try {
    const channel = await connection.createConfirmChannel();
    channel.on("error", () => {});
    await work(channel);
  } finally {
    await connection.close().catch(() => {});
  }
}

// Returns once `<queue>.dlq` has a copy for `postrider dlq import`. Until then the key waits.
export async function deadLetter(amqpUrl, queue, message, error, signal) {
  const headers = {
    "postrider-routing-key": message.fields.routingKey,
    ...message.properties.headers,
    "postrider-rejected-by": queue,
    "postrider-error": error.slice(0, 2000),
  };
  const properties = { ...message.properties, headers, deliveryMode: 2 };
  // These would send the copy to further queues, let it expire, and have the broker refuse it.
  delete headers.CC;
  delete properties.expiration;
  delete properties.userId;
  for (;;) {
    signal.throwIfAborted();
    try {
      // An alarm blocks each connection that publishes, so this must not be the one that acknowledges.
      await withChannel(amqpUrl, (channel) => publish(channel, `${queue}.dlq`, message.content, properties));
      break;
    } catch (failure) {
      console.warn(`can't send a message to ${queue}.dlq, and its key waits: ${failure}`);
      await sleep(1000);
    }
  }
  console.warn(`gave up on message ${JSON.stringify(properties.messageId)}, and sent it to ${queue}.dlq`);
}

function publish(channel, queue, content, properties) {
  return new Promise((resolve, reject) => {
    // The broker also confirms a message that no queue takes, but first it returns it.
    channel.on("return", () => reject(new Error("there is no such queue")));
    const onConfirm = (error) => (error ? reject(error) : resolve());
    channel.sendToQueue(queue, content, { ...properties, mandatory: true }, onConfirm);
  });
}
