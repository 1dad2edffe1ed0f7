// The page at `/` under `runbus dev`: a chat, its events, and the latest failures of all agents.

import { Runbus, RunbusChat } from "../runbus.js";
import { exactly, h, paced, setChildren, setText } from "../runbus/dom.js";

/** @import {AgUiEvent} from "../runbus/client.js" */
/** @typedef {{first: AgUiEvent, count: number, gist: string, element?: HTMLElement}} Row */

const MOST_ROWS = 300;
const LONGEST_GIST = 200;
const POLL_MS = 3000;

const byId = (/** @type {string} */ id) => /** @type {HTMLElement} */ (document.getElementById(id));
const picker = /** @type {HTMLSelectElement} */ (byId("agents"));
const client = new Runbus(new URL("..", import.meta.url), { reconnects: 0 });
const chat = new RunbusChat();
/** @type {{name: string, description: string}[]} */ let agents = [];
/** @type {Map<string, HTMLElement>} */ let failures = new Map();
/** @type {Row[]} */ let rows = [];
let total = 0;

const drawEvents = paced(() => {
  const list = byId("events");
  const follows = list.scrollHeight - list.scrollTop - list.clientHeight < 40;
  setChildren(
    list,
    rows.map((row) => (row.element ??= eventRow(row))),
  );
  setText(byId("count"), total ? total.toLocaleString("en") : "");
  if (follows) list.scrollTop = list.scrollHeight;
});

/** The pieces of one message or call share a row. @param {AgUiEvent[]} events */
function addEvents(events) {
  for (const event of events) {
    const last = rows.at(-1);
    const isSameItem = ["type", "messageId", "toolCallId"].every((key) => last?.first[key] === event[key]);
    if (last && isSameItem && typeof event.delta === "string") {
      if (last.gist.length < LONGEST_GIST) last.gist += event.delta;
      last.count++;
      last.element = undefined;
    } else rows.push({ first: event, count: 1, gist: gistOf(event) });
  }
  total += events.length;
  rows = rows.slice(-MOST_ROWS);
  drawEvents();
}

/** @param {AgUiEvent} event */
function gistOf({ delta, code, toolCallName, stepName, name, content, snapshot, outcome, role, runId }) {
  const gist =
    delta ?? code ?? toolCallName ?? stepName ?? name ?? content ?? snapshot ?? outcome?.type ?? role ?? runId;
  return (typeof gist === "string" ? gist : (JSON.stringify(gist) ?? "")).slice(0, LONGEST_GIST);
}

/** @param {Row} row */
function eventRow({ first, count, gist }) {
  const type = h("b", { "data-type": first.type }, first.type);
  const summary = h(
    "summary",
    {},
    type,
    count > 1 && h("i", {}, `×${count.toLocaleString("en")}`),
    h("span", {}, gist),
  );
  const body = h("pre");
  return h("li", {}, h("details", { toggle: () => setText(body, exactly(first)) }, summary, body));
}

/** @param {any} failure */
function failureRow({ time, agent, error, fix }) {
  const traceback = error.details?.traceback;
  const when = h("time", { datetime: time }, new Date(time).toLocaleTimeString());
  return h(
    "li",
    {},
    h("p", { class: "what" }, h("b", {}, error.code), h("span", {}, agent), when),
    h("p", {}, h("strong", {}, "Cause"), error.message),
    fix && h("p", {}, h("strong", {}, "Fix"), h("span", {}, ...withCode(fix))),
    traceback && h("details", {}, h("summary", {}, "Traceback"), h("pre", {}, String(traceback))),
  );
}

/** @param {string} text With code between backticks. */
function withCode(text) {
  return text.split("`").map((piece, index) => (index % 2 ? h("code", {}, piece) : piece));
}

function showAgent() {
  const wanted = location.hash.slice(1);
  const agent = agents.find(({ name }) => name === wanted) ?? agents[0];
  if (!agent) return;
  picker.value = agent.name;
  chat.textContent = agent.description || "Say something to this agent.";
  if (chat.getAttribute("agent") === agent.name) return;
  chat.setAttribute("agent", agent.name);
  chat.setAttribute("heading", agent.name);
  if (!chat.isConnected) byId("stage").append(chat);
  [rows, total] = [[], 0];
  drawEvents();
}

async function refresh() {
  try {
    const offered = (await client.request("/agents")).agents;
    if (JSON.stringify(offered) !== JSON.stringify(agents)) {
      agents = offered;
      picker.replaceChildren(...agents.map(({ name }) => h("option", {}, name)));
      showAgent();
    }
    /** @type {any[]} */ const latest = (await client.request("/telemetry/failures?limit=20")).failures;
    const keyOf = (/** @type {any} */ failure) => failure.time + failure.runId;
    failures = new Map(latest.map((each) => [keyOf(each), failures.get(keyOf(each)) ?? failureRow(each)]));
    setChildren(byId("failures"), [...failures.values()]);
    setText(
      byId("trouble"),
      agents.length ? "" : "No agent is registered yet. The terminal says whether the app loaded.",
    );
  } catch (error) {
    setText(byId("trouble"), /** @type {Error} */ (error).message);
  }
}

picker.addEventListener("change", () => (location.hash = picker.value));
window.addEventListener("hashchange", showAgent);
chat.addEventListener("runbus-events", (event) => addEvents(/** @type {CustomEvent} */ (event).detail));
chat.addEventListener("runbus-failure", () => setTimeout(refresh, 200));
setInterval(() => document.hidden || refresh(), POLL_MS);
refresh();
