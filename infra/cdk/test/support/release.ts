import assert from "node:assert/strict";
import { execFile } from "node:child_process";
import { readdirSync } from "node:fs";
import { promisify } from "node:util";
import { offlineEnvironment } from "./offline";
import { madeUpZips, ROOT, scratchDirectory } from "./paths";

export const zips = madeUpZips();
const environment = offlineEnvironment();

export async function run(cwd: string, program: string, args: string[], env: NodeJS.ProcessEnv = {}): Promise<string> {
  const { stdout } = await promisify(execFile)(program, args, { cwd, env: { ...(await environment), ...env } });
  return stdout;
}

export async function unpackRelease(architecture: string, prefix: string): Promise<string> {
  const directory = scratchDirectory();
  await run(ROOT, "scripts/bundle.sh", [architecture, zips, directory, prefix.replace("offramp-", "")]);
  const file = readdirSync(directory).find((name) => name.startsWith(prefix));
  assert.ok(file, `the release has no ${prefix}`);
  await run(directory, "tar", ["-xzf", file]);
  return directory;
}
