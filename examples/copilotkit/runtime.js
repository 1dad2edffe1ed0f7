// A fetch handler for /api/copilotkit, as a Next.js route, Hono, Bun or Deno takes it.

import { HttpAgent } from "@ag-ui/client";
import { CopilotRuntime, createCopilotRuntimeHandler } from "@copilotkit/runtime/v2";

import { RunbusRunner } from "./runbus-runner.js";

/** `identifyUser(request)` gives `{id, name}` from your own session. The id becomes the runbus owner. */
export function copilotHandler({ url, apiKey, agent, identifyUser }) {
  const runtime = new CopilotRuntime({
    agents: { default: new HttpAgent({ url: `${url}/api/v1/agents/${agent}` }) },
    runner: new RunbusRunner({ url, apiKey }),
    identifyUser,
  });
  return createCopilotRuntimeHandler({ runtime, basePath: "/api/copilotkit" });
}
