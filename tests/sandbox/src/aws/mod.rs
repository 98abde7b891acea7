//! One HTTP endpoint that speaks each AWS service's protocol in front of the in-memory account.
//!
//! The access key says who calls. Neither signatures nor IAM policies are checked here.

mod autoscaling;
mod balancing;
mod ec2;
mod eks;
mod lambda;
mod signals;
mod stack;
mod templates;
mod wire;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use anyhow::Result;
use axum::{Router, body::Bytes, extract::State, response::Response};
use http::{HeaderMap, StatusCode, Uri};
use offramp_core::{InstanceId, Timestamp, seconds};
use offramp_sim::Account;
use serde_json::{Value, json};
pub use stack::Stack;
use wire::{Answer, Form, Protocol, Refusal};

use crate::{
    identity::{ACCOUNT_ID, Principal},
    kubernetes::ControlPlane,
    lambda::{Function, Queue},
    sync::{Task, lock, serve},
};

/// A subnet's id is this and its zone.
const SUBNET: &str = "subnet-";
const VPC: &str = "vpc-0123456789abcdef0";

#[derive(Debug, Clone)]
pub struct Call {
    pub at: Timestamp,
    pub by: Principal,
    /// The one that the request was signed for.
    pub region: String,
    /// As IAM names it, such as `ec2:DescribeInstances`.
    pub action: String,
    /// The error's code.
    pub refused: Option<&'static str>,
}

impl Call {
    pub fn is_write(&self) -> bool {
        ![":Describe", ":Get", ":List"].iter().any(|read| self.action.contains(read))
    }
}

/// A token bucket, which is how EC2 and Auto Scaling throttle.
struct Bucket {
    size: f64,
    per_second: f64,
    tokens: f64,
    filled_at: Instant,
}

impl Bucket {
    fn take(&mut self) -> bool {
        let elapsed = std::mem::replace(&mut self.filled_at, Instant::now()).elapsed();
        self.tokens = self.size.min(self.tokens + elapsed.as_secs_f64() * self.per_second);
        let granted = self.tokens >= 1.0;
        self.tokens -= f64::from(u8::from(granted));
        granted
    }
}

pub struct Aws {
    account: Arc<Account>,
    plane: Arc<ControlPlane>,
    pub stack: Stack,
    queues: [Arc<Queue>; 3],
    functions: Mutex<Vec<Arc<Function>>>,
    secrets: Mutex<BTreeMap<String, String>>,
    published: Mutex<Vec<String>>,
    calls: Mutex<Vec<Call>>,
    buckets: Mutex<BTreeMap<String, Bucket>>,
    delay: Mutex<Duration>,
    denied: Mutex<BTreeSet<String>>,
    denied_to_operator: Mutex<BTreeSet<String>>,
    has_real_sizes: AtomicBool,
}

impl Aws {
    pub(crate) fn new(account: Arc<Account>, plane: Arc<ControlPlane>, queues: [Arc<Queue>; 3]) -> Arc<Self> {
        Arc::new(Self {
            account,
            plane,
            stack: Stack::default(),
            queues,
            functions: Mutex::default(),
            secrets: Mutex::default(),
            published: Mutex::default(),
            calls: Mutex::default(),
            buckets: Mutex::default(),
            delay: Mutex::default(),
            denied: Mutex::default(),
            denied_to_operator: Mutex::default(),
            has_real_sizes: AtomicBool::default(),
        })
    }

    /// Returns the endpoint's URL.
    pub(crate) async fn serve(self: &Arc<Self>) -> Result<(String, Task)> {
        let (address, task) = serve(Router::new().fallback(handle).with_state(self.clone())).await?;
        Ok((format!("http://{address}"), task))
    }

    pub(crate) fn deploy(&self, function: Arc<Function>) {
        lock(&self.functions).push(function);
    }

    pub(crate) fn use_real_sizes(&self) {
        self.has_real_sizes.store(true, Ordering::Relaxed);
    }

    fn has_real_sizes(&self) -> bool {
        self.has_real_sizes.load(Ordering::Relaxed)
    }

    /// The bytes that an instance takes in an answer to DescribeInstances.
    pub fn size_of_instance(&self, id: &InstanceId) -> usize {
        let item = self.account.read(|it| ec2::reservation(&it.machines[id].instance, self.has_real_sizes()));
        let mut xml = String::new();
        Protocol::Ec2.write_element(&mut xml, "item", &item);
        xml.len()
    }

    pub fn calls(&self) -> Vec<Call> {
        lock(&self.calls).clone()
    }

    /// The messages that went to SNS.
    pub fn published(&self) -> Vec<String> {
        lock(&self.published).clone()
    }

    /// Stores an SSM parameter or a Secrets Manager secret.
    pub fn put_secret(&self, arn: &str, value: &str) {
        lock(&self.secrets).insert(arn.into(), value.into());
    }

    /// Limits all of a service's actions together.
    pub fn throttle(&self, service: &str, burst: u32, per_second: u32) {
        let (size, per_second) = (burst.into(), per_second.into());
        lock(&self.buckets)
            .insert(service.into(), Bucket { size, per_second, tokens: size, filled_at: Instant::now() });
    }

    /// Makes each call take this much longer.
    pub fn delay(&self, by: Duration) {
        *lock(&self.delay) = by;
    }

    /// Takes an action, as IAM names it, from every caller.
    pub fn deny(&self, action: &str) {
        lock(&self.denied).insert(action.into());
    }

    /// Takes an action from the person at the CLI, and leaves it to the functions.
    pub fn deny_to_operator(&self, action: &str) {
        lock(&self.denied_to_operator).insert(action.into());
    }

    fn is_denied(&self, action: &str) -> bool {
        lock(&self.denied).contains(action)
    }

    fn queue(&self, body: &Value) -> Result<&Queue, Refusal> {
        let is_named =
            |queue: &&Arc<Queue>| body["QueueUrl"].as_str().is_some_and(|url| url.ends_with(queue.name));
        let queue = self.queues.iter().find(is_named).map(Arc::as_ref);
        queue.ok_or_else(|| Refusal::new("QueueDoesNotExist", "The queue does not exist"))
    }

    /// For a consumer that polls by itself.
    async fn receive_message(&self, body: &Value) -> Answer {
        let (most, wait) = (
            body["MaxNumberOfMessages"].as_u64().unwrap_or(1),
            body["WaitTimeSeconds"].as_u64().unwrap_or(0),
        );
        let batch =
            tokio::time::timeout(Duration::from_secs(wait), self.queue(body)?.receive(most as usize)).await;
        let message = |it: offramp_sim::Message| json!({"MessageId": it.id.to_string(), "ReceiptHandle": it.id.to_string(), "Body": it.body, "MD5OfBody": hex::encode(*md5::compute(&it.body))});
        Ok(json!({"Messages": Value::from_iter(batch.unwrap_or_default().into_iter().map(message))}))
    }

    fn admit(&self, service: &str) -> Result<(), Refusal> {
        match (lock(&self.buckets).get_mut(service).is_none_or(Bucket::take), service) {
            (true, _) => Ok(()),
            (false, "ec2") => Err(Refusal::new("RequestLimitExceeded", "Request limit exceeded.")
                .with(StatusCode::SERVICE_UNAVAILABLE)),
            (false, _) => Err(Refusal::new("Throttling", "Rate exceeded")),
        }
    }

    fn answer_form(&self, by: Principal, service: &str, action: &str, form: &Form) -> Answer {
        match (service, action) {
            // Its fleet runs as the caller, and tells of a denial in a reply that succeeds.
            ("autoscaling", "LaunchInstances") if self.is_denied("ec2:RunInstances") => {
                Ok(json!({"Errors": [
                    {"ErrorCode": "UnauthorizedOperation", "ErrorMessage": "No policy allows ec2:RunInstances"},
                ]}))
            }
            ("autoscaling", _) => autoscaling::answer(&self.account, action, form),
            ("ec2", _) => ec2::answer(&self.account, action, form, self.has_real_sizes()),
            ("elasticloadbalancing", _) => self.account.read(|state| balancing::answer(state, action, form)),
            ("sns", "Publish") => {
                let fits = |subject: &str| subject.len() < 100 && !subject.contains(char::is_control);
                if !form.get("Subject").is_none_or(fits) {
                    return Err(Refusal::new("InvalidParameter", "Invalid parameter: Subject"));
                }
                lock(&self.published).push(form.need("Message")?.into());
                Ok(json!({"MessageId": "1"}))
            }
            ("sts", "GetCallerIdentity") => Ok(
                json!({"Account": ACCOUNT_ID, "Arn": format!("arn:aws:iam::{ACCOUNT_ID}:user/{}", by.name())}),
            ),
            _ => Err(Refusal::unknown(action)),
        }
    }

    fn answer_json(&self, service: &str, action: &str, body: &Value) -> Answer {
        let text = |field: &str| body[field].as_str().unwrap_or_default();
        let secret = |field, code| {
            lock(&self.secrets)
                .get(text(field))
                .cloned()
                .ok_or_else(|| Refusal::new(code, "It does not exist"))
        };
        match (service, action) {
            ("sqs", "SendMessage") => {
                let queue = self.queue(body)?;
                let delay = body["DelaySeconds"].as_i64().unwrap_or(0);
                if !(0..=900).contains(&delay) || !(1..=1 << 20).contains(&text("MessageBody").len()) {
                    return Err(Refusal::new(
                        "InvalidParameterValue",
                        "The delay or the body is out of range",
                    ));
                }
                queue.send([text("MessageBody").into()], seconds(delay));
                Ok(json!({"MessageId": queue.sent().to_string()}))
            }
            ("sqs", "DeleteMessage") => {
                self.queue(body)?.delete(text("ReceiptHandle").parse().unwrap_or_default());
                Ok(json!({}))
            }
            ("sqs", "GetQueueUrl") => Ok(json!({"QueueUrl": format!("{ACCOUNT_ID}/{}", text("QueueName"))})),
            ("sqs", "GetQueueAttributes") => stack::queue_attributes(&self.queues, text("QueueUrl")),
            ("events", "ListRuleNamesByTarget") => Ok(self.stack.rule_names(text("TargetArn"))),
            ("events", "DescribeRule") => self.stack.describe_rule(text("Name"), &lock(&self.functions)),
            ("ssm", "GetParameter") => {
                let value = secret("Name", "ParameterNotFound")?;
                let value = if body["WithDecryption"] == true { value } else { hex::encode(value) };
                Ok(json!({"Parameter": {"Type": "SecureString", "Value": value}}))
            }
            ("ssm", "GetParameters") => Ok(self.account.read(|state| eks::recommended_releases(state, body))),
            ("ssm", "PutParameter") if body["Overwrite"] == true && text("DataType") == "aws:ec2:image" => {
                self.account.edit(|account| account.put_image_parameter(text("Name"), text("Value")));
                Ok(json!({"Version": 1, "Tier": "Standard"}))
            }
            ("secretsmanager", "GetSecretValue") => {
                Ok(json!({"SecretString": secret("SecretId", "ResourceNotFoundException")?}))
            }
            _ => Err(Refusal::unknown(action)),
        }
    }
}

async fn handle(State(aws): State<Arc<Aws>>, uri: Uri, headers: HeaderMap, body: Bytes) -> Response {
    let delay = *lock(&aws.delay);
    if !delay.is_zero() {
        tokio::time::sleep(delay).await;
    }
    let at = Timestamp::now();
    let header = |name| headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default();
    // Credential=KEY/DATE/REGION/SERVICE/aws4_request
    let mut scope = header("authorization").split("Credential=").nth(1).unwrap_or_default().split('/');
    let by = scope.next().and_then(Principal::with_access_key);
    let (region, service) = (scope.nth(1).unwrap_or_default().to_owned(), scope.next().unwrap_or_default());
    let protocol = Protocol::of(service);
    let Some(by) = by else {
        let refusal =
            Refusal::new("InvalidClientTokenId", "The security token included in the request is invalid");
        return protocol.respond("", Err(refusal.with(StatusCode::FORBIDDEN)));
    };

    let path: Vec<_> = uri.path().split('/').skip(1).collect();
    let form = Form::parse(if protocol == Protocol::Json { b"" } else { &body });
    let action = match (service, protocol) {
        ("eks", _) => eks::action(&path),
        ("arc-zonal-shift", _) => "ListManagedResources",
        ("lambda", _) => lambda::action(&path),
        (_, Protocol::Json) => header("x-amz-target").rsplit('.').next().unwrap_or_default(),
        _ => form.get("Action").unwrap_or_default(),
    };
    let json = || serde_json::from_slice(&body).unwrap_or_default();
    let functions = if aws.stack.is_deployed() { lock(&aws.functions).clone() } else { Vec::new() };
    let in_iam = format!("{}:{action}", if service == "monitoring" { "cloudwatch" } else { service });
    let answer = match (aws.admit(service), service, protocol) {
        (Err(throttled), ..) => Err(throttled),
        _ if aws.is_denied(&in_iam)
            || (by == Principal::Operator && lock(&aws.denied_to_operator).contains(&in_iam)) =>
        {
            Err(Refusal::new("AccessDenied", format!("No policy allows {in_iam}"))
                .with(StatusCode::FORBIDDEN))
        }
        (_, "eks", _) if action == "UpdateNodegroupVersion" => {
            eks::start_update(&aws.account, &path, &json())
        }
        (_, "eks", _) => aws.account.read(|state| eks::answer(state, &aws.plane, &path)),
        (_, "arc-zonal-shift", _) => Ok(aws.account.read(signals::managed_resources)),
        (_, "monitoring", _) => aws.account.read(|state| signals::alarms(state, &json())),
        (_, "lambda", _) => {
            let query = Form::parse(uri.query().unwrap_or_default().as_bytes());
            lambda::answer(&functions, &path, &query, &json()).await
        }
        (_, "sqs", _) if action == "ReceiveMessage" => aws.receive_message(&json()).await,
        (_, _, Protocol::Json) => aws.answer_json(service, action, &json()),
        _ => aws.answer_form(by, service, action, &form),
    };
    let refused = answer.as_ref().err().map(|refusal| refusal.code);
    lock(&aws.calls).push(Call { at, by, region, action: in_iam, refused });
    protocol.respond(action, answer)
}
