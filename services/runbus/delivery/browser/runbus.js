// Defines <runbus-chat>, and exports the client that it is built on.

export { RunbusChat } from "./runbus/chat.js";
export { Runbus, RunbusError, rejoin, runbusFetch } from "./runbus/client.js";
