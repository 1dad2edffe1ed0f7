// Draws a transcript, touching only what has changed.

import { h, setChildren, setText } from "./dom.js";
import { callsOf, textOf } from "./transcript.js";

/** @import {Message} from "./client.js" */
/** @import {ToolCall} from "./transcript.js" */
/** @typedef {(text: string) => Node | string} Renderer */

// A browser lays out a whole block again when it grows, so long text is cut into blocks.
const BLOCK_LENGTH = 4000;
const FAILED_RESULT = '{"ok":false'; // how the built-in assistant's results begin; AG-UI's event has no such flag

export class MessageList {
  element = h("div", { class: "messages" });
  /** @type {Map<string, Speech | Activity>} */ #rows = new Map();

  /** @param {Message[]} messages @param {"running" | "asking" | "idle"} mood @param {Renderer} [renderer] */
  draw(messages, mood, renderer) {
    const results = new Map(messages.filter(({ role }) => role === "tool").map((each) => [each.toolCallId, each]));
    const turnStart = messages.findLastIndex(({ role }) => role === "user");
    const rows = new Map();
    messages.forEach((message, index) => {
      const { id, role } = message;
      const text = textOf(message);
      if (text && (role === "user" || role === "assistant" || role === "reasoning")) {
        const key = `${role} ${id}`;
        const row = /** @type {Speech} */ (this.#rows.get(key) ?? new Speech(role));
        rows.set(key, row);
        row.draw(text, role === "assistant" ? renderer : undefined);
      }
      for (const call of callsOf(message)) {
        const key = `call ${id} ${call.id}`;
        const row = /** @type {Activity} */ (this.#rows.get(key) ?? new Activity());
        rows.set(key, row);
        row.draw(call, results.get(call.id), index > turnStart ? mood : "idle");
      }
    });
    this.#rows = rows;
    setChildren(
      this.element,
      Array.from(rows.values(), (row) => row.element),
    );
  }
}

class Speech {
  #body = h("div", { class: "text" });
  #shown = "";
  /** @type {Renderer | undefined} */ #renderer;
  /** Where the last block starts. */ #tail = 0;

  /** @param {string} role */
  constructor(role) {
    const speaker = h("span", { class: "unseen" }, role === "user" ? "You:" : "Assistant:");
    this.element =
      role === "reasoning"
        ? h("details", { class: "activity reasoning" }, h("summary", {}, "Reasoning"), this.#body)
        : h("div", { class: `message ${role}`, part: `message ${role}` }, speaker, this.#body);
  }

  /** @param {string} text @param {Renderer} [renderer] */
  draw(text, renderer) {
    if (text === this.#shown && renderer === this.#renderer) return;
    const rendered = renderer && attempt(renderer, text);
    if (rendered) this.#body.replaceChildren(rendered);
    else this.#drawPlain(text, !this.#renderer && text.startsWith(this.#shown));
    this.#shown = text;
    this.#renderer = renderer;
  }

  /** @param {string} text @param {boolean} hasOnlyGrown */
  #drawPlain(text, hasOnlyGrown) {
    if (!hasOnlyGrown || !this.#body.lastChild) {
      this.#body.replaceChildren(block());
      this.#tail = 0;
    }
    for (;;) {
      const end = blockEnd(text, this.#tail);
      const piece = text.slice(this.#tail, end);
      const node = /** @type {Text} */ (this.#body.lastChild?.firstChild);
      const wanted = this.#tail ? piece : piece.replace(/^\n+/, "");
      if (wanted.startsWith(node.data)) node.appendData(wanted.slice(node.length));
      else node.data = wanted;
      if (end === text.length) return;
      this.#body.lastElementChild?.classList.add("full");
      this.#body.append(block());
      this.#tail = end;
    }
  }
}

class Activity {
  #name = h("code");
  #state = h("span", { class: "state" });
  #arguments = h("pre");
  #result = h("pre", { class: "result" });
  element = h(
    "details",
    { class: "activity", part: "tool" },
    h("summary", {}, this.#name, this.#state),
    this.#arguments,
    this.#result,
  );

  /** @param {ToolCall} call @param {Message | undefined} result @param {"running" | "asking" | "idle"} mood */
  draw(call, result, mood) {
    const unanswered = { running: "Running", asking: "Waiting for you", idle: "No result" }[mood];
    const outcome = result ? (result.error ?? textOf(result)) : "";
    const state = result ? (result.error || outcome.startsWith(FAILED_RESULT) ? "Failed" : "Done") : unanswered;
    this.element.dataset.state = state;
    setText(this.#name, call.function.name);
    setText(this.#state, state);
    setText(this.#arguments, call.function.arguments);
    setText(this.#result, outcome);
  }
}

function block() {
  return h("p", { class: "plain", dir: "auto" }, new Text());
}

/** At a line's end if there is one, or else a word's. @param {string} text @param {number} start */
function blockEnd(text, start) {
  if (text.length - start <= BLOCK_LENGTH) return text.length;
  const piece = text.slice(start, start + BLOCK_LENGTH);
  const splitsPair = /[\ud800-\udbff]$/.test(piece);
  return start + (piece.lastIndexOf("\n") + 1 || piece.lastIndexOf(" ") + 1 || BLOCK_LENGTH - Number(splitsPair));
}

/** Half-written Markdown may trip a renderer up. The text is then shown plain. */
function attempt(/** @type {Renderer} */ renderer, /** @type {string} */ text) {
  try {
    return renderer(text);
  } catch (error) {
    console.error("runbus: renderMarkdown failed.", error);
  }
}
