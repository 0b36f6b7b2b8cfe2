//! One GPU of this process, and how a thread borrows its context.

use std::collections::HashMap;
use std::ffi::{CStr, c_int, c_uint};
use std::ptr::null_mut;
use std::sync::OnceLock;

use cudarc::driver::sys::{CUctx_st, CUstream_st};
use parking_lot::Mutex;

use super::driver::{CUdevice, CUdevice_attribute, CUresult, CUstream, Driver, Shared};
use super::mailbox::MailboxPool;
use super::module::Modules;
use super::multimem::Programs;
use super::reaper::Reaper;
use super::timeline::Timelines;
use crate::device::CudaStream;
use crate::error::Result;
use crate::process::PerProcess;
use crate::settings;

/// The kernels use bf16 conversions, which older GPUs lack.
pub const OLDEST_ARCHITECTURE: u32 = 80;

const OLDEST_WITH_EARLY_LAUNCH: u32 = 90;
const OLDEST_DRIVER_TO_CAPTURE_EARLY_LAUNCH: c_int = 12_030;

const CAPTURE_MODE_RELAXED: c_uint = 2;
pub(super) const STREAM_NON_BLOCKING: c_uint = 1;

/// What can be known of a GPU without making a context on it.
pub struct Properties {
    pub name: String,
    pub uuid: [u8; 16],
    /// 90 for sm_90.
    pub architecture: u32,
    pub multiprocessors: usize,
    pub reads_pageable_memory: bool,
    pub has_multicast: bool,
    /// Drivers before 12.3 do not say.
    pub(super) lacks_mps: bool,
    pub(super) has_rdma: bool,
    shares_memory: bool,
    pub(super) device: CUdevice,
}

/// Lives as long as the process, as does its hold on the primary context.
pub struct Gpu {
    pub index: usize,
    pub properties: Properties,
    pub(in crate::backend) driver: &'static Driver,
    pub(super) launches_early: bool,
    context: Shared<CUctx_st>,
    /// For set-up, so that it waits for none of the program's streams.
    private_stream: OnceLock<Shared<CUstream_st>>,
    pub(super) mailboxes: MailboxPool,
    pub(super) modules: Modules,
    pub(super) multimem_programs: Programs,
    pub(in crate::backend) timelines: Timelines,
    pub(in crate::backend) reaper: Reaper,
}

pub fn count(driver: &Driver) -> Result<usize> {
    let mut count = 0;
    // SAFETY: the pointer is valid.
    unsafe { driver.cuDeviceGetCount(&mut count) }.or_could_not("count the GPUs")?;
    Ok(count as usize)
}

impl Properties {
    pub fn of(driver: &Driver, index: usize) -> Result<Self> {
        use CUdevice_attribute::*;
        let count = count(driver)?;
        ensure!(
            index < count,
            InvalidArgument,
            "there is no cuda:{index}: this process sees {count} GPUs; check CUDA_VISIBLE_DEVICES"
        );
        let (mut device, mut name, mut uuid) = (0, [0u8; 256], [0; 16]);
        let action = "describe the GPU";
        // SAFETY: the pointers are valid, and the name's length is given.
        unsafe {
            driver.cuDeviceGet(&mut device, index as c_int).or_could_not(action)?;
            driver.cuDeviceGetName(name.as_mut_ptr().cast(), 255, device).or_could_not(action)?;
            driver.cuDeviceGetUuid_v2(&mut uuid, device).or_could_not(action)?;
        }
        let attribute = |attribute| {
            let mut value = 0;
            // SAFETY: the pointer is valid.
            let outcome = unsafe { driver.cuDeviceGetAttribute(&mut value, attribute, device) };
            outcome.or_could_not(action).map(|()| value as u32)
        };
        Ok(Self {
            name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into(),
            uuid,
            architecture: attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)? * 10
                + attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
            multiprocessors: attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
            reads_pageable_memory: attribute(CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS)? != 0,
            has_multicast: attribute(CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED)
                .is_ok_and(|it| it != 0),
            lacks_mps: attribute(CU_DEVICE_ATTRIBUTE_MPS_ENABLED).is_ok_and(|it| it == 0),
            has_rdma: attribute(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED)
                .is_ok_and(|it| it != 0),
            shares_memory: attribute(
                CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED,
            )? != 0,
            device,
        })
    }

    pub fn check_usable(&self) -> Result<()> {
        let Self { name, architecture, .. } = self;
        ensure!(
            *architecture >= OLDEST_ARCHITECTURE,
            Unsupported,
            "the {name} is sm_{architecture}; use a GPU of sm_{OLDEST_ARCHITECTURE} or later"
        );
        ensure!(
            self.shares_memory,
            Unsupported,
            "the {name} cannot share memory through file descriptors; use a native Linux driver"
        );
        Ok(())
    }
}

static GPUS: PerProcess<Mutex<HashMap<usize, &'static Gpu>>> = PerProcess::new();

impl Gpu {
    /// Those that the process has used.
    pub(super) fn opened() -> Vec<&'static Self> {
        GPUS.get().lock().values().copied().collect()
    }

    pub fn get(index: usize) -> Result<&'static Self> {
        let mut gpus = GPUS.get().lock();
        if let Some(gpu) = gpus.get(&index) {
            return Ok(gpu);
        }
        let driver = Driver::get()?;
        let properties = Properties::of(driver, index)?;
        properties.check_usable()?;
        let launches_early = settings::allows_early_launch()?
            && properties.architecture >= OLDEST_WITH_EARLY_LAUNCH
            && driver.version() >= OLDEST_DRIVER_TO_CAPTURE_EARLY_LAUNCH;
        let mut context = null_mut();
        // SAFETY: the pointer is valid.
        unsafe { driver.cuDevicePrimaryCtxRetain(&mut context, properties.device) }
            .or_could_not(format_args!("open cuda:{index}"))?;
        let gpu = Box::leak(Box::new(Self {
            index,
            properties,
            driver,
            launches_early,
            context: Shared(context),
            private_stream: OnceLock::new(),
            mailboxes: Default::default(),
            modules: Default::default(),
            multimem_programs: Default::default(),
            timelines: Default::default(),
            reaper: Default::default(),
        }));
        gpus.insert(index, gpu);
        Ok(gpu)
    }

    /// Makes this GPU's context the thread's current one, until the guard is dropped.
    #[inline]
    pub(in crate::backend) fn enter(&self) -> Result<Entered> {
        let mut current = null_mut();
        // SAFETY: the pointer and the context are valid.
        unsafe {
            self.driver.cuCtxGetCurrent(&mut current).or_could_not("find the current context")?;
            if current != self.context.0 {
                self.driver
                    .cuCtxPushCurrent_v2(self.context.0)
                    .or_could_not("enter the context")?;
            }
        }
        Ok(Entered { driver: self.driver, pushed: current != self.context.0, capture_mode: None })
    }

    /// As [`enter`](Self::enter), for calls that would otherwise invalidate any thread's capture.
    pub(in crate::backend) fn enter_for_setup(&self) -> Result<Entered> {
        let mut entered = self.enter()?;
        let mut mode = CAPTURE_MODE_RELAXED;
        // SAFETY: the pointer is valid.
        unsafe { self.driver.cuThreadExchangeStreamCaptureMode(&mut mode) }
            .or_could_not("set the capture mode")?;
        entered.capture_mode = Some(mode);
        Ok(entered)
    }

    /// Enqueues set-up work on a stream of our own, and waits for it.
    pub(super) fn run_privately(&self, enqueue: impl FnOnce(CUstream) -> Result<()>) -> Result<()> {
        static CREATING: Mutex<()> = Mutex::new(());
        let _entered = self.enter_for_setup()?;
        let creating = CREATING.lock();
        let mut stream = self.private_stream.get().map_or(null_mut(), |stream| stream.0);
        if stream.is_null() {
            // SAFETY: the pointer is valid.
            unsafe { self.driver.cuStreamCreate(&mut stream, STREAM_NON_BLOCKING) }
                .or_could_not("create a stream")?;
            _ = self.private_stream.set(Shared(stream));
        }
        drop(creating);
        enqueue(stream)?;
        // SAFETY: the stream is never destroyed.
        unsafe { self.driver.cuStreamSynchronize(stream) }.or_could_not("prepare GPU memory")
    }

    pub fn is_capturing(&self, stream: CudaStream) -> Result<bool> {
        let _entered = self.enter()?;
        Ok(self.capture_of(stream)?.is_some())
    }

    /// The id of the capture that `stream` is in. The context must have been entered.
    #[inline]
    pub(in crate::backend) fn capture_of(&self, stream: CudaStream) -> Result<Option<u64>> {
        self.capture_state(stream).map(|(status, id)| (status != 0).then_some(id))
    }

    /// For vendors that answer a stream which takes no work with worse than an error.
    pub(in crate::backend) fn check_takes_work(&self, stream: CudaStream) -> Result<()> {
        const INVALIDATED: c_uint = 2;
        let _entered = self.enter()?;
        ensure!(
            self.capture_state(stream)?.0 != INVALIDATED,
            InvalidArgument,
            "an earlier error has spoiled the stream's capture; end the graph capture"
        );
        Ok(())
    }

    #[inline]
    fn capture_state(&self, stream: CudaStream) -> Result<(c_uint, u64)> {
        let (mut status, mut id) = (0, 0);
        // SAFETY: the pointers are valid or optional, and the program vouches for its stream.
        unsafe {
            self.driver.cuStreamGetCaptureInfo_v2(
                raw(stream),
                &mut status,
                &mut id,
                null_mut(),
                null_mut(),
                null_mut(),
            )
        }
        .or_could_not("examine the stream")?;
        Ok((status, id))
    }
}

#[inline]
pub(in crate::backend) fn raw(stream: CudaStream) -> CUstream {
    stream.0 as CUstream
}

/// Restores the thread's context and capture mode.
pub(in crate::backend) struct Entered {
    driver: &'static Driver,
    pushed: bool,
    capture_mode: Option<c_uint>,
}

impl Drop for Entered {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: the pointers are valid.
        unsafe {
            if let Some(mode) = &mut self.capture_mode {
                _ = self.driver.cuThreadExchangeStreamCaptureMode(mode);
            }
            if self.pushed {
                _ = self.driver.cuCtxPopCurrent_v2(&mut null_mut());
            }
        }
    }
}

/// The GPU of the thread's context. A thread without one uses GPU 0, as in CUDA's runtime.
pub fn current_gpu() -> Result<usize> {
    let mut device = 0;
    // SAFETY: the pointer is valid.
    let outcome = unsafe { Driver::get()?.cuCtxGetDevice(&mut device) };
    if !outcome.is(CUresult::CUDA_ERROR_INVALID_CONTEXT) {
        outcome.or_could_not("find the current GPU")?;
    }
    Ok(device as usize)
}

pub fn gpu_of_stream(stream: CudaStream) -> Result<usize> {
    // These stand for the default streams of whichever context is current.
    if stream.0 <= 2 {
        return current_gpu();
    }
    let (driver, mut context) = (Driver::get()?, null_mut());
    // SAFETY: the pointer is valid, and the program vouches for its stream.
    unsafe {
        driver.cuStreamGetCtx(raw(stream), &mut context).or_could_not("find the stream's GPU")?;
        driver.cuCtxPushCurrent_v2(context).or_could_not("enter the stream's context")?;
    }
    let _entered = Entered { driver, pushed: true, capture_mode: None };
    current_gpu()
}
