//! A standard SQS queue with a dead-letter queue behind it.

use offramp_core::{SignedDuration, Timestamp};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Message {
    pub id: u64,
    pub body: String,
    pub sent_at: Timestamp,
    pub visible_at: Timestamp,
    pub receives: u32,
}

#[derive(Debug, Clone)]
pub struct Queue {
    pub visibility: SignedDuration,
    pub max_receives: u32,
    /// The messages that are waiting, delayed or in flight.
    pub messages: Vec<Message>,
    pub dead_letters: Vec<Message>,
    /// How many messages were ever sent.
    pub sent: u64,
}

impl Queue {
    pub fn new(visibility: SignedDuration, max_receives: u32) -> Self {
        Self { visibility, max_receives, messages: Vec::new(), dead_letters: Vec::new(), sent: 0 }
    }

    /// Adds a message, and returns its id.
    pub fn send(&mut self, body: String, delay: SignedDuration, now: Timestamp) -> u64 {
        self.sent += 1;
        self.messages.push(Message {
            id: self.sent,
            body,
            sent_at: now,
            visible_at: now + delay,
            receives: 0,
        });
        self.sent
    }

    /// Receives up to `most` messages. As in SQS, one that would be received once too often becomes a dead letter.
    pub fn receive(&mut self, most: usize, now: Timestamp) -> Vec<Message> {
        let spent =
            |message: &mut Message| message.visible_at <= now && message.receives >= self.max_receives;
        self.dead_letters.extend(self.messages.extract_if(.., spent));
        let hide = |message: &mut Message| {
            message.receives += 1;
            message.visible_at = now + self.visibility;
            message.clone()
        };
        self.messages.iter_mut().filter(|message| message.visible_at <= now).take(most).map(hide).collect()
    }

    pub fn delete(&mut self, id: u64) {
        self.messages.retain(|message| message.id != id);
    }

    /// Sets when a message is visible, as `ChangeMessageVisibility` does. Returns whether there is such a message.
    pub fn show_at(&mut self, id: u64, at: Timestamp) -> bool {
        self.messages
            .iter_mut()
            .find(|message| message.id == id)
            .map(|message| message.visible_at = at)
            .is_some()
    }

    pub fn next_visible(&self) -> Option<Timestamp> {
        self.messages.iter().map(|message| message.visible_at).min()
    }

    /// Moves the dead letters back.
    pub fn redrive(&mut self, now: Timestamp) {
        for message in std::mem::take(&mut self.dead_letters) {
            self.send(message.body, SignedDuration::ZERO, now);
        }
    }
}

#[cfg(test)]
mod tests {
    use offramp_core::seconds;

    use super::*;

    #[test]
    fn a_message_is_delayed_hidden_and_at_last_set_aside() {
        let at = |second| Timestamp::UNIX_EPOCH + seconds(second);
        let mut queue = Queue::new(seconds(30), 2);
        queue.send("body".into(), seconds(5), at(0));
        let received = [4, 5, 34, 35, 65].map(|second| queue.receive(10, at(second)).len());
        assert_eq!(received, [0, 1, 0, 1, 0]);
        assert_eq!((queue.messages.len(), queue.dead_letters.len()), (0, 1));
        queue.redrive(at(70));
        assert_eq!(queue.receive(10, at(70))[0].receives, 1);
    }
}
