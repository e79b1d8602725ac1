use netlink_packet_core::{NLA_ALIGNTO, NLA_F_NESTED, NLA_HEADER_SIZE};

/// Writes a request's attributes in one pass, for small requests that are sent by the thousand.
/// An attribute must stay under 64 KiB.
///
/// The packet crates build a tree, and measure each attribute again at every level above it.
pub struct Writer(pub(super) Vec<u8>);

impl Writer {
    /// For the attributes that follow a fixed header.
    pub fn after(header: &[u8]) -> Self {
        const USUAL_LENGTH: usize = 128;
        let mut bytes = Vec::with_capacity(USUAL_LENGTH);
        bytes.extend_from_slice(header);
        Self(bytes)
    }

    pub fn bytes(&mut self, kind: u16, value: &[u8]) {
        self.attribute(kind, |writer| writer.0.extend_from_slice(value));
    }

    pub fn text(&mut self, kind: u16, value: &str) {
        self.attribute(kind, |writer| {
            writer.0.extend_from_slice(value.as_bytes());
            writer.0.push(0);
        });
    }

    pub fn nested(&mut self, kind: u16, write_inner: impl FnOnce(&mut Self)) {
        self.attribute(kind | NLA_F_NESTED, write_inner);
    }

    fn attribute(&mut self, kind: u16, write_value: impl FnOnce(&mut Self)) {
        let start = self.0.len();
        self.0.extend_from_slice(&[0; NLA_HEADER_SIZE]);
        write_value(self);
        let length = (self.0.len() - start) as u16;
        let header = [length.to_ne_bytes(), kind.to_ne_bytes()];
        for (place, byte) in self.0.iter_mut().skip(start).zip(header.as_flattened()) {
            *place = *byte;
        }
        self.0.resize(self.0.len().next_multiple_of(NLA_ALIGNTO), 0);
    }
}
