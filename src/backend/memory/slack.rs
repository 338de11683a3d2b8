//! When to give back what a large graph left behind.

/// Less than this is not worth giving back.
const SPARE_BYTES: usize = 16 << 20;
/// Tables for so few tensors take no time to clear.
const FEW_TENSORS: usize = 256;
/// How many small runs in a row show that the large ones are over: at first, and at most.
const PATIENCE: [usize; 2] = [8, 2048];

/// What a graph needs, or a scheduler holds.
#[derive(Clone, Copy, Default)]
pub(in crate::backend) struct Footprint {
    pub bytes: usize,
    /// ggml clears a table of this many entries for each new graph.
    pub tensors: usize,
}

impl Footprint {
    fn dwarfs(self, other: Self) -> bool {
        self.bytes / 4 > other.bytes + SPARE_BYTES / 4
            || self.tensors / 8 >= other.tensors.max(FEW_TENSORS)
    }

    fn max(self, other: Self) -> Self {
        Self { bytes: self.bytes.max(other.bytes), tensors: self.tensors.max(other.tensors) }
    }
}

pub(in crate::backend) struct Slack {
    held: Footprint,
    needed: Footprint,
    /// What the user asked to keep.
    reserved: Footprint,
    /// What was last given back, until as much is needed again.
    released: Option<Footprint>,
    small_runs: usize,
    patience: usize,
}

impl Slack {
    pub fn new() -> Self {
        let [held, needed, reserved] = Default::default();
        Self { held, needed, reserved, released: None, small_runs: 0, patience: PATIENCE[0] }
    }

    pub fn note_graph(&mut self, needed: Footprint, held: Footprint) {
        (self.needed, self.held) = (needed, held);
        // Large and small graphs take turns, as in training with a log.
        if self.released.take_if(|released| !released.dwarfs(needed)).is_some() {
            self.patience = (4 * self.patience).min(PATIENCE[1]);
        }
    }

    /// Keeps enough for the last graph from now on.
    pub fn reserve(&mut self) {
        self.reserved = self.reserved.max(self.needed);
    }

    /// Counts a run of the last graph, and says whether all that is held should be freed first.
    pub fn should_release(&mut self) -> bool {
        let is_small = self.held.dwarfs(self.needed.max(self.reserved));
        self.small_runs = if is_small { self.small_runs + 1 } else { 0 };
        if self.small_runs <= self.patience {
            return false;
        }
        (self.released, self.small_runs) = (Some(self.held), 0);
        true
    }
}
