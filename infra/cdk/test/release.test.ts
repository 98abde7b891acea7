import assert from "node:assert/strict";
import { cpSync, readdirSync, readFileSync, symlinkSync } from "node:fs";
import { dirname, join, resolve } from "node:path";
import { test } from "node:test";
import { properties } from "./support/cloudformation";
import { FUNCTIONS, pythonTool, ROOT, SAM_TEMPLATE, scratchDirectory } from "./support/paths";
import { run, unpackRelease, zips } from "./support/release";
import { load } from "./support/sam";

test("sam validate accepts the template", async () => {
  const output = await run(scratchDirectory(), pythonTool("sam"), ["validate", "--lint", "--template", SAM_TEMPLATE]);
  assert.match(output, /is a valid SAM Template/);
});

test("sam build takes each function's zip from a release as it is", async () => {
  const release = join(await unpackRelease("arm64", "offramp-lambda"), "offramp-lambda-arm64");
  await run(release, pythonTool("sam"), ["build"]);

  const builtPath = join(release, ".aws-sam/build/template.yaml");
  const built = load(builtPath);
  assert.equal(built.Parameters?.Architecture?.Default, "arm64");
  for (const name of FUNCTIONS) {
    const { CodeUri } = properties(built.Resources, name.charAt(0).toUpperCase() + name.slice(1));
    assert.deepEqual(
      readFileSync(resolve(dirname(builtPath), CodeUri as string)),
      readFileSync(join(zips, `offramp-${name}/bootstrap.zip`)),
    );
  }
});

test("the example app synthesizes with the released construct, which brings its own zips", async () => {
  const release = join(await unpackRelease("x86_64", "offramp-cdk"), "package");
  symlinkSync(join(ROOT, "infra/cdk/node_modules"), join(release, "node_modules"));
  cpSync(join(ROOT, "infra/cdk/dist/example/app.js"), join(release, "dist/example/app.js"));

  const context = JSON.stringify({ cluster: "my_cluster" });
  await run(release, process.execPath, ["dist/example/app.js"], { CDK_OUTDIR: "out", CDK_CONTEXT_JSON: context });

  const output = readdirSync(join(release, "out"));
  // The suffix keeps this stack apart from that of a cluster named my-cluster.
  assert.ok(output.includes("offramp-my-cluster-dd92547a.template.json"), output.join(" "));
  assert.equal(output.filter((name) => name.endsWith(".zip")).length, FUNCTIONS.length);
});
