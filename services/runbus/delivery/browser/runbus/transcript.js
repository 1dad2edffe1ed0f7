// The messages that a stream of events adds up to. runbus has checked their order and expanded any chunks.

/** @import {AgUiEvent, Message} from "./client.js" */
/** @typedef {{id: string, type: "function", function: {name: string, arguments: string}}} ToolCall */

export class Transcript {
  /** @type {Map<string, Message>} */ #messages = new Map();
  /** @type {Map<string, ToolCall>} */ #calls = new Map();

  get messages() {
    return [...this.#messages.values()];
  }

  /** @param {Message[]} messages */
  set messages(messages) {
    this.#messages = new Map(structuredClone(messages.map(shown)).map((message) => [message.id, message]));
    this.#calls = new Map(this.messages.flatMap(callsOf).map((call) => [call.id, call]));
  }

  /** @param {AgUiEvent} event */
  apply(event) {
    switch (event.type) {
      case "TEXT_MESSAGE_START":
      case "REASONING_MESSAGE_START":
        this.#message(event.messageId, event.role);
        break;
      case "TEXT_MESSAGE_CONTENT":
      case "REASONING_MESSAGE_CONTENT": {
        const message = this.#message(event.messageId, event.type.startsWith("TEXT") ? "assistant" : "reasoning");
        message.content = textOf(message) + event.delta;
        break;
      }
      case "TOOL_CALL_START": {
        if (this.#calls.has(event.toolCallId)) break;
        /** @type {ToolCall} */
        const call = { id: event.toolCallId, type: "function", function: { name: event.toolCallName, arguments: "" } };
        const parent = this.#message(event.parentMessageId ?? call.id);
        ((parent.role === "assistant" ? parent : this.#message(call.id)).toolCalls ??= []).push(call);
        this.#calls.set(call.id, call);
        break;
      }
      case "TOOL_CALL_ARGS": {
        const call = this.#calls.get(event.toolCallId);
        if (call) call.function.arguments += event.delta;
        break;
      }
      case "TOOL_CALL_RESULT":
        Object.assign(this.#message(event.messageId, "tool"), { toolCallId: event.toolCallId, content: event.content });
        break;
      case "MESSAGES_SNAPSHOT":
        this.messages = event.messages;
    }
  }

  /** @param {string} id */
  #message(id, role = "assistant") {
    const message = this.#messages.get(id) ?? { id, role };
    this.#messages.set(id, message);
    return message;
  }
}

/** @param {Message} message @returns {ToolCall[]} */
export function callsOf(message) {
  return message.toolCalls ?? [];
}

/** @param {Message} message @returns {string} */
export function textOf({ content }) {
  if (Array.isArray(content)) return content.map((part) => part.text ?? `[${part.type}]`).join("\n");
  return typeof content === "string" ? content : "";
}

/** @param {Message} message @returns {Message} */
function shown(message) {
  const { id, role, toolCalls, toolCallId, error } = message;
  return { id, role, content: textOf(message), toolCalls, toolCallId, error };
}
