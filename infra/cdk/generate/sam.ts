// Writes the stack into the generated parts of the SAM template.
import { Document, isMap, isSeq, Pair, parse, Scalar, YAMLMap, YAMLSeq } from "yaml";
import { parseTerm, PLACEHOLDER, solePlaceholder, type Noted, type StackSpec } from "../lib/stack";
import { samResources } from "./sam-resources";

type Parameters = Record<string, { Type: string; AllowedValues?: unknown[] } | undefined>;

/** The longest JSON of a list that stays on one line. */
const LINE_WIDTH = 110;

/** Returns the template with its generated parts replaced. */
export function samTemplate(stack: StackSpec, template: string): string {
  const parameters = (parse(template, { logLevel: "silent" }) as { Parameters: Parameters }).Parameters;
  const conditions: Record<string, object> = {};

  function test(term: string): object {
    const { name, negated } = parseTerm(term);
    const not = (condition: object): object => ({ "Fn::Not": [condition] });
    const parameter = parameters[name];
    if (!parameter) return negated ? not({ "Fn::Condition": `With${name}` }) : { "Fn::Condition": `With${name}` };
    const unset = parameter.Type === "Number" ? "0" : parameter.AllowedValues?.includes("false") ? "false" : "";
    const isUnset = { "Fn::Equals": [`\${${name}}`, unset] };
    return negated ? isUnset : not(isUnset);
  }

  function conditionFor(when: string[]): string {
    const id = when.map((term) => `With${term.replace(/^not /, "out")}`).join("");
    const [only, ...others] = when.map(test);
    if (others.length > 0) conditions[id] = { "Fn::And": [only, ...others] };
    else if (only && !("Fn::Condition" in only)) conditions[id] = only;
    return id;
  }

  const resources = Object.entries(samResources(stack, conditionFor)).map(([id, it]) => toYaml({ [id]: it }));
  const withResources = replacePart(template, "resources", `\n${resources.join("\n")}\n`);
  return replacePart(withResources, "conditions", toYaml(conditions));
}

function replacePart(template: string, name: string, text: string): string {
  const part = new RegExp(`(?<=  # Generated ${name}\n)[^]*(?=  # End of generated ${name}\n)`);
  if (!part.test(template)) throw new Error(`The SAM template lacks the comments around its generated ${name}`);
  return template.replace(part, () => text.replace(/^(?=.)/gm, "  "));
}

function toYaml(value: object): string {
  // CloudFormation reads YAML 1.1, in which more words and dates need quotes.
  return new Document(toNode(value), { version: "1.1" }).toString({ lineWidth: 0, flowCollectionPadding: false });
}

type Node = Scalar | YAMLMap | YAMLSeq;

/** Returns the value with placeholders and `Fn::` keys in their short forms, and each `note` as a comment. */
function toNode(value: unknown): Node {
  if (typeof value === "string") return textNode(value);
  if (typeof value !== "object" || value === null) return new Scalar(value);
  if (Array.isArray(value)) {
    const list = new YAMLSeq();
    list.items = value.map(toNode);
    list.flow = JSON.stringify(value).length <= LINE_WIDTH && !list.items.some(isMap);
    return list;
  }
  const { note, ...fields } = value as Noted;
  const map = new YAMLMap();
  for (const [key, item] of Object.entries<unknown>(fields)) {
    if (item === undefined) continue;
    const node = toNode(item);
    // The text of an explicit Fn::Sub must not get a tag of its own.
    if (key === "Fn::Sub" && isSeq(node)) node.set(0, new Scalar((item as string[])[0]));
    if (key.startsWith("Fn::")) return Object.assign(node, { tag: key.replace("Fn::", "!") });
    map.add(new Pair(key, node));
  }
  if (note) map.commentBefore = ` ${note}`;
  return map;
}

function textNode(text: string): Node {
  const tagged = (tag: string, value: string): Scalar => Object.assign(new Scalar(value), { tag });
  const name = solePlaceholder(text);
  if (name === undefined) return text.search(PLACEHOLDER) < 0 ? new Scalar(text) : tagged("!Sub", text);
  if (text.includes("[*]")) return toNode({ "Fn::Split": [",", `\${${name}}`] });
  return tagged(name.includes(".") ? "!GetAtt" : "!Ref", name);
}
