// Works out what a template would create, as far as our two stacks use the language.
import assert from "node:assert/strict";

export type Json = string | number | boolean | null | Json[] | JsonObject;
export interface JsonObject {
  [key: string]: Json;
}

export interface Resource {
  Type: string;
  Condition?: string;
  DependsOn?: string | string[];
  Properties: JsonObject;
}

export interface Template {
  Parameters?: Record<string, { Type: string; Default?: Json; AllowedPattern?: string }>;
  Rules?: Record<string, { RuleCondition?: Json; Assertions: { Assert: Json; AssertDescription: string }[] }>;
  Conditions?: JsonObject;
  Resources: Record<string, Resource>;
}

/** Resources by name, with every intrinsic function replaced by its value. */
export type Deployed = Record<string, Resource>;

export const ACCOUNT = "111122223333";
export const REGION = "eu-west-1";

export function isObject(value: Json | undefined): value is JsonObject {
  return typeof value === "object" && value !== null && !Array.isArray(value);
}

export function arn(service: string, resource: string): string {
  return `arn:aws:${service}:${REGION}:${ACCOUNT}:${resource}`;
}

export function properties(stack: Deployed, name: string): JsonObject {
  const resource = stack[name];
  assert.ok(resource, `the stack has no ${name}`);
  return resource.Properties;
}

export function ofType(stack: Deployed, type: string): [string, JsonObject][] {
  return Object.entries(stack).flatMap(([name, { Type, Properties }]) => (Type === type ? [[name, Properties]] : []));
}

/** Throws where CloudFormation would refuse the parameters. `nameOf` turns a logical id into a resource's name. */
export function deploy(
  template: Template,
  given: Record<string, string>,
  partition = "aws",
  nameOf: (logicalId: string) => string = (logicalId) => logicalId,
): Deployed {
  const values = new Map<string, Json | undefined>([
    ["AWS::AccountId", ACCOUNT],
    ["AWS::Region", REGION],
    ["AWS::Partition", partition],
    ["AWS::StackId", arn("cloudformation", "stack/stack/00000000-0000-4000-8000-0123456789ab")],
    ["AWS::NoValue", undefined],
    ...parameterValues(template, given),
  ]);
  const holds = (condition: string | undefined): boolean =>
    condition === undefined || evaluate(template.Conditions?.[condition]) === true;

  function reference(id: string, attribute?: string): Json | undefined {
    if (values.has(id)) return values.get(id);
    const resource = template.Resources[id];
    assert.ok(resource && holds(resource.Condition), `${id} is referred to but not created`);
    return attribute === "Arn" ? arnOf(resource.Type, nameOf(id)) : `${nameOf(id)}.${attribute ?? "Ref"}`;
  }

  function call(name: string, argument: Json): Json | undefined {
    const list = Array.isArray(argument) ? argument : [argument];
    if (name === "Fn::If") return evaluate(list[holds(list[0] as string) ? 1 : 2]);
    const all = list.map(evaluate);
    const [first, second] = all;
    switch (name) {
      case "Ref":
      case "Fn::GetAtt":
        return reference(first as string, second as string | undefined);
      case "Fn::Sub":
        return (first as string).replace(/\$\{([^.}]+)(?:\.([^}]+))?\}/g, (_, id: string, attribute?: string) => {
          return ((second as JsonObject | undefined)?.[id] ?? reference(id, attribute)) as string;
        });
      case "Fn::Join":
        return (second as string[]).join(first as string);
      case "Fn::Split":
        return (second as string).split(first as string);
      case "Fn::Select":
        assert.ok((first as number) < (second as Json[]).length, "Fn::Select is out of range");
        return (second as Json[])[first as number];
      case "Fn::Equals":
        // CloudFormation compares even a number as text.
        return (first as string | number).toString() === (second as string | number).toString();
      case "Fn::Not":
        return first === false;
      case "Fn::And":
        return all.every(Boolean);
      case "Condition":
        return holds(first as string);
      default:
        assert.fail(`the tests cannot evaluate ${name}`);
    }
  }

  function evaluate(value: Json | undefined): Json | undefined {
    if (Array.isArray(value)) return value.map(evaluate).filter((item) => item !== undefined);
    if (!isObject(value)) return value;
    const entries = Object.entries(value);
    const [only] = entries;
    if (entries.length === 1 && only && /^(Ref|Condition|Fn::\w+)$/.test(only[0])) return call(...only);
    return Object.fromEntries(
      entries.flatMap(([key, item]) => {
        const result = evaluate(item);
        return result === undefined ? [] : [[key, result]];
      }),
    );
  }

  for (const { RuleCondition, Assertions } of Object.values(template.Rules ?? {})) {
    if (evaluate(RuleCondition) === false) continue;
    for (const { Assert, AssertDescription } of Assertions) assert.ok(evaluate(Assert), AssertDescription);
  }
  return Object.fromEntries(
    Object.entries(template.Resources)
      .filter(([, { Condition }]) => holds(Condition))
      .map(([id, { Type, Properties }]) => [nameOf(id), { Type, Properties: evaluate(Properties) as JsonObject }]),
  );
}

function parameterValues({ Parameters = {} }: Template, given: Record<string, string>): [string, Json][] {
  for (const name of Object.keys(given)) assert.ok(name in Parameters, `there is no parameter ${name}`);
  return Object.entries(Parameters).map(([name, { Type, Default, AllowedPattern = ".*" }]) => {
    const value = given[name] ?? Default;
    assert.ok(value !== undefined, `${name} is required`);
    if (Type === "Number") return [name, Number(value)];
    assert.match(value as string, new RegExp(`^(?:${AllowedPattern})$`, "s"), `${name} breaks its pattern`);
    return [name, value];
  });
}

function arnOf(type: string, name: string): string {
  switch (type) {
    case "AWS::SQS::Queue":
      return arn("sqs", name);
    case "AWS::Events::Rule":
      return arn("events", `rule/${name}`);
    case "AWS::Lambda::Function":
      return arn("lambda", `function:${name}`);
    case "AWS::Logs::LogGroup":
      return arn("logs", `log-group:${name}:*`);
    case "AWS::IAM::Role":
      return `arn:aws:iam::${ACCOUNT}:role/${name}`;
    default:
      assert.fail(`the tests know no ARN for ${type}`);
  }
}
