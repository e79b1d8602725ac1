//! Claims and preferences also hold for what the first release recorded.

use holdfast_integration::subjects::Subject;
use holdfast_integration::tools::Release;
use holdfast_integration::*;

use crate::support::*;

fn old_host() -> Result<Host, Missing> {
    let host = Host::new()?;
    host.install_release(Release::FIRST)?;
    Ok(host)
}

#[test]
fn a_port_that_was_taken_before_the_upgrade_comes_back() {
    let host = need!(old_host());
    let launch = |id| host.launch(publishing(&dual_stack(), id));
    let [oldest, middle, newest] = ["oldest", "middle", "newest"].map(launch);
    host.install_ours();

    for (leaving, heir) in [(&newest, &middle), (&middle, &oldest)] {
        host.del(&leaving.attachment).unwrap();
        host.assert_works(heir);
        host.check_only(&heir.attachment).unwrap();
    }
}

#[test]
fn a_port_comes_back_to_a_container_of_the_first_release() {
    let host = need!(old_host());
    let elder = host.launch(publishing(&dual_stack(), "elder"));
    host.install_ours();
    let usurper = host.launch(publishing(&dual_stack(), "usurper"));
    host.assert_works(&usurper);

    host.del(&usurper.attachment).unwrap();

    host.assert_works(&elder);
    host.check_only(&elder.attachment).unwrap();
}

#[test]
fn del_remembers_the_addresses_of_a_pod_of_the_first_release() {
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
