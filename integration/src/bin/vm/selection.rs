//! The tests that each guest runs. Emulation is too slow for everything.

/// Test binaries, each with its filters.
pub type Selection = &'static [(&'static str, &'static [&'static str])];

/// What needs VLANs, ipvlan, VRFs or dummy links, and the main scenarios for the fallbacks' sake.
pub const X86: Selection = &[
    (
        "compat",
        &[
            "vlan::",
            "ipvlan_in_each_mode",
            "vlan_dummy_and_vrf",
            "the_spoof_check_passes_only_the_containers_own_mac::iptables_nft",
            "their_containers_pass_check_and_del_leaves_nothing::iptables_nft",
        ],
    ),
    (
        "chain",
        &[
            "the_port_answers_as_soon_as_add_returns",
            "nomads_traffic_passes_a_drop_policy::iptables_nft",
            "every_address_is_masqueraded::iptables_nft",
            "every_address_is_masqueraded::nftables",
            "hairpin_lets_containers_use_published_ports::iptables_nft",
            "hairpin_lets_containers_use_published_ports::nftables",
            "only_the_host_reaches_its_loopback_addresses::iptables_nft",
            "nft_prints_our_tables_and_loads_them_again",
            "names_and_address_can_be_used_again_as_soon_as_del_returns",
        ],
    ),
    ("crash", &["fixtures::vlans", "on_an_ipvlan", "on_a_dummy"]),
    (
        "plugins",
        &[
            "::ipvlan::",
            "bandwidth::each_",
            "others::",
            "vrf::",
            "promises::dummy::all_",
            "takeover::dummy::the_references_container_is_repaired",
            "host_device::it_comes_back",
            "a_dummy_and_a_vlan_in_a_vrf_are_adopted",
        ],
    ),
    ("soak", &["repair_heals_everything::iptables_nft"]),
    ("upgrade", &["journals::vlans"]),
    ("why", &["healthy::vlans", "the_application_sees_no_probe"]),
    (
        "restart",
        &[
            "a_steady_udp_sender_follows_the_port::iptables_nft",
            "changing_a_port_disturbs_no_other_flow::iptables_nft",
            "a_killed_container_does_not_shadow_its_successor::iptables_nft",
            "containers_keep_their_identity_over_reboots_in_any_order::iptables_nft",
            "repair_after_a_flush_keeps_the_link_and_open_connections",
            "gc_frees_the_unlisted_whether_dead_or_alive::iptables_nft",
        ],
    ),
];

/// The main scenarios, and each encoding that the kernel reads: nftables, both kinds of
/// iptables, conntrack, queueing disciplines and packet traces.
pub const ARM64: Selection = &[
    (
        "chain",
        &[
            "the_port_answers_as_soon_as_add_returns",
            "nomads_traffic_passes_a_drop_policy",
            "every_address_is_masqueraded::nftables",
            "every_address_is_masqueraded::iptables_nft",
            "hairpin_lets_containers_use_published_ports::nftables",
            "hairpin_lets_containers_use_published_ports::iptables_nft",
            "del_leaves_nothing_once_the_namespace_is_gone::iptables_nft",
            "the_plugins_are_static",
        ],
    ),
    (
        "restart",
        &[
            "nomads_tasks_keep_their_identity_although_the_leases_were_on_tmpfs::iptables_nft",
            "repair_after_a_flush_keeps_the_link_and_open_connections::nftables",
            "repair_after_a_flush_keeps_the_link_and_open_connections::iptables_nft",
            "a_steady_udp_sender_follows_the_port::iptables_nft",
        ],
    ),
    (
        "plugins",
        &[
            "ptp::containers_reach_each_other",
            "bandwidth::each_limit_holds_back_real_traffic",
        ],
    ),
    ("why", &["healthy::nomad::"]),
    (
        "crash",
        &["fixtures::nomad::", "fixtures::checkpoint_around::"],
    ),
];
