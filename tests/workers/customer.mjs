// The official AG-UI client, kept for one conversation: node customer.mjs URL TOKEN
// Each line in is {"text"} or {"resume"}; each line out is what that run came to.
import { createRequire } from "node:module";
import { createInterface } from "node:readline";

const { HttpAgent } = createRequire(new URL("../oracle/", import.meta.url))("@ag-ui/client");
const [url, token] = process.argv.slice(2);
const agent = new HttpAgent({ url, headers: { authorization: `Bearer ${token}` } });

for await (const line of createInterface({ input: process.stdin })) {
  const { text, resume } = JSON.parse(line);
  if (text) agent.addMessage({ id: crypto.randomUUID(), role: "user", content: text });
  const events = [];
  await agent.runAgent({ resume }, { onEvent: ({ event }) => void events.push(event) });
  console.log(JSON.stringify({ events, messages: agent.messages, interrupts: agent.pendingInterrupts }));
}
