import { Duration } from "aws-cdk-lib";
import * as sqs from "aws-cdk-lib/aws-sqs";
import type { Construct } from "constructs";
import { named, STACK } from "./stack";

/** Adds the queues and their dead-letter queues, and returns them by id, such as `WakeQueue`. */
export function addQueues(scope: Construct): Record<string, sqs.Queue> {
  const queues: Record<string, sqs.Queue> = {};
  const add = (id: string, props: sqs.QueueProps): void => {
    queues[id] = new sqs.Queue(scope, id, {
      encryption: sqs.QueueEncryption.SQS_MANAGED,
      enforceSSL: true,
      maxMessageSizeBytes: STACK.messages.maxBytes,
      ...props,
    });
  };
  for (const name of STACK.deadLetters) {
    add(`${name}DeadLetters`, { retentionPeriod: Duration.seconds(STACK.messages.deadLetterSeconds) });
  }
  for (const [name, { visibilitySeconds, deadLetters, maxReceiveCount }] of Object.entries(STACK.queues)) {
    add(`${name}Queue`, {
      visibilityTimeout: Duration.seconds(visibilitySeconds),
      deadLetterQueue: { queue: named(queues, `${deadLetters}DeadLetters`), maxReceiveCount },
    });
  }
  return queues;
}
