use holdfast_integration::daemons::Daemon;
use holdfast_integration::dhcp::Dnsmasq;
use holdfast_integration::*;

/// A host with our daemon, and dnsmasq outside.
pub fn lan() -> Result<(Host, Dnsmasq, Daemon), Missing> {
    let host = Host::new()?;
    let (server, daemon) = (Dnsmasq::start(&host, &[])?, host.start_dhcp_daemon(&[]));
    Ok((host, server, daemon))
}

pub fn web() -> Attachment {
    Attachment::new(&Network::leased(), "web")
}

/// It is reached, and has its default route.
#[track_caller]
pub fn assert_on_the_lan(host: &Host, web: &Workload) {
    host.outside()
        .assert_reaches((web.result().ipv4(), SERVED_PORT), web.container.name());
    assert_eq!(web.container.ip("route show default").len(), 1);
}

/// The seconds until the kernel removes its address, if it ever will.
pub fn lifetime(web: &Workload) -> Option<u64> {
    let links = web.container.ip("-4 address show dev eth0");
    links[0]["addr_info"][0]["valid_life_time"]
        .as_u64()
        .filter(|&seconds| seconds != u64::from(u32::MAX))
}

/// Waits for the metrics to show a state, and returns what `doctor` has to say of DHCP.
#[track_caller]
pub fn wait_for_state(host: &Host, state: &str) -> String {
    let sample = format!("holdfast_dhcp_leases{{network=\"lan\",state=\"{state}\"}} 1\n");
    wait_until(state, || host.sh("exec holdfast metrics").contains(&sample));
    let findings = ["error", "warning"]
        .map(|severity| host.findings(severity))
        .concat();
    let of_dhcp = findings
        .iter()
        .map(ToString::to_string)
        .filter(|one| one.contains("\"dhcp-"));
    of_dhcp.collect()
}
