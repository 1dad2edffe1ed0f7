// The widget's layout, and how a conversation is drawn into it.

import { button, h, setChildren, setText } from "./dom.js";
import { failureCard } from "./failures.js";
import { MessageList } from "./messages.js";
import { hasExpired, questionCard } from "./questions.js";
import { textOf } from "./transcript.js";

/** @import {RunbusError} from "./client.js" */
/** @import {Answer, Conversation} from "./conversation.js" */
/** @import {Remedies} from "./failures.js" */
/** @import {Renderer} from "./messages.js" */
/**
 * @typedef {object} Commands
 * @property {() => void} submit
 * @property {() => void} stop
 * @property {() => void} newThread
 * @property {() => void} forgetKey
 * @property {(text: string) => void} onDraft
 * @property {(answer: Answer) => void} answer
 * @property {() => Remedies} remedies
 *
 * @typedef {object} Scene
 * @property {Conversation | null} conversation Null until the server has said who is calling.
 * @property {RunbusError | null} failure
 * @property {number} reconnecting
 * @property {string} heading
 * @property {string} placeholder
 * @property {boolean} hasKey
 * @property {boolean} ownsThread
 * @property {Renderer} [renderer]
 */

const LONGEST_ANNOUNCEMENT = 1000;

export class View {
  #root;
  #commands;
  #heading = h("p", { class: "heading" });
  #empty = h("div", { class: "empty" }, h("slot", {}, "How can I help?"));
  #messages = new MessageList();
  #notes = h("p", { class: "notes" });
  #cards = h("div", { class: "cards" });
  #status = h("p", { class: "status", role: "status" });
  #announcer = h("p", { class: "unseen", "aria-live": "polite" });
  #content = h(
    "div",
    { class: "content" },
    this.#empty,
    this.#messages.element,
    this.#notes,
    this.#cards,
    this.#status,
  );
  // Not live: a screen reader would read every token. The announcer gives it each answer whole.
  #log = h(
    "div",
    { class: "log", role: "log", "aria-live": "off", "aria-label": "Conversation", tabindex: 0 },
    this.#content,
  );
  #input = h("textarea", { rows: 1, "aria-label": "Message", dir: "auto", enterkeyhint: "send" });
  #send = h("button", { class: "primary" }, "Send");
  #stop;
  #newThread;
  #forgetKey;
  /** @type {Map<unknown, HTMLElement>} Kept while hidden, so that a refused form comes back filled in. */
  #drawnCards = new Map();
  #wasBusy = false;
  #follows = true;
  #scrollTop = 0;

  /** @param {ShadowRoot} root @param {Commands} commands */
  constructor(root, commands) {
    this.#root = root;
    this.#commands = commands;
    this.#stop = button("Stop", commands.stop);
    this.#newThread = button("New chat", commands.newThread, "quiet");
    this.#forgetKey = button("Forget key", commands.forgetKey, "quiet");
    const submit = (/** @type {Event} */ event) => {
      event.preventDefault();
      this.#follows = true;
      commands.submit();
    };
    this.#input.addEventListener("input", () => (this.draft = this.draft));
    this.#input.addEventListener("keydown", (event) => {
      // Safari ends a composition before its last key arrives, and marks that key with 229.
      if (event.isComposing || event.keyCode === 229) return;
      if (event.key === "Enter" && !event.shiftKey) submit(event);
      if (event.key === "Escape") commands.stop();
    });
    this.#log.addEventListener("scroll", () => this.#noticeScroll());
    const resizes = new ResizeObserver(() => this.#scrollToEnd());
    for (const element of [this.#content, this.#log]) resizes.observe(element);

    const frame = h(
      "div",
      { class: "frame", hidden: true },
      h("div", { class: "header", part: "header" }, this.#heading, this.#forgetKey, this.#newThread),
      this.#log,
      h("form", { class: "composer", part: "composer", submit }, this.#input, this.#send, this.#stop),
      this.#announcer,
    );
    const show = () => (frame.hidden = false);
    const href = new URL("chat.css", import.meta.url).href;
    root.append(h("link", { rel: "stylesheet", href, load: show, error: show }), frame);
  }

  get draft() {
    return this.#input.value;
  }

  set draft(text) {
    if (this.#input.value !== text) this.#input.value = text;
    this.#commands.onDraft(text);
  }

  /** @param {Scene} scene */
  draw({ conversation, failure, reconnecting, heading, placeholder, hasKey, ownsThread, renderer }) {
    const focused = this.#root.activeElement;
    const { phase = failure ? "idle" : "loading", interrupts = [], notes = [], waiting = "" } = conversation ?? {};
    const messages = conversation?.transcript.messages ?? [];
    const isBusy = phase === "running" || phase === "stopping";

    setText(this.#heading, heading);
    this.#input.placeholder = placeholder;
    this.#forgetKey.hidden = !hasKey;
    this.#newThread.hidden = !ownsThread || !messages.length;
    this.#empty.hidden = phase !== "idle" || messages.length > 0 || Boolean(failure);
    this.#messages.draw(messages, isBusy ? "running" : interrupts.length ? "asking" : "idle", renderer);
    setText(this.#notes, notes.join(" "));
    const status = { loading: "Connecting…", running: waiting || "Working…", stopping: "Stopping…", idle: "" }[phase];
    setText(this.#status, status && reconnecting ? `Reconnecting (attempt ${reconnecting})…` : status);
    this.#drawCards(interrupts, failure, isBusy);
    this.#send.hidden = isBusy;
    this.#send.disabled = !conversation || phase === "loading";
    this.#stop.hidden = !isBusy;

    if (this.#wasBusy !== isBusy) {
      const answer = messages.slice(messages.findLastIndex(({ role }) => role === "user") + 1);
      const said = answer
        .filter(({ role }) => role === "assistant")
        .map(textOf)
        .join(" ");
      const asked = interrupts.length ? ["The assistant is waiting for your answer."] : [];
      const news = [said.slice(0, LONGEST_ANNOUNCEMENT), ...notes, ...asked];
      setText(this.#announcer, isBusy || failure ? "" : news.join(" "));
    }
    this.#wasBusy = isBusy;
    // A control that goes away must not take the keyboard's place in the page with it.
    if (focused instanceof HTMLElement && (!focused.isConnected || focused.hidden)) {
      const question = this.#cards.querySelector(".question");
      (question instanceof HTMLElement ? question : this.#input).focus();
    }
    this.#scrollToEnd();
  }

  /** @param {Conversation["interrupts"]} interrupts @param {RunbusError | null} failure @param {boolean} isBusy */
  #drawCards(interrupts, failure, isBusy) {
    const cards = new Map();
    for (const interrupt of interrupts) {
      const key = JSON.stringify([interrupt, hasExpired(interrupt)]);
      cards.set(key, this.#drawnCards.get(key) ?? questionCard(interrupt, this.#commands.answer));
    }
    if (failure) cards.set(failure, this.#drawnCards.get(failure) ?? failureCard(failure, this.#commands.remedies()));
    setChildren(this.#cards, [...cards.values()]);
    this.#drawnCards = isBusy || interrupts.length ? new Map([...this.#drawnCards, ...cards]) : cards;
  }

  /** The log follows its end until the person scrolls up, and again once they are back. */
  #noticeScroll() {
    const { scrollTop, scrollHeight, clientHeight } = this.#log;
    if (scrollHeight - scrollTop - clientHeight < 24) this.#follows = true;
    else if (scrollTop < this.#scrollTop) this.#follows = false;
    this.#scrollTop = scrollTop;
  }

  #scrollToEnd() {
    this.#noticeScroll();
    if (this.#follows) this.#log.scrollTop = this.#log.scrollHeight;
    this.#scrollTop = this.#log.scrollTop;
  }
}
