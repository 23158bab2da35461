//! One segment in ONNX Runtime, which reads and writes our memory in place.

use std::ffi::{CStr, CString};
use std::ptr::{null, null_mut};

use lowwater_onnx::{ElementType, TensorType};
use ort_sys::{
    ONNXTensorElementDataType as DataType, OrtAllocatorType, OrtMemType, OrtMemoryInfo, OrtSession,
    OrtStatusPtr, OrtValue,
};

use super::library::Library;
use crate::memory::Operands;

/// An object of the library's, with the function that frees it.
struct Owned<T>(*mut T, unsafe extern "system" fn(*mut T));

impl<T> Owned<T> {
    /// # Safety
    ///
    /// `create` is a call to `library` that makes an object which `release` frees.
    unsafe fn new(
        library: &Library,
        release: unsafe extern "system" fn(*mut T),
        create: impl FnOnce(*mut *mut T) -> OrtStatusPtr,
    ) -> Result<Self, String> {
        let mut object = null_mut();
        // SAFETY: by this function's contract.
        unsafe { library.check(create(&mut object))? };
        Ok(Self(object, release))
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: it was made by the library, and has no other owner.
        unsafe { self.1(self.0) }
    }
}

struct Port {
    name: CString,
    shape: Vec<i64>,
    element: DataType,
}

pub(super) struct Session {
    library: Library,
    session: Owned<OrtSession>,
    cpu: Owned<OrtMemoryInfo>,
    inputs: Vec<Port>,
    outputs: Vec<Port>,
    process: u32,
}

impl Drop for Session {
    fn drop(&mut self) {
        // In a forked process it would wait for threads that are not there. Null is not released.
        if self.process != std::process::id() {
            self.session.0 = null_mut();
        }
    }
}

// SAFETY: ONNX Runtime lets any threads run a session, and the rest is only read.
unsafe impl Send for Session {}
// SAFETY: as above.
unsafe impl Sync for Session {}

fn port((name, ty): (String, TensorType)) -> Result<Port, String> {
    let element = match ty.element {
        ElementType::Float32 => DataType::ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT,
        ElementType::Float64 => DataType::ONNX_TENSOR_ELEMENT_DATA_TYPE_DOUBLE,
        ElementType::Float16 => DataType::ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16,
        ElementType::Bfloat16 => DataType::ONNX_TENSOR_ELEMENT_DATA_TYPE_BFLOAT16,
        ElementType::Int8 => DataType::ONNX_TENSOR_ELEMENT_DATA_TYPE_INT8,
        ElementType::Int16 => DataType::ONNX_TENSOR_ELEMENT_DATA_TYPE_INT16,
        ElementType::Int32 => DataType::ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32,
        ElementType::Int64 => DataType::ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64,
        ElementType::Uint8 => DataType::ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8,
        ElementType::Uint16 => DataType::ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT16,
        ElementType::Uint32 => DataType::ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT32,
        ElementType::Uint64 => DataType::ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT64,
        ElementType::Bool => DataType::ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL,
        other => return Err(format!("{other} cannot be handed over")),
    };
    let name = CString::new(name).map_err(|error| error.to_string())?;
    Ok(Port { name, shape: ty.shape.iter().map(|&size| size as i64).collect(), element })
}

impl Session {
    pub fn new(
        library: Library,
        file: &[u8],
        inputs: Vec<(String, TensorType)>,
        outputs: Vec<(String, TensorType)>,
        threads: usize,
    ) -> Result<Self, String> {
        let inputs = inputs.into_iter().map(port).collect::<Result<_, _>>()?;
        let outputs = outputs.into_iter().map(port).collect::<Result<_, _>>()?;
        let Library { api, environment, pool } = library;
        // SAFETY: the calls follow the C interface, which keeps none of the borrowed arguments.
        unsafe {
            let create = |out| (api.CreateSessionOptions)(out);
            let options = Owned::new(&library, api.ReleaseSessionOptions, create)?;
            library.check((api.SetIntraOpNumThreads)(options.0, threads as i32))?;
            // Otherwise every segment starts threads of its own.
            if threads > 1 && pool == (threads, std::process::id()) {
                library.check((api.DisablePerSessionThreads)(options.0))?;
            }
            // Its idle threads would take cores from the native operators that follow.
            let spinning = c"session.intra_op.allow_spinning".as_ptr();
            library.check((api.AddSessionConfigEntry)(options.0, spinning, c"0".as_ptr()))?;
            let session = Owned::new(&library, api.ReleaseSession, |out| {
                let bytes = file.as_ptr().cast();
                (api.CreateSessionFromArray)(environment, bytes, file.len(), options.0, out)
            })?;
            let cpu = Owned::new(&library, api.ReleaseMemoryInfo, |out| {
                let kind = OrtAllocatorType::OrtArenaAllocator;
                (api.CreateCpuMemoryInfo)(kind, OrtMemType::OrtMemTypeDefault, out)
            })?;
            Ok(Self { library, session, cpu, inputs, outputs, process: std::process::id() })
        }
    }

    pub fn run(&self, operands: &mut Operands) -> Result<(), String> {
        let (library, api) = (&self.library, self.library.api);
        let inputs = (0..self.inputs.len()).map(|at| &raw const *operands.input::<u8>(at));
        let mut blocks: Vec<_> = inputs.map(|bytes| bytes.cast_mut()).collect();
        blocks.extend((0..self.outputs.len()).map(|at| &raw mut *operands.output::<u8>(at)));
        let ports = || self.inputs.iter().chain(&self.outputs);
        let names: Vec<_> = ports().map(|port| port.name.as_ptr()).collect();
        let (reads, writes) = (self.inputs.len(), self.outputs.len());
        // SAFETY: the blocks are this step's until it returns, and the plan keeps its outputs
        // apart. The library checks each block's size, and does not write to inputs.
        unsafe {
            let wrap = |(port, block): (&Port, *mut [u8])| {
                Owned::<OrtValue>::new(library, api.ReleaseValue, |out| {
                    let (shape, rank) = (port.shape.as_ptr(), port.shape.len());
                    let create = api.CreateTensorWithDataAsOrtValue;
                    create(self.cpu.0, block.cast(), block.len(), shape, rank, port.element, out)
                })
            };
            let owned = ports().zip(blocks).map(wrap).collect::<Result<Vec<_>, _>>()?;
            let mut values: Vec<_> = owned.iter().map(|value| value.0).collect();
            let (names, values) = (names.as_ptr(), values.as_mut_ptr());
            library.check((api.Run)(
                self.session.0,
                null(),
                names,
                values.cast(),
                reads,
                names.add(reads),
                writes,
                values.add(reads),
            ))
        }
    }

    /// The type that it has inferred for an output, if that is complete.
    pub fn output_type(&self, index: usize) -> Result<TensorType, String> {
        let (library, api) = (&self.library, self.library.api);
        // SAFETY: the calls follow the C interface. `tensor` is part of `info`, which outlives it.
        // The element's code is read as a number, since the library may be newer than our enum.
        unsafe {
            let read = |out| (api.SessionGetOutputTypeInfo)(self.session.0, index, out);
            let info = Owned::new(library, api.ReleaseTypeInfo, read)?;
            let (mut tensor, mut code, mut rank) = (null(), 0_i32, 0);
            library.check((api.CastTypeInfoToTensorInfo)(info.0, &mut tensor))?;
            if tensor.is_null() {
                return Err("an output is not a tensor".into());
            }
            library.check((api.GetTensorElementType)(tensor, (&raw mut code).cast()))?;
            library.check((api.GetDimensionsCount)(tensor, &mut rank))?;
            let mut sizes = vec![0_i64; rank];
            library.check((api.GetDimensions)(tensor, sizes.as_mut_ptr(), rank))?;
            // It reports an unknown rank as 0, so a scalar cannot be trusted.
            if rank == 0 || sizes.iter().any(|&size| size < 0) {
                return Err("it cannot infer the shape either".into());
            }
            let sizes: Vec<_> = sizes.into_iter().map(i128::from).collect();
            TensorType::checked(ElementType::from_code(code.into())?, &sizes)
        }
    }

    /// The most that its tensor allocator has held, if it keeps count.
    pub fn peak_bytes(&self) -> Option<u64> {
        let (library, api) = (&self.library, self.library.api);
        // SAFETY: the calls follow the C interface, and the text is read while its table lives.
        unsafe {
            let create = |out| (api.CreateAllocator)(self.session.0, self.cpu.0, out);
            let allocator = Owned::new(library, api.ReleaseAllocator, create).ok()?;
            let read = |out| (api.AllocatorGetStats)(allocator.0, out);
            let table = Owned::new(library, api.ReleaseKeyValuePairs, read).ok()?;
            let text = (api.GetKeyValue)(table.0, c"MaxInUse".as_ptr());
            (!text.is_null()).then(|| CStr::from_ptr(text))?.to_str().ok()?.parse().ok()
        }
    }
}
