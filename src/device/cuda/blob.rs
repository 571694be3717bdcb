//! Bytes that the build compressed into this binary. Each is unpacked only when it is used.

use std::borrow::Cow;

#[derive(Clone, Copy)]
pub enum Blob {
    /// One frame of Zstandard.
    Packed(&'static [u8]),
    /// Compiled on this node.
    Plain(&'static [u8]),
}

impl Blob {
    pub fn bytes(self) -> Cow<'static, [u8]> {
        match self {
            Self::Packed(frame) => zstd::decode_all(frame).expect("the build packed it").into(),
            Self::Plain(bytes) => bytes.into(),
        }
    }

    pub fn text(self) -> String {
        String::from_utf8(self.bytes().into_owned()).expect("the build packed text")
    }
}
