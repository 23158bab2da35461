//! One segment in ONNX Runtime, which reads and writes our memory in place.

use std::ffi::CString;
use std::ptr::{null, null_mut};

use lowwater_onnx::{ElementType, TensorType};
use ort_sys::{ONNXTensorElementDataType as DataType, OrtSession, OrtStatusPtr, OrtValue};

use super::allocator::within;
use super::library::Library;
use crate::Buffer;
use crate::allowance::Allowance;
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

pub(crate) struct Session {
    library: Library,
    session: Owned<OrtSession>,
    /// Of the inputs, and then of the outputs.
    names: Vec<CString>,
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

fn data_type(element: ElementType) -> Result<DataType, String> {
    let code = element as i32;
    if code > DataType::ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT4E2M1 as i32 {
        return Err(format!("{element} cannot be handed over"));
    }
    // SAFETY: up to that one, the enum has every code of ONNX's.
    Ok(unsafe { std::mem::transmute::<i32, DataType>(code) })
}

impl Session {
    pub(super) fn new(
        library: Library,
        file: &[u8],
        names: Vec<String>,
        threads: usize,
    ) -> Result<Self, String> {
        let names = names.into_iter().map(CString::new).collect::<Result<_, _>>();
        let names = names.map_err(|error| error.to_string())?;
        let Library { api, environment, pool, .. } = library;
        // SAFETY: the calls follow the C interface, which keeps none of the borrowed arguments.
        unsafe {
            let create = |out| (api.CreateSessionOptions)(out);
            let options = Owned::new(&library, api.ReleaseSessionOptions, create)?;
            library.check((api.SetIntraOpNumThreads)(options.0, threads as i32))?;
            // Otherwise every segment starts threads of its own.
            if threads > 1 && pool == (threads, std::process::id()) {
                library.check((api.DisablePerSessionThreads)(options.0))?;
            }
            // A pattern would take all of a run's tensors as one block, for each set of sizes.
            library.check((api.DisableMemPattern)(options.0))?;
            // Its idle threads would take cores from the native operators that follow.
            for (key, value) in
                [(c"session.intra_op.allow_spinning", c"0"), (c"session.use_env_allocators", c"1")]
            {
                library.check((api.AddSessionConfigEntry)(
                    options.0,
                    key.as_ptr(),
                    value.as_ptr(),
                ))?;
            }
            let session = Owned::new(&library, api.ReleaseSession, |out| {
                let bytes = file.as_ptr().cast();
                (api.CreateSessionFromArray)(environment, bytes, file.len(), options.0, out)
            })?;
            Ok(Self { library, session, names, process: std::process::id() })
        }
    }

    /// Fills the step's outputs. `types` are those of its inputs, and then of its outputs.
    pub(super) fn run(
        &self,
        types: &[TensorType],
        reads: usize,
        operands: &mut Operands,
    ) -> Result<(), String> {
        let inputs = (0..reads).map(|at| &raw const *operands.input::<u8>(at));
        let mut blocks: Vec<_> = inputs.map(|bytes| bytes.cast_mut()).collect();
        blocks.extend((0..types.len() - reads).map(|at| &raw mut *operands.output::<u8>(at)));
        // SAFETY: the blocks are this step's until it returns, and the plan keeps its outputs apart.
        unsafe { self.call(types.iter().zip(blocks), reads, operands.allowance()).map(drop) }
    }

    /// Returns outputs of any size. One that is not a tensor of numbers is `None`.
    pub fn discover(
        &self,
        inputs: &[(&TensorType, &[u8])],
        allowance: &Allowance,
    ) -> Result<Vec<Option<(TensorType, Buffer)>>, String> {
        let blocks = inputs.iter().map(|&(ty, bytes)| (ty, (&raw const *bytes).cast_mut()));
        // SAFETY: the inputs outlive the values, and the library does not write to them.
        let mut values = unsafe { self.call(blocks, inputs.len(), allowance)? };
        let outputs = values.split_off(inputs.len());
        let take = |value: Owned<OrtValue>| {
            let output = self.copy_out(&value, allowance);
            within(allowance, || drop(value));
            output
        };
        outputs.into_iter().map(take).collect()
    }

    /// Runs on `blocks`, of which the first `reads` are inputs. The library makes the outputs that
    /// have no block.
    ///
    /// # Safety
    ///
    /// The blocks outlive the result, and nothing else uses those of outputs meanwhile.
    unsafe fn call<'t>(
        &self,
        blocks: impl Iterator<Item = (&'t TensorType, *mut [u8])>,
        reads: usize,
        allowance: &Allowance,
    ) -> Result<Vec<Owned<OrtValue>>, String> {
        let (library, api) = (&self.library, self.library.api);
        let names: Vec<_> = self.names.iter().map(|name| name.as_ptr()).collect();
        // SAFETY: by this function's contract. The library checks each block's size.
        unsafe {
            let wrap = |(ty, block): (&TensorType, *mut [u8])| {
                let (element, create) =
                    (data_type(ty.element)?, api.CreateTensorWithDataAsOrtValue);
                let shape: Vec<_> = ty.shape.iter().map(|&size| size as i64).collect();
                Owned::<OrtValue>::new(library, api.ReleaseValue, |out| {
                    let (sizes, rank) = (shape.as_ptr(), shape.len());
                    create(library.cpu, block.cast(), block.len(), sizes, rank, element, out)
                })
            };
            let mut owned = blocks.map(wrap).collect::<Result<Vec<_>, _>>()?;
            let mut values: Vec<_> = owned.iter().map(|value| value.0).collect();
            values.resize(names.len(), null_mut());
            let (writes, names, first) = (names.len() - reads, names.as_ptr(), values.as_mut_ptr());
            library.check(within(allowance, || {
                let (session, inputs) = (self.session.0, first.cast());
                (api.Run)(
                    session,
                    null(),
                    names,
                    inputs,
                    reads,
                    names.add(reads),
                    writes,
                    first.add(reads),
                )
            }))?;
            let made = values.split_off(owned.len());
            owned.extend(made.into_iter().map(|value| Owned(value, api.ReleaseValue)));
            Ok(owned)
        }
    }

    /// An output may share its bytes with an input, or with a constant of the library's.
    fn copy_out(
        &self,
        value: &Owned<OrtValue>,
        allowance: &Allowance,
    ) -> Result<Option<(TensorType, Buffer)>, String> {
        let (library, api) = (&self.library, self.library.api);
        // SAFETY: the calls follow the C interface, and the bytes are read while `value` lives.
        // The element's code is read as a number, since the library may be newer than our enum.
        unsafe {
            let (mut is_tensor, mut code, mut rank, mut start) = (0, 0_i32, 0, null_mut());
            library.check((api.IsTensor)(value.0, &mut is_tensor))?;
            if is_tensor == 0 {
                return Ok(None);
            }
            let read = |out| (api.GetTensorTypeAndShape)(value.0, out);
            let info = Owned::new(library, api.ReleaseTensorTypeAndShapeInfo, read)?;
            library.check((api.GetTensorElementType)(info.0, (&raw mut code).cast()))?;
            library.check((api.GetDimensionsCount)(info.0, &mut rank))?;
            let mut sizes = vec![0_i64; rank];
            library.check((api.GetDimensions)(info.0, sizes.as_mut_ptr(), rank))?;
            let element = ElementType::from_code(code.into());
            let Ok(element) = element.and_then(|it| data_type(it).map(|_| it)) else {
                return Ok(None);
            };
            let ty =
                TensorType::checked(element, &Vec::from_iter(sizes.into_iter().map(i128::from)))?;
            library.check((api.GetTensorMutableData)(value.0, &mut start))?;
            if !allowance.take(ty.bytes()) {
                return Err("there is no room for its output".into());
            }
            let is_empty = ty.bytes() == 0;
            let bytes =
                if is_empty { &[] } else { std::slice::from_raw_parts(start.cast(), ty.bytes()) };
            let copy = Buffer::copy_of(bytes, allowance.is_limited());
            Ok(Some((ty, copy.map_err(|error| error.to_string())?)))
        }
    }
}
