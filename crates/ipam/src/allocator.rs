//! Which address of a range set a container gets.

use std::net::IpAddr;

use crate::RangeSet;

/// The addresses that a container would rather have than the next free one.
#[derive(Clone, Copy)]
pub struct Wish<'a> {
    /// It gets these or nothing.
    pub required: &'a [IpAddr],
    /// It, or the same workload, has had these.
    pub preferred: &'a [IpAddr],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Availability<Time> {
    Free,
    /// Free since this time, and kept in mind for a workload that may come back.
    Remembered(Time),
    Taken,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Choice {
    Address(IpAddr),
    /// The required address.
    Taken(IpAddr),
    Full,
}

impl RangeSet {
    /// `last` is the address that the set gave out last. Few addresses are asked about, unless the
    /// set is nearly full.
    pub fn choose<Time: Ord, E>(
        &self,
        wish: Wish,
        last: Option<IpAddr>,
        mut availability: impl FnMut(IpAddr) -> Result<Availability<Time>, E>,
    ) -> Result<Choice, E> {
        if let Some(&address) = wish.required.iter().find(|&&one| self.offers(one)) {
            return Ok(match availability(address)? {
                Availability::Taken => Choice::Taken(address),
                _ => Choice::Address(address),
            });
        }
        for &address in wish.preferred.iter().filter(|&&one| self.offers(one)) {
            if availability(address)? != Availability::Taken {
                return Ok(Choice::Address(address));
            }
        }
        let mut remembered = Vec::new();
        for address in self.after(last) {
            match availability(address)? {
                Availability::Free => return Ok(Choice::Address(address)),
                Availability::Remembered(since) => remembered.push((since, address)),
                Availability::Taken => {}
            }
        }
        let oldest = remembered.into_iter().min();
        Ok(oldest.map_or(Choice::Full, |(_, address)| Choice::Address(address)))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::Range;

    fn address(number: usize) -> IpAddr {
        IpAddr::from([10, 0, 0, 2 + number as u8])
    }

    /// Chooses among as many addresses as there are `states`.
    fn choose(states: &[Availability<u8>], wish: Wish, last: usize) -> Choice {
        let set = RangeSet(vec![Range {
            subnet: "10.0.0.0/24".parse().unwrap(),
            start: address(0),
            end: address(states.len() - 1),
            gateway: IpAddr::from([10, 0, 0, 1]),
        }]);
        let state = |one| Ok::<_, ()>(states[place_of(one)]);
        set.choose(wish, Some(address(last)), state).unwrap()
    }

    fn place_of(one: IpAddr) -> usize {
        (0..).find(|&number| address(number) == one).unwrap()
    }

    fn states() -> impl Strategy<Value = Vec<Availability<u8>>> {
        let state = prop_oneof![
            1 => Just(Availability::Free),
            2 => any::<u8>().prop_map(Availability::Remembered),
            4 => Just(Availability::Taken),
        ];
        prop::collection::vec(state, 5)
    }

    proptest! {
        #[test]
        fn a_remembered_address_goes_last_and_a_taken_one_never(states in states(), last in 0..5_usize) {
            let wish = Wish { required: &[], preferred: &[] };
            let rank = |state: &Availability<u8>| match *state {
                Availability::Free => Some((0, 0)),
                Availability::Remembered(since) => Some((1, since)),
                Availability::Taken => None,
            };
            let best = states.iter().filter_map(rank).min();
            match choose(&states, wish, last) {
                Choice::Address(chosen) => {
                    prop_assert!(best.is_some());
                    prop_assert_eq!(rank(&states[place_of(chosen)]), best);
                }
                other => prop_assert_eq!((other, best), (Choice::Full, None)),
            }
        }

        #[test]
        fn a_wish_is_met_unless_the_address_is_taken(states in states(), place in 0..5_usize) {
            let wished = [address(place)];
            let required = choose(&states, Wish { required: &wished, preferred: &[] }, 0);
            let preferred = choose(&states, Wish { required: &[], preferred: &wished }, 0);
            let met = Choice::Address(wished[0]);
            if states[place] == Availability::Taken {
                prop_assert_eq!(required, Choice::Taken(wished[0]));
                prop_assert_ne!(preferred, met);
            } else {
                prop_assert_eq!((required, preferred), (met, met));
            }
        }
    }
}
