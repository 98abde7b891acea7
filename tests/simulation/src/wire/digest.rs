//! Hashes that are the same on every machine and with every compiler.

use std::collections::BTreeMap;

use crate::referee::Write;

/// FNV-1a, carried on from `start`.
pub(crate) fn hash(start: u64, parts: &[&[u8]]) -> u64 {
    let bytes = parts.iter().flat_map(|part| part.iter().chain(&[0xff]));
    bytes.fold(start ^ 0xcbf2_9ce4_8422_2325, |sum, byte| {
        (sum ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3)
    })
}

/// The writes that others can see, in order for each subject and without their times.
#[derive(Default)]
pub(crate) struct Digest(BTreeMap<String, u64>);

impl Digest {
    pub fn add(&mut self, write: Write) {
        let request = write.request();
        let text = match write {
            // Its grace period is the time that is left.
            Write::DeletePod(..) => request.name.to_owned(),
            Write::CreateNodeClaim(_) | Write::DeleteNodeClaim(_) => request.name.to_owned(),
            Write::ChangeNode(..)
            | Write::DeleteNode(_)
            | Write::Evict(_)
            | Write::Scale(..)
            | Write::SetDetached(..)
            | Write::Launch(..)
            | Write::Complete(..)
            | Write::Resize(..)
            | Write::TerminateMember(..)
            | Write::TerminateInstance(_)
            | Write::Reboot(_) => write.to_string(),
            _ => return,
        };
        // A claim's name has the time in it.
        let subject = if request.name.ends_with("node_claim") { "" } else { request.subject };
        let sum = self.0.entry(subject.to_owned()).or_default();
        *sum = hash(*sum, &[text.as_bytes()]);
    }

    pub fn value(&self) -> u64 {
        self.0.values().fold(0, |all, sum| hash(all, &[&sum.to_le_bytes()]))
    }
}
