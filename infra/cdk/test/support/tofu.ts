import { execFile } from "node:child_process";
import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { promisify } from "node:util";
import type { JsonObject } from "./cloudformation";
import { offlineEnvironment } from "./offline";
import { ROOT, scratchDirectory } from "./paths";

const TOOLS = join(ROOT, ".tools/terraform");

export interface StateResource {
  mode: string;
  type: string;
  name: string;
  index?: string | number;
  values: JsonObject;
}

/** OpenTofu in one directory, with the provider from .tools and every endpoint on loopback. */
export class Tofu {
  private readonly settings = join(scratchDirectory(), "tofurc");

  constructor(
    readonly directory: string,
    private readonly endpoint?: string,
  ) {
    writeFileSync(this.settings, `provider_installation {\n  filesystem_mirror { path = "${TOOLS}/mirror" }\n}\n`);
  }

  async run(...args: string[]): Promise<string> {
    const env = { ...(await offlineEnvironment()), TF_CLI_CONFIG_FILE: this.settings, TF_IN_AUTOMATION: "1" };
    const options = { cwd: this.directory, env: this.endpoint ? { ...env, AWS_ENDPOINT_URL: this.endpoint } : env };
    try {
      const tofu = join(TOOLS, "bin/tofu");
      return (await promisify(execFile)(tofu, [...args, "-no-color"], { ...options, maxBuffer: 1 << 26 })).stdout;
    } catch (error) {
      const { stdout, stderr } = error as { stdout?: string; stderr?: string };
      throw new Error(`tofu ${args.join(" ")} failed:\n${stdout?.slice(-6000) ?? ""}${stderr ?? ""}`, { cause: error });
    }
  }

  /** Those of the modules that the directory calls, from the state or from a saved plan. */
  async resources(plan?: string): Promise<StateResource[]> {
    const shown = JSON.parse(await this.run("show", "-json", ...(plan ? [`-plan=${plan}`] : []))) as Record<
      "values" | "planned_values",
      { root_module: { child_modules: { resources: StateResource[] }[] } }
    >;
    const { child_modules } = shown[plan ? "planned_values" : "values"].root_module;
    return child_modules.flatMap((it) => it.resources).filter((it) => it.mode === "managed");
  }
}
