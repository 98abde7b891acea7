import { once } from "node:events";
import { mkdirSync, writeFileSync } from "node:fs";
import { createServer, type AddressInfo } from "node:net";
import { join } from "node:path";
import { REGION } from "./cloudformation";
import { scratchDirectory } from "./paths";

/** The whole environment of a child process: made-up credentials, and a loopback dead end for any request. */
export async function offlineEnvironment(): Promise<NodeJS.ProcessEnv> {
  const server = createServer((socket) => socket.destroy()).listen(0, "127.0.0.1");
  await once(server, "listening");
  server.unref();
  const deadEnd = `http://127.0.0.1:${(server.address() as AddressInfo).port}`;

  // Otherwise sam looks for a newer version of itself.
  const home = scratchDirectory();
  mkdirSync(join(home, ".aws-sam"));
  writeFileSync(join(home, ".aws-sam/metadata.json"), `{"lastVersionCheck": ${(Date.now() / 1000).toFixed(1)}}`);

  return {
    PATH: process.env.PATH,
    HOME: home,
    HTTPS_PROXY: deadEnd,
    AWS_ENDPOINT_URL: deadEnd,
    AWS_ACCESS_KEY_ID: "made-up",
    AWS_SECRET_ACCESS_KEY: "made-up",
    AWS_DEFAULT_REGION: REGION,
    AWS_EC2_METADATA_DISABLED: "true",
    SAM_CLI_TELEMETRY: "0",
    npm_config_update_notifier: "false",
  };
}
