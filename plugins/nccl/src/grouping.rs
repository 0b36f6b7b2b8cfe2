//! `ncclGroupStart` and `ncclGroupEnd`.
//!
//! Native calls wait here until the group ends. Forwarded ones wait in a group of the real library,
//! which is opened with the first of them, and is ended at that one's place in the order.

use std::cell::RefCell;
use std::mem::ManuallyDrop;

use crate::abi::{Code, Handle, Stream};
use crate::comm::Route;
use crate::error::{Error, Result};
use crate::native::{Clique, Native, Operation};
use crate::real;
use crate::setup::{self, Step};
use crate::symm_mem::api::ON_HOST;

#[derive(Default)]
struct Open {
    depth: usize,
    /// As in NCCL, a call that is refused spoils its group.
    failure: Option<Error>,
    steps: Vec<Step>,
    cliques: Vec<Clique>,
    real: Option<RealGroup>,
    /// Steps that wait for a communicator's work, which has to be launched first.
    endings: Vec<Step>,
}

struct RealGroup {
    /// How many of the cliques come before it.
    place: usize,
    comms: Vec<Handle>,
}

thread_local! {
    // Without a destructor, it is still there for the program's exit handlers.
    static OPEN: ManuallyDrop<RefCell<Option<Open>>> = const { ManuallyDrop::new(RefCell::new(None)) };
}

/// Gives `value` back if the thread is in no group.
fn defer<T>(value: T, keep: impl FnOnce(&mut Open, T)) -> Option<T> {
    OPEN.with(|open| match &mut *open.borrow_mut() {
        Some(open) => {
            keep(open, value);
            None
        }
        None => Some(value),
    })
}

pub fn is_open() -> bool {
    OPEN.with(|open| open.borrow().is_some())
}

pub fn start() -> Result<()> {
    OPEN.with(|open| open.borrow_mut().get_or_insert_default().depth += 1);
    Ok(())
}

/// Runs a call that can be part of a group.
pub fn member(call: impl FnOnce() -> Result<Code>) -> Result<Code> {
    let outcome = call();
    let failure = match &outcome {
        Ok(code) => real::check("call", *code).err(),
        Err(error) => Some(error.clone()),
    };
    failure.map(|failure| defer(failure, |open, it| _ = open.failure.get_or_insert(it)));
    outcome
}

/// Makes a call of the real library that can be part of a group. `comm` is 0 if it has none.
pub fn forward(comm: Handle, call: impl FnOnce(Handle) -> Result<Code>) -> Result<Code> {
    if OPEN.with(|open| open.borrow().as_ref().is_some_and(|open| open.real.is_none())) {
        // SAFETY: it takes no argument.
        real::check("ncclGroupStart", unsafe { real::ncclGroupStart()? })?;
    }
    defer(comm, |open, comm| {
        let place = open.cliques.len();
        let comms = &mut open.real.get_or_insert(RealGroup { place, comms: Vec::new() }).comms;
        comms.extend(Some(comm).filter(|comm| *comm != 0 && !comms.contains(comm)));
    });
    call(comm)
}

/// A collective, a send or a receive. `describe` gives `None` if there is nothing to move.
pub fn operation(
    comm: Handle,
    stream: Stream,
    call: impl FnOnce(Handle) -> Result<Code>,
    describe: impl FnOnce(&Native) -> Result<Option<Operation>>,
) -> Result<Code> {
    member(|| {
        let native = match Route::of(comm)? {
            Route::Real(real) => return forward(real, call),
            Route::Native(native) => native,
        };
        native.check_open()?;
        ensure!(stream != ON_HOST, InvalidArgument, "{stream:#x} is not a CUDA stream");
        let keep =
            |open: &mut Open, operation| Clique::add(&mut open.cliques, &native, operation, stream);
        let alone = describe(&native)?.and_then(|operation| match operation {
            // NCCL launches these at once, so a forwarded one would otherwise overtake them.
            Operation::Collective(_) if native.group.size == 1 => Some(operation),
            _ => defer(operation, keep),
        });
        alone.map_or(Ok(()), |operation| native.launch_alone(operation, stream)).map(Into::into)
    })
}

pub fn step(step: Step) -> Result<Code> {
    defer(step, |open, step| open.steps.push(step)).map_or(Ok(Code::SUCCESS), setup::run_alone)
}

pub fn ending(step: Step) -> Result<Code> {
    defer(step, |open, step| open.endings.push(step)).map_or(Ok(Code::SUCCESS), setup::run_alone)
}

/// `None` for the end of an inner group.
fn close() -> Result<Option<Open>> {
    OPEN.with(|open| {
        let mut open = open.borrow_mut();
        let Some(Open { depth, .. }) = &mut *open else {
            bail!(InvalidUsage, "this thread is in no group; call ncclGroupStart first");
        };
        *depth -= 1;
        Ok(open.take_if(|open| open.depth == 0))
    })
}

pub fn end() -> Result<Code> {
    let Some(open) = close()? else { return Ok(Code::SUCCESS) };
    let Open { failure, mut steps, mut cliques, real, endings, .. } = open;
    let mut outcome = Ok(Code::SUCCESS);
    if let Some(failure) = failure {
        steps.clear();
        cliques.clear();
        outcome = Err(failure.within("a call in the group was refused"));
    }
    let mut note = |next: Result<Code>| {
        if outcome.as_ref().is_ok_and(|_| next.as_ref().ok() != Some(&Code::SUCCESS)) {
            outcome = next;
        }
    };
    let launch = |clique: Clique| clique.launch().map(Code::from);

    if !steps.is_empty() {
        note(setup::run(steps));
    }
    let later = cliques.split_off(real.as_ref().map_or(0, |it| it.place.min(cliques.len())));
    cliques.into_iter().map(launch).for_each(&mut note);
    if let Some(real) = real {
        note(real.end(!later.is_empty()));
    }
    later.into_iter().map(launch).for_each(&mut note);
    if !endings.is_empty() {
        note(setup::run(endings));
    }
    outcome
}

impl RealGroup {
    /// Communicators that do not block launch from another thread, which later work must wait for.
    fn end(self, is_followed: bool) -> Result<Code> {
        // SAFETY: it takes no argument.
        let code = unsafe { real::ncclGroupEnd()? };
        real::check("ncclGroupEnd", code)?;
        if code == Code::IN_PROGRESS && is_followed {
            self.comms.iter().try_for_each(|&it| real::settle("ncclGroupEnd", it, || Ok(())))?;
        }
        Ok(code)
    }
}

/// Ends the group without running it. Only the real library has a model of the time that it takes.
pub fn simulate_end(call: impl FnOnce() -> Result<Code>) -> Result<Code> {
    let Some(open) = close()? else { return Ok(Code::SUCCESS) };
    let simulated = open.real.map(|_| call());
    let is_all_forwarded =
        open.cliques.is_empty() && open.steps.is_empty() && open.endings.is_empty();
    match (open.failure, simulated) {
        (Some(failure), _) => Err(failure),
        (None, Some(simulated)) if is_all_forwarded => simulated,
        _ => Err(crate::native::only_forwarded("an estimate of a group's time")),
    }
}
