// What a chat does, without its looks: loading, sending, answering, stopping and trying again.
//
// The server's thread is the truth. It is read before each run, so state, other tabs' turns and proactive messages
// are kept, and the transcript here is only what is shown.

import { RunbusError, newId } from "./client.js";
import { Transcript } from "./transcript.js";

/** @import {AgUiEvent, Batches, Interrupt, Message, RunInput, Runbus} from "./client.js" */
/** @import {Shelf} from "./shelf.js" */
/**
 * @typedef {{interruptId: string, status: "resolved" | "cancelled", payload?: unknown}} Answer
 * @typedef {object} Turn The latest thing asked for, kept across a reload.
 * @property {string} runId
 * @property {Message[]} said What the person wrote, until a run has got through with it.
 * @property {Answer[]} [resume]
 * @property {string} [lastInputId] Whatever follows this message is the run's output.
 *
 * @typedef {object} Surroundings
 * @property {Runbus} client
 * @property {string} agent
 * @property {string} threadId
 * @property {Shelf} shelf
 * @property {() => unknown} forwardedProps
 * @property {(events: AgUiEvent[]) => void} onChange
 * @property {(text: string) => void} onUnsent Gives back text that is no longer part of the conversation.
 */

export class Conversation {
  transcript = new Transcript();
  /** @type {"loading" | "idle" | "running" | "stopping"} */ phase = "loading";
  /** @type {Interrupt[]} Those that are open and not answered yet. */ interrupts = [];
  /** @type {RunbusError | null} */ failure = null;
  /** @type {string[]} What happened to the latest run. */ notes = [];
  /** What the run is waiting for. */ waiting = "";

  #around;
  #work = new AbortController();
  #isUnderWay = false;
  /** @type {Turn} */ #turn = { runId: "", said: [] };
  /** @type {Answer[]} */ #answers = [];
  /** @type {() => Promise<void>} */ #retry = () => this.load();

  /** @param {Surroundings} surroundings */
  constructor(surroundings) {
    this.#around = surroundings;
  }

  /** Show the thread, and carry on with whatever was going on in it. */
  load() {
    const { client, threadId, shelf, onUnsent } = this.#around;
    this.#retry = () => this.load();
    return this.#do("loading", async (signal) => {
      const thread = await client.thread(threadId, signal);
      const messages = (this.transcript.messages = this.#standing(thread?.messages ?? []));
      /** @type {Turn | undefined} */ const turn = shelf.get(`turn:${threadId}`);
      const isQueued = thread?.queuedRunIds.includes(turn?.runId ?? "");
      if (turn && !isQueued) {
        for (const message of missingFrom(messages, turn.said)) onUnsent(message.content);
        this.#remember({ ...turn, said: turn.said.filter(({ id }) => messages.some((each) => each.id === id)) });
      }
      if (thread?.activeRunId) {
        const runId = thread.activeRunId;
        if (runId !== this.#turn.runId) this.#turn = { runId, said: [], lastInputId: messages.at(-1)?.id };
        this.phase = "running";
        await this.#read(client.follow(threadId, runId, signal));
        if (thread.queuedRunIds.length) await this.load();
        return;
      }
      this.interrupts = thread?.interrupts ?? [];
      const [lastInput, ...later] = messages.slice(indexOf(messages, turn?.lastInputId));
      const run = turn && lastInput && !later.some(isFromUser) && (await client.status(threadId, turn.runId, signal));
      if (run && run.status === "failed") this.#fail(new RunbusError(run.error));
    });
  }

  /** @param {string} text */
  send(text) {
    const message = { id: newId(), role: "user", content: text };
    this.transcript.messages = [...this.transcript.messages, message];
    return this.#start({ runId: newId(), said: [...this.#turn.said, message] });
  }

  /** The run goes on once every open interrupt has its answer. @param {Answer} answer */
  async answer(answer) {
    this.#answers.push(answer);
    this.interrupts = this.interrupts.filter(({ id }) => id !== answer.interruptId);
    if (this.interrupts.length) this.#around.onChange([]);
    else await this.#start({ runId: newId(), said: [], resume: this.#answers });
  }

  retry() {
    return this.#retry();
  }

  get canTakeBack() {
    return this.#turn.said.length > 0;
  }

  /** Return the message that failed to its writer. */
  takeBack() {
    const { shelf, threadId, onUnsent } = this.#around;
    const { said } = this.#turn;
    const { id, content } = said[said.length - 1];
    const messages = this.transcript.messages;
    const withdrawn = messages.splice(indexOf(messages, id)).map((message) => message.id);
    shelf.set(`withdrawn:${threadId}`, [...(shelf.get(`withdrawn:${threadId}`) ?? []), ...withdrawn]);
    this.transcript.messages = messages;
    this.#remember({ runId: "", said: said.slice(0, -1) });
    onUnsent(content);
    this.failure = null;
    this.#around.onChange([]);
  }

  /** @param {boolean} isConnected Without a connection no ending can arrive, so there is none to wait for. */
  async stop(isConnected) {
    if (this.phase !== "running") return;
    const { client, threadId, onChange } = this.#around;
    const { runId } = this.#turn;
    this.phase = "stopping";
    if (!isConnected || !this.#isUnderWay) {
      this.close();
      Object.assign(this, { phase: "idle", notes: ["Stopped."], waiting: "" });
    }
    onChange([]);
    try {
      await client.cancel(threadId, runId);
    } catch {
      if (runId !== this.#turn.runId) return;
      this.notes = ["The server did not get your Stop, so the run may go on."];
      if (this.phase === "stopping") this.phase = "running";
      onChange([]);
    }
  }

  /** Stop reading. The run goes on. */
  close() {
    this.#work.abort();
  }

  /** @param {Turn} turn @param {boolean} [isRepeat] */
  #start(turn, isRepeat = false) {
    const { client, agent, threadId, forwardedProps } = this.#around;
    /** @type {RunInput | undefined} */ let input;
    const prepare = async (/** @type {AbortSignal} */ signal) => {
      const thread = await client.thread(threadId, signal);
      const stored = this.#standing(thread?.messages ?? this.transcript.messages);
      const kept = isRepeat ? withoutUnfinished(stored, turn.lastInputId) : stored;
      const messages = [...kept, ...missingFrom(kept, turn.said)];
      const resume = turn.resume ?? thread?.interrupts.map(({ id }) => ({ interruptId: id, status: "cancelled" }));
      this.#remember({ ...turn, lastInputId: messages.at(-1)?.id });
      const request = { messages, state: thread?.state ?? {}, forwardedProps: forwardedProps() ?? {} };
      return { threadId, runId: turn.runId, protocolVersion: "1.0", ...request, ...(resume?.length && { resume }) };
    };
    // Until the run has ended, trying again repeats this very request, which the server knows as the same run.
    this.#retry = () =>
      this.#do("running", async (signal) => {
        input ??= await prepare(signal);
        this.transcript.messages = input.messages;
        try {
          await this.#read(client.run(agent, input, signal));
        } catch (error) {
          if (error instanceof RunbusError && error.code === "EXPIRED") return this.load();
          if (error instanceof RunbusError && error.code === "INVALID_RESUME") {
            this.interrupts = (await client.thread(threadId, signal))?.interrupts ?? [];
          }
          throw error;
        }
      });
    this.#remember(turn);
    return this.#retry();
  }

  /** @param {Conversation["phase"]} phase @param {(signal: AbortSignal) => Promise<void>} job */
  async #do(phase, job) {
    this.close();
    const { signal } = (this.#work = new AbortController());
    Object.assign(this, { phase, failure: null, interrupts: [], notes: [], waiting: "" });
    this.#answers = [];
    this.#isUnderWay = false;
    this.#around.onChange([]);
    try {
      await job(signal);
    } catch (error) {
      if (!signal.aborted) this.failure = asFailure(error);
    }
    if (signal.aborted) return;
    Object.assign(this, { phase: "idle", waiting: "" });
    this.#around.onChange([]);
  }

  /** @param {Batches} batches */
  async #read(batches) {
    for await (const events of batches) {
      this.#isUnderWay = true;
      for (const event of events) {
        this.transcript.apply(event);
        this.#notice(event);
      }
      this.#around.onChange(events);
    }
  }

  /** @param {AgUiEvent} event */
  #notice(event) {
    const { type, name, value, outcome } = event;
    if (type === "TEXT_MESSAGE_CONTENT" || type === "TOOL_CALL_START") this.waiting = "";
    else if (type === "RUN_ERROR") this.#fail(RunbusError.fromEvent(event));
    else if (type === "RUN_FINISHED") {
      this.interrupts = outcome?.interrupts ?? [];
      if (outcome?.type === "cancelled") this.notes.push("Stopped.");
      this.#remember({ ...this.#turn, said: [] });
    } else if (type === "CUSTOM" && name === "runbus.attempt") {
      this.notes = [`The answer was interrupted and picked up again (attempt ${value?.attempt}).`];
      this.waiting = "Recovering…";
    } else if (type === "CUSTOM" && name === "runbus.retry") {
      this.waiting = `The model did not answer. Trying again (${value?.retry} of ${value?.retries})…`;
    } else if (type === "CUSTOM" && name === "runbus.truncated") {
      this.notes.push("The answer was cut short because it reached its length limit.");
    }
  }

  /** A run has ended badly, so trying again takes a new one. @param {RunbusError} failure */
  #fail(failure) {
    if (failure.code === "CANCELLED" || failure.code === "SUPERSEDED") this.notes.push("Stopped.");
    else this.failure = failure;
    this.#retry = () => this.#start({ ...this.#turn, runId: newId() }, true);
  }

  /** The thread holds a message that was taken back until the next run replaces it. @param {Message[]} messages */
  #standing(messages) {
    const withdrawn = new Set(this.#around.shelf.get(`withdrawn:${this.#around.threadId}`));
    return messages.filter(({ id, role }) => role !== "activity" && !withdrawn.has(id));
  }

  /** @param {Turn} turn */
  #remember(turn) {
    this.#around.shelf.set(`turn:${this.#around.threadId}`, (this.#turn = turn));
  }
}

/** @param {unknown} error */
export function asFailure(error) {
  if (error instanceof RunbusError) return error;
  console.error("runbus:", error);
  return new RunbusError({ message: "The chat ran into a problem of its own." }, { cause: error });
}

/**
 * Drop a failed run's output, except for tool calls that have their result: those happened, and must not be repeated.
 * @param {Message[]} messages @param {string} [lastInputId]
 */
function withoutUnfinished(messages, lastInputId) {
  const lastSettled = messages.findLastIndex(
    (each) => each.id === lastInputId || each.role === "tool" || isFromUser(each),
  );
  return indexOf(messages, lastInputId) < messages.length ? messages.slice(0, lastSettled + 1) : messages;
}

/** @param {Message[]} messages @param {Message[]} wanted */
function missingFrom(messages, wanted) {
  return wanted.filter(({ id }) => indexOf(messages, id) === messages.length);
}

/** Past the end if it is not there. @param {Message[]} messages @param {string} [id] */
function indexOf(messages, id) {
  const index = messages.findIndex((message) => message.id === id);
  return index < 0 ? messages.length : index;
}

/** @param {Message} message */
function isFromUser(message) {
  return message.role === "user";
}
