//! Reads any bytes as a frame from a DHCP server, and as a stream from the other end of the daemon's socket.
#![no_main]

use std::time::Duration;

use dhcp::packet::Reply;
use dhcp::rpc::gob::{Decoder, Encoder};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    if let Some(reply) = Reply::read(input) {
        let _ = (
            reply.kind(),
            reply.network(),
            reply.message(),
            reply.routes(),
        );
        if let Ok(term) = reply.term(Duration::ZERO) {
            assert!(0 < term.renews && term.renews <= term.rebinds && term.rebinds < term.expires);
        }
    }
    let (mut decoder, mut stream) = (Decoder::default(), input);
    while let Ok(value) = decoder.read(&mut stream) {
        dhcp::rpc::read_result(&value);
        Encoder::default().write(&value, &mut Vec::new());
    }
});
