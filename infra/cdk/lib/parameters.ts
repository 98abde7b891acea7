import { Aws } from "aws-cdk-lib";
import { DEFAULT_HOOKS } from "./names";
import type { OfframpProps } from "./props";
import type { Values } from "./stack";

/** Returns the props under the names of SAM's parameters. Only those with a default or another form are listed. */
export function parameters(props: OfframpProps): Values {
  const { webhook } = props;
  const urlFrom = webhook?.urlFrom;
  const parameterArn = urlFrom && "parameterArn" in urlFrom ? urlFrom.parameterArn : undefined;
  const secretArn = urlFrom && "secretArn" in urlFrom ? urlFrom.secretArn : undefined;
  const listed = {
    "AWS::Partition": Aws.PARTITION,
    "AWS::Region": Aws.REGION,
    "AWS::AccountId": Aws.ACCOUNT_ID,
    Hooks: props.hooks ?? DEFAULT_HOOKS,
    ZonalLaunch: props.zonalLaunch ?? true,
    NodeGroupUpdates: props.nodeGroupUpdates ?? false,
    SweeperMemory: props.sweeperMemory ?? 1024,
    NodeRoleArns: props.nodeRoles?.map(({ roleArn }) => roleArn),
    NotifyTopicArn: props.notifyTopic?.topicArn,
    WebhookParameter: parameterArn,
    WebhookSecret: secretArn,
    WebhookUrlFrom: parameterArn ?? secretArn,
    WebhookFormat: webhook?.format ?? (webhook?.template ? "template" : "json"),
    WebhookTemplate: webhook?.template,
    WebhookMessages: webhook?.messages,
    DocsUrl: props.docsUrl ?? "docs",
  };
  const values: Values = new Map();
  for (const [name, value] of Object.entries({ ...props, ...listed })) {
    values.set(name.charAt(0).toUpperCase() + name.slice(1), value);
  }
  return values;
}
