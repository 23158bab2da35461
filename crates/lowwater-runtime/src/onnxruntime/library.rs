//! Loads ONNX Runtime's shared library, once for the process.

use std::env;
use std::ffi::CStr;
use std::path::{Path, PathBuf};
use std::ptr::null_mut;
use std::sync::{Mutex, PoisonError};

use ort_sys::{
    ORT_API_VERSION, OrtAllocatorType, OrtApi, OrtApiBase, OrtEnv, OrtLoggingLevel, OrtMemType,
    OrtMemoryInfo, OrtStatusPtr,
};

use super::allocator::{Allocator, Throw};

const TELEMETRY_SWITCH: &str = "ORT_DISABLE_TELEMETRY";

/// The library's functions and its environment. It is never unloaded.
#[derive(Clone, Copy)]
pub(super) struct Library {
    pub api: &'static OrtApi,
    pub environment: *mut OrtEnv,
    /// What describes our memory.
    pub cpu: *mut OrtMemoryInfo,
    /// The size of the environment's pool of threads, and the process that has them.
    pub pool: (usize, u32),
}

// SAFETY: ONNX Runtime lets any thread use its environment.
unsafe impl Send for Library {}

impl Library {
    /// The first library that loaded. A process can have only one environment, so its pool has the
    /// `threads` of the first call.
    pub fn shared(path: Option<&Path>, threads: usize) -> Result<Self, String> {
        static LOADED: Mutex<Option<Library>> = Mutex::new(None);
        let mut loaded = LOADED.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(library) = *loaded {
            return Ok(library);
        }
        let path = path.map(PathBuf::from).or_else(|| Some(env::var_os("ORT_DYLIB_PATH")?.into()));
        let path = path.unwrap_or_else(|| libloading::library_filename("onnxruntime").into());
        let library = Self::load(&path, threads).map_err(|cause| {
            format!("cannot load {} ({cause}); set ORT_DYLIB_PATH to its library", path.display())
        })?;
        Ok(*loaded.insert(library))
    }

    fn load(path: &Path, threads: usize) -> Result<Self, String> {
        if env::var_os(TELEMETRY_SWITCH).is_none_or(|value| value != "1") {
            // SAFETY: this races only with C code that reads the environment on another thread.
            // The docs tell a program with such threads to set the variable itself.
            unsafe { env::set_var(TELEMETRY_SWITCH, "1") };
        }
        let explain = |error: libloading::Error| {
            std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string)
        };
        // SAFETY: the user vouches that this is ONNX Runtime, whose C interface these calls
        // follow. It is leaked, so its table of functions lives for ever.
        unsafe {
            let file = Box::leak(Box::new(libloading::Library::new(path).map_err(explain)?));
            let entry =
                file.get::<unsafe extern "system" fn() -> *const OrtApiBase>("OrtGetApiBase");
            let api = ((*entry.map_err(explain)?()).GetApi)(ORT_API_VERSION).as_ref();
            let api = api.ok_or_else(|| format!("it is older than 1.{ORT_API_VERSION}"))?;
            let mut library = Self {
                api,
                environment: null_mut(),
                cpu: null_mut(),
                pool: (threads, std::process::id()),
            };
            let mut pool = null_mut();
            library.check((api.CreateThreadingOptions)(&mut pool))?;
            library.check((api.SetGlobalIntraOpNumThreads)(pool, threads as i32))?;
            library.check((api.SetGlobalInterOpNumThreads)(pool, 1))?;
            library.check((api.SetGlobalSpinControl)(pool, 0))?;
            // Errors reach the caller as statuses, and need not be printed too.
            let level = OrtLoggingLevel::ORT_LOGGING_LEVEL_FATAL;
            let create = api.CreateEnvWithGlobalThreadPools;
            let status = create(level, c"lowwater".as_ptr(), pool, &mut library.environment);
            (api.ReleaseThreadingOptions)(pool);
            library.check(status)?;
            library.check((api.DisableTelemetryEvents)(library.environment))?;
            let (kind, mut info) = (OrtAllocatorType::OrtDeviceAllocator, null_mut());
            library.check((api.CreateCpuMemoryInfo)(
                kind,
                OrtMemType::OrtMemTypeDefault,
                &mut info,
            ))?;
            let throw = file.get::<Throw>("_ZSt17__throw_bad_allocv").ok().map(|throw| *throw);
            let allocator = Box::into_raw(Box::new(Allocator::new(info, throw)));
            library.check((api.RegisterAllocator)(library.environment, allocator.cast()))?;
            Ok(Self { cpu: info, ..library })
        }
    }

    /// # Safety
    ///
    /// `status` is what a call to this library has just returned.
    pub unsafe fn check(&self, status: OrtStatusPtr) -> Result<(), String> {
        if status.0.is_null() {
            return Ok(());
        }
        // SAFETY: the status is live, and its message is copied before it is released.
        unsafe {
            let message = CStr::from_ptr((self.api.GetErrorMessage)(status.0)).to_string_lossy();
            let message = message.split_whitespace().collect::<Vec<_>>().join(" ");
            (self.api.ReleaseStatus)(status.0);
            Err(message)
        }
    }
}
