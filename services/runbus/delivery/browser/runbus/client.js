// The runbus client for browsers and Node 20+. It imports nothing and uses no DOM, so this one file can be vendored.

/**
 * @typedef {{type: string, [member: string]: any}} AgUiEvent
 * @typedef {{id: string, role: string, [member: string]: any}} Message
 * @typedef {{id: string, message?: string, expiresAt?: string, responseSchema?: any, metadata?: any}} Interrupt
 * @typedef {{threadId: string, runId: string, [member: string]: any}} RunInput
 * @typedef {{messages: Message[], state: any, interrupts: Interrupt[], activeRunId: string | null,
 *   queuedRunIds: string[]}} Thread
 * @typedef {AsyncGenerator<AgUiEvent[], void>} Batches A run's events, in the groups that they arrive in.
 * @typedef {string | null | undefined} Secret
 * @typedef {Secret | ((why: {refresh: boolean}) => Secret | Promise<Secret>)} Token
 *
 * @typedef {object} Options
 * @property {Token} [token] A function is asked before each request, and with `refresh` after a 401.
 * @property {Secret | (() => Secret | Promise<Secret>)} [modelKey] The user's own key for the model provider.
 * @property {string} [owner] Whom a backend acts for.
 * @property {HeadersInit} [headers]
 * @property {typeof fetch} [fetch]
 * @property {(attempt: number) => void} [onReconnect] Called with 1, 2, … while reconnecting, and with 0 after it.
 * @property {number} [reconnects] The most attempts in a row.
 * @property {number} [backoffMs] The first pause, which doubles up to 32 times that.
 * @property {number} [handshakeMs] How long the server has to begin its answer.
 * @property {number} [silenceMs] How long an answer may stall. Keep it above the server's `keep_alive`.
 */

const PREFIX = "/api/v1";
const DEFAULTS = { reconnects: 10, backoffMs: 250, handshakeMs: 8000, silenceMs: 45_000 };
const STEADY_MS = 2000; // a stream that lasted this long was a success, even if its run was silent
const REJOIN = "runbus.rejoin";
/** @type {Set<string>} Agents that refused `onDisconnect`. Asking each time would fill the operator's failure list. */
const withoutOverrides = new Set();

export class RunbusError extends Error {
  /** @param {Record<string, any>} error As in a refusal. @param {{status?: number, cause?: unknown}} [more] */
  constructor(error, { status, cause } = {}) {
    super(error.message, { cause });
    this.name = "RunbusError";
    /** @type {string} */ this.code = error.code ?? "UNKNOWN";
    /** @type {string | undefined} */ this.kind = error.kind;
    /** @type {string} */ this.action = error.action ?? "retry";
    /** @type {boolean} */ this.retryable = error.retryable ?? false;
    /** @type {number | undefined} */ this.retryAfterSeconds = error.retryAfterSeconds;
    /** @type {Record<string, any>} */ this.details = error.details ?? {};
    this.status = status;
  }

  /** @param {AgUiEvent} event A RUN_ERROR. */
  static fromEvent({ code, message, metadata }) {
    return new RunbusError({ ...metadata?.runbus, code, message });
  }

  toJSON() {
    const { code, message, kind, action, retryable, retryAfterSeconds, details } = this;
    return { code, message, kind, action, retryable, retryAfterSeconds, details };
  }
}

export class Runbus {
  #base;
  #options;

  /** @param {string | URL} url Where delivery is, without `/api/v1`. @param {Options} [options] */
  constructor(url, options = {}) {
    this.#base = String(url).replace(/\/+$/, "") + PREFIX;
    this.#options = { ...DEFAULTS, ...options };
  }

  /**
   * One JSON request, repeated while the server cannot be reached.
   * @param {string} path Below `/api/v1`. @param {RequestInit} [init] @returns {Promise<any>}
   */
  async request(path, init = {}) {
    const attempts = new Attempts(this.#options, init.signal);
    for (;;) {
      try {
        const text = await join(this.#exchange(path, init, "application/json"));
        attempts.succeeded();
        return text ? parse(text) : null;
      } catch (error) {
        await attempts.pauseAfter(error);
      }
    }
  }

  /** @param {string} threadId @param {AbortSignal} [signal] @returns {Promise<Thread | null>} */
  thread(threadId, signal) {
    return this.request(`/threads/${encodeURIComponent(threadId)}`, { signal }).catch(nullIfMissing);
  }

  /** @param {string} threadId @param {string} runId @param {AbortSignal} [signal] */
  status(threadId, runId, signal) {
    return this.request(runPath(threadId, runId), { signal }).catch(nullIfMissing);
  }

  /** @param {string} threadId @param {string} runId */
  async cancel(threadId, runId) {
    await this.request(`${runPath(threadId, runId)}/cancel`, { method: "POST", keepalive: true }).catch(nullIfMissing);
  }

  /**
   * Start a run that outlives its connection, and read it to its ending. `signal` ends the reading, not the run.
   * @param {string} agent @param {RunInput} input @param {AbortSignal} [signal] @returns {Batches}
   */
  async *run(agent, input, signal) {
    const modelKey = await this.modelKey();
    const headers = { "content-type": "application/json", ...(modelKey && { "runbus-model-key": modelKey }) };
    const post = (/** @type {RunInput} */ body) =>
      this.#read(input, signal, [
        `/agents/${encodeURIComponent(agent)}`,
        { method: "POST", headers, body: JSON.stringify(body) },
      ]);
    const address = `${this.#base} ${agent}`;
    if (withoutOverrides.has(address)) return yield* post(input);
    try {
      yield* post({ ...input, runbus: { onDisconnect: "continue", ...input.runbus } });
    } catch (error) {
      if (!hasCode(error, "FORBIDDEN") || input.runbus?.onDisconnect) throw error;
      yield* post(input); // the agent allows no overrides; its disconnect grace still covers a reload
      withoutOverrides.add(address);
    }
  }

  /** Read a run from its start. @param {string} threadId @param {string} runId @param {AbortSignal} [signal] */
  follow(threadId, runId, signal) {
    return this.#read({ threadId, runId }, signal);
  }

  /**
   * A thread as one valid AG-UI run: its history, then its active run or else its open interrupts.
   * @param {string} threadId @param {AbortSignal} [signal] @returns {Batches}
   */
  async *rejoin(threadId, signal) {
    const thread = await this.thread(threadId, signal);
    const ids = { threadId, runId: thread?.activeRunId ?? newId() };
    const history = thread && [
      { type: "MESSAGES_SNAPSHOT", messages: thread.messages },
      { type: "STATE_SNAPSHOT", snapshot: thread.state },
    ];
    yield [{ type: "RUN_STARTED", ...ids }, ...(history ?? [])];
    if (thread?.activeRunId) {
      for await (const events of this.follow(threadId, ids.runId, signal)) {
        yield events.filter((event) => event.type !== "RUN_STARTED");
      }
    } else {
      const interrupts = thread?.interrupts ?? [];
      yield [
        { type: "RUN_FINISHED", ...ids, ...(interrupts.length && { outcome: { type: "interrupt", interrupts } }) },
      ];
    }
  }

  /** The key that a run started now would carry. */
  async modelKey() {
    const { modelKey } = this.#options;
    const key = (typeof modelKey === "function" ? await modelKey() : modelKey)?.trim() ?? "";
    if (/[^!-~]/.test(key)) {
      const message = "Your key holds a space or a character that no key has.";
      throw new RunbusError({ code: "LLM_AUTH", kind: "auth", action: "open_settings", message });
    }
    return key;
  }

  /**
   * @param {RunInput} run @param {AbortSignal} [signal]
   * @param {[string, RequestInit]} [start] Repeated until an event arrives: the same request is the same run.
   * @returns {Batches}
   */
  async *#read({ threadId, runId }, signal, start) {
    const attempts = new Attempts(this.#options, signal);
    let cursor = -1;
    for (;;) {
      const [path, init] = start && cursor < 0 ? start : [`${runPath(threadId, runId)}/events?after=${cursor}`, {}];
      let openedAt = Infinity;
      try {
        for await (const frames of framesOf(this.#exchange(path, { ...init, signal }, "text/event-stream"))) {
          openedAt = Math.min(openedAt, Date.now());
          const stored = frames.filter((frame) => frame.id !== undefined);
          attempts.succeeded(stored.length > 0);
          cursor = stored.at(-1)?.id ?? cursor;
          yield stored.map((frame) => frame.event);
          signal?.throwIfAborted();
          const last = frames.at(-1);
          if (last?.event.type === "RUN_ERROR" && last.id === undefined) throw RunbusError.fromEvent(last.event);
          if (last?.event.type === "RUN_ERROR" || last?.event.type === "RUN_FINISHED") return;
        }
        throw connectionLost();
      } catch (error) {
        const wasSteady = hasCode(error, "CONNECTION_LOST") && Date.now() - openedAt > STEADY_MS;
        if (wasSteady) attempts.succeeded();
        await attempts.pauseAfter(error, cursor >= 0 || !start);
      }
    }
  }

  /**
   * One request's answer, as text. A token that is refused is refreshed once.
   * @param {string} path @param {RequestInit} init @param {string} accept
   */
  async *#exchange(path, init, accept) {
    const { token: source, owner } = this.#options;
    const headers = new Headers(this.#options.headers);
    new Headers({ ...init.headers, accept }).forEach((value, name) => headers.set(name, value));
    if (owner) headers.set("runbus-owner", String.fromCharCode(...new TextEncoder().encode(owner)));
    const send = (/** @type {Secret} */ token) => {
      if (token) headers.set("authorization", `Bearer ${token}`);
      return answerTo(this.#base + path, { ...init, headers }, this.#options);
    };
    const token = await tokenFrom(source, false);
    try {
      yield* send(token);
    } catch (error) {
      const fresh = hasCode(error, "AUTH_REQUIRED") && (await tokenFrom(source, true));
      if (!fresh || fresh === token) throw error;
      yield* send(fresh);
    }
  }
}

/**
 * A `fetch` for AG-UI's `HttpAgent` that resumes a cut stream unseen, and turns `abortRun()` into a cancel.
 * @param {Options} [options] @returns {(url: string | URL, init?: RequestInit) => Promise<Response>}
 */
export function runbusFetch(options = {}) {
  return async (url, { body, headers, signal } = {}) => {
    const [, base, agent] = String(url).match(/^(.*)\/api\/v1\/agents\/([\w-]+)$/) ?? [];
    if (!agent) throw new TypeError(`runbusFetch needs a URL that ends in ${PREFIX}/agents/NAME, not ${url}.`);
    signal?.throwIfAborted();
    const merged = Object.fromEntries([...new Headers(headers), ...new Headers(options.headers)]);
    const client = new Runbus(base, { ...options, headers: merged });
    const input = JSON.parse(String(body));
    const ids = { threadId: input.threadId || newId(), runId: input.runId || newId() };

    const reading = new AbortController();
    const batches = input.forwardedProps?.[REJOIN]
      ? client.rejoin(ids.threadId, reading.signal)
      : client.run(agent, { ...input, ...ids }, reading.signal);
    const stop = () => {
      reading.abort(signal?.reason);
      client.cancel(ids.threadId, ids.runId).catch((error) => console.warn("runbus: the run may go on.", error));
    };
    signal?.addEventListener("abort", stop, { signal: reading.signal });

    try {
      const first = (await batches.next()).value ?? [];
      ids.runId = first[0]?.runId ?? ids.runId;
      const stream = eventStream(first, batches, reading);
      return new Response(stream, { headers: { "content-type": "text/event-stream" } });
    } catch (error) {
      reading.abort();
      if (error instanceof RunbusError && error.status) return Response.json({ error }, { status: error.status });
      throw error;
    }
  };
}

/**
 * Load an `HttpAgent`'s thread into it, and follow the active run to its end. The agent must use `runbusFetch`.
 * @param {any} agent @param {object} [subscriber] As for `runAgent`.
 */
export function rejoin(agent, subscriber) {
  // Reasoning outlives a snapshot that omits it, so the replay would double it.
  agent.setMessages(agent.messages.filter((/** @type {Message} */ message) => message.role !== "reasoning"));
  agent.abortController = new AbortController();
  agent.connect = (/** @type {RunInput} */ input) => agent.run({ ...input, forwardedProps: { [REJOIN]: true } });
  return agent.connectAgent({}, subscriber);
}

/** `crypto.randomUUID` is missing on pages that are served over plain HTTP. */
export function newId() {
  return Array.from(crypto.getRandomValues(new Uint8Array(16)), (byte) => byte.toString(16).padStart(2, "0")).join("");
}

/** Decides whether a failure is worth another attempt, and waits for it. */
class Attempts {
  #failures = 0;
  #isAway = false;

  /** @param {Options & typeof DEFAULTS} options @param {AbortSignal | null} [signal] */
  constructor(options, signal) {
    this.options = options;
    this.signal = signal;
  }

  succeeded(forgive = true) {
    if (this.#isAway) this.options.onReconnect?.(0);
    this.#isAway = false;
    if (forgive) this.#failures = 0;
  }

  /** @param {unknown} error @param {boolean} [isUnderWay] A run that is under way is worth waiting out a limit for. */
  async pauseAfter(error, isUnderWay = false) {
    const { signal, options } = this;
    signal?.throwIfAborted();
    const passes = hasCode(error, "CONNECTION_LOST", "UNAVAILABLE", ...(isUnderWay ? ["TOO_MANY_REQUESTS"] : []));
    if (!passes || this.#failures >= options.reconnects) throw error;
    const backoff = options.backoffMs * 2 ** Math.min(this.#failures++, 5) * (0.75 + Math.random() / 2);
    this.#isAway = true;
    options.onReconnect?.(this.#failures);
    await sleep(Math.max(backoff, (error.retryAfterSeconds ?? 0) * 1000), signal);
  }
}

/**
 * The body of a good answer, piece by piece. Anything else is thrown as a RunbusError.
 * @param {string} url @param {RequestInit & {headers: Headers}} init @param {Options & typeof DEFAULTS} options
 */
async function* answerTo(url, init, { fetch: send = fetch, handshakeMs, silenceMs }) {
  const connection = new AbortController();
  init.signal?.throwIfAborted();
  init.signal?.addEventListener("abort", () => connection.abort(), { signal: connection.signal });
  /** @type {<T>(ms: number, step: Promise<T>) => Promise<T>} */
  const within = (ms, step) => {
    const timer = setTimeout(() => connection.abort(), ms);
    return step.catch((cause) => Promise.reject(connectionLost(cause))).finally(() => clearTimeout(timer));
  };
  try {
    const response = await within(handshakeMs, send(url, { ...init, signal: connection.signal }));
    if (!response.ok) throw refusal(response.status, await within(silenceMs, response.text()));
    if (response.status === 204 || !response.body) return;
    if (!response.headers.get("content-type")?.startsWith(String(init.headers.get("accept")))) throw refusal(502, "");
    const reader = response.body.getReader();
    const decoder = new TextDecoder();
    for (let piece; !(piece = await within(silenceMs, reader.read())).done;) {
      yield decoder.decode(piece.value, { stream: true });
    }
  } finally {
    connection.abort();
  }
}

/** @param {AsyncIterable<string>} pieces Server-sent events, cut anywhere. */
async function* framesOf(pieces) {
  let unfinished = "";
  /** @type {{id?: number, data?: string}} */ let frame = {};
  for await (const piece of pieces) {
    const lines = piece.split("\n");
    lines[0] = unfinished + lines[0];
    unfinished = lines.pop() ?? "";
    /** @type {{id?: number, event: AgUiEvent}[]} */ const frames = [];
    for (const line of lines) {
      if (line.startsWith("id:")) frame.id = Number(line.slice(3));
      else if (line.startsWith("data:")) frame.data = (frame.data ?? "") + line.slice(5);
      else if (!line.trim()) {
        if (frame.data?.trim()) frames.push({ id: frame.id, event: parse(frame.data) });
        frame = {};
      }
    }
    yield frames;
  }
}

/** @param {AgUiEvent[]} first @param {Batches} rest @param {AbortController} reading */
function eventStream(first, rest, reading) {
  const encode = (/** @type {AgUiEvent[]} */ events) =>
    new TextEncoder().encode(events.map((event) => `data: ${JSON.stringify(event)}\n\n`).join(""));
  return new ReadableStream({
    start: (stream) => stream.enqueue(encode(first)),
    async pull(stream) {
      try {
        const { value } = await rest.next();
        if (value) return stream.enqueue(encode(value));
      } catch (error) {
        if (!(error instanceof RunbusError)) throw error;
        const { code, message, ...runbus } = error.toJSON();
        stream.enqueue(encode([{ type: "RUN_ERROR", code, message, metadata: { runbus } }]));
      }
      reading.abort();
      stream.close();
    },
    cancel: () => reading.abort(),
  });
}

/** @param {Token} source @param {boolean} refresh */
async function tokenFrom(source, refresh) {
  try {
    return typeof source === "function" ? await source({ refresh }) : source;
  } catch (cause) {
    if (cause instanceof RunbusError) throw cause;
    if (cause instanceof TypeError) throw connectionLost(cause); // how `fetch` says that the network is down
    const error = { code: "AUTH_REQUIRED", kind: "access", action: "sign_in", message: "Sign in to continue." };
    throw new RunbusError(error, { cause });
  }
}

/** @param {number} status @param {string} body */
function refusal(status, body) {
  try {
    const { error } = JSON.parse(body);
    if (typeof error.code === "string") return new RunbusError(error, { status });
  } catch {
    // Not runbus's own answer: a proxy's, or another server's.
  }
  if (status >= 500 || status === 408) return connectionLost(new Error(`HTTP ${status}`));
  const action = { 401: "sign_in", 413: "shorten", 429: "wait" }[status];
  return new RunbusError({ code: `HTTP_${status}`, action, message: `The server answered ${status}.` }, { status });
}

/** @param {unknown} [cause] */
function connectionLost(cause) {
  const message = "The server cannot be reached. Check your connection.";
  return new RunbusError({ code: "CONNECTION_LOST", kind: "service", retryable: true, message }, { cause });
}

/** Whole numbers past 2^53, such as ids, stay exact as `JSON.rawJSON`. @param {string} text */
function parse(text) {
  if (!/\d{16}/.test(text)) return JSON.parse(text);
  /** @type {any} */ const json = JSON;
  return json.parse(text, (/** @type {string} */ _, /** @type {unknown} */ value, { source = "" } = {}) =>
    /^-?\d+$/.test(source) && !Number.isSafeInteger(value) ? json.rawJSON(source) : value,
  );
}

/** @param {unknown} error @param {string[]} codes @returns {error is RunbusError} */
function hasCode(error, ...codes) {
  return error instanceof RunbusError && codes.includes(error.code);
}

/** @param {unknown} error */
function nullIfMissing(error) {
  if (hasCode(error, "NOT_FOUND")) return null;
  throw error;
}

/** @param {string} threadId @param {string} runId */
function runPath(threadId, runId) {
  return `/threads/${encodeURIComponent(threadId)}/runs/${encodeURIComponent(runId)}`;
}

/** @param {AsyncIterable<string>} pieces */
async function join(pieces) {
  let text = "";
  for await (const piece of pieces) text += piece;
  return text;
}

/** @param {number} ms @param {AbortSignal | null} [signal] Cuts the sleep short. @returns {Promise<void>} */
function sleep(ms, signal) {
  return new Promise((resolve) => {
    const wake = () => {
      clearTimeout(timer);
      signal?.removeEventListener("abort", wake);
      resolve();
    };
    const timer = setTimeout(wake, ms);
    signal?.addEventListener("abort", wake);
  });
}
