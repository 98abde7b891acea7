// Writes the stack as Terraform locals. The result still needs `tofu fmt`, which indents it.
import { parseTerm, PLACEHOLDER, solePlaceholder, type StackSpec, type Statement } from "../lib/stack";
import { mapValues } from "./source";

const LINE_WIDTH = 110;

/** The module's expression for each placeholder that is neither a variable nor a local. */
const REFERENCES: [RegExp, string][] = [
  [/^(\w+)Queue\.Arn$/, 'aws_sqs_queue.this["$1"].arn'],
  [/^(\w+)Queue\.QueueName$/, 'aws_sqs_queue.this["$1"].name'],
  [/^(\w+)DeadLetters\.QueueName$/, 'aws_sqs_queue.dead_letters["$1"].name'],
  [/^(Intake|Worker|Sweeper)$/, 'aws_lambda_function.this["$1"].function_name'],
  [/^Logs\.Arn$/, '"${aws_cloudwatch_log_group.this.arn}:*"'],
];

const snakeCase = (name: string): string => name.replace(/(?<=[a-z])(?=[A-Z])/g, "_").toLowerCase();

/** Returns stack.tf. `variables` is the text of variables.tf. */
export function terraformLocals(stack: StackSpec, variables: string): string {
  const typeOf = (name: string): string | undefined =>
    new RegExp(`^variable "${snakeCase(name)}" [^]*?^  type += (\\w+)`, "m").exec(variables)?.[1];

  function reference(name: string): string {
    const known = REFERENCES.find(([pattern]) => pattern.test(name));
    if (known) return name.replace(...known);
    return `${typeOf(name) ? "var" : "local"}.${snakeCase(name.replace("AWS::", ""))}`;
  }

  function test(term: string): string {
    const { name, negated } = parseTerm(term);
    const type = typeOf(name);
    if (type === undefined || type === "bool") return (negated ? "!" : "") + reference(type ? name : `With${name}`);
    if (type === "list") return `length(${reference(name)}) ${negated ? "==" : ">"} 0`;
    return `${reference(name)} ${negated ? "==" : "!="} null`;
  }

  function text(value: string): string {
    const name = solePlaceholder(value);
    if (name) return reference(name);
    return JSON.stringify(value).replace(PLACEHOLDER, (_, part: string) => `\${${reference(part)}}`);
  }

  /** `note` becomes a comment, and an object with `when` becomes a conditional. */
  function hcl(value: unknown, prefix = ""): string {
    if (typeof value === "string") return prefix + text(value);
    if (typeof value !== "object" || value === null) return prefix + JSON.stringify(value);
    if (Array.isArray(value)) {
      const items = value.map((item) => hcl(item));
      return prefix + oneLineOr(`[${items.join(", ")}]`, `[\n${items.join(",\n")},\n]`);
    }
    const { note, when, ...fields } = value as Statement;
    const items = Object.entries(fields).map(([key, item]) =>
      hcl(item, `${/^[\w-]+$/.test(key) ? key : text(key)} = `),
    );
    const object = oneLineOr(`{ ${items.join(", ")} }`, `{\n${items.join("\n")}\n}`);
    return (note ? `# ${note}\n` : "") + prefix + (when ? `${when.map(test).join(" && ")} ? ${object} : null` : object);
  }

  const { roles, ...rest } = stack;
  const locals = {
    ...rest,
    functions: mapValues(stack.functions, ({ concurrency = null, environment = {}, ...own }) => ({
      ...own,
      concurrency,
      environment,
    })),
    roles: mapValues(roles, ({ description }) => description),
    statements: {
      note: "A statement that is null is left out.",
      ...mapValues(roles, ({ statements }) => statements),
    },
  };
  const lines = Object.entries(locals).map(([name, value]) => hcl(value, `${snakeCase(name)} = `));
  return `# Generated from infra/stack.yaml. Edit that, and run \`make stacks\`.\n\nlocals {\n${lines.join("\n\n")}\n}\n`;
}

function oneLineOr(oneLine: string, several: string): string {
  return oneLine.length <= LINE_WIDTH && !oneLine.includes("\n") ? oneLine : several;
}
