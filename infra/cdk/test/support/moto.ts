import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { ACCOUNT, REGION, type JsonObject } from "./cloudformation";
import { offlineEnvironment } from "./offline";
import { pythonTool } from "./paths";

export interface BusEvent {
  source: string;
  "detail-type": string;
  detail: JsonObject;
}

/** A moto server on loopback. */
export class Moto {
  private constructor(
    readonly endpoint: string,
    readonly stop: () => void,
  ) {}

  static async start(): Promise<Moto> {
    const child = spawn(pythonTool("moto_server"), ["--host", "127.0.0.1", "--port", "0"], {
      env: { ...(await offlineEnvironment()), MOTO_ACCOUNT_ID: ACCOUNT },
      stdio: ["ignore", "ignore", "pipe"],
    });
    return new Promise((resolve, reject) => {
      let log = "";
      child.stderr.on("data", (chunk: Buffer) => {
        log += chunk.toString();
        const address = /(http:\/\/127\.0\.0\.1:\d+)\D/.exec(log)?.[1];
        if (address) resolve(new Moto(address, () => child.kill()));
      });
      child.on("error", reject);
      child.on("exit", () => {
        reject(new Error(`moto_server ended:\n${log}`));
      });
    });
  }

  async call(service: "events" | "sqs", operation: string, input: object): Promise<JsonObject> {
    const [prefix, version] = service === "events" ? ["AWSEvents", "1.1"] : ["AmazonSQS", "1.0"];
    const response = await fetch(this.endpoint, {
      method: "POST",
      headers: {
        "content-type": `application/x-amz-json-${version}`,
        "x-amz-target": `${prefix}.${operation}`,
        // moto reads the service and the region from here, and checks no signature.
        authorization: `AWS4-HMAC-SHA256 Credential=made-up/20260101/${REGION}/${service}/aws4_request, SignedHeaders=host, Signature=0`,
      },
      body: JSON.stringify(input),
    });
    const body = await response.text();
    assert.ok(response.ok, `${operation}: ${body}`);
    return JSON.parse(body || "{}") as JsonObject;
  }

  /** The details that reach a queue. moto delivers before it answers. */
  async delivered(event: BusEvent, queueUrl: string): Promise<JsonObject[]> {
    const entry = { Source: event.source, DetailType: event["detail-type"], Detail: JSON.stringify(event.detail) };
    assert.equal((await this.call("events", "PutEvents", { Entries: [entry] })).FailedEntryCount, 0);
    const answer = await this.call("sqs", "ReceiveMessage", {
      QueueUrl: queueUrl,
      MaxNumberOfMessages: 10,
      VisibilityTimeout: 3600,
    });
    return ((answer.Messages ?? []) as JsonObject[]).map(({ Body }) => (JSON.parse(Body as string) as BusEvent).detail);
  }
}
