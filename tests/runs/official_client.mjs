// Makes runs with the unmodified HttpAgent, one after another on one thread, and prints what it holds after each.
import { createRequire } from "node:module";

const { HttpAgent } = createRequire(new URL("../oracle/", import.meta.url))("@ag-ui/client");
const [url, turns] = [process.argv[2], JSON.parse(process.argv[3])];
const agent = new HttpAgent({ url });

for (const { say, stopAt, ...parameters } of turns) {
  const seen = { error: null, rejected: null };
  if (say) agent.addMessage({ id: crypto.randomUUID(), role: "user", content: say });
  const subscriber = {
    onRunErrorEvent: ({ event }) => void (seen.error = event.code),
    onEvent: ({ event }) => void (event.type === stopAt && agent.abortRun()),
  };
  const outcome = await agent.runAgent(parameters, subscriber).catch((error) => void (seen.rejected = String(error)));
  console.log(JSON.stringify({ ...seen, result: outcome?.result, messages: agent.messages, state: agent.state }));
}
