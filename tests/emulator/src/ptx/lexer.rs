//! Cuts PTX into words, strings and single punctuation marks.

#[derive(Clone, Copy, Debug)]
pub struct Token<'a> {
    pub text: &'a str,
    pub line: u32,
}

/// The tokens of `source`, without comments and debugging directives.
pub fn tokens(source: &str) -> impl Iterator<Item = Token<'_>> {
    let (mut rest, mut line) = (source, 1);
    std::iter::from_fn(move || {
        loop {
            let through =
                |end: &str, from: usize| rest[from..].find(end).map_or(rest.len(), |at| from + at + end.len());
            let (len, is_token) = match rest.as_bytes() {
                [] => return None,
                [b' ' | b'\t' | b'\r' | b'\n', ..] => (1, false),
                [b'/', b'/', ..] => (through("\n", 2), false),
                [b'/', b'*', ..] => (through("*/", 2), false),
                [b'"', ..] => (through("\"", 1), true),
                bytes => match word_len(bytes) {
                    0 => (rest.ceil_char_boundary(1), true),
                    // These two end with their line, not with a semicolon.
                    len if matches!(&rest[..len], ".loc" | ".file") => (through("\n", len), false),
                    len => (len, true),
                },
            };
            let (text, tail) = rest.split_at(len);
            rest = tail;
            if is_token {
                return Some(Token { text, line });
            }
            line += text.bytes().filter(|byte| *byte == b'\n').count() as u32;
        }
    })
}

/// A word takes in dots and double colons, so that an opcode keeps its modifiers.
fn word_len(bytes: &[u8]) -> usize {
    let mut len = 0;
    loop {
        len += match bytes[len..] {
            [b':', b':', ..] => 2,
            [byte, ..] if byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'$' | b'%' | b'.') => 1,
            _ => return len,
        };
    }
}

/// An integer, or the bits of a float written in hexadecimal.
pub fn literal(text: &str) -> Option<u64> {
    let text = text.strip_suffix('U').unwrap_or(text);
    match text.as_bytes() {
        [b'0', b'x' | b'X' | b'f' | b'F' | b'd' | b'D', ..] => u64::from_str_radix(&text[2..], 16).ok(),
        [b'0', b'b' | b'B', ..] => u64::from_str_radix(&text[2..], 2).ok(),
        [b'0', _, ..] => u64::from_str_radix(text, 8).ok(),
        _ => text.parse().ok(),
    }
}
