//! The CUDA back end: memory that the GPUs of one host share, and our own kernels on it.

mod cache;
mod cublas;
pub(super) mod driver;
mod gate;
pub(super) mod gpu;
pub(super) mod layout;
mod limits;
mod mailbox;
mod memory;
mod module;
mod multimem;
mod nvrtc;
mod overlap;
pub(super) mod p2p;
mod plain_memory;
pub(super) mod program;
mod reaper;
pub(super) mod report;
mod signal;
mod station;
pub(super) mod timeline;
mod toolkit;
pub(super) mod transport;
pub(super) mod tuning;
mod watch;

pub use cublas::Multiplier;
use driver::Driver;
pub use gpu::{Gpu, current_gpu, gpu_of_stream};
use gpu::{OLDEST_ARCHITECTURE, Properties};
pub use multimem::{Multicast, check_multicast, has_multimem_kernel};
use nvrtc::Nvrtc;
pub use overlap::{CopyStream, Milestone};
pub use p2p::LazyCourier;
pub use station::{Site, Station};
pub use timeline::Pending;
pub use transport::CudaTransport;

use crate::MAX_RANKS;
use crate::bootstrap::Team;
use crate::device::{CudaStream, Stream};
use crate::error::{Error, Result, Status};

/// Facts about the driver, the GPUs and the compiler, or why the back end cannot work.
pub fn describe() -> Result<Vec<String>> {
    let driver = Driver::get()?;
    let (major, minor) = (driver.version() / 1000, driver.version() % 1000 / 10);
    let mut facts = vec![format!("driver for CUDA {major}.{minor}: {}", driver.path)];
    for index in 0..gpu::count(driver)? {
        let gpu = Properties::of(driver, index)?;
        facts.push(match gpu.check_usable() {
            Ok(()) => format!(
                "cuda:{index}: {}, sm_{}, {} SMs",
                gpu.name, gpu.architecture, gpu.multiprocessors
            ),
            Err(error) => format!("cuda:{index}: {error}"),
        });
        facts.push(match multimem::obstacle(driver, &gpu) {
            None => format!("cuda:{index}: multicast is supported"),
            Some(obstacle) => format!("cuda:{index}: no multimem operations: {obstacle}"),
        });
    }
    // Cached kernels run without NVRTC.
    facts.push(match Nvrtc::find(major) {
        Ok(Nvrtc { path, version: (major, minor), .. }) => format!("NVRTC {major}.{minor}: {path}"),
        Err(error) => error.message,
    });
    facts.push(match cache::directory() {
        Ok(path) => format!("kernel cache: {}", path.display()),
        Err(cause) => {
            format!("no kernel cache ({cause}); set SYMM_MEM_CACHE_DIR to a private directory")
        }
    });
    Ok(facts)
}

/// One whose code the driver runs, or any if there is no driver.
pub fn find_nvrtc() -> Result<Nvrtc> {
    Nvrtc::find(Driver::get().map_or(*toolkit::MAJOR_VERSIONS.end(), |it| it.version() / 1000))
}

/// Compiles the kernels into the cache, and returns the size of their code.
pub fn precompile(architecture: u32, group_size: usize) -> Result<usize> {
    ensure!(
        architecture >= OLDEST_ARCHITECTURE,
        InvalidArgument,
        "the kernels need sm_{OLDEST_ARCHITECTURE} or later, not sm_{architecture}"
    );
    ensure!(
        (1..=MAX_RANKS).contains(&group_size),
        InvalidArgument,
        "a group has 1 to {MAX_RANKS} ranks, not {group_size}"
    );
    crate::logging::start();
    let nvrtc = find_nvrtc()?;
    let compile = |sources| {
        let (code, stored) =
            program::Target { sources, architecture, group_size }.compile(&nvrtc)?;
        stored.map(|()| code.len())
    };
    [module::SOURCES, super::wired::SOURCES]
        .into_iter()
        .chain(multimem::sources_for(architecture)?)
        .map(compile)
        .sum()
}

/// A bad stream is found before anything is enqueued. After any other error, peers may be waiting.
pub(super) fn refuse_or_fail(team: &Team, error: Error) -> Error {
    if error.status == Status::InvalidArgument { error } else { team.fail(error) }
}

#[inline]
pub(super) fn expect_cuda(stream: Stream) -> Result<CudaStream> {
    match stream {
        Stream::Cuda(stream) => Ok(stream),
        Stream::Host => bail!(Internal, "a host operation reached the CUDA back end"),
    }
}
