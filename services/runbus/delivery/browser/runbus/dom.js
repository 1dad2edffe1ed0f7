// The only way that elements are made. Strings become text nodes, and nothing here parses HTML.

/** @typedef {Node | string | false | null | undefined} Child */

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Record<string, string | number | boolean | null | undefined | ((event: any) => unknown)>} [attributes]
 *   A function listens to the event of that name.
 * @param {Child[]} children
 */
export function h(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else if (value || value === 0) element.setAttribute(name, value === true ? "" : String(value));
  }
  element.append(...children.filter((child) => typeof child === "string" || child instanceof Node));
  return element;
}

/** @param {string} label @param {() => unknown} click @param {string} [look] */
export function button(label, click, look) {
  return h("button", { type: "button", class: look, click: () => click() }, label);
}

/** Leaves alone what is right already, so that a selection or a screen reader is not disturbed. */
export function setText(/** @type {Element} */ element, /** @type {string} */ text) {
  if (element.textContent !== text) element.textContent = text;
}

/** Like `replaceChildren`, but what stays in place keeps its focus and selection. */
export function setChildren(/** @type {Element} */ parent, /** @type {Element[]} */ children) {
  const wanted = new Set(children);
  for (const child of [...parent.children]) if (!wanted.has(child)) child.remove();
  let next = parent.firstElementChild;
  for (const child of children) {
    if (child === next) next = child.nextElementSibling;
    else parent.insertBefore(child, next);
  }
}

/** JSON in which characters that are invisible, or that reorder their neighbours, are spelled out. */
export function exactly(/** @type {unknown} */ value) {
  const spell = (/** @type {string} */ unit) => `\\u${unit.charCodeAt(0).toString(16).padStart(4, "0")}`;
  const hidden = /[\p{Cf}\p{Zl}\p{Zp}\p{Default_Ignorable_Code_Point}\x7f-\x9f]/gu;
  return JSON.stringify(value, null, 2).replace(hidden, (found) => found.split("").map(spell).join(""));
}

/** `paint`, at most once a frame, and never for more than about a quarter of the time. @param {() => void} paint */
export function paced(paint) {
  let isDue = false;
  let restUntil = 0;
  const run = () => {
    const began = performance.now();
    if (began < restUntil) return void requestAnimationFrame(run);
    isDue = false;
    paint();
    restUntil = began + Math.min((performance.now() - began) * 4, 2000);
  };
  return () => {
    if (!isDue) requestAnimationFrame(run);
    isDue = true;
  };
}
