import assert from "node:assert/strict";
import { writeFileSync } from "node:fs";
import { resolve } from "node:path";
import { test } from "node:test";

import { HttpAgent } from "@ag-ui/client";

import { newId } from "./client.js";
import { copilotHandler } from "./runtime.js";

const identifyUser = (request) => ({ id: request.headers.get("user"), name: "Test" });

/** Each call is served by a runtime of its own, as replicas would serve it. */
function ask(agent, path, user, init = {}) {
  const handler = copilotHandler({ url: process.env.SERVER, apiKey: process.env.API_KEY, agent, identifyUser });
  const headers = { "content-type": "application/json", user };
  return handler(
    new Request(`http://localhost/api/copilotkit/agent/default/${path}`, { ...init, method: "POST", headers }),
  );
}

function frontend(agent, path, threadId, user = "ana") {
  const initialMessages = path === "run" ? [{ id: "m", role: "user", content: "Hi" }] : [];
  return new HttpAgent({ url: "unused", threadId, initialMessages, fetch: (_, init) => ask(agent, path, user, init) });
}

const contents = (agent) => agent.messages.map((message) => message.content);

test("another runtime connects to a run in mid-answer, and only for its owner", async () => {
  const [threadId, gate] = [newId(), resolve(newId())];
  const [first, second] = [frontend("tokens", "run", threadId), frontend("tokens", "connect", threadId)];
  let running;
  await new Promise((onRunStartedEvent) => {
    running = first.runAgent({ forwardedProps: { count: 4, pauseAt: 1, gate } }, { onRunStartedEvent });
  });
  await second.runAgent({}, { onTextMessageContentEvent: () => writeFileSync(gate, "") });
  await running;
  assert.deepEqual(contents(first), ["Hi", "0 1 2 3 "]);
  assert.deepEqual(contents(second), contents(first));

  const stranger = frontend("tokens", "connect", threadId, "bo");
  await stranger.runAgent();
  assert.deepEqual(stranger.messages, []);
});

test("another runtime stops a run, and only for its owner", async () => {
  const threadId = newId();
  const stop = async (user) => (await (await ask("hold", `stop/${threadId}`, user)).json()).stopped;
  let running, ending;
  await new Promise((onRunStartedEvent) => {
    const onEvent = ({ event }) => void (ending = event);
    running = frontend("hold", "run", threadId).runAgent({}, { onRunStartedEvent, onEvent });
  });
  assert.deepEqual([await stop("bo"), await stop("ana")], [false, true]);
  await running;
  assert.equal(ending.outcome?.type, "cancelled");
});

test("a refusal keeps its code", async () => {
  const codes = [];
  await frontend("nobody", "run", newId()).runAgent(
    {},
    { onRunErrorEvent: ({ event }) => void codes.push(event.code) },
  );
  assert.deepEqual(codes, ["AGENT_NOT_FOUND"]);
});
