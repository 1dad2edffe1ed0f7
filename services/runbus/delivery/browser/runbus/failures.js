// A failure, shown as what the person can do about it. That is the server's `action`, so a new code needs nothing here.

import { button, h } from "./dom.js";

/** @import {RunbusError} from "./client.js" */
/**
 * @typedef {object} Remedies
 * @property {() => void} retry
 * @property {() => void} onLeave Called when a link to another page is followed.
 * @property {string | null} settingsUrl
 * @property {string | null} signInUrl
 * @property {(() => void) | false} takeBack
 * @property {(() => void) | false} newThread
 * @property {((key: string) => void) | false} saveKey
 *
 * @typedef {{title: string, advice?: string, controls: (Node | false | null | "")[]}} Advice
 */

const DEFAULT_WAIT_SECONDS = 5;

/** @type {Record<string, string>} */
const TITLES = {
  CONNECTION_LOST: "Connection lost",
  ORIGIN_NOT_ALLOWED: "This site is not allowed to use the chat",
  IDENTITY_MISMATCH: "You are signed in as someone else",
};

/** @param {RunbusError} failure @param {Remedies} remedies */
export function failureCard(failure, remedies) {
  const { title, advice, controls } = adviceFor(failure, remedies);
  const words = h(
    "div",
    { role: "alert" },
    h("p", { class: "title" }, TITLES[failure.code] ?? title),
    h("p", { dir: "auto" }, failure.message),
    advice && h("p", { class: "advice" }, advice),
  );
  const actions = h("div", { class: "actions" }, ...controls, h("code", { class: "code" }, failure.code));
  return h(
    "div",
    { class: `card failure ${failure.retryable ? "temporary" : "lasting"}`, part: "failure" },
    words,
    actions,
  );
}

/** @param {RunbusError} failure @param {Remedies} remedies @returns {Advice} */
function adviceFor(failure, { retry, onLeave, settingsUrl, signInUrl, takeBack, newThread, saveKey }) {
  const link = (/** @type {string} */ label, /** @type {string} */ href) =>
    h("a", { class: "button primary", href, target: "_blank", rel: "noopener", click: onLeave }, label);
  const edit = takeBack && button("Edit message", takeBack);
  switch (failure.action) {
    case "wait":
      return {
        title: "Busy right now",
        controls: [countdown(failure.retryAfterSeconds ?? DEFAULT_WAIT_SECONDS, retry)],
      };
    case "open_settings": {
      const form = !settingsUrl && saveKey && keyForm(saveKey);
      return {
        title: failure.code === "LLM_KEY_REQUIRED" ? "A model key is needed" : "Check your model key",
        advice: form ? "The key is kept in this tab, and sent with your messages." : undefined,
        controls: form ? [form] : [settingsUrl && link("Open settings", settingsUrl), button("Retry", retry)],
      };
    }
    case "shorten":
      return {
        title: "That is too much at once",
        advice: newThread ? "Shorten your message, or start a new conversation." : "Shorten your message.",
        controls: [edit, newThread && button("New conversation", newThread)],
      };
    case "sign_in":
      return {
        title: "Please sign in",
        controls: [signInUrl && link("Sign in", signInUrl), button("I have signed in", retry)],
      };
    case "none":
      return { title: "This cannot be done", advice: "Trying again will not help.", controls: [edit] };
    default:
      return {
        title: failure.retryable ? "A temporary problem" : "Something went wrong",
        advice: failure.retryable ? "This usually passes quickly." : undefined,
        controls: [button("Retry", retry, "primary")],
      };
  }
}

/** @param {number} seconds @param {() => void} retry */
function countdown(seconds, retry) {
  const control = button("Retry", retry, "primary");
  const due = Date.now() + seconds * 1000;
  const tick = () => {
    const left = Math.ceil((due - Date.now()) / 1000);
    control.disabled = left > 0;
    control.textContent = left > 0 ? `Retry in ${left > 90 ? `${Math.ceil(left / 60)} min` : `${left} s`}` : "Retry";
    if (left > 0) setTimeout(() => control.isConnected && tick(), 250);
  };
  tick();
  return control;
}

/** @param {(key: string) => void} save */
function keyForm(save) {
  const input = h("input", { type: "password", required: true, autocomplete: "off" });
  const submit = (/** @type {Event} */ event) => {
    event.preventDefault();
    save(input.value);
  };
  const label = h("label", {}, h("span", {}, "Model key"), input);
  return h("form", { class: "key", submit }, label, h("button", { class: "primary" }, "Save and retry"));
}
