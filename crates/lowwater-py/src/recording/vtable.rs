//! Stands in front of an object of torch's C++, with a copy of its table of virtual functions.
//!
//! That relies on the Itanium C++ ABI, and on the object having no state of its own.

/// It points at the object's table.
pub type Object = *const *const usize;

/// A table starts with an offset and the type's name, before the entry that an object points at.
const HEADER: usize = 2;

/// An object like `original` that is never freed, and the first `count` entries of its table.
/// `count` may exceed the table: the surplus is copied and never called.
pub unsafe fn imitate(original: Object, count: usize) -> (Object, &'static mut [usize]) {
    // SAFETY: the caller names a C++ object, whose table lies among its library's other constants.
    let table = unsafe { std::slice::from_raw_parts((*original).sub(HEADER), HEADER + count) };
    let entries = &mut table.to_vec().leak()[HEADER..];
    (Box::leak(Box::new(entries.as_ptr())), entries)
}
