//! Shows Holdfast at work in a throwaway host. It changes nothing on this machine.

use std::net::SocketAddr;

use anyhow::{Result, bail, ensure};
use holdfast_integration::{
    Attachment, HOST_V4, Host, LOCALHOST, Network, Node, OUTSIDE_V4, Protocol, SERVED_PORT,
    Workload,
};

const PORT: u16 = 8080;

fn main() -> Result<()> {
    let mut host = Host::new()?;
    println!("A throwaway host, {HOST_V4}, has one neighbour, {OUTSIDE_V4}.");
    println!("Its network is conflist/nomad.conflist.");

    step(&format!("A container starts, with port {PORT} published."));
    let first = start(&host, "web-1")?;
    fetch(host.outside(), (HOST_V4, PORT), "web-1")?;
    fetch(&host, (LOCALHOST, PORT), "web-1")?;
    check(&host, &first)?;
    show_holdings(&host);

    step("It is killed, and its DEL is lost. Its successor wants the same port.");
    let first = first.kill();
    let second = start(&host, "web-2")?;
    fetch(host.outside(), (HOST_V4, PORT), "web-2")?;

    step("The firewall is flushed. CHECK puts the rules back.");
    host.flush_firewall();
    confirm_closed(&host)?;
    check(&host, &second)?;
    fetch(host.outside(), (HOST_V4, PORT), "web-2")?;

    step("The host reboots. The container comes back to the same address and MAC.");
    host.reboot();
    confirm_closed(&host)?;
    let back = start(&host, "web-2")?;
    let (before, after) = (second.result(), back.result());
    ensure!(before.ipv4() == after.ipv4(), "the address changed");
    ensure!(before.mac() == after.mac(), "the MAC changed");
    fetch(host.outside(), (HOST_V4, PORT), "web-2")?;

    step("The lost DEL arrives at last, and does not disturb the successor.");
    del(&host, &first)?;
    fetch(host.outside(), (HOST_V4, PORT), "web-2")?;

    step("The container stops. DEL needs only its ID, and leaves nothing.");
    del(&host, &back.attachment)?;
    confirm_closed(&host)?;
    show_holdings(&host);
    ensure!(host.leftovers().is_empty(), "{:#?}", host.leftovers());

    step("Another starts, and then someone adds a rule. `holdfast why` finds it.");
    let _third = start(&host, "web-3")?;
    host.sh("exec iptables -I FORWARD -p tcp --dport 80 -j DROP");
    confirm_closed(&host)?;
    find_the_drop(&host)
}

fn find_the_drop(host: &Host) -> Result<()> {
    let output = host.try_sh(&format!("exec holdfast why {PORT}"));
    let page = String::from_utf8(output.stdout)?;
    print!("\n$ holdfast why {PORT}\n{page}");
    ensure!(page.contains("dropped by rule 1"), "it missed the rule");
    Ok(())
}

fn step(title: &str) {
    println!("\n{title}");
}

fn report(action: &str, outcome: &str) {
    println!("  {action:<38} {outcome}");
}

fn start(host: &Host, id: &str) -> Result<Workload> {
    let container = host.container(id);
    container.serve(SERVED_PORT);
    let mut attachment = Attachment::new(&Network::example("nomad"), id).port(PORT, SERVED_PORT);
    let result = host.add(&mut attachment)?;
    let (address, mac, veth) = (result.ipv4(), result.mac(), result.host_veth());
    report(&format!("ADD {id}"), &format!("{address}  {mac}  {veth}"));
    Ok(Workload {
        container,
        attachment,
    })
}

fn check(host: &Host, workload: &Workload) -> Result<()> {
    host.check(&workload.attachment)?;
    report(&format!("CHECK {}", workload.attachment.id), "ok");
    Ok(())
}

fn del(host: &Host, attachment: &Attachment) -> Result<()> {
    host.del(&attachment.bare())?;
    report(&format!("DEL {}", attachment.id), "ok");
    Ok(())
}

fn request(client: &Node, to: SocketAddr) -> String {
    format!("GET http://{to} ({})", client.name())
}

fn fetch(client: &Node, to: impl Into<SocketAddr>, server: &str) -> Result<()> {
    let to = to.into();
    let page = client.http_get(to)?;
    report(&request(client, to), page.trim());
    ensure!(page.contains(server), "{server} should have answered");
    Ok(())
}

fn confirm_closed(host: &Host) -> Result<()> {
    let (client, to) = (host.outside(), (HOST_V4, PORT).into());
    match client.ask_briefly(Protocol::Tcp, to) {
        Ok(answer) => bail!("{} still answers", answer.server),
        Err(error) => report(&request(client, to), &error.kind().to_string()),
    }
    Ok(())
}

fn show_holdings(host: &Host) {
    let held = host.leftovers();
    let counts = format!(
        "links: {}, leases: {}, rules: {}, journals: {}",
        held.links.len(),
        held.leases.len(),
        held.nftables.len() + held.iptables.len(),
        held.journals.len(),
    );
    report("held on the host", &counts);
}
