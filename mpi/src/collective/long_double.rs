//! C's `long double` on x86-64, for which Rust has no type.

use std::arch::asm;
use std::cmp::Ordering;
use std::ops::{Add, Mul, Sub};

/// Ten bytes of number, and six of padding.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct LongDouble(u128);

/// Runs `instructions` with `right` and then `left` pushed on the x87 stack, which they must empty.
macro_rules! x87 {
    ($left:expr, $right:expr, $($instructions:literal),+; $($operands:tt)*) => {
        // SAFETY: only the operands are touched, and the whole x87 stack is declared as clobbered.
        unsafe {
            asm!(
                "fld tbyte ptr [{right}]", "fld tbyte ptr [{left}]", $($instructions,)+
                left = in(reg) $left, right = in(reg) $right, $($operands)*
                out("st(0)") _, out("st(1)") _, out("st(2)") _, out("st(3)") _,
                out("st(4)") _, out("st(5)") _, out("st(6)") _, out("st(7)") _,
                options(nostack),
            )
        }
    };
}

macro_rules! operators {
    ($($trait:ident $method:ident $instruction:literal),*) => {$(
        impl $trait for LongDouble {
            type Output = Self;

            fn $method(mut self, other: Self) -> Self {
                x87!(
                    &raw mut self, &raw const other,
                    $instruction, "fstp tbyte ptr [{left}]", "fstp st(0)";
                );
                self
            }
        }
    )*};
}
operators!(Add add "fadd st, st(1)", Sub sub "fsub st, st(1)", Mul mul "fmul st, st(1)");

impl PartialEq for LongDouble {
    fn eq(&self, other: &Self) -> bool {
        self.partial_cmp(other) == Some(Ordering::Equal)
    }
}

impl PartialOrd for LongDouble {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        let (unordered, below, above): (u8, u8, u8);
        x87!(
            self, other,
            "fucomip st, st(1)", "fstp st(0)", "setp {nan}", "setb {below}", "seta {above}";
            nan = out(reg_byte) unordered, below = out(reg_byte) below, above = out(reg_byte) above,
        );
        (unordered == 0).then(|| above.cmp(&below))
    }
}
