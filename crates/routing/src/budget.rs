//! Limits the time, memory and stack that one template or contract may take for one event.
//!
//! The template engine and the schema validator call back into our values, and those calls carry no
//! context and can't fail. So the budget belongs to the thread, and once it has run out every charge
//! returns None. The values then look empty, which ends the work soon, and [`run`] discards its result.
//!
//! Only steps and bytes are counted, never time, so an event has the same outcome on every machine.

use std::{cell::Cell, fmt, thread};

/// The steps that a template may take, and the least that a contract may.
pub(crate) const STEPS: usize = 20_000_000;
/// The bytes that may be allocated in all. Freeing them gives nothing back.
const MEMORY: usize = 256 * MIB;
/// How many arrays and objects may lie around a value that is read.
const DEPTH: usize = 1000;
pub(crate) const MIB: usize = 1 << 20;

/// Scanning this many bytes takes about as long as one instruction of a template.
const BYTES_PER_STEP: usize = 32;
/// Deeper work starts again on a thread of its own, because the caller's stack may be small.
const DEPTH_ON_ANY_STACK: usize = 32;
/// Only the pages that are touched take memory.
const LARGE_STACK: usize = 128 * MIB;

/// A limit that an event went past.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Limit {
    Steps(usize),
    Memory,
    Depth,
    /// The bytes of one text or list.
    Size(usize),
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Steps(steps) => write!(f, "the limit of {steps} steps"),
            Self::Memory => write!(f, "the limit of {} MiB of memory", MEMORY / MIB),
            Self::Depth => write!(f, "the limit of {DEPTH} levels of nesting"),
            Self::Size(bytes) => write!(f, "the limit of {} MiB for one value", bytes / MIB),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stack {
    Callers,
    Large,
}

struct Budget {
    steps_allowed: Cell<usize>,
    steps_left: Cell<usize>,
    memory_left: Cell<usize>,
    stack: Cell<Stack>,
    /// The first limit that the work went past.
    exceeded: Cell<Option<Limit>>,
}

thread_local! {
    static BUDGET: Budget = const {
        Budget {
            steps_allowed: Cell::new(0),
            steps_left: Cell::new(0),
            memory_left: Cell::new(0),
            stack: Cell::new(Stack::Callers),
            exceeded: Cell::new(None),
        }
    };
}

/// Does `work` with a new budget, twice if it turns out to need a large stack. Calls don't nest.
pub(crate) fn run<T: Send>(steps: usize, work: impl Fn() -> T + Sync) -> Result<T, Limit> {
    let attempt = |stack| {
        BUDGET.with(|budget| {
            budget.steps_allowed.set(steps);
            budget.steps_left.set(steps);
            budget.memory_left.set(MEMORY);
            budget.stack.set(stack);
            budget.exceeded.set(None);
            let result = work();
            budget.exceeded.get().map_or(Ok(result), Err)
        })
    };
    match attempt(Stack::Callers) {
        Err(Limit::Depth) => thread::scope(|scope| {
            let builder = thread::Builder::new().stack_size(LARGE_STACK);
            let worker = builder
                .spawn_scoped(scope, || attempt(Stack::Large))
                .map_err(|_| Limit::Memory)?;
            worker
                .join()
                .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        }),
        outcome => outcome,
    }
}

/// Ends the work, and returns None as a failed charge does. The first limit is the one to be reported.
pub(crate) fn stop<T>(limit: Limit) -> Option<T> {
    BUDGET.with(|budget| {
        if budget.exceeded.get().is_none() {
            budget.exceeded.set(Some(limit));
        }
    });
    None
}

/// Whether the work has gone past no limit yet.
pub(crate) fn is_left() -> bool {
    BUDGET.with(|budget| budget.exceeded.get().is_none())
}

/// Charges for steps.
pub(crate) fn spend(steps: usize) -> Option<()> {
    BUDGET.with(|budget| {
        let limit = Limit::Steps(budget.steps_allowed.get());
        take(budget, &budget.steps_left, steps, limit)
    })
}

/// Charges for one pass over text.
pub(crate) fn scan(bytes: usize) -> Option<()> {
    spend(1 + bytes / BYTES_PER_STEP)
}

/// Charges for memory, before it is allocated where the size is known.
pub(crate) fn allocate(bytes: usize) -> Option<()> {
    BUDGET.with(|budget| take(budget, &budget.memory_left, bytes, Limit::Memory))
}

/// Checks that a recursion may go to this depth.
pub(crate) fn descend(depth: usize) -> Option<()> {
    if depth > DEPTH {
        return stop(Limit::Depth);
    }
    make_room_on_stack(depth)
}

/// Checks that the stack can take a recursion whose depth some other limit bounds.
pub(crate) fn make_room_on_stack(depth: usize) -> Option<()> {
    if depth > DEPTH_ON_ANY_STACK && BUDGET.with(|budget| budget.stack.get()) == Stack::Callers {
        return stop(Limit::Depth);
    }
    Some(())
}

fn take(budget: &Budget, left: &Cell<usize>, amount: usize, limit: Limit) -> Option<()> {
    match left.get().checked_sub(amount) {
        Some(rest) if budget.exceeded.get().is_none() => {
            left.set(rest);
            Some(())
        }
        _ => stop(limit),
    }
}
