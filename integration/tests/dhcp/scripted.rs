//! A DHCP server outside that leases one address for three seconds, or is silent, or talks nonsense.

use std::net::{IpAddr, Ipv4Addr, UdpSocket};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use holdfast_integration::Host;

pub const ADDRESS: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 100);
pub const RELEASE: u8 = 7;

const OPTIONS_START: usize = 240;

#[derive(Clone, Copy, PartialEq)]
pub enum Mood {
    Helpful,
    Silent,
    /// Its options are cut off in the middle of the first.
    Garbled,
}

struct State {
    mood: Mood,
    /// Each message's type, and the address from which it came.
    heard: Vec<(u8, IpAddr)>,
}

pub struct Scripted(Arc<Mutex<State>>);

impl Scripted {
    pub fn start(host: &Host, mood: Mood) -> Self {
        let socket = host
            .outside()
            .enter(|| UdpSocket::bind("0.0.0.0:67"))
            .unwrap();
        socket.set_broadcast(true).unwrap();
        socket
            .set_read_timeout(Some(Duration::from_millis(200)))
            .unwrap();
        let state = Arc::new(Mutex::new(State {
            mood,
            heard: Vec::new(),
        }));
        let shared = Arc::downgrade(&state);
        thread::spawn(move || {
            let mut message = [0; 1500];
            while let Some(state) = shared.upgrade() {
                if let Ok((_, sender)) = socket.recv_from(&mut message) {
                    let (mut state, kind) =
                        (state.lock().unwrap(), type_of(&message[OPTIONS_START..]));
                    state.heard.push((kind, sender.ip()));
                    if state.mood != Mood::Silent && kind != RELEASE {
                        socket
                            .send_to(&answer(&message, kind, state.mood), "255.255.255.255:68")
                            .unwrap();
                    }
                }
            }
        });
        Self(state)
    }

    pub fn be(&self, mood: Mood) {
        self.0.lock().unwrap().mood = mood;
    }

    pub fn heard(&self) -> Vec<(u8, IpAddr)> {
        self.0.lock().unwrap().heard.clone()
    }
}

fn type_of(options: &[u8]) -> u8 {
    match options {
        [53, 1, kind, ..] => *kind,
        _ => type_of(&options[2 + usize::from(options[1])..]),
    }
}

fn answer(message: &[u8], kind: u8, mood: Mood) -> Vec<u8> {
    let mut answer = message[..OPTIONS_START].to_vec();
    answer[0] = 2;
    answer[16..20].copy_from_slice(&ADDRESS.octets());
    answer.extend([53, 1, if kind == 1 { 2 } else { 5 }]);
    for (code, value) in [
        (54, [192, 0, 2, 2]),
        (51, [0, 0, 0, 3]),
        (1, [255, 255, 255, 0]),
        (3, [192, 0, 2, 2]),
    ] {
        answer.extend([code, 4]);
        answer.extend(value);
    }
    answer.push(255);
    if mood == Mood::Garbled {
        answer.truncate(OPTIONS_START + 2);
    }
    answer
}
