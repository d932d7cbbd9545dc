"use strict";

const POLL_MS = 1000;
const TIMEOUT_MS = 3000;
const CHART_MS = 120_000;
/** Rates and latencies cover this long, since events often come in bursts. */
const AVERAGE_MS = 10_000;
const SHORTEST_AVERAGE_MS = 2_500;
const FIRST_PROBLEMS = 3;
const MAX_QUEUE_ROWS = 50;
const STATES = {
  starting: ["idle", "This relay has not reached both servers yet."],
  streaming: ["good", "This relay holds the slot, and events flow from Postgres to RabbitMQ."],
  standby: ["idle", "Another relay holds the slot. This one takes over when that one stops."],
  blocked: ["warn", "Some or all events wait in Postgres. They go on in order once the cause is gone."],
  reconnecting: ["warn", "This relay has lost a server and keeps trying. Events wait in Postgres."],
  halted: ["bad", "Nothing is sent until a person acts."],
  unreachable: ["bad", "The relay is not answering. Any figures below are old."],
};
const LEVEL_TONES = { error: "bad", warning: "warn" };

// Formats. What is not measured is a dash, never a zero.

const known = format => value => (Number.isFinite(value) ? format(value) : "–");
const rounded = value => value.toLocaleString("en", { maximumFractionDigits: value < 10 ? 1 : 0 });
const inUnits = units => known(value => {
  const [size, name] = units.findLast(([size]) => value >= size) ?? units[0];
  return rounded(value / size) + name;
});
const count = known(rounded);
const compact = inUnits([[1, ""], [1e3, "k"], [1e6, "M"]]);
const bytes = inUnits([" B", " KiB", " MiB", " GiB", " TiB"].map((name, power) => [1024 ** power, name]));
const duration = inUnits([[0.001, " ms"], [1, " s"], [60, " min"], [3600, " h"], [86400, " d"]]);
const sum = values => values.reduce((total, value) => total + (value ?? NaN), 0);
const range = bucket => {
  if (!bucket) return "–";
  if (!bucket.low) return `< ${duration(bucket.high)}`;
  if (!Number.isFinite(bucket.high)) return `> ${duration(bucket.low)}`;
  const [low, high] = [duration(bucket.low), duration(bucket.high)];
  const [number, unit] = low.split(" ");
  return `${high.endsWith(` ${unit}`) ? number : low}–${high}`;
};

// Elements. Names come from the config and the database, so they only ever become text nodes.

const byId = id => document.getElementById(id);

function fill(node, attributes, children) {
  Object.entries(attributes).forEach(([name, value]) => node.setAttribute(name, value));
  node.append(...children);
  return node;
}
const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS(byId("lag-chart").namespaceURI, tag), attributes, children);
const pill = (tone, text) => html("span", { class: "pill", "data-tone": tone }, text);
const command = text => html("span", { class: "command" },
  html("code", {}, ...text.split(" ").flatMap(word => [" ", html("span", {}, word)]).slice(1)),
  html("button", { type: "button", "aria-label": `Copy ${text}` }, "Copy"));
const sentence = text => text.replace(/^[a-z]/, letter => letter.toUpperCase()).replace(/[^.]$/, "$&.");
const commands = texts => html("div", { class: "commands" }, ...texts.map(command));
const code = text => html("code", {}, text);
const prose = (text, quoted = code) => text.split("`").map((part, index) => (index % 2 ? quoted(part) : part));
/** In a fix, what is quoted may be a command to run. */
const fixProse = text => prose(text, part => (/^(postrider|rabbitmq\S*) /.test(part) ? command(part) : code(part)));

async function copy(button) {
  const text = button.previousSibling;
  getSelection().selectAllChildren(text);
  try {
    await navigator.clipboard.writeText(text.textContent);
  } catch {
    // Browsers keep the clipboard from a page that is served over plain HTTP by another host.
    if (!document.execCommand("copy")) return;
  }
  button.textContent = "Copied";
}

/** Sets a node's children. It leaves alone what has not changed, so that a selection survives a poll. */
function show(target, ...children) {
  const wanted = children.map(child => (child instanceof Node ? child : new Text(child)));
  wanted.forEach((node, index) => {
    const old = target.childNodes[index];
    if (!old) target.append(node);
    else if (old.cloneNode().isEqualNode(node.cloneNode())) show(old, ...node.childNodes);
    else old.replaceWith(node);
  });
  [...target.childNodes].slice(wanted.length).forEach(node => node.remove());
}

/** A heading that starts with # makes a column of numbers. */
function showTable(id, headings, rows, whenEmpty = "") {
  const columns = headings.map(text => ({ "data-label": text.replace("#", ""), class: text[0] === "#" ? "number" : "" }));
  const head = html("tr", {}, ...columns.map(column => html("th", column, column["data-label"])));
  const body = rows.map(row => html("tr", {}, ...row.map((cell, index) => html("td", columns[index], cell))));
  if (rows.length) show(byId(id), html("thead", {}, head), html("tbody", {}, ...body));
  else show(byId(id), html("tbody", {}, html("tr", {}, html("td", { class: "muted" }, html("p", {}, ...prose(whenEmpty))))));
}

// Measurements

/** One metric's values in Prometheus' text format, by the value of its only label. */
function byLabel(metrics, name, label) {
  const lines = metrics.matchAll(new RegExp(`^${name}\\{${label}="((?:[^"\\\\]|\\\\.)*)"\\} (\\S+)$`, "gm"));
  const unescaped = text => text.replace(/\\(.)/g, (_, letter) => (letter === "n" ? "\n" : letter));
  return new Map([...lines].map(([, key, value]) => [unescaped(key), Number(value)]));
}

/** The bucket that holds a quantile. Where in the bucket it lies is not known, so no guess is made. */
function quantile(share, buckets) {
  const rank = share * buckets.at(-1)?.[1];
  if (!(rank > 0)) return undefined;
  const index = buckets.findIndex(([, seen]) => seen >= rank);
  return { low: buckets[index - 1]?.[0] ?? 0, high: buckets[index][0] };
}

/** The counters now, and what happened since an earlier reading of the same process. */
function measure(status, metrics) {
  const time = Date.now();
  const process = metrics.match(/^process_start_time_seconds (\S+)$/m)?.[1];
  const published = byLabel(metrics, "postrider_events_published_total", "route");
  const buckets = byLabel(metrics, "postrider_commit_to_confirm_seconds_bucket", "le");
  const earlier = readings.filter(old => old.published && old.process === process && time - old.time >= SHORTEST_AVERAGE_MS);
  const base = earlier.findLast(old => time - old.time >= AVERAGE_MS - POLL_MS / 2) ?? earlier[0];
  const growth = (now, then) => (now >= then ? now - then : NaN);
  const perSecond = ([route, total]) => [route, (growth(total, base?.published.get(route)) * 1000) / (time - base?.time)];
  const rates = new Map([...published].map(perSecond));
  const bound = text => (text === "+Inf" ? Infinity : Number(text));
  const recent = [...buckets].map(([le, total]) => [bound(le), growth(total, base?.buckets.get(le))]);
  const [p50Bucket, p99Bucket] = [quantile(0.5, recent), quantile(0.99, recent)];
  const [p50, p99] = [p50Bucket, p99Bucket].map(bucket => (bucket?.high === Infinity ? bucket.low : bucket?.high));
  const rate = rates.size ? sum([...rates.values()]) : NaN;
  const lag = status.server?.slot_lag_bytes;
  return { time, process, published, buckets, rates, rate, p50Bucket, p99Bucket, p50, p99, lag };
}

// Views

function showBanner({ state, problems, state_seconds: seconds }) {
  const [stateTone, meaning] = STATES[state] ?? ["warn", ""];
  const tone = stateTone === "bad" ? stateTone : LEVEL_TONES[problems[0]?.level] ?? stateTone;
  const counted = number => `${number} ${number === 1 ? "problem" : "problems"}`;
  const item = problem => html("li", { "data-tone": LEVEL_TONES[problem.level] },
    html("p", { class: "what" }, ...prose(sentence(problem.what))),
    html("p", {}, ...fixProse(problem.fix)),
    commands(problem.commands));
  const more = problems.slice(FIRST_PROBLEMS);
  document.title = `${state}${problems.length ? `, ${counted(problems.length)}` : ""} · Postrider`;
  document.body.classList.toggle("stale", state === "unreachable");
  byId("banner").dataset.tone = tone;
  byId("path").dataset.tone = stateTone;
  byId("more").hidden = !more.length;
  show(byId("state"), state);
  show(byId("since"), seconds >= 1 ? `for ${duration(Math.round(seconds))}` : "");
  show(byId("verdict"), problems.length ? pill(tone, counted(problems.length)) : "");
  show(byId("meaning"), meaning);
  show(byId("problems"), ...problems.slice(0, FIRST_PROBLEMS).map(item));
  show(byId("more-count"), `${more.length} more`);
  show(byId("more-problems"), ...more.map(item));
}

function showPath(status, reading) {
  const { server, routes, queues } = status;
  const stage = (title, names, facts) => html("li", { class: "card" },
    html("h2", {}, title),
    html("p", { title: names }, names),
    html("dl", {}, ...Object.entries(facts).flatMap(([name, value]) => [html("dt", {}, name), html("dd", {}, value)])));
  const main = queues.filter(queue => queue.role === "main");
  const total = (some, field) => (some.length ? count(sum(some.map(queue => queue[field]))) : "–");
  const headroom = server?.wal_headroom_bytes;
  show(byId("path"),
    stage("Postgres", server ? status.tables.join(", ") || "postrider.emit only" : "Not measured", {
      "Retained WAL": bytes(server?.retained_wal_bytes),
      "Headroom": headroom === null ? "no limit" : bytes(Math.max(headroom, 0)),
      "Checkpoint age": duration(server?.checkpoint_age_seconds),
      ...(server?.existing_rows_left ? { "Existing rows left": count(server.existing_rows_left) } : {}),
    }),
    stage("Relay", `Window ${count(status.window.messages)} / ${count(status.window.limit)}`, {
      "Unconfirmed": count(status.window.unconfirmed),
      "Waiting on keys": count(status.window.waiting_on_keys),
      "Spooled": server ? count(sum(server.spool.groups.map(group => group.events))) : "–",
      "Oldest unsettled": duration(status.oldest_unsettled_seconds),
    }),
    stage("Routes", routes.map(route => route.name).join(", "), {
      "Published": count(status.published),
      "Per second": count(reading.rate),
      "Dead letters": server ? count(sum(Object.values(server.dead_letters))) : "–",
    }),
    stage("Queues", main.map(queue => queue.name).join(", ") || "None is watched", {
      "Ready": total(main, "messages"),
      "Consumers": total(main, "consumers"),
      "Rejected": total(queues.filter(queue => queue.role === "dead_letter"), "messages"),
    }));
}

function showSpool({ server, spool_limit_bytes: limit }) {
  const groups = server?.spool.groups ?? [];
  byId("spool-card").hidden = !groups.length;
  show(byId("spool-note"), `They wait in Postgres, in order, and use ${bytes(server?.spool.bytes)} of ${bytes(limit)}.`);
  showTable("spool", ["Route", "Why", "#Events", "#Oldest"], groups.map(group => [
    group.route || "–",
    html("p", { class: "cause" }, group.why),
    count(group.events),
    duration(group.oldest_age_seconds),
  ]));
}

function showDeadLetters({ server, dead_letter_advice: advice }) {
  const groups = server?.dead_letter_groups ?? [];
  byId("dead-letters-card").hidden = !groups.length;
  showTable("dead-letters", ["State", "Route", "Cause", "#Count", "#Oldest", "What to do"], groups.map((group, index) => [
    pill(group.state === "dead" ? "bad" : "warn", group.state),
    group.route || "–",
    html("p", { class: "cause" }, ...prose(advice[index].cause)),
    count(group.count),
    duration(group.oldest_age_seconds),
    html("div", {}, html("p", {}, ...prose(advice[index].fix)), commands(advice[index].commands)),
  ]));
}

/** The colour comes from the queue's problem, so that the table and the banner agree. */
function queueHealth({ role, down, messages, consumers, fill }, problem) {
  const tone = LEVEL_TONES[problem?.level];
  if (down) return pill(tone, "down");
  if (messages === null) return pill(role === "main" ? "warn" : "idle", "not measured");
  if (role === "dead_letter") return messages ? pill(tone, "has rejects") : pill("idle", "empty");
  if (tone === "bad") return pill(tone, "full");
  if (role === "stream") return pill("idle", "stream");
  if (consumers === 0) return pill(tone ?? "idle", "no consumer");
  if (tone && fill) return pill(tone, "nearly full");
  return consumers ? pill("good", "consumed") : pill("idle", "running");
}

function showQueues({ queues, problems, management }) {
  const nameOf = (name, broker) => (broker ? `${name} on ${broker}` : name);
  const places = new Map(problems.map((problem, place) => [nameOf(problem.queue, problem.broker), place]));
  const place = queue => places.get(nameOf(queue.name, queue.broker)) ?? problems.length;
  const limit = ({ max_length: length, max_bytes: size }) =>
    [length !== null && count(length), size !== null && bytes(size)].filter(Boolean).join(", ") || "–";
  const shown = [...queues].sort((first, second) => place(first) - place(second)).slice(0, MAX_QUEUE_ROWS);
  showTable("queues", ["Queue", "Status", "From routes", "#Ready", "#Limit", "#Consumers"], shown.map(queue => [
    nameOf(queue.name, queue.broker),
    queueHealth(queue, problems[place(queue)]),
    queue.routes.join(", ") || "–",
    count(queue.messages),
    limit(queue),
    count(queue.consumers),
  ]), "No queue is watched.");
  const notes = [
    queues.length > shown.length && `${count(queues.length - shown.length)} more are in the JSON and the metrics.`,
    management === "not_configured" && "Set `management_url` to see every bound queue, and not only each `[[queue]]`.",
  ];
  show(byId("queues-note"), ...prose(notes.filter(Boolean).join(" ")));
}

/** A config with one broker gives it no name, and the banner says all there is to say of it. */
function showBrokers({ brokers, routes }) {
  const named = brokers.filter(broker => broker.name);
  const health = up => (up === null ? pill("idle", "not tried") : up ? pill("good", "up") : pill("bad", "down or blocked"));
  byId("brokers-card").hidden = !named.length;
  showTable("brokers", ["Broker", "Status", "Routes", "Management API"], named.map(({ name, up, management }) => [
    name,
    health(up),
    routes.filter(route => route.broker === name).map(route => route.name).join(", ") || "–",
    management.replace("_", " "),
  ]));
}

function showRoutes({ routes, server }, reading) {
  const spooled = name => sum(server.spool.groups.filter(group => group.route === name).map(group => group.events));
  showTable("routes", ["Route", "Sends to", "#Per second", "#Published", "#Spooled"], routes.map(({ name, broker, kind, target }) => [
    name,
    html("span", {}, html("span", { class: "muted" }, `${kind.replace("_", " ")} `), target || "(default)", broker ? ` on ${broker}` : ""),
    count(reading.rates.get(name)),
    count(reading.published.get(name)),
    server ? count(spooled(name)) : "–",
  ]), "There are no routes.");
}

/** `base` is 1024 for bytes and 1000 otherwise, so that the axis has round labels. */
function showChart(id, fields, format, least, base = 1000) {
  const chart = byId(id);
  const { width, height } = chart.getBoundingClientRect();
  const [left, right, top, bottom] = [54, width - 2, 8, height - 20];
  const peak = Math.max(least, ...readings.flatMap(reading => fields.map(field => reading[field] || 0)));
  const unit = base ** Math.floor(Math.log(peak) / Math.log(base));
  const steps = [1, 2, 4, 6, 10, 20, 40, 60, 100, 200, 400, 600, base];
  const ceiling = unit * (steps.find(step => step * unit >= peak) ?? base);
  // The time axis starts short and grows, so that a page just opened has something to show.
  const now = readings.at(-1)?.time ?? 0;
  const span = Math.min(CHART_MS, Math.max(10_000, now - (readings[0]?.time ?? now)));
  const x = time => (right - ((now - time) / span) * (right - left)).toFixed(1);
  const y = value => (bottom - (value / ceiling) * (bottom - top)).toFixed(1);
  const label = (x, y, anchor, text) => svg("text", { x, y, dy: 4, "text-anchor": anchor }, text);
  const grid = [0, ceiling / 2, ceiling].flatMap(value => [
    svg("line", { x1: left, x2: right, y1: y(value), y2: y(value) }),
    label(left - 8, y(value), "end", value ? format(value) : "0"),
  ]);
  const lines = fields.flatMap((field, index) => {
    const runs = [[]];
    readings.forEach(reading => (Number.isFinite(reading[field]) ? runs.at(-1).push(reading) : runs.push([])));
    return runs.filter(run => run.length).flatMap(run => {
      const line = `M${run.map(reading => `${x(reading.time)} ${y(reading[field])}`).join("L")}h0`;
      return [
        svg("path", { class: `area series-${index}`, d: `${line}V${bottom}H${x(run[0].time)}Z` }),
        svg("path", { class: `line series-${index}`, d: line }),
      ];
    });
  });
  const ends = [label(left, height - 7, "start", `${duration(span / 1000)} ago`), label(right, height - 7, "end", "now")];
  chart.replaceChildren(...grid, ...ends, ...lines);
}

function showCharts() {
  const { rate, p50Bucket, p99Bucket, lag } = readings.at(-1) ?? {};
  const figures = { rate: count(rate), p50: range(p50Bucket), p99: range(p99Bucket), lag: bytes(lag) };
  Object.entries(figures).forEach(([id, text]) => show(byId(id), text));
  showChart("throughput-chart", ["rate"], compact, 10);
  showChart("latency-chart", ["p50", "p99"], duration, 0.002);
  showChart("lag-chart", ["lag"], bytes, 2048, 1024);
}

// Polling

let readings = [];
let lastGood;
let slot;

async function get(path) {
  const response = await fetch(path, { cache: "no-store", signal: AbortSignal.timeout(TIMEOUT_MS) });
  if (!response.ok) throw new Error(`HTTP ${response.status}`);
  return response.text();
}

async function poll() {
  const started = Date.now();
  try {
    const [json, metrics] = await Promise.all([get("status"), get("metrics")]);
    const status = JSON.parse(json);
    const reading = measure(status, metrics);
    showBanner(status);
    showPath(status, reading);
    showSpool(status);
    showDeadLetters(status);
    showBrokers(status);
    showQueues(status);
    showRoutes(status, reading);
    show(byId("identity"), `database ${status.database} · slot ${status.slot}`);
    show(byId("build"), `Postrider ${status.version} · config ${status.config_hash}`);
    readings.push(reading);
    lastGood = reading.time;
    slot = status.slot;
  } catch (error) {
    readings.push({ time: Date.now() });
    showBanner({
      state: "unreachable",
      state_seconds: (Date.now() - lastGood) / 1000,
      problems: [{
        level: "error",
        what: `No usable answer from the relay (${error.message}).`,
        fix: "Check that its process is running. This page keeps trying, and this command asks the database instead:",
        commands: [slot && slot !== "postrider" ? `postrider status --slot ${slot}` : "postrider status"],
      }],
    });
  }
  readings = readings.filter(reading => reading.time >= Date.now() - CHART_MS);
  showCharts();
  setTimeout(poll, POLL_MS - (Date.now() - started));
}

addEventListener("click", ({ target }) => target.matches(".command button") && copy(target));
addEventListener("resize", showCharts);
poll();
