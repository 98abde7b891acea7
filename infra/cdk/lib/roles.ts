import { Fn, Validations } from "aws-cdk-lib";
import * as eks from "aws-cdk-lib/aws-eks";
import * as iam from "aws-cdk-lib/aws-iam";
import type { Construct } from "constructs";
import { KUBERNETES_GROUP } from "./names";
import type { OfframpProps } from "./props";
import { fill, named, parseTerm, STACK, type Statement, type Values } from "./stack";

/** Adds each role with its EKS access entry, and returns the roles by name. */
export function addRoles(scope: Construct, props: OfframpProps, given: Values): Record<string, iam.Role> {
  const values = new Map(given);
  const urlFrom = props.webhook?.urlFrom;
  if (urlFrom && "secretArn" in urlFrom) {
    // A secret imported by name lacks the random suffix that IAM matches on.
    values.set("WebhookUrlFrom", urlFrom.secretFullArn ?? `${urlFrom.secretArn}-??????`);
  }

  const roles: Record<string, iam.Role> = {};
  for (const [name, spec] of Object.entries(STACK.roles)) {
    const statements = spec.statements
      .filter((statement) => isGranted(statement, values))
      .map((statement) => iam.PolicyStatement.fromJson(fill(statement, values)));
    const role = new iam.Role(scope, `${name}Role`, {
      description: spec.description,
      assumedBy: new iam.ServicePrincipal("lambda.amazonaws.com"),
      inlinePolicies: { offramp: new iam.PolicyDocument({ statements }) },
    });
    Validations.of(role).acknowledge({
      id: "AwsSolutions-IAM5",
      reason:
        "Describe calls and Lambda's network interfaces cannot be limited to a resource. Changes are limited by tag.",
    });
    new eks.CfnAccessEntry(scope, `${name}Access`, {
      clusterName: props.clusterName,
      principalArn: role.roleArn,
      type: "STANDARD",
      kubernetesGroups: [KUBERNETES_GROUP],
    });
    roles[name] = role;
  }
  if (!props.shadow && props.extraTags?.length) addExtraTagsPolicy(scope, named(roles, "Drain"), props.clusterName);
  return roles;
}

function isGranted({ when = [] }: Statement, values: Values): boolean {
  const isSet = (value: unknown): boolean => Boolean(Array.isArray(value) ? value.length : value);
  return when.map(parseTerm).every(({ name, negated }) => isSet(values.get(name)) !== negated);
}

function addExtraTagsPolicy(scope: Construct, role: iam.IRole, clusterName: string): void {
  const { description, statements } = STACK.extraTagsPolicy;
  const policy = new iam.CfnManagedPolicy(scope, "ExtraTagsPolicy", {
    description,
    roles: [role.roleName],
    // The document is a string because the name may be a token, and one condition has it in a key.
    policyDocument: Fn.sub(JSON.stringify({ Version: "2012-10-17", Statement: statements }), {
      ClusterName: clusterName,
    }),
  });
  Validations.of(policy).acknowledge({
    id: "CloudFormation-Validate::E3510",
    reason: "CloudFormation takes a policy document as a JSON string too.",
  });
}
