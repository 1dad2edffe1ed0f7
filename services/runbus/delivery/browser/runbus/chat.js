// <runbus-chat agent="support">: finds out who is calling and which thread is theirs, and joins the parts together.

import { Runbus, RunbusError, newId } from "./client.js";
import { Conversation, asFailure } from "./conversation.js";
import { paced } from "./dom.js";
import { Shelf } from "./shelf.js";
import { View } from "./view.js";

/** @import {Options, Token} from "./client.js" */
/** @import {Remedies} from "./failures.js" */
/** @import {Renderer} from "./messages.js" */

const IDENTIFYING = ["agent", "url", "thread-id", "token"];

export class RunbusChat extends HTMLElement {
  static observedAttributes = [...IDENTIFYING, "heading", "placeholder"];

  // A page may have set properties before this script loaded, so they are adopted and not initialised.
  /** @type {Options["modelKey"]} */ modelKey = Reflect.get(this, "modelKey");
  /** @type {unknown} Sent with every run. */ forwardedProps = Reflect.get(this, "forwardedProps");
  /** @type {Options | undefined} Timeouts and the like, for the client. */ options = Reflect.get(this, "options");

  /** @type {Token} */ #token;
  /** @type {Renderer | undefined} */ #renderer;
  /** @type {Conversation | null} */ #conversation = null;
  /** @type {RunbusError | null} Why there is no conversation. */ #refusal = null;
  /** @type {RunbusError | null} */ #reported = null;
  /** @type {Promise<void> | undefined} */ #opened;
  #opening = new AbortController();
  #owner = "";
  #reconnecting = 0;
  #keyTried = "";
  #wentAway = false;
  #view = new View(this.attachShadow({ mode: "open" }), {
    submit: () => this.#submit(),
    stop: () => this.stop(),
    newThread: () => this.newThread(),
    forgetKey: () => this.#saveKey(""),
    onDraft: (text) => this.#drafts.set("draft", text),
    answer: (answer) => this.#conversation?.answer(answer),
    remedies: () => this.#remedies(),
  });
  #draw = paced(() =>
    this.#view.draw({
      conversation: this.#conversation,
      failure: this.#failure,
      reconnecting: this.#reconnecting,
      heading: this.getAttribute("heading") ?? "Assistant",
      placeholder: this.getAttribute("placeholder") ?? "Write a message",
      hasKey: Boolean(this.#tab.get("model-key")),
      ownsThread: this.#ownsThread,
      renderer: this.#renderer,
    }),
  );

  constructor() {
    super();
    for (const name of ["token", "renderMarkdown"].filter((each) => Object.hasOwn(this, each))) {
      const value = Reflect.get(this, name);
      Reflect.deleteProperty(this, name);
      Reflect.set(this, name, value);
    }
  }

  /** @returns {Token} */
  get token() {
    return this.#token ?? this.getAttribute("token");
  }

  set token(token) {
    if (token === this.#token) return;
    this.#token = token;
    this.#reopen();
  }

  /** Turns an answer into nodes. A string that it returns is shown as text. */
  get renderMarkdown() {
    return this.#renderer;
  }

  set renderMarkdown(renderer) {
    this.#renderer = renderer;
    this.#draw();
  }

  /** Send a message. While the chat cannot send, it goes into the input. @param {string} text */
  async send(text) {
    await this.#opened;
    if (this.#conversation?.phase === "idle") await this.#conversation.send(text);
    else this.#giveBack(text);
  }

  stop() {
    return this.#conversation?.stop(!this.#reconnecting);
  }

  /** Stop the current run, and begin an empty conversation. */
  newThread() {
    this.stop();
    this.#threads.set("thread", newId());
    this.#reopen();
  }

  connectedCallback() {
    this.#reopen();
  }

  disconnectedCallback() {
    this.#reopen();
  }

  /** @param {string} name @param {string | null} before @param {string | null} after */
  attributeChangedCallback(name, before, after) {
    if (before !== after && IDENTIFYING.includes(name)) this.#reopen();
    this.#draw();
  }

  get #url() {
    return new URL(this.getAttribute("url") ?? new URL("..", import.meta.url), document.baseURI).href;
  }

  get #agent() {
    return this.getAttribute("agent") ?? "";
  }

  get #ownsThread() {
    return !this.getAttribute("thread-id");
  }

  get #failure() {
    return this.#conversation?.failure ?? this.#refusal;
  }

  // Not by owner, so that a draft outlives signing in.
  get #drafts() {
    return new Shelf("sessionStorage", this.#url, this.#agent, this.getAttribute("thread-id") ?? "");
  }

  get #threads() {
    return new Shelf("localStorage", this.#url, this.#agent, this.#owner);
  }

  get #tab() {
    return new Shelf("sessionStorage", this.#url, this.#owner);
  }

  #reopen() {
    this.#opening.abort();
    this.#conversation?.close();
    const { signal } = (this.#opening = new AbortController());
    this.#conversation = this.#refusal = null;
    this.#reconnecting = 0;
    if (!this.isConnected) return;
    window.addEventListener("focus", () => this.#checkAgain(), { signal });
    this.#view.draft = this.#drafts.get("draft") ?? "";
    this.#draw();
    // A moment later, so that the page's own script can set `token` and other attributes first.
    this.#opened = new Promise((resolve) => setTimeout(resolve))
      .then(() => this.#open(signal))
      .catch((error) => {
        if (!signal.aborted) this.#refusal = asFailure(error);
      })
      .then(() => this.#changed());
  }

  /** @param {AbortSignal} signal */
  async #open(signal) {
    signal.throwIfAborted();
    if (!this.#agent) {
      const message = '<runbus-chat> needs an attribute such as agent="support".';
      throw new RunbusError({ code: "CONFIG", action: "none", message });
    }
    const guests = new Shelf("localStorage", this.#url);
    const client = new Runbus(this.#url, {
      ...this.options,
      token: this.token ?? (() => guests.get("guest")),
      modelKey: async () => (this.#keyTried = await this.#currentKey()),
      onReconnect: (attempt) => {
        if (!signal.aborted) this.#reconnecting = attempt;
        this.#draw();
      },
    });
    const session = await client.request("/session", { signal }).catch((error) => {
      if (error.code !== "AUTH_REQUIRED" || this.token || !guests.get("guest")) throw error;
      guests.set("guest", ""); // it has expired, so this is a new guest
      return client.request("/session", { signal });
    });
    signal.throwIfAborted();
    if (session.token && !this.token) {
      if (guests.get("guest")) return this.#reopen(); // another chat in this browser got its guest first
      guests.set("guest", session.token);
    }
    this.#owner = session.owner;
    const threads = this.#threads;
    const conversation = (this.#conversation = new Conversation({
      client,
      agent: this.#agent,
      threadId: this.getAttribute("thread-id") || threads.get("thread") || threads.set("thread", newId()),
      shelf: this.#tab,
      forwardedProps: () => this.forwardedProps,
      onUnsent: (text) => this.#giveBack(text),
      onChange: (events) => {
        if (signal.aborted) return;
        if (events.length) this.#tell("runbus-events", events);
        if (conversation.phase === "idle") this.#reconnecting = 0;
        this.#changed();
      },
    }));
    await conversation.load();
  }

  #changed() {
    const failure = this.#failure;
    if (failure && failure !== this.#reported) this.#tell("runbus-failure", (this.#reported = failure));
    this.#draw();
  }

  /** @param {string} type @param {unknown} detail */
  #tell(type, detail) {
    this.dispatchEvent(new CustomEvent(type, { detail, bubbles: true, composed: true }));
  }

  #submit() {
    const text = this.#view.draft;
    if (!text.trim() || this.#conversation?.phase !== "idle") return;
    this.#conversation.send(text.trimEnd());
    this.#view.draft = "";
  }

  /** @param {string} text */
  #giveBack(text) {
    this.#view.draft = [text, this.#view.draft].filter(Boolean).join("\n\n");
  }

  #retry() {
    this.#wentAway = false;
    // Whoever has signed in may be someone else, with threads of their own.
    if (this.#conversation && this.#failure?.action !== "sign_in") this.#conversation.retry();
    else this.#reopen();
  }

  /** The person may be back from entering a key or signing in. */
  async #checkAgain() {
    const failure = this.#failure;
    if (failure?.action !== "open_settings" && failure?.action !== "sign_in") return;
    const hasNewKey = failure.action === "open_settings" && (await this.#currentKey()) !== this.#keyTried;
    if ((hasNewKey || this.#wentAway) && failure === this.#failure) this.#retry();
  }

  /** @returns {Promise<string>} */
  async #currentKey() {
    const given = typeof this.modelKey === "function" ? await this.modelKey() : this.modelKey;
    return given || this.#tab.get("model-key") || "";
  }

  /** @param {string} key */
  #saveKey(key) {
    this.#tab.set("model-key", key);
    if (key) this.#retry();
    this.#draw();
  }

  /** @returns {Remedies} */
  #remedies() {
    const conversation = this.#conversation;
    return {
      retry: () => this.#retry(),
      onLeave: () => (this.#wentAway = true),
      settingsUrl: this.getAttribute("settings-url"),
      signInUrl: this.getAttribute("sign-in-url"),
      takeBack: Boolean(conversation?.canTakeBack) && (() => conversation?.takeBack()),
      saveKey: !this.modelKey && ((key) => this.#saveKey(key)),
      newThread:
        this.#ownsThread &&
        (() => {
          if (conversation?.canTakeBack) conversation.takeBack();
          this.newThread();
        }),
    };
  }
}

if (!customElements.get("runbus-chat")) customElements.define("runbus-chat", RunbusChat);
