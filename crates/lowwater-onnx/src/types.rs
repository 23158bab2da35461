//! Element types and concrete tensor types.

use std::fmt;

/// The most dimensions of a tensor.
const MAX_RANK: usize = 32;

/// The most elements of a tensor. It leaves room to count bytes, and to add them up.
const MAX_ELEMENTS: i128 = 1 << 48;

/// ONNX's number for strings.
pub(crate) const STRING: i64 = 8;

macro_rules! element_types {
    ($($variant:ident = $code:literal, $name:literal, $bits:literal;)*) => {
        /// The type of a tensor's elements. Strings have no fixed size, and are not among them.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum ElementType {
            $(#[doc = concat!("`", $name, "`")] $variant = $code,)*
        }

        impl ElementType {
            /// The type that ONNX numbers `code`. A cast to `i64` is the inverse.
            pub fn from_code(code: i64) -> Result<Self, String> {
                match code {
                    $($code => Ok(Self::$variant),)*
                    STRING => Err("strings have no fixed size".into()),
                    _ => Err(format!("element type {code} is not known")),
                }
            }

            /// The type that displays as `name`, which is also NumPy's name for it.
            pub fn from_name(name: &str) -> Option<Self> {
                match name {
                    $($name => Some(Self::$variant),)*
                    _ => None,
                }
            }

            /// The width of one element. Those under 8 bits are packed.
            pub fn bits(self) -> usize {
                match self { $(Self::$variant => $bits,)* }
            }
        }

        impl fmt::Display for ElementType {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(match self { $(Self::$variant => $name,)* })
            }
        }
    };
}

element_types! {
    Float32 = 1, "float32", 32;
    Uint8 = 2, "uint8", 8;
    Int8 = 3, "int8", 8;
    Uint16 = 4, "uint16", 16;
    Int16 = 5, "int16", 16;
    Int32 = 6, "int32", 32;
    Int64 = 7, "int64", 64;
    Bool = 9, "bool", 8;
    Float16 = 10, "float16", 16;
    Float64 = 11, "float64", 64;
    Uint32 = 12, "uint32", 32;
    Uint64 = 13, "uint64", 64;
    Complex64 = 14, "complex64", 64;
    Complex128 = 15, "complex128", 128;
    Bfloat16 = 16, "bfloat16", 16;
    Float8E4M3Fn = 17, "float8e4m3fn", 8;
    Float8E4M3FnUz = 18, "float8e4m3fnuz", 8;
    Float8E5M2 = 19, "float8e5m2", 8;
    Float8E5M2FnUz = 20, "float8e5m2fnuz", 8;
    Uint4 = 21, "uint4", 4;
    Int4 = 22, "int4", 4;
    Float4E2M1 = 23, "float4e2m1", 4;
    Float8E8M0 = 24, "float8e8m0", 8;
    Uint2 = 25, "uint2", 2;
    Int2 = 26, "int2", 2;
}

/// An element type and a shape, in row-major order.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct TensorType {
    /// The type of each element.
    pub element: ElementType,
    /// The size of each dimension. A scalar has none.
    pub shape: Vec<usize>,
}

impl TensorType {
    /// Refuses negative sizes, and shapes whose arithmetic could overflow.
    pub fn checked(element: ElementType, shape: &[i128]) -> Result<Self, String> {
        if shape.len() > MAX_RANK {
            return Err(format!("rank {} is over the limit of {MAX_RANK}", shape.len()));
        }
        if shape.iter().any(|&size| size < 0) {
            return Err(format!("shape {shape:?} has a negative size"));
        }
        let span = shape.iter().fold(1, |span: i128, &size| span.saturating_mul(size.max(1)));
        if span > MAX_ELEMENTS.min(usize::MAX as i128 / 128) {
            return Err(format!("shape {shape:?} is over the limit of 2^48 elements"));
        }
        Ok(Self { element, shape: shape.iter().map(|&size| size as usize).collect() })
    }

    /// The number of elements.
    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    /// The size in memory.
    pub fn bytes(&self) -> usize {
        (self.elements() * self.element.bits()).div_ceil(8)
    }
}

impl fmt::Display for TensorType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.element, self.shape)
    }
}
