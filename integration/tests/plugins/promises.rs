//! The promises, for each list.

use holdfast_integration::*;

use crate::for_each_list;
use crate::lists::*;

for_each_list!(
    a_repeated_add_changes_nothing_with_or_without_a_journal,
    all_comes_back_after_a_reboot,
    a_deleted_link_comes_back_as_it_was,
    a_link_that_went_down_comes_back_as_it_was,
    a_renamed_link_gets_its_name_back_only_from_add,
    del_needs_only_the_identity,
    del_needs_no_journal,
    del_finds_the_link_in_a_namespace_that_no_path_leads_to,
    the_dead_leave_nothing_after_gc,
    add_refuses_an_interface_that_is_not_its_own,
);

fn a_repeated_add_changes_nothing_with_or_without_a_journal(host: Host, network: Network) {
    let web = host.launch(web_on(&network));
    let (outfit, index) = (host.outfit_of(&web.container), index_of_eth0(&web));
    for _ in 0..2 {
        assert_eq!(host.attach(web.attachment.clone()).added(), web.result());
        assert_has(&host, &web, &outfit);
        assert_eq!(index_of_eth0(&web), index);
        assert_eq!(host.findings("error"), [""; 0]);
        lose_journals(&host);
        host.check_only(&web.attachment).unwrap();
    }
}

fn all_comes_back_after_a_reboot(mut host: Host, network: Network) {
    // A new lease would not be the old one by chance.
    let earlier = host.launch(Attachment::new(&network, "earlier"));
    host.del(&earlier.attachment).unwrap();
    let mut web = host.launch(web_on(&network));
    let mut outfit = host.outfit_of(&web.container);
    let mut rebooted = |host: &mut Host| {
        let parent = |host: &Host| format!("/address {}", host.link("eth0").unwrap()["address"]);
        let had_the_parents_mac = outfit.remove(&parent(host));
        host.reboot();
        host.equip(&network);
        outfit.extend(had_the_parents_mac.then(|| parent(host)));
        outfit.clone()
    };

    let outfit = rebooted(&mut host);
    web = host.launch(web.attachment);
    assert_has(&host, &web, &outfit);

    // Nomad sends CHECK.
    let outfit = rebooted(&mut host);
    web.container = host.container("web");
    web.container.serve(SERVED_PORT);
    host.check_and_repair(&web.attachment).unwrap();
    assert_has(&host, &web, &outfit);
    host.del(&web.attachment).unwrap();
    assert_gone(&host, &web.container);
}

fn a_deleted_link_comes_back_as_it_was(host: Host, network: Network) {
    let web = host.launch(web_on(&network));
    assert_mends(&host, &web, &["eth0", "missing"], || {
        host.take_interface(&web.container);
    });
}

fn a_link_that_went_down_comes_back_as_it_was(host: Host, network: Network) {
    let web = host.launch(web_on(&network));
    for script in [
        "ip link set eth0 down",
        "ip link set eth0 down; ip link set eth0 up",
    ] {
        assert_restores(&host, &web, &["eth0"], || drop(web.container.sh(script)));
    }
}

fn a_renamed_link_gets_its_name_back_only_from_add(host: Host, network: Network) {
    let web = host.launch(web_on(&network));
    let index = index_of_eth0(&web);
    let outfit = host.outfit_of(&web.container);
    (web.container).sh("ip link set eth0 down; ip link set eth0 name other");

    let error = host.check_and_repair(&web.attachment).unwrap_err();
    error.assert_mentions(&["renamed"]);
    assert!(!host.try_sh("exec holdfast repair web").status.success());
    assert!(web.container.link("other").is_some());

    host.attach(web.attachment.clone());
    assert_has(&host, &web, &outfit);
    assert_eq!(index_of_eth0(&web), index);
}

fn del_needs_only_the_identity(host: Host, network: Network) {
    let web = host.launch(web_on(&network));
    for _ in 0..2 {
        host.del(&web.attachment.bare()).unwrap();
        assert_gone(&host, &web.container);
    }
    assert_eq!(
        web.container.sysctl("core/somaxconn"),
        host.sysctl("core/somaxconn")
    );
}

fn del_needs_no_journal(host: Host, network: Network) {
    let web = host.launch(web_on(&network));
    lose_journals(&host);
    host.del(&web.attachment.without_prev_result()).unwrap();
    assert_gone(&host, &web.container);
}

fn del_finds_the_link_in_a_namespace_that_no_path_leads_to(host: Host, network: Network) {
    for has_journal in [true, false] {
        let web = host.launch(web_on(&network));
        host.sh("umount --lazy /run/netns/web; rm /run/netns/web");
        if !has_journal {
            lose_journals(&host);
        }
        host.del(&web.attachment).unwrap();
        host.assert_clean();
        assert_eq!(web.container.link("eth0"), None);
    }
}

fn the_dead_leave_nothing_after_gc(host: Host, network: Network) {
    let web = host.launch(web_on(&network));
    host.sh("exec holdfast gc");
    assert_has_traffic(&host, &web);
    web.kill();
    wait_until("gc to find it dead", || {
        host.sh("exec holdfast gc");
        host.journals().is_empty()
    });
    host.assert_clean();
}

fn add_refuses_an_interface_that_is_not_its_own(host: Host, network: Network) {
    let web = host.launch(web_on(&network));
    let outfit = host.outfit_of(&web.container);
    let mut second = Attachment::new(&network, "second").in_netns(&web.container.path());
    host.add(&mut second)
        .unwrap_err()
        .assert_mentions(&["eth0", "already exists"]);
    host.del(&second).unwrap();
    assert_has(&host, &web, &outfit);
}
