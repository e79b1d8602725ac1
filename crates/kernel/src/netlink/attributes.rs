use netlink_packet_core::{NLA_HEADER_SIZE, NlasIterator};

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
        NlasIterator::new(self.0)
            .map_while(Result::ok)
            .filter(move |attribute| attribute.kind() == kind)
            .filter_map(|attribute| {
                let end = usize::from(attribute.length());
                attribute.into_inner().get(NLA_HEADER_SIZE..end)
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
