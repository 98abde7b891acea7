//! What can go wrong with a call, and the rules that say when it does.

use offramp_core::{InstanceId, SignedDuration, Timestamp};
use offramp_engine::{Api, ApiErrorKind};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum InjectedFault {
    /// Fails at once, and changes nothing.
    Fail(ApiErrorKind),
    /// No answer within the call's time limit, and nothing changes.
    Timeout,
    /// Takes effect, but the caller hears only of a broken connection.
    LostReply,
    /// The process dies just before the call.
    CrashBefore,
    /// The call takes effect, and the process dies before it hears so.
    CrashAfter,
    /// Reaches the server this much later.
    Slow(SignedDuration),
    /// A read of AWS shows the account as it was this long ago, a minute at most. A cached list of pods stays
    /// as it last was.
    Stale(SignedDuration),
    /// A wake-up is delivered twice.
    Duplicate,
}

impl InjectedFault {
    pub(crate) fn is_crash(self) -> bool {
        matches!(self, Self::CrashBefore | Self::CrashAfter)
    }

    /// The caller does not get its answer.
    pub(crate) fn is_failure(self) -> bool {
        !matches!(self, Self::Slow(_) | Self::Stale(_) | Self::Duplicate)
    }
}

/// One call of the engine's.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Call {
    pub at: Timestamp,
    pub api: Api,
    /// The trait's method.
    pub name: &'static str,
    /// The instance, node, pod, group or other object that it names, if it names one.
    pub subject: String,
    pub is_write: bool,
    pub fault: Option<InjectedFault>,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Request<'a> {
    pub api: Api,
    pub name: &'static str,
    pub subject: &'a str,
    /// The instances that it names, if it may name several.
    pub batch: &'a [InstanceId],
    pub is_write: bool,
}

/// A fault and the calls that it befalls: all of them, for ever, until narrowed.
///
/// ```
/// # use {offramp_core::minutes, offramp_engine::{Api, ApiErrorKind}, offramp_simulation::{InjectedFault, Rule}};
/// Rule::new(InjectedFault::Timeout).api(Api::Cluster).lasting(minutes(10));
/// Rule::new(InjectedFault::Fail(ApiErrorKind::Refused)).calls(&["pods_on"]).skip(2).times(1);
/// ```
#[derive(Debug, Clone)]
pub struct Rule {
    pub(crate) fault: InjectedFault,
    api: Option<Api>,
    names: Vec<&'static str>,
    spared: Vec<&'static str>,
    subject: Option<String>,
    is_write: Option<bool>,
    skip: usize,
    times: usize,
    chance: f64,
    lasting: Option<SignedDuration>,
    pub(crate) since: Timestamp,
}

impl Rule {
    pub fn new(fault: InjectedFault) -> Self {
        let rule = Self {
            fault,
            api: None,
            names: Vec::new(),
            spared: Vec::new(),
            subject: None,
            is_write: None,
            skip: 0,
            times: usize::MAX,
            chance: 1.0,
            lasting: None,
            since: Timestamp::MIN,
        };
        match fault {
            InjectedFault::Stale(_) => Self { is_write: Some(false), ..rule },
            InjectedFault::Duplicate => rule.calls(&["wake"]),
            _ => rule,
        }
    }

    #[must_use]
    pub fn api(self, api: Api) -> Self {
        Self { api: Some(api), ..self }
    }

    /// Only these methods of the two traits.
    #[must_use]
    pub fn calls(self, names: &[&'static str]) -> Self {
        Self { names: names.into(), ..self }
    }

    #[must_use]
    pub fn except(self, names: &[&'static str]) -> Self {
        Self { spared: names.into(), ..self }
    }

    /// Only calls about this instance id, or this node, pod (without its namespace), group or Lease.
    #[must_use]
    pub fn about(self, subject: impl ToString) -> Self {
        Self { subject: Some(subject.to_string()), ..self }
    }

    #[must_use]
    pub fn writes(self) -> Self {
        Self { is_write: Some(true), ..self }
    }

    /// Lets this many matching calls through first.
    #[must_use]
    pub fn skip(self, skip: usize) -> Self {
        Self { skip, ..self }
    }

    #[must_use]
    pub fn times(self, times: usize) -> Self {
        Self { times, ..self }
    }

    #[must_use]
    pub fn chance(self, chance: f64) -> Self {
        Self { chance, ..self }
    }

    /// Counted from its injection.
    #[must_use]
    pub fn lasting(self, duration: SignedDuration) -> Self {
        Self { lasting: Some(duration), ..self }
    }

    pub(crate) fn strikes(&mut self, request: Request, now: Timestamp, random: &mut fastrand::Rng) -> bool {
        let can_be_stale = request.api == Api::Cloud || request.name == "cached_pods_on";
        let matches = self.times > 0
            && (can_be_stale || !matches!(self.fault, InjectedFault::Stale(_)))
            && self.api.is_none_or(|api| api == request.api)
            && self.is_write.is_none_or(|is_write| is_write == request.is_write)
            && self.lasting.is_none_or(|lasting| now < self.since + lasting)
            && (self.names.is_empty() || self.names.contains(&request.name))
            && !self.spared.contains(&request.name)
            && self.subject.as_ref().is_none_or(|subject| subject == request.subject)
            && (self.chance >= 1.0 || random.f64() < self.chance);
        if matches && self.skip > 0 {
            self.skip -= 1;
            return false;
        }
        self.times -= usize::from(matches);
        matches
    }
}
