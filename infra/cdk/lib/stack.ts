// Reads stack.json, which `make stacks` generates from infra/stack.yaml. That file explains the notation.
import type { ComparisonOperator, TreatMissingData } from "aws-cdk-lib/aws-cloudwatch";
import generated from "./stack.json";

type Dimensions = Record<string, string>;

export interface Noted {
  readonly note?: string;
}

export interface QueueSpec extends Noted {
  readonly visibilitySeconds: number;
  readonly deadLetters: string;
  readonly maxReceiveCount: number;
}

export interface FunctionSpec extends Noted {
  readonly description: string;
  readonly role: string;
  readonly queue: string;
  readonly memoryMb: number;
  readonly timeoutSeconds: number;
  readonly concurrency?: number;
  readonly environment?: Record<string, string | undefined>;
}

export interface RuleSpec extends Noted {
  readonly description: string;
  readonly pattern?: object;
  readonly schedule?: string;
  readonly input?: object;
}

export interface Statement extends Noted {
  readonly when?: string[];
  readonly Sid?: string;
  readonly Effect: "Allow";
  readonly Action: string | string[];
  readonly Resource: string | string[];
  readonly Condition?: object;
}

export interface PolicySpec extends Noted {
  readonly description: string;
  readonly statements: Statement[];
}

/** An alarm has either the `dimensions` of one metric, or those of each metric in a sum. */
export interface AlarmSpec {
  readonly description: string;
  readonly comparison: ComparisonOperator;
  readonly threshold: number;
  readonly periods: number;
  readonly missingData: TreatMissingData;
  readonly metric: { namespace: string; name: string; statistic: string; seconds: number };
  readonly dimensions: Dimensions | null;
  readonly sumOver: Record<string, Dimensions> | null;
}

export interface StackSpec {
  readonly queues: Record<string, QueueSpec>;
  readonly deadLetters: string[];
  readonly messages: { maxBytes: number; batchSize: number; deadLetterSeconds: number };
  readonly functions: Record<string, FunctionSpec>;
  readonly rules: Record<string, RuleSpec>;
  readonly roles: Record<string, PolicySpec>;
  readonly extraTagsPolicy: PolicySpec;
  readonly alarms: Record<string, AlarmSpec>;
  readonly widgets: object[];
}

export const STACK = generated as unknown as StackSpec;

/** Matches `${Name}` and `${Name[*]}`, and captures the name. */
export const PLACEHOLDER = /\$\{([\w:.]+)(?:\[\*\])?\}/g;

/** The value of each name that a placeholder or a `when` may use. */
export type Values = Map<string, unknown>;

/** Returns the placeholder's name if the text is one placeholder and nothing else. */
export function solePlaceholder(text: string): string | undefined {
  const [match] = text.matchAll(PLACEHOLDER);
  return match?.[0] === text ? match[1] : undefined;
}

/** Returns a copy with each placeholder replaced. One that stands alone keeps its value's type. */
export function fill<T>(spec: T, values: Values): T {
  return JSON.parse(JSON.stringify(spec), (_, item: unknown) => {
    if (typeof item !== "string") return item;
    const name = solePlaceholder(item);
    return name ? values.get(name) : item.replace(PLACEHOLDER, (_, part: string) => values.get(part) as string);
  }) as T;
}

/** Splits a term of a `when`, such as `not Shadow`. */
export function parseTerm(term: string): { name: string; negated: boolean } {
  return { name: term.replace(/^not /, ""), negated: term.startsWith("not ") };
}

/** Returns the entry, which infra/stack.yaml must define. */
export function named<T>(entries: Record<string, T>, name: string): T {
  const entry = entries[name];
  if (entry === undefined) throw new Error(`infra/stack.yaml needs ${name} beside ${Object.keys(entries).join(", ")}`);
  return entry;
}
