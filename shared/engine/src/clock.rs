use jiff::{SignedDuration, Timestamp};
use tokio::time::Instant;

/// The time of day. Waiting always goes through tokio, so a paused runtime makes all of it virtual.
#[derive(Debug, Clone, Copy)]
pub enum Clock {
    System,
    /// Follows tokio's clock from a chosen date.
    Virtual {
        date: Timestamp,
        origin: Instant,
    },
}

impl Clock {
    pub fn starting_at(date: Timestamp) -> Self {
        Self::Virtual { date, origin: Instant::now() }
    }

    pub fn now(&self) -> Timestamp {
        match *self {
            Self::System => Timestamp::now(),
            Self::Virtual { date, origin } => date + origin.elapsed(),
        }
    }

    pub async fn sleep_until(&self, at: Timestamp) {
        tokio::time::sleep(self.time_until(at)).await;
    }

    pub(crate) fn time_until(&self, at: Timestamp) -> std::time::Duration {
        at.duration_since(self.now()).max(SignedDuration::ZERO).unsigned_abs()
    }
}
