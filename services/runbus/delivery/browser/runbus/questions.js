// A card for each open interrupt: an approval, or a form made from its `responseSchema`.

import { button, exactly, h } from "./dom.js";

/** @import {Interrupt} from "./client.js" */
/** @import {Answer} from "./conversation.js" */
/** @typedef {{element: HTMLElement, read: () => unknown}} Field */

/** @type {Record<string, string>} */
const INPUT_TYPES = { date: "date", email: "email", uri: "url", password: "password" };

/** @param {Interrupt} interrupt @param {(answer: Answer) => void} onAnswer */
export function questionCard(interrupt, onAnswer) {
  const { id: interruptId, metadata, responseSchema } = interrupt;
  const { kind, tool, approver, arguments: given = {} } = metadata?.runbus ?? {};
  // The assistant's own wording only repeats the call, for clients that cannot show it.
  const message = !interrupt.message?.startsWith(`Allow ${tool} with {`) && interrupt.message;
  const resolve = (/** @type {unknown} */ payload) => onAnswer({ interruptId, status: "resolved", payload });
  const skip = (/** @type {string} */ label) => button(label, () => onAnswer({ interruptId, status: "cancelled" }));
  /** @type {(title: string, actions: Node[], ...body: (Node | false)[]) => HTMLFormElement} */
  const card = (title, actions, ...body) =>
    h(
      "form",
      { class: "card question", part: "question", "aria-label": title, tabindex: -1 },
      h("p", { class: "title" }, title),
      message && h("p", { dir: "auto" }, message),
      ...body,
      h("div", { class: "actions" }, ...actions),
    );

  if (hasExpired(interrupt)) return card("This question has expired", [skip("Continue")]);

  if (kind === "approval") {
    const approve = button("Approve", () => resolve({ approved: true }), "primary");
    const call = h("div", { class: "call" }, h("code", {}, String(tool)), h("pre", {}, exactly(given)));
    if (approver === "backend") return card("Waiting for approval by the business", [skip("Withdraw")], call);
    return card("Approval needed", [approve, button("Deny", () => resolve({ approved: false }))], call);
  }

  const root = responseSchema ?? { type: "string" };
  const answer = fieldFor(root, root, "Your answer", true, 0);
  const form = card(
    "Your input is needed",
    [h("button", { class: "primary" }, "Submit"), skip("Skip")],
    answer.element,
  );
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    resolve(answer.read());
  });
  return form;
}

/** A time without a zone is UTC, as on the server. @param {Interrupt} interrupt */
export function hasExpired({ expiresAt = "" }) {
  return Date.parse(/T[\d:.]+$/.test(expiresAt) ? `${expiresAt}Z` : expiresAt) < Date.now();
}

/**
 * @param {any} given @param {any} root @param {string} name @param {boolean} required @param {number} depth
 * @returns {Field}
 */
function fieldFor(given, root, name, required, depth) {
  const schema = plainSchema(given, root);
  if (schema.properties && depth === 0) {
    const fields = Object.entries(schema.properties).map(([key, each]) => {
      const label = key.replaceAll("_", " ").replace(/^./, (first) => first.toUpperCase());
      return { key, ...fieldFor(each, root, label, schema.required?.includes(key) ?? false, depth + 1) };
    });
    return {
      element: h("div", { class: "fields" }, ...fields.map((field) => field.element)),
      read: () => Object.fromEntries(fields.map((field) => [field.key, field.read()])),
    };
  }
  const { element: control, read } = controlFor(schema, required);
  const label = h("span", {}, schema.title ?? name, !required && h("small", {}, " (optional)"));
  const hint = schema.description && h("small", {}, schema.description);
  return { element: h("label", {}, label, control, hint), read };
}

/** An empty one reads as undefined. @param {any} schema @param {boolean} required @returns {Field} */
function controlFor(schema, required) {
  const { type, default: preset } = schema;
  /** @type {unknown[] | undefined} */
  const choices = schema.enum ?? ("const" in schema ? [schema.const] : type === "boolean" ? [true, false] : undefined);
  if (choices) {
    const label = (/** @type {unknown} */ choice) =>
      typeof choice === "boolean" ? (choice ? "Yes" : "No") : typeof choice === "string" ? choice : exactly(choice);
    const options = choices.map((choice) => h("option", { selected: choice === preset }, label(choice)));
    const element = h("select", { required }, h("option"), ...options);
    return { element, read: () => choices[element.selectedIndex - 1] };
  }
  if (type === "integer" || type === "number") {
    const limits = { min: schema.minimum, max: schema.maximum, step: type === "integer" ? 1 : "any" };
    const element = h("input", { type: "number", required, value: preset, ...limits });
    return { element, read: () => (element.value ? element.valueAsNumber : undefined) };
  }
  if (type === "string") {
    const limits = { minlength: schema.minLength, maxlength: schema.maxLength };
    const element = h("input", { type: INPUT_TYPES[schema.format], required, value: preset, dir: "auto", ...limits });
    return { element, read: () => element.value || undefined };
  }
  const element = h("textarea", { required, placeholder: "JSON", rows: 3 }, preset !== undefined && exactly(preset));
  const read = () => (element.value.trim() ? JSON.parse(element.value) : undefined);
  element.addEventListener("input", () => {
    try {
      read();
      element.setCustomValidity("");
    } catch {
      element.setCustomValidity('Write this as JSON, such as ["a", "b"].');
    }
  });
  return { element, read };
}

/** Looks through a local `$ref` and an "or null". @param {any} given @param {any} root */
function plainSchema(given, root) {
  const branches = given.anyOf?.filter((/** @type {any} */ branch) => branch.type !== "null");
  const schema = { ...(branches?.length === 1 && branches[0]), ...given };
  /** @type {string[]} */ const path = schema.$ref?.startsWith("#/") ? schema.$ref.slice(2).split("/") : [];
  const merged = { ...(path.length && path.reduce((node, key) => node?.[key], root)), ...schema };
  return { ...merged, type: [merged.type].flat().find((type) => type !== "null") };
}
