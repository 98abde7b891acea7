import { mkdirSync, mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";

export const ROOT = join(__dirname, "../../../../..");
export const SAM_TEMPLATE = join(ROOT, "infra/sam/template.yaml");
export const FUNCTIONS = ["intake", "worker", "sweeper"] as const;

export function pythonTool(name: string): string {
  return join(ROOT, ".tools/venv/bin", name);
}

const scratch = mkdtempSync(join(tmpdir(), "offramp-infra-"));
process.on("exit", () => {
  rmSync(scratch, { recursive: true, force: true });
});

/** Removed when the process ends. */
export function scratchDirectory(): string {
  return mkdtempSync(join(scratch, "x"));
}

/** Empty zips in the layout of target/lambda. Each has its function's name as its comment. */
export function madeUpZips(): string {
  const directory = scratchDirectory();
  for (const name of FUNCTIONS) {
    const endRecord = Buffer.alloc(22);
    endRecord.write("PK\x05\x06");
    endRecord.writeUInt16LE(name.length, 20);
    mkdirSync(join(directory, `offramp-${name}`));
    writeFileSync(join(directory, `offramp-${name}/bootstrap.zip`), Buffer.concat([endRecord, Buffer.from(name)]));
  }
  return directory;
}
