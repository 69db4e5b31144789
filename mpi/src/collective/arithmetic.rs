//! The predefined operations on the predefined types.

use std::ops::{Add, BitAnd, BitOr, BitXor, Mul, Sub};

#[cfg(target_arch = "x86_64")]
use super::long_double::LongDouble;
use crate::abi::*;
use crate::datatype::predefined::{Kind, kind_of};

/// Combines as many elements at the first address into those at the second. Both must be aligned,
/// and may not overlap.
pub type Kernel = unsafe fn(Address, Address, usize);

macro_rules! kernel {
    (|$left:ident, $right:ident: $type:ty| $result:expr) => {
        Some(|left: Address, right: Address, count: usize| {
            // SAFETY: the contract of `Kernel`.
            let (left, right) = unsafe {
                let left = std::slice::from_raw_parts(left.0 as *const $type, count);
                (left, std::slice::from_raw_parts_mut(right.0 as *mut $type, count))
            };
            for (&$left, place) in left.iter().zip(right) {
                let $right = *place;
                *place = $result;
            }
        })
    };
}

pub fn is_predefined(op: OpHandle) -> bool {
    let arithmetic = [MPI_SUM, MPI_PROD, MPI_MIN, MPI_MAX, MPI_MINLOC, MPI_MAXLOC];
    let logic = [MPI_BAND, MPI_BOR, MPI_BXOR, MPI_LAND, MPI_LOR, MPI_LXOR];
    arithmetic.contains(&op) || logic.contains(&op)
}

/// `None` if `op` is not defined for `element`.
pub fn kernel(op: OpHandle, element: DatatypeHandle) -> Option<Kernel> {
    macro_rules! integer {
        ($type:ty) => {
            match op {
                MPI_SUM => kernel!(|a, b: $type| a.wrapping_add(b)),
                MPI_PROD => kernel!(|a, b: $type| a.wrapping_mul(b)),
                _ => extremum::<$type>(op).or(bitwise::<$type>(op)).or(logical::<$type>(op)),
            }
        };
    }
    let Some(basic) = kind_of(element) else { return pair_kernel(op, element) };
    match basic {
        (Kind::Signed, 1) => integer!(i8),
        (Kind::Signed, 2) => integer!(i16),
        (Kind::Signed, 4) => integer!(i32),
        (Kind::Signed, 8) => integer!(i64),
        (Kind::Signed, _) => integer!(i128),
        (Kind::Unsigned, 1) => integer!(u8),
        (Kind::Unsigned, 2) => integer!(u16),
        (Kind::Unsigned, 4) => integer!(u32),
        (Kind::Unsigned, _) => integer!(u64),
        (Kind::Logical, 1) => logical::<i8>(op),
        (Kind::Logical, 2) => logical::<i16>(op),
        (Kind::Logical, 4) => logical::<i32>(op),
        (Kind::Logical, 8) => logical::<i64>(op),
        (Kind::Logical, _) => logical::<i128>(op),
        (Kind::Byte, _) => bitwise::<u8>(op),
        (Kind::Real, 4) => real::<f32>(op),
        (Kind::Real, _) => real::<f64>(op),
        (Kind::Complex, 8) => complex::<f32>(op),
        (Kind::Complex, _) => complex::<f64>(op),
        #[cfg(target_arch = "x86_64")]
        (Kind::LongDouble, _) => real::<LongDouble>(op),
        #[cfg(target_arch = "x86_64")]
        (Kind::LongDoubleComplex, _) => complex::<LongDouble>(op),
        _ => None,
    }
}

fn pair_kernel(op: OpHandle, element: DatatypeHandle) -> Option<Kernel> {
    match element {
        MPI_FLOAT_INT => located::<f32, i32>(op),
        MPI_DOUBLE_INT => located::<f64, i32>(op),
        MPI_LONG_INT => located::<i64, i32>(op),
        MPI_SHORT_INT => located::<i16, i32>(op),
        MPI_2INT | MPI_2INTEGER => located::<i32, i32>(op),
        MPI_2REAL => located::<f32, f32>(op),
        MPI_2DOUBLE_PRECISION => located::<f64, f64>(op),
        #[cfg(target_arch = "x86_64")]
        MPI_LONG_DOUBLE_INT => located::<LongDouble, i32>(op),
        _ => None,
    }
}

fn extremum<T: Copy + PartialOrd>(op: OpHandle) -> Option<Kernel> {
    match op {
        MPI_MIN => kernel!(|a, b: T| if a < b { a } else { b }),
        MPI_MAX => kernel!(|a, b: T| if a > b { a } else { b }),
        _ => None,
    }
}

fn bitwise<T>(op: OpHandle) -> Option<Kernel>
where
    T: Copy + BitAnd<Output = T> + BitOr<Output = T> + BitXor<Output = T>,
{
    match op {
        MPI_BAND => kernel!(|a, b: T| a & b),
        MPI_BOR => kernel!(|a, b: T| a | b),
        MPI_BXOR => kernel!(|a, b: T| a ^ b),
        _ => None,
    }
}

fn logical<T: Copy + PartialEq + From<bool>>(op: OpHandle) -> Option<Kernel> {
    fn truth<T: PartialEq + From<bool>>(value: T) -> bool {
        value != false.into()
    }
    match op {
        MPI_LAND => kernel!(|a, b: T| (truth(a) && truth(b)).into()),
        MPI_LOR => kernel!(|a, b: T| (truth(a) || truth(b)).into()),
        MPI_LXOR => kernel!(|a, b: T| (truth(a) != truth(b)).into()),
        _ => None,
    }
}

fn real<T: Copy + PartialOrd + Add<Output = T> + Mul<Output = T>>(op: OpHandle) -> Option<Kernel> {
    match op {
        MPI_SUM => kernel!(|a, b: T| a + b),
        MPI_PROD => kernel!(|a, b: T| a * b),
        _ => extremum::<T>(op),
    }
}

fn complex<T>(op: OpHandle) -> Option<Kernel>
where
    T: Copy + Add<Output = T> + Sub<Output = T> + Mul<Output = T>,
{
    match op {
        MPI_SUM => kernel!(|a, b: [T; 2]| [a[0] + b[0], a[1] + b[1]]),
        MPI_PROD => kernel!(|a, b: [T; 2]| [a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]]),
        _ => None,
    }
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Located<T, I> {
    value: T,
    index: I,
}

impl<T: PartialEq, I: PartialOrd> Located<T, I> {
    /// This one if it `wins`, or ties with the lower index.
    fn or(self, other: Self, wins: bool) -> Self {
        if wins || self.value == other.value && self.index < other.index { self } else { other }
    }
}

fn located<T: Copy + PartialOrd, I: Copy + PartialOrd>(op: OpHandle) -> Option<Kernel> {
    match op {
        MPI_MINLOC => kernel!(|a, b: Located<T, I>| a.or(b, a.value < b.value)),
        MPI_MAXLOC => kernel!(|a, b: Located<T, I>| a.or(b, a.value > b.value)),
        _ => None,
    }
}
