use std::iter;

use netlink_packet_core::{NLA_HEADER_SIZE, NLA_TYPE_MASK};

/// A view of netlink attributes that decodes only what is asked for.
///
/// The packet crates decode a reply whole, so one attribute that a newer kernel
/// has changed would fail the call, and their list parser takes quadratic time.
#[derive(Clone, Copy, Default)]
pub struct Attributes<'a>(pub &'a [u8]);

impl<'a> Attributes<'a> {
    /// The attributes that follow a fixed header of `length` bytes.
    pub fn after(length: usize, payload: &'a [u8]) -> Self {
        Self(payload.get(length..).unwrap_or_default())
    }

    /// Every value of this kind, in order.
    pub fn all(self, kind: u16) -> impl Iterator<Item = &'a [u8]> {
        let mut rest = self.0;
        // Each field of a reply is one such walk, and the packet crate's took a third of a CHECK.
        iter::from_fn(move || {
            loop {
                let &[length @ .., low, high] = rest.first_chunk::<NLA_HEADER_SIZE>()?;
                let length = usize::from(u16::from_ne_bytes(length));
                let value = rest.get(NLA_HEADER_SIZE..length)?;
                rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
                if u16::from_ne_bytes([low, high]) & NLA_TYPE_MASK == kind {
                    return Some(value);
                }
            }
        })
    }

    pub fn bytes(self, kind: u16) -> Option<&'a [u8]> {
        self.all(kind).next()
    }

    pub fn array<const N: usize>(self, kind: u16) -> Option<[u8; N]> {
        self.bytes(kind)?.try_into().ok()
    }

    /// The attributes inside one; none if it is absent.
    pub fn nested(self, kind: u16) -> Self {
        Self(self.bytes(kind).unwrap_or_default())
    }

    pub fn text(self, kind: u16) -> Option<String> {
        self.bytes(kind).map(Self::c_string)
    }

    /// A number in the host's byte order, as routing netlink has them.
    pub fn number(self, kind: u16) -> Option<u32> {
        self.array(kind).map(u32::from_ne_bytes)
    }

    /// A number in network byte order, as netfilter has them.
    pub fn big_endian(self, kind: u16) -> Option<u32> {
        self.array(kind).map(u32::from_be_bytes)
    }

    pub fn flag(self, kind: u16) -> bool {
        self.array(kind).is_some_and(|[value]| value != 0)
    }

    /// The text before the first NUL.
    pub fn c_string(bytes: &[u8]) -> String {
        let text = bytes.split(|&byte| byte == 0).next().unwrap_or_default();
        String::from_utf8_lossy(text).into_owned()
    }
}

/// The host-order number at `offset` in a fixed header.
pub(crate) fn number_at(header: &[u8], offset: usize) -> Option<u32> {
    header
        .get(offset..)?
        .first_chunk()
        .copied()
        .map(u32::from_ne_bytes)
}

#[cfg(test)]
mod tests {
    use netlink_packet_core::NLA_F_NESTED;

    use super::*;

    fn attribute(length: u16, kind: u16, value: &[u8]) -> Vec<u8> {
        [&length.to_ne_bytes(), &kind.to_ne_bytes(), value].concat()
    }

    #[test]
    fn padding_and_flags_are_no_part_of_an_attribute() {
        let bytes = [
            attribute(5, 1, b"a\0\0\0"),
            attribute(4, 2, b""),
            attribute(6, 1 | NLA_F_NESTED, b"bc"),
        ]
        .concat();
        assert_eq!(
            Vec::from_iter(Attributes(&bytes).all(1)),
            [&b"a"[..], b"bc"]
        );
        assert_eq!(Attributes(&bytes).bytes(2), Some(&[][..]));
        assert_eq!(Attributes(&bytes).bytes(3), None);
    }

    #[test]
    fn a_length_that_cannot_be_ends_the_list() {
        for length in [0, 3, 100] {
            let good = attribute(8, 1, b"good");
            let bytes = [&*good, &attribute(length, 1, b"evil"), &good].concat();
            assert_eq!(Vec::from_iter(Attributes(&bytes).all(1)), [b"good"]);
        }
    }
}
