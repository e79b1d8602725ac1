//! Claims and preferences also hold for what the last release recorded.

use holdfast_integration::subjects::Subject;
use holdfast_integration::*;

fn publishing(id: &str) -> Attachment {
    let network = Network::bridged("net", &["10.1.0.0/24", "fd00:1::/64"]);
    Attachment::nomad_on(&network, id).port(8080, SERVED_PORT)
}

fn old_host() -> Result<Host, Missing> {
    let host = Host::new()?;
    host.install_last_release()?;
    Ok(host)
}

#[test]
fn a_port_that_was_taken_before_the_upgrade_comes_back() {
    let host = need!(old_host());
    let launch = |id| host.launch(publishing(id));
    let [oldest, middle, newest] = ["oldest", "middle", "newest"].map(launch);
    host.install_ours();

    for (leaving, heir) in [(&newest, &middle), (&middle, &oldest)] {
        host.del(&leaving.attachment).unwrap();
        host.assert_works(heir);
        host.check_only(&heir.attachment).unwrap();
    }
}

#[test]
fn a_port_comes_back_to_a_container_of_the_last_release() {
    let host = need!(old_host());
    let elder = host.launch(publishing("elder"));
    host.install_ours();
    let usurper = host.launch(publishing("usurper"));
    host.assert_works(&usurper);

    host.del(&usurper.attachment).unwrap();

    host.assert_works(&elder);
    host.check_only(&elder.attachment).unwrap();
}

#[test]
fn del_remembers_the_addresses_of_a_pod_of_the_last_release() {
    let mut host = need!(old_host());
    let old = host.launch(Subject::CheckpointLast.attachment()).attachment;
    host.install_ours();
    host.reboot();
    host.del(&old.without_netns()).unwrap();

    let mut successor = old.without_prev_result();
    successor.id = "successor".to_owned();
    let successor = host.launch(successor);

    assert_eq!(successor.result().addresses(), old.added().addresses());
}

#[test]
fn containers_of_the_last_release_are_handed_back_with_no_repair_between() {
    for flavour in Flavour::ALL {
        let host = need!(Host::options().flavour(flavour).start());
        need!(host.install_last_release());
        let mut web = publishing("web");
        web.network = web.network.at_version("1.0.0");
        let web = host.launch_cached(web);
        need!(host.put_reference_back());

        host.sh("exec holdfast hand-back");

        host.assert_holdfast_has_left();
        host.assert_works(&web);
        host.check(&web.attachment).unwrap();
        host.del(&web.attachment).unwrap();
        host.assert_clean();
    }
}
