//! What AWS's protocols share: form parameters, pages, XML and errors.

use std::collections::BTreeMap;

use axum::response::{IntoResponse, Response};
use http::StatusCode;
use offramp_core::{InstanceId, Labels};
use offramp_sim::account::AwsError;
use serde_json::{Value, json};

pub type Answer = Result<Value, Refusal>;

#[derive(Debug)]
pub struct Refusal {
    pub status: StatusCode,
    pub code: &'static str,
    pub message: String,
}

impl Refusal {
    pub fn new(code: &'static str, message: impl Into<String>) -> Self {
        Self { status: StatusCode::BAD_REQUEST, code, message: message.into() }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new("ValidationError", message)
    }

    pub fn not_found(message: impl Into<String>) -> Self {
        Self::new("ResourceNotFoundException", message).with(StatusCode::NOT_FOUND)
    }

    pub fn unknown(action: &str) -> Self {
        Self::new("InvalidAction", format!("The sandbox does not implement {action}"))
    }

    pub fn with(self, status: StatusCode) -> Self {
        Self { status, ..self }
    }
}

impl From<AwsError> for Refusal {
    fn from(error: AwsError) -> Self {
        Self::new(error.code, error.message)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Protocol {
    Query,
    Ec2,
    Json,
}

impl Protocol {
    pub fn of(service: &str) -> Self {
        match service {
            "autoscaling" | "elasticloadbalancing" | "sns" | "sts" => Self::Query,
            "ec2" => Self::Ec2,
            _ => Self::Json,
        }
    }

    pub fn respond(self, action: &str, answer: Answer) -> Response {
        let status = answer.as_ref().map_or_else(|refusal| refusal.status, |_| StatusCode::OK);
        let error = |refusal: Refusal| json!({"Code": refusal.code, "Message": refusal.message});
        let response = format!("{action}Response");
        let (root, body) = match (self, answer) {
            (Self::Json, Ok(body)) => return axum::Json(body).into_response(),
            (Self::Json, Err(Refusal { code, message, .. })) => {
                let body = axum::Json(json!({"__type": code, "message": message}));
                return (status, [("x-amzn-errortype", code)], body).into_response();
            }
            (Self::Query, Ok(body)) => (&*response, Value::from_iter([(format!("{action}Result"), body)])),
            (Self::Query, Err(refusal)) => ("ErrorResponse", json!({"Error": error(refusal)})),
            (Self::Ec2, Ok(body)) => (&*response, body),
            (Self::Ec2, Err(refusal)) => ("Response", json!({"Errors": {"Error": error(refusal)}})),
        };
        let mut xml = String::new();
        self.write_element(&mut xml, root, &body);
        (status, [("content-type", "text/xml")], xml).into_response()
    }

    pub fn write_element(self, xml: &mut String, name: &str, value: &Value) {
        if value.is_null() {
            return;
        }
        xml.extend(["<", name, ">"]);
        match value {
            Value::Object(fields) => {
                fields.iter().for_each(|(name, value)| self.write_element(xml, name, value))
            }
            Value::Array(items) => {
                let name = if self == Self::Ec2 { "item" } else { "member" };
                items.iter().for_each(|item| self.write_element(xml, name, item));
            }
            Value::String(text) if text.contains(['&', '<']) => {
                xml.push_str(&text.replace('&', "&amp;").replace('<', "&lt;"));
            }
            Value::String(text) => xml.push_str(text),
            other => xml.push_str(&other.to_string()),
        }
        xml.extend(["</", name, ">"]);
    }
}

/// The parameters of a Query or EC2 request.
pub struct Form(BTreeMap<String, String>);

/// A filter's name and values.
pub type Filter = (String, Vec<String>);

impl Form {
    pub fn parse(body: &[u8]) -> Self {
        Self(form_urlencoded::parse(body).into_owned().collect())
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    pub fn need(&self, name: &str) -> Result<&str, Refusal> {
        self.get(name).ok_or_else(|| Refusal::invalid(format!("{name} must not be null")))
    }

    pub fn number(&self, name: &str) -> Result<Option<u32>, Refusal> {
        let number = self.get(name).map(str::parse).transpose();
        number.map_err(|_| Refusal::invalid(format!("{name} is not a whole number")))
    }

    /// The values of `prefix.1`, `prefix.2` and so on, of which AWS takes no more than `most`.
    pub fn list(&self, prefix: &str, most: usize) -> Result<Vec<String>, Refusal> {
        let values: Vec<_> =
            (1..).map_while(|index| self.0.get(&format!("{prefix}.{index}")).cloned()).collect();
        if values.len() > most {
            return Err(Refusal::invalid(format!("{prefix} must have a length of at most {most}")));
        }
        Ok(values)
    }

    /// The structures under `prefix.1`, `prefix.2` and so on.
    pub fn structures(&self, prefix: &str) -> Vec<Self> {
        let structure = |index| {
            let prefix = format!("{prefix}.{index}.");
            let field =
                |(name, value): (&String, &String)| Some((name.strip_prefix(&prefix)?.into(), value.clone()));
            Some(Self(self.0.iter().filter_map(field).collect())).filter(|form| !form.0.is_empty())
        };
        (1..).map_while(structure).collect()
    }

    pub fn filters(&self, prefix: &str, values: &str) -> Result<Vec<Filter>, Refusal> {
        let filter = |form: &Self| Ok((form.need("Name")?.into(), form.list(values, 200)?));
        self.structures(prefix).iter().map(filter).collect()
    }

    /// One page and the next one's token. `size` names the parameter for its length.
    pub fn page<T>(
        &self,
        all: impl Iterator<Item = T>,
        size: &str,
        usual: u32,
        most: u32,
    ) -> Result<(Vec<T>, Option<String>), Refusal> {
        let length = self.number(size)?.unwrap_or(usual);
        if !(1..=most).contains(&length) {
            return Err(Refusal::invalid(format!("{size} must be between 1 and {most}")));
        }
        let start = self.number("NextToken")?.or(self.number("Marker")?).unwrap_or(0);
        let mut rest = all.skip(start as usize);
        let page = rest.by_ref().take(length as usize).collect();
        Ok((page, rest.next().map(|_| (start + length).to_string())))
    }
}

/// Whether tags pass a `tag:KEY` or `tag-key` filter. `None` for any other filter.
pub fn passes(tags: &Labels, (name, values): &Filter) -> Option<bool> {
    match name.strip_prefix("tag:") {
        Some(key) => Some(tags.get(key).is_some_and(|value| values.contains(value))),
        None => (name == "tag-key").then(|| values.iter().any(|key| tags.contains_key(key))),
    }
}

pub fn instance_id(text: &str) -> Result<InstanceId, Refusal> {
    text.parse().map_err(|_| Refusal::new("InvalidInstanceID.Malformed", format!("Invalid id: {text:?}")))
}
