/** JSON values in web storage, under one prefix. Where storage is blocked or full they last as long as the page. */
export class Shelf {
  /** @type {Map<string, unknown>} */ static #unsaved = new Map();
  #storage;
  #prefix;

  /** @param {"localStorage" | "sessionStorage"} storage @param {string[]} prefix */
  constructor(storage, ...prefix) {
    this.#storage = storage;
    this.#prefix = `runbus.v1:${JSON.stringify(prefix)}:`;
  }

  /** @param {string} name @returns {any} */
  get(name) {
    const key = this.#prefix + name;
    if (Shelf.#unsaved.has(key)) return Shelf.#unsaved.get(key);
    try {
      return JSON.parse(window[this.#storage].getItem(key) ?? "null") ?? undefined;
    } catch {
      return undefined;
    }
  }

  /** @template T @param {string} name @param {T} value Anything empty removes the entry. */
  set(name, value) {
    const key = this.#prefix + name;
    try {
      if (value) window[this.#storage].setItem(key, JSON.stringify(value));
      else window[this.#storage].removeItem(key);
      Shelf.#unsaved.delete(key);
    } catch {
      Shelf.#unsaved.set(key, value);
    }
    return value;
  }
}
