// Holds the SAM template, the construct and the Terraform module equal.
import assert from "node:assert/strict";
import { isDeepStrictEqual } from "node:util";
import { isObject, type Deployed, type Json } from "./cloudformation";

/** Drops differences of spelling: where the code is kept, empty settings, JSON in strings, lists of one, unique ids, and the order of things that have an id. */
function canonical(value: Json): Json {
  if (typeof value === "string") return value.replace(/offramp-[0-9a-f]{12,20}-/, "offramp-ID-");
  if (Array.isArray(value)) {
    const id = (item: Json): string => (isObject(item) && typeof item.Id === "string" ? item.Id : "");
    const items = value.map(canonical).toSorted((a, b) => id(a).localeCompare(id(b)));
    return items.length === 1 && typeof items[0] === "string" ? items[0] : items;
  }
  if (!isObject(value)) return value;
  return Object.fromEntries(
    Object.entries(value)
      .filter(([key, item]) => !["Code", "CodeUri"].includes(key) && item !== "")
      .map(([key, item]) => {
        const holdsJson = typeof item === "string" && ["PolicyDocument", "DashboardBody", "Input"].includes(key);
        const parsed = holdsJson ? (JSON.parse(item) as Json) : item;
        return [key, canonical(key === "Action" && Array.isArray(parsed) ? (parsed as string[]).toSorted() : parsed)];
      }),
  );
}

export function assertSame(actual: Deployed, expected: Deployed): void {
  assert.deepEqual(Object.keys(actual).sort(), Object.keys(expected).sort());
  const pick = (side: Deployed, name: string): Json => canonical({ [name]: side[name] as unknown as Json });
  const differing = Object.keys(expected).filter(
    (name) => !isDeepStrictEqual(pick(actual, name), pick(expected, name)),
  );
  assert.deepEqual(
    differing.map((name) => pick(actual, name)),
    differing.map((name) => pick(expected, name)),
  );
}
