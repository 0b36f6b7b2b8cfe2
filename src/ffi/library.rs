//! Functions that concern the library as a whole.

use std::ffi::{CString, c_char, c_void};

use log::LevelFilter;

use super::arguments::{answer, text};
use super::status::{boundary, symm_mem_status_t};
use super::types::{symm_mem_device_t, symm_mem_dtype_t};
use crate::dtype::Dtype;
use crate::logging::{self, Sink};

/// The version of this header, as major * 10000 + minor * 100 + patch.
pub const SYMM_MEM_VERSION: i32 = 100;

/// The most ranks that a group can have. A later library may take more.
pub const SYMM_MEM_MAX_RANKS: i32 = 256;
const _: () = assert!(SYMM_MEM_MAX_RANKS as usize == crate::MAX_RANKS);

/// Log level: failures.
pub const SYMM_MEM_LOG_ERROR: i32 = 1;
/// Log level: also things that were worked around.
pub const SYMM_MEM_LOG_WARN: i32 = 2;
/// Log level: also choices that were made, and groups that failed.
pub const SYMM_MEM_LOG_INFO: i32 = 3;
/// Log level: also the details of set-up.
pub const SYMM_MEM_LOG_DEBUG: i32 = 4;

/// Receives one log record. It may be called on any thread, and must not call symm_mem.
pub type symm_mem_log_fn_t =
    Option<unsafe extern "C" fn(context: *mut c_void, level: i32, message: *const c_char)>;

/// The version of the loaded library, in the form of `SYMM_MEM_VERSION`.
#[unsafe(no_mangle)]
pub extern "C" fn symm_mem_version() -> i32 {
    SYMM_MEM_VERSION
}

/// The version of the loaded library as static text, such as "0.1.0".
#[unsafe(no_mangle)]
pub extern "C" fn symm_mem_version_string() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// Sends log records up to `level`, a `SYMM_MEM_LOG_*` constant, to `callback`.
///
/// NULL restores the default: records go to stderr, filtered by the variable `SYMM_MEM_LOG`.
/// This does not wait for calls of the earlier callback that are under way on other threads, the
/// library's among them, so keep its context valid.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symm_mem_set_log_callback(
    level: i32,
    callback: symm_mem_log_fn_t,
    context: *mut c_void,
) -> symm_mem_status_t {
    boundary(|| {
        let Some(callback) = callback else {
            logging::redirect(None);
            return Ok(());
        };
        let Some(filter) = LevelFilter::iter().skip(1).find(|&filter| filter as i32 == level)
        else {
            bail!(InvalidArgument, "{level} is not a log level; use a SYMM_MEM_LOG_* constant");
        };
        let context = context as usize;
        let sink: Sink = Box::new(move |level, message| {
            let message = CString::new(message.replace('\0', "\\0")).unwrap_or_default();
            // SAFETY: the program vouches for its callback and context.
            unsafe { callback(context as *mut c_void, level as i32, message.as_ptr()) };
        });
        logging::redirect(Some((filter, sink)));
        Ok(())
    })
}

/// Reads "cpu", "cuda" (the current GPU) or "cuda:1". Case and surrounding blanks do not matter.
///
/// This does not check that the device exists.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symm_mem_parse_device(
    name: *const c_char,
    device: *mut symm_mem_device_t,
) -> symm_mem_status_t {
    // SAFETY: the header's contract.
    unsafe {
        answer(device, "device", || {
            text(name, "name")?.unwrap_or_default().parse().map(symm_mem_device_t::from_choice)
        })
    }
}

/// The bytes in one element of `dtype`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symm_mem_dtype_size(
    dtype: symm_mem_dtype_t,
    bytes: *mut usize,
) -> symm_mem_status_t {
    // SAFETY: the header's contract.
    unsafe { answer(bytes, "bytes", || Dtype::try_from(dtype).map(Dtype::size)) }
}
