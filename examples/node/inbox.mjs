// Runs a handler in the transaction that claims its message, so that a repeat has no effect.

import pg from "pg";

const TRIAL_CLAIM = "BEGIN; SELECT postrider.inbox_claim('', '', gen_random_uuid()::text); ROLLBACK";

// The message or its handler is to blame. Any other error is the database's own trouble.
export class HandlerFailed extends Error {}

export class Inbox {
  #pool;
  #consumer;
  #lastRunAlone;

  constructor(databaseUrl, consumer, connections) {
    this.#consumer = consumer;
    this.#pool = new pg.Pool({ connectionString: databaseUrl, max: connections });
    // A lost connection fails its next query. Without these listeners, it would also end the process.
    this.#pool.on("error", () => {});
    this.#pool.on("connect", (database) => database.on("error", () => {}));
  }

  // Fails unless the database can be reached, and has an inbox that this role may use.
  async check() {
    await this.#withConnection((database) => database.query(TRIAL_CLAIM));
  }

  async handleOnce(message, handler) {
    const { appId, messageId } = message.properties;
    await this.#withConnection(async (database) => {
      await database.query("BEGIN");
      try {
        if (await claim(database, this.#consumer, appId, messageId)) {
          await handler(database, message);
          // If the handler ignored an SQL error, COMMIT would roll back silently.
          await database.query("SELECT");
        }
        await database.query("COMMIT");
      } catch (error) {
        await database.query("ROLLBACK");
        // If a claim still works, the database is well.
        await database.query(TRIAL_CLAIM);
        throw new HandlerFailed(String(error), { cause: error });
      }
    });
  }

  // Notes that a message is about to run alone. False if its last two such runs ended the process.
  async mayRunAlone(message, returns) {
    const { appId, messageId } = message.properties;
    const identity = JSON.stringify([appId, messageId]);
    // A note is a claim under another consumer's name, so it needs no table of its own.
    const notes = `${this.#consumer} (alone)`;
    return this.#withConnection(async (database) => {
      // Claiming is the only way to read the inbox, so these claims are rolled back.
      await database.query("BEGIN");
      const hasCrashedTwice =
        (await claim(database, this.#consumer, appId, messageId)) &&
        !(await claim(database, notes, appId, `${returns - 1}:${messageId}`)) &&
        !(await claim(database, notes, appId, `${returns - 2}:${messageId}`));
      await database.query("ROLLBACK");
      // If this process ran it last, then that run ended only a connection.
      if (hasCrashedTwice && this.#lastRunAlone !== identity) {
        return false;
      }
      this.#lastRunAlone = identity;
      await claim(database, notes, appId, `${returns}:${messageId}`);
      return true;
    });
  }

  // Lends a connection. One that has seen any error is closed.
  async #withConnection(work) {
    const database = await this.#pool.connect();
    try {
      const result = await work(database);
      database.release();
      return result;
    } catch (error) {
      database.release(error);
      throw error;
    }
  }
}

// True the first time.
async function claim(database, consumer, source, messageId) {
  const sql = "SELECT postrider.inbox_claim($1, $2, $3) AS is_first";
  const { rows } = await database.query(sql, [consumer, source, messageId]);
  return rows[0].is_first;
}
