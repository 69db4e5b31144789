//! The operations that a program defines for reductions.

use std::ffi::c_int;

use super::arithmetic;
use crate::abi::*;
use crate::error::{Result, fail};
use crate::table::Table;

type Callback<N> = unsafe extern "C" fn(Address, Address, *mut N, *mut DatatypeHandle);

#[derive(Clone, Copy)]
pub enum Function {
    Small(Callback<c_int>),
    Large(Callback<i64>),
}

/// Each with whether it commutes. Reductions keep the order of the ranks either way.
static OPS: Table<OpHandle, (Function, bool)> = Table::new();

impl Function {
    /// `None` for a predefined operation.
    pub fn of(op: OpHandle) -> Result<Option<Self>> {
        (!arithmetic::is_predefined(op)).then(|| OPS.get(op).map(|(it, _)| it)).transpose()
    }

    pub fn check_count(self, count: usize) -> Result {
        if matches!(self, Self::Small(_)) && count > c_int::MAX as usize {
            fail!(MPI_ERR_COUNT, "{count} elements need an operation from MPI_Op_create_c");
        }
        Ok(())
    }

    /// # Safety
    /// Both addresses hold `count` of `datatype`, in host memory.
    pub unsafe fn call(
        self,
        left: Address,
        right: Address,
        count: usize,
        mut datatype: DatatypeHandle,
    ) {
        // SAFETY: the caller's promise, and the program's for its function.
        unsafe {
            match self {
                Self::Small(function) => {
                    function(left, right, &mut (count as c_int), &mut datatype)
                }
                Self::Large(function) => function(left, right, &mut (count as i64), &mut datatype),
            }
        }
    }
}

pub fn op_create(function: Address, commutes: c_int, out: &mut OpHandle) -> Result {
    // SAFETY: that is its type in the prototype.
    let function = Function::Small(unsafe { function.function("user_fn") }?);
    OPS.insert((function, commutes != 0)).map(|handle| *out = handle)
}

pub fn op_create_c(function: Address, commutes: c_int, out: &mut OpHandle) -> Result {
    // SAFETY: that is its type in the prototype.
    let function = Function::Large(unsafe { function.function("user_fn") }?);
    OPS.insert((function, commutes != 0)).map(|handle| *out = handle)
}

pub fn op_free(op: &mut OpHandle) -> Result {
    OPS.free(op).map(drop)
}

pub fn op_commutative(op: OpHandle, commutes: &mut c_int) -> Result {
    *commutes = match op {
        MPI_REPLACE | MPI_NO_OP => 0,
        _ => (arithmetic::is_predefined(op) || OPS.get(op)?.1).into(),
    };
    Ok(())
}
