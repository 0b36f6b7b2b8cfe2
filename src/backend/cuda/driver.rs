//! The CUDA driver's functions, as a table that is loaded at run time.
//!
//! The types are cudarc's, but not its loader: that panics without a driver, prefers a toolkit's
//! stub to the real library, and reads status codes into an enum that newer drivers outgrow.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::OnceLock;

pub use cudarc::driver::sys::{
    CUcontext, CUdevice, CUdevice_attribute, CUevent, CUfunction, CUgraphNode, CUlaunchAttribute,
    CUlaunchAttributeID, CUlaunchConfig, CUmemAccess_flags, CUmemAccessDesc,
    CUmemAllocationHandleType, CUmemAllocationProp, CUmemAllocationType,
    CUmemGenericAllocationHandle, CUmemLocation, CUmemLocationType, CUmodule,
    CUmulticastObjectProp, CUpointer_attribute, CUresult, CUstream,
};

use crate::backend::library::Library;
use crate::error::{Error, Result, Status};
use crate::settings;

/// CUDA 12.1, as `cuDriverGetVersion` gives it. Large batches need its 32 KiB of parameters.
const OLDEST_VERSION: c_int = 12_010;

/// From `CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED` to `CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD`.
const CAPTURE_ERRORS: std::ops::RangeInclusive<u32> = 900..=908;

/// What one call returned.
#[must_use]
#[derive(Clone, Copy)]
pub struct Outcome {
    function: &'static str,
    code: u32,
}

/// Declares a table. Its further fields each come from a function of the library.
macro_rules! driver_functions {
    ($table:ident { $($field:ident: $field_type:ty = $find:path),* } $($name:ident($($argument:ident: $type:ty),*);)+) => {
        #[allow(non_snake_case)]
        pub struct $table {
            $($name: unsafe extern "C" fn($($type),*) -> u32,)+
            $(pub $field: $field_type,)*
        }

        #[allow(non_snake_case, clippy::too_many_arguments)]
        impl $table {
            fn resolve(library: &Library) -> Result<Self> {
                // SAFETY: each field has the signature that cuda.h gives its symbol.
                unsafe { Ok(Self { $($name: library.function(stringify!($name))?,)+ $($field: $find(library),)* }) }
            }

            $(
                #[inline]
                pub unsafe fn $name(&self, $($argument: $type),*) -> Outcome {
                    // SAFETY: the caller keeps the function's contract.
                    Outcome { function: stringify!($name), code: unsafe { (self.$name)($($argument),*) } }
                }
            )+
        }
    };
}

driver_functions! {
    Driver {
        path: String = Library::path,
        multicast: Result<MulticastFunctions> = MulticastFunctions::resolve
    }

    cuInit(flags: c_uint);
    cuDriverGetVersion(version: *mut c_int);
    cuGetErrorString(code: u32, text: *mut *const c_char);
    cuDeviceGetCount(count: *mut c_int);
    cuDeviceGet(device: *mut CUdevice, index: c_int);
    cuDeviceGetName(name: *mut c_char, length: c_int, device: CUdevice);
    cuDeviceGetUuid_v2(uuid: *mut [u8; 16], device: CUdevice);
    cuDeviceGetAttribute(value: *mut c_int, attribute: CUdevice_attribute, device: CUdevice);
    cuDevicePrimaryCtxRetain(context: *mut CUcontext, device: CUdevice);
    cuCtxGetCurrent(context: *mut CUcontext);
    cuCtxGetDevice(device: *mut CUdevice);
    cuCtxPushCurrent_v2(context: CUcontext);
    cuCtxPopCurrent_v2(context: *mut CUcontext);
    cuThreadExchangeStreamCaptureMode(mode: *mut c_uint);

    cuMemGetAllocationGranularity(bytes: *mut usize, properties: *const CUmemAllocationProp, option: c_uint);
    cuMemCreate(handle: *mut CUmemGenericAllocationHandle, bytes: usize, properties: *const CUmemAllocationProp, flags: u64);
    cuMemRelease(handle: CUmemGenericAllocationHandle);
    cuMemExportToShareableHandle(descriptor: *mut c_int, handle: CUmemGenericAllocationHandle, kind: CUmemAllocationHandleType, flags: u64);
    cuMemImportFromShareableHandle(handle: *mut CUmemGenericAllocationHandle, descriptor: usize, kind: CUmemAllocationHandleType);
    cuMemAddressReserve(address: *mut usize, bytes: usize, alignment: usize, hint: usize, flags: u64);
    cuMemAddressFree(address: usize, bytes: usize);
    cuMemMap(address: usize, bytes: usize, offset: usize, handle: CUmemGenericAllocationHandle, flags: u64);
    cuMemUnmap(address: usize, bytes: usize);
    cuMemSetAccess(address: usize, bytes: usize, access: *const CUmemAccessDesc, count: usize);
    cuMemAlloc_v2(address: *mut usize, bytes: usize);
    cuMemFree_v2(address: usize);
    cuMemGetInfo_v2(free: *mut usize, total: *mut usize);
    cuMemHostAlloc(address: *mut usize, bytes: usize, flags: c_uint);
    cuMemHostRegister_v2(address: usize, bytes: usize, flags: c_uint);
    cuMemHostGetDevicePointer_v2(on_device: *mut usize, address: usize, flags: c_uint);
    cuMemHostUnregister(address: usize);
    cuMemcpyHtoDAsync_v2(to: usize, from: *const u8, bytes: usize, stream: CUstream);
    cuMemcpyDtoHAsync_v2(to: *mut u8, from: usize, bytes: usize, stream: CUstream);
    cuMemcpyAsync(to: usize, from: usize, bytes: usize, stream: CUstream);
    cuMemsetD32Async(address: usize, value: u32, count: usize, stream: CUstream);
    cuPointerGetAttributes(count: c_uint, attributes: *const CUpointer_attribute, values: *const *mut c_void, address: usize);

    cuStreamCreate(stream: *mut CUstream, flags: c_uint);
    cuStreamCreateWithPriority(stream: *mut CUstream, flags: c_uint, priority: c_int);
    cuStreamDestroy_v2(stream: CUstream);
    cuStreamSynchronize(stream: CUstream);
    cuStreamGetCtx(stream: CUstream, context: *mut CUcontext);
    cuStreamGetId(stream: CUstream, id: *mut u64);
    cuStreamGetCaptureInfo_v2(stream: CUstream, status: *mut c_uint, id: *mut u64, graph: *mut c_void, dependencies: *mut *const CUgraphNode, count: *mut usize);
    cuStreamUpdateCaptureDependencies(stream: CUstream, dependencies: *const CUgraphNode, count: usize, flags: c_uint);
    cuStreamWaitEvent(stream: CUstream, event: CUevent, flags: c_uint);
    cuStreamWaitValue32_v2(stream: CUstream, address: usize, value: u32, flags: c_uint);
    cuStreamWriteValue32_v2(stream: CUstream, address: usize, value: u32, flags: c_uint);
    cuEventCreate(event: *mut CUevent, flags: c_uint);
    cuEventRecord(event: CUevent, stream: CUstream);
    cuEventQuery(event: CUevent);
    cuEventDestroy_v2(event: CUevent);

    cuLaunchHostFunc(stream: CUstream, function: extern "C" fn(usize), argument: usize);
    cuModuleLoadData(module: *mut CUmodule, image: *const u8);
    cuModuleGetFunction(function: *mut CUfunction, module: CUmodule, name: *const c_char);
    cuLaunchKernelEx(configuration: *const CUlaunchConfig, function: CUfunction, parameters: *const *const c_void, extra: *mut c_void);
}

// All else works with a driver that lacks these.
driver_functions! {
    MulticastFunctions {}

    cuMulticastGetGranularity(bytes: *mut usize, properties: *const CUmulticastObjectProp, option: c_uint);
    cuMulticastCreate(object: *mut CUmemGenericAllocationHandle, properties: *const CUmulticastObjectProp);
    cuMulticastAddDevice(object: CUmemGenericAllocationHandle, device: CUdevice);
    cuMulticastBindMem(object: CUmemGenericAllocationHandle, offset: usize, memory: CUmemGenericAllocationHandle, memory_offset: usize, bytes: usize, flags: u64);
    cuMulticastUnbind(object: CUmemGenericAllocationHandle, device: CUdevice, offset: usize, bytes: usize);
}

static DRIVER: OnceLock<Driver> = OnceLock::new();

impl Driver {
    /// The initialised driver. A failure is not remembered, so it can be mended and tried again.
    pub fn get() -> Result<&'static Self> {
        if let Some(driver) = DRIVER.get() {
            return Ok(driver);
        }
        let loaded =
            Self::load().map_err(|error| Error { status: Status::Unavailable, ..error })?;
        Ok(DRIVER.get_or_init(|| loaded))
    }

    fn load() -> Result<Self> {
        let path = settings::path("SYMM_MEM_CUDA_LIBRARY").unwrap_or_else(|| "libcuda.so.1".into());
        let library = Library::open(&path).map_err(|cause| {
            failure!(
                Unavailable,
                "the CUDA driver could not be loaded ({cause}); install NVIDIA's driver, or set \
                 SYMM_MEM_CUDA_LIBRARY to the path of libcuda.so.1"
            )
        })?;
        let upgrade = "the CUDA driver is too old; install one for CUDA 12.1 or later";
        let driver = Self::resolve(&library).map_err(|error| error.within(upgrade))?;
        // SAFETY: the flags must be 0.
        let started = unsafe { driver.cuInit(0) };
        ensure!(
            started.code == 0,
            Unavailable,
            "the CUDA driver {} could not start ({}); check that nvidia-smi shows a GPU, and that \
             CUDA_VISIBLE_DEVICES names one",
            driver.path,
            driver.explain(started)
        );
        ensure!(driver.version() >= OLDEST_VERSION, Unavailable, "{upgrade}");
        Ok(driver)
    }

    /// The newest CUDA that the driver runs, as major * 1000 + minor * 10.
    pub fn version(&self) -> c_int {
        let mut version = 0;
        // SAFETY: the pointer is valid.
        _ = unsafe { self.cuDriverGetVersion(&mut version) };
        version
    }

    fn explain(&self, Outcome { function, code }: Outcome) -> String {
        let mut text = std::ptr::null();
        // SAFETY: the driver gives a static string, or null for an unknown code.
        let text = unsafe {
            _ = self.cuGetErrorString(code, &mut text);
            if text.is_null() { c"unknown error" } else { CStr::from_ptr(text) }
        };
        format!("{function}: {}, code {code}", text.to_string_lossy())
    }
}

impl Outcome {
    pub fn is(self, result: CUresult) -> bool {
        self.code == result as u32
    }

    /// `action` completes the sentence "CUDA could not …".
    #[inline]
    pub fn or_could_not(self, action: impl std::fmt::Display) -> Result<()> {
        if self.code == 0 { Ok(()) } else { Err(self.to_error(&action)) }
    }

    #[cold]
    fn to_error(self, action: &dyn std::fmt::Display) -> Error {
        use CUresult::*;
        let any_of = |results: &[CUresult]| results.iter().any(|&result| self.is(result));
        let (status, remedy) = if self.is(CUDA_ERROR_OUT_OF_MEMORY) {
            (Status::OutOfMemory, "; free some GPU memory or ask for less")
        } else if any_of(&[CUDA_ERROR_INVALID_HANDLE, CUDA_ERROR_INVALID_CONTEXT]) {
            (Status::InvalidArgument, "; pass a stream of the primary context of the group's GPU")
        } else if CAPTURE_ERRORS.contains(&self.code) {
            (Status::InvalidArgument, "; end the graph capture, or pass a stream that is in it")
        } else if any_of(&[CUDA_ERROR_NOT_SUPPORTED, CUDA_ERROR_PEER_ACCESS_UNSUPPORTED]) {
            (Status::Unsupported, "")
        } else {
            (Status::Backend, "")
        };
        let cause = DRIVER.get().map_or_else(String::new, |driver| driver.explain(self));
        Error { status, message: format!("CUDA could not {action} ({cause}){remedy}") }
    }
}

/// One of the driver's handles, all of which any thread may use.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Shared<T>(pub *mut T);

// SAFETY: the driver's API is thread-safe, and we never dereference its handles.
unsafe impl<T> Send for Shared<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Shared<T> {}
