//! When to give back what a large graph left behind.

/// Less than this is not worth giving back.
const SPARE_BYTES: usize = 16 << 20;
/// Tables for so few tensors are not worth giving back.
const FEW_TENSORS: usize = 256;
/// How many small runs in a row show that the large ones are over: at first, and at most.
const PATIENCE: [usize; 2] = [8, 2048];

/// What a graph needs, or a scheduler holds.
#[derive(Clone, Copy, Default)]
pub(in crate::backend) struct Footprint {
    pub bytes: usize,
    /// ggml's tables have this many entries.
    pub tensors: usize,
}

impl Footprint {
    fn dwarfs(self, other: Self) -> bool {
        self.bytes / 4 > other.bytes + SPARE_BYTES / 4
            || self.tensors / 8 >= other.tensors.max(FEW_TENSORS)
    }

    pub fn max(self, other: Self) -> Self {
        Self { bytes: self.bytes.max(other.bytes), tensors: self.tensors.max(other.tensors) }
    }
}

pub(in crate::backend) struct Slack {
    /// What the user asked to keep.
    reserved: Footprint,
    /// What was last given back, until as much is needed again.
    released: Option<Footprint>,
    small_runs: usize,
    patience: usize,
}

impl Slack {
    pub fn new() -> Self {
        let reserved = Footprint::default();
        Self { reserved, released: None, small_runs: 0, patience: PATIENCE[0] }
    }

    /// Keeps enough for a graph with this need from now on.
    pub fn reserve(&mut self, needed: Footprint) {
        self.reserved = self.reserved.max(needed);
    }

    /// Counts a run of a graph, and says whether all that is held should be freed first.
    pub fn should_release(&mut self, needed: Footprint, held: Footprint) -> bool {
        // Large and small graphs take turns, as in training with a log.
        if self.released.take_if(|released| !released.dwarfs(needed)).is_some() {
            self.patience = (4 * self.patience).min(PATIENCE[1]);
        }
        let is_small = held.dwarfs(needed.max(self.reserved));
        self.small_runs = if is_small { self.small_runs + 1 } else { 0 };
        if self.small_runs <= self.patience {
            return false;
        }
        (self.released, self.small_runs) = (Some(held), 0);
        true
    }
}
