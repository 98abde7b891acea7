import { execFileSync } from "node:child_process";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { samTemplate } from "./sam";
import { readSource } from "./source";
import { terraformLocals } from "./terraform";

const INFRA = join(__dirname, "../../..");
const TOFU = join(INFRA, "../.tools/terraform/bin/tofu");

/** Returns the text that each generated file must have, by its path. */
export function generatedFiles(): Map<string, string> {
  const read = (path: string): string => readFileSync(join(INFRA, path), "utf8");
  const stack = readSource(read("stack.yaml"));
  const locals = terraformLocals(stack, read("terraform/variables.tf"));
  return new Map([
    [join(INFRA, "sam/template.yaml"), samTemplate(stack, read("sam/template.yaml"))],
    [join(INFRA, "cdk/lib/stack.json"), `${JSON.stringify(stack, null, 2)}\n`],
    [join(INFRA, "terraform/stack.tf"), execFileSync(TOFU, ["fmt", "-"], { input: locals, encoding: "utf8", env: {} })],
  ]);
}
