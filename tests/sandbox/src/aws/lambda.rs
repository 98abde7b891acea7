use std::sync::Arc;

use serde_json::{Value, json};

use super::{
    stack,
    wire::{Answer, Form, Refusal},
};
use crate::{identity::arn, lambda::Function};

pub fn action(path: &[&str]) -> &'static str {
    match path {
        [_, "functions"] | [_, "functions", ""] => "ListFunctions",
        [_, "functions", _, "invocations"] => "InvokeFunction",
        [_, "functions", _, "recursion-config"] => "GetFunctionRecursionConfig",
        [_, "event-source-mappings", ..] => "ListEventSourceMappings",
        [_, "account-settings", ..] => "GetAccountSettings",
        _ => "Unknown",
    }
}

pub async fn answer(functions: &[Arc<Function>], path: &[&str], query: &Form, payload: &Value) -> Answer {
    match action(path) {
        "ListFunctions" => {
            let described = functions.iter().map(|function| {
                json!({
                    "FunctionName": function.name(),
                    "FunctionArn": arn("lambda", &format!("function:{}", function.name())),
                    "Environment": {"Variables": function.variables()},
                })
            });
            Ok(json!({"Functions": Value::from_iter(described)}))
        }
        "GetAccountSettings" => Ok(json!({"AccountLimit": {"UnreservedConcurrentExecutions": 1_000}})),
        "GetFunctionRecursionConfig" => Ok(json!({"RecursiveLoop": "Allow"})),
        "ListEventSourceMappings" => Ok(stack::mappings(query.need("FunctionName")?)),
        "InvokeFunction" => {
            let function = functions.iter().find(|function| function.name() == path[2]);
            let answer =
                function.ok_or_else(|| Refusal::not_found("Function not found"))?.invoke(payload).await;
            Ok(answer.unwrap_or_else(|error| json!({"errorMessage": format!("{error:#}")})))
        }
        _ => Err(Refusal::unknown(&path.join("/"))),
    }
}
