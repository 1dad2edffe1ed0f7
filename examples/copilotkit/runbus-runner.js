// A CopilotKit AgentRunner that keeps nothing itself: threads and runs live in runbus, so any replica of the runtime
// can reconnect to a run or stop it. It needs the client beside it: curl -O http://localhost:8080/runbus/client.js

import { AgentRunner } from "@copilotkit/runtime/v2";
import { from, mergeAll, Observable } from "rxjs";

import { Runbus, runbusFetch } from "./client.js";

export class RunbusRunner extends AgentRunner {
  /** @param {{url: string, apiKey?: string}} server `apiKey` is a backend key, which may act for any owner. */
  constructor({ url, apiKey }) {
    super();
    this.url = url;
    this.apiKey = apiKey;
  }

  /** `agent` is this request's own copy of an HttpAgent. Running through it keeps CopilotKit's middleware. */
  run({ agent, input, ownerId }) {
    agent.fetch = runbusFetch(this.#credentials(ownerId));
    return new Observable((subscriber) => {
      agent.runAgent(input, { onEvent: ({ event }) => subscriber.next(event) }).then(
        () => subscriber.complete(),
        (error) => {
          const { code, message, ...runbus } = error.payload?.error ?? error.toJSON?.() ?? {};
          if (!code) return subscriber.error(error);
          subscriber.next({ type: "RUN_ERROR", code, message, metadata: { runbus } });
          subscriber.complete();
        },
      );
    });
  }

  connect({ threadId, ownerId }) {
    return new Observable((subscriber) => {
      const reading = new AbortController();
      subscriber.add(() => reading.abort());
      return from(this.#client(ownerId).rejoin(threadId, reading.signal)).pipe(mergeAll()).subscribe(subscriber);
    });
  }

  async isRunning({ threadId, ownerId }) {
    return Boolean((await this.#client(ownerId).thread(threadId))?.activeRunId);
  }

  async stop({ threadId, runId, ownerId }) {
    const client = this.#client(ownerId);
    const active = (await client.thread(threadId))?.activeRunId;
    if (!active || (runId && runId !== active)) return false;
    await client.cancel(threadId, active);
    return true;
  }

  /** Thread ids are scoped by owner in runbus, so no id can name someone else's thread. */
  isThreadAccessible() {
    return true;
  }

  #client(ownerId) {
    return new Runbus(this.url, this.#credentials(ownerId));
  }

  /** CopilotKit has three kinds of caller: a user, an anonymous visitor ("") and its own server code (undefined). */
  #credentials(ownerId) {
    return { token: this.apiKey, owner: ownerId || (ownerId === "" ? "copilotkit:anonymous" : "copilotkit:server") };
  }
}
