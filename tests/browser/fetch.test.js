import assert from "node:assert/strict";
import { once } from "node:events";
import { writeFileSync } from "node:fs";
import net from "node:net";
import { resolve } from "node:path";
import { test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";

import { HttpAgent } from "@ag-ui/client";

import { Runbus, newId, rejoin, runbusFetch } from "./client.js";

const { SERVER, TOKEN: token } = process.env;
const client = new Runbus(SERVER, { token });
const counted = (count) => Array.from({ length: count }, (_, index) => `${index} `).join("");
const contents = (agent) => agent.messages.map((message) => message.content);

function agentFor(name, { url = SERVER, text = "Hi", threadId = newId(), ...options } = {}) {
  const initialMessages = text ? [{ id: newId(), role: "user", content: text }] : [];
  const fetch = runbusFetch({ token, backoffMs: 1, ...options });
  return new HttpAgent({ url: `${url}/api/v1/agents/${name}`, threadId, initialMessages, fetch });
}

/** A TCP proxy that lets `allowance(n)` bytes of the nth connection's answer through and then calls `end`. */
async function proxy(context, allowance, end) {
  const sockets = [];
  const server = net.createServer((near) => {
    const far = net.connect(new URL(SERVER).port, "127.0.0.1");
    let left = allowance(sockets.push(near));
    for (const socket of [near, far]) socket.on("error", () => {});
    near.on("close", () => far.destroy()).pipe(far);
    far.on("data", (bytes) => {
      if (left > 0) near.write(bytes.subarray(0, left));
      if ((left -= bytes.length) <= 0) end(near);
    });
  });
  await once(server.listen(0, "127.0.0.1"), "listening");
  context.after(() => (server.close(), sockets.forEach((socket) => socket.destroy())));
  return { url: `http://127.0.0.1:${server.address().port}`, sockets };
}

test("the official client gets every token once, wherever its connection is cut", async (context) => {
  const { url, sockets } = await proxy(
    context,
    (n) => (n < 3 ? n * 90 : 900 + ((n * 7919) % 1500)),
    (near) => near.end(),
  );
  const agent = agentFor("tokens", { url });
  await agent.runAgent({ forwardedProps: { count: 300 } });
  assert.deepEqual(contents(agent), ["Hi", counted(300)]);
  assert.ok(sockets.length > 11);
});

test("a server that never answers, or goes silent, is left for a new connection", async (context) => {
  const { url, sockets } = await proxy(
    context,
    (n) => [0, 1500][n - 1] ?? Infinity,
    () => {},
  );
  const agent = agentFor("tokens", { url, handshakeMs: 500, silenceMs: 500, reconnects: 100 });
  await agent.runAgent({ forwardedProps: { count: 50 } });
  assert.deepEqual(contents(agent), ["Hi", counted(50)]);
  assert.ok(sockets.length >= 3);
});

test("text that arrives a byte at a time stays whole", async () => {
  const transform = (bytes, out) => bytes.forEach((byte) => out.enqueue(Uint8Array.of(byte)));
  const trickle = async (...request) => {
    const response = await fetch(...request);
    return new Response(response.body.pipeThrough(new TransformStream({ transform })), response);
  };
  const agent = agentFor("echo", { text: "é😀\n\ndata: x", fetch: trickle });
  await agent.runAgent();
  assert.equal(contents(agent)[1], "You said: é😀\n\ndata: x");
});

test("abortRun cancels the run on the server", async () => {
  const agent = agentFor("hold");
  await agent.runAgent({ runId: "r" }, { onTextMessageContentEvent: () => agent.abortRun() });
  let run;
  while ((run = await client.status(agent.threadId, "r")).status === "running") await sleep(20);
  assert.equal(run.error.code, "CANCELLED");
});

test("a refusal reaches the app as it would without this fetch", async () => {
  await assert.rejects(
    agentFor("nobody").runAgent(),
    (e) => e.status === 404 && e.payload.error.code === "AGENT_NOT_FOUND",
  );
});

test("rejoin loads a thread and follows its active run", async () => {
  const [first, gate] = [agentFor("tokens"), resolve(newId())];
  const second = agentFor("tokens", { threadId: first.threadId, text: "" });
  let running;
  await new Promise((onRunStartedEvent) => {
    running = first.runAgent({ forwardedProps: { count: 9, pauseAt: 4, gate } }, { onRunStartedEvent });
  });
  await rejoin(second, { onTextMessageContentEvent: () => writeFileSync(gate, "") });
  assert.deepEqual(contents(second), ["Hi", counted(9)]);
  await running;
  await rejoin(second);
  assert.deepEqual(second.messages, first.messages);
});

test("rejoin restores open interrupts, and takes a thread that does not exist yet", async () => {
  const first = agentFor("approve", { text: "refund" });
  await rejoin(first);
  await first.runAgent();
  const second = agentFor("approve", { threadId: first.threadId, text: "" });
  await rejoin(second);
  assert.deepEqual(
    second.pendingInterrupts.map(({ id }) => id),
    ["q"],
  );
});
