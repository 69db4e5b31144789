//! Where the bytes of a message lie in its buffers.

use std::fmt;
use std::str::FromStr;

use anyhow::{Result, ensure};
use rankwire::Layout;

use super::units::{parse_size, show_size};

const MAX_PIECES: usize = 1 << 24;

/// The value of `--layout`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shape {
    Contiguous,
    /// Shuffled pages of this size, half of those in the buffer.
    Pages(usize),
    /// The face of a cubic grid of `f64` across which no two elements are neighbours.
    Face,
}

impl FromStr for Shape {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match (text, text.strip_prefix("pages:")) {
            ("contiguous", _) => Ok(Self::Contiguous),
            ("face", _) => Ok(Self::Face),
            (_, Some(size)) => parse_size(size).map(Self::Pages),
            _ => Err("the layouts are contiguous, pages:SIZE and face".to_owned()),
        }
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Contiguous => f.write_str("contiguous"),
            Self::Pages(size) => write!(f, "pages:{}", show_size(size).replace(' ', "")),
            Self::Face => f.write_str("face"),
        }
    }
}

/// `len` bytes that go from one offset of the sender's buffer to one of the receiver's.
#[derive(Clone, Copy, Debug)]
pub struct Move {
    pub from: usize,
    pub to: usize,
    pub len: usize,
}

/// One message. Both ranks work out the same.
pub struct Geometry {
    pub send: Layout,
    pub receive: Layout,
    /// What the layouts should do, worked out without them, in the order of `to`.
    pub moves: Vec<Move>,
}

/// The side of the grid whose face has `bytes`.
pub fn side(bytes: usize) -> usize {
    (bytes / 8).isqrt()
}

impl Shape {
    /// The size of a buffer that holds a message of `bytes`, if there is such a message.
    pub fn extent(self, bytes: usize) -> Result<usize> {
        let size = show_size(bytes);
        match self {
            Self::Contiguous => Ok(bytes),
            Self::Pages(page) => {
                ensure!(
                    bytes.is_multiple_of(page) && bytes / page <= MAX_PIECES,
                    "{size} is not 1 to {MAX_PIECES} whole pages of {}; change --sizes",
                    show_size(page)
                );
                Ok(2 * bytes)
            }
            Self::Face => {
                let side = side(bytes);
                ensure!(
                    side * side * 8 == bytes && side * side <= MAX_PIECES,
                    "{size} is not the face of a grid: 8 × N × N bytes with N up to 4096, such as \
                     512 KiB for N = 256; change --sizes"
                );
                Ok(bytes * side)
            }
        }
    }

    /// `bytes` has passed [`extent`](Self::extent).
    pub fn geometry(self, bytes: usize) -> Result<Geometry> {
        let (send, receive, mut moves): (_, _, Vec<_>) = match self {
            Self::Contiguous => {
                let whole = Layout::strided(0, bytes, &[])?;
                (whole.clone(), whole, vec![Move { from: 0, to: 0, len: bytes }])
            }
            Self::Pages(len) => {
                let [from, to] = [1, 2].map(|seed| {
                    let mut pages: Vec<_> = (0..2 * bytes / len).collect();
                    fastrand::Rng::with_seed(seed).shuffle(&mut pages);
                    pages.truncate(bytes / len);
                    pages
                });
                let page = |(from, to)| Move { from: from * len, to: to * len, len };
                let moves = from.iter().zip(&to).map(page).collect();
                (Layout::pages(len, from)?, Layout::pages(len, to)?, moves)
            }
            Self::Face => {
                let n = side(bytes);
                let face = |at| Layout::subarray::<f64>(&[n; 3], &[0..n, 0..n, at..at + 1]);
                let cell = |row| Move { from: (row * n + n - 1) * 8, to: row * n * 8, len: 8 };
                (face(n - 1)?, face(0)?, (0..n * n).map(cell).collect())
            }
        };
        moves.sort_unstable_by_key(|piece| piece.to);
        Ok(Geometry { send, receive, moves })
    }
}
