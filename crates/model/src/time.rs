use std::time::Duration;

/// A moment, ordered by boot and time since boot, because wall clocks jump.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Stamp {
    /// Higher than that of every earlier boot.
    pub boot_number: u64,
    pub uptime_ms: u64,
    pub unix_seconds: u64,
}

impl Stamp {
    /// How long the dead keep their addresses, and a workload its preference for one.
    pub const MEMORY: Duration = Duration::from_hours(7 * 24);

    /// The time that has surely passed since `earlier`.
    pub fn since(self, earlier: Self) -> Duration {
        // Across boots only the wall clock can tell. It has had time to be set
        // after an hour, and the containers have had time to come back.
        const SETTLED: Duration = Duration::from_hours(1);
        // The start of 2025. A board with no clock boots in 1970, and may be set at any time.
        const EARLIEST_TRUE: u64 = 1_735_689_600;
        let uptime = Duration::from_millis(self.uptime_ms);
        if self.boot_number == earlier.boot_number {
            uptime.saturating_sub(Duration::from_millis(earlier.uptime_ms))
        } else if uptime < SETTLED || earlier.unix_seconds < EARLIEST_TRUE {
            uptime
        } else {
            uptime.max(Duration::from_secs(
                self.unix_seconds.saturating_sub(earlier.unix_seconds),
            ))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_jump_of_the_wall_clock_ages_nothing_within_a_boot_or_just_after_one() {
        const YEAR: u64 = 365 * 24 * 3600;
        let at = |boot_number, uptime_seconds: u64, unix_seconds| Stamp {
            boot_number,
            uptime_ms: uptime_seconds * 1000,
            unix_seconds,
        };
        assert_eq!(at(1, 70, YEAR).since(at(1, 10, 0)).as_secs(), 60);
        assert_eq!(at(2, 30, YEAR).since(at(1, 10, 0)).as_secs(), 30);
        assert_eq!(
            at(2, 7200, 57 * YEAR).since(at(1, 10, 56 * YEAR)).as_secs(),
            YEAR
        );
        assert_eq!(
            at(2, 7200, 57 * YEAR).since(at(1, 10, 10)).as_secs(),
            7200,
            "an unset clock"
        );
        assert!(at(2, 1, 0) > at(1, 9000, YEAR));
    }
}
