import assert from "node:assert/strict";
import { runSimulation } from "@cloud-copilot/iam-simulate";
import { ACCOUNT, arn, ofType, properties, REGION, type Deployed, type JsonObject } from "./cloudformation";
import { FUNCTIONS } from "./paths";
import { CLUSTER, EVERY_OPTION, WEBHOOK_SECRET } from "./sam";

export type FunctionName = (typeof FUNCTIONS)[number];
export type Tags = Record<string, string>;

export const MANAGED: Tags = { "offramp/managed": CLUSTER };

interface Policy {
  Statement: { Effect: string; Action: string | string[] }[];
}

export function roleOf(stack: Deployed, name: FunctionName): string {
  const roleArn = properties(stack, name.charAt(0).toUpperCase() + name.slice(1)).Role as string;
  return roleArn.slice(roleArn.lastIndexOf("/") + 1);
}

function policiesOf(stack: Deployed, role: string): Policy[] {
  const inline = properties(stack, role).Policies as JsonObject[];
  const attached = ofType(stack, "AWS::IAM::ManagedPolicy")
    .map(([, policy]) => policy)
    .filter(({ Roles }) => (Roles as string[]).includes(`${role}.Ref`));
  return [...inline, ...attached].map(
    ({ PolicyDocument }) =>
      (typeof PolicyDocument === "string" ? JSON.parse(PolicyDocument) : PolicyDocument) as Policy,
  );
}

export function grantedActions(stack: Deployed, name: FunctionName): string[] {
  const statements = policiesOf(stack, roleOf(stack, name)).flatMap(({ Statement }) => Statement);
  return [...new Set(statements.filter(({ Effect }) => Effect === "Allow").flatMap(({ Action }) => Action))].sort();
}

/** What a function aims each action at. */
function usualResource(action: string): string {
  const nodeGroup = arn("eks", `nodegroup/${CLUSTER}/workers/0123`);
  const byAction: Record<string, string> = {
    "arc-zonal-shift:ListManagedResources": "*",
    "eks:DescribeCluster": arn("eks", `cluster/${CLUSTER}`),
    "eks:DescribeNodegroup": nodeGroup,
    "eks:DescribeUpdate": nodeGroup,
    "eks:UpdateNodegroupVersion": nodeGroup,
    "sqs:SendMessage": arn("sqs", "WakeQueue"),
    "sns:Publish": EVERY_OPTION.NotifyTopicArn,
    "ssm:GetParameter": EVERY_OPTION.WebhookUrlFrom,
    // The simulator takes no public parameter, whose ARN has no account.
    "ssm:GetParameters": arn("ssm", "parameter/amis/web"),
    "ssm:PutParameter": arn("ssm", "parameter/amis/production/web"),
    "secretsmanager:GetSecretValue": WEBHOOK_SECRET,
  };
  const known = byAction[action];
  if (known) return known;
  if (action.includes(":Describe")) return "*";
  if (action.startsWith("autoscaling:"))
    return arn("autoscaling", "autoScalingGroup:0123:autoScalingGroupName/workers");
  if (action.startsWith("ec2:")) return arn("ec2", "instance/i-0aaaa1111bbbb2222");
  assert.fail(`add the resource of ${action} to usualResource`);
}

export interface Call {
  readonly resource?: string;
  readonly tags?: Tags;
  /** Lambda makes the call on the function's behalf. */
  readonly byLambda?: boolean;
  /** Further keys of the request. */
  readonly context?: Record<string, string>;
}

/** Asks an IAM policy simulator, which also refuses malformed policies and unknown actions. */
export async function allows(stack: Deployed, name: FunctionName, action: string, call: Call = {}): Promise<boolean> {
  const role = roleOf(stack, name);
  const tags = Object.entries(call.tags ?? {}).map(([key, value]): [string, string] => [
    `aws:ResourceTag/${key}`,
    value,
  ]);
  const response = await runSimulation(
    {
      identityPolicies: policiesOf(stack, role).map((policy, index) => ({ name: String(index), policy })),
      serviceControlPolicies: [],
      resourceControlPolicies: [],
      request: {
        principal: `arn:aws:iam::${ACCOUNT}:role/${role}`,
        action,
        resource: { accountId: ACCOUNT, resource: call.resource ?? usualResource(action) },
        contextVariables: {
          "aws:RequestedRegion": REGION,
          "aws:ViaAWSService": "false",
          ...call.context,
          ...Object.fromEntries(tags),
          ...(call.byLambda ? {} : { "lambda:SourceFunctionArn": arn("lambda", `function:${name}`) }),
        },
      },
    },
    {},
  );
  if (response.resultType === "error") assert.fail(`${action}: ${JSON.stringify(response.errors)}`);
  return response.overallResult === "Allowed";
}
