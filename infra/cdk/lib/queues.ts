import { Duration } from "aws-cdk-lib";
import * as sqs from "aws-cdk-lib/aws-sqs";
import type { Construct } from "constructs";

export interface QueuePair {
  readonly queue: sqs.Queue;
  readonly deadLetters: sqs.Queue;
}

const RETRY_FOR = Duration.minutes(15);
const COMMON = { encryption: sqs.QueueEncryption.SQS_MANAGED, enforceSSL: true, maxMessageSizeBytes: 256 * 1024 };

/**
 * A queue and its dead letters. `visibility` must outlast the reader's timeout, yet bring a failed
 * message back inside a spot notice's two minutes.
 */
export function addQueuePair(scope: Construct, name: string, visibility: Duration): QueuePair {
  const deadLetters = new sqs.Queue(scope, `${name}DeadLetters`, { ...COMMON, retentionPeriod: Duration.days(14) });
  return { queue: addQueue(scope, name, visibility, deadLetters), deadLetters };
}

export function addQueue(scope: Construct, name: string, visibility: Duration, deadLetters: sqs.IQueue): sqs.Queue {
  return new sqs.Queue(scope, `${name}Queue`, {
    ...COMMON,
    visibilityTimeout: visibility,
    deadLetterQueue: { queue: deadLetters, maxReceiveCount: Math.ceil(RETRY_FOR.toSeconds() / visibility.toSeconds()) },
  });
}
