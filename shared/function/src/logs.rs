//! One flat JSON object a line. A span's fields, `instance` among them, go into each line within it.

use std::{fmt, io::Write};

use offramp_core::{Timestamp, text::escape_controls};
use serde_json::{Map, Value};
use tracing::{
    Event, Level, Metadata, Subscriber,
    field::{Field, Visit},
    span::{Attributes, Id, Record},
};
use tracing_subscriber::{Layer, Registry, layer::Context, prelude::*, registry::LookupSpan};

pub fn start(level: Level) {
    // This fails only if logging has begun already.
    let _ = tracing::subscriber::set_global_default(subscriber(level, print));
}

pub fn subscriber(level: Level, write: impl Fn(Value) + Send + Sync + 'static) -> impl Subscriber {
    Registry::default().with(LogLines { level, write })
}

/// Writes a line to the log. A closed output is no reason to stop a drain.
pub fn print(line: Value) {
    let _ =
        std::io::stdout().lock().write_all(format!("{}\n", escape_controls(&line.to_string())).as_bytes());
}

struct LogLines<W> {
    level: Level,
    write: W,
}

#[derive(Default)]
struct LogFields(Map<String, Value>);

impl<S, W> Layer<S> for LogLines<W>
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    W: Fn(Value) + 'static,
{
    /// Whether to log this. Only Offramp's own lines pass, since libraries log requests, headers and payloads.
    fn enabled(&self, metadata: &Metadata<'_>, _: Context<'_, S>) -> bool {
        metadata.target().starts_with("offramp") && (metadata.is_span() || *metadata.level() <= self.level)
    }

    fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, context: Context<'_, S>) {
        let mut fields = LogFields::default();
        attributes.record(&mut fields);
        if let Some(span) = context.span(id) {
            span.extensions_mut().insert(fields);
        }
    }

    fn on_record(&self, id: &Id, values: &Record<'_>, context: Context<'_, S>) {
        if let Some(span) = context.span(id)
            && let Some(fields) = span.extensions_mut().get_mut::<LogFields>()
        {
            values.record(fields);
        }
    }

    fn on_event(&self, event: &Event<'_>, context: Context<'_, S>) {
        let mut line = LogFields::default();
        line.set("timestamp", format!("{:.3}", Timestamp::now()));
        line.set("level", event.metadata().level().as_str());
        line.set("message", "");
        for span in context.event_scope(event).into_iter().flat_map(|scope| scope.from_root()) {
            line.0.extend(
                span.extensions().get::<LogFields>().map(|fields| fields.0.clone()).unwrap_or_default(),
            );
        }
        event.record(&mut line);
        (self.write)(Value::Object(line.0));
    }
}

impl LogFields {
    fn set(&mut self, name: &str, value: impl Into<Value>) {
        self.0.insert(name.to_owned(), value.into());
    }
}

impl Visit for LogFields {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        let text = format!("{value:?}");
        // tracing has no nested values, so a field named `json.plan` carries the field `plan` as JSON.
        match field.name().strip_prefix("json.") {
            Some(name) => self.set(name, serde_json::from_str(&text).unwrap_or(Value::String(text))),
            None => self.set(field.name(), text),
        }
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.set(field.name(), value);
    }

    fn record_bool(&mut self, field: &Field, value: bool) {
        self.set(field.name(), value);
    }

    fn record_i64(&mut self, field: &Field, value: i64) {
        self.set(field.name(), value);
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.set(field.name(), value);
    }

    fn record_f64(&mut self, field: &Field, value: f64) {
        self.set(field.name(), value);
    }
}

#[cfg(test)]
pub mod tests {
    use std::sync::{Arc, Mutex};

    use serde_json::json;
    use tracing::subscriber::DefaultGuard;

    use super::*;

    /// Collects what this thread logs.
    pub struct Captured {
        lines: Arc<Mutex<Vec<Value>>>,
        _guard: DefaultGuard,
    }

    impl Captured {
        /// Starts capturing, at one level for all tests, since tracing caches across threads whether a line is wanted.
        pub fn start() -> Self {
            let lines = Arc::new(Mutex::new(Vec::new()));
            let sink = lines.clone();
            let subscriber = subscriber(Level::DEBUG, move |line| sink.lock().unwrap().push(line));
            start_silent();
            Self { lines, _guard: tracing::subscriber::set_default(subscriber) }
        }

        pub fn lines(&self) -> Vec<Value> {
            self.lines.lock().unwrap().clone()
        }
    }

    /// Sets a global subscriber that drops all lines. Without it, another thread could cache a line as unwanted.
    fn start_silent() {
        let _ = tracing::subscriber::set_global_default(subscriber(Level::DEBUG, drop));
    }

    #[test]
    fn a_line_is_flat_and_names_its_instance() {
        let log = Captured::start();
        let _request = tracing::info_span!("invocation", request = "r-1").entered();
        let _node = tracing::debug_span!("reconcile", instance = %"i-0123456789abcdef0").entered();
        tracing::warn!(pods = 3, json.plan = %json!(["a"]), "said \"no\"");
        let mut line = log.lines().remove(0);
        line.as_object_mut()
            .unwrap()
            .remove("timestamp")
            .unwrap()
            .as_str()
            .unwrap()
            .parse::<Timestamp>()
            .unwrap();
        assert_eq!(
            line,
            json!({"level": "WARN", "message": "said \"no\"", "request": "r-1",
                   "instance": "i-0123456789abcdef0", "pods": 3, "plan": ["a"]})
        );
    }

    #[test]
    fn libraries_are_never_heard() {
        let log = Captured::start();
        tracing::debug!(target: "aws_sigv4", "x-amz-security-token");
        tracing::error!(target: "reqwest", "https://hooks.example/secret");
        tracing::trace!("too fine");
        assert_eq!(log.lines(), [] as [Value; 0]);
    }
}
