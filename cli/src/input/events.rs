//! Finds the message bodies in files as people have them.

use std::{
    borrow::Cow,
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use serde_json::value::RawValue;

use super::{Input, USUAL_MIB, samples::SAMPLES};
use crate::exit::Problem;

const MAX_EVENTS: usize = 1000;
const FORMS: &str = "give an event, an array of them, JSON Lines, a Lambda event from SQS or SNS, or the output of \
                     `aws sqs receive-message`";

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct InputEvent {
    /// Where it came from: `file:line`, or a sample's name.
    pub label: String,
    /// What the events queue would deliver.
    pub body: String,
}

/// Reads files, `-` and built-in samples. A file wins over a sample of the same name.
pub fn read(sources: &[PathBuf]) -> Result<Vec<InputEvent>, Problem> {
    let mut events = Vec::new();
    for source in sources {
        match SAMPLES.iter().find(|sample| source == Path::new(sample.name)) {
            Some(sample) if !source.is_file() => {
                events.push(InputEvent { label: sample.name.to_owned(), body: sample.body.to_owned() });
            }
            _ if source != Path::new("-") && matches!(source.try_exists(), Ok(false)) => {
                let cause = format!("{} is neither a file nor a built-in sample", source.display());
                return Err(Problem::misuse(cause, "check the path, or see `offramp replay --list`"));
            }
            _ => extract(&Input::read(source, USUAL_MIB)?, &mut events)?,
        }
    }
    Ok(events)
}

/// Adds the events of one file.
pub fn extract(input: &Input, events: &mut Vec<InputEvent>) -> Result<(), Problem> {
    let before = events.len();
    let mut finder = Finder { input, events, counted_to: 0, line: 1 };
    input.json()?.into_iter().try_for_each(|value| finder.search(value))?;
    if events.len() == before {
        return Err(Problem::misuse(format!("{} holds no event", input.name()), FORMS));
    }
    Ok(())
}

struct Finder<'a> {
    input: &'a Input,
    events: &'a mut Vec<InputEvent>,
    /// The offset up to which lines are counted. Events come in the order of the text, so each is counted once.
    counted_to: usize,
    line: usize,
}

impl Finder<'_> {
    fn search(&mut self, value: &RawValue) -> Result<(), Problem> {
        let text = value.get();
        if let Ok(items) = serde_json::from_str::<Vec<&RawValue>>(text) {
            return items.into_iter().try_for_each(|item| self.search(item));
        }
        if let Ok(fields) = serde_json::from_str::<BTreeMap<Cow<str>, &RawValue>>(text) {
            // A Lambda batch from SQS or SNS, `receive-message`, and one message of each.
            let inside =
                ["Records", "Messages", "body", "Body", "Sns"].iter().find_map(|key| fields.get(*key));
            return match inside {
                Some(inside) => self.search(inside),
                None => self.add(text, text.to_owned()),
            };
        }
        match serde_json::from_str(text) {
            Ok(body) => self.add(text, body),
            Err(_) => Err(self.input.error_at(self.input.offset_of(text), "this is not an event", FORMS)),
        }
    }

    fn add(&mut self, place: &str, body: String) -> Result<(), Problem> {
        let offset = self.input.offset_of(place);
        if self.events.len() >= MAX_EVENTS {
            let cause = format!("more than the limit of {MAX_EVENTS} events");
            return Err(self.input.error_at(offset, &cause, "replay them in parts"));
        }
        self.line += self.input.text().get(self.counted_to..offset).unwrap_or_default().matches('\n').count();
        self.counted_to = offset;
        self.events.push(InputEvent { label: format!("{}:{}", self.input.name(), self.line), body });
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn found(text: &str) -> Result<Vec<String>, String> {
        let mut events = Vec::new();
        extract(&Input::from_bytes("f", text).unwrap(), &mut events).map_err(|problem| problem.cause)?;
        Ok(events.iter().map(|event| format!("{} {}", event.label, event.body)).collect())
    }

    #[test]
    fn every_container_gives_the_same_bodies_with_their_lines() {
        for text in [
            "{\"a\":1}\n{\"b\":2}\n\n",
            "[{\"a\":1},\n{\"b\":2}]",
            "[\"{\\\"a\\\":1}\",\n\"{\\\"b\\\":2}\"]",
            "{\"Records\":[{\"messageId\":\"1\",\"body\":\"{\\\"a\\\":1}\"},\n{\"body\":\"{\\\"b\\\":2}\"}]}",
            "{\"Records\":[{\"EventSource\":\"aws:sns\",\"Sns\":{\"a\":1}},\n{\"Sns\":{\"b\":2}}]}",
            "{\"Messages\":[{\"Body\":\"{\\\"a\\\":1}\"}]}\n{\"Messages\":[{\"Body\":\"{\\\"b\\\":2}\"}]}",
        ] {
            assert_eq!(found(text).unwrap(), [r#"f:1 {"a":1}"#, r#"f:2 {"b":2}"#], "{text}");
        }
    }

    #[test]
    fn junk_inside_a_message_is_left_for_the_parser_to_set_aside() {
        assert_eq!(found(r#"{"Records":[{"body":"junk"}]}"#).unwrap(), ["f:1 junk"]);
    }

    #[test]
    fn anything_else_is_refused_with_its_place() {
        assert_eq!(found("[{},\n  7]").unwrap_err(), "f:2:3: this is not an event");
        assert_eq!(found("source: aws.ec2").unwrap_err(), "f:1:1: not valid JSON: expected value");
        assert_eq!(found(" \n").unwrap_err(), "f holds no event");
        assert_eq!(found(r#"{"Messages":[]}"#).unwrap_err(), "f holds no event");
        assert_eq!(found(&"{}\n".repeat(1001)).unwrap_err(), "f:1001:1: more than the limit of 1000 events");
    }
}
